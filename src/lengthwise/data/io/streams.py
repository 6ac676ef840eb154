"""Seekable streams over remote and gzipped files."""

import gzip
import io
import tempfile
import threading
from typing import IO, Any

from lengthwise.data.io import limits
from lengthwise.data.io.remote import Storage
from lengthwise.errors import CorpusError

BLOCK_BYTES = 1 << 20
_COPIED_AT_ONCE = 32 << 20


class RemoteFile:
    """A file at a URL, whose start can be kept here, so that opening it again fetches nothing."""

    def __init__(self, storage: Storage, url: str, size: int | None = None) -> None:
        self._storage, self._url, self._lock = storage, url, threading.Lock()
        self._start = tempfile.SpooledTemporaryFile(BLOCK_BYTES)  # noqa: SIM115
        size = storage.size(url) if size is None else size
        self._kept = self._start.write(storage.fetch(url)) if size is None else 0
        self.size = self._kept if size is None else size

    def __del__(self) -> None:
        self._start.close()

    def keep(self, count: int) -> None:
        """Fetch the first `count` bytes, as far as they are not here yet."""
        with self._lock:
            for offset in range(self._kept, stop := min(count, self.size), _COPIED_AT_ONCE):
                size = min(_COPIED_AT_ONCE, stop - offset)
                data = self._storage.fetch_range(self._url, offset, size)
                if len(data) < size:
                    raise OSError("it became shorter while it was being read")
                self._start.seek(offset)
                self._kept += self._start.write(data)

    def at(self, offset: int, size: int) -> bytes:
        """Some bytes from `offset`, `size` at most."""
        if offset >= self._kept:
            return self._storage.fetch_range(self._url, offset, min(size, self.size - offset))
        with self._lock:
            self._start.seek(offset)
            return self._start.read(size)

    def open(self, buffer_size: int = BLOCK_BYTES) -> IO[bytes]:
        return io.BufferedReader(_Cursor(self), buffer_size)


class _Cursor(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_COPIED_AT_ONCE), b""))  # type: ignore[arg-type]

    def readinto(self, buffer: Any) -> int:
        data = self._file.at(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def unzipped(stream: IO[bytes], path: str) -> IO[bytes]:
    """The stream itself or, if it is gzip, what it holds."""
    is_gzip = stream.read(2) == b"\x1f\x8b"
    stream.seek(0)
    return io.BufferedReader(_Unzipped(stream, path), 2**16) if is_gzip else stream


def is_unzipped(stream: IO[bytes]) -> bool:
    """Whether a stream from `Files.open` is being decompressed."""
    return isinstance(getattr(stream, "raw", None), _Unzipped)


class _Unzipped(io.RawIOBase):
    """A gzip stream that refuses to grow past the limits."""

    def __init__(self, packed: IO[bytes], path: str) -> None:
        self._packed, self._path = packed, path
        self._stream = gzip.GzipFile(fileobj=packed, mode="rb")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.tell()

    def seek(self, offset: int, whence: int = 0) -> int:
        if whence != 0:
            raise OSError("this format cannot be read through gzip; decompress it first")
        # Forward in steps, because a seek decompresses all that it skips.
        while offset > self.tell() and self.read(min(offset - self.tell(), 2**20)):
            pass
        return self._stream.seek(offset)

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        allowed = max(limits.EXPANSION_ALLOWANCE_BYTES, limits.MAX_EXPANSION * self._packed.tell())
        if self.tell() > min(allowed, limits.MAX_DECOMPRESSED_BYTES):
            raise CorpusError(
                f"{self._path} decompresses past the limit of {limits.MAX_EXPANSION} times its "
                f"size or {limits.MAX_DECOMPRESSED_BYTES >> 30} GiB. If it really is a corpus, "
                "decompress it first."
            )
        return count
