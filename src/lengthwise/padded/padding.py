"""Padding tensors on the right."""

import warnings
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from lengthwise.errors import ConfigError, LengthError
from lengthwise.padded.conversions import to_relative

_MODES = ("constant", "reflect", "replicate", "circular")
# So few rows of so many values are channels of audio, not frames of features.
_MOST_CHANNELS = 8
_WIDEST_FEATURES = 2048
_TIME_FIRST = "Time comes first: transpose channel-first audio to (samples, channels)."


def pad_right_to(
    tensor: Tensor, target_shape: Sequence[int], mode: str = "constant", value: float = 0
) -> tuple[Tensor, list[float]]:
    """Extend every axis of a tensor at its end.

    >>> pad_right_to(torch.ones(1, 2), (2, 8))[1]
    [0.5, 0.25]

    Args:
        tensor: What to pad.
        target_shape: The shape to reach.
        mode: "constant", "reflect", "replicate" or "circular".
        value: What "constant" pads with.

    Returns:
        The padded tensor, and the relative length of each axis.

    Raises:
        LengthError: If the target has another number of axes, or a smaller one.
    """
    if mode not in _MODES:
        raise ConfigError(f"Unknown padding mode {mode!r}; choose from {', '.join(_MODES)}.")
    sizes = list(zip(tensor.shape, target_shape, strict=False))
    if len(target_shape) != tensor.ndim or any(new < old for old, new in sizes):
        raise LengthError(
            f"Cannot pad shape {tuple(tensor.shape)} to {tuple(target_shape)}: the target needs "
            "as many axes, none of them smaller."
        )
    if mode == "constant":
        amounts = [side for old, new in reversed(sizes) for side in (0, new - old)]
        tensor = torch.nn.functional.pad(tensor, amounts, value=value)
    else:
        for axis, (old, new) in enumerate(sizes):
            if old == 0 < new:
                raise LengthError(f"Cannot pad an empty axis in mode {mode!r}; use 'constant'.")
            steps = torch.arange(new, device=tensor.device)
            tensor = tensor.index_select(axis, edge_sources(steps, steps.new_tensor(old), mode))
    return tensor, [old / max(new, 1) for old, new in sizes]


def batch_pad_right(
    tensors: Sequence[Tensor], mode: str = "constant", value: float = 0
) -> tuple[Tensor, Tensor]:
    """Pad tensors on their first axis and stack them.

    >>> batch_pad_right([torch.ones(4), torch.ones(2)])[1].tolist()
    [1.0, 0.5]

    Args:
        tensors: The items, with time first.
        mode: "constant", "reflect", "replicate" or "circular".
        value: What "constant" pads with.

    Returns:
        The batch, and its relative lengths.

    Raises:
        LengthError: If there is no item, or the items differ on another axis.
    """
    _check_stackable(tensors)
    counts = [len(tensor) for tensor in tensors]
    shape = (max(counts), *tensors[0].shape[1:])
    if mode != "constant":
        data = torch.stack([pad_right_to(tensor, shape, mode)[0] for tensor in tensors])
    elif len(tensors) == 1:
        data = tensors[0].unsqueeze(0)
    else:
        # An empty transcript made by torch.tensor([]) is float, and must not promote the others.
        dtypes = [tensor.dtype for tensor in tensors if len(tensor)] or [tensors[0].dtype]
        dtype = reduce(torch.promote_types, dtypes)
        data = tensors[0].new_full((len(tensors), *shape), value, dtype=dtype)
        for row, tensor in enumerate(tensors):
            data[row, : len(tensor)] = tensor
    return data, to_relative(counts, shape[0])


def edge_sources(steps: Tensor, counts: Tensor, mode: str) -> Tensor:
    """For steps that may lie outside sequences of these counts, the real step that each copies."""
    last = (counts - 1).clamp(min=0)
    if mode == "replicate":
        return torch.minimum(steps.clamp(min=0), last)
    if mode == "circular":
        return steps % (last + 1)
    return last - (steps % (2 * last).clamp(min=1) - last).abs()


def _check_stackable(tensors: Sequence[Tensor]) -> None:
    if len(tensors) == 0:
        raise LengthError("Cannot pad an empty list: a batch needs at least one item.")
    for item, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or tensor.ndim == 0:
            found = "a scalar" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise LengthError(f"Cannot pad item {item}: it is {found}, not a tensor with steps.")
        if tensor.shape[1:] != tensors[0].shape[1:]:
            raise LengthError(
                f"Items may differ only on their first axis, but item {item} has shape "
                f"{tuple(tensor.shape)} and item 0 has {tuple(tensors[0].shape)}. {_TIME_FIRST}"
            )
    shape = tensors[0].shape
    if (
        len(shape) == 2
        and 0 < shape[0] <= _MOST_CHANNELS
        and shape[1] > _WIDEST_FEATURES
        and all(tensor.shape == shape for tensor in tensors)
    ):
        warnings.warn(
            f"Items of shape {tuple(shape)} look channel-first, so their lengths would describe "
            f"channels. {_TIME_FIRST}",
            stacklevel=3,
        )
