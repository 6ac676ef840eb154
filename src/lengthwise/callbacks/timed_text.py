"""Timed words as CTM, SRT and WebVTT."""

import html
from collections.abc import Iterable, Iterator, Mapping

from lengthwise.ctc import Word
from lengthwise.errors import CorpusError

FORMATS = ("ctm", "srt", "vtt")
# A cue ends at a pause, and before it gets too long to read.
_PAUSE_SECONDS, _MOST_SECONDS, _MOST_CHARACTERS = 0.7, 7.0, 42
# By channel, from 1, the words of one recording.
Tracks = Mapping[int, list[Word]]


def ctm(recordings: Mapping[str, Tracks]) -> Iterator[str]:
    """Sorted by recording, channel and time, as sclite wants it."""
    names: dict[str, str] = {}
    for name in recordings:
        if (other := names.setdefault(_field(name), name)) != name:
            raise CorpusError(
                f"A CTM's fields hold no spaces, so the recordings {other!r} and {name!r} would "
                f"both be {_field(name)!r} in it. Rename one, or write subtitles instead."
            )
    for _, name in sorted(names.items()):
        tracks = recordings[name]
        for channel, words in sorted(tracks.items()):
            for text, start, end, score in sorted(words, key=lambda word: word.start):
                times = f"{start:.3f} {round(end, 3) - round(start, 3):.3f}"
                yield f"{_field(name)} {channel} {times} {_field(text)} {score:.3f}\n"


def _field(text: str) -> str:
    return "_".join(text.split())


def subtitles(tracks: Tracks, kind: str) -> Iterator[str]:
    cues = [cue for words in tracks.values() for cue in _cues(words)]
    yield "WEBVTT\n\n" * (kind == "vtt")
    for number, cue in enumerate(sorted(cues, key=lambda cue: cue[0].start), 1):
        times = " --> ".join(_clock(each, kind) for each in (cue[0].start, cue[-1].end))
        text = " ".join(" ".join(word.text for word in cue).split())
        if kind == "vtt":
            yield f"{times}\n{html.escape(text, quote=False)}\n\n"
        else:  # SRT has no escapes, and an arrow would read as another cue's times.
            yield f"{number}\n{times}\n{text.replace('-->', '→')}\n\n"


def _cues(words: Iterable[Word]) -> list[list[Word]]:
    cues: list[list[Word]] = []
    for word in sorted(words, key=lambda word: word.start):
        cue = cues[-1] if cues else []
        if (
            cue
            and cue[-1].start < word.start < cue[-1].end + _PAUSE_SECONDS
            and word.end - cue[0].start <= _MOST_SECONDS
            and len(" ".join(each.text for each in (*cue, word))) <= _MOST_CHARACTERS
        ):
            cue.append(word)
        else:
            cues.append([word])
    return cues


def _clock(seconds: float, kind: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    mark = "," if kind == "srt" else "."
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"
