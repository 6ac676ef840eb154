"""Opening or decoding a corpus's audio to learn its rates and find every bad recording."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from lengthwise.data.audio import AudioError, AudioReader, Source, probe, segment_frames
from lengthwise.data.audio.decoding import THREADS
from lengthwise.data.corpus.corpus import Corpus
from lengthwise.data.corpus.rows import Rows
from lengthwise.data.features import FeatureReader
from lengthwise.data.io.progress import progress
from lengthwise.errors import CorpusError

_TASK_ROWS = 32


@dataclass
class Findings:
    """How many of the `examined` utterances have each rate and channel count, and the bad ones."""

    examined: int = 0
    rates: Counter[int] = field(default_factory=Counter)
    channels: Counter[int] = field(default_factory=Counter)
    problems: list[tuple[str, str]] = field(default_factory=list)


def examine(corpus: Corpus, rows: np.ndarray, *, decode: bool) -> Findings:
    """Read the headers of these rows' audio, and with `decode` all its samples or features."""
    total = Findings()
    if corpus.has_features and not decode:
        return total
    tasks = (rows[start : start + _TASK_ROWS] for start in range(0, len(rows), _TASK_ROWS))
    pool = ThreadPoolExecutor(THREADS)
    try:
        with progress("Decoding" if decode else "Reading headers", len(rows)) as advance:
            for found in pool.map(lambda task: _examine(corpus, task, decode), tasks):
                total.examined += found.examined
                total.rates += found.rates
                total.channels += found.channels
                total.problems += found.problems
                advance(found.examined)
    finally:
        pool.shutdown(cancel_futures=True)
    return total


def _examine(corpus: Corpus, numbers: np.ndarray, decode: bool) -> Findings:
    rows, found = corpus.take(numbers), Findings(len(numbers))
    if corpus.has_features:
        found.problems += _bad_features(rows)
    for position, name in enumerate(rows.ids):
        for index, sources in enumerate(rows.sources.values()):
            try:
                _examine_source(sources[position], found if index == 0 else Findings(), decode)
            except AudioError as error:
                found.problems.append((name, str(rows.explain(position, error))))
    return found


def _bad_features(rows: Rows) -> Iterator[tuple[str, str]]:
    reader = FeatureReader()
    for position, name in enumerate(rows.ids):
        try:
            reader.read({"id": name} | {k: values[position] for k, values in rows.columns.items()})
        except CorpusError as error:
            yield name, str(rows.explain(position, error))


def _examine_source(source: Source, found: Findings, decode: bool) -> None:
    info = probe(source)
    found.rates[info.rate] += 1
    found.channels[info.channels] += 1
    if decode:
        AudioReader(None).read(source)
    else:
        segment_frames(source, info)
