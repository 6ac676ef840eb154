"""The only place that converts between relative lengths and counts."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lengthwise.errors import LengthError
from lengthwise.torch_private import is_exporting

Lengths = Tensor | Sequence[float]

# The widest axis on which a fraction of each type still identifies one count.
_EXACT_UP_TO = {torch.bfloat16: 256, torch.float16: 2048, torch.float32: 2**23}
# Arithmetic on relative lengths may land a hair outside [0, 1].
_SLACK = 1e-6

_COUNTS_REMEDY = (
    "For counts, use PaddedData.from_counts(data, counts) or to_relative(counts, size)."
)
_RELATIVE_REMEDY = (
    "For relative lengths, use PaddedData(data, lengths) or to_counts(lengths, size); "
    "for counts held as floats, call .long() on them."
)


def to_counts(lengths: Lengths, size: int) -> Tensor:
    """Turn relative lengths into int64 counts on an axis of `size` steps, by rounding.

    >>> to_counts([1.0, 0.6], 16000).tolist()
    [16000, 9600]

    Args:
        lengths: Relative lengths, from 0 to 1.
        size: The padded size of the time axis.

    Returns:
        The counts, on the device of `lengths`.

    Raises:
        LengthError: If `lengths` are integers, lie outside 0 to 1, or are in a 16-bit type that is
            too coarse for `size`.
    """
    given = _as_vector(lengths, "relative lengths")
    if not given.is_floating_point() and len(given):
        raise LengthError(
            f"Expected relative lengths (floats from 0 to 1) but got integers, {_preview(given)}, "
            f"which look like counts. {_COUNTS_REMEDY}"
        )
    exact = given.detach().cpu().double()
    if not torch.compiler.is_compiling():
        _check_range(exact)
        _check_precision(exact, given.dtype, size)
    return (exact.clamp(0, 1) * size).round().long().to(given.device)


def to_relative(counts: Lengths, size: int) -> Tensor:
    """Turn counts into relative lengths on an axis of `size` steps.

    The result is float32, or float64 above 2^23 steps, whatever torch's default dtype is, so
    that `round(lengths * size)` gives the counts back.

    >>> to_relative([16000, 8000], 16000).tolist()
    [1.0, 0.5]

    Args:
        counts: The number of real steps of each utterance.
        size: The padded size of the time axis.

    Returns:
        The relative lengths, on the device of `counts`.

    Raises:
        LengthError: If `counts` are floats, or lie outside 0 to `size`.
    """
    device = counts.device if isinstance(counts, Tensor) else "cpu"
    is_narrow = is_exporting() or size <= _EXACT_UP_TO[torch.float32]
    dtype = torch.float32 if is_narrow else torch.float64
    width: Any = torch.sym_max(size, 1)
    return (checked_counts(counts, size).double() / width).to(device, dtype)


def checked_counts(counts: Lengths, size: int | None = None) -> Tensor:
    """Validate counts, against an axis of `size` steps if given; return them as host int64."""
    given = _as_vector(counts, "counts")
    if given.is_floating_point() and len(given):
        raise LengthError(
            f"Expected counts (integers) but got floats, {_preview(given)}, which look like "
            f"relative lengths. {_RELATIVE_REMEDY}"
        )
    host = given.to("cpu", torch.int64)
    if torch.compiler.is_compiling():
        return host
    values = host.tolist()
    if values and (min(values) < 0 or (size is not None and max(values) > size)):
        item = values.index(min(values) if min(values) < 0 else max(values))
        span = "of 0 or more" if size is None else f"from 0 to {size}, the size of the time axis"
        raise LengthError(
            f"Expected counts {span}, but item {item} has {values[item]}. Check that the counts "
            "belong to this tensor and that time_dim names its time axis."
        )
    return host


def length_to_mask(
    length: Lengths,
    max_len: int | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """Turn counts (not relative lengths) into a batch × `max_len` mask, 1 where a step is real.

    As in SpeechBrain, fractional counts round up, and dtype and device follow `length`.

    >>> length_to_mask(torch.tensor([3, 1])).tolist()
    [[1, 1, 1], [1, 0, 0]]

    Args:
        length: The counts.
        max_len: The mask's width; by default the largest count.
        dtype: The mask's type.
        device: The mask's device.

    Returns:
        The mask.

    Raises:
        LengthError: If `length` looks like relative lengths.
    """
    counts = _as_vector(length, "counts")
    if counts.is_floating_point() and len(counts):
        longest = float(counts.max())
        if not counts.isfinite().all():
            raise LengthError(f"Expected counts but got NaN or inf: {_preview(counts)}.")
        if 0 < longest <= 1 and max_len != 1:
            raise LengthError(
                f"length_to_mask takes counts, but {_preview(counts)} look like relative lengths. "
                "Pass to_counts(lengths, size), or use PaddedData(data, lengths).mask()."
            )
    if max_len is None:
        max_len = max(int(counts.max()), 0) if len(counts) else 0
    whole = counts.ceil().long() if counts.is_floating_point() else counts
    mask = torch.arange(max_len, device=counts.device) < whole[:, None]
    return mask.to(device or counts.device, dtype or counts.dtype)


def _as_vector(values: Lengths, kind: str) -> Tensor:
    if not isinstance(values, Tensor):
        try:
            typed = torch.as_tensor(values, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise LengthError(
                f"Expected {kind} as a tensor or a list of numbers, got {type(values).__name__}."
            ) from error
        # Python floats are doubles, and the default dtype may be a half type.
        exact = typed.is_floating_point() and isinstance(values, list | tuple)
        values = torch.tensor(values, dtype=torch.float64, device="cpu") if exact else typed
    if values.ndim != 1 or values.dtype == torch.bool or values.is_complex():
        raise LengthError(
            f"Expected {kind} with one number for each utterance, but got a {values.dtype} tensor "
            f"of shape {tuple(values.shape)}. For a mask, pass the counts mask.sum(1)."
        )
    return values


def _check_range(lengths: Tensor) -> None:
    for item, value in enumerate(lengths.tolist()):
        if not -_SLACK <= value <= 1 + _SLACK:
            remedy = _COUNTS_REMEDY if value > 1 else "Check how the lengths were computed."
            raise LengthError(
                f"Expected relative lengths from 0 to 1, but item {item} has {value:g}. {remedy}"
            )


def _check_precision(lengths: Tensor, dtype: torch.dtype, size: int) -> None:
    if size <= _EXACT_UP_TO.get(dtype, size):
        return
    problem = (
        f"Relative lengths in {dtype} cannot identify a count on an axis of {size} steps "
        f"(the limit is {_EXACT_UP_TO[dtype]})."
    )
    if dtype != torch.float32:
        raise LengthError(f"{problem} Keep them in float32, or keep counts in a PaddedData.")
    if ((lengths > 0) & (lengths < 1)).any():
        warnings.warn(
            f"{problem} Counts may be off by {size // 2**24 + 1}; pass float64 or counts.",
            stacklevel=3,
        )


def _preview(values: Tensor) -> str:
    shown = ", ".join(f"{value:.6g}" for value in values[:4].tolist())
    return f"[{shown}{', ...' if len(values) > 4 else ''}]"
