"""Parsers of timed annotations: STM, RTTM, UEM, CTM, SRT, WebVTT and Praat's TextGrid.

They only read the file. Times are seconds of the recording, and nothing is said of where it is.
"""

import html
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from lengthwise.data.readers.manifest import IGNORED_UNTIL, Manifest
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

_BLANKS = "\ufeff\x1a \t\n"
_SECONDS = re.compile(r"(\d{1,9}(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_CLOCK = r"(?:(\d{1,4}):)?([0-5]?\d):([0-5]\d)[.,](\d{1,9})"
_CUE_TIMES = re.compile(rf"\s*{_CLOCK}\s*-->\s*{_CLOCK}(\s.*)?", re.ASCII | re.DOTALL)
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s([^<>]*)>")
_MARKUP = re.compile(
    r"<rt>[^<]*|</?(?:[biucv]|ruby|rt|lang|font)(?:[\s.][^<>]*)?>|<[\d:.]+>|\{\\[^{}]*\}", re.I
)
# A word such as <unk> may stand where a label such as <o,f0,male> or <NA> does.
_STM_LABEL = re.compile(r"<(?![A-Za-z_]{3,}>)[^<>]*>\s*")
_STM_IGNORED = "ignore_time_segment_in_scoring"
_STM_EXCLUDED = "excluded_region"
_RTTM_OTHER_TYPES = re.compile(
    "SPKR-INFO|SEGMENT|NOSCORE|NO_RT_METADATA|LEXEME|NON-LEX|NON-SPEECH|FILLER|EDIT|IP|SU|CB|A/P"
)
_PRAAT_TOKEN = re.compile(r'"[^"]*(?:""[^"]*)*"|![^\n]*|\[\d*\]|(?<![^\s=])[-+.\d]\S*')
_PRAAT_LINE_END = re.compile(r"[ \t\x1a]*(\n|!|$)")


class Span(NamedTuple):
    """One annotated stretch of time.

    Attributes:
        line: Where it is in the file.
        start: Seconds from the start of the recording.
        stop: Likewise.
        labels: What is said of it, such as `text`, `speaker` and `tier`.
        recording: Its recording's name or path. None means the one that the file is named after.
        channel: The channel as it is written, such as `A` or `1`.
    """

    line: int
    start: float
    stop: float
    labels: dict[str, Any]
    recording: str | None = None
    channel: str | None = None


def _seconds(field: str) -> float:
    if not _SECONDS.fullmatch(field):
        raise ValueError(f"{shown(field)} is no time in seconds, such as 1.25")
    return float(field)


def _by_line(
    manifest: Manifest, layout: str, parse: Callable[[int, str], Span | None]
) -> Iterator[Span]:
    for number, line in enumerate(manifest.lines(), 1):
        line = line.strip(_BLANKS)
        if line and not line.startswith((";;", "#")):
            try:
                span = parse(number, line)
            except ValueError as error:
                manifest.reject(number, f"{error}. Correct the line to `{layout}`.")
            else:
                yield from [span] if span else ()


def _fields(line: str, least: int, most: int, split: int = -1) -> list[str]:
    fields = line.split(maxsplit=split)
    if not least <= len(fields) <= most:
        raise ValueError(f"{shown(line)} has {len(fields)} fields")
    return fields


def stm(manifest: Manifest) -> Iterator[Span]:
    ignored = _ignored_stretches(manifest)

    def parse(number: int, line: str) -> Span | None:
        span = _stm_span(number, line)
        text, speaker = span.labels["text"], span.labels["speaker"]
        if _is_ignored(span) or (not text and speaker.lower() == "inter_segment_gap"):
            manifest.report.dropped["gaps that are marked to be ignored"] += 1
            return None
        starts, ends = ignored.get((span.recording, span.channel), ((), ()))
        if earlier := bisect_left(starts, span.stop):
            span.labels[IGNORED_UNTIL] = ends[earlier - 1]
        return span

    return _by_line(manifest, "recording channel speaker start end [<label>] text", parse)


def _stm_span(number: int, line: str) -> Span:
    recording, channel, speaker, start, stop, text, *_ = [*_fields(line, 5, 6, 5), ""]
    if label := _STM_LABEL.match(text):
        text = text[label.end() :]
    labels = {"text": text, "speaker": speaker}
    return Span(number, _seconds(start), _seconds(stop), labels, recording, channel)


def _is_ignored(span: Span) -> bool:
    """Whether it may hold speech that has no transcript. A plain gap holds none."""
    text = span.labels["text"].lower()
    return text == _STM_IGNORED or (not text and span.labels["speaker"].lower() == _STM_EXCLUDED)


def _ignored_stretches(manifest: Manifest) -> dict[Any, tuple[list[float], list[float]]]:
    """By recording and channel: their starts in order, and the latest end up to each."""
    found: dict[Any, list[tuple[float, float]]] = {}
    for line in manifest.lines():
        if _STM_IGNORED in (lower := line.lower()) or _STM_EXCLUDED in lower:
            with suppress(ValueError):  # It is reported when its turn comes.
                if _is_ignored(span := _stm_span(0, line.strip(_BLANKS))):
                    found.setdefault((span.recording, span.channel), []).append(span[1:3])
    ordered = {track: list(zip(*sorted(each), strict=True)) for track, each in found.items()}
    return {track: (list(a), list(accumulate(b, max))) for track, (a, b) in ordered.items()}


def rttm(manifest: Manifest) -> Iterator[Span]:
    def parse(number: int, line: str) -> Span | None:
        kind, recording, channel, start, duration, _, _, speaker, *_ = _fields(line, 8, 10)
        if _RTTM_OTHER_TYPES.fullmatch(kind.upper()):
            manifest.report.dropped["RTTM lines that are not of the type SPEAKER"] += 1
            return None
        if kind.upper() != "SPEAKER":
            raise ValueError(f"{shown(kind)} is no type of RTTM line")
        labels = {"speaker": None if speaker.upper() == "<NA>" else speaker}
        stop = round(_seconds(start) + _seconds(duration), 9)
        return Span(number, _seconds(start), stop, labels, recording, channel)

    return _by_line(manifest, "SPEAKER recording channel start duration <NA> <NA> speaker", parse)


def uem(manifest: Manifest) -> Iterator[Span]:
    def parse(number: int, line: str) -> Span:
        recording, channel, start, stop = _fields(line, 4, 4)
        return Span(number, _seconds(start), _seconds(stop), {}, recording, channel)

    return _by_line(manifest, "recording channel start end", parse)


def ctm(manifest: Manifest) -> Iterator[Span]:
    def parse(number: int, line: str) -> Span:
        recording, channel, start, duration, word, *more = _fields(line, 5, 8)
        labels: dict[str, Any] = {"text": word}
        if more and more[0].upper() not in ("NA", "<NA>"):
            try:
                labels["confidence"] = float(more[0])
            except ValueError:
                raise ValueError(f"{shown(more[0])} after the word is no confidence") from None
        stop = round(_seconds(start) + _seconds(duration), 9)
        return Span(number, _seconds(start), stop, labels, recording, channel)

    return _by_line(manifest, "recording channel start duration word [confidence]", parse)


def subtitles(manifest: Manifest) -> Iterator[Span]:
    """The cues of SRT and WebVTT: an optional name, the times, and text up to a blank line."""
    numbered = ((n, line.strip(_BLANKS)) for n, line in enumerate(manifest.lines(), 1))
    is_vtt = False
    for is_filled, group in groupby(numbered, lambda each: bool(each[1])):
        if not is_filled:
            continue
        numbers, lines = zip(*group, strict=True)
        is_vtt |= lines[0].startswith("WEBVTT")
        timed = [place for place, line in enumerate(lines) if "-->" in line]
        if is_vtt and not timed and lines[0].split()[0] in ("WEBVTT", "NOTE", "STYLE", "REGION"):
            continue
        times = _CUE_TIMES.fullmatch(lines[timed[0]]) if timed in ([0], [1]) else None
        if times is None:
            why = (
                f"{shown(' '.join(lines))} is not one cue. Write a line such as `00:00:01.000 --> "
                "00:00:02.500`, then the text, with blank lines only between cues."
            )
            manifest.reject(numbers[0], why)
            continue
        text = " ".join(lines[timed[0] + 1 :])
        voices = {html.unescape(voice.strip()) for voice in _VOICE.findall(text)}
        text = _MARKUP.sub("", text)
        labels = {"text": " ".join((html.unescape(text) if is_vtt else text).split())}
        labels |= {"speaker": voices.pop()} if len(voices) == 1 else {}
        parts = times.groups()
        yield Span(numbers[timed[0]], _clock(*parts[:4]), _clock(*parts[4:8]), labels)


def _clock(hours: str | None, minutes: str, seconds: str, fraction: str) -> float:
    return float(f"{int(hours or 0) * 3600 + int(minutes) * 60 + int(seconds)}.{fraction}")


def textgrid(manifest: Manifest) -> Iterator[Span]:
    """The labelled intervals of every tier. A point in time is a span of no length."""
    tokens = _PraatTokens(manifest)
    if not tokens.text().startswith("ooTextFile") or tokens.text() != "TextGrid":
        raise tokens.error("it is no TextGrid in Praat's text format")
    tokens.number(), tokens.number()
    for _ in range(int(tokens.number())):
        kind, tier = tokens.text(), tokens.text()
        if kind not in ("IntervalTier", "TextTier"):
            raise tokens.error(f"{shown(kind)} is no kind of tier")
        tokens.number(), tokens.number()
        for _ in range(int(tokens.number())):
            start = tokens.number()
            stop = tokens.number() if kind == "IntervalTier" else start
            if text := " ".join(tokens.text().split()):
                yield Span(tokens.line, start, stop, {"text": text, "tier": tier})
    if tokens.take() is not None:
        raise tokens.error("more follows than the sizes of its tiers say")


class _PraatTokens:
    """Praat reads only the numbers and the quoted texts, so its long and short forms are one."""

    def __init__(self, manifest: Manifest) -> None:
        self._path, self._content = manifest.path, manifest.text()
        self._matches = (m for m in _PRAAT_TOKEN.finditer(self._content) if m[0][0] not in "![")
        self.line, self._counted = 1, 0

    def take(self) -> str | None:
        match = next(self._matches, None)
        position = len(self._content) if match is None else match.start()
        self.line += self._content.count("\n", self._counted, position)
        self._counted = position
        return match[0] if match else None

    def text(self) -> str:
        token = self.take()
        if token is None or not token.startswith('"'):
            raise self._unexpected(token, "a text in quotes")
        # Otherwise a quote inside the text would silently end it.
        if not _PRAAT_LINE_END.match(self._content, self._counted + len(token)):
            raise self.error('a quote stands inside a text, where it must be written as ""')
        return token[1:-1].replace('""', '"')

    def number(self) -> float:
        token = self.take()
        if token is None or not _SECONDS.fullmatch(token.removeprefix("-")):
            raise self._unexpected(token, "a number")
        return float(token)

    def _unexpected(self, token: str | None, wanted: str) -> CorpusError:
        if token is None:
            return self.error(f"the file is cut short, where {wanted} should follow")
        return self.error(f"{shown(token)} stands where {wanted} should")

    def error(self, why: str) -> CorpusError:
        return CorpusError(f"{self._path}, line {self.line}: {why}. Save it from Praat as text.")
