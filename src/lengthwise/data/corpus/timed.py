"""A corpus's timed labels: matched to its recordings once, and looked up for each batch."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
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
from lengthwise.data.readers.options import ReadOptions
from lengthwise.data.readers.report import ReadReport, locate, shown
from lengthwise.errors import CorpusError

# By recording, each span with its channel: from 0, or -1 for all.
Spans = dict[str, list[tuple[Span, int]]]
_TEXTS = ("label", "speaker", "text", "tier")


class Annotation(NamedTuple):
    """A labelled stretch of a recording. It stays whole even if the audio covers only part.

    Attributes:
        start: In seconds of the recording.
        stop: In seconds of the recording.
        label: What `frame_targets` takes for the class: by default the speaker or the text.
        speaker: Who speaks, if the file says.
        text: What is said, if the file says.
        tier: A TextGrid's tier, or the name of a Lhotse alignment.
    """

    start: float
    stop: float
    label: str
    speaker: str | None = None
    text: str | None = None
    tier: str | None = None


class RecordingInfo(NamedTuple):
    """What a corpus knows of one.

    Attributes:
        end: How far its rows reach.
        source: Its audio, if it has any.
        audio: For each channel that rows are on, the names of their audio: one, if all is well.
    """

    end: float
    source: Source | None
    audio: dict[int | None, set[str]]


class TimedLabels:
    """All annotations by recording and start, with no Python object for each."""

    def __init__(self, spans: Spans) -> None:
        ordered = [sorted(each, key=lambda pair: pair[0][1:3]) for each in spans.values()]
        edges = np.cumsum([0, *map(len, ordered)]).tolist()
        self._places = dict(zip(spans, pairwise(edges), strict=True))
        flat = [span for each in ordered for span, _ in each]
        self._starts, self._stops = (np.array([s[at] for s in flat], float) for at in (1, 2))
        self._channels = np.array([n for each in ordered for _, n in each], np.int16)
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


def read_annotations(
    name: str, options: ReadOptions, recordings: dict[str, RecordingInfo], aliases: dict[str, str]
) -> tuple[TimedLabels, Spans | None]:
    """The labels of a corpus's recordings, and their scored regions if there is a UEM.

    `aliases` gives other names by which a file may mean a recording.
    """
    report, files = ReadReport(options), Files(storage_for(options.storage_options))
    blank = Manifest("", options, files, report, TextReader(options.encoding, report.warn))
    matcher = _Matcher(name, recordings, aliases)
    by_kind: dict[str, list[tuple[str, Span, int]]] = {}
    with_channels = set[str]()
    for file, wanted in _files(blank, options.annotations):
        kind = timed_labels.kind_of(file)
        try:
            spans = list(timed_labels.spans_of(file, kind, wanted))
        except ReadAgain:
            spans = list(timed_labels.spans_of(file, kind, wanted))
        found = by_kind.setdefault(kind, [])
        for span, channel in zip(spans, timed_labels.channel_numbers(kind, spans), strict=True):
            if timed_labels.is_for_one_channel(file, kind, span.channel, channel):
                with_channels.add(kind)
            if recording := matcher.match(file, span, (str(wanted.path), kind, channel)):
                found.append((recording, span, channel))
    labels: Spans = {}
    scored: Spans = {}
    for kind, found in by_kind.items():
        into = scored if kind == timed_labels.UEM else labels
        for recording, span, channel in found:
            into.setdefault(recording, []).append((span, channel if kind in with_channels else -1))
    regions = scored if timed_labels.UEM in by_kind else None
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
    if regions is None and (sides := _bare_channels(recordings, labels)):
        report.warn(
            f"{name}: {len(sides)} channels have no annotations though their recordings have some, "
            f"such as channel {sides[0][1]} (from 0) of {shown(sides[0][0])}, so all their frames "
            "count as unlabelled. In a file, channels are A and B, or count from 1 unless it has a "
            "0. If that is meant, list the annotated regions in a UEM file."
        )
    if regions is not None and (unscored := recordings.keys() - regions.keys()):
        report.leave_out(name, "recordings", "line in the UEM", unscored)
    return TimedLabels(labels), regions


def _bare_channels(recordings: dict[str, RecordingInfo], labels: Spans) -> list[tuple[str, int]]:
    named = {name: {channel for _, channel in spans} for name, spans in labels.items()}
    return [
        (name, channel)
        for name, channels in named.items()
        for channel in recordings[name].audio
        if channel is not None and channels.isdisjoint((channel, -1))
    ]


def _files(blank: Manifest, option: Any) -> Iterator[tuple[Manifest, timed_labels.AnnotationEntry]]:
    chosen: dict[tuple[str, str], tuple[Manifest, timed_labels.AnnotationEntry]] = {}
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
        self, name: str, recordings: dict[str, RecordingInfo], aliases: dict[str, str]
    ) -> None:
        self._name, self._recordings = name, recordings
        self._known = aliases | {each: each for each in recordings}
        self._found: dict[tuple[str, str | None], str | None] = {}
        self._first_files: dict[Any, Manifest] = {}

    def _find(self, file: Manifest, written: str | None) -> str | None:
        """A name may have an ending after it, or be told apart by its folders."""
        folders = file.folder.split("/")
        for name in [written] if written else timed_labels.own_names(file):
            for spelt, first in product((name, without_ending(name)), range(1, len(folders) + 1)):
                if found := self._known.get("/".join([*folders[first:], spelt])):
                    return found
        return None

    def match(self, file: Manifest, span: Span, group: Any) -> str | None:
        """The span's recording, or None if it is skipped. A `group` has one folder for each."""
        if (key := (file.path, span.recording)) not in self._found:
            self._found[key] = self._find(file, span.recording)
        if (name := self._found[key]) is None:
            written = span.recording or timed_labels.own_names(file)[0]
            file.reject(
                span.line,
                f"its recording {shown(written)} is not in {self._name}, which has "
                f"{_some(list(self._recordings))}. Correct the name, or give only this split's "
                "annotations.",
            )
            return None
        self._require_one_meaning(file, span, name, group)
        if span.stop > (end := self._end(name, span.stop)) + END_SLACK_SECONDS:
            file.reject(
                span.line,
                f"it runs from {span.start:g} to {span.stop:g} s, but {shown(name)} lasts "
                f"{end:g} s. Correct the times, and check that they are seconds.",
            )
            return None
        return name

    def _require_one_meaning(self, file: Manifest, span: Span, name: str, group: Any) -> None:
        """Never skipped, since either of the two may be the wrong one."""
        if (first := self._first_files.setdefault((name, group), file)).folder != file.folder:
            raise CorpusError(
                f"{locate(file.path, span.line)}: {first.path} annotates {shown(name)} too, so one "
                "of them may be meant for another recording of that name. Give only this split's "
                "annotations or, if both are right, list each folder as an entry of annotations."
            )
        for audio in self._recordings[name].audio.values():
            if len(audio) > 1:
                raise CorpusError(
                    f"{locate(file.path, span.line)}: in {self._name}, {shown(name)} is the "
                    f"recording id of both {' and '.join(sorted(audio)[:2])}. Give them different "
                    "ids, or read each as a corpus of its own."
                )

    def _end(self, name: str, wanted: float) -> float:
        """The recording's length. Its header is read only for a time beyond all its rows."""
        end, source, audio = self._recordings[name]
        if wanted > end and source is not None:
            try:
                end = recording_seconds(source)
            except AudioError:  # That is reported for its rows, when they are decoded.
                end = np.inf
            self._recordings[name] = RecordingInfo(end, None, audio)
        return end


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(shown, names[:3])) + " and others" * (len(names) > 3)
