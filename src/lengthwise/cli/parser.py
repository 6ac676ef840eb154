"""The argument parser of the Trainer's commands, and its errors in a few words."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jsonargparse
from lightning.pytorch.cli import LightningArgumentParser

from lengthwise.cli.configs import read_config

_MOST_LINES = 6
_UNKNOWN_KEY = re.compile(
    r"(?:accept (?:nested key|option)|Unrecognized arguments:|[Kk]ey|Option) '?-*([\w.]+)'?"
    r"(?: is not (?:expected|accepted))?"
)


class Parser(LightningArgumentParser):
    """Lightning's parser, reading config files in whatever encoding they were saved."""

    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> jsonargparse.Namespace:
        text = read_config(os.fspath(path))
        with jsonargparse.Path(path, mode="fr").relative_path_context():
            return self.parse_string(text, os.path.basename(path), *args, **kwargs)


def explain(message: str, known: Iterable[str]) -> str:
    """jsonargparse's message, cut to its point, with the nearest of the `known` options."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    short = " ".join(lines[:_MOST_LINES])
    names = set(known)
    for key in _unknown_keys(message):
        word = key.rpartition(".")[2]
        if word not in names and (close := difflib.get_close_matches(word, names, n=1)):
            return f"There is no option {key!r}. Did you mean {close[0]!r}?"
    return f"{short.rstrip('.')}. See --help for the options."


def _unknown_keys(message: str) -> Iterator[str]:
    return reversed(_UNKNOWN_KEY.findall(message))
