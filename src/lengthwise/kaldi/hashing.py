"""Kaldi's hashes, as unsigned 64-bit numbers. Its int32 sums wrap and are then sign-extended."""

import numpy as np

from lengthwise.kaldi.indexes import (
    Cindex,
    Cindexes,
    CindexVector,
    Index,
    Indexes,
    IndexVector,
    Int32Array,
)

_INDEX_WEIGHTS = np.array([1, 1619, 15649], np.int32)
_CINDEX_WEIGHTS = np.array([1, 1619, 15649, 89809], np.int32)
_MODULUS = 2**64


def hash_index(index: Index) -> int:
    """The value of Kaldi's `IndexHasher`."""
    return int(_weighted(IndexVector([index]).array, _INDEX_WEIGHTS)[0]) % _MODULUS


def hash_cindex(cindex: Cindex) -> int:
    """The value of Kaldi's `CindexHasher`."""
    return hash_cindex_vector([cindex])


def hash_index_vector(indexes: Indexes) -> int:
    """The value of Kaldi's `IndexVectorHasher`, which reads 15 elements and then every tenth."""
    rows = IndexVector(indexes).array
    terms = np.concatenate([rows[:15], rows[15::10]]) * _CINDEX_WEIGHTS[1:]
    return (1433 + 34949 * len(rows) + int(terms.sum(dtype=np.int64))) % _MODULUS


def hash_cindex_vector(cindexes: Cindexes) -> int:
    """The value of Kaldi's `CindexVectorHasher`."""
    hashes = _weighted(CindexVector(cindexes).array, _CINDEX_WEIGHTS).astype(np.uint64)
    factors = np.full(len(hashes), 23539, np.uint64)
    factors[:1] = 1
    return int((hashes[::-1] * np.cumprod(factors)).sum())


def _weighted(rows: Int32Array, weights: Int32Array) -> Int32Array:
    return (rows * weights).sum(axis=1, dtype=np.int32)
