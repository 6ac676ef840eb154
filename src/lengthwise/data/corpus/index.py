"""The cached index of a large corpus, which makes a second start a matter of mapping one file.

`KEY.json` names the table and lists the stamps of the files that it was read from. The table's
name holds a hash of its content, so a running job's workers never find it swapped for another.
"""

import contextlib
import json
import time
from pathlib import Path

from lengthwise import __version__
from lengthwise.data.audio.remote import is_url
from lengthwise.data.corpus import store
from lengthwise.data.corpus.part import Part, checksum
from lengthwise.data.readers.files import Files, absolute, stamp
from lengthwise.data.readers.options import Options
from lengthwise.data.writing import replacing

# A smaller corpus is read in less time than it takes to notice, and so is never stale.
MIN_ROWS = 10_000
_KEEP_UNUSED_SECONDS = 30 * 24 * 3600


class Index:
    def __init__(self, patterns: list[str], paths: list[str], options: Options) -> None:
        settings = vars(options) | {"root": options.root and absolute(options.root)}
        settings["format"] = getattr(options.format, "__qualname__", options.format)
        settings["replacements"] = {
            name: [value, absolute(value)] for name, value in options.replacements.items()
        }
        self._key = store.digest(store.VERSION, __version__, patterns, settings)
        self._paths = store.digest(paths)
        self.pointer = store.cached_path(f"{self._key}.json")
        # Measurements hold whatever the options are, so the scan is named after the path alone.
        scan_name = f"{store.digest(store.VERSION, patterns)}.scan"
        self.scan = self.pointer and self.pointer.with_name(scan_name)

    def load(self) -> Part | None:
        """The stored table, if nothing that it was read from has changed."""
        if self.pointer is None:
            return None
        try:
            entry = json.loads(self.pointer.read_bytes())
            path = self.pointer.with_name(entry["table"])
            if entry["paths"] != self._paths:
                return None
            if any(stamp(file) != seen for file, seen in entry["stamps"].items()):
                return None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        stored = store.load(path)
        return None if stored is None else Part(*stored, path=path)

    def save(self, part: Part, files: Files) -> Part:
        """The same part, mapped from the cache if it is worth keeping there."""
        is_remote = any(map(is_url, files.stamps))
        if self.pointer is None or part.held or (len(part) < MIN_ROWS and not is_remote):
            return part
        content = checksum(dict(zip(part.names, part.batch.columns, strict=True)))
        path = self.pointer.with_name(f"{self._key}-{store.digest(content, part.facts)}.arrow")
        if store.load(path) is None and not store.save(path, part.batch, part.facts):
            return part
        entry = {"table": path.name, "paths": self._paths, "stamps": files.stamps}
        with contextlib.suppress(OSError):
            if files.traceable and any(files.stamps.values()):
                with replacing(self.pointer) as file:
                    file.write(json.dumps(entry).encode())
            _remove_unused(path.parent)
        return Part.open(path)


def _remove_unused(folder: Path) -> None:
    """Each edit of a manifest leaves a table behind. Reading one marks it as in use."""
    for path in [*folder.glob("*.arrow"), *folder.glob(".*")]:
        if time.time() - path.stat().st_mtime > _KEEP_UNUSED_SECONDS:
            path.unlink()
