"""Keeping signal processing and statistics out of half precision."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lengthwise.torch_private import CastControl, constant_when_compiled

_HALF = (torch.float16, torch.bfloat16)


class Layer(CastControl):
    """A layer that never reads padding, and whose buffers no cast takes below float32."""

    ignores_padding = True

    def _register_constant(self, name: str, value: Tensor) -> None:
        """Keep a table that follows from the options, and so stays out of checkpoints."""
        device = torch.get_default_device()
        # No checkpoint would fill in a table that was left on the meta device.
        table = value.to("cpu" if device.type == "meta" else device, torch.float32)
        self.register_buffer(name, table.contiguous(), persistent=False)

    def _adjust_cast(self, cast: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        kept = list(self.buffers())

        def convert(tensor: Tensor) -> Tensor:
            result = cast(tensor)
            if result.dtype in _HALF and any(tensor is buffer for buffer in kept):
                return tensor.to(result.device, torch.float32)
            return result

        return convert


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def exact_product(x: Tensor, table: Tensor) -> Tensor:
    """`x @ table`, in float64 where TF32 is on: its rounding shows as decibels in quiet bands."""
    dtype = torch.float64 if x.is_cuda and _has_tf32() else x.dtype
    return (x.to(dtype) @ table.to(dtype)).to(x.dtype)


@constant_when_compiled
def _has_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def building_tables() -> Iterator[None]:
    """Have torchaudio build a table in float64 on the CPU, whatever the defaults are."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("cpu"):
            yield
    finally:
        torch.set_default_dtype(before)
