"""Local and remote files behind one interface that remembers what was looked at."""

import functools
import gzip
import hashlib
import os
import posixpath
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any

from lengthwise.data.io import remote
from lengthwise.data.io.remote import DEFAULT_STORAGE, Storage, is_url
from lengthwise.data.io.retries import retry
from lengthwise.data.io.stamps import file_stamp
from lengthwise.data.io.streams import BLOCK_BYTES, RemoteFile, unzipped
from lengthwise.errors import CorpusError, LengthwiseError

# Telling a file's format and reading it open it several times, with few others in between.
_KEPT_FILES = 4


def absolute(path: str | os.PathLike[str]) -> str:
    path = os.fspath(path).removeprefix("file://")
    if is_url(path):
        return path.rstrip("/")
    return os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")


def shared_folder(paths: Collection[str]) -> str:
    """The start that all the paths have, up to and including a slash. URLs stay as they are."""
    first, last = min(paths, default=""), max(paths, default="")
    end = first.rfind("/") + 1
    while not last.startswith(first[:end]):
        end = first.rfind("/", 0, end - 1) + 1
    return first[:end]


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


def stamp(path: str, storage: Storage = DEFAULT_STORAGE) -> list[str] | int | None:
    """What changes when the file or the folder's listing does; None if it is not there.

    A URL that ends in a slash stands for the listing of all that is under it.
    """
    if is_url(path):
        try:
            if path.endswith("/"):
                return _listing_stamp(storage.listing(path[:-1], is_deep=True))
            return storage.describe(path)
        except (FileNotFoundError, PermissionError):
            return None
    return file_stamp(path, strict=True) or None


def _listing_stamp(listing: dict[str, remote.Description]) -> list[str]:
    return [hashlib.sha256(ascii(sorted(listing.items())).encode()).hexdigest()]


class Files:
    """Reads files and keeps their stamps, by which a cached index knows that it is stale."""

    def __init__(self, storage: Storage = DEFAULT_STORAGE) -> None:
        self.storage = storage
        self._remote = functools.lru_cache(_KEPT_FILES)(functools.partial(RemoteFile, storage))
        self.stamps: dict[str, Any] = {}
        # False once something was read whose changes a stamp would not show.
        self.traceable = True
        # What was worked out from listings, so that many manifests of one corpus share it.
        self.memo: dict[Any, Any] = {}

    def exists(self, path: str) -> bool:
        if path not in self.stamps:
            with reported(path):
                self.stamps[path] = stamp(path, self.storage)
        return self.stamps[path] is not None

    def is_folder(self, path: str) -> bool:
        if not is_url(path):
            return os.path.isdir(path)
        with reported(path):
            system, inner = self.storage.filesystem(path)
            # A web server has no folders; asking for one would download the whole file.
            if remote.is_http(path) and "." in posixpath.basename(inner):
                return False
            return bool(retry(path, lambda: system.isdir(inner)))

    def walk(self, folder: str) -> list[str]:
        """Every file under `folder` that is not hidden, sorted, following links once."""
        if folder not in self.memo:
            self.memo[folder] = self._listing(folder)
        return self.memo[folder]

    def _listing(self, folder: str) -> list[str]:
        with reported(folder):
            if is_url(folder):
                found = self.storage.listing(folder, is_deep=True)
                self.stamps[f"{folder}/"] = _listing_stamp(found)
                return sorted(url for url in found if "/." not in url[len(folder) :])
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
                described = self.stamps[path]
                self.traceable &= remote.shows_changes(described)
                size = int(described[1]) if described and described[1].isdigit() else None
                file = self._remote(path, size)
                file.keep(file.size if copy else BLOCK_BYTES)
                stream = stack.enter_context(file.open())
            else:
                stream = stack.enter_context(open(path, "rb"))
            yield unzipped(stream, path)
