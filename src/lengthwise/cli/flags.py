"""Hyphens and underscores mean the same in a flag."""

import re
from collections.abc import Iterator

_FLAG = re.compile(r"--([\w.+-]+)(=.*)?", re.DOTALL)
# The options of `data` whose own keys are options too.
_NESTED_IN_DATA = {"train", "val", "test", "predict", "tokenizer", "augment", "transforms"}


def respelled(arguments: list[str], separator: str) -> list[str]:
    """The arguments, with the words of each flag joined by `separator`. Values stay as typed."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    flags = [
        f"--{'.'.join(_respelled_parts(flag[1], separator))}{flag[2] or ''}"
        if (flag := _FLAG.fullmatch(argument))
        else argument
        for argument in arguments[:end]
    ]
    return flags + arguments[end:]


def _respelled_parts(flag: str, separator: str) -> Iterator[str]:
    """A part that may be the user's own key, as in `data.train.where.speaker-id`, is left alone."""
    parents: list[str] = []
    previous = ""
    for part in flag.split("."):
        name = re.sub("[-_]", separator, part)
        if previous == "init_args" or name in ("init_args", "class_path") or _has_options(parents):
            part = name
        yield (previous := part)
        if part != "init_args":
            parents.append(part)


def _has_options(path: list[str]) -> bool:
    """Whether the keys under this dotted path are all names of arguments."""
    match path:
        case [] | [_] | ["trainer", _]:
            return True
        case ["data", option]:
            return option in _NESTED_IN_DATA
    return False
