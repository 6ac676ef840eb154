"""Cutting a table's rows to scored regions and into windows, or joining them into windows."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import combinations, pairwise, product
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lengthwise.data.audio import Source
from lengthwise.data.corpus.arrays import KEY, STAMP, TEXT, as_list, as_numpy, checksums, plain
from lengthwise.data.corpus.part import Part, fingerprint
from lengthwise.data.corpus.recordings import UNPLACED, audio_of
from lengthwise.data.corpus.rows import ROOM_AFTER, ROOM_BEFORE, Rows
from lengthwise.data.corpus.timed import RecordingInfo, Spans, read_annotations
from lengthwise.data.corpus.view import View
from lengthwise.data.readers.annotations import Span
from lengthwise.data.readers.manifest import IGNORED_UNTIL, RECORDING
from lengthwise.data.readers.options import ReadOptions
from lengthwise.data.readers.report import shown
from lengthwise.errors import ConfigError, CorpusError

# The number of the stretch that a tile was cut from; null for a row that is no tile.
_STRETCH = "/stretch"
# Times that are closer than this are the same: under a sample at any usual rate.
_SAME = 1e-6
_SHORTEST_REGION = 0.01

Regions = list[tuple[float, float]]


class _Window(NamedTuple):
    """Seconds of a recording, and the rows that they are part of or made of."""

    rows: list[int]
    start: float
    stop: float
    stretch: int | None = None


class WindowCutter:
    """A table's rows, with their places in their recordings."""

    def __init__(self, part: Part) -> None:
        self.part, numbers = part, np.arange(len(part))
        self._rows = Rows([part], numbers * 0, numbers, (), "text" in part.stored)
        self._names, self._channels = self._rows.recordings, self._rows.channels
        self._starts = np.array(self._rows.starts())
        self._stops = self._starts + part.durations
        self._sources: Sequence[Source | None] = next(
            iter(self._rows.sources.values()), [None] * len(part)
        )
        self._regions: Spans | None = None
        self._track_regions: dict[tuple[str, int | None], Regions] = {}
        # For each row that is kept whole, the start of the scored region that it lies in.
        self._region_of: dict[int, float] = {}
        self.dropped = Counter[str]()

    def annotate(self, options: ReadOptions) -> None:
        """Give the table its timed labels, and note the scored regions."""
        if unknown := np.flatnonzero(np.isnan(self._starts)).tolist():
            raise CorpusError(
                f"{self._rows.where(unknown[0])}: annotations cannot be put on it. {UNPLACED}"
            )
        recordings: dict[str, RecordingInfo] = {}
        aliases: dict[str, str] = {}
        for row, (name, source) in enumerate(zip(self._names, self._sources, strict=True)):
            end, _, audio = recordings.get(name) or RecordingInfo(0, None, {})
            audio.setdefault(self._channels[row], set()).add(audio_of(source) if source else "")
            # Of features, the recording's length is not known.
            end = max(self._stops[row], end) if source else math.inf
            recordings[name] = RecordingInfo(end, source, audio)
            if source is None or not (source.start or source.stop):
                aliases[self._rows.ids[row]] = name
        for name, stem in zip(self._names, self._rows.named_by_file(), strict=True):
            aliases[stem] = name if aliases.get(stem, name) == name else ""
        name = self.part.facts["name"]
        self.part.timed, self._regions = read_annotations(name, options, recordings, aliases)

    def cut(self, kept: np.ndarray, seconds: float | None) -> Part | None:
        """A table of the `kept` rows' scored stretches, in windows; None if that is the same."""
        if seconds is None and self._regions is None:
            return None
        if seconds is not None and not self.part.audio_fields:
            raise ConfigError(f"window_seconds cuts audio, but {self._name} holds features.")
        texts = self._rows.texts
        can_cut = texts is None and bool(self.part.audio_fields)
        windows = [each for row in kept.tolist() for each in self._scored(row, can_cut)]
        if not windows:
            raise CorpusError(f"Nothing of {self._name} lies in the UEM's regions. Correct those.")
        if seconds is not None and texts is None:
            windows = [t for at, each in enumerate(windows) for t in _tiles(each, seconds, at)]
        elif seconds is not None:
            windows = self._joined(windows, seconds)
        return self._table(windows, seconds)

    @property
    def _name(self) -> str:
        return self.part.facts["name"]

    def _scored(self, row: int, can_cut: bool) -> list[_Window]:
        whole = _Window([row], self._starts[row], self._stops[row])
        if self._regions is None:
            return [whole]
        if (track := (self._names[row], self._channels[row])) not in self._track_regions:
            self._track_regions[track] = _regions(self._regions.get(track[0], []), track[1])
        least = _SHORTEST_REGION if can_cut else whole.stop - whole.start - _SHORTEST_REGION
        pieces = []
        for start, stop in self._track_regions[track]:
            piece = _Window([row], max(start, whole.start), min(stop, whole.stop))
            if piece.stop - piece.start >= least:
                pieces.append(piece if can_cut else whole)
                self._region_of[row] = start
        self.dropped["outside the UEM's regions"] += not pieces
        return pieces

    def _joined(self, singles: list[_Window], seconds: float) -> list[_Window]:
        """Whole segments of one channel of one file, where the texts say all that is in it."""
        texts, kept = self._rows.texts or [], {each.rows[0] for each in singles}
        ignored_until = self._rows.hidden(IGNORED_UNTIL) or [None] * len(texts)
        contexts, speakers = self._contexts(), self._speakers()
        tracks: dict[Any, list[int]] = defaultdict(list)
        for row in np.lexsort((self._stops, self._starts)).tolist():
            source = self._sources[row]
            tracks[self._names[row], source and (audio_of(source), source.channel)].append(row)

        def can_join(window: _Window) -> bool:
            until = max(ignored_until[row] or 0 for row in window.rows)
            return (
                window.stop - window.start <= seconds + _SAME
                and until <= window.start + _SHORTEST_REGION
                and all(contexts[row] == contexts[window.rows[0]] for row in window.rows)
            )

        windows: list[_Window] = []
        for rows in tracks.values():
            is_open = False
            for group in self._overlapping(rows):
                is_whole = all(row in kept and texts[row] is not None for row in group.rows)
                if not is_whole or not can_join(group) or self._repeats(group, speakers):
                    alone = [row for row in group.rows if row in kept]
                    windows += [_Window([r], self._starts[r], self._stops[r]) for r in alone]
                    is_open = False
                elif is_open and can_join(
                    longer := _Window(windows[-1].rows + group.rows, windows[-1].start, group.stop)
                ):
                    windows[-1] = longer
                else:
                    windows.append(group)
                    is_open = True
        if (skipped := self.part.facts["skipped"]) and any(each.rows[1:] for each in windows):
            warnings.warn(
                f"{self._name}: {len(skipped)} bad rows were skipped, so a window may be joined "
                "across one, and hold speech that its text lacks. Correct them, or do without "
                f"window_seconds. The first: {skipped[0][1]}",
                stacklevel=2,
            )
        if long := [each for each in windows if each.stop - each.start > seconds + _SAME]:
            warnings.warn(
                f"{self._name}: {len(long)} segments are longer than window_seconds={seconds:g}, "
                f"such as {shown(self._rows.ids[long[0].rows[0]])}. They are kept whole, since a "
                "transcript cannot be cut. Drop them with max_duration or, to cut the audio "
                "regardless, drop the text with columns: {text: null}.",
                stacklevel=2,
            )
        return windows

    def _contexts(self) -> list[Any]:
        """What a window's rows must share: the scored region, and the other fields' audio."""
        columns: list[Any] = [map(self._region_of.get, range(len(self.part)))]
        for field, sources in list(self._rows.sources.items())[1:]:
            shifts = np.round(self._rows.starts(field) - self._starts, 6).tolist()
            # Audio in memory has no name to tell it by.
            columns += [((audio_of(s), id(s.data), s.channel) for s in sources), shifts]
        return list(zip(*columns, strict=True))

    def _speakers(self) -> list[Any]:
        stored = self.part.stored_as("speaker")
        return as_list(self.part.batch.column(stored)) if stored else [None] * len(self.part)

    def _repeats(self, group: _Window, speakers: list[Any]) -> bool:
        """Whether two rows are for the same speech, as two translations of it are."""
        return any(
            abs(self._starts[a] - self._starts[b]) < _SHORTEST_REGION
            and abs(self._stops[a] - self._stops[b]) < _SHORTEST_REGION
            and (speakers[a] == speakers[b] or None in (speakers[a], speakers[b]))
            for a, b in combinations(group.rows, 2)
        )

    def _overlapping(self, rows: list[int]) -> Iterator[_Window]:
        """Segments that overlap go together, or a window would hold words that its text lacks."""
        group = _Window([], self._starts[rows[0]], -math.inf)
        for row in rows:
            if group.rows and self._starts[row] >= group.stop - _SHORTEST_REGION:
                yield group
                group = _Window([], self._starts[row], -math.inf)
            group = _Window([*group.rows, row], group.start, max(group.stop, self._stops[row]))
        yield group

    def _table(self, windows: list[_Window], seconds: float | None) -> Part:
        part, rows = self.part, np.array([each.rows[0] for each in windows])
        columns = part.take(rows)
        starts, stops = (np.array([each[at] for each in windows]) for at in (1, 2))
        to_end = np.abs(stops - self._stops[rows]) < _SAME
        is_same = to_end & (np.abs(starts - self._starts[rows]) < _SAME)
        is_same &= np.array([len(each.rows) == 1 for each in windows])
        ids = [
            self._rows.ids[row] if same else f"{self._rows.ids[row]}@{start:.3f}"
            for row, same, start in zip(rows.tolist(), is_same, starts, strict=True)
        ]
        columns["id"], columns[KEY] = pa.array(ids, TEXT), pa.array(checksums(ids, len(ids)))
        columns["/duration"] = pa.array(np.round(stops - starts, 9))
        columns[RECORDING] = pa.array([self._names[row] for row in rows.tolist()], TEXT)
        columns[_STRETCH] = pa.array([each.stretch for each in windows], pa.int64())
        columns.pop(STAMP, None)
        for field, sources in self._rows.sources.items():
            shift = np.array(self._rows.starts(field))[rows] - self._starts[rows]
            # A stated duration is rounded, so the end of a file stays the end of the file.
            is_open = to_end & np.array([sources[row].stop is None for row in rows.tolist()])
            columns[f"{field}/start"] = pa.array(starts + shift)
            columns[f"{field}/stop"] = pa.array(stops + shift, mask=is_open)
            columns[f"{field}/in_seconds"] = pa.array(np.ones(len(starts), bool))
        if any(len(each.rows) > 1 for each in windows):
            self._join_columns(columns, windows)
        return _like(part, columns, window_seconds=seconds)

    def _join_columns(self, columns: dict[str, pa.Array], windows: list[_Window]) -> None:
        """Texts follow each other. Another column keeps its value only where all rows agree."""
        for name, stored in self.part.stored.items():
            column = plain(self.part.batch.column(stored))
            values = as_list(column)
            groups = [[values[row] for row in each.rows] for each in windows]
            if name == "text":
                joined = [" ".join(filter(None, each)) if each[1:] else each[0] for each in groups]
                columns[stored] = pa.array(joined, column.type)
            elif name != "id":
                agreed = [each[0] if len(set(each)) == 1 else None for each in groups]
                columns[stored] = pa.array(agreed, column.type)


def _regions(spans: list[tuple[Span, int]], channel: int | None) -> Regions:
    """A channel's scored regions. The mean of all is scored only where each named one is."""
    channels = {number for _, number in spans if number >= 0} if channel is None else {channel}
    each = (_merged([s[1:3] for s, n in spans if n in (own, -1)]) for own in channels or {-1})
    return reduce(_shared, each)


def _shared(some: Regions, others: Regions) -> Regions:
    pairs = ((max(a[0], b[0]), min(a[1], b[1])) for a, b in product(some, others))
    return [(start, stop) for start, stop in pairs if start < stop]


def _merged(regions: Regions) -> Regions:
    merged: Regions = []
    for start, stop in sorted(regions):
        if merged and start <= merged[-1][1]:
            start, stop = merged[-1][0], max(stop, merged.pop()[1])
        merged.append((start, stop))
    return merged


def _tiles(whole: _Window, seconds: float, stretch: int) -> list[_Window]:
    count = max(math.ceil((whole.stop - whole.start - _SAME) / seconds), 1)
    edges = [*(whole.start + at * seconds for at in range(count)), whole.stop]
    # A sliver may be too short for a model, so the last two share their time.
    if count > 1 and edges[-1] - edges[-2] < min(seconds / 4, 1):
        edges[-2] = round((edges[-3] + edges[-1]) / 2, 2 if seconds > 0.1 else 9)
    return [_Window(whole.rows, start, stop, stretch) for start, stop in pairwise(edges)]


def _like(part: Part, columns: dict[str, pa.Array], **facts: Any) -> Part:
    facts = part.facts | facts | {"fingerprint": fingerprint(columns, part.audio_fields)}
    new = Part(pa.record_batch(columns), facts, part.held, storage=part.storage)
    new.timed = part.timed
    return new


def at_random(view: View) -> View:
    """For training: each tile gets room to move in, by up to half a window either way.

    It stays within the tiles next to it that `view` has, and so out of any that are held out.
    """
    if not any(_STRETCH in part.names for part in view.parts):
        return view
    numbers, rows = view.locate(np.arange(len(view)))
    parts = [_widened(part, np.unique(rows[numbers == at])) for at, part in enumerate(view.parts)]
    return View(parts, view.chosen)


def _widened(part: Part, rows: np.ndarray) -> Part:
    if _STRETCH not in part.names or part.batch.column(_STRETCH).null_count:
        return part
    columns = dict(zip(part.names, part.batch.columns, strict=True))
    starts = as_numpy(columns[f"{part.audio_fields[0]}/start"])
    stretches, stops = as_numpy(columns[_STRETCH]), starts + part.durations
    first, last = starts.copy(), stops.copy()
    breaks = np.flatnonzero((np.diff(rows) > 1) | (np.diff(stretches[rows]) != 0)) + 1
    for run in filter(len, np.split(rows, breaks)):
        first[run], last[run] = starts[run[0]], stops[run[-1]]
    for name, room in ((ROOM_BEFORE, starts - first), (ROOM_AFTER, last - stops)):
        columns[name] = pa.array(np.minimum(room, part.facts["window_seconds"] / 2))
    return _like(part, columns)
