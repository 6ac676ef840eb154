"""Taking chance and the other ranks out of a forward pass.

A seed is not enough: the same seed gives an utterance other noise in a batch than alone. So
dropout passes everything, Gaussian noise is all but zero, and any other draw is a fixed quantile.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lengthwise.tracking.sites import _nesting

# A draw with more numbers than this for each utterance is noise, not a choice of rate or place.
_MOST_CHOICES = 16
# Past this, someone is drawing until two values differ, and must be let out of the loop.
_MOST_DRAWS = 10_000
_FAINT = 1e-12

_DROPOUTS = {
    f"{name}{suffix}"
    for name in ("dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout")
    for suffix in ("", "_", "1d", "2d", "3d")
}
_UNIFORM = {"rand", "rand_like", "uniform_", "randint", "randint_like", "random_"}
_GAUSSIAN = {"randn", "randn_like", "normal", "normal_"}
_DRAWS = {*_UNIFORM, *_GAUSSIAN, "bernoulli", "bernoulli_"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_DROPOUT_POSITION = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
_TAKES_COUNTS = {"sort", "_pack_padded_sequence", "ctc_loss"}
_SPECIAL = {*_DROPOUTS, *_DRAWS, *_RECURRENT, *_DROPOUT_POSITION, *_TAKES_COUNTS}
_LOOKS = {"__get__", "size", "dim", "__len__", "tolist"}
_HALVES = (torch.bfloat16, torch.float16)


class Steady(TorchFunctionMode):
    """Makes torch's random functions constant and its collectives local, and notes what it sees.

    Args:
        quantile: Where in its range each uniform draw falls.
        rows: The batch size.
        on_counts: Told the function's name, tensor and counts when torch itself is given counts.
        unused: Tensors by their `id`. Each is taken out as soon as something is computed from it.
    """

    def __init__(
        self,
        quantile: float,
        rows: int,
        on_counts: Callable[[str, Tensor, Any], None],
        unused: dict[int, Tensor],
    ) -> None:
        super().__init__()
        self.quantile, self.rows, self.on_counts = quantile, rows, on_counts
        self.unused = unused
        self.draws = 0
        self.halves: set[torch.dtype] = set()
        self._sorted: Any = None
        self._depth = _nesting.depth

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        # At another depth a Chain is probing a stage, and will keep what it finds.
        if name in _LOOKS or _nesting.depth != self._depth:
            return func(*args, **(kwargs or {}))
        if self.unused:
            for value in (*args, *(kwargs or {}).values()):
                for each in value if isinstance(value, tuple | list) else (value,):
                    self.unused.pop(id(each), None)
        if name in _SPECIAL:
            result = self._special(name, func, args, kwargs or {})
        elif getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
            return _local_collective(name, args)
        else:
            result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.dtype in _HALVES:
            self.halves.add(result.dtype)
        return result

    def _special(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if name in _RECURRENT:  # their only float is the dropout between layers
            args = tuple(0.0 if isinstance(each, float) else each for each in args)
        elif name in _DROPOUT_POSITION:
            at = _DROPOUT_POSITION[name]
            if len(args) > at:
                args = (*args[:at], 0.0, *args[at + 1 :])
            else:
                kwargs = {**kwargs, "dropout_p": 0.0}
        elif name == "ctc_loss":
            self.on_counts(name, args[0], args[2])
        elif name == "_pack_padded_sequence":
            self._see_packing(*args[:3])
        result = func(*args, **kwargs)
        if name == "sort":
            self._sorted = result
        elif name in _DRAWS and self.draws < _MOST_DRAWS:
            self.draws += 1
            self._fix(name, result, args, kwargs)
        return result

    def _see_packing(self, data: Tensor, counts: Tensor, batch_first: bool) -> None:
        if self._sorted is not None and self._sorted[0] is counts:
            order = self._sorted[1].argsort()
            data, counts = (
                data.index_select(int(not batch_first), order.to(data.device)),
                counts[order],
            )
        self.on_counts("pack_padded_sequence", data, counts)

    def _fix(self, name: str, drawn: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        quantile = self.quantile if drawn.numel() <= _MOST_CHOICES * self.rows else 0.5
        if name in _UNIFORM:
            low, high = _bounds(name, args, kwargs)
            offset = quantile * (high - low)
            drawn.fill_(low + (int(offset) if "int" in name or name == "random_" else offset))
        elif name in _GAUSSIAN:
            given = {"normal": args[:1], "normal_": args[1:2]}.get(name)
            # Not zero: noise is often divided by its own range or power.
            signs = (
                torch.arange(drawn.shape[-1] if drawn.ndim else 1, device=drawn.device) % 2 * 2 - 1
            )
            drawn.fill_(_FAINT if self.quantile > 0.5 else -_FAINT).mul_(signs.squeeze())
            drawn.add_(given[0] if given else kwargs.get("mean", 0.0))
        else:
            chance = args[-1] if name == "bernoulli" or len(args) > 1 else 0.5
            drawn.fill_(1).mul_(kwargs.get("p", chance) >= quantile)


def _bounds(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[float, float]:
    if name in ("rand", "rand_like"):
        return 0, 1
    given = [each for each in args if isinstance(each, int | float)]
    given += [kwargs[key] for key in ("low", "from", "high", "to") if key in kwargs]
    if len(given) == 1:
        lower_only = name == "uniform_" and "to" not in kwargs
        return (given[0], 1) if lower_only else (0, given[0])
    return (given[0], given[1]) if given else (0, 1)


def _local_collective(name: str, args: tuple[Any, ...]) -> None:
    """Act as if every rank held what this one holds, and a sum had a single term."""
    if name == "all_gather":
        for slot in args[0]:
            slot.copy_(args[1])
    elif name in ("all_gather_into_tensor", "all_gather_single"):
        args[0].view(-1, args[1].numel()).copy_(args[1].flatten())
