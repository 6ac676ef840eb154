"""What a repair is given: one call of a torch function, and the real extent of its tensors."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from lengthwise.padded import pad_right_to
from lengthwise.tracking.formula import Formula
from lengthwise.tracking.recorder import OUTPUT


class Unrepairable(BaseException):
    """Says why the running submodule cannot be masked. No `except Exception` of a model gets it."""


@dataclass
class Extent:
    """`Axes` for one batch: for each time axis, host counts along the batch axis, and its size.

    `was_needed` says that a repair has found padding on an axis that it works along, and
    `was_asked` that it works along a time axis at all.
    """

    batch_dim: Any
    counts: dict[int, Tensor]
    sizes: dict[int, int]
    lost: frozenset[int] = frozenset()
    tiled: bool = False
    folded: bool = False
    with_padding: list[int] = field(default_factory=list)
    was_needed: bool = False
    was_asked: bool = False
    # Whether it would have `lost` axes in a batch with padding.
    has_lost: bool = False
    # In a traced pass: the formulas of the counts, and the least input count that it takes.
    formulas: dict[int, Formula] = field(default_factory=dict)
    least: int = 0
    # The masks that this pass has made so far.
    masks: dict[Hashable, Tensor] = field(default_factory=dict)

    def padded(self, among: Iterable[int] | None = None) -> list[int]:
        """The time axes, among these, on which some utterance is padded."""
        axes = {*self.counts, *self.lost} - {self.batch_dim} if among is None else set(among)
        self.was_asked |= not axes.isdisjoint(self.counts) or self.has_lost
        if axes & self.lost:
            raise Unrepairable("no formula says which steps of its input are real")
        found = [axis for axis in self.with_padding if axis in axes]
        self.was_needed |= bool(found)
        return found

    def pieces(self, tensor: Tensor, number: int) -> list[Tensor]:
        """A tensor in so many parts along the batch axis, each without its padding."""
        parts = (
            [tensor] * number if self.batch_dim is None else tensor.chunk(number, self.batch_dim)
        )
        for axis, counts in self.counts.items():
            own = counts[:: len(counts) // number].tolist()
            parts = [part.narrow(axis, 0, count) for part, count in zip(parts, own, strict=True)]
        return list(parts)

    def table(self, axis: int, values: Tensor, like: Tensor) -> Tensor:
        """A rows × steps table, shaped to line up with `like`."""
        shape = [1] * like.ndim
        shape[self.batch_dim], shape[axis] = values.shape
        return (values if self.batch_dim < axis else values.T).reshape(shape)

    def steps(self, axis: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """The step numbers of an axis (a row) and the counts (a column), on the device."""
        counts = self.counts[axis].to(like.device, non_blocking=like.is_cuda)
        size = self.sizes[axis] if axis in self.sizes else like.shape[axis]
        return torch.arange(size, device=like.device), counts[:, None]

    def mask(self, like: Tensor, axes: Iterable[int]) -> Tensor:
        """True where real on these axes, shaped to line up with `like`."""
        return reduce(torch.logical_and, [self._mask(like, axis) for axis in axes])

    def _mask(self, like: Tensor, axis: int) -> Tensor:
        if torch.compiler.is_compiling():  # a size may be a symbol, and the compiler merges them
            return self.table(axis, torch.lt(*self.steps(axis, like)), like)
        shape = self.sizes.get(axis), like.ndim, self.batch_dim, axis
        if (key := (id(self.counts[axis]), like.device, shape)) not in self.masks:
            self.masks[key] = self.table(axis, torch.lt(*self.steps(axis, like)), like)
        return self.masks[key]

    def filled(self, tensor: Tensor, axes: Iterable[int], value: float = 0) -> Tensor:
        """`tensor` with `value` in the padding of these axes."""
        padded = self.padded(axes)
        if not padded:
            return tensor
        return torch.where(self.mask(tensor, padded), tensor, tensor.new_full((), value))

    def gathered(self, tensor: Tensor, axis: int, sources: Tensor) -> Tensor:
        """For each row and step of `sources`, that step of `tensor`."""
        shape = list(tensor.shape)
        shape[axis] = sources.shape[1]
        sources = sources.clamp(0, tensor.shape[axis] - 1)
        return tensor.gather(axis, self.table(axis, sources, tensor).expand(shape))


@dataclass
class Operation:
    """A call that is about to happen, with ways to read, change and run it."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    find_extent: Callable[[int, Tensor | None], Extent | None]
    caller: FrameType | None
    whole_by_utterance: bool
    module_has_lengths: bool
    # What the repair looked at, and whether it turned out to reduce a whole tensor.
    extents: list[Extent] = field(default_factory=list)
    spans_batch: bool = False

    def locate(self, position: int, tensor: Tensor | None) -> Extent | None:
        """The real part of an argument or of the result; None if it has no batch axis."""
        if extent := self.find_extent(position, tensor):
            self.extents.append(extent)
        return extent

    @property
    def input(self) -> Any:
        """The first argument."""
        return self.args[0] if self.args else next(iter(self.kwargs.values()))

    def extent(self) -> Extent | None:
        """The real part of the first argument; None if it has no batch axis."""
        return self.locate(0, self.input)

    def output_extent(self) -> Extent | None:
        """The real part that the result will have."""
        return self.locate(OUTPUT, None)

    def get(self, position: int, *names: str, default: Any = None) -> Any:
        """An argument, whether given by position or by one of its names."""
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    def set(self, position: int, name: str, value: Any) -> None:
        """Replace an argument."""
        if position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs = {**self.kwargs, name: value}

    def run(self, input: Any = None) -> Any:
        """Make the call, on another first argument if one is given."""
        if input is not None:
            self.set(0, next(iter(self.kwargs), "input"), input)
        return self.function(*self.args, **self.kwargs)

    def run_alone(self, extent: Extent, prepare: Callable[[int], None] | None = None) -> Any:
        """Make the call on each utterance without its padding: for what has no masked form."""
        if torch.compiler.is_compiling():
            raise Unrepairable(f"its call of {self.name} is made for each utterance in turn")
        results = []
        for row, piece in enumerate(extent.pieces(self.input, self.input.shape[extent.batch_dim])):
            if prepare is not None:
                prepare(row)
            results.append(self.run(piece))
        output = self.output_extent() or Extent(extent.batch_dim, {}, {})
        join = partial(pad_and_cat, batch_dim=output.batch_dim, sizes=output.sizes)
        if isinstance(results[0], Tensor):
            return join(results)
        return type(results[0])([join(parts) for parts in zip(*results, strict=True)])


Repair = Callable[[Operation], Any]


def pad_and_cat(
    pieces: Sequence[Tensor], batch_dim: int, sizes: dict[int, int], fill: float = 0
) -> Tensor:
    """The pieces along the batch axis, padded to `sizes` or else to the largest of them."""
    shape = [max(each) for each in zip(*(piece.shape for piece in pieces), strict=True)]
    shape = [sizes.get(axis, size) for axis, size in enumerate(shape)]
    padded = []
    for piece in pieces:
        shape[batch_dim] = piece.shape[batch_dim]  # it may be merged with time
        padded.append(pad_right_to(piece, shape, value=fill)[0])
    return torch.cat(padded, batch_dim)
