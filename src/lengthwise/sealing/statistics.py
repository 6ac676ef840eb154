"""Repairs for operations that sum over time: norms, reductions and softmax."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lengthwise.nn import functional as masked
from lengthwise.sealing.operation import Extent, Operation, Repair, Unrepairable

_DIM_NAMES = ("dim", "axis")
# Where `dim` stands, for the functions that do not have it second.
_DIM_POSITION = dict.fromkeys(("norm", "linalg_vector_norm", "linalg_norm", "normalize"), 2)
_DIM_POSITION |= dict.fromkeys(("topk", "kthvalue", "quantile", "nanquantile"), 2)
_TALLIES = ("sum", "any", "all", "count_nonzero")
_TAKES_NO_WHOLE = ("softmax", "log_softmax", "normalize", "argmax", "argmin", "median")


def norm(operation: Operation, function: Callable[..., Tensor]) -> Any:
    if operation.name == "batch_norm" and not operation.get(5, "training", default=False):
        return operation.run()
    extent = operation.extent()
    if extent is None or not extent.padded():
        return operation.run()
    # Only the rank of this tensor matters, and a folded one had an axis more.
    mask = extent.mask(operation.input[None] if extent.folded else operation.input, extent.padded())
    mask = mask.flatten(0, 1) if extent.folded else mask
    return function(*operation.args, **operation.kwargs, mask=mask)


def layer_norm(operation: Operation) -> Any:
    tensor, extent = operation.input, operation.extent()
    dims = range(tensor.ndim - len(operation.get(1, "normalized_shape")), tensor.ndim)
    if extent is None or not extent.padded(dims):
        return operation.run()
    mask, eps = extent.mask(tensor, extent.padded(dims)), operation.get(4, "eps", default=1e-5)
    return masked.standardise(tensor, mask, dims, eps=eps)


def _reduced_axes(operation: Operation) -> tuple[Extent, list[int]] | None:
    """The input's extent and the axes reduced, if the reduction needs a repair."""
    tensor = operation.input
    position = _DIM_POSITION.get(operation.name, 1)
    dim = operation.get(position, *_DIM_NAMES)
    if not isinstance(tensor, Tensor):
        return None
    # Other types are tallied only where they cannot be the model's own masks.
    is_tally = operation.name in _TALLIES and dim is not None and not operation.module_has_lengths
    if not (tensor.is_floating_point() or tensor.is_complex() or is_tally):
        return None
    if isinstance(dim, Tensor) or (extent := operation.extent()) is None:
        return None
    if dim is None or isinstance(dim, bool):
        if operation.name in _TAKES_NO_WHOLE:
            return None
        # With the time axis lost it stays unrepaired. Often it is a side loss that does no harm.
        operation.spans_batch = bool(extent.counts or extent.lost)
        if extent.lost:
            return None
        if operation.whole_by_utterance and extent.counts and tensor.ndim > 1:
            return extent, _keep_utterances_apart(operation, extent, position)
        dim = range(tensor.ndim)
    dims = [axis % tensor.ndim for axis in ([dim] if isinstance(dim, int) else dim)]
    return (extent, dims) if extent.padded(dims) else None


def _keep_utterances_apart(operation: Operation, extent: Extent, position: int) -> list[int]:
    """`x / x.max()` means each utterance's own maximum alone, so make it mean that in a batch."""
    dims = [axis for axis in range(operation.input.ndim) if axis != extent.batch_dim]
    if operation.name in ("max", "min"):
        operation.function = getattr(torch, f"a{operation.name}")
    if isinstance(unbiased := operation.get(position), bool):
        operation.kwargs = {**operation.kwargs, "unbiased": unbiased}
    operation.args = operation.args[:position]
    operation.kwargs = {**operation.kwargs, "dim": dims, "keepdim": True}
    return dims


def neutral(operation: Operation, sign: int) -> Any:
    """Put in the padding what the reduction ignores: zero, or the lowest or highest value."""
    found = _reduced_axes(operation)
    if found is None:
        return operation.run()
    extent, dims = found
    value = 1 if operation.name == "all" else sign and sign * torch.finfo(operation.input.dtype).max
    return operation.run(extent.filled(operation.input, dims, value))


def maximum(operation: Operation) -> Any:
    caller = operation.caller
    if caller is None or caller.f_code.co_name != "amplitude_to_DB":
        return neutral(operation, -1)
    # torchaudio takes a batch of spectrograms for the channels of one, with one decibel floor.
    decibels, extent = operation.input, operation.extent()
    if extent is None or decibels.ndim != 4:
        return operation.run()
    dims = [axis for axis in range(1, 4) if axis != extent.batch_dim]
    peak = extent.filled(decibels, dims, -torch.inf).amax(dims, keepdim=True)
    return torch.maximum(decibels, peak - caller.f_locals["top_db"])


def mean(operation: Operation) -> Any:
    found = _reduced_axes(operation)
    if found is None or not found[0].padded(found[1]):
        return operation.run()
    (extent, dims), tensor = found, operation.input
    mask = extent.mask(tensor, extent.padded(dims))
    real = (
        mask.sum(dims, keepdim=True)
        .clamp(min=1)
        .to(torch.promote_types(tensor.real.dtype, torch.float32))
    )
    real = real / math.prod([mask.shape[axis] for axis in dims])
    diluted = operation.run(torch.where(mask, tensor, 0))
    return (diluted / (real if diluted.ndim == real.ndim else real.squeeze(dims))).to(diluted.dtype)


def variance(operation: Operation) -> Any:
    found = _reduced_axes(operation)
    if found is None or not found[0].padded(found[1]):
        return operation.run()
    (extent, dims), tensor = found, operation.input
    flags = [value for value in operation.args[1:3] if isinstance(value, bool)]
    unbiased = flags[0] if flags else operation.kwargs.get("unbiased", True)
    correction = operation.kwargs.get("correction")
    stats = masked.moments(tensor, extent.mask(tensor, extent.padded(dims)), dims)
    freedom = stats.count - (int(unbiased) if correction is None else correction)
    result = stats.variance * stats.count / freedom
    if operation.name.startswith("std"):
        # torch gives a deviation of 0 a gradient of 0, where a plain root gives it inf.
        result = torch.where(result == 0, 0, torch.where(result == 0, 1, result).sqrt())
    parts = [part.to(tensor.dtype) for part in (result, stats.mean)]
    if not operation.get(3, "keepdim", "keepdims", default=False):
        parts = [part.squeeze(dims) for part in parts]
    return tuple(parts) if operation.name.endswith("_mean") else parts[0]


def ranked(operation: Operation) -> Any:
    found = _reduced_axes(operation)
    if found is None or found[0].batch_dim in found[1]:
        return operation.run()
    return operation.run_alone(found[0])


def by_rank(operation: Operation) -> Any:
    """Padding changes these only if its values happen to rank high, which a check may not see."""
    if operation.input.is_floating_point() and (extent := operation.extent()):
        default = None if "quantile" in operation.name or operation.name in _WHOLE else -1
        dim = operation.get(_DIM_POSITION.get(operation.name, 1), "dim", default=default)
        if extent.padded(None if dim is None else [dim % operation.input.ndim]):
            raise Unrepairable(f"it ranks its frames with {operation.name}, padding and all")
    return operation.run()


_WHOLE = ("aminmax", "nanmedian")
_BY_RANK = ("sort", "argsort", "topk", "kthvalue", "quantile", "nanquantile", "mode", *_WHOLE)
_SUMS = (*_TALLIES, "nansum", "norm", "linalg_vector_norm", "linalg_norm", "normalize")
_PEAKS = ("amax", "argmax", "logsumexp", "softmax", "log_softmax")

REPAIRS: dict[str, Repair] = {
    "batch_norm": partial(norm, function=masked.batch_norm),
    "group_norm": partial(norm, function=masked.group_norm),
    "instance_norm": partial(norm, function=masked.instance_norm),
    "layer_norm": layer_norm,
    **dict.fromkeys(_SUMS, partial(neutral, sign=0)),
    **dict.fromkeys(_PEAKS, partial(neutral, sign=-1)),
    **dict.fromkeys(("min", "amin", "argmin"), partial(neutral, sign=1)),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), variance),
    **dict.fromkeys(_BY_RANK, by_rank),
    "max": maximum,
    "mean": mean,
    "median": ranked,
}
