"""The reference classifier of whole utterances, such as by speaker."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lengthwise.losses import AttentionLoss
from lengthwise.nn import StatisticsPooling
from lengthwise.padded import PaddedBatch, PaddedData
from lengthwise.recipes.base import Recipe, field
from lengthwise.recipes.encoder import Encoder, chained, small_encoder
from lengthwise.recipes.tallies import ErrorCounts

_NEEDS_LABEL = "Name the column of classes in the data's `label` option."


class SpeakerModel(Recipe):
    """Convolutions, statistics pooling and a linear classifier of `batch.label`.

    It logs `val_error` and `test_error`, the fraction of utterances given the wrong class.

    Args:
        num_classes: The number of speakers.
        sample_rate: Of the waveforms.
        feature_size: Of a frame of `batch.feats`, to read those in place of waveforms.
        encoder: As for `CTCModel`. The default has no LSTM.
        strides: As for `CTCModel`.
        embedding_size: Of the vector that stands for an utterance.
    """

    metrics = ("error",)

    def __init__(
        self,
        num_classes: int,
        *,
        sample_rate: int = 16000,
        feature_size: int | None = None,
        encoder: Encoder | None = None,
        strides: Sequence[int] = (3,),
        embedding_size: int = 64,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        encoder = encoder or small_encoder(sample_rate, feature_size, strides, recurrent=False)
        self.encoder, size = chained(encoder, sample_rate, feature_size)
        self.pooling = StatisticsPooling()
        self.embedding = nn.Sequential(nn.LayerNorm(2 * size), nn.Linear(2 * size, embedding_size))
        self.classifier = nn.Sequential(nn.ReLU(), nn.Linear(embedding_size, num_classes))
        self.loss = AttentionLoss(across_ranks=True)

    def forward(self, wav: PaddedData) -> Tensor:
        """An embedding for each utterance, from its real frames only."""
        return self.embedding(self.pooling(self.encoder(wav)))

    def loss_of(self, batch: PaddedBatch) -> Tensor:
        # As sequences of one step, the labels carry the batch's ids and whether it is a filler.
        labels = field(batch, "label", _NEEDS_LABEL)[:, None]
        targets = self.signal(batch).with_data(labels, counts=[1] * len(batch))
        return self.loss(self.classifier(self(self.signal(batch)))[:, None], targets)

    def errors_of(self, batch: PaddedBatch) -> tuple[dict[str, Any], Sequence[tuple[int, int]]]:
        labels = field(batch, "label", _NEEDS_LABEL)
        guesses = self.classifier(self(self.signal(batch))).argmax(-1)
        outputs = {"hypothesis": self._names(guesses), "reference": self._names(labels)}
        return outputs, [ErrorCounts((guesses != labels).tolist(), [1] * len(batch))]

    def predict_step(
        self, batch: PaddedBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Any]:
        embeddings = self(self.signal(batch))
        guesses = self.classifier(embeddings).argmax(-1)
        return {"hypothesis": self._names(guesses), "embedding": embeddings}

    def _names(self, labels: Tensor) -> list[Any]:
        classes = getattr(self.trainer.datamodule, "classes", None)  # type: ignore[attr-defined]
        return [classes[label] if classes else label for label in labels.tolist()]
