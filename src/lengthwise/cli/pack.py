"""`lengthwise pack`: write a corpus as WebDataset shards with an index."""

import argparse
import json
import sys

from lengthwise.cli.reading_options import add_reading_options, reading_options
from lengthwise.data.corpus import Corpus
from lengthwise.data.shards import PackResult, pack
from lengthwise.data.shards.encoding import AUDIO_FORMATS

_LISTED = 20


def run(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    tolerance = {"on_error": arguments.on_error, "max_skipped": arguments.max_skipped}
    corpus = Corpus.read(arguments.corpus, **reading_options(arguments) | tolerance)
    result = pack(
        corpus,
        arguments.folder,
        shard_seconds=arguments.shard_seconds,
        audio_format=arguments.audio_format,
        sample_rate=arguments.sample_rate,
        seed=arguments.seed,
        **tolerance,
    )
    _report(result._replace(skipped=[*corpus.skipped, *result.skipped]), arguments)
    return 0


def _report(result: PackResult, arguments: argparse.Namespace) -> None:
    if arguments.json:
        skipped = [{"id": name, "reason": why} for name, why in result.skipped]
        print(json.dumps(result._asdict() | {"skipped": skipped}, indent=2))
        return
    for _, why in result.skipped[:_LISTED]:
        print(f"Skipped {why}", file=sys.stderr)
    print(
        f"{arguments.folder}: {result.utterances} utterances, {result.seconds / 3600:.2f} hours, "
        f"{result.shards} shards ({result.written} written now), {len(result.skipped)} skipped"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lengthwise pack",
        description="Write a corpus as WebDataset tars with an index. "
        "If it is interrupted, the same command goes on where it stopped.",
    )
    add = parser.add_argument
    add("corpus", help="a path or URL in any supported format")
    add("folder", help="the local folder to write")
    add("--shard-seconds", type=float, default=3600.0, help="audio in a shard (default: 3600)")
    add(
        "--audio-format",
        choices=AUDIO_FORMATS,
        default="keep",
        help="keep (default) copies whole files and writes segments as FLAC; "
        "flac and wav write everything as 16-bit mono",
    )
    add("--sample-rate", type=int, help="resample to this rate")
    add("--seed", type=int, default=0, help="decides which utterances share a shard")
    add("--on-error", choices=("raise", "skip"), default="raise", help="what to do with bad rows")
    add("--max-skipped", type=float, default=0.01, help="the share that may be skipped")
    add("--json", action="store_true", help="print the result as JSON")
    add_reading_options(parser)
    return parser
