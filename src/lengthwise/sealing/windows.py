"""Repairs for operations that look past an utterance's end: convolutions, pools and pads."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lengthwise.nn.functional import moments
from lengthwise.padded.padding import edge_sources
from lengthwise.sealing.operation import Extent, Operation, Repair
from lengthwise.tracking.recorder import CONVOLUTIONS

_RANKS = (1, 2, 3)
_COUNTS_TRIED = 20_000


def convolution(operation: Operation) -> Any:
    padding = operation.get(4, "padding", default=0)
    amounts = padding if isinstance(padding, tuple | list) else [padding]
    # With no padding of its own, a real output frame reads real input frames only.
    if "transpose" not in operation.name and all(amount in (0, "valid") for amount in amounts):
        return operation.run()
    return cleared(operation)


def cleared(operation: Operation) -> Any:
    extent = operation.extent()
    return operation.run(extent and extent.filled(operation.input, extent.padded()))


def max_pool(operation: Operation) -> Any:
    extent, output = operation.extent(), operation.output_extent()
    if extent is None or output is None or not extent.padded():
        return operation.run()
    result = operation.run(extent.filled(operation.input, extent.counts, -torch.inf))
    if isinstance(result, tuple):
        return output.filled(result[0], output.counts), *result[1:]
    return output.filled(result, output.counts)


def average_pool(operation: Operation) -> Any:
    ceil_mode = operation.get(4, "ceil_mode", default=False)
    counts_padding = operation.get(5, "count_include_pad", default=True)
    # Otherwise the last window's divisor depends on where the utterance ends.
    return cleared(operation) if counts_padding and not ceil_mode else alone(operation)


def alone(operation: Operation) -> Any:
    extent = operation.extent()
    return operation.run_alone(extent) if extent and extent.padded() else operation.run()


def adaptive_pool(operation: Operation) -> Any:
    """Down to one step, it is a mean or a maximum."""
    extent, size, rank = (
        operation.extent(),
        operation.get(1, "output_size"),
        int(operation.name[-2]),
    )
    is_whole = all(each == 1 for each in (size if isinstance(size, tuple | list) else [size]))
    if not (is_whole and extent and extent.padded()) or operation.get(2, "return_indices"):
        return alone(operation)
    tensor, dims = operation.input, list(range(-rank, 0))
    if "max" in operation.name:
        return extent.filled(tensor, extent.padded(), -torch.inf).amax(dims, keepdim=True)
    return moments(tensor, extent.mask(tensor, extent.padded()), dims).mean.to(tensor.dtype)


def interpolate(operation: Operation) -> Any:
    extent, output = operation.extent(), operation.output_extent()
    if extent is None or output is None or not (extent.padded() or output.padded()):
        return operation.run()
    size, rank = operation.get(1, "size"), operation.input.ndim - 2

    def resize(row: int) -> None:
        sizes = list(size) if isinstance(size, tuple | list) else [size] * rank
        for axis, counts in output.counts.items():
            sizes[axis - 2] = int(counts[row])
        operation.set(1, "size", sizes)

    return operation.run_alone(extent, None if size is None else resize)


def pad(operation: Operation) -> Any:
    tensor, extent, output = operation.input, operation.extent(), operation.output_extent()
    amounts: list[Any] = [n.item() if isinstance(n, Tensor) else n for n in operation.get(1, "pad")]
    mode = operation.get(2, "mode", default="constant")
    for pair in range(len(amounts) // 2):
        axis, (left, right) = tensor.ndim - 1 - pair, amounts[2 * pair : 2 * pair + 2]
        if extent is None or not extent.padded([axis]):
            continue
        if mode != "constant":
            tensor = _with_own_edges(tensor, extent, axis, left, right, mode)
            amounts[2 * pair : 2 * pair + 2] = 0, 0
        elif _reaches_past_end(extent, output, axis, left):
            tensor = extent.filled(tensor, [axis], operation.get(3, "value") or 0)
    operation.set(1, "pad", amounts)
    return operation.run(tensor)


def _reaches_past_end(extent: Extent, output: Extent | None, axis: int, left: int) -> bool:
    # Not read off the amount: padding up to a multiple may be 0 for the batch and more alone.
    if output is None or axis not in output.counts:
        return True
    if axis in extent.formulas:  # traced, it has to hold for all counts
        counts = np.arange(extent.least, extent.least + _COUNTS_TRIED)
        before, after = extent.formulas[axis](counts), output.formulas[axis](counts)
        return not isinstance(left, int) or bool((after > before + left).any())
    return bool((output.counts[axis] > extent.counts[axis] + left).any())


def _with_own_edges(
    tensor: Tensor, extent: Extent, axis: int, left: int, right: int, mode: str
) -> Tensor:
    steps = torch.arange(-left, tensor.shape[axis] + right, device=tensor.device)
    return extent.gathered(tensor, axis, edge_sources(steps, extent.steps(axis, tensor)[1], mode))


def stft(operation: Operation) -> Any:
    tensor, extent = operation.input, operation.extent()
    if extent is None or not extent.padded([1]) or not operation.get(5, "center", default=True):
        return operation.run()
    half, mode = operation.get(1, "n_fft") // 2, operation.get(6, "pad_mode", default="reflect")
    operation.set(5, "center", False)
    if mode == "constant":
        return operation.run(functional.pad(extent.filled(tensor, [1]), (half, half)))
    return operation.run(_with_own_edges(tensor, extent, 1, half, half, mode))


def istft(operation: Operation) -> Any:
    extent, output = operation.extent(), operation.output_extent()
    if extent is None or output is None or not output.padded():
        return operation.run()
    return operation.run_alone(
        extent, lambda row: operation.set(8, "length", int(output.counts[1][row]))
    )


REPAIRS: dict[str, Repair] = {
    **dict.fromkeys(CONVOLUTIONS, convolution),
    **{f"max_pool{rank}d{end}": max_pool for rank in _RANKS for end in ("", "_with_indices")},
    **{f"avg_pool{rank}d": average_pool for rank in _RANKS},
    **{f"lp_pool{rank}d": alone for rank in _RANKS},
    **{f"adaptive_{kind}_pool{rank}d": adaptive_pool for kind in ("avg", "max") for rank in _RANKS},
    "unfold": cleared,
    "interpolate": interpolate,
    "pad": pad,
    "stft": stft,
    "istft": istft,
}
