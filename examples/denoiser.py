"""Train a small denoiser on pairs of noisy and clean recordings.

python examples/denoiser.py [--pairs MANIFEST] [--steps 150]
"""

import argparse
import csv
import tempfile
from collections.abc import Sequence
from pathlib import Path

import lightning as L
import numpy as np
import soundfile
import torch
from torchmetrics import MeanMetric

import lengthwise as lw

RATE = 8000


class Denoiser(L.LightningModule):
    """Scales each bin of the noisy spectrum by a gain from 0 to 1."""

    def __init__(self, hidden_size: int = 64) -> None:
        super().__init__()
        self.stft = lw.nn.STFT(RATE, win_ms=32, hop_ms=8)
        self.istft = lw.nn.ISTFT(RATE, win_ms=32, hop_ms=8)
        self.gains = lw.Chain(
            lw.nn.UtteranceNorm(),
            lw.nn.LSTM(self.stft.n_bins, hidden_size),
            torch.nn.Linear(2 * hidden_size, self.stft.n_bins),
            torch.nn.Sigmoid(),
        )
        self.loss = lw.losses.SISNRLoss()
        self.improvement = MeanMetric()

    def forward(self, noisy: lw.PaddedData) -> lw.PaddedData:
        spectra = self.stft(noisy)
        levels = (spectra.data.abs() + 1e-4).log().to(noisy.data.dtype)
        gains = self.gains(spectra.with_data(levels))
        # `like` gives each utterance its own count of samples back.
        return self.istft(spectra.with_data(spectra.data * gains.data), like=noisy)

    def training_step(self, batch: lw.PaddedBatch) -> torch.Tensor:
        loss = self.loss(self(batch.noisy), batch.clean)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: lw.PaddedBatch) -> None:
        gained = self.loss(batch.noisy, batch.clean) - self.loss(self(batch.noisy), batch.clean)
        self.improvement.update(gained, weight=0 if batch.is_filler else len(batch))
        self.log("val_improvement", self.improvement, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def write_pairs(folder: Path, corpus: str = "demo:train") -> Path:
    """Add white noise at 0 to 10 dB to a corpus, and list the pairs in a manifest."""
    source = lw.SpeechDataModule(predict=corpus, sample_rate=RATE)
    source.prepare_data()
    source.setup("predict")
    rng, rows = np.random.default_rng(0), [("id", "noisy", "clean")]
    for batch in source.predict_dataloader():
        for name, wave in zip(batch.id, batch.wav.unpad(), strict=True):
            clean = wave.numpy()
            noise = rng.normal(0, clean.std() * 10 ** (-rng.uniform(0, 10) / 20), len(clean))
            rows.append((name, f"{name}.noisy.wav", f"{name}.clean.wav"))
            soundfile.write(folder / rows[-1][1], clean + noise, RATE, "FLOAT")
            soundfile.write(folder / rows[-1][2], clean, RATE, "FLOAT")
    with (folder / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder / "pairs.csv"


def main(argv: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", help="a manifest with the audio columns noisy and clean")
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args(argv)

    L.seed_everything(0)
    with tempfile.TemporaryDirectory() as folder:
        pairs = {"path": options.pairs or write_pairs(Path(folder)), "audio": ["noisy", "clean"]}
        data = lw.SpeechDataModule(pairs, val_fraction=0.1, sample_rate=RATE, batch_seconds=16)
        model = Denoiser()
        trainer = L.Trainer(max_steps=options.steps, logger=False, enable_checkpointing=False)
        trainer.fit(model, data)
        gained = trainer.validate(model, data, verbose=False)[0]["val_improvement"]
    print(f"SI-SNR on held-out pairs rose by {gained:.1f} dB in {trainer.global_step} steps")
    return gained


if __name__ == "__main__":
    main()
