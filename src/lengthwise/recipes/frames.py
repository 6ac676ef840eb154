"""The reference classifier of frames, trained on Kaldi features and alignments."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from lengthwise.losses import AttentionLoss
from lengthwise.nn import GlobalNorm
from lengthwise.padded import PaddedBatch, PaddedData
from lengthwise.recipes.base import Recipe, field
from lengthwise.recipes.encoder import ConvBlock
from lengthwise.recipes.tallies import ErrorCounts
from lengthwise.tracking import Chain

_NEEDS_FEATS = "Give a Kaldi data directory with feats.scp."
_NEEDS_ALIGNMENTS = "Put ali.scp in the data directory, or set the corpus option `alignments`."


class FrameModel(Recipe):
    """Convolutions that keep the frame rate, then a label for each frame of `batch.feats`.

    It logs `val_error` and `test_error`, the fraction of frames given the wrong label.

    Args:
        feature_size: The number of values in a frame.
        num_classes: The number of labels in the alignments.
        channels: The width of each convolution.
        layers: How many there are. Each sees one more frame on either side.
    """

    metrics = ("error",)

    def __init__(
        self,
        feature_size: int,
        num_classes: int,
        *,
        channels: int = 128,
        layers: int = 6,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        sizes = [feature_size] + [channels] * layers
        self.encoder = Chain(GlobalNorm(feature_size), *map(ConvBlock, sizes, sizes[1:]))
        self.classifier = nn.Linear(sizes[-1], num_classes)
        self.loss = AttentionLoss(across_ranks=True)

    def forward(self, feats: PaddedData) -> PaddedData:
        """The log-posterior of each label in each frame, with the counts of `feats`."""
        frames = self.encoder(feats)
        return frames.with_data(self.classifier(frames.data).log_softmax(-1))

    def loss_of(self, batch: PaddedBatch) -> Any:
        scores = self(field(batch, "feats", _NEEDS_FEATS))
        return self.loss(scores, field(batch, "alignments", _NEEDS_ALIGNMENTS))

    def errors_of(self, batch: PaddedBatch) -> tuple[dict[str, Any], Sequence[tuple[int, int]]]:
        labels, guesses = field(batch, "alignments", _NEEDS_ALIGNMENTS), self._guesses(batch)
        wrong = (guesses.data != labels.data) & labels.mask()
        outputs = {"hypothesis": _spelt(guesses), "reference": _spelt(labels)}
        return outputs, [ErrorCounts(wrong.sum(1).tolist(), labels.host_counts.tolist())]

    def predict_step(
        self, batch: PaddedBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Any]:
        return {"hypothesis": _spelt(self._guesses(batch))}

    def _guesses(self, batch: PaddedBatch) -> PaddedData:
        scores = self(field(batch, "feats", _NEEDS_FEATS))
        return scores.with_data(scores.data.argmax(-1))


def _spelt(labels: PaddedData) -> list[str]:
    """Labels as in a line of Kaldi's text alignments."""
    return [" ".join(map(str, row.tolist())) for row in labels.to("cpu").unpad()]
