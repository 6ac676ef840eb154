"""Reading and writing indexes. Streams hold bytes in text form too, and stay just past the data."""

from array import array
from typing import IO

import numpy as np

from lengthwise.kaldi import index_codes
from lengthwise.kaldi.indexes import Cindexes, CindexVector, Index, Indexes, IndexVector
from lengthwise.kaldi.scanner import Scanner, require_bytes, shown, sized_int

_SHORTEST_TEXT = len(b"<I1> 0 0 0 ")


def write_index(stream: IO[bytes], index: Index, binary: bool = True) -> None:
    """Write one index, as Kaldi's `Index::Write` does."""
    require_bytes(stream)
    single = IndexVector([index])
    ints = b"".join(map(sized_int, single[0]))
    stream.write(b"<I1> " + ints if binary else _as_text(single))


def read_index(stream: IO[bytes], binary: bool = True) -> Index:
    """Read what `write_index` writes."""
    return Index(*_scan_index(Scanner(stream), binary))


def write_index_vector(stream: IO[bytes], indexes: Indexes, binary: bool = True) -> None:
    """Write an `IndexVector`, a list of `Index` or an array, as `WriteIndexVector` does."""
    require_bytes(stream)
    vector = IndexVector(indexes)
    body = index_codes.encode(vector.array, None) if binary else _as_text(vector)
    stream.write(_header(len(vector), binary))
    stream.write(body)


def read_index_vector(stream: IO[bytes], binary: bool = True) -> IndexVector:
    """Read what `write_index_vector` writes."""
    return scan_index_vector(Scanner(stream), binary)


def write_cindex_vector(stream: IO[bytes], cindexes: Cindexes, binary: bool = True) -> None:
    """Write a `CindexVector`, a list of `Cindex` or an array, as `WriteCindexVector` does."""
    require_bytes(stream)
    vector = CindexVector(cindexes)
    if binary:
        body = index_codes.encode(vector.array[:, 1:], vector.node)
    else:
        body = b"".join(b"[%d :%b]" % (node, _as_text(run)) for node, run in vector.by_node())
    stream.write(_header(len(vector), binary))
    stream.write(body)


def read_cindex_vector(stream: IO[bytes], binary: bool = True) -> CindexVector:
    """Read what `write_cindex_vector` writes."""
    scanner = Scanner(stream)
    size = _scan_header(scanner, binary)
    if binary:
        return CindexVector(index_codes.decode(scanner, size, cindex=True))
    values = array("i")
    while len(values) < 4 * size:
        _scan_mark(scanner, b"[")
        node = scanner.integer(False, "a node")
        _scan_mark(scanner, b":")
        values.extend([node, *_scan_index(scanner, False)])
        while (left := size - len(values) // 4) and _next_mark(scanner) != b"]":
            _prefetch(scanner, left - 1)
            values.extend([node, *_scan_index(scanner, False)])
        _scan_mark(scanner, b"]")
    return CindexVector(np.array(values, np.int32).reshape(size, 4))


def scan_index_vector(scanner: Scanner, binary: bool) -> IndexVector:
    """`read_index_vector` in the middle of something larger."""
    size = _scan_header(scanner, binary)
    if binary:
        return IndexVector(index_codes.decode(scanner, size, cindex=False))
    values = array("i")
    for left in range(size, 0, -1):
        _prefetch(scanner, left)
        values.extend(_scan_index(scanner, False))
    return IndexVector(np.array(values, np.int32).reshape(size, 3))


def _header(size: int, binary: bool) -> bytes:
    return b"<I1V> " + (sized_int(size) if binary else b"%d " % size)


def _as_text(vector: IndexVector) -> bytes:
    return b"<I1> %d %d %d " * len(vector) % tuple(vector.array.ravel().tolist())


def _scan_header(scanner: Scanner, binary: bool) -> int:
    scanner.expect(b"<I1V>")
    size = scanner.size(binary, "the size of an index vector")
    scanner.require(size if binary else size * _SHORTEST_TEXT, f"a vector of {size} indexes")
    return size


def _scan_index(scanner: Scanner, binary: bool) -> list[int]:
    scanner.expect(b"<I1>")
    return [scanner.integer(binary, "an index") for _ in range(3)]


def _prefetch(scanner: Scanner, elements: int) -> None:
    """Spare reading byte by byte, without taking anything that follows the vector."""
    if len(scanner.buffer) - scanner.at < 64:
        scanner.fill(min(elements, 4096) * _SHORTEST_TEXT)


def _next_mark(scanner: Scanner) -> bytes:
    if not scanner.skip_space():
        raise scanner.truncated("a cindex vector")
    return scanner.peek(1)


def _scan_mark(scanner: Scanner, mark: bytes) -> None:
    if (found := _next_mark(scanner)) != mark:
        raise scanner.error(f"expected {shown(mark)} in a cindex vector but found {shown(found)}")
    scanner.at += 1
