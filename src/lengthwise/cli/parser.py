"""The argument parser of the Trainer's commands, and its errors in a few words."""

import difflib
import inspect
import os
import pkgutil
import re
import sys
import textwrap
from collections.abc import Iterable
from typing import Any

import jsonargparse
from lightning.pytorch.cli import LightningArgumentParser

from lengthwise.cli.configs import read_config

_MOST_CHARACTERS = 400
# What jsonargparse says of each member of a union, around the one line that matters.
_NOISE = re.compile(r"Does not validate against|Subtypes:|Errors:|Given value|.*'NoneType'>|$")
_UNKNOWN_KEY = re.compile(
    r"(?:accept (?:nested key|option)|[Uu]nrecognized arguments:|[Kk]ey|Option) '?-*([\w.]+)'?"
    r"(?: is not (?:expected|accepted))?"
)


class Parser(LightningArgumentParser):
    """Lightning's parser, reading config files in whatever encoding they were saved."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if os.getcwd() not in sys.path:
            # A class_path may name a module in the working folder, which goes last and hides none.
            sys.path.append(os.getcwd())

    def instantiate_classes(self, cfg: Any, **kwargs: Any) -> Any:
        # A clone, so that the config that is saved keeps the names.
        cfg = cfg.clone()
        _restore_functions(cfg)
        return super().instantiate_classes(cfg, **kwargs)

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> jsonargparse.Namespace:
        text = read_config(os.fspath(path))
        with jsonargparse.Path(path, mode="fr").relative_path_context():
            return self.parse_string(text, os.path.basename(path), *args, **kwargs)


def explain(message: str, known: Iterable[str]) -> str:
    """jsonargparse's message, cut to its point, with the nearest of the `known` options."""
    if re.search(r"required: \w+\.model$", message):
        return "There is no model. Pass --config with a YAML file or a packaged name, such as ctc."
    lines = dict.fromkeys(line.strip(" -") for line in message.splitlines())
    short = " ".join(line for line in lines if not _NOISE.match(line)) or message
    short = textwrap.shorten(short, _MOST_CHARACTERS)
    names = set(known)
    for key in reversed(_UNKNOWN_KEY.findall(message)):
        for word in [word for word in key.split(".") if word not in names]:
            if close := difflib.get_close_matches(word, names, n=1, cutoff=0.75):
                return f"There is no option {key!r}. Did you mean {close[0]!r}?"
    return f"{short.rstrip('.')}. See --help for the options."


def _restore_functions(node: Any) -> None:
    """jsonargparse leaves a builtin, such as torchaudio's default window, as its dotted name."""
    if isinstance(node, jsonargparse.Namespace):
        if "class_path" in node and "init_args" in node:
            parameters = inspect.signature(pkgutil.resolve_name(node.class_path)).parameters
            for name, value in vars(node.init_args).items():
                default = getattr(parameters.get(name), "default", None)
                if isinstance(value, str) and inspect.isbuiltin(default):
                    node.init_args[name] = pkgutil.resolve_name(value)
        node = list(vars(node).values())
    for child in node if isinstance(node, list) else ():
        _restore_functions(child)
