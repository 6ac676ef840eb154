"""The binary form of index and cindex vectors: mostly one byte for each element.

Rows here have the columns n, t and x.
"""

import numpy as np
from numpy.typing import NDArray

from lengthwise.kaldi.indexes import Int32Array, wrap_int32
from lengthwise.kaldi.scanner import Scanner

_NEW_NODE, _SAME_N, _NEXT_N, _IN_FULL = 124, 125, 126, 127
_INDEX_REACH, _CINDEX_REACH = 124, 123
_SIZED = [("width", "i1"), ("value", "<i4")]
_FULL = np.dtype([("code", "i1"), ("ints", _SIZED, (3,))])
_NODE = np.dtype([("code", "i1"), ("ints", _SIZED, (1,))])
_ONE_BY_ONE = 24
_LARGEST_BLOCK = 1 << 18


def encode(rows: Int32Array, nodes: Int32Array | None) -> bytes:
    """The elements of an index vector or, with `nodes`, of a cindex vector."""
    if not len(rows):
        return b""
    codes = _codes(rows, nodes is not None)
    full = np.flatnonzero(codes == _IN_FULL)
    widths = np.ones(len(rows), np.int8)
    widths[full] = _FULL.itemsize
    if nodes is not None:
        changes = np.r_[0, np.flatnonzero(np.diff(nodes)) + 1]
        widths[changes] += _NODE.itemsize
    ends = np.cumsum(widths, dtype=np.intp)
    out = np.empty(ends[-1], np.int8)
    out[ends - 1] = codes
    _place(out, ends[full] - _FULL.itemsize, _FULL, _IN_FULL, rows.take(full, axis=0))
    if nodes is not None:
        _place(out, ends[changes] - widths[changes], _NODE, _NEW_NODE, nodes[changes, None])
    return out.tobytes()


def _codes(rows: Int32Array, cindex: bool) -> NDArray[np.int8]:
    dn, dt, dx = (np.diff(column, prepend=np.int32(0)) for column in rows.T)
    reach = _CINDEX_REACH if cindex else _INDEX_REACH
    near = (dt >= -reach) & (dt <= reach)
    near[0] = -_INDEX_REACH <= dt[0] <= _INDEX_REACH
    codes = np.where(near & ((dn | dx) == 0), dt.astype(np.int8), np.int8(_IN_FULL))
    if cindex:
        codes[(dn == 1) & ((dt | dx) == 0)] = _NEXT_N
    return codes


def _place(
    out: NDArray[np.int8], starts: NDArray[np.intp], kind: np.dtype, code: int, values: Int32Array
) -> None:
    if not len(starts):
        return
    records = np.full((len(starts), kind.itemsize), 4, np.int8)
    records[:, 0] = code
    for column in range(values.shape[1]):
        records.view(kind)["ints"]["value"][:, 0, column] = values[:, column]
    whole = np.dtype((np.void, kind.itemsize))
    _at_every_byte(out, whole)[starts] = records.view(whole)[:, 0]


def _at_every_byte(data: NDArray[np.int8], dtype: np.dtype) -> NDArray[np.generic]:
    return np.ndarray((max(len(data) - dtype.itemsize + 1, 0),), dtype, data, strides=(1,))


def decode(scanner: Scanner, size: int, cindex: bool) -> Int32Array:
    """Read `size` elements as rows of (n, t, x) or, for cindexes, (node, n, t, x).

    Well-formed stretches of one node are decoded as blocks. Whatever ends a block, a fault
    included, is left to the reader of single elements.
    """
    parts = [np.empty((0, 3 + cindex), np.int32)]
    last: list[int] | None = None
    left, window, one_by_one = size, 1024, _ONE_BY_ONE
    while left:
        # An element has at least one byte, so this takes nothing that follows the vector.
        scanner.fill(min(left, _LARGEST_BLOCK))
        singles = []
        for _ in range(left if left <= 4 * _ONE_BY_ONE else one_by_one):
            last = _read_element(scanner, last, cindex)
            singles.append(last)
        parts.append(np.array(singles, np.int32)[:, not cindex :])
        left -= len(singles)
        if left > 4 * _ONE_BY_ONE:
            block, used = _decode_block(scanner.peek(min(left, window)), singles[-1], cindex)
            scanner.at += used
            window = min(max(4 * used, 256), _LARGEST_BLOCK)
            one_by_one = 1 if used > 4 * _ONE_BY_ONE else _ONE_BY_ONE
            if len(block):
                parts.append(block)
                left -= len(block)
                last = [singles[-1][0], *block[-1, -3:].tolist()]
    return np.concatenate(parts)


def _read_element(scanner: Scanner, last: list[int] | None, cindex: bool) -> list[int]:
    node, n, t, x = last or (0, 0, 0, 0)
    code = scanner.take(1, "an index vector")[0]
    if cindex and code == _NEW_NODE:
        node = scanner.integer(True, "a node")
        code = scanner.take(1, "an index vector")[0]
    elif cindex and last is None:
        raise scanner.error(
            f"expected the byte 124 and a node but found {code}", scanner.offset - 1
        )
    step = code - 256 if code > 127 else code
    if abs(step) <= (_CINDEX_REACH if cindex and last else _INDEX_REACH):
        return [node, n, wrap_int32(t + step), x]
    if code == _IN_FULL:
        return [node, *(scanner.integer(True, "an index") for _ in range(3))]
    if cindex and code in (_SAME_N, _NEXT_N):
        return [node, wrap_int32(n + code - _SAME_N), t, x]
    raise scanner.error(f"the byte {code} cannot start an index", scanner.offset - 1)


def _decode_block(block: bytes, last: list[int], cindex: bool) -> tuple[Int32Array, int]:
    """The whole elements at the start of `block`, and how many bytes they take."""
    whole = len(block) // _FULL.itemsize
    marks = ((0, b"\x7f"), (1, b"\4"), (6, b"\4"), (11, b"\4"))
    if not cindex and all(block[at :: _FULL.itemsize].startswith(m * whole) for at, m in marks):
        # In a time-major batch, every element is written in full.
        return np.frombuffer(block, _FULL, whole)["ints"]["value"], whole * _FULL.itemsize
    data = np.frombuffer(block, np.int8)
    starts = _full_elements(data)
    extra = _FULL.itemsize - 1
    full = starts - extra * np.arange(len(starts))
    widths = np.ones(len(data) - extra * len(starts), np.intp)
    widths[full] = _FULL.itemsize
    codes = data[np.cumsum(widths) - widths] if len(full) else data.copy()
    codes[full] = 0
    next_n = codes == _NEXT_N
    if cindex:
        codes[next_n | (codes == _SAME_N)] = 0
    reach = _CINDEX_REACH if cindex else _INDEX_REACH
    others = np.flatnonzero((codes > reach) | (codes < -reach))
    count = int(others[0]) if len(others) else len(codes)
    full = full[full < count]

    rows = np.empty((count, 3 + cindex), np.int32)
    rows[:, 0] = last[0]
    ints = _at_every_byte(data, np.dtype("<i4"))
    spans = np.diff(full, prepend=0, append=count)
    for column, steps in enumerate([next_n if cindex else None, codes, None]):
        bases = np.empty(len(full) + 1, np.int32)
        bases[0], bases[1:] = last[1 + column], ints[starts[: len(full)] + 2 + 5 * column]
        if steps is None:
            rows[:, column - 3] = np.repeat(bases, spans)
        else:
            sums = np.cumsum(steps[:count], dtype=np.int32)
            bases[1:] -= sums[full]
            rows[:, column - 3] = np.repeat(bases, spans) + sums
    return rows, count + extra * len(full)


def _full_elements(data: NDArray[np.int8]) -> NDArray[np.intp]:
    """Where elements written in full start. The same pattern can occur inside their integers."""
    starts = np.flatnonzero(data[: -(_FULL.itemsize - 1)] == _IN_FULL)
    starts = starts[(data[starts + 1] == 4) & (data[starts + 6] == 4) & (data[starts + 11] == 4)]
    real = np.ones(len(starts), bool)
    previous = 0
    for close in (np.flatnonzero(np.diff(starts) < _FULL.itemsize) + 1).tolist():
        if real[close - 1]:
            previous = starts[close - 1]
        real[close] = starts[close] - previous >= _FULL.itemsize
    return starts[real]
