"""Measuring the durations that a manifest does not state, in parallel and only once."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lengthwise.data.audio import AudioError, AudioInfo, Source, probe, segment_frames
from lengthwise.data.corpus import store
from lengthwise.data.corpus.arrays import STAMP, TEXT, as_numpy, text
from lengthwise.data.corpus.draft import Draft
from lengthwise.data.corpus.part import sources_of
from lengthwise.data.corpus.segments import DURATION
from lengthwise.data.io.files import Files
from lengthwise.data.io.progress import progress
from lengthwise.data.io.remote import is_url
from lengthwise.data.io.stamps import file_stamp

_MEASURES = ("stamp", "rate", "frames")
_TASK_FILES = 64
# Enough to hide a network disk's latency; reading a header hardly uses the processor.
_THREADS = min(16, 2 * (os.cpu_count() or 1))
_QUIET_BELOW = 256


def scan_durations(draft: Draft, held: list[Any], files: Files, cache: Path | None) -> bool:
    """Fill in the missing durations. Returns whether some came from audio that has no stamp."""
    durations = draft.numbers(DURATION)
    rows = np.flatnonzero(np.isnan(durations))
    if not len(rows) or not draft.audio_fields():
        return False
    field = draft.audio_fields()[0]
    located = {n: c.take(rows) for n, c in draft.columns.items() if n.startswith(f"{field}/")}

    def sources(places: Sequence[int] | np.ndarray) -> list[Source]:
        taken = {name: column.take(pa.array(places)) for name, column in located.items()}
        return sources_of(taken, field, [None] * len(places), held, files.storage)

    keys = _recording_keys(located, field).dictionary_encode()
    recording_of = as_numpy(keys.indices)
    first_places = np.unique(recording_of, return_index=True)[1]
    scan = _Scan(keys.dictionary, cache)
    scan.run(draft.name, lambda span: sources(first_places[span]), draft.report.options.on_error)

    stamps, rates, frames = scan.found[recording_of].T
    faults = {
        int(rows[place]): scan.errors[recording]
        for place, recording in enumerate(recording_of.tolist() if scan.errors else ())
        if recording in scan.errors
    }
    starts, stops = draft.numbers(f"{field}/start", 0)[rows], draft.numbers(f"{field}/stop")[rows]
    scale = np.where(draft.numbers(f"{field}/in_seconds", 0)[rows], rates, 1)
    first, last = np.round(starts * scale), np.where(np.isnan(stops), frames, stops * scale)
    durations[rows] = (np.round(last) - first) / np.maximum(rates, 1)
    # The few segments that reach the end or beyond are left to the decoder's own rule.
    for place in np.flatnonzero((rates > 0) & ((last > frames) | (first >= last))).tolist():
        info = AudioInfo(int(rates[place]), 1, int(frames[place]))
        try:
            begin, end = segment_frames(sources([place])[0], info)
            durations[rows[place]] = (end - begin) / info.rate
        except AudioError as error:
            faults[int(rows[place])] = str(error)
    draft.reject(np.isin(np.arange(len(draft)), list(faults)), faults.__getitem__)
    # An index that lists a file as bad is stale once that file is repaired.
    for source in sources(np.searchsorted(rows, list(faults))) if faults else ():
        files.traceable &= not source.is_command and not is_url(source.path)
        if files.traceable:
            files.exists(source.path)
    all_stamps = np.zeros(len(draft), np.int64)
    all_stamps[rows] = stamps
    draft.columns[DURATION], draft.columns[STAMP] = pa.array(durations), pa.array(all_stamps)
    return not held and bool(((stamps == 0) & (rates > 0)).any())


def _recording_keys(located: dict[str, pa.Array], field: str) -> pa.Array:
    parts = ["folder", "path", "byte_offset", "byte_size", "cell_column", "cell_row"]
    parts += ["data", "cwd", "item"]
    present = (located[name] for part in parts if (name := f"{field}/{part}") in located)
    return pc.binary_join_element_wise(*(c.cast(TEXT).fill_null("") for c in present), text("\0"))


class _Scan:
    """The stamp, rate and frame count of each recording; a rate of 0 means not measured."""

    def __init__(self, keys: pa.Array, cache: Path | None) -> None:
        self.keys, self.cache = keys, cache
        self.found = np.zeros((len(keys), len(_MEASURES)), np.int64)
        self.errors: dict[int, str] = {}
        self.changed = False
        if stored := store.load(cache):
            places = pc.index_in(keys, value_set=stored[0].column("key"))
            for index, name in enumerate(_MEASURES):
                self.found[:, index] = as_numpy(stored[0].column(name).take(places).fill_null(0))

    def run(self, name: str, sources: Callable[[slice], list[Source]], on_error: str) -> None:
        starts = range(0, len(self.keys), _TASK_FILES)

        def measure(start: int) -> int:
            batch = sources(slice(start, start + _TASK_FILES))
            for number, source in enumerate(batch, start):
                self._measure(number, source)
            return len(batch)

        unknown = int((self.found[:, 1] == 0).sum())
        if unknown >= _QUIET_BELOW and not sys.stderr.isatty():
            # A job's log has no progress bar, and should still say what takes the time.
            print(f"Measuring {unknown} recordings of {name}", file=sys.stderr)
        pool = ThreadPoolExecutor(_THREADS)
        try:
            with progress(f"Measuring {os.path.basename(name)}", len(self.keys)) as advance:
                for count in pool.map(measure, starts):
                    advance(count)
                    if self.errors and on_error == "raise":
                        break
        finally:
            pool.shutdown(cancel_futures=True)
            # Also after an error or Ctrl-C, so that the next start goes on from here.
            if self.changed:
                columns = dict(zip(_MEASURES, self.found.T.copy(), strict=True))
                store.save(self.cache, pa.record_batch({"key": self.keys, **columns}), {})

    def _measure(self, number: int, source: Source) -> None:
        is_file = not source.is_command and source.data is None
        stamp = file_stamp(source.path) if is_file else 0
        if self.found[number, 1] and self.found[number, 0] == stamp:
            return
        try:
            info = probe(source)
        except AudioError as error:
            self.found[number], self.errors[number] = 0, str(error)
        else:
            self.found[number], self.changed = (stamp, info.rate, info.frames), True
