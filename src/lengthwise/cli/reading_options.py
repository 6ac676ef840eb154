"""The options of `Corpus.read` as flags, for `inspect` and `pack`."""

import argparse
from typing import Any

import yaml

from lengthwise.data.readers.options import UNITS
from lengthwise.errors import ConfigError


def reading_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """What the flags of `add_reading_options` say, as options of `Corpus.read`."""
    names = ["format", "root", "audio", "segment_unit", "channel", "encoding", "quoting"]
    names += ["allow_commands", "min_duration", "max_duration"]
    chosen = {
        "pattern": arguments.pattern,
        "hours": arguments.hours,
        "set": dict(arguments.set),
        "where": {name: _condition(value) for name, value in arguments.where},
        "storage_options": {name: _setting(value) for name, value in arguments.storage_options},
    }
    # Flags that were not given are left out, since a user's own reader may not take them.
    given = {name: value for name, value in chosen.items() if value not in (None, {})}
    return (
        {name: getattr(arguments, name) for name in names}
        | given
        | {
            "columns": {role: name or None for role, name in arguments.columns},
            "replacements": dict(arguments.replacements),
        }
    )


def add_reading_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("options of Corpus.read").add_argument
    add("--format", help="a format's name or a reader's import path (default: detected)")
    add("--root", help="where relative audio paths start (default: the manifest's folder)")
    pairs: dict[str, Any] = {"type": _pair, "action": "append", "default": []}
    add("--columns", metavar="ROLE=NAME", help="a column's role, as in text=sentence", **pairs)
    add("--replacements", metavar="OLD=NEW", help="a placeholder's or prefix's value", **pairs)
    add("--pattern", help="columns from the audio's path, as in '{speaker}/{id}.wav'")
    add("--set", metavar="NAME=VALUE", help="a column with one value for all rows", **pairs)
    add("--where", metavar="NAME=VALUE", help="keep rows, as in 'snr={min: 10}'", **pairs)
    add("--storage-options", metavar="NAME=VALUE", help="for URLs, as in anon=true", **pairs)
    add("--hours", type=float, help="keep a random subset of this many hours")
    add("--audio", action="append", metavar="NAME", help="an audio column; repeat it for several")
    add("--segment-unit", choices=UNITS, help="the unit of the start and stop columns")
    add("--channel", type=int, help="the channel to take, from 0")
    add("--encoding", help="the encoding of the text files")
    add("--quoting", action=argparse.BooleanOptionalAction, help="whether quotes enclose cells")
    add("--allow-commands", action="store_true", help="run the commands in a Kaldi wav.scp")
    add("--min-duration", type=float, metavar="SECONDS", help="leave out shorter utterances")
    add("--max-duration", type=float, metavar="SECONDS", help="leave out longer utterances")


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def _setting(text: str) -> Any:
    """Only a flag or a mapping is YAML: a key of digits must stay text."""
    try:
        is_yaml = text.lower() in ("true", "false") or text.startswith("{")
        return yaml.safe_load(text) if is_yaml else text
    except yaml.YAMLError:
        raise ConfigError("--storage-options takes text, true, false or {name: value}.") from None


def _condition(text: str) -> Any:
    """A list or a mapping is YAML, in which every value but null stays text."""
    if not text.startswith(("[", "{")):
        return text

    def with_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: with_nulls(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(with_nulls, value))
        return None if value == "null" else value

    try:
        return with_nulls(yaml.load(text, yaml.BaseLoader))
    except yaml.YAMLError:
        raise ConfigError(f"--where takes [a, b] or {{min: 1, max: 2}}, not {text!r}.") from None
