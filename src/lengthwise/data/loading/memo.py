"""Remembering what a pass over a large corpus's transcripts found, for the next start.

A memo is a JSON file named after everything it depends on, this version included. So one that is
stale or from another version is never opened.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from lengthwise import __version__
from lengthwise.data.corpus import Corpus, store
from lengthwise.data.io.caches import caching

# Fewer transcripts are gone through in a blink.
FROM_ROWS = 50_000


class Memo:
    def __init__(self, corpus: Corpus, *key: Any) -> None:
        self._path: Path | None = None
        if len(corpus) >= FROM_ROWS:
            digest = store.digest(__version__, corpus.fingerprint, repr(key))
            self._path = store.cached_path(f"text-{digest}.json")

    def get(self) -> Any:
        """What was put, or None."""
        try:
            return self._path and json.loads(self._path.read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return None

    def put(self, value: Any) -> None:
        """Keep a value if it can be kept; the next start is only slower otherwise."""
        if self._path is not None:
            with contextlib.suppress(OSError, TypeError), caching(self._path) as file:
                file.write(json.dumps(value).encode())
