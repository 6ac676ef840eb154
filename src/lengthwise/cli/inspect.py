"""`lengthwise inspect`: describe a corpus, and list what is wrong with it."""

import argparse
import json
import math
import sys
import warnings
from collections.abc import Iterator
from itertools import groupby, takewhile
from operator import itemgetter
from typing import Any

from lengthwise.cli.reading_options import add_reading_options, reading_options
from lengthwise.data.corpus import Corpus
from lengthwise.data.inspection.description import describe, listed
from lengthwise.data.io.files import absolute, is_url, stamp
from lengthwise.data.io.globs import expand
from lengthwise.data.readers import without_companions
from lengthwise.data.readers.names import is_training
from lengthwise.data.readers.report import printable
from lengthwise.errors import ConfigError, CorpusError, import_extra

_FAULTS_FOUND = 1
_BAR_WIDTH = 40
_LISTED_CHARACTERS = 200
_LISTED_WITHOUT_CHECK = 10
_LISTED_SUSPECTS = 10


def run(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    if not 0 < arguments.batch_seconds < math.inf:
        raise ConfigError(f"--batch-seconds must be above 0, not {arguments.batch_seconds}.")
    if arguments.plot:
        import_extra("matplotlib", "plot", "--plot")
    _require_paths(arguments.corpus)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        report = _report(arguments)
    report["warnings"] = list(dict.fromkeys(str(warning.message) for warning in caught))
    report["warnings"] += _worst(report.get("suspects", []))
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        for line in _lines(report, arguments.check):
            print(_harmless(line))
    if arguments.plot and report["utterances"]:
        _plot(report, arguments.plot)
    return _FAULTS_FOUND if report["problems"] else 0


def _require_paths(patterns: list[str]) -> None:
    """A mistyped path is a wrong call, not a fault in a corpus."""
    for pattern in patterns:
        if not pattern.startswith("demo:") and not is_url(pattern):
            first = expand(absolute(pattern))[0]
            if stamp(first) is None:
                raise ConfigError(f"The corpus {first} does not exist. Check the path.")


def _report(arguments: argparse.Namespace) -> dict[str, Any]:
    options = reading_options(arguments) | {"features": arguments.features}
    options |= {"on_error": "skip", "max_skipped": 1.0}
    try:
        corpus = Corpus.read(arguments.corpus, **options)
    except CorpusError as error:
        problems = getattr(error, "skipped", None) or [("", str(error))]
        return {
            "corpus": ", ".join(arguments.corpus),
            "utterances": 0,
            "problems": listed(problems),
        }
    splits = _splits(arguments.corpus, options) if arguments.check else {}
    return describe(
        corpus, batch_seconds=arguments.batch_seconds, check=arguments.check, splits=splits
    )


def _splits(paths: list[str], options: dict[str, Any]) -> dict[str, Corpus]:
    """Training, then each path that is named as held out. Of two unnamed paths, the second is."""
    paths = without_companions(dict.fromkeys(paths))
    parts = [absolute(path).split("/") for path in paths]
    # Folders that all paths share say nothing, and a file's name outranks its folder's.
    shared = sum(
        1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*parts, strict=False))
    )
    named = (
        [kind for kind in map(is_training, each[shared:]) if kind is not None] for each in parts
    )
    kinds = [found[-1] if found else None for found in named]
    held = [path for path, kind in zip(paths, kinds, strict=True) if kind is False]
    if len(paths) == 2 and kinds[1] is None and not held:
        held = paths[1:]
    training = [path for path in paths if path not in held]
    if not held or not training:
        return {}
    try:
        return {"": Corpus.read(training, **options)} | {p: Corpus.read(p, **options) for p in held}
    except CorpusError as error:
        warnings.warn(f"The splits are not compared: {error}", stacklevel=2)
        return {}


def _worst(suspects: list[dict[str, Any]]) -> Iterator[str]:
    """The first few of each kind, which come ranked."""
    for kind, group in groupby(suspects, itemgetter("kind")):
        messages = [each["message"] for each in group]
        yield from messages[:_LISTED_SUSPECTS]
        if len(messages) > _LISTED_SUSPECTS:
            yield f"{len(messages) - _LISTED_SUSPECTS} more of the kind '{kind}'; --json lists all."


def _lines(report: dict[str, Any], check: bool) -> Iterator[str]:
    yield report["corpus"]
    if report["utterances"]:
        yield from (f"  {name:<14}{value}" for name, value in _facts(report) if value)
        yield ""
        yield from _histogram(**report["histogram"])
    yield ""
    yield from (f"Warning: {warning}" for warning in report["warnings"])
    problems = report["problems"]
    shown = problems if check else problems[:_LISTED_WITHOUT_CHECK]
    yield from (f"Problem: {problem['message']}" for problem in shown)
    count = f"{len(problems) or 'No'} problem{'' if len(problems) == 1 else 's'} found"
    if check and report["warnings"] and not problems:
        yield f"{count} in reading and decoding, but see the warnings."
    elif check or not report["utterances"]:
        yield f"{count}."
    else:
        yield f"{count} so far; --check decodes all the audio and lists every problem."


def _facts(report: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    def counted(counts: dict[Any, int], unit: str = "") -> str:
        return ", ".join(f"{value}{unit} ({count:,})" for value, count in counts.items())

    hours, batches = report["hours"], report["batches"]
    partly = 0 < report["examined"] < report["utterances"]
    sample = f", in a sample of {report['examined']:,}" if partly else ""
    yield "format", report["format"]
    yield "utterances", f"{report['utterances']:,}"
    yield "hours", f"{hours:,.2f}" if hours >= 1 else f"{hours:.4f} ({hours * 3600:,.1f} s)"
    yield "dropped", counted(report["dropped"])
    yield "speakers", report["speakers"]
    yield "sample rates", counted(report["sample_rates"], " Hz") + sample
    yield "channels", counted(report["channels"])
    yield "audio fields", ", ".join(report["audio_fields"]) or "none (features)"
    yield "columns", ", ".join(report["columns"])
    yield "durations", ", ".join(f"{k} {v:.2f} s" for k, v in report["durations"].items())
    yield "characters", _characters(report["characters"])
    yield "without text", report["without_text"]
    budget = f"{batches['batch_seconds']:g} s"
    if batches["steps"]:
        steps = f"{batches['steps']:,} an epoch"
        yield "padding", f"{batches['padding']:.1%} in batches of {budget} ({steps})"
    if tokens := report["tokens"]:
        yield "token padding", f"{tokens['padding']:.1%}, with characters as tokens"
        both = tokens["two_axes"]
        shares = f"{both['padding']:.1%} of audio and {both['token_padding']:.1%} of tokens"
        yield "on two axes", f"{shares}, with bucket_by: [duration, tokens]"
    if batches["over_budget"]:
        yield "over budget", f"{batches['over_budget']:,} longer than {budget}"


def _characters(counts: dict[str, int] | None) -> str:
    if counts is None:
        return "none (no transcripts)"
    common = sorted(sorted(counts, key=counts.__getitem__, reverse=True)[:_LISTED_CHARACTERS])
    more = f" and {len(counts) - len(common)} rarer" if len(counts) > len(common) else ""
    return f"{len(counts)}: {' '.join('<space>' if c == ' ' else c for c in common)}{more}"


def _histogram(edges: list[float], counts: list[int]) -> Iterator[str]:
    for low, high, count in zip(edges, edges[1:], counts, strict=False):
        bar = "#" * math.ceil(_BAR_WIDTH * count / max(counts))
        yield f"  {low:8.2f} - {high:8.2f} s {count:>10,}  {bar}".rstrip()


def _harmless(line: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return printable(line).encode(encoding, "backslashreplace").decode(encoding)


def _plot(report: dict[str, Any], path: str) -> None:
    figure = import_extra("matplotlib.figure", "plot", "--plot").Figure((7, 4), layout="tight")
    axes = figure.subplots()
    axes.stairs(report["histogram"]["counts"], report["histogram"]["edges"], fill=True)
    title = f"{report['utterances']:,} utterances, {report['hours']:,.3g} hours"
    axes.set(xlabel="duration (s)", ylabel="utterances", title=title)
    try:
        figure.savefig(path)
    except ValueError as error:
        raise ConfigError(f"The plot cannot be saved as {path}: {error}") from error
    print(f"Wrote {path}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lengthwise inspect",
        description="Describe a corpus and list its problems. The exit status is 1 if it has any.",
    )
    add = parser.add_argument
    add("corpus", nargs="+", help="a path, URL or glob in any format, or one for each split")
    add(
        "--check",
        action="store_true",
        help="decode all the audio, and list every problem and doubt",
    )
    add("--json", action="store_true", help="print the result as JSON")
    add(
        "--plot",
        nargs="?",
        const="durations.png",
        metavar="FILE",
        help="draw the durations (default: durations.png)",
    )
    add("--batch-seconds", type=float, default=200.0, help="the padded seconds in a batch (200)")
    add("--features", action="store_true", help="read a Kaldi directory's feats.scp")
    add_reading_options(parser)
    return parser
