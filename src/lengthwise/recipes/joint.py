"""The reference joint CTC/attention recogniser."""

from typing import Any

from torch import Tensor, nn

from lengthwise.losses import JointLoss
from lengthwise.losses.ctc import OnInfeasible
from lengthwise.padded import PaddedBatch
from lengthwise.recipes.attention import AttentionModel


class JointModel(AttentionModel):
    """`AttentionModel` with a CTC output on its encoder, in training. The decoder decodes.

    Args:
        vocab_size: The number of ids.
        blank_id: The blank's id.
        ctc_weight: CTC's share of the loss.
        on_infeasible: As for `CTCModel`.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        blank_id: int = 0,
        ctc_weight: float = 0.3,
        on_infeasible: OnInfeasible = "raise",
        **options: Any,
    ) -> None:
        super().__init__(vocab_size, **options)
        self.ctc_output = nn.Linear(self.decoder.key.in_features, vocab_size)
        self.loss = JointLoss(  # type: ignore[assignment]
            ctc_weight,
            blank=blank_id,
            label_smoothing=self.loss.label_smoothing,
            on_infeasible=on_infeasible,
            across_ranks=True,
        )

    def loss_of(self, batch: PaddedBatch) -> Tensor:
        frames = self(self.signal(batch))
        ctc_logits = frames.with_data(self.ctc_output(frames.data))
        decoded = self.teacher_forced(frames, batch)
        parts = self.loss(ctc_logits, decoded, batch.tokens, batch.tokens_eos)
        logged = {"train_ctc": parts.ctc, "train_attention": parts.attention}
        self.log_dict(logged, batch_size=len(batch))
        return parts.total
