"""Seekable streams over remote and gzipped files."""

import gzip
import io
import shutil
import tempfile
from typing import IO, Any

from lengthwise.data.io import limits, remote
from lengthwise.errors import CorpusError


def open_remote(url: str, copy: bool) -> IO[bytes]:
    stream = remote.open_url(url)
    if not copy:
        return stream
    local = tempfile.TemporaryFile()  # noqa: SIM115
    shutil.copyfileobj(stream, local, 32 << 20)
    local.seek(0)
    return local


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
