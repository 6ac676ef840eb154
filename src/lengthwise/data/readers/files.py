"""Local and remote files behind one interface that remembers what was looked at."""

import glob
import gzip
import io
import os
import posixpath
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from lengthwise.data.readers import limits
from lengthwise.errors import CorpusError, LengthwiseError

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_VERSION_KEYS = ("size", "ETag", "etag", "mtime", "LastModified", "Last-Modified", "updated")


def is_url(path: str) -> bool:
    return "://" in path


def absolute(path: str | os.PathLike[str]) -> str:
    path = os.fspath(path).removeprefix("file://")
    if is_url(path):
        return path.rstrip("/")
    return os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")


def _remote(url: str) -> tuple[Any, str]:
    import fsspec

    return fsspec.url_to_fs(url)


@contextmanager
def reported(path: str) -> Iterator[None]:
    """Turn a failure to reach or unpack `path` into an error of ours."""
    try:
        yield
    except LengthwiseError:
        raise
    except FileNotFoundError as error:
        raise CorpusError(f"{path} does not exist or cannot be reached. Check the path.") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise CorpusError(f"{path} is cut short or damaged ({error}). Copy it again.") from error
    except Exception as error:
        # Each remote file system has exception classes of its own.
        if not isinstance(error, OSError) and not is_url(path):
            raise
        raise CorpusError(f"{path} cannot be read ({error}). Check the path.") from error


def stamp(path: str) -> list[Any] | None:
    """What changes when the file or the folder's listing does; None if it is not there."""
    try:
        if is_url(path):
            system, inner = _remote(path)
            system.invalidate_cache(inner)
            info = system.info(inner)
            return [info["type"], *(str(info[key]) for key in _VERSION_KEYS if key in info)]
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class Files:
    """Reads files and keeps their stamps, by which a cached index knows that it is stale."""

    def __init__(self) -> None:
        self.stamps: dict[str, list[Any] | None] = {}
        # False once something was read whose changes a stamp would not show.
        self.traceable = True

    def exists(self, path: str) -> bool:
        if path not in self.stamps:
            with reported(path):
                self.stamps[path] = stamp(path)
        return self.stamps[path] is not None

    def is_folder(self, path: str) -> bool:
        if not is_url(path):
            return os.path.isdir(path)
        with reported(path):
            system, inner = _remote(path)
            # A web server has no folders; asking for one would download the whole file.
            if path.startswith(("http://", "https://")) and "." in posixpath.basename(inner):
                return False
            return bool(system.isdir(inner))

    def walk(self, folder: str) -> list[str]:
        """Every file under `folder` that is not hidden, sorted, following links once."""
        with reported(folder):
            if is_url(folder):
                self.traceable = False
                system, inner = _remote(folder)
                found = [system.unstrip_protocol(path) for path in system.find(inner)]
                return sorted(p for p in found if "/." not in p[len(folder) :])
            return sorted(self._walk(folder, set()))

    def _walk(self, folder: str, seen: set[str]) -> Iterator[str]:
        real = os.path.realpath(folder)
        if real in seen:
            return
        seen.add(real)
        self.exists(folder)
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith((".", "__MACOSX")):
                continue
            if entry.is_dir():
                yield from self._walk(f"{folder}/{entry.name}", seen)
            else:
                yield f"{folder}/{entry.name}"

    @contextmanager
    def open(self, path: str, *, copy: bool = False) -> Iterator[IO[bytes]]:
        """A seekable stream, unzipped if it is gzip. `copy` fetches a remote file once, whole."""
        self.exists(path)
        with reported(path), ExitStack() as stack:
            if is_url(path):
                system, inner = _remote(path)
                stream = stack.enter_context(system.open(inner, "rb"))
                if copy or not getattr(stream, "size", None):
                    remote, stream = stream, stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(remote, stream, 2**23)
                    stream.seek(0)
                if copy and len(self.stamps[path] or ()) < 3:
                    self.traceable = False
            else:
                stream = stack.enter_context(open(path, "rb"))
            is_gzip = stream.read(2) == b"\x1f\x8b"
            stream.seek(0)
            yield io.BufferedReader(_Unzipped(stream, path), 2**16) if is_gzip else stream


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


def expand(pattern: str) -> list[str]:
    """The paths that a glob or a range such as `shard-{000..009}.tar` stands for."""
    if not is_url(pattern) and os.path.lexists(pattern):
        return [pattern]
    if span := _RANGE.search(pattern):
        numbers = range(int(span[1]), int(span[2]) + 1)
        if not 0 < len(numbers) <= limits.MAX_FILES_IN_PATTERN:
            raise CorpusError(
                f"{pattern}: a range names from 1 to {limits.MAX_FILES_IN_PATTERN:,} files."
            )
        before, after = pattern[: span.start()], pattern[span.end() :]
        return [p for n in numbers for p in expand(f"{before}{n:0{len(span[1])}d}{after}")]
    if is_url(pattern) and "*" in pattern:
        with reported(pattern):
            system, inner = _remote(pattern)
            found = [system.unstrip_protocol(path) for path in system.glob(inner)]
    elif not is_url(pattern) and re.search(r"[*?\[]", pattern):
        found = [absolute(path) for path in glob.glob(_escape_folders(pattern), recursive=True)]
    else:
        return [pattern]
    if not found:
        raise CorpusError(f"{pattern} does not exist and matches no file. Check the path.")
    return sorted(found)


def _escape_folders(pattern: str) -> str:
    """Keep the brackets of a real folder, such as `takes [2]`, from acting as a pattern."""
    folder = posixpath.dirname(pattern)
    while folder.strip("/") and not os.path.isdir(folder):
        folder = posixpath.dirname(folder)
    return glob.escape(folder) + pattern[len(folder) :]
