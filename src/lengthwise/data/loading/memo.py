"""Remembering what a pass over a large corpus's transcripts found, for the next start.

A memo is a file named after everything it depends on, this version included. So one that is stale
or from another version is never opened.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lengthwise import __version__
from lengthwise.data.corpus import Corpus, store
from lengthwise.data.io.caches import caching

# Fewer transcripts are quick to go through again.
FROM_ROWS = 50_000


def _path(corpus: Corpus, key: tuple[Any, ...], suffix: str) -> Path | None:
    digest = store.digest(__version__, corpus.fingerprint, repr(key))
    return store.cached_path(f"text-{digest}.{suffix}")


class Memo:
    """A plain value, as JSON."""

    def __init__(self, corpus: Corpus, *key: Any) -> None:
        self._path = _path(corpus, key, "json") if len(corpus) >= FROM_ROWS else None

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


class ColumnMemo:
    """A count for each row, as an Arrow file. Kept for a corpus of any size."""

    def __init__(self, corpus: Corpus, *key: Any) -> None:
        self._path, self._rows = _path(corpus, key, "arrow"), len(corpus)

    def get(self) -> np.ndarray | None:
        """What was put, or None."""
        table, _ = store.load(self._path) or (None, None)
        if table is None or table.num_rows != self._rows:
            return None
        return np.frombuffer(table["counts"].buffers()[1], np.int32, self._rows)

    def put(self, counts: np.ndarray) -> None:
        # From the buffer, since `pa.array` would import pandas.
        buffers = [None, pa.py_buffer(counts.astype(np.int32))]
        column = pa.Array.from_buffers(pa.int32(), len(counts), buffers)
        store.save(self._path, pa.record_batch([column], ["counts"]), {})
