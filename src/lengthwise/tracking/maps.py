"""`length_map`: a module's exact map from input counts to output counts."""

import copy
import math
import operator
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor, nn

from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData
from lengthwise.padded.conversions import checked_counts
from lengthwise.probing.conventions import Stage, describe, unwrap
from lengthwise.probing.masks import resolved
from lengthwise.tracking.prober import ProbeError, Prober
from lengthwise.tracking.stage_map import StageMap


class LengthMap:
    """Maps input counts to output counts, and prints as a formula. Get one from `length_map`.

    `hop`, `span` and `lookahead` are found when they are first asked for.
    """

    def __init__(self, found: StageMap) -> None:
        self._found = found

    @property
    def time_dim(self) -> int | None:
        """The output's time axis; None if the module pools time away."""
        return self._found.time_dim

    @property
    def min_length(self) -> int:
        """The smallest count that the module accepts and returns something for."""
        return self._found.min_length

    @property
    def hop(self) -> Fraction:
        """Input steps for each output frame."""
        return self._found.frames.hop

    def span(self, frame: int) -> tuple[float, float]:
        """The first and the last input step that a frame depends on, in an input that goes on.

        They are integers, or infinite where attention, recurrence or a norm over time leaves an end
        unbounded. A frame that depends on no step has `(0, -1)`.

        >>> length_map(torch.nn.Conv1d(1, 4, 400, stride=160), torch.ones(1, 1, 800), 2).span(10)
        (1600, 1999)

        Args:
            frame: The frame's number, from 0.

        Returns:
            The two steps, both included.

        Raises:
            LengthError: If the module has no fixed hop.
        """
        if operator.index(frame) < 0:
            raise LengthError(f"span takes a frame's number from 0, but got {frame}.")
        return self._found.frames.field.span(int(frame))

    @property
    def lookahead(self) -> float:
        """By how many input steps a frame's span passes the end of its own hop; 0 if causal.

        It is infinite where unbounded. The first few frames, which reflected padding lets see
        further, are left out.
        """
        last = self._found.frames.last[0]
        return max(last.ahead, 0) if last else math.inf

    def __call__(self, counts: Tensor | Sequence[int] | int) -> Tensor:
        """Map counts.

        Args:
            counts: Counts of input steps: a tensor, a list or one integer.

        Returns:
            Counts of output steps, in the same shape and on the same device.

        Raises:
            LengthError: If a count is below `min_length`, or the module pools time away.
        """
        given = torch.as_tensor(counts)
        mapped = self._found.predict(checked_counts(given.reshape(-1)).numpy().copy())
        return torch.from_numpy(mapped).to(given.device).view(given.shape)

    def __repr__(self) -> str:
        return repr(self._found)


def length_map(module: Stage, example: Tensor, time_dim: int = 1) -> LengthMap:
    """Find how a module or function maps input counts to output counts.

    The module is probed in its present mode and is left as it was. Counts longer than any seen
    before are checked against it once, so keep it on the example's device.

    >>> frames = length_map(torch.nn.Conv1d(1, 4, 400, stride=160), torch.ones(1, 1, 800), 2)
    >>> frames
    n -> (n - 240) // 160, for n >= 400
    >>> frames(torch.tensor([16000, 9600])).tolist()
    [98, 58]

    Args:
        module: What to measure. If it takes lengths, see `WithRelative` and `WithCounts`.
        example: An input that the module accepts.
        time_dim: The time axis of `example`.

    Returns:
        The map. Call it on counts, or print it to see its formula.

    Raises:
        LengthError: If the module runs at no length, or its output's length depends on chance or on
            the values.
    """
    if not isinstance(example, Tensor) or not -example.ndim <= time_dim < example.ndim:
        given = tuple(example.shape) if isinstance(example, Tensor) else type(example).__name__
        raise LengthError(f"length_map needs an example tensor with axis {time_dim}, got {given}.")
    if isinstance(module, nn.Module) and any(map(nn.parameter.is_lazy, module.parameters())):
        module = _initialised_copy(module, example)
    stage, convention = unwrap(module)
    time_dim %= example.ndim
    name = describe(stage)
    batch_dim = int(time_dim == 0) if example.ndim > 1 else None
    if convention.kind == "mask" and batch_dim is not None:
        whole = PaddedData(
            example.movedim(batch_dim, 0), [1.0] * example.shape[batch_dim], time_dim or 1
        )
        convention = resolved(stage, convention, whole, batch_dim)
    try:
        found = StageMap(Prober(stage, convention, example, time_dim, batch_dim), name)
    except LengthError as error:
        if not isinstance(error.__cause__, ProbeError):
            raise
        # The first axis may be channels, of an example with no batch axis.
        found = StageMap(Prober(stage, convention, example, time_dim, None), name)
    if found.undetermined is not None:
        found.require_map()
    return LengthMap(found)


def _initialised_copy(module: nn.Module, example: Tensor) -> nn.Module:
    twin = copy.deepcopy(module)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        twin(example.clone())
    return twin
