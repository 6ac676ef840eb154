"""Checking what a layer is given, and bringing it into the layout that the layer works in."""

from collections.abc import Collection
from typing import TypeVar

import torch
from torch import Tensor, nn

from lengthwise.errors import ConfigError, LengthError
from lengthwise.padded.data import PaddedData, name_utterances, require_padded
from lengthwise.padded.tensors import time_at
from lengthwise.torch_private import is_exporting
from lengthwise.tracking.exported import assert_counts, refuse_tracing

Count = TypeVar("Count", int, Tensor)

_TIME_LAST = (
    "If time is the last axis, say so with PaddedData(data, lengths, time_dim=-1), or transpose "
    "the data first."
)


def any_layout(layer: nn.Module, value: object) -> PaddedData:
    """`value` as a `PaddedData` of real floating-point numbers."""
    refuse_tracing(layer)
    padded = require_padded(value, _name(layer))
    if not padded.data.is_floating_point():
        remedy = (
            "Take its magnitude, or torch.view_as_real."
            if padded.data.is_complex()
            else "Divide 16-bit samples by 32768; embed token ids."
        )
        raise LengthError(
            f"{_name(layer)} takes real floating-point data, but got {padded.data.dtype}. {remedy}"
        )
    return padded


def waveforms(layer: nn.Module, value: object) -> PaddedData:
    """`value` as batch × samples; an axis with a single channel is dropped."""
    padded = any_layout(layer, value)
    if padded.data.ndim == 3 and padded.data.shape[3 - padded.time_dim] == 1:
        return padded.with_data(padded.data.squeeze(3 - padded.time_dim), time_dim=1)
    if padded.data.ndim != 2:
        raise LengthError(
            f"{_name(layer)} takes mono waveforms, batch × samples, but got {describe(padded)}. "
            "Average the channels or pick one; if these are features already, drop this layer."
        )
    return padded


def frames(layer: nn.Module, value: object, size: int | None = None) -> PaddedData:
    """`value` as batch × time × features, with `size` features if given."""
    padded = any_layout(layer, value)
    if padded.data.ndim != 3:
        remedy = (
            "Compute features first, with Fbank for example."
            if padded.data.ndim == 2
            else "Flatten the axes that are neither batch nor time."
        )
        raise LengthError(
            f"{_name(layer)} takes batch × time × features, but got {describe(padded)}. {remedy}"
        )
    if size is not None:
        require_features(layer, padded, size)
    return time_at(padded, 1)


def feature_axis(padded: PaddedData) -> int:
    """Axis 1, as in torch, unless time is there: then the last axis."""
    return padded.data.ndim - 1 if padded.time_dim == 1 else 1


def require_features(layer: nn.Module, padded: PaddedData, size: int) -> None:
    axis = feature_axis(padded)
    if axis != padded.time_dim and padded.data.shape[axis] == size:
        return
    swapped = padded.width == size and padded.time_dim == 1
    remedy = _TIME_LAST if swapped else "Give it the size that the stage before it produces."
    raise LengthError(
        f"{_name(layer)} was built for {size} features, but got {describe(padded)}. {remedy}"
    )


def require_steps(layer: nn.Module, padded: PaddedData, minimum: int, unit: str) -> None:
    """Refuse utterances whose counts are under `minimum`."""
    if is_exporting():
        assert_counts(padded.host_counts, minimum, _name(layer))
    if torch.compiler.is_compiling():
        return
    counts = padded.host_counts.tolist()
    if not counts:
        raise LengthError(f"{_name(layer)} got a batch with no utterances. Skip such a batch.")
    short = [item for item, count in enumerate(counts) if count < minimum]
    if short:
        least = min(counts)
        raise LengthError(
            f"{_name(layer)} needs at least {minimum} {unit}{'s' * (minimum > 1)}, but "
            f"{name_utterances(short, padded.ids)} "
            f"{'has' if len(short) == 1 else 'have as few as'} {least}. "
            "Leave such short utterances out of the corpus, or lengthen them."
        )


def trimmed(padded: PaddedData) -> PaddedData:
    """Without the steps that are padding in every utterance.

    Noise with the shape of the data, such as dropout's, then does not depend on the padded width.
    A compiled graph has one shape for all counts, so there nothing is trimmed.
    """
    if torch.compiler.is_compiling():
        return padded
    longest = max(padded.host_counts.tolist(), default=0)
    if longest == padded.width:
        return padded
    data = padded.data.narrow(padded.time_dim, 0, longest)
    return padded.with_data(data, counts=padded.host_counts)


def describe(padded: PaddedData) -> str:
    return f"shape {tuple(padded.data.shape)} with time on axis {padded.time_dim}"


def check_positive(layer: nn.Module, **options: float) -> None:
    for name, value in options.items():
        if not value > 0:
            raise ConfigError(f"{_name(layer)} needs {name} above 0, but got {value!r}.")


def check_range(layer: nn.Module, low: float, high: float, **options: float) -> None:
    for name, value in options.items():
        if not low <= value <= high:
            span = f"of {low} or more" if high == float("inf") else f"from {low} to {high}"
            raise ConfigError(f"{_name(layer)} needs {name} {span}, but got {value!r}.")


def check_choice(layer: nn.Module, name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ConfigError(
            f"{_name(layer)} has no {name} {value!r}; choose from {', '.join(choices)}."
        )


def _name(layer: nn.Module) -> str:
    return type(layer).__name__
