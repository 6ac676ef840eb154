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
from lengthwise.data.inspection import suspects
from lengthwise.data.inspection.suspects import Suspect
from lengthwise.data.io.progress import progress
from lengthwise.data.io.retries import outages_reported
from lengthwise.errors import CorpusError

_TASK_ROWS = 32


@dataclass
class AudioSummary:
    """How many of the `examined` utterances have each rate and channel count, and the bad ones."""

    examined: int = 0
    rates: Counter[int] = field(default_factory=Counter)
    channels: Counter[int] = field(default_factory=Counter)
    problems: list[tuple[str, str]] = field(default_factory=list)
    suspects: list[Suspect] = field(default_factory=list)
    # Of each decoded utterance's samples, and 0 for one that has none.
    digests: list[int] = field(default_factory=list)


@outages_reported()
def examine(corpus: Corpus, rows: np.ndarray, *, decode: bool) -> AudioSummary:
    """Read the headers of these rows' audio, and with `decode` all its samples or features."""
    total = AudioSummary()
    if corpus.has_features and not decode:
        return total
    order = np.argsort(np.argsort(corpus._view.by_recording())[rows])
    rows = rows[order]
    tasks = (rows[start : start + _TASK_ROWS] for start in range(0, len(rows), _TASK_ROWS))
    pool = ThreadPoolExecutor(THREADS)
    try:
        with progress("Decoding" if decode else "Reading headers", len(rows)) as advance:
            for found in pool.map(lambda task: _examine(corpus, task, decode), tasks):
                total.examined += found.examined
                total.rates += found.rates
                total.channels += found.channels
                total.problems += found.problems
                total.suspects += found.suspects
                total.digests += found.digests
                advance(found.examined)
    finally:
        pool.shutdown(cancel_futures=True)
    total.digests = [total.digests[place] for place in np.argsort(order).tolist()]
    return total


def _examine(corpus: Corpus, numbers: np.ndarray, decode: bool) -> AudioSummary:
    rows, found = corpus.take(numbers), AudioSummary(len(numbers))
    if corpus.has_features:
        found.problems += _bad_features(rows)
    found.digests = [0] * len(rows)
    for position, name in enumerate(rows.ids):
        for index, (field_name, sources) in enumerate(rows.sources.items()):
            try:
                channels = _examine_source(
                    sources[position], found if index == 0 else AudioSummary()
                )
                mono, each = _decoded(sources[position], channels) if decode else (None, [])
            except AudioError as error:
                found.problems.append((name, str(rows.explain(position, error))))
                continue
            if mono is not None:
                where = rows.where(position) + (f", {field_name}" if len(rows.sources) > 1 else "")
                for kind, score, why in suspects.in_samples(mono, each):
                    found.suspects.append(Suspect(kind, score, name, f"{where}: {why}"))
                if index == 0:
                    found.digests[position] = suspects.digest(mono)
    return found


def _bad_features(rows: Rows) -> Iterator[tuple[str, str]]:
    reader = FeatureReader()
    for position, name in enumerate(rows.ids):
        try:
            reader.read({"id": name} | {k: values[position] for k, values in rows.columns.items()})
        except CorpusError as error:
            yield name, str(rows.explain(position, error))


def _examine_source(source: Source, found: AudioSummary) -> int:
    """Count its rate and channels, check its segment, and return how many channels are mixed."""
    info = probe(source)
    found.rates[info.rate] += 1
    found.channels[info.channels] += 1
    segment_frames(source, info)
    return info.channels if source.channel is None else 1


def _decoded(source: Source, channels: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """The samples that training would get, and those of each channel that went into them."""
    reader = AudioReader(None)
    mono = reader.read(source)
    if channels == 1:
        return mono, [mono]
    return mono, [reader.read(source._replace(channel=number)) for number in range(channels)]
