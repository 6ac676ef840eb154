"""Reads from fsspec URLs that outlast dropped connections."""

import io
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar

from lengthwise.errors import MissingExtraError, import_extra

T = TypeVar("T")

ATTEMPTS = 8
FIRST_PAUSE_SECONDS = 0.1
STALL_SECONDS = 30.0
_BLOCK_BYTES = 2**20
_LASTING = (PermissionError, IsADirectoryError, NotADirectoryError, KeyError, NotImplementedError)
_TRANSIENT_CLIENT_STATUSES = (408, 425, 429)
_VERSION_KEYS = {
    "etag",
    "mtime",
    "updated",
    "created",
    "lastmodified",
    "last-modified",
    "last_modified",
}


def is_url(path: str) -> bool:
    return "://" in path


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path within it."""
    import fsspec

    try:
        return fsspec.core.url_to_fs(url, **_options(url))
    except MissingExtraError:
        raise
    except ImportError as error:
        raise MissingExtraError(
            f"Reading {url} needs a package that is not installed: {error}"
        ) from error
    except ValueError as error:
        raise OSError(str(error)) from error


def _options(url: str) -> dict[str, Any]:
    """aiohttp would wait five minutes for a stalled server, and cut off a slow one after that."""
    protocol = url.partition("://")[0]
    if protocol not in ("http", "https"):
        return {}
    import fsspec.config

    aiohttp = import_extra("aiohttp", "http", f"Reading {url}")
    timeout = aiohttp.ClientTimeout(sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    configured = fsspec.config.conf.get(protocol, {}).get("client_kwargs", {})
    return {"client_kwargs": {"timeout": timeout, **configured}}


def retry(action: Callable[[], T]) -> T:
    """Call `action` until it works, with doubling pauses. Whatever ends it is an OSError."""
    for attempt in range(ATTEMPTS):
        if attempt > 1:  # A connection that went stale needs no pause.
            time.sleep(FIRST_PAUSE_SECONDS * 2 ** (attempt - 2))
        try:
            return action()
        except Exception as error:  # Every file system has exceptions of its own.
            if _is_transient(error):
                failure = error
            elif isinstance(error, OSError):
                raise
            else:
                raise OSError(str(error)) from error
    raise ConnectionError(f"{ATTEMPTS} attempts failed, the last with {failure!r}") from failure


def _is_transient(error: BaseException) -> bool:
    status = getattr(error, "status", None)
    if isinstance(status, int) and 400 <= status < 500:
        return status in _TRANSIENT_CLIENT_STATUSES
    if isinstance(error, FileNotFoundError):
        # fsspec's HTTP client reports any failure of `info` as a missing file.
        cause = error.__cause__
        from_network = type(cause).__module__.startswith(("aiohttp", "asyncio"))
        from_network |= isinstance(cause, (ConnectionError, TimeoutError))
        return cause is not None and from_network and _is_transient(cause)
    return not isinstance(error, _LASTING)


def fetch(url: str) -> bytes:
    """A whole remote file."""
    fs, path = filesystem(url)
    return retry(lambda: fs.cat_file(path))


def fetch_range(url: str, offset: int, size: int) -> bytes:
    """`size` bytes from `offset`, or fewer if the file ends before."""
    fs, path = filesystem(url)

    def attempt() -> bytes:
        data = fs.cat_file(path, start=offset, end=offset + size)
        if len(data) == size:
            return data
        total = fs.size(path)
        if len(data) == total:  # A server that ignores ranges sends the whole file.
            return data[offset : offset + size]
        if total is None or offset + len(data) < total:
            raise ConnectionError(f"{len(data)} of {size} bytes arrived")
        return data

    return retry(attempt) if size > 0 else b""


def remote_size(url: str) -> int | None:
    fs, path = filesystem(url)
    return retry(lambda: fs.size(path))


def describe(url: str) -> list[str]:
    """The type and the size of what is at a URL now, then whatever else changes when it does."""
    fs, path = filesystem(url)
    fs.invalidate_cache(path)
    info = retry(lambda: fs.info(path))
    marks = sorted(f"{key}={info[key]}" for key in info if key.lower() in _VERSION_KEYS)
    return [info["type"], str(info.get("size")), *marks]


def open_url(url: str) -> IO[bytes]:
    """A seekable file at a URL, whose reads are retried. Lasting faults are OSErrors."""
    size = remote_size(url)
    if size is None:
        return io.BytesIO(fetch(url))
    return io.BufferedReader(_RemoteFile(url, size), _BLOCK_BYTES)


class _RemoteFile(io.RawIOBase):
    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        data = fetch_range(self._url, self._position, min(len(buffer), self._size - self._position))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
