"""Cutting a table's rows to scored regions and into windows, or joining them into windows."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lengthwise.data.audio import Source
from lengthwise.data.audio.source import DURATION_SLACK_SECONDS
from lengthwise.data.corpus.arrays import KEY, STAMP, TEXT, as_list, as_numpy, checksums, plain
from lengthwise.data.corpus.part import Part, fingerprint
from lengthwise.data.corpus.rows import RANDOM, Rows
from lengthwise.data.corpus.timed import Recording, Regions, read_annotations
from lengthwise.data.corpus.view import View
from lengthwise.data.readers.manifest import RECORDING
from lengthwise.data.readers.options import Options
from lengthwise.data.readers.report import shown
from lengthwise.errors import ConfigError, CorpusError

# The number of the stretch that a tile was cut from; null for a row that is no tile.
_STRETCH = "/stretch"
# Times that are closer than this are the same: under a sample at any usual rate.
_SAME = 1e-6
_SHORTEST_REGION = 0.01


class _Window(NamedTuple):
    """Seconds of a recording, and the rows that they are part of or made of."""

    rows: list[int]
    start: float
    stop: float
    stretch: int | None = None


class Cutter:
    """A table's rows, with their places in their recordings."""

    def __init__(self, part: Part) -> None:
        self.part, numbers = part, np.arange(len(part))
        self._rows = Rows([part], numbers * 0, numbers, (), "text" in part.stored)
        self._names = self._rows.recordings
        self._starts = np.array(self._rows.starts())
        self._stops = self._starts + part.durations
        self._sources: Sequence[Source | None] = next(
            iter(self._rows.sources.values()), [None] * len(part)
        )
        self._regions: Regions | None = None
        self.dropped = Counter[str]()

    def annotate(self, options: Options) -> None:
        """Give the table its timed labels, and note the scored regions."""
        recordings: dict[str, Recording] = {}
        aliases: dict[str, str] = {}
        for row, (name, source) in enumerate(zip(self._names, self._sources, strict=True)):
            # Of features, the recording's length is not known.
            end = max(self._stops[row], recordings.get(name, (0,))[0]) if source else math.inf
            recordings[name] = Recording(end, source)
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
        pieces = [
            _Window([row], max(start, whole.start), min(stop, whole.stop))
            for start, stop in _merged(self._regions.get(self._names[row], []))
        ]
        least = _SHORTEST_REGION if can_cut else whole.stop - whole.start - _SHORTEST_REGION
        pieces = [each if can_cut else whole for each in pieces if each.stop - each.start >= least]
        self.dropped["outside the UEM's regions"] += not pieces
        return pieces

    def _joined(self, singles: list[_Window], seconds: float) -> list[_Window]:
        """Whole segments of one recording, never across one that is left out or has no text."""
        texts, kept = self._rows.texts or [], {each.rows[0] for each in singles}
        tracks: dict[Any, list[int]] = defaultdict(list)
        for row in np.lexsort((self._stops, self._starts)).tolist():
            channel = getattr(self._sources[row], "channel", None)
            tracks[self._names[row], channel].append(row)
        windows: list[_Window] = []
        for rows in tracks.values():
            is_open = False
            for group in self._overlapping(rows):
                fits = group.stop - group.start <= seconds + _SAME
                if not fits or not all(
                    row in kept and texts[row] is not None for row in group.rows
                ):
                    alone = [row for row in group.rows if row in kept]
                    windows += [_Window([r], self._starts[r], self._stops[r]) for r in alone]
                    is_open = False
                elif is_open and group.stop - windows[-1].start <= seconds + _SAME:
                    windows[-1] = _Window(
                        windows[-1].rows + group.rows, windows[-1].start, group.stop
                    )
                else:
                    windows.append(group)
                    is_open = True
        if long := [each for each in windows if each.stop - each.start > seconds + _SAME]:
            warnings.warn(
                f"{self._name}: {len(long)} segments are longer than window_seconds={seconds:g}, "
                f"such as {shown(self._rows.ids[long[0].rows[0]])}. They are kept whole, since a "
                "transcript cannot be cut. Drop them with max_duration or, to cut the audio "
                "regardless, drop the text with columns: {text: null}.",
                stacklevel=2,
            )
        return windows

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
            _set_segments(columns, field, starts + shift, stops + shift, is_open)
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


def _merged(regions: list[tuple[float, float]]) -> list[tuple[float, float]]:
    merged: list[tuple[float, float]] = []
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


def _set_segments(
    columns: dict[str, pa.Array], field: str, starts: Any, stops: Any, is_open: Any = None
) -> None:
    columns[f"{field}/start"] = pa.array(starts)
    columns[f"{field}/stop"] = pa.array(stops, mask=is_open)
    columns[f"{field}/in_seconds"] = pa.array(np.ones(len(starts), bool))


def _like(part: Part, columns: dict[str, pa.Array], **facts: Any) -> Part:
    facts = part.facts | facts | {"fingerprint": fingerprint(columns, part.audio_fields)}
    new = Part(pa.record_batch(columns), facts, part.held, storage=part.storage)
    new.timed = part.timed
    return new


def at_random(view: View) -> View:
    """For training: each tile becomes a whole window, at a random place around the tile's own.

    It stays within the tiles next to it that `view` has, and so out of any that are held out.
    """
    if not any(_STRETCH in part.names for part in view.parts):
        return view
    numbers, rows = view.locate(np.arange(len(view)))
    parts = [_widened(part, np.unique(rows[numbers == at])) for at, part in enumerate(view.parts)]
    return View(parts, view.chosen)


def _widened(part: Part, rows: np.ndarray) -> Part:
    if _STRETCH not in part.names or RANDOM in part.names or part.batch.column(_STRETCH).null_count:
        return part
    columns = dict(zip(part.names, part.batch.columns, strict=True))
    seconds, starts = (
        part.facts["window_seconds"],
        as_numpy(columns[f"{part.audio_fields[0]}/start"]),
    )
    stretches, stops = as_numpy(columns[_STRETCH]), starts + part.durations
    first, last = starts.copy(), stops.copy()
    breaks = np.flatnonzero((np.diff(rows) > 1) | (np.diff(stretches[rows]) != 0)) + 1
    for run in filter(len, np.split(rows, breaks)):
        first[run], last[run] = starts[run[0]], stops[run[-1]]
    durations = np.minimum(seconds, last - first)
    usual = np.minimum(starts, last - durations)
    low = np.maximum(first, usual - seconds / 2)
    high = np.minimum(last, usual + durations + seconds / 2)
    for field in part.audio_fields:
        shift = as_numpy(columns[f"{field}/start"]) - starts
        if columns[f"{field}/stop"].null_count:  # The end of a file is now a stated time.
            columns[f"{field}/overshoot"] = pa.array(np.full(len(part), DURATION_SLACK_SECONDS))
        _set_segments(columns, field, low + shift, high + shift)
    columns["/duration"] = pa.array(np.round(durations, 9))
    columns[RANDOM] = pa.array(np.ones(len(part), bool))
    return _like(part, columns)
