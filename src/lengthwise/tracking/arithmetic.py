"""Watching what a module's own Python does with the sizes that it reads.

Probes cannot find that `if n % 16000 == 0` is a special case, or that `int(n / 16000 * 8000)`
comes out one short now and then. A probe's sizes therefore note what is done to them, and those
notes can be replayed on any count.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lengthwise.tracking.formula import Counts, Formula

# Each entry is an operator's name, its other operand, and whether that stands on the left.
Tape = tuple[tuple[str, float, bool], ...]
# The tapes of one probe, each with the sizes that it started from.
Notes = dict[Tape, set[int]]

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_LONGEST_TAPE = 12
# A tape seen less often has operands that change with the input, so it cannot be replayed.
_FEWEST_PROBES = 3


class _Watched:
    """A number that came from `size` by `tape`."""

    size: int
    tape: Tape
    notes: Notes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(_plain(self)), (_plain(self),)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __hash__(self) -> int:
        return hash(_plain(self))


class _WatchedInt(_Watched, int):
    pass


class _WatchedFloat(_Watched, float):
    pass


def watched(value: float, size: int, tape: Tape, notes: Notes) -> Any:
    """`value` as a number that adds to `notes` when it is compared, or risks a rounding error."""
    number = _WatchedInt(value) if isinstance(value, int) else _WatchedFloat(value)
    number.size, number.tape, number.notes = size, tape, notes
    return number


def _plain(number: Any) -> Any:
    if not isinstance(number, _Watched):
        return number
    return int.__int__(number) if isinstance(number, int) else float.__float__(number)  # type: ignore[arg-type]


def _method(name: str, reflected: bool) -> Callable[[Any, Any], Any]:
    function = getattr(operator, name)

    def method(self: Any, other: Any) -> Any:
        if type(_plain(other)) not in (int, float, bool):
            return NotImplemented
        operands = _plain(self), _plain(other)
        result = function(*reversed(operands)) if reflected else function(*operands)
        if len(self.tape) >= _LONGEST_TAPE:
            return result
        tape = (*self.tape, (name, operands[1], reflected))
        # One division of whole numbers is rounded correctly; anything more may cross an integer.
        exact = name == "truediv" and all(isinstance(each, int) for each in operands)
        if name in _COMPARISONS or (isinstance(result, float) and not exact):
            self.notes.setdefault(tape, set()).add(self.size)
        return result if name in _COMPARISONS else watched(result, self.size, tape, self.notes)

    return method


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(_Watched, f"__{_name}__", _method(_name, False))
for _name in _ARITHMETIC:
    setattr(_Watched, f"__r{_name}__", _method(_name, True))


@dataclass(frozen=True)
class Calculation:
    """What the module's Python computes from an inner size, which follows `source`."""

    source: Formula
    tape: Tape

    @property
    def is_branch(self) -> bool:
        """Whether it ends in a comparison; otherwise it gives a float."""
        return self.tape[-1][0] in _COMPARISONS

    def __call__(self, counts: Counts) -> NDArray[Any]:
        """The result for each of these input counts."""
        values = self.source(counts)
        with np.errstate(all="ignore"):
            for name, other, reflected in self.tape:
                operands = (other, values) if reflected else (values, other)
                values = getattr(operator, name)(*operands)
        return values


def calculations(notes: dict[int, Notes], formulas: list[Formula]) -> list[Calculation]:
    """The calculations on time axes, from each probe's notes (by count) and the inner formulas."""
    seen_at: dict[Tape, dict[int, set[int]]] = {}
    for length, tapes in notes.items():
        for tape, sizes in tapes.items():
            seen_at.setdefault(tape, {})[length] = sizes
    lengths = np.array(list(notes))
    sizes_of = {each: dict(zip(notes, each(lengths).tolist(), strict=True)) for each in formulas}
    return [
        Calculation(formula, tape)
        for tape, seen in seen_at.items()
        if len(seen) >= _FEWEST_PROBES
        for formula, size_at in sizes_of.items()
        if all(size_at[length] in sizes for length, sizes in seen.items())
        and len({size_at[length] for length in seen}) >= _FEWEST_PROBES
    ]


class DoubtfulCounts:
    """The counts at which the formula may be wrong, so that the module has to be run on them."""

    def __init__(self, found: list[Calculation], notes: dict[int, Notes]) -> None:
        self._floats = [each for each in found if not each.is_branch]
        self._one_sided = []
        for branch in (each for each in found if each.is_branch):
            taken = branch(np.array([n for n, tapes in notes.items() if branch.tape in tapes]))
            if taken.all() or not taken.any():
                self._one_sided.append((branch, taken[0]))

    def __bool__(self) -> bool:
        return bool(self._floats or self._one_sided)

    def among(self, counts: Counts) -> NDArray[np.bool_]:
        """Which counts take a branch that no probe took, or land just beside a rounding edge."""
        found = np.zeros(len(counts), dtype=bool)
        for branch, taken in self._one_sided:
            found |= branch(counts) != taken
        for calculation in self._floats:
            halves = 2 * calculation(counts)
            found |= (halves != halves.round()) & np.isclose(halves, halves.round(), rtol=1e-12)
        return found
