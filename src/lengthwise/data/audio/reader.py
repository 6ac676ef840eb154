"""Decode sources one at a time, or a batch of them into one padded buffer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lengthwise.data.audio.decoding import INT16_SCALE, decode, to_float
from lengthwise.data.audio.source import AudioError, Crop, Source


class DecodedBatch(NamedTuple):
    """One zero-padded row and one count for each good source, and the error of each bad one."""

    samples: np.ndarray
    counts: np.ndarray
    failures: dict[int, AudioError]


class AudioReader:
    def __init__(self, sample_rate: int | None, *, threads: int = 1, cache: Any = None) -> None:
        self.sample_rate, self.threads, self.cache = sample_rate, threads, cache

    def read(self, source: Source, crop: Crop | None = None) -> np.ndarray:
        return to_float(decode(source, self.sample_rate, crop)[0])

    def read_batch(
        self,
        sources: Sequence[Source],
        crops: Sequence[Crop | None] | None = None,
        allocate: Callable[[int, int], np.ndarray] | None = None,
    ) -> DecodedBatch:
        rows, failures = [], {}
        for position, source in enumerate(sources):
            try:
                rows.append(decode(source, self.sample_rate, crops[position] if crops else None)[0])
            except AudioError as error:
                failures[position] = error
        counts = [len(row) for row in rows]
        shape = len(rows), max(counts, default=0)
        samples = allocate(*shape) if allocate else np.empty(shape, np.float32)
        for out, row in zip(samples, rows, strict=True):
            scale = INT16_SCALE if row.dtype == np.int16 else np.float32(1)
            np.multiply(row, scale, out=out[: len(row)])
            out[len(row) :] = 0
        return DecodedBatch(samples, np.array(counts, np.int64), failures)
