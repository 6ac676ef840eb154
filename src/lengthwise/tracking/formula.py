"""The arithmetic of a length map: steps from counts to counts, and their composition."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Counts = NDArray[np.int64]


class Step(Protocol):
    """A rule that never gives a longer input a shorter output.

    It takes an array or, in a graph that is being traced, a tensor.
    """

    def __call__(self, counts: Any) -> Any: ...

    def written(self, inner: str) -> str:
        """The rule as a Python expression in `inner`."""


@dataclass(frozen=True)
class Stride:
    """`(n + shift) // stride * factor + offset`: convolutions, pools, frames, pads and slices."""

    shift: int = 0
    stride: int = 1
    factor: int = 1
    offset: int = 0

    def __call__(self, counts: Any) -> Any:
        return (counts + self.shift) // self.stride * self.factor + self.offset

    def written(self, inner: str) -> str:
        if self.factor == 0:
            return str(self.offset)
        whole, shift = divmod(self.shift, self.stride)
        offset = self.offset + whole * self.factor
        if self.factor == 1 and offset and shift:
            shift, offset = shift + offset * self.stride, 0
        if self.stride > 1:
            inner = f"{_grouped(_plus(inner, shift))} // {self.stride}"
        if self.factor > 1:
            inner = f"{_grouped(inner)} * {self.factor}"
        return _plus(inner, offset)

    def then(self, later: "Stride") -> "Stride | None":
        """The two as one step, where one can say it."""
        if self.factor % later.stride == 0:
            offset = (self.offset + later.shift) // later.stride * later.factor + later.offset
            factor = self.factor // later.stride * later.factor
            return Stride(self.shift, self.stride, factor, offset)
        if self.factor == 1:
            shift = self.shift + (self.offset + later.shift) * self.stride
            return Stride(shift, self.stride * later.stride, later.factor, later.offset)
        return None


@dataclass(frozen=True)
class Clamp:
    """Padding up to a least size, and truncation to a greatest."""

    least: int | None
    most: int | None

    def __call__(self, counts: Any) -> Any:
        return counts.clip(self.least, self.most)

    def written(self, inner: str) -> str:
        inner = inner if self.least is None else f"max({inner}, {self.least})"
        return inner if self.most is None else f"min({inner}, {self.most})"


@dataclass(frozen=True)
class SincResample:
    """torchaudio's resampling, which rounds to the default dtype before it takes the ceiling."""

    old_rate: int
    new_rate: int
    dtype: str

    def __call__(self, counts: Any) -> Any:
        wanted = _cast(_cast(counts * self.new_rate, "float64") / self.old_rate, self.dtype)
        whole = _cast(wanted, "int64")
        return (whole + (wanted > whole)).clip(None, (counts // self.old_rate + 1) * self.new_rate)

    def written(self, inner: str) -> str:
        return f"ceil({self.dtype}({_grouped(inner)} * {self.new_rate} / {self.old_rate}))"


@dataclass(frozen=True)
class Interpolate:
    """torch's interpolation by a scale factor, which multiplies in double precision."""

    scale: float

    def __call__(self, counts: Any) -> Any:
        return _cast(_cast(counts, "float64") * self.scale, "int64")

    def written(self, inner: str) -> str:
        return f"floor({_grouped(inner)} * {self.scale!r})"


@dataclass(frozen=True)
class Formula:
    """Steps applied in order. With none, counts stay as they are."""

    steps: tuple[Step, ...] = ()

    def __call__(self, counts: Any) -> Any:
        for step in self.steps:
            counts = step(counts)
        return counts

    def at(self, count: int) -> int:
        """The output count for one input count."""
        is_whole = all(type(step) is Stride for step in self.steps)
        return int(self(count) if is_whole else self(np.array([count]))[0])

    def then(self, *later: Step) -> "Formula":
        """This formula followed by more steps, merged where they can be."""
        steps = list(self.steps)
        for step in later:
            last = steps[-1] if steps else None
            if isinstance(last, Stride) and isinstance(step, Stride) and (both := last.then(step)):
                steps.pop()
                step = both
            if step.written("n") != "n":
                steps.append(step)
        return Formula(tuple(steps))

    def first_reaching(self, value: int, low: int, high: int) -> int:
        """The smallest count from `low` to `high` that gives at least `value`, else `high`."""
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self.at(middle) >= value else (middle + 1, high)
        return low

    def __str__(self) -> str:
        text = "n"
        for step in self.steps:
            text = step.written(text)
        return text


def _cast(values: Any, dtype: str) -> Any:
    return values.to(getattr(torch, dtype)) if isinstance(values, Tensor) else values.astype(dtype)


def _plus(text: str, amount: int) -> str:
    return f"{text} {'+' if amount > 0 else '-'} {abs(amount)}" if amount else text


def _grouped(text: str) -> str:
    is_call = text.endswith(")") and text.partition("(")[0].isalpha()
    return text if text == "n" or is_call else f"({text})"
