"""Several tables end to end, or a choice of their rows, without copying any table."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lengthwise.data.corpus import store
from lengthwise.data.corpus.arrays import KEY, as_numpy
from lengthwise.data.corpus.part import Part

# A longer choice of rows goes to spawned workers through the cache, where they share it.
_PICKLED_ROWS = 100_000
_STEP = 2**18


class View:
    """`chosen` numbers the rows of all the parts in turn; None stands for all of them."""

    def __init__(self, parts: Sequence[Part], chosen: np.ndarray | Path | None = None) -> None:
        self.parts = tuple(parts)
        self.chosen = as_numpy(store.reopen(chosen)[0][0]) if isinstance(chosen, Path) else chosen
        self._starts = np.cumsum([0, *map(len, parts)])

    @classmethod
    def joined(cls, views: Sequence["View"]) -> "View":
        parts = [part for view in views for part in view.parts]
        if all(view.chosen is None for view in views):
            return cls(parts)
        offsets = np.cumsum([0, *(view._starts[-1] for view in views)])
        numbers = (view._numbers(np.arange(len(view))) for view in views)
        return cls(parts, np.concatenate([n + o for n, o in zip(numbers, offsets, strict=False)]))

    def __len__(self) -> int:
        return int(self._starts[-1]) if self.chosen is None else len(self.chosen)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.chosen is not None and len(self.chosen) > _PICKLED_ROWS:
            path = store.cached_path(f"rows-{self._choice_digest}.arrow")
            if store.load(path) or store.save(path, pa.record_batch({"row": self.chosen}), {}):
                return View, (self.parts, path)
        return View, (self.parts, self.chosen)

    @cached_property
    def _choice_digest(self) -> str:
        chosen = b"" if self.chosen is None else np.ascontiguousarray(self.chosen, np.int64).data
        return hashlib.sha256(chosen).hexdigest()[:32]

    def fingerprint(self, *, with_text: bool = True) -> str:
        parts = [
            p.facts["fingerprint"] if with_text else p.fingerprint_without_text()
            for p in self.parts
        ]
        return store.digest(parts, self._choice_digest)

    def select(self, indices: Any) -> "View":
        return View(self.parts, self._numbers(indices))

    def locate(self, indices: Any) -> tuple[np.ndarray, np.ndarray]:
        """The part that each of these rows is in, and its row there."""
        numbers = self._numbers(indices)
        parts = self._starts.searchsorted(numbers, side="right") - 1
        return parts, numbers - self._starts[parts]

    def per_row(self, of_part: Callable[[Part], np.ndarray]) -> np.ndarray:
        """One array for the view, from one for each part."""
        arrays = [of_part(part) for part in self.parts]
        array = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        return array if self.chosen is None else array[self.chosen]

    def checksums(self) -> np.ndarray:
        """A checksum of each row's id."""
        return self.per_row(lambda part: as_numpy(part.batch.column(KEY)))

    def by_recording(self) -> np.ndarray:
        """The rows in an order that keeps a recording's segments together, and else as they are."""
        fields = self.parts[0].audio_fields
        if not fields or not any(f"{fields[0]}/stop" in part.names for part in self.parts):
            return np.arange(len(self))
        parts = self.locate(np.arange(len(self)))[0]
        return np.lexsort((self.per_row(Part.recordings), parts))

    def pieces(self, name: str) -> Iterator[tuple[pa.Array, str]]:
        """A column in order, a bounded piece at a time, with the name it is stored under."""
        for start in range(0, len(self), _STEP):
            parts, rows = self.locate(np.arange(start, min(start + _STEP, len(self))))
            edges = [0, *(np.flatnonzero(np.diff(parts)) + 1).tolist(), len(rows)]
            for first, last in pairwise(edges):
                part = self.parts[parts[first]]
                if stored := part.stored_as(name):
                    yield part.batch.column(stored).take(rows[first:last]), stored
                else:
                    yield pa.nulls(last - first), name

    def _numbers(self, indices: Any) -> np.ndarray:
        rows = np.asarray(indices)
        if rows.dtype == bool and rows.shape == (len(self),):
            rows = np.flatnonzero(rows)
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise IndexError("Rows are chosen by a list of row numbers, or by a mask of all rows.")
        rows = rows.astype(np.int64, copy=False)
        if rows.size and not (rows.min() >= 0 and rows.max() < len(self)):
            raise IndexError(f"The rows of this corpus are numbered 0 to {len(self) - 1}.")
        return rows if self.chosen is None else self.chosen[rows]
