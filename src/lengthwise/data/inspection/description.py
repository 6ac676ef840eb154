"""The figures that describe a corpus, as plain values that JSON can hold."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from lengthwise.data.audio.cache_index import key_of
from lengthwise.data.corpus.corpus import Corpus
from lengthwise.data.inspection import suspects
from lengthwise.data.inspection.checking import AudioSummary, examine
from lengthwise.data.inspection.suspects import Suspect
from lengthwise.data.planning import Budget, Planner
from lengthwise.data.readers.names import is_training
from lengthwise.errors import CorpusError

SAMPLED_HEADERS = 1000
_BINS = 10


def describe(
    corpus: Corpus, *, batch_seconds: float, check: bool, splits: Mapping[str, Corpus] | None = None
) -> dict[str, Any]:
    """With `check` all audio is decoded; otherwise the headers of an even sample are read.

    `splits` are parts of the corpus to compare, training first. By default its column says.
    """
    durations = corpus.durations
    count = len(corpus) if check else min(len(corpus), SAMPLED_HEADERS)
    audio = examine(corpus, np.arange(count) * len(corpus) // count, decode=check)
    problems = [*corpus.skipped, *audio.problems]
    counts, edges = np.histogram(durations, _BINS if np.ptp(durations) > 1e-6 else 1)
    return {
        "corpus": corpus.name,
        "format": corpus.format,
        "utterances": len(corpus),
        "hours": float(durations.sum() / 3600),
        "speakers": _speakers(corpus),
        "audio_fields": list(corpus.audio_fields),
        "columns": [name for name in corpus.columns if not name.startswith("feats_")],
        "dropped": corpus.dropped,
        "durations": {
            "min": float(durations.min()),
            "median": float(np.median(durations)),
            "mean": float(durations.mean()),
            "max": float(durations.max()),
        },
        "histogram": {"edges": edges.clip(min=0).tolist(), "counts": counts.tolist()},
        "examined": audio.examined,
        "decoded": audio.examined if check else 0,
        "sample_rates": dict(sorted(audio.rates.items())),
        "channels": dict(sorted(audio.channels.items())),
        "characters": corpus.characters() if corpus.has_text else None,
        "without_text": sum(not text for text in corpus.values("text"))
        if corpus.has_text
        else None,
        **_batches(corpus, batch_seconds),
        "problems": listed(problems),
        "suspects": [each._asdict() for each in _suspects(corpus, audio, splits)] if check else [],
    }


def _suspects(
    corpus: Corpus, audio: AudioSummary, splits: Mapping[str, Corpus] | None
) -> list[Suspect]:
    digests = np.array(audio.digests, np.int64)
    found = [*audio.suspects, *suspects.speaking_rates(corpus)]
    found += suspects.two_transcripts(corpus, digests)
    if splits := splits or _splits_by_column(corpus):
        known = dict(zip(_keys(corpus), audio.digests, strict=False))
        by_split = {split: _digests(split, known) for split in splits.values()}
        training, *_ = splits.values()
        for name, split in list(splits.items())[1:]:
            found += suspects.shared(training, split, by_split, name)
    return suspects.ranked(found)


def _splits_by_column(corpus: Corpus) -> dict[str, Corpus]:
    if "split" not in corpus.columns:
        return {}
    names = np.array([str(name) for name in corpus.values("split")])
    kinds = {str(name): is_training(name) for name in np.unique(names)}
    training = np.isin(names, [name for name, kind in kinds.items() if kind])
    held = {name: corpus.select(names == name) for name, kind in kinds.items() if kind is False}
    return {"": corpus.select(training), **held} if training.any() and held else {}


def _keys(corpus: Corpus) -> Iterator[tuple[int, int]]:
    return (key_of(row[field]) for field in corpus.audio_fields[:1] for row in corpus)


def _digests(split: Corpus, known: Mapping[tuple[int, int], int]) -> np.ndarray:
    """Nothing is decoded again, except rows that the whole left out for their ids."""
    digests = np.array([known.get(key, -1) for key in _keys(split)], np.int64)
    if len(rows := np.flatnonzero(digests < 0)):
        digests[rows] = examine(split, rows, decode=True).digests
    return digests


def listed(problems: list[tuple[str, str]]) -> list[dict[str, str]]:
    return [{"id": name, "message": message} for name, message in problems]


def _speakers(corpus: Corpus) -> int | None:
    try:
        return len(corpus.distinct("speaker"))
    except CorpusError:
        return None


def _batches(corpus: Corpus, seconds: float) -> dict[str, Any]:
    durations, budget = corpus.durations, Budget(size=seconds)
    over = int((durations > seconds).sum())
    summary = {"batch_seconds": seconds, "steps": 0, "padding": None, "over_budget": over}
    if over == len(corpus):
        return {"batches": summary, "tokens": None}
    planner = partial(Planner, durations, budget, archives=corpus.shards())
    plan = planner().plan(0)
    summary |= {"steps": plan.steps, "padding": plan.padding(durations)}
    if not corpus.has_text:
        return {"batches": summary, "tokens": None}
    # Characters are the default tokens.
    tokens = np.fromiter((len(text or "") for text in corpus.values("text")), np.int32)
    both = planner(tokens=tokens, by_tokens=True).plan(0)
    two_axes = {"padding": both.padding(durations), "token_padding": both.padding(tokens)}
    return {"batches": summary, "tokens": {"padding": plan.padding(tokens), "two_axes": two_axes}}
