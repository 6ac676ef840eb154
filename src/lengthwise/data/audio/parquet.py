"""Audio files embedded in Parquet cells."""

import functools
import os
import threading
from collections import OrderedDict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lengthwise.data.audio.source import MAX_BYTES, Fault, damaged
from lengthwise.data.io import remote
from lengthwise.data.io.stamps import stamp_of
from lengthwise.data.io.streams import RemoteFile

# Parquet decodes a row group at a time, so the latest are kept for their other rows.
_KEPT_GROUPS, _KEPT_BYTES = 64, 1 << 30
_kept: OrderedDict[tuple[remote.Storage, str, int, str, int], Any] = OrderedDict()
_lock = threading.Lock()


def read_cell(storage: remote.Storage, path: str, column: str, row: int) -> memoryview:
    """The bytes in a binary column, or in the `bytes` field of a struct column."""
    stamp = 0 if remote.is_url(path) else stamp_of(os.stat(path))
    try:
        metadata, ends = _layout(storage, path, stamp)
        if not 0 <= row < metadata.num_rows:
            raise Fault(f"does not exist: the file has {metadata.num_rows} rows. Read it again.")
        group = int(np.searchsorted(ends, row, side="right"))
        cells = _row_group(storage, path, stamp, column, group)
        cell = cells[row - int(ends[group]) + len(cells)]
    except (pa.ArrowException, KeyError, IndexError) as error:
        raise damaged(f"Parquet cannot read it ({error})") from None
    if not cell.is_valid or not hasattr(cell, "as_buffer"):
        raise Fault("holds no embedded audio. Fill the cell, or remove the row.")
    return memoryview(cell.as_buffer()).cast("B")


def _opened(storage: remote.Storage, path: str) -> Any:
    # Parquet asks for just what it needs, so next to nothing is read ahead.
    return RemoteFile(storage, path).open(1 << 12) if remote.is_url(path) else path


@functools.lru_cache(maxsize=256)
def _layout(storage: remote.Storage, path: str, stamp: int) -> tuple[Any, np.ndarray]:
    metadata = pq.read_metadata(_opened(storage, path))
    sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    return metadata, np.cumsum(sizes)


def _row_group(storage: remote.Storage, path: str, stamp: int, column: str, group: int) -> Any:
    key = storage, path, stamp, column, group
    with _lock:
        if key not in _kept:
            cells = _read_row_group(*key)
            _kept[key] = cells, cells.nbytes
            size = sum(size for _, size in _kept.values())
            while len(_kept) > _KEPT_GROUPS or (size > _KEPT_BYTES and len(_kept) > 1):
                size -= _kept.popitem(last=False)[1][1]
        _kept.move_to_end(key)
        return _kept[key][0]


def _read_row_group(storage: remote.Storage, path: str, stamp: int, column: str, group: int) -> Any:
    metadata, _ = _layout(storage, path, stamp)
    if metadata.row_group(group).total_byte_size > MAX_BYTES:
        raise Fault(
            f"lies in a row group of more than {MAX_BYTES >> 30} GiB. "
            "Write the file again with a smaller row_group_size."
        )
    with pq.ParquetFile(_opened(storage, path), metadata=metadata) as file:
        cells = file.read_row_group(group, columns=[column], use_threads=False).column(column)
    if pa.types.is_struct(cells.type):
        return cells.flatten()[[field.name for field in cells.type].index("bytes")]
    return cells
