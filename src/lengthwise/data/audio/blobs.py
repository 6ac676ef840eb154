"""The bytes of an encoded recording, wherever they are kept."""

import gzip
import os
import stat
import subprocess
import tempfile
import threading
import uuid
import zlib
from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import IO, Any, NamedTuple

from lengthwise.data.audio.file_states import states_of
from lengthwise.data.audio.source import MAX_BYTES, Fault, Source, damaged, truncated
from lengthwise.data.audio.spooling import spooled
from lengthwise.data.io import remote
from lengthwise.data.io.retries import Outage
from lengthwise.data.io.stamps import stamp_of
from lengthwise.data.io.streams import RemoteFile

# Without O_NONBLOCK, opening a named pipe would wait for ever.
READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_REMOTE_BLOCK = 1 << 18
_GZIP_SUFFIXES = (".gz", ".tgz")
# Formats that are decoded from their start, whichever part is wanted.
_UNSEEKABLE_SUFFIXES = (".webm", ".mka", ".mkv", ".wma", ".amr", ".wv", ".wv1", ".wv2")
LONG_BYTES = 1 << 18
_THIS_RUN = uuid.uuid4().hex


class Fetched(NamedTuple):
    """The bytes of a prefetched source, or the error of fetching it. Goes in `Source.data`."""

    result: memoryview | OSError


class Blob:
    """Random access to one encoded file, also as the file object that decoders take."""

    size = 0
    stamp = 0
    # The local file, if the blob is all of it: libsndfile then reads without calling Python.
    path: str | None = None
    # An error inside a decoder's callback cannot travel through C, so it waits here.
    failure: OSError | Outage | None = None
    # A key that changes when the content does; None if there is none.
    identity: Hashable | None = None
    _position = 0

    @property
    def key(self) -> Hashable | None:
        """The cache key for work that its segments share; None for a short file."""
        return self.identity if self.size > LONG_BYTES else None

    def at(self, offset: int, size: int) -> bytes | memoryview:
        """Up to `size` bytes from `offset`."""
        size = min(size, self.size - offset)
        return self._fetch(offset, size) if size > 0 and offset >= 0 else b""

    def _fetch(self, offset: int, size: int) -> bytes | memoryview:
        raise NotImplementedError

    def close(self) -> None:
        """Release what was opened."""

    def read(self, size: int = -1) -> bytes:
        try:
            data = bytes(self.at(self._position, self.size if size < 0 else size))
        except (OSError, Outage) as error:
            self.failure, data = error, b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self.size)[whence])
        return self._position

    def tell(self) -> int:
        return self._position


class MemoryBlob(Blob):
    def __init__(self, data: bytes | bytearray | memoryview, identity: Hashable = None) -> None:
        self._data, self.identity = memoryview(data), identity
        self.size = len(data)

    def _fetch(self, offset: int, size: int) -> memoryview:
        return self._data[offset : offset + size]


class FileBlob(Blob):
    def __init__(self, path: str, offset: int = 0, size: int | None = None) -> None:
        self._descriptor = os.open(path, READ_FLAGS)
        status = os.fstat(self._descriptor)
        self._offset = offset
        self.size = status.st_size - offset if size is None else size
        self.stamp = stamp_of(status)
        self.path = path if size is None and not offset else None
        self.identity = path, stamp_of(status, strict=True), offset, self.size
        if not stat.S_ISREG(status.st_mode):
            self.close()
            raise Fault("is a folder or a device, not a file. Correct the path.")
        if offset + self.size > status.st_size:
            self.close()
            raise truncated(f"the archive has only {status.st_size} bytes")

    def _fetch(self, offset: int, size: int) -> bytes:
        os.lseek(self._descriptor, self._offset + offset, os.SEEK_SET)
        data = os.read(self._descriptor, size)
        while len(data) < size and (more := os.read(self._descriptor, size - len(data))):
            data += more
        return data

    def close(self) -> None:
        os.close(self._descriptor)


class RemoteBlob(Blob):
    """Fetches only what is read, for headers and for segments of long recordings."""

    def __init__(self, source: Source, size: int) -> None:
        self._source, self.size = source, size
        self._block, self._block_start = b"", 0

    @cached_property
    def identity(self) -> Hashable:  # type: ignore[override]
        source = self._source
        described = source.storage.describe(source.path)
        lasts = "" if remote.shows_changes(described) else _THIS_RUN
        return source.path, *described, lasts, source.byte_offset, self.size

    def _fetch(self, offset: int, size: int) -> memoryview:
        if not self._block_start <= offset <= self._block_start + len(self._block) - size:
            wanted = min(max(size, _REMOTE_BLOCK), self.size - offset)
            source = self._source
            self._block = source.storage.fetch_range(
                source.path, source.byte_offset + offset, wanted
            )
            self._block_start = offset
        return memoryview(self._block)[offset - self._block_start :][:size]


def is_gzipped(path: str) -> bool:
    return path.endswith(_GZIP_SUFFIXES)


def is_segment(source: Source) -> bool:
    return bool(source.start) or source.stop is not None


def needs_whole_recording(source: Source) -> bool:
    """Whether this is a segment that, going by its name, cannot be read without all the rest."""
    path = source.path.lower()
    is_streamed = source.is_command or (is_gzipped(path) and source.byte_size is None)
    return is_segment(source) and (is_streamed or path.endswith(_UNSEEKABLE_SUFFIXES))


def open_blob(source: Source, *, whole: bool = False) -> Blob:
    """Open a source's bytes. `whole` says that all of them will be read."""
    if isinstance(source.data, Fetched):
        if isinstance(source.data.result, OSError):
            raise source.data.result
        if len(source.data.result) < (source.byte_size or 0):
            raise truncated("the archive ends inside it")
        return MemoryBlob(source.data.result)
    if isinstance(source.data, (bytes, bytearray, memoryview)):
        return MemoryBlob(source.data)
    if source.is_command:
        return _streamed(source, partial(_run, source.path, source.cwd))
    if source.cell is not None:
        from lengthwise.data.audio.parquet import read_cell

        return MemoryBlob(read_cell(source.storage, source.path, *source.cell))
    if source.byte_offset < 0 or (source.byte_size or 0) < 0:
        raise Fault("has a negative byte range. Correct the offset and size in the manifest.")
    if "\0" in source.path:
        raise Fault("is not a path: it holds a NUL character. Correct the manifest.")
    if is_gzipped(source.path):
        return _streamed(source, partial(_decompress, source))
    if remote.is_url(source.path):
        return _remote_blob(source, whole)
    return FileBlob(source.path, source.byte_offset, source.byte_size)


def _streamed(source: Source, write: Callable[[IO[bytes]], None]) -> Blob:
    """Bytes that only come in order. Those of a segment are kept for its neighbours."""

    def named(file: IO[bytes]) -> str:
        write(file)
        return uuid.uuid4().hex  # A command need not give the same twice.

    if not is_segment(source):
        return MemoryBlob(spooled(None, write)[0])
    key = source.path, source.cwd, source.byte_offset, source.byte_size, *states_of([source])
    return MemoryBlob(*spooled(key, named))


def _remote_blob(source: Source, whole: bool) -> Blob:
    if source.byte_size is None:
        size = None if whole else source.storage.size(source.path)
        if size is None:
            return MemoryBlob(source.storage.fetch(source.path))
        return RemoteBlob(source._replace(byte_offset=0), size)
    if not whole:
        return RemoteBlob(source, source.byte_size)
    require_small(source.byte_size)
    data = source.storage.fetch_range(source.path, source.byte_offset, source.byte_size)
    if len(data) < source.byte_size:
        raise truncated("the archive ends inside it")
    return MemoryBlob(data)


def require_small(size: int) -> None:
    if size > MAX_BYTES:
        raise Fault(
            f"takes more than the {MAX_BYTES / 2**30:g} GiB allowed for one utterance. "
            "Cut it into shorter files, or list segments of an uncompressed file."
        )


def _run(command: str, cwd: str | None, output: IO[bytes]) -> None:
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command,
            shell=True,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
        ) as process,
    ):
        _copy_bounded(process.stdout, output)
        if status := process.wait():
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - 300))
            said = " ".join(errors.read().decode(errors="replace").split())
            raise Fault(
                f"is unusable: the command ended with status {status} ({said or 'no message'}). "
                f"Run it in {cwd or os.getcwd()} to see why."
            )


def _copy_bounded(stream: Any, output: IO[bytes]) -> None:
    while block := stream.read(1 << 20):
        require_small(output.tell() + len(block))
        output.write(block)


class _OpenGzip(threading.local):
    """gzip can only seek by decompressing, so the last stream stays open where it stopped."""

    key: tuple[int, str, int] | None = None
    stream: Any = None


_last_gzip = _OpenGzip()


def _decompress(source: Source, output: IO[bytes]) -> None:
    is_url = remote.is_url(source.path)
    key = (os.getpid(), source.path, 0 if is_url else stamp_of(os.stat(source.path)))
    if _last_gzip.key != key:
        raw: Any = RemoteFile(source.storage, source.path).open() if is_url else source.path
        _last_gzip.stream, _last_gzip.key = gzip.open(raw), key  # noqa: SIM115
    try:
        _last_gzip.stream.seek(source.byte_offset)
        if source.byte_size is None:
            return _copy_bounded(_last_gzip.stream, output)
        require_small(source.byte_size)
        data = _last_gzip.stream.read(source.byte_size)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        _last_gzip.key = None
        raise damaged(f"it does not decompress ({error})") from None
    except (OSError, Outage):
        _last_gzip.key = None
        raise
    if len(data) < source.byte_size:
        raise truncated("the archive ends inside it")
    output.write(data)
    return None
