"""Data that reads and decodes well, but is probably wrong."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lengthwise.data.corpus import Corpus
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

# From the kind that does most harm to the one that does least.
KINDS = (
    "audio in training and test",
    "two transcripts",
    "digital silence",
    "channels cancel",
    "speaking rate",
    "speakers in training and test",
    "clipping",
)
# The fastest speakers reach about 30 characters a second, spaces included.
_FASTEST, _SLOWEST = 40.0, 1.0
_FEWEST_CHARACTERS, _FEWEST_SECONDS = 10, 10.0
_SILENT_SHARE = 0.9
_CLIPPED_SHARE = 0.001
# A mix 10 dB below that of channels that have nothing to do with each other.
_CANCELLED_POWER = 0.1
# Each of these is a whole syllable, which an alphabet spells with about three letters.
_SYLLABLE = re.compile("[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3]")


class Suspect(NamedTuple):
    """One finding. Within a kind, a higher `score` is worse."""

    kind: str
    score: float
    id: str
    message: str


def ranked(suspects: Sequence[Suspect]) -> list[Suspect]:
    return sorted(suspects, key=lambda each: (KINDS.index(each.kind), -each.score, each.id))


def digest(samples: np.ndarray) -> int:
    """The same number for the same sound in any lossless format; 0 for silence."""
    if not np.ptp(samples):
        return 0
    return int.from_bytes(hashlib.blake2b(samples.tobytes(), digest_size=7).digest(), "big")


def in_samples(
    mono: np.ndarray, channels: Sequence[np.ndarray]
) -> Iterator[tuple[str, float, str]]:
    """The kind, score and cause of what is wrong with samples, mixed down from `channels`."""
    powers = [float(np.mean(np.square(each, dtype=np.float64))) for each in (mono, *channels)]
    unrelated = sum(powers[1:]) / len(channels) ** 2
    if len(channels) > 1 and powers[0] < _CANCELLED_POWER * unrelated:
        lost = 1 - powers[0] / unrelated
        why = f"its channels cancel, and their mix loses {lost:.0%} of its power. Set `channel`."
        yield "channels cancel", lost, why
    elif (silent := float(np.mean(mono == 0)) if np.ptp(mono) else 1.0) >= _SILENT_SHARE:
        yield "digital silence", silent, f"{silent:.0%} of it is digital silence. Check its audio."
    clipped = max(map(_clipped_share, channels))
    if clipped >= _CLIPPED_SHARE:
        yield "clipping", clipped, f"{clipped:.1%} of its samples are clipped. Check its level."


def _clipped_share(samples: np.ndarray) -> float:
    """Samples that stay at full scale. A peak that only touches it is not clipped."""
    flat = (np.abs(samples[1:]) >= 0.99) & (samples[1:] == samples[:-1])
    return float((flat.sum() + (np.abs(samples) > 1).sum()) / len(samples))


def speaking_rates(corpus: Corpus) -> Iterator[Suspect]:
    texts = corpus.values("text") if corpus.has_text else ()
    for row, (text, seconds) in enumerate(zip(texts, corpus.durations, strict=False)):
        if not text:
            continue
        count = len(text) if text.isascii() else len(text) + 2 * len(_SYLLABLE.findall(text))
        rate = float(count / seconds)
        is_fast = rate > _FASTEST and count >= _FEWEST_CHARACTERS
        if is_fast or (rate < _SLOWEST and seconds >= _FEWEST_SECONDS):
            why = (
                f"{len(text)} characters in {seconds:.2f} s is an impossible speaking rate, "
                f"too {'fast' if is_fast else 'slow'}. Check its transcript and its segment."
            )
            yield _about(corpus, row, "speaking rate", max(rate / _FASTEST, _SLOWEST / rate), why)


def two_transcripts(corpus: Corpus, digests: np.ndarray) -> Iterator[Suspect]:
    """Rows with the samples of an earlier row and other words."""
    _, first, groups = np.unique(digests, return_index=True, return_inverse=True)
    for row in np.flatnonzero((first[groups] != np.arange(len(digests))) & (digests != 0)).tolist():
        rows = corpus.take([int(first[groups[row]]), row])
        if rows.texts is None or None in rows.texts:
            continue
        words = [re.findall(r"\w+", text.casefold()) for text in rows.texts]
        if words[0] != words[1]:
            score = 1 - len(set(words[0]) & set(words[1])) / len({*words[0], *words[1]})
            why = (
                f"one recording has two transcripts, {shown(rows.texts[1])} here and "
                f"{shown(rows.texts[0])} in {rows.where(0)}. Keep the right one."
            )
            yield _about(corpus, row, "two transcripts", score, why)


def shared(
    training: Corpus, test: Corpus, digests: Mapping[Corpus, np.ndarray], name: str
) -> Iterator[Suspect]:
    """What a held-out split has in common with training."""
    sounds = {sound: row for row, sound in enumerate(digests[training].tolist()) if sound}
    recordings = {place: row for row, place in enumerate(_recordings(training))}
    places = zip(digests[test].tolist(), _recordings(test), strict=False)
    for row, (sound, place) in enumerate(places):
        if (twin := sounds.get(sound, recordings.get(place))) is not None:
            what = "the same audio" if sound in sounds else "another part of its recording"
            why = (
                f"it is in {name}, and {what} is in training, in "
                f"{training.take([twin]).where(0)}. Remove it from one of the two."
            )
            yield _about(test, row, "audio in training and test", float(sound in sounds), why)
    try:
        known = set(map(str, training.distinct("speaker"))) - {"", "N/A"}
        heard = [str(speaker) for speaker in test.values("speaker") if str(speaker) in known]
    except CorpusError:
        return
    for speaker, count in zip(*np.unique(heard, return_counts=True), strict=True):
        why = (
            f"The speaker {shown(str(speaker))} is in training and has {count} utterances in "
            f"{name}. Split by speaker, unless that is meant."
        )
        yield Suspect("speakers in training and test", float(count), str(speaker), why)


def _recordings(corpus: Corpus) -> Iterator[tuple[object, ...]]:
    for row in corpus if corpus.audio_fields else ():
        source = row[corpus.audio_fields[0]]
        # Audio in memory has no path to tell it by.
        yield source.path, source.byte_offset, source.cell, id(source.data), source.item


def _about(corpus: Corpus, row: int, kind: str, score: float, why: str) -> Suspect:
    rows = corpus.take([row])
    return Suspect(kind, score, rows.ids[0], f"{rows.where(0)}: {why}")
