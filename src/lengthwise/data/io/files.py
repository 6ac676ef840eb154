"""Local and remote files behind one interface that remembers what was looked at."""

import gzip
import os
import posixpath
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from lengthwise.data.io import remote
from lengthwise.data.io.remote import is_url
from lengthwise.data.io.stamps import file_stamp
from lengthwise.data.io.streams import open_remote, unzipped
from lengthwise.errors import CorpusError, LengthwiseError


def absolute(path: str | os.PathLike[str]) -> str:
    path = os.fspath(path).removeprefix("file://")
    if is_url(path):
        return path.rstrip("/")
    return os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")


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


def stamp(path: str) -> list[str] | int | None:
    """What changes when the file or the folder's listing does; None if it is not there."""
    if is_url(path):
        try:
            return remote.describe(path)
        except (FileNotFoundError, PermissionError):
            return None
    return file_stamp(path, strict=True) or None


class Files:
    """Reads files and keeps their stamps, by which a cached index knows that it is stale."""

    def __init__(self) -> None:
        self.stamps: dict[str, Any] = {}
        # False once something was read whose changes a stamp would not show.
        self.traceable = True
        # What was worked out from listings, so that many manifests of one corpus share it.
        self.memo: dict[Any, Any] = {}

    def exists(self, path: str) -> bool:
        if path not in self.stamps:
            with reported(path):
                self.stamps[path] = stamp(path)
        return self.stamps[path] is not None

    def is_folder(self, path: str) -> bool:
        if not is_url(path):
            return os.path.isdir(path)
        with reported(path):
            system, inner = remote.filesystem(path)
            # A web server has no folders; asking for one would download the whole file.
            if path.startswith(("http://", "https://")) and "." in posixpath.basename(inner):
                return False
            return bool(remote.retry(lambda: system.isdir(inner)))

    def walk(self, folder: str) -> list[str]:
        """Every file under `folder` that is not hidden, sorted, following links once."""
        if folder not in self.memo:
            self.memo[folder] = self._listing(folder)
        return self.memo[folder]

    def _listing(self, folder: str) -> list[str]:
        with reported(folder):
            if is_url(folder):
                self.traceable = False
                system, inner = remote.filesystem(folder)
                found = (p[len(inner) :] for p in remote.retry(lambda: system.find(inner)))
                return sorted(folder + name for name in found if "/." not in name)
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
        if "\0" in path:
            raise CorpusError(f"{path!r} is no path: it holds a NUL character. Correct it.")
        with reported(path), ExitStack() as stack:
            if is_url(path):
                stream = stack.enter_context(open_remote(path, copy))
                if copy and len(self.stamps[path] or ()) < 3:
                    self.traceable = False
            else:
                stream = stack.enter_context(open(path, "rb"))
            yield unzipped(stream, path)
