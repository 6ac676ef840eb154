"""A voice activity detector, trained on speaker turns.

lengthwise fit --config examples/voice_activity.yaml
"""

import lightning as L
import torch
from torch import nn
from torchmetrics import MeanMetric

import lengthwise as lw


class Detector(L.LightningModule):
    """Gives each 20 ms frame a logit for speech."""

    def __init__(self, sample_rate: int = 16000, channels: int = 32) -> None:
        super().__init__()
        self.network = lw.Chain(
            lw.nn.Fbank(sample_rate, n_mels=40, top_db=None),
            lw.nn.GlobalNorm(40),
            lw.nn.ConvSubsampling(40, channels, factor=2),
            lw.nn.GRU(channels, channels),
            nn.Linear(2 * channels, 1),
        )
        self.accuracy = MeanMetric()

    def forward(self, wav: lw.PaddedData) -> lw.PaddedData:
        return self.network(wav)

    def logits_and_targets(self, batch: lw.PaddedBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """For the real frames of all windows. A frame is speech if anyone speaks."""
        logits = self(batch.wav)
        speakers, real = lw.frame_targets(batch.annotations, logits), logits.mask()
        return logits.data[real][:, 0], speakers.data[real].amax(-1)

    def training_step(self, batch: lw.PaddedBatch) -> torch.Tensor:
        loss = nn.functional.binary_cross_entropy_with_logits(*self.logits_and_targets(batch))
        self.log("train_loss", loss, prog_bar=True, batch_size=len(batch))
        return loss * (not batch.is_filler)

    def validation_step(self, batch: lw.PaddedBatch) -> None:
        logits, targets = self.logits_and_targets(batch)
        self.accuracy.update((logits > 0) == targets.bool(), weight=float(not batch.is_filler))
        self.log("val_accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)
