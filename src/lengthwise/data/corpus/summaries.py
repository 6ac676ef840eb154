"""What a whole column holds, found a piece at a time."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lengthwise.data.corpus.arrays import as_list, as_numpy, plain
from lengthwise.data.corpus.view import View
from lengthwise.errors import CorpusError

# Arrays, each with the name that it is stored under.
Pieces = Iterable[tuple[pa.Array, str]]


def distinct(pieces: Pieces, column: str) -> list[Any]:
    try:
        found = {value for array, name in pieces for value in as_list(array.unique(), name)}
    except TypeError:
        raise CorpusError(
            f"{column!r} holds lists or objects. Choose a column of labels."
        ) from None
    return sorted(found - {None}, key=lambda value: (isinstance(value, str), value))


def groups(pieces: Pieces) -> tuple[list[str], np.ndarray]:
    """The different values as text, "" for a missing one, and each row's place among them."""
    places: dict[str, int] = {}
    rows = []
    for array, name in pieces:
        encoded = plain(array).dictionary_encode(null_encoding="encode")
        labels = (
            "" if value is None else str(value) for value in as_list(encoded.dictionary, name)
        )
        known = np.array([places.setdefault(label, len(places)) for label in labels], np.int32)
        rows.append(known[as_numpy(encoded.indices.fill_null(0))])
    return list(places), np.concatenate(rows)


def characters(pieces: Pieces) -> dict[str, int]:
    counts = np.zeros(sys.maxunicode + 1, np.int64)
    for array, _ in pieces:
        for start in range(0, len(array), 2**14):
            text = "".join(as_list(array.slice(start, 2**14).drop_null()))
            found = np.bincount(np.frombuffer(text.encode("utf-32-le"), np.uint32))
            counts[: len(found)] += found
    return {chr(code): int(counts[code]) for code in np.flatnonzero(counts)}


def shared_ids(views: Sequence[View]) -> list[str]:
    """The ids that more than one of the views have, sorted."""
    keys = [view.checksums() for view in views]
    ordered = np.sort(np.concatenate(keys))
    # Only the few rows whose checksums repeat are looked at.
    repeated = pa.array(ordered[1:][ordered[1:] == ordered[:-1]])
    uses = Counter[str]()
    for view, own in zip(views, keys, strict=True):
        rows = view.select(as_numpy(pc.is_in(pa.array(own), value_set=repeated)))
        uses.update(distinct(rows.pieces("id"), "id"))
    return sorted(name for name, count in uses.items() if count > 1)
