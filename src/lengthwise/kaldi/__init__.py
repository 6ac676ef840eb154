"""Kaldi's frame indexes, tables and nnet3 examples, byte for byte."""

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
from lengthwise.kaldi.scanner import KaldiFormatError

__all__ = [
    "NO_TIME",
    "Cindex",
    "CindexVector",
    "Index",
    "IndexVector",
    "KaldiFormatError",
    "format_cindex",
    "format_cindexes",
    "format_indexes",
    "format_integers",
    "hash_cindex",
    "hash_cindex_vector",
    "hash_index",
    "hash_index_vector",
    "read_cindex_vector",
    "read_index",
    "read_index_vector",
    "write_cindex_vector",
    "write_index",
    "write_index_vector",
]
