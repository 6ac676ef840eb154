"""Small conversions between Arrow, NumPy and Python, and the names of the table's own columns."""

import json
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lengthwise.data.readers.manifest import JSON

# A user's column never has a slash in its name. An audio field `wav` is stored as `wav/folder`,
# `wav/name`, and `wav/start` and so on for those parts of its Source that are ever set.
KEY, STAMP = "/key", "/stamp"

TEXT = pa.large_string()
_STEP = 65536


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def text(value: str | None) -> pa.Scalar:
    return pa.scalar(value, TEXT)


def joined_text(*pieces: pa.Array | pa.Scalar) -> pa.Array:
    """Each row's pieces of text, end to end."""
    return pc.binary_join_element_wise(*pieces, text(""))


def as_numpy(column: pa.Array) -> np.ndarray:
    """Nulls become NaN in numbers and None in text."""
    return column.to_numpy(zero_copy_only=False)


def as_list(column: pa.Array, name: str = "") -> list[Any]:
    """Python values, without making an Arrow scalar of each."""
    column = plain(column)
    if column.null_count and column.type != TEXT:
        values = column.to_pylist()
    else:
        values = as_numpy(column).tolist()
    return [v and json.loads(v) for v in values] if name.endswith(JSON) else values


def each(column: pa.Array, name: str = "") -> Iterator[Any]:
    """The values one by one, in bounded memory."""
    for start in range(0, len(column), _STEP):
        yield from as_list(column.slice(start, _STEP), name)


def true_at(mask: pa.Array) -> np.ndarray:
    return as_numpy(mask.fill_null(False))


def checksums(values: Iterable[str], count: int) -> np.ndarray:
    return np.fromiter(map(zlib.crc32, map(str.encode, values)), np.uint32, count)


def compact(column: pa.Array) -> pa.Array:
    """Store text that repeats, such as speakers and folders, once for each value."""
    if column.type != TEXT:
        return column
    sample = column.slice(0, _STEP)
    if 2 * len(sample.unique()) > len(sample):
        sample = column.slice(0, 16 * _STEP)
        if 10 * len(sample.unique()) > 9 * len(sample):
            return column
    return column.dictionary_encode()
