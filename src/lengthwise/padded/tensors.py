"""Small changes of dtype, layout and width that layers and losses share."""

import torch
from torch import Tensor, nn

from lengthwise.padded.data import PaddedData
from lengthwise.torch_private import is_exporting


def at_least_float32(x: Tensor) -> Tensor:
    """`x` itself if it has float32's precision or more, and otherwise in float32."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x if dtype == x.dtype else x.to(dtype)


def time_at(padded: PaddedData, axis: int) -> PaddedData:
    """The same data with time moved to `axis`."""
    if padded.time_dim == axis:
        return padded
    return padded.with_data(padded.data.movedim(padded.time_dim, axis), time_dim=axis)


def resized(x: Tensor, width: int, dim: int = 1) -> Tensor:
    """`x` cut or zero-padded to `width` steps along `dim`."""
    missing = width - x.shape[dim]
    if not is_exporting() and missing <= 0:
        return x.narrow(dim, 0, width) if missing else x
    return nn.functional.pad(x, [0, 0] * (x.ndim - 1 - dim % x.ndim) + [0, missing])
