"""Access to fsspec URLs that outlasts dropped connections and fetches only what was asked for."""

import contextlib
import os
import threading
from collections.abc import Mapping
from typing import Any

from lengthwise.data.io.retries import retry
from lengthwise.errors import MissingExtraError, import_extra

STALL_SECONDS = 30.0
CONNECTIONS = 8
_HTTP = ("http", "https")
_VERSION_KEYS = {
    "etag",
    "mtime",
    "updated",
    "created",
    "lastmodified",
    "last-modified",
    "last_modified",
    "blob_id",
    "xet_hash",
}

# The type and the size of what is at a URL, then whatever else changes when it does.
Description = list[str]

_storages: dict[str, "Storage"] = {}


def is_url(path: str) -> bool:
    return "://" in path


def is_http(url: str) -> bool:
    return url.partition("://")[0] in _HTTP


def shows_changes(description: Description | None) -> bool:
    """Whether there is more to go by than the size."""
    return len(description or ()) > 2


def storage_for(options: Mapping[str, Any] | None) -> "Storage":
    """The one `Storage` with these `storage_options`."""
    options = dict(options or {})
    return _storages.setdefault(repr(options), Storage(options))


def forget_listings() -> None:
    """Have the Hub's folders listed anew, as is due before anything is judged to be unchanged."""
    for storage in list(_storages.values()):
        storage._hubs.clear()


class Storage:
    """The remote file systems as one corpus reaches them. Faults are those of `retry`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._hubs: dict[int, tuple[Any, threading.Lock]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return storage_for, (self._options,)

    def __repr__(self) -> str:
        return f"<Storage with the options {list(self._options)}>"  # The values may be secret.

    def filesystem(self, url: str) -> tuple[Any, str]:
        """The fsspec file system of a URL, and the path within it."""
        if not _is_hub(url):
            return self._connect(url)
        # fsspec would give each thread its own, and each would list the folders again.
        if (hub := self._hubs.get(os.getpid())) is None:
            system = self._connect(url)[0]
            system.invalidate_cache()
            hub = self._hubs.setdefault(os.getpid(), (system, threading.Lock()))
        return hub[0], hub[0]._strip_protocol(url)

    def _connect(self, url: str) -> tuple[Any, str]:
        import fsspec

        try:
            return fsspec.core.url_to_fs(url, **self._options_for(url))
        except MissingExtraError:
            raise
        except ImportError as error:
            raise MissingExtraError(
                f"Reading {url} needs a package that is not installed: {error}"
            ) from error
        except (ValueError, TypeError) as error:
            raise OSError(str(error)) from error

    def _options_for(self, url: str) -> dict[str, Any]:
        """Options are given by protocol, as fsspec has them for a chain, or else for the last."""
        import fsspec

        given, links = self._options, [link.partition("://")[0] for link in url.split("::")]
        if given and not set(given) <= set(fsspec.available_protocols()):
            given = {links[-1]: given}
        options = {protocol: dict(given.get(protocol, {})) for protocol in links}
        for protocol in options.keys() & _HTTP:
            # aiohttp would wait five minutes for a stalled server, and cut off a slow one then.
            aiohttp = import_extra("aiohttp", "http", f"Reading {url}")
            options[protocol]["client_kwargs"] = {
                "timeout": aiohttp.ClientTimeout(
                    sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS
                ),
                **fsspec.config.conf.get(protocol, {}).get("client_kwargs", {}),
                **options[protocol].get("client_kwargs", {}),
            }
        return options if len(links) > 1 else options[links[0]]

    def _info(self, url: str) -> dict[str, Any]:
        system, path = self.filesystem(url)
        hub = self._hubs.get(os.getpid()) if _is_hub(url) else None
        if hub is None:
            system.invalidate_cache(path)
        # The Hub answers from a listing of the folder, which one thread should ask for, once.
        with hub[1] if hub else contextlib.nullcontext():
            return system.info(path)

    def describe(self, url: str) -> Description:
        return _description(retry(url, lambda: self._info(url)))

    def size(self, url: str) -> int | None:
        return retry(url, lambda: self._info(url)).get("size")

    def listing(self, folder: str, *, is_deep: bool) -> dict[str, Description]:
        """The URLs in a folder or, if `is_deep`, the files under it, each as `describe` has it."""
        system, path = self.filesystem(folder)
        system.invalidate_cache(path)
        if is_deep:
            found = retry(folder, lambda: system.find(path, detail=True))
        else:
            entries = retry(folder, lambda: system.ls(path, detail=True))
            found = {entry["name"]: entry for entry in entries}
        return {folder + name[len(path) :]: _description(info) for name, info in found.items()}

    def put(self, url: str, content: bytes) -> None:
        """Write a whole remote file."""
        system, path = self.filesystem(url)
        if not system.async_impl:  # Those are object stores, which have no folders to make.
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
        retry(url, lambda: system.pipe_file(path, content))

    def fetch(self, url: str) -> bytes:
        """A whole remote file."""
        system, path = self.filesystem(url)
        if _is_hub(url):
            return self.fetch_range(url, 0, self.size(url) or 0)
        return retry(url, lambda: system.cat_file(path))

    def fetch_range(self, url: str, offset: int, size: int) -> bytes:
        """`size` bytes from `offset`, or fewer if the file ends before."""
        system, path = self.filesystem(url)
        # The Hub's client would read 5 MB ahead, and throw them away.
        extra = {"cache_type": "none", "size": self.size(url)} if _is_hub(url) else {}

        def attempt() -> bytes:
            data = system.cat_file(path, start=offset, end=offset + size, **extra)
            if len(data) == size:
                return data
            total = system.size(path)
            if len(data) == total:  # A server that ignores ranges sends the whole file.
                return data[offset : offset + size]
            if total is None or offset + len(data) < total:
                raise ConnectionError(f"{len(data)} of {size} bytes arrived")
            return data

        return retry(url, attempt) if size > 0 else b""


def _is_hub(url: str) -> bool:
    return url.startswith("hf://") and "::" not in url


def _description(info: Mapping[str, Any]) -> Description:
    marks = {key: info[key] for key in info if key.lower() in _VERSION_KEYS}
    if hasattr(marks.get("LastModified"), "microsecond"):  # S3 has them in listings only.
        marks["LastModified"] = marks["LastModified"].replace(microsecond=0)
    return [info["type"], str(info.get("size")), *sorted(f"{k}={v}" for k, v in marks.items())]


DEFAULT_STORAGE = storage_for(None)
