"""A small corpus on disk, and a model that writes down what it is given."""

import csv
import json
from pathlib import Path

import lightning as L
import numpy as np
import soundfile
import torch
from torchmetrics.text import WordErrorRate

WORDS = ["one", "two", "three", "four", "five"]


def write_corpus(folder, count, *, name="train", rate=16000, seconds=(0.1, 0.6), seed=0, **columns):
    """Write noise as 16-bit WAV files and a CSV; return the CSV's path."""
    folder, rng = Path(folder), np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for index in range(count):
        samples = rng.integers(-9000, 9000, int(rng.uniform(*seconds) * rate), np.int16)
        soundfile.write(folder / f"{name}{index}.wav", samples, rate)
        row = {
            "ID": f"{name}{index}",
            "duration": len(samples) / rate,
            "wav": f"{name}{index}.wav",
            "spk_id": f"speaker{index % 4}",
            "wrd": " ".join(rng.choice(WORDS, rng.integers(1, 4))),
        }
        rows.append(row | {key: make(row) for key, make in columns.items()})
    with open(folder / f"{name}.csv", "w", newline="") as stream:
        writer = csv.DictWriter(stream, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return str(folder / f"{name}.csv")


def jitter(example, rng):
    return example | {"wav": example["wav"] * np.float32(rng.uniform(0.5, 1))}


def trainer(folder, **flags):
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
        "num_sanity_val_steps": 0,
    }
    return L.Trainer(default_root_dir=folder, **quiet | flags)


class SaveEverywhere(L.Callback):
    """Saves after each batch, validation and epoch, under the name of the place."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def on_train_batch_end(self, trainer, model, outputs, batch, batch_idx):
        trainer.save_checkpoint(self.folder / f"batch-{trainer.current_epoch}-{batch_idx}.ckpt")

    def on_validation_end(self, trainer, model):
        trainer.save_checkpoint(self.folder / f"val-{trainer.current_epoch}.ckpt")

    def on_train_epoch_end(self, trainer, model):
        trainer.save_checkpoint(self.folder / f"epoch-{trainer.current_epoch}.ckpt")


class Witness(L.LightningModule):
    """Draws no random numbers. Its weights depend on every batch and on their order."""

    def __init__(self, journal=None, fail_at=None, scheduled=True):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.5, -0.5]))
        self.register_buffer("buffer", torch.zeros(1))
        self.wer = WordErrorRate()
        self.journal, self.fail_at, self.scheduled = journal, fail_at, scheduled
        self.seen = []

    def note(self, stage, batch, **more):
        entry = {
            "stage": stage,
            "epoch": self.current_epoch,
            "ids": batch.id,
            "sums": [float(each.double().sum()) for each in batch.wav.unpad()],
            "padded": batch.wav.data.numel(),
            "filler": batch.is_filler,
            **more,
        }
        self.seen.append(entry)
        if self.journal is not None:
            with open(f"{self.journal}-{self.global_rank}.jsonl", "a") as stream:
                stream.write(json.dumps(entry) + "\n")

    def of(self, stage):
        return [entry for entry in self.seen if entry["stage"] == stage]

    def fail(self):
        raise RuntimeError("planned failure")

    def training_step(self, batch, batch_idx):
        if (self.current_epoch, batch_idx) == self.fail_at:
            self.fail()
        self.note("train", batch, step=batch_idx, length=len(self.trainer.train_dataloader))
        energy = batch.wav.data.square().sum(1) / batch.wav.counts * 10
        loss = (self.weight[0] * energy + self.weight[1] - batch.wav.lengths).square().mean()
        return loss * (not batch.is_filler)

    def evaluate(self, stage, batch):
        self.note(stage, batch)
        weight = 0.0 if batch.is_filler else float(len(batch))
        samples = batch.wav.counts.float().mean()
        self.log(f"{stage}_samples", samples, batch_size=weight, sync_dist=True)
        if not batch.is_filler:
            self.wer.update([text.replace("two", "to") for text in batch.text], batch.text)
        self.log(f"{stage}_wer", self.wer)

    def validation_step(self, batch):
        self.evaluate("val", batch)

    def test_step(self, batch):
        self.evaluate("test", batch)

    def predict_step(self, batch):
        self.note("predict", batch)
        return batch.id

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        if not self.scheduled:
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
