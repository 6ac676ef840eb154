"""Decode sources one at a time, or a batch of them into one padded buffer."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from lengthwise.data.audio.cache import DecodedCache
from lengthwise.data.audio.decoding import INT16_SCALE, Row, decode
from lengthwise.data.audio.direct import read_plain_wavs
from lengthwise.data.audio.prefetch import prefetch
from lengthwise.data.audio.source import AudioError, Crop, Source, check_rate
from lengthwise.errors import ConfigError

# Below this, an utterance is mostly Python, and threads only contend for the interpreter.
_THREADED_SECONDS = 1.5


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
        allocate: Callable[[int, int], np.ndarray] | None = None,
    ) -> DecodedBatch:
        """Decode every source, keeping the bad ones out of the batch and in `failures`.

        Args:
            sources: What to read.
            crops: For each source the window to read, or None for all of it.
            allocate: Given the number of rows and the longest count, returns a float32 array
                at least that wide to write into. It need not be cleared.
        """
        sources = list(sources)
        windows = [None] * len(sources) if crops is None else list(crops)
        rows = self._without_decoding(sources, windows)
        failures = {}
        if todo := [position for position, row in enumerate(rows) if row is None]:
            decoded = self._decode([sources[i] for i in todo], [windows[i] for i in todo])
            for position, result in zip(todo, decoded, strict=True):
                if isinstance(result, AudioError):
                    failures[position] = result
                else:
                    rows[position] = result, float(INT16_SCALE) if result.dtype == np.int16 else 1.0
        good = [row for row in rows if row is not None]
        counts = [len(samples) for samples, _ in good]
        shape = len(good), max(counts, default=0)
        out = allocate(*shape) if allocate else np.empty(shape, np.float32)
        _fill(out, good)
        return DecodedBatch(out, np.array(counts, np.int64), failures)

    def _without_decoding(self, sources: list[Source], crops: list) -> list[Row | None]:
        if self.cache is not None:
            return self.cache.lookup(sources, crops)
        if self.sample_rate is None or any(crops):
            return [None] * len(sources)
        return read_plain_wavs(sources, self.sample_rate)

    def _decode(self, sources: list[Source], crops: list) -> list[np.ndarray | AudioError]:
        def attempt(source: Source, crop: Crop | None) -> np.ndarray | AudioError:
            try:
                return decode(source, self.sample_rate, crop)
            except AudioError as error:
                # Kept for later, it must not keep the decoder's buffers alive.
                error.__context__ = None
                return error.with_traceback(None)

        sources = prefetch(sources, crops)
        threads = min(self.threads, len(sources))
        first = sources[0]
        is_slow = first.is_command or (first.duration or _THREADED_SECONDS) >= _THREADED_SECONDS
        if threads <= 1 or not is_slow:
            return list(map(attempt, sources, crops))
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(attempt, sources, crops))


def _fill(out: np.ndarray, rows: list[Row]) -> None:
    """Convert and scale in two steps: NumPy is faster so, while the rows are in its cache."""
    together = max(1, (1 << 16) // max(out.shape[1], 1))
    for start in range(0, len(rows), together):
        block, members = out[start : start + together], rows[start : start + together]
        if together > 1:
            block.fill(0)
        else:
            block[0, len(members[0][0]) :] = 0
        for line, (samples, _) in enumerate(members):
            block[line, : len(samples)] = samples
        scales = [scale for _, scale in members]
        if len(set(scales)) > 1:
            block *= np.array(scales, np.float32)[:, None]
        elif scales[0] != 1:
            block *= np.float32(scales[0])
