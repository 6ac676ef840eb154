"""One direction of one recurrent layer, also as an operator that the compiler leaves whole.

Traced, torch's own function unrolls into a graph with a node for each step, and a new graph for
each width. The operator's price is that its backward pass runs the forward pass again.
"""

from typing import Any

import torch
from torch import Tensor

_LSTM_GATES = 4


def one_way(x: Tensor, weights: list[Tensor], training: bool) -> Tensor:
    """Every state of an LSTM or GRU, whichever the weights are for, on batch × time × features."""
    return (_opaque if torch.compiler.is_compiling() else _states)(x, weights, training)


def _states(x: Tensor, weights: list[Tensor], training: bool) -> Tensor:
    rows, size = weights[1].shape
    start = x.new_zeros(1, x.shape[0], size)
    # Biases, one layer, no dropout, the mode, one direction, batch first.
    options = (True, 1, 0.0, training, False, True)
    if rows == _LSTM_GATES * size:
        return torch.lstm(x, (start, start), weights, *options)[0]
    return torch.gru(x, start, weights, *options)[0]


@torch.library.custom_op("lengthwise::recur", mutates_args=())
def _opaque(x: Tensor, weights: list[Tensor], training: bool) -> Tensor:
    return _states(x, weights, training).contiguous()


@_opaque.register_fake
def _(x: Tensor, weights: list[Tensor], training: bool) -> Tensor:
    return x.new_empty(*x.shape[:2], weights[1].shape[1])


@torch.library.custom_op("lengthwise::recur_backward", mutates_args=())
def _gradients(gradient: Tensor, given: list[Tensor]) -> list[Tensor]:
    with torch.enable_grad():  # or the fused LSTM keeps nothing for its backward pass
        _, pull_back = torch.func.vjp(lambda x, *rest: _states(x, list(rest), True), *given)[:2]
    return [each.clone(memory_format=torch.contiguous_format) for each in pull_back(gradient)]


@_gradients.register_fake
def _(gradient: Tensor, given: list[Tensor]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in given]


def _save(ctx: Any, inputs: tuple[Tensor, list[Tensor], bool], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], *inputs[1])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, list[Tensor], None]:
    of_input, *of_weights = _gradients(gradient, list(ctx.saved_tensors))
    return of_input, of_weights, None


_opaque.register_autograd(_backward, setup_context=_save)
