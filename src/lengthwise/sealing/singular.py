"""Repairs for functions that are infinite at zero, or infinitely steep.

No real frame reads the inf or NaN that they make of padding. The weights of the next layer do:
their gradient sums over all frames, and 0 × NaN is NaN.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lengthwise.sealing.operation import Operation, Repair


def away_from_zero(operation: Operation, position: int) -> Any:
    if torch.is_grad_enabled() and position < len(operation.args):
        tensor = operation.args[position]
        if isinstance(tensor, Tensor) and tensor.ndim > 1 and tensor.is_floating_point():
            extent = operation.locate(position, tensor)
            if extent is not None:
                operation.set(position, "", extent.filled(tensor, extent.counts, 1))
    return operation.run()


def power(operation: Operation) -> Any:
    exponent = operation.get(1, "exponent")
    is_root = isinstance(exponent, int | float) and exponent < 1
    return away_from_zero(operation, 0) if is_root else operation.run()


_OF_FIRST = ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal", "hypot", "atan2")
_OF_SECOND = ("div", "divide", "true_divide", "__truediv__", "xlogy")

REPAIRS: dict[str, Repair] = {
    **dict.fromkeys((*_OF_FIRST, "__rdiv__", "__rtruediv__"), partial(away_from_zero, position=0)),
    **dict.fromkeys(_OF_SECOND, partial(away_from_zero, position=1)),
    **dict.fromkeys(("pow", "__pow__"), power),
}
