"""Repairs for operations that depend on where a sequence ends: recurrence, attention, order."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lengthwise.nn.recurrence_op import traced_recurrence
from lengthwise.sealing.operation import Extent, Operation, Repair, Unrepairable
from lengthwise.tracking.geometry import JOINS
from lengthwise.tracking.recorder import RECURRENT, is_packed

# In a traced pass, a size is a symbol.
Whole = int | torch.SymInt


def recurrent(operation: Operation) -> Any:
    if is_packed(operation.args) or not (extent := operation.extent()):
        return operation.run()
    tensor, state, *settings, batch_first = operation.args
    axis = int(batch_first)
    if not extent.padded([axis]) or extent.batch_dim != 1 - axis:
        return operation.run()
    counts = extent.counts[axis].clamp(min=1)
    if torch.compiler.is_compiling():
        if operation.name not in ("lstm", "gru") or state[0].shape[-1] != state[-1].shape[-1]:
            raise Unrepairable("only an LSTM or a GRU without projections has a traced form")
        return traced_recurrence(operation.args, counts)
    packed = pack_padded_sequence(tensor, counts, batch_first, enforce_sorted=False)
    order = packed.sorted_indices
    state = state[:, order] if isinstance(state, Tensor) else [part[:, order] for part in state]
    data, *last = operation.function(packed.data, packed.batch_sizes, state, *settings)
    output, _ = pad_packed_sequence(
        packed._replace(data=data), batch_first, total_length=tensor.shape[axis]
    )
    return output, *(part[:, packed.unsorted_indices] for part in last)


def _real_keys(operation: Operation, axis: int) -> tuple[Extent, Tensor] | None:
    key = operation.get(1, "key")
    extent = operation.locate(1, key)
    if extent is None or not extent.padded([axis % key.ndim]):
        return None
    return extent, extent.mask(key, [axis % key.ndim])


def multi_head_attention(operation: Operation) -> Any:
    if found := _real_keys(operation, 0):
        padding = ~found[1].squeeze(2).T
        given = operation.get(14, "key_padding_mask")
        if given is None:
            given = torch.zeros_like(padding, dtype=operation.input.dtype)
        mask = (
            given.masked_fill(padding, -torch.inf) if given.is_floating_point() else given | padding
        )
        operation.set(14, "key_padding_mask", mask)
    return operation.run()


def dot_product_attention(operation: Operation) -> Any:
    if not operation.get(5, "is_causal") and (found := _real_keys(operation, -2)):
        mask, given = found[1].mT, operation.get(3, "attn_mask")
        operation.set(3, "attn_mask", mask if given is None else narrowed(given, mask))
    return operation.run()


def narrowed(given: Tensor, real: Tensor) -> Tensor:
    """An attention mask, boolean or additive, that also hides the keys which are not real."""
    if given.is_floating_point():
        return torch.where(real, given, torch.finfo(given.dtype).min)
    return given & real


def matrix_product(operation: Operation) -> Any:
    """Where time is summed over, zeros in one factor are enough."""
    for position, axis in ((1, -2), (0, -1)):
        factor = operation.get(position)
        if isinstance(factor, Tensor) and factor.ndim > 1:
            extent = operation.locate(position, factor)
            if extent and extent.padded([axis % factor.ndim]):
                operation.set(position, "", extent.filled(factor, [axis % factor.ndim]))
                break
    return operation.run()


def einsum(operation: Operation) -> Any:
    equation = operation.input
    if not isinstance(equation, str) or "->" not in equation:
        return operation.run()
    inputs, output = equation.replace(" ", "").split("->")
    pairs = zip(inputs.split(","), operation.args[1:], strict=False)
    for position, (letters, operand) in enumerate(pairs, 1):
        if isinstance(operand, Tensor) and (extent := operation.locate(position, operand)):
            letters = letters.replace("...", "." * (operand.ndim - len(letters) + 3))
            summed = [axis for axis, letter in enumerate(letters) if letter not in output + "."]
            operation.set(position, "", extent.filled(operand, summed))
    return operation.run()


def _is_its_own_mask(operation: Operation) -> bool:
    """A module may flip or index its own mask to find the padding. That must not be repaired."""
    tensor = operation.input
    return operation.module_has_lengths and not (tensor.is_floating_point() or tensor.is_complex())


def flip(operation: Operation) -> Any:
    if _is_its_own_mask(operation):
        return operation.run()
    tensor, extent = operation.input, operation.extent()
    dims = operation.get(1, "dims")
    dims = operation.args[1:] or [dims] if isinstance(dims, int) else dims
    dims = [axis % tensor.ndim for axis in dims]
    if extent is None or not extent.padded(dims):
        return operation.run()
    for axis in extent.padded(dims):
        steps, counts = extent.steps(axis, tensor)
        tensor = extent.gathered(tensor, axis, counts - 1 - steps)
    return tensor.flip([axis for axis in dims if axis not in extent.padded(dims)])


def roll(operation: Operation) -> Any:
    tensor, extent = operation.input, operation.extent()
    shift, dim = operation.get(1, "shifts"), operation.get(2, "dims")
    if not isinstance(shift, Whole) or not isinstance(dim, int):
        return operation.run()
    if extent is None or not extent.padded([dim % tensor.ndim]):
        return operation.run()
    steps, counts = extent.steps(dim % tensor.ndim, tensor)
    return extent.gathered(tensor, dim % tensor.ndim, (steps - shift) % counts.clamp(min=1))


def concatenate(operation: Operation) -> Any:
    """Joined along time, each piece has to follow the real end of the one before."""
    pieces, joined = operation.input, operation.run()
    dim = operation.get(1, "dim", "axis", default=0) % joined.ndim
    extents = [operation.locate(position, piece) for position, piece in enumerate(pieces[:-1])]
    sources, ends, seen = torch.arange(joined.shape[dim], device=joined.device), 0, None
    for piece, extent in zip(pieces, extents, strict=False):
        if extent is None or not extent.padded([dim]):
            ends += piece.shape[dim] if piece.ndim == joined.ndim else 0
            continue
        counts, seen = extent.steps(dim, piece)[1], extent
        sources = sources + (sources >= ends + counts) * (piece.shape[dim] - counts)
        ends += piece.shape[dim]
    return joined if seen is None else seen.gathered(joined, dim, sources)


def index(operation: Operation) -> Any:
    """Counting from the end, as in `x[:, -1]`, has to count from each utterance's own end."""
    tensor, parts = operation.args
    if _is_its_own_mask(operation):
        return operation.run()
    parts = [part for part in (parts if isinstance(parts, tuple) else [parts]) if part is not None]
    if not all(isinstance(part, Whole | slice) or part is ... for part in parts):
        return operation.run()
    if ... in parts:
        at = parts.index(...)
        parts[at : at + 1] = [slice(None)] * (tensor.ndim - len(parts) + 1)
    starts = [part.start if isinstance(part, slice) else part for part in parts]
    backward = [axis for axis, start in enumerate(starts) if isinstance(start, Whole) and start < 0]
    if backward and (extent := operation.extent()):
        for axis in extent.padded(backward):
            steps, counts = extent.steps(axis, tensor)
            gap = tensor.shape[axis] - counts.clamp(min=min(-starts[axis], tensor.shape[axis]))
            tensor = extent.gathered(tensor, axis, steps - gap)
    return operation.run(tensor)


REPAIRS: dict[str, Repair] = {
    **dict.fromkeys(RECURRENT, recurrent),
    **dict.fromkeys(("matmul", "__matmul__", "bmm"), matrix_product),
    **dict.fromkeys(JOINS, concatenate),
    "multi_head_attention_forward": multi_head_attention,
    "scaled_dot_product_attention": dot_product_attention,
    "einsum": einsum,
    "flip": flip,
    "roll": roll,
    "__getitem__": index,
}
