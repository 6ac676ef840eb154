"""Kaldi's frame indexes, tables and nnet3 examples, byte for byte.

Readers raise `KaldiFormatError` for damaged data. Functions that take a `stream` want one of bytes,
also when `binary` is false and they use Kaldi's text form.
"""

from lengthwise.kaldi.compressed import CompressedMatrix
from lengthwise.kaldi.egs import NnetIo, read_egs, write_egs
from lengthwise.kaldi.hashing import hash_cindex, hash_cindex_vector, hash_index, hash_index_vector
from lengthwise.kaldi.index_io import (
    read_cindex_vector,
    read_index,
    read_index_vector,
    write_cindex_vector,
    write_index,
    write_index_vector,
)
from lengthwise.kaldi.indexes import NO_TIME, Cindex, CindexVector, Index, IndexVector
from lengthwise.kaldi.printing import (
    format_cindex,
    format_cindexes,
    format_indexes,
    format_integers,
)
from lengthwise.kaldi.rows import FrameLayout, frame_layout, from_rows, to_rows
from lengthwise.kaldi.scanner import KaldiFormatError
from lengthwise.kaldi.sparse import SparseMatrix
from lengthwise.kaldi.tables import read_ark, read_array, read_scp, write_ark, write_array

__all__ = [
    "NO_TIME",
    "Cindex",
    "CindexVector",
    "CompressedMatrix",
    "FrameLayout",
    "Index",
    "IndexVector",
    "KaldiFormatError",
    "NnetIo",
    "SparseMatrix",
    "format_cindex",
    "format_cindexes",
    "format_indexes",
    "format_integers",
    "frame_layout",
    "from_rows",
    "hash_cindex",
    "hash_cindex_vector",
    "hash_index",
    "hash_index_vector",
    "read_ark",
    "read_array",
    "read_cindex_vector",
    "read_egs",
    "read_index",
    "read_index_vector",
    "read_scp",
    "to_rows",
    "write_ark",
    "write_array",
    "write_cindex_vector",
    "write_egs",
    "write_index",
    "write_index_vector",
]
