"""The cached index of a large corpus, which makes a second start a matter of mapping one file.

`KEY.json` names the table and lists the stamps of the files that it was read from. The table's
name holds a hash of its content, so a running job's workers never find it swapped for another.
"""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lengthwise import __version__
from lengthwise.data.corpus import store
from lengthwise.data.corpus.part import Part, checksum
from lengthwise.data.io.caches import cache_path, caching
from lengthwise.data.io.files import Files, absolute, stamp
from lengthwise.data.io.remote import CONNECTIONS, Storage, is_url
from lengthwise.data.readers.options import FILTER_OPTIONS, WINDOW_OPTIONS, ReadOptions

# A smaller corpus is quick to read again, so it is not cached.
MIN_ROWS = 10_000
# Raised when a reader is corrected, so that tables cached by the old one are not served.
_READERS = 4


class CachedIndex:
    """Where a corpus's table and measured durations are cached, and whether they are stale."""

    def __init__(self, patterns: list[str], paths: list[str], options: ReadOptions) -> None:
        settings = vars(options) | {"root": options.root and absolute(options.root)}
        for name in (*FILTER_OPTIONS, *WINDOW_OPTIONS, "storage_options"):
            del settings[name]
        # A corpus that has annotations gets other warnings, and those are stored too.
        settings["is_annotated"] = options.annotations is not None
        settings["format"] = getattr(options.format, "__qualname__", options.format)
        settings["replacements"] = {
            name: [value, absolute(value)] for name, value in options.replacements.items()
        }
        self._key = store.digest(store.VERSION, _READERS, __version__, patterns, settings)
        self._paths = store.digest(paths)
        self.pointer = store.cached_path(f"{self._key}.json")
        # Measurements hold whatever the options are, so the scan is named after the path alone.
        scan_name = f"{store.digest(store.VERSION, patterns)}.scan"
        self.scan = self.pointer and store.cached_path(scan_name)

    def load(self, storage: Storage) -> Part | None:
        """The stored table, if nothing that it was read from has changed."""
        if self.pointer is None:
            return None
        try:
            entry = json.loads(self.pointer.read_bytes())
            path = cache_path("corpora", entry["table"])
            if entry["paths"] != self._paths:
                return None
            if not _are_current(entry["stamps"], storage):
                return None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        stored = store.load(path)
        return None if stored is None else Part(*stored, path=path, storage=storage)

    def save(self, part: Part, files: Files) -> Part:
        """The same part, mapped from the cache if it is worth keeping there."""
        is_remote = any(map(is_url, files.stamps))
        if self.pointer is None or part.held or (len(part) < MIN_ROWS and not is_remote):
            return part
        content = checksum(dict(zip(part.names, part.batch.columns, strict=True)))
        path = cache_path("corpora", f"{self._key}-{store.digest(content, part.facts)}.arrow")
        if store.load(path) is None and not store.save(path, part.batch, part.facts):
            return part
        entry = {"table": path.name, "paths": self._paths, "stamps": files.stamps}
        if files.traceable and any(files.stamps.values()):
            with contextlib.suppress(OSError), caching(self.pointer) as file:
                file.write(json.dumps(entry).encode())
        return Part.open(path)


def _are_current(stamps: dict[str, Any], storage: Storage) -> bool:
    def is_current(path: str) -> bool:
        return stamp(path, storage) == stamps[path]

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return all((pool.map if any(map(is_url, stamps)) else map)(is_current, stamps))
