"""CTC and attention losses, weighed together."""

from typing import NamedTuple

from torch import Tensor, nn

from lengthwise.errors import ConfigError
from lengthwise.losses.attention import AttentionLoss
from lengthwise.losses.ctc import CTCLoss, OnInfeasible
from lengthwise.losses.reduction import Reduction
from lengthwise.padded import PaddedData


class JointParts(NamedTuple):
    """What `JointLoss` returns.

    Attributes:
        total: The weighted sum, to train on.
        ctc: The CTC loss, before weighing.
        attention: The attention loss, before weighing.
    """

    total: Tensor
    ctc: Tensor
    attention: Tensor


class JointLoss(nn.Module):
    """`ctc_weight` × CTC + (1 − `ctc_weight`) × attention, on `PaddedData`.

    Args:
        ctc_weight: From 0 to 1.
        blank: As for `CTCLoss`.
        label_smoothing: As for `AttentionLoss`.
        reduction: Applied to each part, as that loss applies it.
        on_infeasible: As for `CTCLoss`. A skipped utterance still counts in the attention part.
        across_ranks: As for both.

    Attributes:
        ctc: The `CTCLoss`, with its count of skipped utterances.
        attention: The `AttentionLoss`.
    """

    def __init__(
        self,
        ctc_weight: float = 0.3,
        *,
        blank: int = 0,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        on_infeasible: OnInfeasible = "raise",
        across_ranks: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= ctc_weight <= 1:
            raise ConfigError(f"ctc_weight lies from 0 to 1, but got {ctc_weight}.")
        self.ctc_weight = ctc_weight
        self.ctc = CTCLoss(
            blank, reduction=reduction, on_infeasible=on_infeasible, across_ranks=across_ranks
        )
        self.attention = AttentionLoss(
            label_smoothing, reduction=reduction, across_ranks=across_ranks
        )

    def forward(
        self,
        ctc_logits: PaddedData,
        attention_logits: PaddedData | Tensor,
        tokens: PaddedData,
        tokens_eos: PaddedData,
        *,
        skip: Tensor | int = 0,
    ) -> JointParts:
        """Both losses, and their weighted sum.

        Args:
            ctc_logits: The encoder's logits, with counts of frames.
            attention_logits: The decoder's output for `batch.tokens_bos`.
            tokens: `batch.tokens`, the target of CTC.
            tokens_eos: `batch.tokens_eos`, the target of the decoder.
            skip: Counts of leading `tokens_eos` to leave out.

        Returns:
            A named tuple of `total`, which is the one to train on, `ctc` and `attention`.

        Raises:
            LengthError: As for `CTCLoss` and `AttentionLoss`.
        """
        ctc = self.ctc(ctc_logits, tokens)
        attention = self.attention(attention_logits, tokens_eos, skip=skip)
        return JointParts(self.ctc_weight * ctc + (1 - self.ctc_weight) * attention, ctc, attention)
