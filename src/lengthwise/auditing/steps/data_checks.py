"""Checks on the data rather than the model: resampling, stated durations, and room for CTC."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from lengthwise.auditing.drift import Miscounts, with_miscounts
from lengthwise.auditing.findings import Finding
from lengthwise.auditing.steps.timeline import StepAxis
from lengthwise.losses.ctc import frames_needed
from lengthwise.padded import PaddedData
from lengthwise.padded.data import name_utterances

# Manifests round their durations, and MP3 decoders differ by the encoder's delay.
_STATED_SLACK_SECONDS = 0.1
# Resamplers round up, down or to the nearest sample.
_RESAMPLING_SLACK = 1
# Only the transcripts with the most letters for their duration are tokenized.
_MOST_TOKENIZED = 500
_DOUBT_FRAMES, _MOST_RUNS = 1, 20
_CTC_REMEDY = "Subsample less, use longer tokens, or leave such utterances out."


def check_loader(
    padded: PaddedData, origins: Iterable[Any], rows: list[int], sample_rate: int
) -> list[Finding]:
    """Compare the batch's counts with its files' own, and those with what the manifest states."""
    resampled: Miscounts = {}
    stated: Miscounts = {}
    counts = padded.host_counts.tolist()
    for item, origin in enumerate(origins):
        if origin is None or item not in rows:
            continue
        rate, samples, seconds = origin
        exact = samples * sample_rate / rate
        if abs(counts[item] - exact) > _RESAMPLING_SLACK:
            resampled[item] = (counts[item], round(exact))
        if seconds is not None and abs(seconds - samples / rate) > _STATED_SLACK_SECONDS:
            stated[item] = (round(seconds * sample_rate), round(exact))
    checks = [
        (
            "loader",
            resampled,
            f"The counts are not those of the files resampled to {sample_rate} Hz.",
            "Look for a damaged file, or a step of loading that trims or skips resampling.",
        ),
        (
            "manifest",
            stated,
            f"The stated durations, here in samples at {sample_rate} Hz, are not those decoded.",
            "Batches are planned from them. Correct or drop them; `lengthwise inspect` lists all.",
        ),
    ]
    return [
        with_miscounts(
            Finding("drift", stage, [], padded.ids, "data"), "drift", wrong, problem, remedy
        )
        for stage, wrong, problem, remedy in checks
        if wrong
    ]


def ctc_room_in_batch(axis: StepAxis, needs: dict[int, int], ids: list[str] | None) -> str | None:
    """A warning if some utterance of the batch has fewer frames than CTC needs for its target."""
    short = [item for item, need in needs.items() if axis.counts[item] + axis.slack < need]
    if not short:
        return None
    return (
        f"The encoder leaves too few frames for CTC in {name_utterances(short, ids)}: the first "
        f"has {axis.counts[short[0]]} and needs {needs[short[0]]}. {_CTC_REMEDY}"
    )


def ctc_room_in_corpus(
    frames_for: Callable[[int], int], corpus: Any, encode: Callable[[str], Any], sample_rate: int
) -> str | None:
    """A warning if an encoder with this map of counts leaves too few frames in a corpus."""
    samples = np.round(np.asarray(corpus.durations) * sample_rate).astype(np.int64)
    texts = list(corpus.values("text"))
    letters = np.array([len(text or "") for text in texts])
    rows = np.argsort(-letters / np.maximum(samples, 1), kind="stable")[:_MOST_TOKENIZED]
    needs = np.array([frames_needed(encode(texts[row] or "")) for row in rows])
    frames = _frames(frames_for, samples[rows], needs)
    short = np.flatnonzero(frames < needs)
    if not len(short):
        return None
    worst = short[np.argsort((frames - needs)[short], kind="stable")][:5]
    ids = corpus.take(rows[worst].tolist()).ids
    examples = [
        f"{name!r} has {frames[at]} and needs {needs[at]}"
        for name, at in zip(ids, worst, strict=True)
    ]
    number = f"{'at least ' * (len(samples) > _MOST_TOKENIZED)}{len(short)} of {len(samples)}"
    return (
        f"The encoder leaves too few frames for CTC in {number} training utterances: "
        f"{', '.join(examples)}. {_CTC_REMEDY}"
    )


def _frames(frames_for: Callable[[int], int], samples: np.ndarray, needs: np.ndarray) -> np.ndarray:
    """Frames are close to linear in samples, so only the closest cases are really run."""
    ends = [int(samples.min()), int(samples.max())]
    frames = np.ceil(np.interp(samples, ends, [frames_for(each) for each in ends])).astype(np.int64)
    doubtful = np.unique(samples[np.abs(frames - needs) <= _DOUBT_FRAMES])
    for count in doubtful[:_MOST_RUNS].tolist():
        frames[samples == count] = frames_for(count)
    return frames
