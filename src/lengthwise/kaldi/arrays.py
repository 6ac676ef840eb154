"""Dense matrices, vectors and integer vectors, in binary and text."""

import math
import re
import struct
import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lengthwise.errors import ConfigError
from lengthwise.kaldi.compressed import CODE_TYPES, CompressedMatrix, scan_compressed, scan_header
from lengthwise.kaldi.indexes import int32_array
from lengthwise.kaldi.scanner import Scanner, shown, sized_int

Array = NDArray[Any]

BINARY_MARK = b"\0B"
FLOAT_TYPES: dict[bytes, np.dtype[Any]] = {b"F": np.dtype("<f4"), b"D": np.dtype("<f8")}
_SIZED_INT = np.dtype([("width", "i1"), ("value", "<i4")])
# The common, well-formed cases in one step. Whatever else is read token by token.
_MATRIX_HEADER = re.compile(
    rb"\0B(?:([FD])M \x04(...[\0-\x7f]\x04...[\0-\x7f])|(CM[23]?) )", re.DOTALL
)
_SIZES = struct.Struct("<ixi")
_IN_NUMBERS = b"0123456789.+-eE \t\r\n;aAfFiInNtTyY"
_ELSEWHERE = {
    b"<Nnet3Eg>": "These are nnet3 examples: use read_egs.",
    b"<Nnet3ChainEg>": "These are chain examples, which lengthwise does not read.",
    b"RIFF": "This is audio: read its data directory as a corpus.",
}


def scan_mode(scanner: Scanner) -> bool:
    """Read the mark that opens a binary object. Returns whether it is there."""
    if scanner.peek(1) != b"\0":
        return False
    start = scanner.offset
    if (found := scanner.take(2, "the binary mark")) != BINARY_MARK:
        raise scanner.error(f"expected the binary mark but found {shown(found)}", start)
    return True


def scan_array(scanner: Scanner, text_dtype: DTypeLike = np.float32) -> Array:
    """Read one value of a table, whatever its kind and form."""
    if head := _MATRIX_HEADER.match(scanner.buffer, scanner.at):
        if head[3]:
            scanner.at = head.end()
            return scan_compressed(scanner, head[3]).dense()
        if (shape := _SIZES.unpack(head[2]))[1]:
            scanner.at = head.end()
            return scanner.array(FLOAT_TYPES[head[1]], shape, "a matrix")
    if not scan_mode(scanner):
        return _scan_text(scanner, text_dtype)
    if scanner.peek(1) == b"\4":
        return _scan_integers(scanner)
    found = scan_binary(scanner)
    return found.dense() if isinstance(found, CompressedMatrix) else found


def scan_binary(scanner: Scanner) -> Array | CompressedMatrix:
    """Read a binary matrix or vector, from its token on."""
    token = _scan_token(scanner)
    if token in CODE_TYPES:
        return scan_compressed(scanner, token)
    shape = _scan_sizes(scanner, token)
    return scanner.array(FLOAT_TYPES[token[:1]], shape, "a matrix" if shape[1:] else "a vector")


def scan_shape(scanner: Scanner) -> tuple[int, ...]:
    """The shape of the next value, which is not read if its header says it."""
    if scanner.peek(3)[:2] != BINARY_MARK or scanner.peek(3)[2:] == b"\4":
        return scan_array(scanner).shape
    scan_mode(scanner)
    token = _scan_token(scanner)
    compressed = token in CODE_TYPES
    shape = scan_header(scanner)[2:] if compressed else _scan_sizes(scanner, token)
    width = (CODE_TYPES[token] if compressed else FLOAT_TYPES[token[:1]]).itemsize
    percentiles = 8 * shape[-1] if token == b"CM" else 0
    scanner.require(width * math.prod(shape) + percentiles, f"a value of shape {shape}")
    return shape


def scan_rows(scanner: Scanner, rows: slice, text_dtype: DTypeLike) -> Array:
    """Some rows of the next value. Of a plain binary matrix, only those are read."""
    if scanner.peek(5) not in (b"\0BFM ", b"\0BDM "):
        return scan_array(scanner, text_dtype)[rows]
    scan_mode(scanner)
    token = _scan_token(scanner)
    dtype, (height, columns) = FLOAT_TYPES[token[:1]], _scan_sizes(scanner, token)
    first, stop, _ = rows.indices(height)
    scanner.require(stop * columns * dtype.itemsize, f"a matrix of shape {(height, columns)}")
    scanner.skip(first * columns * dtype.itemsize)
    return scanner.array(dtype, (stop - first, columns), "a matrix")


def _scan_token(scanner: Scanner) -> bytes:
    start = scanner.offset
    token = scanner.word("the token of a matrix or vector")
    if token not in (b"FM", b"DM", b"FV", b"DV", *CODE_TYPES):
        raise _unknown(scanner, token, start)
    return token


def _unknown(scanner: Scanner, found: bytes, start: int) -> Exception:
    problem = f"expected a matrix or vector but found the unknown token {shown(found)}"
    remedies = [remedy for token, remedy in _ELSEWHERE.items() if found.startswith(token)]
    return scanner.error(problem, start, *remedies)


def _scan_sizes(scanner: Scanner, token: bytes) -> tuple[int, ...]:
    if token.endswith(b"V"):
        return (scanner.size(True, "the size of a vector"),)
    start = scanner.offset
    rows, columns = (scanner.size(True, f"the number of {axis}") for axis in ("rows", "columns"))
    if rows and not columns:
        raise scanner.error(f"a matrix cannot have {rows} rows and 0 columns", start)
    return rows, columns


def _scan_integers(scanner: Scanner) -> Array:
    size = scanner.size(True, "the size of an integer vector")
    start = scanner.offset
    items = scanner.array(_SIZED_INT, (size,), "an integer vector")
    if len(wrong := np.flatnonzero(items["width"] != 4)):
        found, place = int(items["width"][wrong[0]]) % 256, _SIZED_INT.itemsize * int(wrong[0])
        raise scanner.error(
            f"expected the byte 4 before an integer but found {found}", start + place
        )
    return items["value"].astype(np.int32)


def _scan_text(scanner: Scanner, dtype: DTypeLike) -> Array:
    while scanner.peek(1) in (b" ", b"\t"):
        scanner.at += 1
    if scanner.peek(1) == b"[":
        return scan_bracketed(scanner, dtype)
    start = scanner.offset
    if scanner.peek(1) in (b"<", b"R"):
        raise _unknown(scanner, scanner.peek(24).split()[0], start)
    line = scanner.until(b"\n", "a line of integers, before its newline")
    words = line.split()
    if not line.strip(b"0123456789 \t\r") and max(map(len, words), default=0) < 10:
        return np.array(list(map(int, words)), np.int32)
    values, place = [], 0
    for word in words:
        place = line.index(word, place)
        values.append(scanner.parsed_integer(word, "'[' or a label", start + place))
        place += len(word)
    return np.array(values, np.int32)


def scan_bracketed(scanner: Scanner, dtype: DTypeLike) -> Array:
    """Read text from `[` to `]`: a vector if it is one line, and otherwise a matrix."""
    if scanner.take(1, "a matrix") != b"[":
        raise scanner.error("expected the '[' of a matrix", scanner.offset - 1)
    start = scanner.offset
    text = scanner.until(b"]", "a matrix or vector, before its ']'")
    if not text.replace(b";", b" ").strip():
        return np.empty(0, dtype)
    lines = text.replace(b";", b"\n").replace(b"\r", b" ").split(b"\n")
    if text.translate(None, _IN_NUMBERS):
        raise _locate_fault(scanner, lines, start)
    try:
        values = np.loadtxt([line.decode("ascii") for line in lines], dtype, None, ndmin=2)
    except ValueError:
        raise _locate_fault(scanner, lines, start) from None
    return values if len(lines) > 1 else values[0]


def _locate_fault(scanner: Scanner, lines: list[bytes], start: int) -> Exception:
    width = next(len(words) for words in map(bytes.split, lines) if words)
    for line in lines:
        for word in line.split():
            try:
                float(word.replace(b"_", b"?"))
            except ValueError:
                place = start + line.index(word)
                return scanner.error(f"expected a number but found {shown(word)}", place)
        if (count := len(line.split())) not in (0, width):
            return scanner.error(f"a row has {count} values, but the first has {width}", start)
        start += len(line) + 1
    return scanner.error("a matrix holds something other than numbers")


def as_array(value: Any, what: str) -> Array:
    """A tensor, array or list as an array of one of the types that Kaldi stores."""
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        value = value.detach().cpu()
        small = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if small else value).numpy()
    if hasattr(value, "unpad"):
        raise ConfigError(f"{what} is a PaddedData: write each item of its unpad() under its id.")
    try:
        array = np.asarray(value)
    except ValueError:
        raise ConfigError(f"{what} has rows of different lengths.") from None
    if array.dtype.kind in "iub" and array.ndim == 1:
        return int32_array(array.astype(np.int32) if array.dtype == bool else array, what)
    if array.dtype.kind != "f" or array.ndim not in (1, 2):
        raise ConfigError(
            f"{what} is {array.dtype} with shape {array.shape}, but Kaldi stores matrices and "
            "vectors of floats, and vectors of integers. Cast or reshape it."
        )
    return array.astype("<f8" if array.itemsize > 4 else "<f4", copy=False)


def encode_array(array: Array, binary: bool) -> bytes:
    """What Kaldi writes for a result of `as_array`, without the binary mark."""
    if array.dtype.kind == "i":
        if not binary:
            return b"%d " * len(array) % tuple(array.tolist()) + b"\n"
        items = np.empty(len(array), _SIZED_INT)
        items["width"], items["value"] = 4, array
        return sized_int(len(array)) + items.tobytes()
    if binary:
        token = (b"D" if array.itemsize == 8 else b"F") + (b"M " if array.ndim == 2 else b"V ")
        # Kaldi has only one empty matrix, and it has no columns.
        sizes = array.shape if array.size else (0,) * array.ndim
        return token + b"".join(map(sized_int, sizes)) + array.tobytes()
    if array.ndim == 1 or not array.size:
        layout = b" " + b"%.7g " * array.size
    else:
        layout = (b"\n  " + b"%.7g " * array.shape[1]) * len(array)
    return b" [" + layout % tuple(array.ravel().tolist()) + b"]\n"
