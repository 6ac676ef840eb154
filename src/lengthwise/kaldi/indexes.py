"""Kaldi's names for the rows of a batch, singly and as vectors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lengthwise.errors import ConfigError
from lengthwise.kaldi.scanner import INT32_MAX, INT32_MIN

NO_TIME = INT32_MIN
"""The `t` of a row that has no time."""

Int32Array = NDArray[np.int32]


def wrap_int32(value: int) -> int:
    """The int32 that an integer overflows to."""
    return (value - INT32_MIN) % 2**32 + INT32_MIN


def int32_array(values: ArrayLike, what: str) -> Int32Array:
    """`values` as int32, if that changes none of them."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise ConfigError(f"{what} must be 32-bit integers in rows of equal length.") from None
    if array.dtype != np.int32 and array.size:
        if array.dtype.kind not in "iu":
            raise ConfigError(f"{what} must be 32-bit integers, but got {array.dtype} values.")
        if array.min() < INT32_MIN or array.max() > INT32_MAX:
            raise ConfigError(
                f"{what} must be 32-bit integers, but run from {array.min()} to {array.max()}."
            )
    return array.astype(np.int32, copy=False)


class Index(NamedTuple):
    """One row of a batch. Indexes sort by `t`, then `x`, then `n`.

    Attributes:
        n: The member of the minibatch.
        t: The frame: negative in left context, `NO_TIME` for a row that has none.
        x: Spare, and usually 0.
    """

    n: int = 0
    t: int = 0
    x: int = 0

    def __lt__(self, other: Any) -> bool:
        return _rank(self) < _rank(other)

    def __le__(self, other: Any) -> bool:
        return _rank(self) <= _rank(other)

    def __gt__(self, other: Any) -> bool:
        return _rank(self) > _rank(other)

    def __ge__(self, other: Any) -> bool:
        return _rank(self) >= _rank(other)

    def __add__(self, other: Any) -> Index:
        return Index(*(wrap_int32(mine + theirs) for mine, theirs in zip(self, other, strict=True)))

    def __str__(self) -> str:
        return f"({self.n} {self.t} {self.x})"


def _rank(index: Sequence[int]) -> tuple[int, int, int]:
    n, t, x = index
    return t, x, n


class Cindex(NamedTuple):
    """One row at one node of a network. Cindexes sort by `node`, then `index`.

    Attributes:
        node: The node's number.
        index: The row.
    """

    node: int
    index: Index  # type: ignore[assignment]

    def __str__(self) -> str:
        return f"({self.node} {self.index})"


Element = TypeVar("Element", Index, Cindex)
Vector = TypeVar("Vector", bound="_Vector[Any]")


class _Vector(Sequence[Element]):
    """A sequence of named rows, held as one array.

    Attributes:
        array: The rows, in int32. The last columns are n, t and x.
    """

    _COLUMNS: ClassVar[tuple[str, ...]]
    _SORTED_BY: ClassVar[list[int]]

    def __init__(self, values: Iterable[Any] | ArrayLike = ()) -> None:
        if isinstance(values, Iterable) and not hasattr(values, "__array__"):
            values = [self._flat(value) for value in values]
        array = int32_array(values, f"The entries of {type(self).__name__}")  # type: ignore[arg-type]
        if array.shape == (0,):
            array = array.reshape(0, len(self._COLUMNS))
        if array.shape[1:] != (len(self._COLUMNS),):
            raise ConfigError(
                f"{type(self).__name__} takes rows of ({', '.join(self._COLUMNS)}), but got shape "
                f"{array.shape}."
            )
        self.array: Int32Array = array

    @staticmethod
    def _flat(value: Any) -> Any:
        return value

    def _element(self, row: list[int]) -> Element:
        raise NotImplementedError

    @property
    def n(self) -> Int32Array:
        """Each row's member of the minibatch."""
        return self.array[:, -3]

    @property
    def t(self) -> Int32Array:
        """Each row's frame."""
        return self.array[:, -2]

    @property
    def x(self) -> Int32Array:
        """Each row's spare index."""
        return self.array[:, -1]

    def argsort(self) -> NDArray[np.intp]:
        """The positions that put the vector in Kaldi's order: `vector[vector.argsort()]`."""
        return np.lexsort(self.array.T[self._SORTED_BY[::-1]])

    @overload
    def __getitem__(self, position: int) -> Element: ...
    @overload
    def __getitem__(self: Vector, position: slice | NDArray[Any]) -> Vector: ...
    def __getitem__(self, position: Any) -> Any:
        found = self.array[position]
        return self._element(found.tolist()) if found.ndim == 1 else type(self)(found)

    def __iter__(self) -> Iterator[Element]:
        for start in range(0, len(self), 4096):
            yield from map(self._element, self.array[start : start + 4096].tolist())

    def __len__(self) -> int:
        return len(self.array)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, _Vector):
            return np.array_equal(self.array, other.array)
        return list(self) == list(other) if isinstance(other, list | tuple) else NotImplemented

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self.array.astype(dtype or np.int32, copy=bool(copy))

    def __repr__(self) -> str:
        first = ", ".join(map(str, self[:4]))
        return f"{type(self).__name__}({len(self)}: {first}{', ...' if len(self) > 4 else ''})"


class IndexVector(_Vector[Index]):
    """Indexes held as `.array`, int32 rows of (n, t, x). It iterates as `Index`.

    Args:
        values: An integer array of that shape, or an iterable of `Index`.
    """

    _COLUMNS = ("n", "t", "x")
    _SORTED_BY: ClassVar[list[int]] = [1, 2, 0]

    def _element(self, row: list[int]) -> Index:
        return Index(*row)


class CindexVector(_Vector[Cindex]):
    """Cindexes held as `.array`, int32 rows of (node, n, t, x). It iterates as `Cindex`.

    Args:
        values: An integer array of that shape, or an iterable of `Cindex`.
    """

    _COLUMNS = ("node", "n", "t", "x")
    _SORTED_BY: ClassVar[list[int]] = [0, 2, 3, 1]

    @staticmethod
    def _flat(value: Any) -> Any:
        nested = isinstance(value, Sequence) and len(value) == 2 and isinstance(value[1], Sequence)
        return (value[0], *value[1]) if nested else value

    def _element(self, row: list[int]) -> Cindex:
        return Cindex(row[0], Index(*row[1:]))

    @property
    def node(self) -> Int32Array:
        """Each row's node."""
        return self.array[:, 0]

    def by_node(self) -> Iterator[tuple[int, IndexVector]]:
        """Each run of one node, with its indexes."""
        changes = np.flatnonzero(np.diff(self.node)) + 1
        for run in np.split(self.array, changes) if len(self) else ():
            yield int(run[0, 0]), IndexVector(run[:, 1:])


Indexes = Iterable[Sequence[int]] | NDArray[Any]
Cindexes = Iterable[Sequence[Any]] | NDArray[Any]
