"""Decode sources one at a time, or a batch of them into one padded buffer."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from lengthwise.data.audio.blobs import is_gzipped
from lengthwise.data.audio.cache import DecodedCache
from lengthwise.data.audio.decoding import BLOCK_SAMPLES, INT16_SCALE, Clip, ScaledSamples, fill_row
from lengthwise.data.audio.plain_wav import PlainWavs, read_plain_wavs
from lengthwise.data.audio.prefetch import prefetch
from lengthwise.data.audio.source import AudioError, Crop, Source, check_rate
from lengthwise.errors import ConfigError

# Below this, an utterance is mostly Python, and threads only contend for the interpreter.
_THREADED_SECONDS = 1.5
# Each takes up to three file descriptors, and some systems allow a process only 256.
_MOST_OPEN = 48

Allocator = Callable[[int, int], np.ndarray]


class DecodedBatch(NamedTuple):
    """One zero-padded row and one count for each good source, and the error of each bad one."""

    samples: np.ndarray
    counts: np.ndarray
    failures: dict[int, AudioError]


class AudioReader:
    """Turns sources into float32 mono samples. It can be pickled, and used after a fork.

    Args:
        sample_rate: The rate to resample to. None keeps each recording's own.
        threads: How many sources of a batch to decode at once.
        cache: Where to look for samples before decoding them.
    """

    def __init__(
        self, sample_rate: int | None, *, threads: int = 1, cache: DecodedCache | None = None
    ) -> None:
        if sample_rate is not None:
            check_rate(sample_rate)
        if cache is not None and cache.sample_rate != sample_rate:
            raise ConfigError(
                f"The cache holds audio at {cache.sample_rate} Hz, not {sample_rate}. "
                "Give both the same sample_rate."
            )
        self.sample_rate = None if sample_rate is None else int(sample_rate)
        self.threads, self.cache = threads, cache

    def read(self, source: Source, crop: Crop | None = None) -> np.ndarray:
        """The samples of one source. Raises `AudioError` for bad audio."""
        batch = self.read_batch([source], [crop])
        if batch.failures:
            raise batch.failures[0]
        return batch.samples[0]

    def read_batch(
        self,
        sources: Sequence[Source],
        crops: Sequence[Crop | None] | None = None,
        allocate: Allocator | None = None,
    ) -> DecodedBatch:
        """Decode every source, keeping the bad ones out of the batch and in `failures`.

        Args:
            sources: What to read.
            crops: For each source the window to read, or None for all of it.
            allocate: Given the number of rows and the longest count, returns a float32 array
                at least that wide to write into. It need not be cleared. If a source fails late,
                it is called again for the batch without it.
        """
        sources = list(sources)
        windows: list[Crop | None] = list(crops or [None] * len(sources))
        allocate = allocate or _empty
        rows: list[ScaledSamples | None] = [None] * len(sources)
        if self.cache is not None:
            rows = self.cache.lookup(sources, windows)
        elif self.sample_rate and not any(windows):
            plain = read_plain_wavs(sources, self.sample_rate)
            if plain is not None and plain.counts.all():
                return _widen(plain, allocate)
            if plain is not None:
                rows = [
                    (row[:n], INT16_SCALE) if n else None for row, n in zip(*plain, strict=True)
                ]
        if None not in rows:
            return _collate(rows, allocate)
        with _mapper(self._threads_for(sources)) as each:
            return self._decode(sources, windows, rows, allocate, each)

    def _threads_for(self, sources: list[Source]) -> int:
        first = sources[0]
        if is_gzipped(first.path) and first.byte_size:
            return 1  # Each thread would decompress the archive from its start.
        is_slow = first.is_command or (first.duration or _THREADED_SECONDS) >= _THREADED_SECONDS
        return min(self.threads, len(sources)) if is_slow else 1

    def _decode(
        self, sources: list[Source], crops: list, rows: list, allocate: Allocator, each: Callable
    ) -> DecodedBatch:
        """Open all to learn the batch's shape, then decode each straight into its row."""
        todo = [position for position, row in enumerate(rows) if row is None]
        # In the order on disk: compressed archives and Parquet are only cheap to read forwards.
        todo.sort(key=lambda i: (sources[i].path, sources[i].byte_offset, sources[i].cell or ()))
        windows = [crops[position] for position in todo]
        fetched = prefetch([sources[position] for position in todo], windows)
        failures: dict[int, AudioError] = {}

        def open_clip(turn: int) -> None:
            try:
                clip = Clip(fetched[turn], self.sample_rate, windows[turn])
                rows[todo[turn]] = clip if turn < _MOST_OPEN else clip.load()
            except AudioError as error:
                failures[todo[turn]] = _bare(error)

        def write(position: int, out: np.ndarray) -> None:
            row = rows[position]
            try:
                row.write(out) if isinstance(row, Clip) else fill_row(out, row)
            except AudioError as error:
                failures[position] = _bare(error)

        try:
            list(each(open_clip, range(len(todo))))
            good = [position for position, row in enumerate(rows) if row is not None]
            counts = [rows[i].count if isinstance(rows[i], Clip) else len(rows[i][0]) for i in good]
            out = allocate(len(good), max(counts, default=0))
            list(each(write, good, out))
        finally:
            for row in rows:
                if isinstance(row, Clip):
                    row.close()
        batch = DecodedBatch(out, np.array(counts, np.int64), dict(sorted(failures.items())))
        if failures.keys().isdisjoint(good):
            return batch
        kept = [(out[n, : counts[n]].copy(), 1.0) for n, i in enumerate(good) if i not in failures]
        return _collate(kept, allocate)._replace(failures=batch.failures)


def _empty(rows: int, width: int) -> np.ndarray:
    return np.empty((rows, width), np.float32)


def _bare(error: AudioError) -> AudioError:
    """Kept for later, an error must not keep the decoder's buffers alive."""
    error.__context__ = None
    return error.with_traceback(None)


@contextlib.contextmanager
def _mapper(threads: int) -> Iterator[Callable]:
    """`map`, on threads that end with the batch, so that none is alive at a fork."""
    if threads <= 1:
        yield map
        return
    with ThreadPoolExecutor(threads) as pool:
        yield pool.map


def _widen(plain: PlainWavs, allocate: Allocator) -> DecodedBatch:
    longest = int(plain.counts.max())
    out = allocate(len(plain.counts), longest)
    together = max(BLOCK_SAMPLES // longest, 1)
    for start in range(0, len(out), together):
        block = out[start : start + together]
        block[:, :longest] = plain.samples[start : start + together, :longest]
        block[:, longest:] = 0
        block *= np.float32(INT16_SCALE)
    return DecodedBatch(out, plain.counts, {})


def _collate(rows: list, allocate: Allocator) -> DecodedBatch:
    counts = [len(samples) for samples, _ in rows]
    out = allocate(len(rows), max(counts, default=0))
    together = BLOCK_SAMPLES // max(out.shape[1], 1)
    if together > 2:
        for start in range(0, len(rows), together):
            _fill_block(out[start : start + together], rows[start : start + together])
    else:
        for line, row in zip(out, rows, strict=True):
            fill_row(line, row)
    return DecodedBatch(out, np.array(counts, np.int64), {})


def _fill_block(block: np.ndarray, rows: list[ScaledSamples]) -> None:
    """Short rows are cleared and scaled together, as a NumPy call costs more than their samples."""
    block.fill(0)
    for line, (samples, _) in enumerate(rows):
        block[line, : len(samples)] = samples
    scales = [scale for _, scale in rows]
    block *= np.float32(scales[0]) if len(set(scales)) == 1 else np.array(scales, "f4")[:, None]
