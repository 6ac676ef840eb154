"""Seek tables and spooled copies: work done once for a long recording, not for each segment.

A seek table says where the frames lie. It goes into the cache folder, for every process and every
run. A recording that cannot be read from the middle is spooled: kept whole in a temporary file.
"""

import contextlib
import errno
import hashlib
import io
import mmap
import os
import tempfile
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import IO, Any, TypeVar

import numpy as np

from lengthwise import __version__
from lengthwise.data.io.caches import cache_path, caching

T = TypeVar("T")

# Part of each table's name. Raise it when a table changes, so that no old one is opened.
TABLE_VERSION = 1
_SPOOLED_BYTES = 2 << 30
# Each takes a file descriptor.
_SPOOLED_FILES = min(os.sysconf("SC_OPEN_MAX") // 4, 1024) if hasattr(os, "sysconf") else 256


class _Process:
    def __init__(self) -> None:
        self.spool: OrderedDict[Hashable, tuple[memoryview, Any]] = OrderedDict()
        self.dropped: set[int] = set()
        self.make_locks()

    def make_locks(self) -> None:
        self.guard = threading.Lock()
        # Threads that want the same recording wait for the first.
        self.turns = [threading.RLock() for _ in range(61)]


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.make_locks)


def seek_table(key: Hashable | None, build: Callable[[], np.ndarray]) -> np.ndarray:
    """What `build` returns, stored under `key` unless that is None."""
    if key is None:
        return build()
    name = hashlib.sha256(ascii((TABLE_VERSION, __version__, key)).encode()).hexdigest()[:32]
    with _process.turns[hash(key) % len(_process.turns)]:
        path = None
        with contextlib.suppress(OSError, ValueError, EOFError):
            # In many folders, because each write looks through its folder for expired files.
            path = cache_path(f"seek/{name[:2]}", f"{name}.npy")
            return np.asarray(np.load(path, mmap_mode="r"))
        if path is None or not os.access(path.parent, os.W_OK):
            return spooled(name, lambda _: build())[1]
        table = build()
        with contextlib.suppress(OSError), caching(path) as file:
            np.save(file, table)
        return table


def spooled(key: Hashable | None, write: Callable[[IO[bytes]], T]) -> tuple[memoryview, T]:
    """What `write` puts into a file, and what it returns. The latest are kept under their keys."""
    if key is None:
        result = write(memory := io.BytesIO())
        return memory.getbuffer(), result
    with _process.turns[hash(key) % len(_process.turns)]:
        with _process.guard:
            if key in _process.spool:
                _process.spool.move_to_end(key)
                return _process.spool[key]
        if hash(key) in _process.dropped:
            warnings.warn(
                "Some recordings can only be read from their start, and too many are in use to "
                "keep them all, so they are read again and again. Set cache_audio, or pack the "
                "corpus: both read each recording once.",
                stacklevel=1,
            )
        entry = _through_file(write)
        _keep(key, entry)
        return entry


def _through_file(write: Callable[[IO[bytes]], T]) -> tuple[memoryview, T]:
    try:
        with tempfile.TemporaryFile() as file:
            result = write(file)
            file.flush()
            if not file.tell():
                return memoryview(b""), result
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), result
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
    return spooled(None, write)  # A full disk is not the recording's fault.


def _keep(key: Hashable, entry: tuple[memoryview, Any]) -> None:
    with _process.guard:
        spool = _process.spool
        spool[key] = entry
        size = sum(len(data) for data, _ in spool.values())
        # Two stay at any size, since threads pass from one recording to the next together.
        while len(spool) > 2 and (size > _SPOOLED_BYTES or len(spool) > _SPOOLED_FILES):
            oldest, (data, _) = spool.popitem(last=False)
            _process.dropped.add(hash(oldest))
            size -= len(data)
