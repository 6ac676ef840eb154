"""What SpeechBrain's losses with a term for each step share: trimming, lengths and reductions."""

import torch
from torch import Tensor

from lengthwise.errors import LengthError
from lengthwise.losses import inputs
from lengthwise.losses.reduction import Totals, reduce_totals
from lengthwise.padded import PaddedData, to_counts


def common_width(
    outputs: Tensor, targets: Tensor, length: Tensor | None, allowed_len_diff: int
) -> tuple[PaddedData, PaddedData]:
    """Cut both to the narrower width, and apply the relative `length` to that width."""
    if outputs.ndim < 2 or targets.ndim < 2:
        raise LengthError(
            f"Expected shapes (batch, time, ...), but got {tuple(outputs.shape)} and "
            f"{tuple(targets.shape)}."
        )
    width, wider = sorted((outputs.shape[1], targets.shape[1]))
    if wider - width > allowed_len_diff:
        raise LengthError(
            f"The predictions have {outputs.shape[1]} steps and the targets {targets.shape[1]}: "
            f"more than allowed_len_diff={allowed_len_diff} apart. Time is axis 1 in both."
        )
    counts = [width] * len(outputs) if length is None else _steps_reached(length, width)
    padded = PaddedData.from_counts(outputs[:, :width], counts)
    return padded, padded.with_data(targets[:, :width])


def reduce_terms(terms: Tensor, real: Tensor, reduction: str) -> Tensor:
    """Reduce masked terms. As in SpeechBrain, "none" returns them all."""
    return terms if reduction == "none" else reduce_totals(Totals.of_terms(terms, real), reduction)


def pair_up(
    outputs: PaddedData, targets: PaddedData, slack: int, remedy: str
) -> tuple[PaddedData, PaddedData]:
    """Give two padded tensors, whose counts may differ by `slack`, one width and one count."""
    inputs.check_same_utterances(outputs, targets)
    counts = inputs.matching_counts(outputs, targets, slack, remedy)
    width = min(outputs.width, targets.width)
    return (
        outputs.with_data(outputs.data[:, :width], counts=counts),
        targets.with_data(targets.data[:, :width], counts=counts),
    )


def _steps_reached(length: Tensor, width: int) -> Tensor:
    """Counts from relative lengths, with a step that a length ends inside of included.

    Recipes pass the waveform's lengths with outputs of any width, even 1, where rounding alone
    would drop whole utterances. A length that is a count over `width` gives that count exactly.
    """
    counts = to_counts(length, width).cpu()
    given = torch.as_tensor(length).detach().cpu()
    noise = width * max(torch.finfo(given.dtype).eps, torch.finfo(torch.float32).eps)
    return (counts + (given.double() * width - counts > noise)).clamp(max=width)
