"""The transducer (RNN-T) loss, in plain torch: any device, any precision."""

import torch
from torch import Tensor

from lengthwise.errors import LengthError
from lengthwise.losses import inputs
from lengthwise.losses.reduction import ReducedLoss, Reduction, Totals, reduce_totals
from lengthwise.padded import PaddedData
from lengthwise.padded.tensors import at_least_float32

# Stands for the log of zero. The lattice subtracts running sums, so they must stay finite.
_NEVER = -1e6


def transducer_loss(
    logits: Tensor,
    targets: Tensor,
    input_lens: Tensor,
    target_lens: Tensor,
    blank_index: int,
    reduction: Reduction = "mean",
) -> Tensor:
    """Transducer loss on tensors and relative lengths, with SpeechBrain's signature.

    The scale is torchaudio's: an utterance's loss is not divided by its frames.

    Args:
        logits: (batch, frames, tokens + 1, classes), before any softmax.
        targets: (batch, tokens).
        input_lens: Relative lengths of the frames.
        target_lens: Relative lengths of `targets`.
        blank_index: The blank's class.
        reduction: As for `TransducerLoss`.

    Returns:
        The loss: one number, unless `reduction` is "none" or "batch".

    Raises:
        LengthError: If the lengths are not relative, or for the faults that `TransducerLoss`
            refuses.
    """
    totals = _totals(PaddedData(logits, input_lens), PaddedData(targets, target_lens), blank_index)
    return reduce_totals(totals, reduction, mean="batchmean")


class TransducerLoss(ReducedLoss):
    """Transducer loss on `PaddedData`: logits (batch, frames, tokens + 1, classes) and targets.

    Args:
        blank: The blank's class.
        reduction: "mean" (or "batchmean") divides the sum by the utterances, as torchaudio does,
            and "token_mean" by all tokens; "sum" does not divide. "none" gives each utterance's
            loss, and "batch" that over its tokens.
        across_ranks: In training under DDP, share the divisor among ranks, as `CTCLoss` does.
    """

    _mean = "batchmean"

    def __init__(
        self, blank: int = 0, *, reduction: Reduction = "mean", across_ranks: bool = False
    ) -> None:
        super().__init__(reduction, across_ranks)
        self.blank = blank

    def forward(self, logits: PaddedData, targets: PaddedData) -> Tensor:
        """The loss.

        Args:
            logits: Batch × frames × (tokens + 1) × classes, with counts of frames.
            targets: `batch.tokens`, with counts of tokens.

        Returns:
            The loss, reduced as `reduction` says. It is zero for a filler batch.

        Raises:
            LengthError: If axis 2 is too short for the targets, a target holds the blank or an id
                outside the vocabulary, or an utterance has tokens but no frames.
        """
        return inputs.outside_graphs(self._loss)(logits, targets)

    def _loss(self, logits: PaddedData, targets: PaddedData) -> Tensor:
        logits, targets = (inputs.time_first(each, "TransducerLoss") for each in (logits, targets))
        return self._reduce(_totals(logits, targets, self.blank), inputs.is_filler(logits, targets))


def _totals(logits: PaddedData, targets: PaddedData, blank: int) -> Totals:
    inputs.check_scores(logits, targets, ("batch", "frames", "tokens + 1", "classes"))
    blank = inputs.blank_class(blank, logits.data.shape[-1])
    longest = max(targets.host_counts.tolist(), default=0)
    _check(logits, targets, blank, longest)
    logits = inputs.with_width(logits, max(logits.width, 1))
    stay, emit = _transitions(logits, inputs.with_width(targets, longest + 1), blank)
    finishing = _forward_variables(stay, emit) + stay

    frames, sizes = logits.host_counts, targets.host_counts
    likelihoods = finishing[torch.arange(len(frames)), (frames - 1).clamp(min=0), sizes]
    losses = -likelihoods.to(torch.promote_types(logits.data.dtype, torch.float32))
    return Totals(torch.where(logits.counts > 0, losses.to(logits.data.device), 0), sizes)


def _check(logits: PaddedData, targets: PaddedData, blank: int, longest: int) -> None:
    if logits.data.shape[2] <= longest:
        raise LengthError(
            f"Targets of {longest} tokens need {longest + 1} positions on axis 2 of the logits, "
            f"but their shape is {tuple(logits.data.shape)}. Feed the predictor batch.tokens_bos, "
            "and score against batch.tokens."
        )
    faults = inputs.token_faults(targets.data, targets.mask(), logits.data.shape[-1], blank)
    no_frames = "there are tokens but no frames to emit them. Drop such utterances (min_duration)"
    faults[no_frames] = (logits.host_counts == 0) & (targets.host_counts > 0)
    if problem := inputs.describe_faults(faults, logits.ids or targets.ids):
        raise LengthError(problem)


def _transitions(logits: PaddedData, targets: PaddedData, blank: int) -> tuple[Tensor, Tensor]:
    """At each node of the lattice, the log-probabilities of the blank and of the next token."""
    reached = torch.arange(targets.width, device=logits.data.device) <= targets.counts[:, None]
    real = logits.mask()[:, :, None] & reached[:, None, :]
    scores = at_least_float32(torch.where(real[..., None], logits.data[:, :, : targets.width], 0))
    tokens = targets.cleared().data.long()
    choices = torch.stack([torch.full_like(tokens, blank), tokens], dim=-1)
    chosen = scores.log_softmax(-1).gather(-1, choices[:, None].expand(-1, logits.width, -1, -1))
    # Running sums over thousands of frames need float64, which Apple's GPUs lack.
    chosen = (chosen.cpu() if chosen.is_mps else chosen).double().clamp(min=_NEVER)
    return chosen[..., 0], chosen[..., 1]


def _forward_variables(stay: Tensor, emit: Tensor) -> Tensor:
    """The log-probability of reaching each (frame, tokens emitted), one token at a time.

    A path enters column u at some frame s, then takes blanks up to frame t. With `waited` the
    running sum of blanks, those cost waited[t] - waited[s], so a column is one logcumsumexp.
    """
    waited = (stay.cumsum(1) - stay).unbind(2)
    columns = [waited[0]]
    for emitted, waiting in zip(emit.unbind(2), waited[1:], strict=False):
        columns.append(waiting + (columns[-1] + emitted - waiting).logcumsumexp(1))
    return torch.stack(columns, dim=2)
