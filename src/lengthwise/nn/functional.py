"""Masked statistics and per-utterance edges, on plain tensors. Internal.

A `mask` is boolean, true where real, and has as many axes as the data, with size 1 on those it
does not tell apart. Whatever lies outside it, NaN included, reaches no value and no gradient.
Half-precision data is summed in float32. The norms leave finite values in the padding, not zeros.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from lengthwise.padded.padding import edge_sources
from lengthwise.padded.tensors import at_least_float32

_TRACKER = ModuleTracker()
_LONGEST_NORM = 8192


class Moments(NamedTuple):
    """How many real values there are, their mean and their biased variance. Axes are kept."""

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    variance: Tensor


def moments(x: Tensor, mask: Tensor, dims: Sequence[int]) -> Moments:
    """The moments of the real values along `dims`; zeros where there is none."""
    _, origin, about_origin = _centre(x, mask, dims)
    return about_origin._replace(mean=origin + about_origin.mean)


def merge(parts: Moments) -> Moments:
    """Combine moments that are stacked on axis 0 into those of all their values."""
    count = parts.count.sum(0)
    share = parts.count / count.clamp(min=1)
    mean = (share * parts.mean).sum(0)
    return Moments(count, mean, (share * (parts.variance + (parts.mean - mean).square())).sum(0))


def across_ranks(local: Moments, group: Any = None) -> Moments:
    """The moments of every rank's values, in one collective that gradients pass through."""
    own = torch.stack(torch.broadcast_tensors(*local))
    return merge(Moments(*_Gather.apply(own, group).unbind(1)))


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_recomputing() -> bool:
    """Whether gradient checkpointing is running this forward pass for the second time."""
    return not torch.compiler.is_compiling() and _TRACKER.is_bw


def standardise(
    x: Tensor,
    mask: Tensor,
    dims: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give the real values along `dims` mean 0 and variance 1; `weight` and `bias` broadcast."""
    centred, _, stats = _centre(x, mask, dims)
    return _rescale(centred, stats.mean, stats.variance, weight, bias, eps).to(x.dtype)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    mask: Tensor,
) -> Tensor:
    """`torch.nn.functional.group_norm` over real values only."""
    grouped = input.unflatten(1, (num_groups, -1))
    mask = mask.unflatten(1, (num_groups if mask.shape[1] > 1 else 1, -1))
    shape = (num_groups, -1, *[1] * (input.ndim - 2))
    weight, bias = _shaped(weight, shape), _shaped(bias, shape)
    return standardise(grouped, mask, range(2, grouped.ndim), weight, bias, eps).flatten(1, 2)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
    *,
    mask: Tensor,
    sync: bool = False,
    group: Any = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm` over real values only; with `sync`, those of all ranks."""
    shape = (-1, *[1] * (input.ndim - 2))
    weight, bias = _shaped(weight, shape), _shaped(bias, shape)
    if not training:
        if running_mean is None or running_var is None:
            raise ValueError("Normalising without the input's statistics needs running ones.")
        centred = at_least_float32(torch.where(mask, input, 0)) - running_mean.view(shape)
        variance = at_least_float32(running_var).view(shape)
        return _rescale(centred, 0, variance, weight, bias, eps).to(input.dtype)
    centred, origin, stats = _centre(input, mask, [0, *range(2, input.ndim)])
    offset = stats.mean
    stats = stats._replace(mean=origin + offset)
    if sync:
        stats = across_ranks(stats, group)
        offset = stats.mean - origin
    _track(running_mean, running_var, stats, momentum)
    return _rescale(centred, offset, stats.variance, weight, bias, eps).to(input.dtype)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    mask: Tensor,
) -> Tensor:
    """`torch.nn.functional.instance_norm` over real values only."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps, mask=mask)
    shape = (-1, *[1] * (input.ndim - 2))
    centred, origin, stats = _centre(input, mask, range(2, input.ndim))
    _track(running_mean, running_var, stats._replace(mean=origin + stats.mean), momentum)
    weight, bias = _shaped(weight, shape), _shaped(bias, shape)
    return _rescale(centred, stats.mean, stats.variance, weight, bias, eps).to(input.dtype)


def pad_edges(
    x: Tensor,
    counts: Tensor,
    left: int,
    right: int,
    mode: str,
    dim: int = -1,
    *,
    clear: bool = True,
) -> Tensor:
    """Pad each utterance at its own two ends, as `torch.nn.functional.pad` would pad it alone.

    The axis grows by `left + right`, and holds zeros from `left + counts + right` on. `mode` is
    "constant" (zeros), "reflect", "replicate", "circular" or "symmetric" (a reflection that
    repeats the end step). Utterances shorter than the amounts are reflected again and again.
    Counts on the CPU are faster than counts on the device. Without `clear`, the old padding may
    remain in place of those zeros.
    """
    dim %= x.ndim
    shortest = _shortest(counts)
    unpadded = dim == x.ndim - 1 and shortest == x.shape[dim] > max(left, right)
    if unpadded and x.ndim <= 3 and mode in ("constant", "reflect", "replicate"):
        return torch.nn.functional.pad(x, (left, right), mode)
    out = torch.nn.functional.pad(x, [0, 0] * (x.ndim - 1 - dim) + [left, right])
    if clear or mode == "constant":
        clear_(out, counts + left, dim)
    if mode == "constant" or x.shape[dim] == 0 or left + right == 0:
        return out
    ends = counts.to(x.device, non_blocking=x.is_cuda)[:, None]
    steps = torch.arange(-left, right, device=x.device)
    steps = steps + ends * (steps >= 0)
    if mode == "symmetric":
        cycle = steps % (2 * ends).clamp(min=1)
        sources = torch.minimum(cycle, 2 * ends - 1 - cycle).clamp(min=0)
    else:
        sources = edge_sources(steps, ends, mode)
    edges = x.gather(dim, expand_over(sources, x, dim))
    if shortest == 0:
        edges = torch.where(expand_over(ends > 0, x, dim), edges, 0)
    return out.scatter_(dim, expand_over(steps + left, x, dim), edges)


def clear_(x: Tensor, counts: Tensor, dim: int, value: float = 0) -> Tensor:
    """Overwrite the steps from `counts` on in place, visiting none that is real in all rows."""
    first, width = _shortest(counts), x.shape[dim]
    if first >= width:
        return x
    steps = torch.arange(first, width, device=x.device)
    padding = steps >= counts.to(x.device, non_blocking=x.is_cuda)[:, None]
    tail = x.narrow(dim, first, width - first) if first else x
    tail.masked_fill_(expand_over(padding, x, dim), value)
    return x


def reverse(x: Tensor, counts: Tensor, dim: int = 1) -> Tensor:
    """Reverse the first `counts` steps of each utterance; the padding stays where it is."""
    steps = torch.arange(x.shape[dim], device=x.device)
    ends = counts.to(x.device, non_blocking=x.is_cuda)[:, None]
    return x.gather(dim, expand_over(torch.where(steps < ends, ends - 1 - steps, steps), x, dim))


def expand_over(table: Tensor, x: Tensor, dim: int) -> Tensor:
    """Expand a batch × steps table over the other axes of `x`, with the steps on `dim`."""
    shape, sizes = [1] * x.ndim, list(x.shape)
    shape[0], shape[dim] = table.shape
    sizes[dim] = table.shape[1]
    return table.view(shape).expand(sizes)


def _shortest(counts: Tensor) -> int:
    """The least count, or 0 where reading it would wait for a device or tie a graph to it."""
    if torch.compiler.is_compiling() or not counts.is_cpu:
        return 0
    return min(counts.tolist(), default=0)


def _centre(x: Tensor, mask: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor, Moments]:
    """A new tensor of the real values less an origin, that origin, and the moments about it.

    The origin is a first estimate of the mean. Measuring what is left of the mean afterwards
    cancels its rounding error, which dividing by the deviation of a constant would magnify.
    """
    dims = list(dims)
    centred = at_least_float32(torch.where(mask, x, 0))
    weights = mask.to(centred.dtype)
    repeats = math.prod([x.shape[dim] for dim in dims if mask.shape[dim] == 1])
    count = (mask.sum(dims, keepdim=True) * repeats).to(centred.dtype)
    divisor = count.clamp(min=1)
    origin = centred.detach().sum(dims, keepdim=True) / divisor
    centred.addcmul_(origin, weights, value=-1)
    mean = centred.sum(dims, keepdim=True) / divisor
    variance = (_sum_of_squares(centred, dims) / divisor - mean.square()).clamp(min=0)
    return centred, origin, Moments(count, mean, variance)


def _sum_of_squares(x: Tensor, dims: list[int]) -> Tensor:
    is_plain = torch.compiler.is_compiling() or x.requires_grad
    if is_plain or x.stride(-1) != 1 or x.ndim - 1 not in dims or not x.numel():
        return x.square().sum(dims, keepdim=True)
    # A norm needs no copy of the data, but loses digits on long rows, so it gets them in pieces.
    norms = [torch.linalg.vector_norm(piece, dim=-1) for piece in x.split(_LONGEST_NORM, -1)]
    return torch.stack(norms, -1).square().sum(dims, keepdim=True)


def _rescale(
    centred: Tensor,
    mean: Tensor | float,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """Normalise in one pass; `centred` is overwritten unless a gradient needs it."""
    scale = (variance + eps).rsqrt()
    if weight is not None:
        scale = scale * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    if centred.requires_grad or shift.requires_grad or torch.compiler.is_compiling():
        return torch.addcmul(shift, centred, scale)
    return centred.mul_(scale).add_(shift)


def _track(
    running_mean: Tensor | None,
    running_var: Tensor | None,
    stats: Moments,
    momentum: float | Tensor,
) -> None:
    if running_mean is None or running_var is None or is_recomputing():
        return
    with torch.no_grad():
        unbiased = stats.variance * stats.count / (stats.count - 1).clamp(min=1)
        present = (stats.count > 0).to(unbiased.dtype).expand_as(unbiased)
        rows = present.sum(0).flatten()
        for running, value in ((running_mean, stats.mean), (running_var, unbiased)):
            average = (value * present).sum(0).flatten() / rows.clamp(min=1)
            running.copy_(running + (average - running) * momentum * (rows > 0))


def _shaped(parameter: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    return None if parameter is None else parameter.view(*shape)


class _Gather(torch.autograd.Function):
    """Stacks every rank's tensor, with `all_reduce`, the one collective that all backends have."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group = group
        stacked = own.new_zeros(dist.get_world_size(group), *own.shape)
        stacked[dist.get_rank(group)] = own
        dist.all_reduce(stacked, group=group)
        return stacked

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total[dist.get_rank(ctx.group)], None
