"""Cross-entropy for each token: the loss of attention decoders and of frame classifiers."""

import math

import torch
from torch import Tensor

from lengthwise.errors import ConfigError, LengthError
from lengthwise.losses import inputs, stepwise
from lengthwise.losses.reduction import ReducedLoss, Reduction, Totals
from lengthwise.padded import PaddedData
from lengthwise.padded.conversions import checked_counts
from lengthwise.padded.tensors import at_least_float32

# torch's and Hugging Face's mark for a label that does not count.
_IGNORED = -100
_AXES = ("batch", "tokens", "classes")


def nll_loss(
    log_probabilities: Tensor,
    targets: Tensor,
    length: Tensor | None = None,
    label_smoothing: float = 0.0,
    allowed_len_diff: int = 3,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Negative log-likelihood on tensors and relative lengths, with SpeechBrain's signature.

    Args:
        log_probabilities: (batch, tokens, classes), or (batch, classes).
        targets: (batch, tokens), or (batch,). A target of -100 does not count.
        length: Relative lengths. By default, every step is real.
        label_smoothing: The share of the target that is spread evenly over all classes.
        allowed_len_diff: By how many steps the widths may differ; the wider loses its tail.
        weight: A factor for each class, on the likelihood term only.
        reduction: As for `AttentionLoss`, except that "none" gives the loss of each token.

    Returns:
        The loss: one number, unless `reduction` is "none" or "batch".

    Raises:
        LengthError: If the widths differ by more than `allowed_len_diff`, `length` is not relative,
            or a target is outside the vocabulary.
        ConfigError: For an unknown `reduction`, or smoothing outside 0 to 1.
    """
    _check_smoothing(label_smoothing)
    one_label = log_probabilities.ndim == 2 and targets.ndim == 1
    if one_label:
        log_probabilities, targets = log_probabilities[:, None], targets[:, None]
    scores, tokens = stepwise.common_width(log_probabilities, targets, length, allowed_len_diff)
    log_probs, labels, real = _counted(scores, tokens, tokens.mask())
    inputs.warn_of_logits(scores, "nll_loss")
    terms = _cross_entropy(log_probs, labels, real, label_smoothing, weight)
    loss = stepwise.reduce_terms(terms, real, reduction)
    return loss[:, 0] if one_label and reduction == "none" else loss


def kldiv_loss(
    log_probabilities: Tensor,
    targets: Tensor,
    length: Tensor | None = None,
    label_smoothing: float = 0.0,
    allowed_len_diff: int = 3,
    pad_idx: int = 0,
    reduction: Reduction = "mean",
) -> Tensor:
    """KL divergence from smoothed targets, on relative lengths, with SpeechBrain's signature.

    Args:
        log_probabilities: (batch, tokens, classes), or (batch, classes).
        targets: (batch, tokens), or (batch,).
        length: Relative lengths.
        label_smoothing: The share of the target that is spread over the other classes. At 0,
            this is `nll_loss`.
        allowed_len_diff: By how many steps the widths may differ; the wider loses its tail.
        pad_idx: The id that marks padding. Used only with smoothing and without `length`.
        reduction: As for `nll_loss`.

    Returns:
        The loss: one number, unless `reduction` is "none" or "batch".

    Raises:
        LengthError: As for `nll_loss`.
        ConfigError: As for `nll_loss`.
    """
    _check_smoothing(label_smoothing)
    if label_smoothing == 0:
        return nll_loss(log_probabilities, targets, length, 0, allowed_len_diff, None, reduction)
    if log_probabilities.ndim == 2 and targets.ndim == 1:
        log_probabilities, targets = log_probabilities[:, None], targets[:, None]
    scores, tokens = stepwise.common_width(log_probabilities, targets, length, allowed_len_diff)
    real = tokens.data != pad_idx if length is None else tokens.mask()
    log_probs, labels, real = _counted(scores, tokens, real)
    inputs.warn_of_logits(scores, "kldiv_loss")

    confidence, other = 1 - label_smoothing, label_smoothing / (log_probs.shape[-1] - 1)
    entropy = -confidence * math.log(confidence or 1) - label_smoothing * math.log(other)
    on_target = log_probs.gather(-1, labels[..., None])[..., 0]
    terms = (other - confidence) * on_target - other * log_probs.sum(-1) - entropy
    return stepwise.reduce_terms(torch.where(real, terms, 0), real, reduction)


class AttentionLoss(ReducedLoss):
    """Cross-entropy on `PaddedData`: logits (batch, tokens, classes), targets (batch, tokens).

    Args:
        label_smoothing: The share of the target that is spread evenly over all classes.
        reduction: "mean" (or "token_mean") divides the sum by all tokens, "batchmean" by the
            utterances; "sum" does not divide. "none" gives each utterance's summed loss, and
            "batch" that over its tokens.
        across_ranks: In training under DDP, share the divisor among ranks, as `CTCLoss` does.
    """

    def __init__(
        self,
        label_smoothing: float = 0.0,
        *,
        reduction: Reduction = "mean",
        across_ranks: bool = False,
    ) -> None:
        super().__init__(reduction, across_ranks)
        _check_smoothing(label_smoothing)
        self.label_smoothing = label_smoothing

    def forward(
        self,
        logits: PaddedData | Tensor,
        targets: PaddedData,
        *,
        skip: Tensor | int = 0,
    ) -> Tensor:
        """The loss.

        Args:
            logits: A decoder's output for `batch.tokens_bos`. A plain tensor takes the targets'
                counts.
            targets: `batch.tokens_eos`. A target of -100 does not count.
            skip: Counts of leading targets to leave out, such as a Whisper prompt:
                one for all utterances, or one for each (`batch.tokens_skip`).

        Returns:
            The loss, reduced as `reduction` says. It is zero for a filler batch.

        Raises:
            LengthError: If the counts of logits and targets differ, or a target is outside the
                vocabulary.
        """
        targets = inputs.time_first(targets, "AttentionLoss")
        if isinstance(logits, Tensor):
            logits = PaddedData.from_counts(logits, targets.host_counts)
        remedy = "Feed the decoder batch.tokens_bos, and score it against batch.tokens_eos."
        logits = inputs.time_first(logits, "AttentionLoss")
        logits, targets = stepwise.pair_up(logits, targets, 0, remedy)
        real = targets.mask() & _after_prefix(skip, targets)
        scores, labels, real = _counted(logits, targets, real)
        terms = _cross_entropy(scores.log_softmax(-1), labels, real, self.label_smoothing)
        return self._reduce(Totals.of_terms(terms, real), inputs.is_filler(logits, targets))


def _check_smoothing(label_smoothing: float) -> None:
    if not 0 <= label_smoothing <= 1:
        raise ConfigError(f"label_smoothing lies from 0 to 1, but got {label_smoothing}.")


def _after_prefix(skip: Tensor | int, targets: PaddedData) -> Tensor:
    size = len(targets.data)
    counts = checked_counts([skip] * size if isinstance(skip, int) else skip)
    if len(counts) != size:
        raise LengthError(f"Expected counts to skip for {size} utterances, but got {len(counts)}.")
    device = targets.data.device
    return torch.arange(targets.width, device=device) >= counts.to(device)[:, None]


def _counted(
    scores: PaddedData, targets: PaddedData, real: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Scores and labels with zeros wherever a token does not count, and where it does."""
    inputs.check_scores(scores, targets, _AXES)
    labels = targets.data.long()
    real = real & (labels != _IGNORED)
    if not torch.compiler.is_compiling():
        faults = inputs.token_faults(labels, real, scores.data.shape[-1])
        if problem := inputs.describe_faults(faults, scores.ids or targets.ids):
            raise LengthError(problem)
    cleared = torch.where(real[..., None], at_least_float32(scores.data), 0)
    return cleared, torch.where(real, labels, 0), real


def _cross_entropy(
    log_probs: Tensor, labels: Tensor, real: Tensor, smoothing: float, weight: Tensor | None = None
) -> Tensor:
    terms = -log_probs.gather(-1, labels[..., None])[..., 0]
    if weight is not None:
        terms = terms * weight.to(terms)[labels]
    if smoothing:
        terms = (1 - smoothing) * terms - smoothing * log_probs.mean(-1)
    return torch.where(real, terms, 0)
