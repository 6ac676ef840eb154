"""For each of torch's operators, which elements of its input reach which of its output.

A *mark* is a tensor with a value's shape. It holds the highest number among the input steps that
each element depends on, and zero where it depends on none. A rule turns an operator's input marks
into its output's. The rules read structure, and of values only those that no input can change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

# A constant this low, added to attention scores, is a mask.
_MASKED = -1e4
_BLOCK = 2**24
_POSITIONS = ("indices", "index", "mask", "condition", "lengths")


@dataclass
class OperatorCall:
    """One call of an operator, after it ran: its arguments by name, and its first result."""

    name: str
    function: Any
    given: dict[str, Any]
    result: Tensor
    marks: Callable[[Tensor], Tensor]

    def mark(self, *names: str) -> Tensor:
        """The marks of the argument that has one of these names."""
        return self.marks(next(self.given[name] for name in names if name in self.given))

    def live(self, name: str) -> Tensor:
        """False where an argument is zero whatever the input."""
        return (self.given[name] != 0) | (self.mark(name) > 0)

    def unmasked(self, name: str, sign: int = 1) -> Tensor | bool:
        """False where an argument that is added is a mask whatever the input."""
        value = self.given[name]
        return not value.is_floating_point() or (sign * value > _MASKED) | (self.mark(name) > 0)

    def tensors(self) -> list[Tensor]:
        values = [v if isinstance(v, list | tuple) else [v] for v in self.given.values()]
        return [each for value in values for each in value if isinstance(each, Tensor)]


def pointwise(op: OperatorCall) -> Tensor:
    marks = reduce(torch.maximum, [op.marks(each).to(op.result.device) for each in op.tensors()])
    for name in ("self", "other"):
        if isinstance(op.given.get(name), Tensor) and op.name in ("mul", "add", "sub"):
            sign = -1 if (op.name, name) == ("sub", "other") else 1
            marks = marks * (op.live(name) if op.name == "mul" else op.unmasked(name, sign))
    return marks


def moved(op: OperatorCall) -> Tensor | None:
    """An operator that only moves elements moves their marks too."""
    positions = [op.given[name] for name in _POSITIONS if name in op.given]
    positions = [p for each in positions for p in (each if isinstance(each, list) else [each])]
    if any(each is not None and op.marks(each).any() for each in positions):
        return pointwise(op) if op.name in ("where", "masked_fill") else _looked_up(op, positions)
    if op.given.get("accumulate") or "reduce" in op.given:
        return _added_up(op) if "indices" in op.given else None

    def marked(name: str, value: Any) -> Any:
        if name in _POSITIONS:
            return value
        if isinstance(value, list | tuple):
            return [marked(name, each) for each in value]
        if isinstance(value, Tensor):
            return op.marks(value).clone()
        return 0 if name == "value" else value

    marks = op.function(**{name: marked(name, value) for name, value in op.given.items()})
    return marks[0] if isinstance(marks, tuple) else marks


def _looked_up(op: OperatorCall, positions: list[Any]) -> Tensor | None:
    """Rows of a constant table, such as a codebook, chosen by the input."""
    table = op.tensors()[0]
    is_lookup = op.name in ("embedding", "index", "index_select") and not op.given.get("dim")
    if not is_lookup or len(positions) > 1 or op.marks(table).any():
        return None
    chosen = op.marks(positions[0])
    return None if positions[0].dtype == torch.bool else chosen[(..., *[None] * (table.ndim - 1))]


def _added_up(op: OperatorCall) -> Tensor:
    places = torch.arange(op.result.numel(), device=op.result.device).view(op.result.shape)
    places = torch.ops.aten.index(places, op.given["indices"])
    added = op.mark("values").expand(places.shape).flatten()
    total = op.mark("self").flatten().scatter_reduce(0, places.flatten(), added, "amax")
    return total.view(op.result.shape)


def _across(op: OperatorCall, axes: Sequence[int]) -> Tensor:
    marks = op.mark("self", "input")
    axes = [axis % max(marks.ndim, 1) for axis in axes] or list(range(marks.ndim))
    return marks.amax(axes, keepdim=op.result.ndim == marks.ndim)


def reduced(op: OperatorCall) -> Tensor:
    if "other" in op.given:  # the minimum or maximum of two
        return pointwise(op)
    axes = op.given.get("dim")
    return _across(op, [axes] if isinstance(axes, int) else axes or [])


def softmax(op: OperatorCall) -> Tensor:
    return reduced(op) * ((op.mark("self") > 0) | (op.result != 0))


def cumulative(op: OperatorCall) -> Tensor:
    return op.mark("self").cummax(op.given["dim"]).values


def normalised(op: OperatorCall) -> Tensor | None:
    marks = op.mark("input")
    if any(op.marks(each).any() for each in op.tensors()[1:]):
        return None
    if "normalized_shape" in op.given:
        return _across(op, range(-len(op.given["normalized_shape"]), 0))
    if "group" in op.given:
        groups = marks.reshape(len(marks), op.given["group"], -1)
        return groups.amax(2, keepdim=True).expand_as(groups).reshape(marks.shape)
    return _across(op, [0, *range(2, marks.ndim)]) if op.given.get("training") else marks


def product(op: OperatorCall) -> Tensor:
    *added, first, second = [name for name, v in op.given.items() if isinstance(v, Tensor)]
    left = _masked_max(op.mark(first), op.live(second))
    right = _masked_max(op.mark(second).mT, op.live(first).mT).mT
    marks = torch.maximum(left, right)
    for name in added:
        marks = torch.maximum(marks, op.mark(name)) * op.unmasked(name)
    return marks


def _masked_max(marks: Tensor, live: Tensor) -> Tensor:
    """As a matrix product, but the highest mark among the terms whose factor is not zero."""
    highest = marks.amax(-1, keepdim=True)
    if not highest.any() or live.all():
        return highest
    if (marks.amin(-1, keepdim=True) == highest).all():
        return highest * live.any(-2, keepdim=True)
    if (marks == marks[..., :1, :]).all():
        marks = marks[..., :1, :]
    if (live == live[..., :1]).all():
        live = live[..., :1]
    rows = max(_BLOCK // (marks[..., 0, :].numel() * live.shape[-1]), 1)
    blocks = [(part[..., None] * live[..., None, :, :]).amax(-2) for part in marks.split(rows, -2)]
    return torch.cat(blocks, -2)


def _each(values: Any, rank: int) -> list[int]:
    return list(values) * (rank // len(values))


def _windows(
    marks: Tensor, sizes: Sequence[int], kernel: Sequence[int], *spacing: Sequence[int]
) -> Tensor:
    """… × positions × taps. `spacing` is the stride, the left padding and the dilation."""
    rank, first = len(kernel), marks.ndim - len(kernel)
    for axis, (size, taps, stride, left, gap) in enumerate(
        zip(sizes, kernel, *(_each(each, rank) for each in spacing), strict=True), first
    ):
        width = gap * (taps - 1) + 1
        right = (size - 1) * stride + width - left - marks.shape[axis]
        marks = pad(marks, [0, 0] * (marks.ndim - 1 - axis) + [left, right])
        marks = marks.unfold(axis, width, stride)[..., ::gap]
    return marks.flatten(-rank).flatten(first, -2)


def convolved(op: OperatorCall) -> Tensor | None:
    given, marks, groups = op.given, op.mark("input"), op.given["groups"]
    if any(op.marks(each).any() for each in op.tensors()[1:]):
        return None
    kernel, sizes = given["weight"].shape[2:], op.result.shape[2:]
    stride, left, gap = (
        _each(given[key], len(kernel)) for key in ("stride", "padding", "dilation")
    )
    marks = marks.unflatten(1, (groups, -1)).amax(2)
    live = (given["weight"] != 0).flatten(2).unflatten(0, (groups, -1))
    if given["transposed"]:  # an ordinary one, on an input with gaps and with the kernel reversed
        spread = [(size - 1) * step + 1 for size, step in zip(marks.shape[2:], stride, strict=True)]
        dense, marks = marks, marks.new_zeros(*marks.shape[:2], *spread)
        marks[(..., *[slice(None, None, step) for step in stride])] = dense
        left = [d * (k - 1) - p for k, p, d in zip(kernel, left, gap, strict=True)]
        stride, live = [1], live.transpose(1, 2).flip(-1)
    reached = _masked_max(_windows(marks, sizes, kernel, stride, left, gap), live.any(2).mT).mT
    return reached.expand(-1, -1, live.shape[1], sizes.numel()).reshape(op.result.shape)


def pooled(op: OperatorCall) -> Tensor:
    given, rank = op.given, 3 if "3d" in op.name else 2
    kernel = _each(given["kernel_size"], rank)
    spacing = given.get("stride") or kernel, given.get("padding") or [0], given.get("dilation", [1])
    windows = _windows(op.mark("self"), op.result.shape[-rank:], kernel, *spacing)
    return windows.amax(-1).view(op.result.shape)


def recurrent(marks: Tensor, axis: int, is_two_way: bool) -> Tensor:
    """The marks of a recurrent layer's states, for an input with features last."""
    marks = marks.amax(-1, keepdim=True)
    return marks.amax(axis, keepdim=True) if is_two_way else marks.cummax(axis).values


Rule = Callable[[OperatorCall], Tensor | None]
_NAMES: dict[Rule, str] = {
    lambda op: op.mark("self"): "clone _to_copy lift_fresh_copy",
    lambda op: op.mark("src"): "copy",
    lambda op: op.result.new_zeros((), dtype=torch.float32): (
        "zero empty_like zeros_like ones_like full_like rand_like randn_like randint_like "
        "new_empty new_empty_strided new_zeros new_ones new_full uniform normal"
    ),
    pointwise: "complex polar _prelu_kernel floor_divide log_sigmoid_forward bucketize",
    moved: (
        "cat stack flip roll repeat tril triu where masked_fill fill constant_pad_nd embedding "
        "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d im2col index "
        "_unsafe_index index_select gather scatter index_copy index_put _unsafe_index_put "
        "upsample_nearest1d upsample_nearest2d _upsample_nearest_exact1d pixel_shuffle "
        "_pack_padded_sequence"
    ),
    reduced: (
        "sum nansum mean prod max min amax amin aminmax argmax argmin any all var std var_mean "
        "std_mean median logsumexp linalg_vector_norm norm sort topk _fft_r2c _fft_c2r _fft_c2c"
    ),
    softmax: "_softmax _safe_softmax _log_softmax",
    cumulative: "cumsum cumprod cummax cummin logcumsumexp",
    normalised: (
        "native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm _fused_rms_norm"
    ),
    product: "mm bmm addmm baddbmm",
    convolved: "convolution _convolution",
    pooled: "avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices",
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
# These may join all of time in one go. The others reach only as far as their arguments say.
JOINING = (reduced, softmax, cumulative, normalised, product)
