"""Decoding many short compressed matrices at once: for a single one, NumPy's overhead dominates."""

import re
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lengthwise.kaldi.compressed import HEADER, PER_MARK
from lengthwise.kaldi.scanner import Scanner

_ENTRY = re.compile(rb"([!-~]+) \0BCM (.{16})", re.DOTALL)
# Above this, `CompressedMatrix.dense` is faster, with its table of 256 values for each column.
_MOST_ROWS = 256
_MOST_CODES = 1 << 16
_PER_CODE = np.array([1 / 64, 1 / 128, 1 / 63, 0])


class ShortMatrices:
    """Reads those entries of an archive that are short CM matrices and whole in the buffer."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        # Scratch arrays are reused, since allocating them would cost as much as the arithmetic.
        kinds = (np.intp, np.float32, np.float64, np.float64)
        self._room: list[NDArray[Any]] = [np.empty(_MOST_CODES, kind) for kind in kinds]

    def next(self) -> list[tuple[str, NDArray[np.float32]]]:
        """Some keys and matrices of one width. None at all if the next entry is not of the kind."""
        buffer, at, width, height = self._scanner.buffer, self._scanner.at, None, 0
        found: list[tuple[Any, ...]] = []
        while entry := _ENTRY.match(buffer, at):
            minimum, span, rows, columns = HEADER.unpack(entry[2])
            start, width, height = entry.end() + 8 * columns, width or columns, height + rows
            stop = start + rows * columns
            is_short = 0 < rows <= _MOST_ROWS and 0 < height * columns <= _MOST_CODES
            if not is_short or columns != width:
                break
            if stop > len(buffer):
                if not found and self._refill(entry[1], stop - at):
                    return self.next()
                break
            codes = np.ndarray((rows, columns), np.uint8, buffer, start, (1, rows))
            found.append((entry[1], minimum, span, rows, buffer[entry.end() : start], codes))
            at = stop
        if not found:
            return []
        names, minimums, spans, heights, marks, matrices = zip(*found, strict=True)
        keys = list(map(bytes.decode, names))
        self._scanner.at, self._scanner.key = at, keys[-1]
        stacked = np.empty((sum(heights), matrices[0].shape[1]), np.uint8)
        with np.errstate(all="ignore"):
            knots = np.frombuffer(b"".join(marks), "<u2").reshape(len(keys), -1).astype(np.float32)
            knots *= (np.array(spans) * PER_MARK).astype(np.float32)[:, None]
            knots += np.array(minimums, np.float32)[:, None]
            values = self._decode(np.concatenate(matrices, out=stacked), knots.ravel(), heights)
        edges = pairwise(accumulate(heights, initial=0))
        return [(key, values[a:b].copy()) for key, (a, b) in zip(keys, edges, strict=True)]

    def _refill(self, key: bytes, count: int) -> bool:
        self._scanner.key = key.decode()
        return self._scanner.fill(count) >= count

    def _decode(
        self, codes: NDArray[np.uint8], knots: NDArray[np.float32], heights: tuple[int, ...]
    ) -> NDArray[np.float32]:
        """`codes` is the matrices one above another; `knots` has four for each of their columns."""
        places, single, double, factor = (a[: codes.size].reshape(codes.shape) for a in self._room)
        second, third = (codes > 64).view(np.uint8), (codes > 192).view(np.uint8)
        firsts = np.arange(0, len(knots), 4, dtype=np.int32).reshape(len(heights), -1)
        np.add(firsts.repeat(heights, axis=0), second + third, out=places)
        # As in Kaldi, this product is float32 and the rest is double.
        np.diff(knots).take(places, out=single, mode="clip")
        single *= codes - second * np.uint8(64) - third * np.uint8(128)
        double[:] = single
        double *= _PER_CODE[None].repeat(firsts.size, axis=0).take(places, out=factor, mode="clip")
        double += knots.astype(np.float64).take(places, out=factor, mode="clip")
        single[:] = double
        return single
