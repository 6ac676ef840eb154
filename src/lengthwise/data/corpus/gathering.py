"""A reader's rows as Arrow columns, before anything is known of what the columns mean."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
import pyarrow as pa

from lengthwise.data.audio import Source
from lengthwise.data.corpus.arrays import TEXT, as_list, whole
from lengthwise.data.io.limits import MAX_COLUMNS
from lengthwise.data.readers.manifest import HIDDEN, JSON, LINE, Block
from lengthwise.data.readers.names import AUDIO, canonical, names_audio
from lengthwise.data.readers.report import locate, printable, shown
from lengthwise.errors import CorpusError

Columns = dict[str, pa.Array]

_BLOCK_ROWS = 8192
_TYPES = {str: TEXT, int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
SOURCE_TYPES = {
    "path": TEXT,
    "duration": pa.float64(),
    "start": pa.float64(),
    "stop": pa.float64(),
    "in_seconds": pa.bool_(),
    "channel": pa.int16(),
    "byte_offset": pa.int64(),
    "byte_size": pa.int64(),
    "cell_column": TEXT,
    "cell_row": pa.int64(),
    "data": pa.int64(),
    "rate": pa.int32(),
    "is_command": pa.bool_(),
    "cwd": TEXT,
    "stated_rate": pa.int32(),
    "overshoot": pa.float64(),
    "item": pa.int64(),
}


def gather(name: str, items: Iterable[Mapping[str, Any] | Block], held: list[Any]) -> Columns:
    """All rows by column. Audio in memory is appended to `held`, and its place there stored."""
    pieces: dict[str, list[tuple[int, pa.Array]]] = {}
    count = 0
    for block in _blocks(name, items):
        for column, array in _arrays(name, block, held):
            pieces.setdefault(column, []).append((count, array))
        count += len(block.lines)
    return _joined(pieces, count)


def stack(tables: Sequence[Columns]) -> Columns:
    """Several tables end to end, emptying them. A column that one lacks is null there."""
    pieces: dict[str, list[tuple[int, pa.Array]]] = {}
    count = 0
    for table in tables:
        for column, array in table.items():
            pieces.setdefault(column, []).append((count, array))
        count += len(table[LINE])
        table.clear()
    return _joined(pieces, count)


def _blocks(name: str, items: Iterable[Any]) -> Iterator[Block]:
    count = 0
    for is_block, run in groupby(items, lambda item: type(item) is Block):
        if is_block:
            yield from run
            continue
        while rows := list(islice(run, _BLOCK_ROWS)):
            if not all(issubclass(kind, Mapping) for kind in set(map(type, rows))):
                wrong = next(row for row in rows if not isinstance(row, Mapping))
                raise CorpusError(f"{name}: a row must be a dict of columns, not {shown(wrong)}.")
            keys = dict.fromkeys(chain.from_iterable(rows))
            _check_width(name, len(keys))
            lines = [row.get(LINE, -n) for n, row in enumerate(rows, count + 1)]
            keys.pop(LINE, None)
            yield Block(lines, {_safe(key): [row.get(key) for row in rows] for key in keys})
            count += len(rows)


def _safe(key: Any) -> str:
    return key if key in HIDDEN else str(key).replace("/", "_")


def _check_width(name: str, width: int) -> None:
    if width > MAX_COLUMNS:
        raise CorpusError(f"{name} has more than the limit of {MAX_COLUMNS} columns.")


def _arrays(name: str, block: Block, held: list[Any]) -> Iterator[tuple[str, pa.Array]]:
    yield LINE, pa.array(block.lines, pa.int32())
    for column, values in block.columns.items():
        try:
            column.encode()
            yield from _converted(column, values, held)
        except (ValueError, TypeError, OverflowError, pa.ArrowException):
            raise _culprit(name, block, column) from None


def _culprit(name: str, block: Block, column: str) -> CorpusError:
    for line, value in zip(block.lines, block.columns[column], strict=True):
        try:
            column.encode()
            list(_converted(column, [value], []))
        except (ValueError, TypeError, OverflowError, pa.ArrowException) as error:
            given = f"an array of shape {value.shape}" if hasattr(value, "shape") else shown(value)
            return CorpusError(
                f"{locate(name, line)}: {shown(column)} cannot be {given} "
                f"({printable(str(error)[:200])}). Correct the value."
            )
    return CorpusError(f"{name}: the values of {shown(column)} do not go together. Correct them.")


def _converted(column: str, values: Any, held: list[Any]) -> Iterator[tuple[str, pa.Array]]:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        array = whole(values)
        kind = SOURCE_TYPES.get(column.partition("/")[2], TEXT if array.type == "string" else None)
        if kind is not None or array.type in _TYPES.values():
            yield column, array if kind is None else array.cast(kind)
            return
        values = array.to_pylist()
    kinds = set(map(type, values)) - {type(None)}
    if not kinds <= _TYPES.keys():
        if holds_audio(column, values):
            yield from _flattened(column, [as_source(value) for value in values], held)
            return
        values = [value if value is None else _builtin(value) for value in values]
        kinds = set(map(type, values)) - {type(None)}
    kind = pa.float64() if kinds == {int, float} else None
    if len(kinds) == 1:
        kind = _TYPES.get(next(iter(kinds)))
    if kind is not None:
        try:
            yield column, pa.array(values, kind)
            return
        except (OverflowError, pa.ArrowInvalid):
            pass  # An integer beyond 64 bits, which JSON text keeps exact.
    if kinds:
        yield column + JSON, _as_json(values)


def _builtin(value: Any) -> Any:
    """Arrays, tensors and NumPy scalars as Python's own values; paths and dates as text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if isinstance(value, str | int | float | list | tuple | dict) else str(value)


def _as_json(values: Iterable[Any]) -> pa.Array:
    return pa.array([v if v is None else json.dumps(v, default=_builtin) for v in values], TEXT)


def holds_audio(column: str, values: Sequence[Any]) -> bool:
    name = canonical(column)
    named = name in AUDIO or name.endswith(("_wav", "_audio"))
    for value in values:
        if isinstance(value, Source | bytes):
            return True
        if isinstance(value, dict):
            path = value.get("file", value.get("path"))
            if named or "array" in value or (isinstance(path, str) and names_audio(path)):
                return True
        elif named and hasattr(value, "ndim") and value.ndim:
            return True
    return False


def as_source(value: Any) -> Source | None:
    if value is None or isinstance(value, Source):
        return value
    if isinstance(value, str | os.PathLike):
        return Source(os.fspath(value))
    if isinstance(value, bytes):
        return Source("", data=value)
    if not isinstance(value, dict):
        return Source("", data=_samples(value))
    if value.get("array") is not None:
        rate = value.get("sampling_rate", value.get("sample_rate"))
        return Source("", data=_samples(value["array"]), rate=rate)
    if isinstance(value.get("bytes"), bytes):
        return Source("", data=value["bytes"])
    if "files" in value:
        raise ValueError("channels joined from several `files` are not supported; give one `file`")
    start, stop = float(value.get("start") or 0), value.get("stop")
    # As in SpeechBrain, a stop that equals the start means the end of the file.
    stop = None if stop is None or float(stop) == start else float(stop)
    if start % 1 or (stop or 0) % 1:
        raise ValueError("start and stop count samples here, so they must be whole numbers")
    return Source(os.fspath(value.get("file") or value.get("path") or ""), start=start, stop=stop)


def _samples(value: Any) -> np.ndarray:
    samples = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "fi":
        raise ValueError("samples must be numbers shaped (frames,) or (frames, channels)")
    return samples


def _flattened(
    field: str, sources: list[Source | None], held: list[Any]
) -> Iterator[tuple[str, pa.Array]]:
    rows = [source or Source("") for source in sources]
    parts: dict[str, Any] = dict(zip(Source._fields, zip(*rows, strict=True), strict=True))
    cells = parts.pop("cell")
    parts["cell_column"], parts["cell_row"] = zip(*(c or (None, None) for c in cells), strict=True)
    places = []
    for data in parts["data"]:
        # All the items of a data set share one entry.
        if data is not None and not (held and held[-1] is data):
            held.append(data)
        places.append(None if data is None else len(held) - 1)
    parts["data"] = places
    for name, kind in SOURCE_TYPES.items():
        default = Source._field_defaults.get(name)
        if name == "path" or parts[name].count(default) < len(rows):
            yield f"{field}/{name}", pa.array(parts[name], kind)


def _joined(pieces: dict[str, list[tuple[int, pa.Array]]], count: int) -> Columns:
    # One column may have been a plain path here and a segment there, or typed here and mixed there.
    for name in list(pieces):
        if f"{name}/path" in pieces and all(a.type == TEXT for _, a in pieces[name]):
            taken = {start for start, _ in pieces[f"{name}/path"]}
            if taken.isdisjoint(start for start, _ in pieces[name]):
                pieces[f"{name}/path"] += pieces.pop(name)
                continue
        kinds = {array.type for _, array in pieces[name]}
        if kinds == {pa.int64(), pa.float64()}:
            pieces[name] = [(n, a.cast(pa.float64(), safe=False)) for n, a in pieces[name]]
        elif len(kinds) > 1 or name + JSON in pieces:
            mixed = [(start, _as_json(as_list(array))) for start, array in pieces.pop(name)]
            pieces.setdefault(name + JSON, []).extend(mixed)
    return {name: _filled(pieces.pop(name), count) for name in list(pieces)}


def _filled(pieces: list[tuple[int, pa.Array]], count: int) -> pa.Array:
    arrays, end = [], 0
    for start, array in sorted(pieces, key=lambda piece: piece[0]):
        arrays += [pa.nulls(start - end, array.type), array] if start > end else [array]
        end = start + len(array)
    if end < count:
        arrays.append(pa.nulls(count - end, arrays[0].type))
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)
