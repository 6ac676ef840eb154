"""The figures that describe a corpus, as plain values that JSON can hold."""

from typing import Any

import numpy as np

from lengthwise.data.corpus.corpus import Corpus
from lengthwise.data.inspection.checking import examine
from lengthwise.data.planning import Budget, Planner
from lengthwise.errors import CorpusError

SAMPLED_HEADERS = 1000
_BINS = 10


def describe(corpus: Corpus, *, batch_seconds: float, check: bool) -> dict[str, Any]:
    """With `check` all audio is decoded; otherwise the headers of an even sample are read."""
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
        "batches": _batches(corpus, batch_seconds),
        "problems": listed(problems),
    }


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
        return summary
    planner = Planner(durations, budget, archives=corpus.shards())
    return summary | {
        "steps": int(planner.steps()),
        "padding": float(planner.plan(0).padding(durations)),
    }
