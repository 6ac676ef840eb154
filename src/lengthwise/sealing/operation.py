"""What a repair is given: one call of a torch function, and the real extent of its tensors."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import reduce
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from lengthwise.padded import pad_right_to
from lengthwise.tracking.recording import OUTPUT
from lengthwise.tracking.steps import Stride


@dataclass(frozen=True)
class Extent:
    """The real part of a tensor: for each time axis, host counts along the batch axis.

    For the result of a pad whose left amount varies, `left_pads` gives it from the total amount.
    With `folded`, the tensor has the first two of these axes merged into one.
    """

    batch_dim: int
    counts: dict[int, Tensor]
    sizes: dict[int, int]
    left_pads: dict[int, Stride] = field(default_factory=dict)
    folded: bool = False

    def padded(self, among: Iterable[int] | None = None) -> list[int]:
        """The time axes, among these, on which some utterance is padded."""
        axes = self.counts if among is None else [axis for axis in among if axis in self.counts]
        return [axis for axis in axes if int(self.counts[axis].min()) < self.sizes[axis]]

    def table(self, axis: int, values: Tensor, like: Tensor) -> Tensor:
        """A rows × steps table, shaped to line up with `like`."""
        shape = [1] * like.ndim
        shape[self.batch_dim], shape[axis] = values.shape
        return (values if self.batch_dim < axis else values.T).reshape(shape)

    def steps(self, axis: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """The step numbers of an axis (a row) and the counts (a column), on the device."""
        counts = self.counts[axis].to(like.device, non_blocking=True)
        return torch.arange(self.sizes[axis], device=like.device), counts[:, None]

    def mask(self, like: Tensor, axes: Iterable[int]) -> Tensor:
        """True where real on these axes, shaped to line up with `like`."""
        masks = [self.table(axis, torch.lt(*self.steps(axis, like)), like) for axis in axes]
        return reduce(torch.logical_and, masks)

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
    locate: Callable[[int, Tensor | None], Extent | None]
    caller: FrameType | None
    whole_by_utterance: bool
    module_has_lengths: bool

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
        results = []
        for row, piece in enumerate(self.input.split(1, extent.batch_dim)):
            for axis, counts in extent.counts.items():
                piece = piece.narrow(axis, 0, int(counts[row]))
            if prepare is not None:
                prepare(row)
            results.append(self.run(piece))
        output = self.output_extent() or Extent(extent.batch_dim, {}, {})
        if isinstance(results[0], Tensor):
            return _joined(results, output)
        return type(results[0])([_joined(parts, output) for parts in zip(*results, strict=True)])


Repair = Callable[[Operation], Any]


def _joined(pieces: Iterable[Tensor], output: Extent) -> Tensor:
    pieces = list(pieces)
    shape = [max(sizes) for sizes in zip(*(piece.shape for piece in pieces), strict=True)]
    shape = [output.sizes.get(axis, size) for axis, size in enumerate(shape)]
    return torch.cat([pad_right_to(piece, shape)[0] for piece in pieces], output.batch_dim)
