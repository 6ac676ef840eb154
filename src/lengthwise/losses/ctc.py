"""Connectionist temporal classification."""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from lengthwise.errors import ConfigError, LengthError
from lengthwise.losses import inputs
from lengthwise.losses.reduction import ReducedLoss, Reduction, Totals, reduce_totals
from lengthwise.padded import PaddedData

OnInfeasible = Literal["raise", "skip"]


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lens: Tensor,
    target_lens: Tensor,
    blank_index: int,
    reduction: Reduction = "mean",
    *,
    on_infeasible: OnInfeasible = "raise",
) -> Tensor:
    """CTC loss on tensors and relative lengths, with SpeechBrain's signature.

    Args:
        log_probs: (batch, frames, classes), after a log-softmax.
        targets: (batch, tokens).
        input_lens: Relative lengths of `log_probs`.
        target_lens: Relative lengths of `targets`.
        blank_index: The blank's class.
        reduction: As for `CTCLoss`.
        on_infeasible: "raise", or "skip" to leave such utterances out with a warning.

    Returns:
        The loss: one number, unless `reduction` is "none" or "batch".

    Raises:
        LengthError: If the lengths are not relative or, unless `on_infeasible` is "skip", an
            utterance has no alignment.
        ConfigError: For an unknown `reduction`, or a blank outside the classes.
    """
    _check_policy(on_infeasible)
    scores, tokens = PaddedData(log_probs, input_lens), PaddedData(targets, target_lens)
    usable, problem = _screen(scores, tokens, blank_index, on_infeasible)
    if problem:
        warnings.warn(f"ctc_loss leaves utterances out. {problem}", stacklevel=2)
    inputs.warn_of_logits(scores, "ctc_loss")
    totals = _totals(scores, tokens, blank_index, usable, normalize=False)
    return reduce_totals(totals, reduction, mean="ratios")


class CTCLoss(ReducedLoss):
    """CTC loss on `PaddedData`: logits (batch, frames, classes) and targets (batch, tokens).

    Args:
        blank: The blank's class.
        reduction: "mean" divides each utterance's loss by its tokens and averages, as torch does.
            "token_mean" divides the sum by all tokens, "batchmean" by the utterances; "sum" does
            not divide. "none" gives each utterance's loss, and "batch" that over its tokens.
        on_infeasible: What to do with an utterance that has too few frames, a blank in its
            target or an id beyond the vocabulary: "raise", or "skip" to leave it out of the sum
            and the divisor, count it and warn.
        across_ranks: In training under DDP, divide by the tokens or utterances of all ranks, so
            that the gradient is that of one process on the joined batch.

    Attributes:
        skipped: How many utterances this process has left out so far.
    """

    _mean = "ratios"

    def __init__(
        self,
        blank: int = 0,
        *,
        reduction: Reduction = "mean",
        on_infeasible: OnInfeasible = "raise",
        across_ranks: bool = False,
    ) -> None:
        super().__init__(reduction, across_ranks)
        _check_policy(on_infeasible)
        self.blank = blank
        self.on_infeasible = on_infeasible
        self.skipped = 0

    def forward(self, logits: PaddedData, targets: PaddedData) -> Tensor:
        """The loss.

        Args:
            logits: Batch × frames × classes, before any softmax, with counts of frames.
            targets: `batch.tokens`, with counts of tokens.

        Returns:
            The loss, reduced as `reduction` says. It is zero for a filler batch.

        Raises:
            LengthError: If an utterance has no alignment and `on_infeasible` is "raise". The
                message names it.
        """
        return inputs.outside_graphs(self._loss)(logits, targets)

    def _loss(self, logits: PaddedData, targets: PaddedData) -> Tensor:
        logits, targets = (inputs.time_first(each, "CTCLoss") for each in (logits, targets))
        if inputs.is_filler(logits, targets):
            usable = torch.zeros_like(targets.host_counts, dtype=torch.bool)
        else:
            usable, problem = _screen(logits, targets, self.blank, self.on_infeasible)
            if problem:
                self._count_skipped(int((~usable).sum()), problem)
        return self._reduce(_totals(logits, targets, self.blank, usable, normalize=True))

    def _count_skipped(self, number: int, problem: str) -> None:
        before, self.skipped = self.skipped, self.skipped + number
        # Warn each time the count doubles: never silent, and never a flood.
        if self.skipped.bit_length() > before.bit_length():
            warnings.warn(f"CTCLoss has skipped {self.skipped} so far. {problem}", stacklevel=2)


def frames_needed(tokens: Sequence[int]) -> int:
    """The least count of frames for a target: two equal tokens in a row need a blank between."""
    return len(tokens) + sum(first == second for first, second in pairwise(tokens))


def _check_policy(on_infeasible: str) -> None:
    if on_infeasible not in ("raise", "skip"):
        raise ConfigError(f"on_infeasible is 'raise' or 'skip', but got {on_infeasible!r}.")


def _screen(scores: PaddedData, targets: PaddedData, blank: int, policy: str) -> tuple[Tensor, str]:
    """Which utterances have an alignment, and what is wrong with the others."""
    inputs.check_scores(scores, targets, ("batch", "frames", "classes"))
    classes = scores.data.shape[-1]
    on_host = targets.to("cpu")
    tokens, real = on_host.data, on_host.mask()
    faults = inputs.token_faults(tokens, real, classes, inputs.blank_class(blank, classes))

    # As `frames_needed`, for the whole batch at once.
    needed = targets.host_counts + (real[:, 1:] & (tokens[:, 1:] == tokens[:, :-1])).sum(1)
    too_short = scores.host_counts < needed
    if short := inputs.positions(too_short):
        impossible = (
            f"no CTC alignment exists: {int(scores.host_counts[short[0]])} frames"
            f"{' (in the first)' if len(short) > 1 else ''} are fewer than the "
            f"{int(needed[short[0]])} that the tokens and their adjacent repeats need. Subsample "
            "less, use longer tokens, or pass on_infeasible='skip'"
        )
        faults[impossible] = too_short

    problem = inputs.describe_faults(faults, scores.ids or targets.ids)
    if problem and policy == "raise":
        raise LengthError(problem)
    return ~torch.stack(list(faults.values())).any(0), problem


def _totals(
    scores: PaddedData, targets: PaddedData, blank: int, usable: Tensor, normalize: bool
) -> Totals:
    # An utterance that is left out becomes an empty one, which costs nothing.
    frames, sizes = scores.host_counts * usable, targets.host_counts * usable
    scores = inputs.with_width(scores.with_data(scores.data, counts=frames), max(scores.width, 1))
    targets = targets.with_data(targets.data.long(), counts=sizes)
    log_probs = inputs.real_values(scores)
    if len(frames) == 0:
        return Totals(log_probs.sum((1, 2)), sizes)
    losses = torch.nn.functional.ctc_loss(
        (log_probs.log_softmax(-1) if normalize else log_probs).transpose(0, 1),
        inputs.with_width(targets, max(targets.width, 1)).cleared().data,
        frames.clamp(min=1),
        sizes,
        blank=inputs.blank_class(blank, log_probs.shape[-1]),
        reduction="none",
    )
    return Totals(torch.where(scores.counts > 0, losses, 0), sizes, usable)
