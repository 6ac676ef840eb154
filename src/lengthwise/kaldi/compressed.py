"""Kaldi's three lossy matrix formats, decoded to the same float32 bits as Kaldi's."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lengthwise.errors import ConfigError
from lengthwise.kaldi.scanner import Scanner

HEADER = struct.Struct("<ffii")
CODE_TYPES: dict[bytes, np.dtype[Any]] = {
    b"CM": np.dtype("u1"),
    b"CM2": np.dtype("<u2"),
    b"CM3": np.dtype("u1"),
}

# In CM, each column has its 0th, 25th, 75th and 100th percentile, and codes run linearly between.
_KNOTS = np.array([0, 64, 192, 255])
_SPANS = np.diff(_KNOTS)
_CODES_IN_PIECE = np.array([65, 128, 63])
_WEIGHTS = np.r_[np.arange(65) / 64, np.arange(1, 129) / 128, np.arange(1, 64)].astype(np.float32)
PER_MARK = float(np.float32(1 / 65535))
_FEWEST_ROWS_FOR_CM = 9


@dataclass(frozen=True, eq=False)
class CompressedMatrix:
    """A matrix as Kaldi compressed it, so that it can be written again with no further loss.

    Attributes:
        kind: `b"CM"` (a byte per value, scaled by column), `b"CM2"` (two bytes) or `b"CM3"` (one).
        minimum: The value of code 0.
        span: The distance from there to the value of the highest code.
        codes: The codes, rows × columns.
        percentiles: For CM, four 16-bit codes for each column.
    """

    kind: bytes
    minimum: float
    span: float
    codes: NDArray[Any]
    percentiles: NDArray[np.uint16] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Rows and columns."""
        return self.codes.shape

    @classmethod
    def from_dense(cls, matrix: ArrayLike) -> CompressedMatrix:
        """Compress as Kaldi does by default: CM above eight rows, otherwise CM2."""
        values = np.asarray(matrix, np.float32)
        if values.ndim != 2 or not values.size or not np.isfinite(values).all():
            raise ConfigError(
                f"Only a matrix of finite values can be compressed, but this has shape "
                f"{values.shape} and {np.sum(~np.isfinite(values))} that are NaN or infinite."
            )
        low, high = values.min(), values.max()
        span = (high if high > low else np.float32(float(low) + (1 + abs(float(low))))) - low
        if len(values) < _FEWEST_ROWS_FOR_CM:
            return cls(b"CM2", float(low), float(span), _two_bytes(values, low, span))
        quarter = len(values) // 4
        marks = _two_bytes(np.sort(values, axis=0)[[0, quarter, 3 * quarter, -1]], low, span)
        # The four must differ, so that no piece has width zero.
        rank = np.arange(4)[:, None]
        marks = (np.minimum(np.maximum.accumulate(marks - rank), 65532) + rank).astype("<u2")
        codes = _one_byte(values, _percentile_values(marks, float(low), float(span)))
        return cls(b"CM", float(low), float(span), codes, marks.T)

    def dense(self) -> NDArray[np.float32]:
        """The values as float32."""
        with np.errstate(all="ignore"):
            if self.percentiles is not None:
                knots = _percentile_values(self.percentiles, self.minimum, self.span)
                return _by_column(self.codes, knots)
            values = self.codes.astype(np.float32)
            values *= np.float32(self.span * (1 / (65535 if self.kind == b"CM2" else 255)))
            values += np.float32(self.minimum)
            return values

    def to_bytes(self) -> bytes:
        """Kaldi's binary form."""
        head = self.kind + b" " + HEADER.pack(self.minimum, self.span, *self.shape)
        if self.percentiles is None:
            return head + self.codes.tobytes()
        return head + self.percentiles.tobytes() + self.codes.T.tobytes()


def scan_header(scanner: Scanner) -> tuple[float, float, int, int]:
    """The minimum, span, rows and columns that follow the token."""
    start = scanner.offset
    minimum, span, rows, columns = HEADER.unpack(scanner.take(HEADER.size, "a compressed matrix"))
    if rows < 0 or columns < 0:
        raise scanner.error(
            f"a compressed matrix has a negative size ({rows}, {columns})", start + 8
        )
    if (rows == 0) != (columns == 0):
        raise scanner.error(f"a matrix cannot have {rows} rows and {columns} columns", start + 8)
    return minimum, span, rows, columns


def scan_compressed(scanner: Scanner, kind: bytes) -> CompressedMatrix:
    """Read what follows the token `kind`."""
    minimum, span, rows, columns = scan_header(scanner)
    what = "a compressed matrix"
    if kind != b"CM":
        codes = scanner.array(CODE_TYPES[kind], (rows, columns), what)
        return CompressedMatrix(kind, minimum, span, codes)
    percentiles = scanner.array(CODE_TYPES[b"CM2"], (columns, 4), f"the percentiles of {what}")
    codes = scanner.array(CODE_TYPES[kind], (columns, rows), what).T
    return CompressedMatrix(kind, minimum, span, codes, percentiles)


def _percentile_values(marks: NDArray[Any], minimum: float, span: float) -> NDArray[np.float32]:
    values = marks.astype(np.float32)
    values *= span * PER_MARK  # Exact in double, so rounding it gives the float32 product.
    values += minimum
    return values


def _by_column(codes: NDArray[np.uint8], knots: NDArray[np.float32]) -> NDArray[np.float32]:
    """Decode through a table of each code's value in each column. `knots` is columns × 4."""
    table = (knots[:, 1:] - knots[:, :3]).repeat(_CODES_IN_PIECE, axis=1)
    table *= _WEIGHTS
    # Kaldi divides and adds in double. That matters only in the last piece, whose step is 1/63.
    last = table[:, 193:].astype(np.float64)
    last *= 1 / 63
    last += knots[:, 2:3].astype(np.float64)
    table += knots[:, :3].repeat(_CODES_IN_PIECE, axis=1)
    table[:, 193:] = last
    places = codes.astype(np.intp, order="C")
    places += np.arange(0, table.size, 256)
    return table.take(places, mode="wrap")


def _two_bytes(values: NDArray[np.float32], low: np.float32, span: np.float32) -> NDArray[Any]:
    scaled = np.clip((values - low) / span, 0, 1) * np.float32(65535)
    return (scaled.astype(np.float64) + 0.499).astype("<u2")


def _one_byte(values: NDArray[np.float32], knots: NDArray[np.float32]) -> NDArray[np.uint8]:
    piece = (values >= knots[1]).astype(np.intp) + (values >= knots[2])
    low, high = (np.take_along_axis(knots, piece + end, axis=0) for end in (0, 1))
    with np.errstate(all="ignore"):
        scaled = np.nan_to_num((values - low) / (high - low)) * _SPANS[piece].astype(np.float32)
    steps = np.clip(scaled.astype(np.float64) + 0.5, 0, _SPANS[piece]).astype(np.intp)
    return (_KNOTS[piece] + steps).astype(np.uint8)
