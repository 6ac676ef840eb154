"""A corpus's timed labels: matched to its recordings once, and looked up for each batch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lengthwise.data.audio import AudioError, Source
from lengthwise.data.audio.source import END_SLACK_SECONDS
from lengthwise.data.corpus.arrays import TEXT, as_list
from lengthwise.data.corpus.recordings import recording_seconds
from lengthwise.data.io.files import Files, absolute
from lengthwise.data.io.globs import expand
from lengthwise.data.io.remote import storage_for
from lengthwise.data.io.text import ReadAgain, TextReader
from lengthwise.data.readers import timed_labels
from lengthwise.data.readers.annotations import Span
from lengthwise.data.readers.finder import without_ending
from lengthwise.data.readers.manifest import Manifest
from lengthwise.data.readers.options import Options
from lengthwise.data.readers.report import Report, shown

Regions = dict[str, list[tuple[float, float]]]
_TEXTS = ("label", "speaker", "text", "tier")


class Annotation(NamedTuple):
    """A labelled stretch, in seconds of its recording, whole even where the audio has only part."""

    start: float
    stop: float
    label: str
    speaker: str | None = None
    text: str | None = None
    tier: str | None = None


class Recording(NamedTuple):
    """What a corpus knows of one: how far its rows reach, and its audio if it has any."""

    end: float
    source: Source | None


class TimedLabels:
    """All annotations by recording and start, with no Python object for each."""

    def __init__(self, spans: dict[str, list[Span]]) -> None:
        ordered = [sorted(each, key=lambda span: span[1:3]) for each in spans.values()]
        edges = np.cumsum([0, *map(len, ordered)]).tolist()
        self._places = dict(zip(spans, pairwise(edges), strict=True))
        flat = [span for each in ordered for span in each]
        self._starts, self._stops = (np.array([s[at] for s in flat], float) for at in (1, 2))
        self._channels = np.array([n for each in ordered for n in _channels(each)], np.int16)
        self._reach = self._stops.copy()
        for first, end in self._places.values():
            np.maximum.accumulate(self._stops[first:end], out=self._reach[first:end])
        self._texts = pa.record_batch(
            {name: pa.array([s.labels.get(name) for s in flat], TEXT) for name in _TEXTS}
        )

    def within(
        self, recording: str, start: float, stop: float, channel: int | None
    ) -> list[Annotation]:
        """Those that overlap these seconds. Touching is no overlap, except for a point at start."""
        first, end = self._places.get(recording, (0, 0))
        end = first + int(self._starts[first:end].searchsorted(stop))
        first += int(self._reach[first:end].searchsorted(start))
        rows = np.arange(first, end)
        rows = rows[(self._stops[rows] > start) | (self._starts[rows] == start)]
        if channel is not None:
            rows = rows[np.isin(self._channels[rows], (channel, -1))]
        texts = map(as_list, self._texts.take(pa.array(rows)).columns)
        times = self._starts[rows].tolist(), self._stops[rows].tolist()
        return list(map(Annotation._make, zip(*times, *texts, strict=True)))


def _channels(spans: list[Span]) -> list[int]:
    """From 0, or -1 for all. As NIST writes them, a 1 on every line stands for the recording."""
    names = [(span.channel or "").upper() for span in spans]
    first = 0 if "0" in names else 1
    numbers = [
        int(name) - first if name.isdecimal() and len(name) < 4 else {"A": 0, "B": 1}.get(name, -1)
        for name in names
    ]
    return numbers if max(numbers) > 0 or "A" in names else [-1] * len(names)


def read_annotations(
    name: str, options: Options, recordings: dict[str, Recording], aliases: dict[str, str]
) -> tuple[TimedLabels, Regions | None]:
    """The labels of a corpus's recordings, and their scored regions if there is a UEM.

    `aliases` gives other names by which a file may mean a recording.
    """
    report, files = Report(options), Files(storage_for(options.storage_options))
    blank = Manifest("", options, files, report, TextReader(options.encoding, report.warn))
    matcher = _Matcher(name, recordings, aliases)
    labels: dict[str, list[Span]] = defaultdict(list)
    regions: Regions | None = None
    for file, wanted in _files(blank, options.annotations):
        kind = timed_labels.kind_of(file)
        try:
            found = list(matcher.matched(file, timed_labels.spans_of(file, kind, wanted)))
        except ReadAgain:
            found = list(matcher.matched(file, timed_labels.spans_of(file, kind, wanted)))
        if kind == timed_labels.UEM:
            regions = regions or {}
        for recording, span in found:
            if kind != timed_labels.UEM:
                labels[recording].append(span)
            elif regions is not None:
                regions.setdefault(recording, []).append((span.start, span.stop))
    if report.skipped:
        report.warn(f"{name}: skipped {len(report.skipped)} annotations: {report.skipped[0][1]}")
    if regions is None and (bare := recordings.keys() - labels.keys()):
        report.warn(
            f"{name}: {len(bare)} of {len(recordings)} recordings have no annotations, such as "
            f"{shown(min(bare))}, so all their frames count as unlabelled. If that is meant, list "
            "the annotated regions in a UEM file."
        )
    elif not labels:
        report.warn(f"{name}: its annotations hold regions but no labels. Name the labels' files.")
    if regions is not None and (unscored := recordings.keys() - regions.keys()):
        report.leave_out(name, "recordings", "line in the UEM", unscored)
    return TimedLabels(labels), regions


def _files(blank: Manifest, option: Any) -> Iterator[tuple[Manifest, timed_labels.Wanted]]:
    chosen: dict[tuple[str, str], tuple[Manifest, timed_labels.Wanted]] = {}
    for wanted in timed_labels.wanted_by(option):
        for path in expand(absolute(wanted.path), blank.files.storage):
            for file in timed_labels.files_of(blank.at(path)):
                chosen[file.path, repr(wanted[1:])] = file, wanted
    yield from chosen.values()
    if not any(timed_labels.kind_of(file) == timed_labels.UEM for file, _ in chosen.values()):
        for file, wanted in chosen.values():
            if beside := timed_labels.uem_beside(file):
                yield blank.at(beside), wanted


class _Matcher:
    def __init__(
        self, name: str, recordings: dict[str, Recording], aliases: dict[str, str]
    ) -> None:
        self._name, self._recordings = name, recordings
        self._known = aliases | {each: each for each in recordings}

    def _find(self, file: Manifest, written: str) -> str | None:
        """A name may have an ending or a language after it, or be told apart by its folders."""
        folders = file.folder.split("/")
        for name in (written, without_ending(written), written.rpartition(".")[0]):
            for depth in range(len(folders)):
                if found := self._known.get("/".join([*folders[len(folders) - depth :], name])):
                    return found
        return None

    def matched(self, file: Manifest, spans: Iterator[Span]) -> Iterator[tuple[str, Span]]:
        found: dict[Any, str | None] = {}
        for span in spans:
            if span.recording not in found:
                found[span.recording] = self._find(file, span.recording or "")
            if (name := found[span.recording]) is None:
                file.reject(
                    span.line,
                    f"its recording {shown(span.recording)} is not in {self._name}, which has "
                    f"{_some(list(self._recordings))}. Correct the name, or give only this split's "
                    "annotations.",
                )
            elif span.stop > (end := self._end(name, span.stop)) + END_SLACK_SECONDS:
                file.reject(
                    span.line,
                    f"it runs from {span.start:g} to {span.stop:g} s, but {shown(name)} lasts "
                    f"{end:g} s. Correct the times, and check that they are seconds.",
                )
            else:
                yield name, span

    def _end(self, name: str, wanted: float) -> float:
        """The recording's length. Its header is read only for a time beyond all its rows."""
        end, source = self._recordings[name]
        if wanted > end and source is not None:
            try:
                end = recording_seconds(source)
            except AudioError:  # That is reported for its rows, when they are decoded.
                end = np.inf
            self._recordings[name] = Recording(end, None)
        return end


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(shown, names[:3])) + " and others" * (len(names) > 3)
