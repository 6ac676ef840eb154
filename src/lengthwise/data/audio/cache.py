"""Audio decoded and resampled once, and then read as memory-mapped 16-bit samples."""

import array
import errno
import itertools
import logging
import mmap
import os
import shutil
import struct
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from lengthwise.data.audio import cache_index
from lengthwise.data.audio.checks import is_near, is_same
from lengthwise.data.audio.decoding import INT16_SCALE, THREADS, ScaledSamples, decode
from lengthwise.data.audio.file_states import forget_remote_states, states_of
from lengthwise.data.audio.prefetch import prefetch
from lengthwise.data.audio.source import END_SLACK_SECONDS, AudioError, Crop, Source
from lengthwise.data.io.progress import progress
from lengthwise.data.io.retries import outages_reported

log = logging.getLogger("lengthwise")

# Checkpoints need room too.
_RESERVE_BYTES = 512 << 20
_SAVE_EVERY_SECONDS = 20
_SOURCES_AT_ONCE = 64
_FLOAT, _INTEGER = struct.Struct("<d"), struct.Struct("<q")


class DecodedCache:
    """A folder of decoded audio that any number of corpora, ranks and runs can share.

    An entry is used only while its file has the size and modification time that it had when
    it was decoded. Whatever is missing or stale is decoded as if there were no cache.

    Args:
        folder: Where to keep it. Each sample rate has a subfolder.
        sample_rate: The rate of the stored samples.
    """

    def __init__(self, folder: str | os.PathLike[str], sample_rate: int) -> None:
        self.folder = Path(folder).expanduser().absolute() / f"{sample_rate}hz"
        self.sample_rate = sample_rate
        self._mapped: tuple[np.ndarray, np.ndarray] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_mapped": None}

    @outages_reported()
    def build(self, sources: Iterable[Source], *, total: int | None = None) -> int:
        """Decode the sources that are missing or stale, and return how many were added.

        One process writes at a time while the others wait. An interrupted build goes on from
        its last save. On a full disk it warns and keeps what fitted. Bad audio is left out, to
        be reported when it is read.
        """
        forget_remote_states()
        writer = _Writer(self.folder, self.sample_rate)
        try:
            with progress("Caching audio", total) as advance, writer:
                for chunk in _chunks(iter(sources)):
                    writer.add(chunk)
                    advance(len(chunk))
        except OSError as error:
            log.warning(
                "The audio cache in %s is incomplete (%s); the rest is decoded each time it is "
                "read. Free some space, or give `cache_audio` another folder.",
                self.folder,
                error.strerror or error,
            )
        self._mapped = None
        if writer.saved:
            log.info("Added %d recordings to the audio cache in %s", writer.saved, self.folder)
        return writer.saved

    def lookup(self, sources: list[Source], crops: list[Crop | None]) -> list[ScaledSamples | None]:
        """The cached samples of each source, or None."""
        index, samples = self._mapped or self._map()
        rows: list[ScaledSamples | None] = []
        for source, crop, entry in zip(
            sources, crops, cache_index.find(index, sources), strict=True
        ):
            if entry is None or not _fits(source, entry[1], self.sample_rate):
                rows.append(None)
                continue
            offset, count, scale = entry
            if crop is not None:
                start, count = crop.window(count)
                offset += start
            rows.append((samples[offset : offset + count], _FLOAT.unpack(_INTEGER.pack(scale))[0]))
        return rows

    def _map(self) -> tuple[np.ndarray, np.ndarray]:
        index = cache_index.load_index(self.folder)
        if not (count := cache_index.samples_in(index)):
            return index, np.zeros(0, np.int16)
        with (self.folder / cache_index.SAMPLES).open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 2 * count, access=mmap.ACCESS_READ)
        self._mapped = index, np.frombuffer(mapping, "<i2")
        return self._mapped


def _fits(source: Source, count: int, rate: int) -> bool:
    """Whether a cached count fits the stated duration. If not, the decoder reports the fault."""
    if source.duration is None:
        return True
    seconds = count / rate
    if source.stamp:
        return is_same(seconds, source.duration, rate)
    if source.stated_rate:
        # An older cache may hold this segment as it was cut at the wrong rate.
        return abs(seconds - source.duration) <= min(END_SLACK_SECONDS, source.duration / 20)
    return source.stop is not None or is_near(seconds, source.duration)


def _chunks(sources: Iterator[Source]) -> Iterator[list[Source]]:
    while chunk := list(itertools.islice(sources, _SOURCES_AT_ONCE)):
        yield chunk


class _Writer:
    """Takes the lock only once something is missing, so a complete cache may be read-only."""

    def __init__(self, folder: Path, rate: int) -> None:
        self.saved = 0
        self._folder, self._rate = folder, rate
        self._index = cache_index.load_index(folder)
        self._lock = FileLock(folder / "lock")
        self._pool = ThreadPoolExecutor(THREADS)
        self._file: Any = None
        self._added = array.array("q")
        self._next_save = 0.0

    def __enter__(self) -> "_Writer":
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        try:
            self._save()
        finally:
            if self._file is not None:
                self._file.close()
            self._lock.release()

    def add(self, sources: list[Source]) -> None:
        missing = self._missing(sources)
        if missing and self._file is None:
            self._start()
            missing = self._missing(missing)
        # States are taken first: a file that changes during decoding then counts as stale.
        states = states_of(missing)
        decoded = self._pool.map(self._decode, prefetch(missing))
        for source, state, row in zip(missing, states, decoded, strict=True):
            if row is not None and state:
                self._append(source, state, *row)
        if time.monotonic() > self._next_save:
            self._save()

    def _missing(self, sources: list[Source]) -> list[Source]:
        entries = cache_index.find(self._index, sources)
        missing = [
            source
            for source, entry in zip(sources, entries, strict=True)
            if entry is None or not _fits(source, entry[1], self._rate)
        ]
        return list(itertools.compress(missing, states_of(missing)))

    def _start(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock.acquire()
        self._index = cache_index.load_index(self._folder)
        path = self._folder / cache_index.SAMPLES
        if not self._index.shape[1]:
            # New files, because a running reader may have mapped the old ones.
            (self._folder / cache_index.INDEX).unlink(missing_ok=True)
            path.unlink(missing_ok=True)
        self._file = path.open("ab", buffering=0)
        self._end = cache_index.samples_in(self._index)
        self._file.truncate(2 * self._end)
        self._next_save = time.monotonic() + _SAVE_EVERY_SECONDS

    def _decode(self, source: Source) -> ScaledSamples | None:
        try:
            samples = decode(source, self._rate)
        except AudioError:
            return None
        if samples.dtype == np.int16:
            return samples, INT16_SCALE
        # Scaled to the peak, so that nothing clips and quiet audio keeps all 16 bits.
        scale = np.float32(max(np.abs(samples).max() / 32767, 1e-30))
        return np.rint(samples / scale).astype(np.int16), float(scale)

    def _append(self, source: Source, state: int, samples: np.ndarray, scale: float) -> None:
        data = samples.astype("<i2", copy=False).data.cast("B")
        if shutil.disk_usage(self._folder).free < len(data) + _RESERVE_BYTES:
            raise OSError(errno.ENOSPC, f"under {_RESERVE_BYTES >> 20} MiB would be left free")
        while data:
            data = data[self._file.write(data) :]
        scale_bits = _INTEGER.unpack(_FLOAT.pack(scale))[0]
        key = cache_index.key_of(source)
        self._added.extend(cache_index.make_entry(key, state, self._end, len(samples), scale_bits))
        self._end += len(samples)

    def _save(self) -> None:
        if not self._added:
            return
        started = time.monotonic()
        added = np.array(self._added, np.int64).reshape(-1, len(cache_index.FIELDS)).T
        os.fsync(self._file.fileno())
        cache_index.save_index(self._folder, self._index, added)
        self._index = cache_index.load_index(self._folder)
        self.saved += added.shape[1]
        del self._added[:]
        # A large index takes long to write, so it is written less often.
        now = time.monotonic()
        self._next_save = now + max(_SAVE_EVERY_SECONDS, 20 * (now - started))
