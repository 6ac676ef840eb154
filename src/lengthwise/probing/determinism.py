"""Fixing the random draws of a forward pass.

A seed is not enough: the same seed gives an utterance other noise in a batch than alone. So
dropout passes everything, Gaussian noise is all but zero, and any other draw is a fixed quantile.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lengthwise.probing.observers import Observer

# Pairs of a quantile for torch's draws, and a seed whose first draw in Python and NumPy lies near
# that quantile. The high one comes first, because layer drop then keeps every layer. The low one
# switches on augmentation that has a probability.
DRAWS = ((0.97, 1470), (0.03, 470), (0.4, 784))
# A draw with more numbers than this for each utterance is noise, not a choice of rate or place.
_MOST_CHOICES = 16
# Draws are left random after this many, or a loop that draws until two differ would never end.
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
_DROPOUT_POSITION = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}


class FixedDraws(Observer):
    """Makes torch's random functions constant.

    Args:
        quantile: Where in its range each uniform draw falls.
        rows: The batch size.

    Attributes:
        draws: How often something other than dropout was drawn.
    """

    def __init__(self, quantile: float = DRAWS[0][0], rows: int = 1, modules: Any = None) -> None:
        super().__init__(modules)
        self.quantile, self.rows, self.draws = quantile, rows, 0

    def on_function(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if (at := _DROPOUT_POSITION.get(name)) and len(args) > at:
            args = (*args[:at], 0.0, *args[at + 1 :])
        elif at:
            kwargs = {**kwargs, "dropout_p": 0.0}
        result = function(*args, **kwargs)
        if name in _DRAWS and self.draws < _MOST_DRAWS:
            self.draws += 1
            self._fix(name, result, args, kwargs)
        return result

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


def host_random_state() -> tuple[Any, ...]:
    """Changes whenever Python's or NumPy's global generator is drawn from."""
    numpy_state: Any = np.random.get_state()
    return random.getstate()[1][-2:], int(numpy_state[1][0]), numpy_state[2]
