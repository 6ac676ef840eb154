"""One direction of one recurrent layer, also as an operator that the compiler leaves whole.

Traced, torch's own function unrolls into a graph with a node for each step, and a new graph for
each width. The operator's price is that its backward pass runs the forward pass again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lengthwise.nn.functional import reverse
from lengthwise.torch_private import with_autograd

_LSTM_GATES = 4


def one_direction(
    x: Tensor, weights: list[Tensor], training: bool, start: Tensor | None = None
) -> Any:
    """Every state of an LSTM or GRU, whichever the weights are for, on batch × time × features.

    `start` is the first state and, after it for an LSTM, the first cell: by default zeros.
    """
    if start is None:
        start = x.new_zeros(1 + is_lstm(weights), x.shape[0], weights[1].shape[1])
    return (_opaque if torch.compiler.is_compiling() else _states)(x, start, weights, training)


def is_lstm(weights: Any) -> bool:
    return bool(weights[1].shape[0] == _LSTM_GATES * weights[1].shape[1])


def traced_recurrence(args: tuple[Any, ...], counts: Tensor | None) -> tuple[Tensor, ...]:
    """What `torch.lstm` or `torch.gru` gives each utterance alone, from counts, in any width."""
    x, state, weights, has_biases, layers, dropout, training, bidirectional, batch_first = args
    x, starts = x if batch_first else x.transpose(0, 1), _stacked(state)
    if counts is None:
        counts = torch.full(x.shape[:1], x.shape[1], device=x.device)
    counts, size, lasts = counts.to(x.device).clamp(min=1), 4 if has_biases else 2, []
    real = (torch.arange(x.shape[1], device=x.device) < counts[:, None])[..., None]
    x = torch.where(real, x, 0)
    for layer in range(layers):
        given, outputs = functional.dropout(x, dropout, training and layer > 0), []
        for direction in range(1 + bidirectional):
            at = layer * (1 + bidirectional) + direction
            own = list(weights[at * size : (at + 1) * size])
            own += [own[0].new_zeros(own[0].shape[0]) for _ in range(4 - size)]
            steps = (reverse(given, counts) if direction else given).to(own[0].dtype)
            states = one_direction(steps, own, training, starts[:, at])
            last = states.gather(1, (counts - 1)[:, None, None].expand(-1, 1, states.shape[2]))
            cell = [_last_cell(steps, states, starts[:, at], own, real)] if is_lstm(own) else []
            lasts.append([last[:, 0], *cell])
            outputs.append(reverse(states, counts) if direction else states)
        x = torch.where(real, torch.cat(outputs, 2), 0)
    return x if batch_first else x.transpose(0, 1), *map(torch.stack, zip(*lasts, strict=True))  # type: ignore[arg-type]


def _stacked(state: Any) -> Tensor:
    return state[None] if isinstance(state, Tensor) else torch.stack(list(state))


def _last_cell(x: Tensor, states: Tensor, start: Tensor, weights: Any, real: Tensor) -> Tensor:
    """The last cell, from the states: what each step wrote, times the later forget gates."""
    before = torch.cat([start[0][:, None], states], 1)[:, :-1]
    gates = functional.linear(x, *weights[::2]) + functional.linear(before, *weights[1::2])
    write, keep, value, _ = gates.chunk(_LSTM_GATES, 2)
    kept = torch.where(real, functional.logsigmoid(keep), 0)
    from_here = kept.flip(1).cumsum(1).flip(1)
    written = torch.where(real, write.sigmoid() * value.tanh(), 0)
    return (written * (from_here - kept).exp()).sum(1) + start[1] * from_here[:, 0].exp()


def _states(x: Tensor, start: Tensor, weights: list[Tensor], training: bool) -> Tensor:
    # Biases, one layer, no dropout, the mode, one direction, batch first.
    options = (True, 1, 0.0, training, False, True)
    if is_lstm(weights):
        return torch.lstm(x, start.contiguous().split(1), weights, *options)[0]
    return torch.gru(x, start.contiguous(), weights, *options)[0]


@torch.library.custom_op("lengthwise::recur", mutates_args=())
def _opaque(x: Tensor, start: Tensor, weights: list[Tensor], training: bool) -> Tensor:
    return _states(x, start, weights, training).contiguous()


@_opaque.register_fake
def _(x: Tensor, start: Tensor, weights: list[Tensor], training: bool) -> Tensor:
    return x.new_empty(*x.shape[:2], weights[1].shape[1])


@torch.library.custom_op("lengthwise::recur_backward", mutates_args=())
def _gradients(gradient: Tensor, given: list[Tensor]) -> list[Tensor]:
    # Not `torch.func.vjp`: its tensors have no storage, which cuDNN asks for.
    with with_autograd():
        x, start, *weights = leaves = [each.detach().requires_grad_() for each in given]
        found = torch.autograd.grad(_states(x, start, weights, True), leaves, gradient)
    return [each.clone(memory_format=torch.contiguous_format) for each in found]


@_gradients.register_fake
def _(gradient: Tensor, given: list[Tensor]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in given]


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, list[Tensor], bool], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], *inputs[2])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, list[Tensor], None]:
    of_input, of_start, *of_weights = _gradients(gradient, list(ctx.saved_tensors))
    return of_input, of_start, of_weights, None


_opaque.register_autograd(_backward, setup_context=_save)
