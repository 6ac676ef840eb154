"""Kaldi's sparse matrices, which hold the labels of nnet3 examples."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lengthwise.errors import ConfigError
from lengthwise.kaldi.indexes import Int32Array, int32_array
from lengthwise.kaldi.scanner import Scanner, shown, sized_int

_PAIR = struct.Struct("<bibf")
_SHORTEST_ROW = len(b"dim=1 [ ] ")


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """A matrix in compressed-row form, as `scipy.sparse.csr_array` has it.

    Attributes:
        values: The stored values, row after row.
        columns: The column of each.
        starts: Where each row starts among them, and then their number.
        num_columns: The width of the matrix.
    """

    values: NDArray[np.float32]
    columns: Int32Array
    starts: NDArray[np.int64]
    num_columns: int

    def __post_init__(self) -> None:
        ends = (self.starts[0], self.starts[-1], len(self.columns)) if len(self.starts) else ()
        if ends != (0, len(self.values), len(self.values)) or (np.diff(self.starts) < 0).any():
            raise ConfigError("starts must rise from 0 to the number of values and of columns.")
        if (
            len(self.columns)
            and not 0 <= self.columns.min() <= self.columns.max() < self.num_columns
        ):
            raise ConfigError(
                f"Columns or labels run from {self.columns.min()} to {self.columns.max()}, but "
                f"there are {self.num_columns}, counted from 0."
            )

    @classmethod
    def from_labels(
        cls, labels: ArrayLike, num_classes: int, weights: ArrayLike = 1.0
    ) -> SparseMatrix:
        """One row for each label, holding its weight in that label's column."""
        columns = int32_array(labels, "Labels")
        if columns.ndim != 1:
            raise ConfigError(f"Expected one label for each row, but got shape {columns.shape}.")
        values = np.broadcast_to(np.asarray(weights, np.float32), columns.shape).copy()
        return cls(values, columns, np.arange(len(columns) + 1), num_classes)

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return len(self.starts) - 1, self.num_columns

    def dense(self) -> NDArray[np.float32]:
        """The values as a float32 matrix."""
        matrix = np.zeros(self.shape, np.float32)
        rows = np.repeat(np.arange(len(matrix)), np.diff(self.starts))
        np.add.at(matrix, (rows, self.columns), self.values)
        return matrix


def encode_sparse(matrix: SparseMatrix, binary: bool) -> bytes:
    """Kaldi's binary or text form."""
    pairs = zip(matrix.columns.tolist(), matrix.values.tolist(), strict=True)
    items = [_PAIR.pack(4, c, 4, v) if binary else b"%d %.7g " % (c, v) for c, v in pairs]
    rows = [items[start:stop] for start, stop in pairwise(matrix.starts.tolist())]
    if not binary:
        lines = (b"dim=%d [ %b] " % (matrix.num_columns, b"".join(row)) for row in rows)
        return b"rows=%d %b\n" % (len(rows), b"".join(lines))
    head = b"SV " + sized_int(matrix.num_columns)
    body = b"".join(head + sized_int(len(row)) + b"".join(row) for row in rows)
    return b"SM " + sized_int(len(rows)) + body


def scan_sparse(scanner: Scanner, binary: bool) -> SparseMatrix:
    """Read what `encode_sparse` gives."""
    height = _scan_size(scanner, binary, b"SM" if binary else b"rows=")
    scanner.require(height * _SHORTEST_ROW, f"a sparse matrix of {height} rows")
    pairs: list[tuple[int, float]] = []
    starts, width = [0], 0
    for row in range(height):
        start = scanner.offset
        found = _scan_size(scanner, binary, b"SV" if binary else b"dim=")
        if row and found != width:
            raise scanner.error(
                f"a sparse row has {found} columns, but the first has {width}", start
            )
        width = found
        for column, value in _binary_pairs(scanner) if binary else _text_pairs(scanner):
            if not 0 <= column < width:
                raise scanner.error(f"a sparse row of {width} columns uses column {column}", start)
            pairs.append((column, value))
        starts.append(len(pairs))
    with np.errstate(all="ignore"):
        values = np.array([value for _, value in pairs], np.float32)
    return SparseMatrix(values, np.array([c for c, _ in pairs], np.int32), np.array(starts), width)


def _scan_size(scanner: Scanner, binary: bool, token: bytes) -> int:
    if binary:
        scanner.expect(token)
    else:
        scanner.skip_space()
        if (found := scanner.take(len(token), "a sparse matrix")) != token:
            start = scanner.offset - len(token)
            raise scanner.error(f"expected {shown(token)} but found {shown(found)}", start)
    return scanner.size(binary, "a size of a sparse matrix")


def _binary_pairs(scanner: Scanner) -> list[tuple[int, float]]:
    count = scanner.size(True, "the number of values in a sparse row")
    scanner.require(count * _PAIR.size, f"a sparse row of {count} values")
    start = scanner.offset
    items = list(_PAIR.iter_unpack(scanner.take(count * _PAIR.size, "a sparse row")))
    if any(item[::2] != (4, 4) for item in items):
        raise scanner.error("expected the byte 4 before each number of a sparse row", start)
    return [item[1::2] for item in items]


def _text_pairs(scanner: Scanner) -> list[tuple[int, float]]:
    scanner.expect(b"[")
    start = scanner.offset
    text = scanner.until(b"]", "a sparse row")
    words = text.split()
    try:
        return [(int(c), float(v)) for c, v in zip(words[::2], words[1::2], strict=True)]
    except ValueError:
        raise scanner.error(f"expected columns and values but found {shown(text)}", start) from None
