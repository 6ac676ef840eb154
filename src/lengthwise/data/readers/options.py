"""The options of `Corpus.read`, checked once."""

import codecs
import difflib
import inspect
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from lengthwise.data.readers.patterns import compile_pattern
from lengthwise.errors import ConfigError

UNITS = ("seconds", "milliseconds", "samples")
# These choose among the rows of a table, and do not change it.
FILTER_OPTIONS = ("where", "hours", "seed")
# These are applied to the finished table.
WINDOW_OPTIONS = ("annotations", "window_seconds")
# Users' own readers may have had options of these names before lengthwise did.
_USERS_FIRST = ("pattern", "set", "storage_options", *FILTER_OPTIONS, *WINDOW_OPTIONS)


@dataclass
class ReadOptions:
    """How to read a corpus. `Corpus.read` describes each option."""

    format: str | Callable[..., Any] | None = None
    root: str | None = None
    replacements: Mapping[str, Any] = field(default_factory=dict)
    columns: Mapping[str, str | None] = field(default_factory=dict)
    audio: list[str] | None = None
    segment_unit: str | None = None
    channel: int | None = None
    encoding: str | None = None
    quoting: bool | None = None
    allow_commands: bool = False
    on_error: str = "raise"
    max_skipped: float = 0.01
    features: bool | None = None
    frame_shift: float | None = None
    cmvn: bool | str = False
    alignments: str | list[str] | None = None
    pattern: str | None = None
    set: Mapping[str, Any] = field(default_factory=dict)
    where: Mapping[str, Any] | None = None
    hours: float | None = None
    seed: int | None = None
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    annotations: Any = None
    window_seconds: float | None = None
    # Whatever else was given, for a user's own reader.
    extra: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(
        cls, given: Mapping[str, Any], reader: Callable[..., Any] | None = None
    ) -> "ReadOptions":
        """Check the options, and set aside those that are meant for the user's own `reader`."""
        extra = {k: v for k, v in given.items() if k not in _NAMES}
        known = {k: v for k, v in given.items() if k in _NAMES and v is not None}
        parameters = inspect.signature(reader).parameters if reader else {}
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        for name in (name for name in _USERS_FIRST if name in given):
            if name in parameters or takes_any:
                extra[name] = given[name]
                # With `**options` a reader may well ignore it, so it is applied here too.
                if name in parameters or not _RULES[name][0](given[name]):
                    known.pop(name, None)
        if isinstance(known.get("root"), os.PathLike):
            known["root"] = os.fspath(known["root"])
        if isinstance(known.get("audio"), str):
            known["audio"] = [known["audio"]]
        for name, value in known.items():
            accepts, expected = _RULES.get(name, (lambda _: True, ""))
            if not accepts(value):
                found = type(value) if name == "storage_options" else value  # It may be secret.
                raise ConfigError(f"The corpus option {name} must be {expected}, not {found!r}.")
        columns = known.get("columns", {})
        known["columns"] = {k: str(v) if type(v) is int else v for k, v in columns.items()}
        options = cls(**known, extra=extra)
        if options.pattern:
            compile_pattern(options.pattern)
        return options

    @property
    def asked(self) -> list[str]:
        """The manifest's columns that these options name."""
        return [name for name in (*self.columns.values(), *(self.audio or ())) if name]

    def refuse_extra(self) -> None:
        for name in self.extra:
            names = [*_NAMES, "min_duration", "max_duration"]
            close = difflib.get_close_matches(str(name), names, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(names)}."
            raise ConfigError(f"A corpus has no option {name!r}. {hint}")


def _is_encoding(name: Any) -> bool:
    try:
        codecs.getincrementaldecoder(name)
        return isinstance("".encode(name), bytes)
    except (LookupError, TypeError, ValueError):
        return False


def _maps_names(value: Any, *kinds: type) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(key, str) and isinstance(item, kinds) for key, item in value.items()
    )


def _lists_names(value: Any) -> bool:
    return isinstance(value, list | tuple) and {type(name) for name in value} == {str}


def _names_files(value: Any) -> bool:
    entries = value if isinstance(value, list | tuple) else [value]
    paths = [each.get("path") if isinstance(each, Mapping) else each for each in entries]
    return bool(paths) and all(isinstance(path, str | os.PathLike) and path for path in paths)


_NAMES = [option.name for option in fields(ReadOptions) if option.name != "extra"]
_FLAG = (lambda v: isinstance(v, bool), "true or false")
_POSITIVE = (
    lambda v: isinstance(v, Real) and v is not True and 0 < float(v) < math.inf,
    "a number above 0",
)
_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "format": (lambda v: isinstance(v, str) or callable(v), "a name, an import path or a function"),
    "root": (lambda v: isinstance(v, str), "a path or URL"),
    "replacements": (lambda v: _maps_names(v, str, os.PathLike), "a mapping of names to paths"),
    "columns": (
        lambda v: _maps_names(v, str, int, type(None)) and bool not in map(type, v.values()),
        "a mapping such as {text: sentence} or {text: 2}",
    ),
    "audio": (_lists_names, "a column's name or a list of them"),
    "segment_unit": (lambda v: v in UNITS, f"one of {', '.join(UNITS)}"),
    "channel": (lambda v: type(v) is int and 0 <= v < 2**15, "a channel's number, from 0"),
    "encoding": (_is_encoding, "a text encoding that Python knows, such as cp1251"),
    "quoting": _FLAG,
    "allow_commands": _FLAG,
    "features": _FLAG,
    "on_error": (lambda v: v in ("raise", "skip"), "'raise' or 'skip'"),
    "max_skipped": (lambda v: type(v) in (int, float) and 0 <= v <= 1, "a share from 0 to 1"),
    "pattern": (
        lambda v: isinstance(v, str) and "{" in v,
        "a path with a column's name in braces, such as '{speaker}/{id}.wav'",
    ),
    "set": (
        lambda v: _maps_names(v, str, int, float),
        "a mapping of columns to single values, such as {language: en}",
    ),
    "where": (lambda v: _maps_names(v, object), "a mapping such as {language: [en, de]}"),
    "storage_options": (
        lambda v: _maps_names(v, object),
        "a mapping of a file system's arguments, such as {anon: true}",
    ),
    "hours": _POSITIVE,
    "window_seconds": _POSITIVE,
    "annotations": (_names_files, "a path, a mapping with a path, or a list of those"),
    "seed": (lambda v: isinstance(v, Integral) and int(v) >= 0, "a whole number from 0"),
}
