"""Training with `batch_seconds="auto"` under a real cap on memory.

`python -m tests.gpu.capped FOLDER` does so on two ranks, which share one device. On a CPU the cap
is a planted limit.
"""

import json
import os
import sys
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

from lengthwise import SpeechDataModule
from tests.datamodule.kit import trainer
from tests.datamodule.planted import LIMITS, RATE, Planted, cost_of, have_equal_weights, spoken
from tests.launching import free_port, torchrun_environment

CAP = 3 * 2**30


class Hungry(Planted):
    """Holds memory from the forward to the backward pass: the whole cap at the planted limit."""

    def training_step(self, batch):
        loss = self.loss_of(batch)
        if self.device.type == "cuda":
            size = int(CAP * cost_of(self.kind, batch) / LIMITS[self.kind])
            held = torch.empty(size, dtype=torch.uint8, device=self.device)
            loss.register_hook(lambda gradient: gradient if held is not None else None)
        return loss


class Peak(L.Callback):
    """The share of the cap that training has taken."""

    def on_train_start(self, trainer, model):
        if model.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def on_train_end(self, trainer, model):
        self.share = max(model.costs) / LIMITS[model.kind]
        if model.device.type == "cuda":
            self.share = torch.cuda.max_memory_allocated() / CAP


def train(folder, device, kind, room=1.0, flags=dict):
    """Three epochs with auto, and again with its result written in, under `room` times the cap."""
    limit, corpus = room * LIMITS[kind], spoken(400)
    if device == "cuda":
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(room * CAP / total)
        limit = float("inf")
    seconds, models, peak = "auto", [], Peak()
    try:
        for callbacks in ([peak], []):
            L.seed_everything(1, verbose=False)
            data = SpeechDataModule(corpus, sample_rate=RATE, batch_seconds=seconds)
            models.append(Hungry(kind, limit))
            options = {"accelerator": device, "devices": 1, "callbacks": callbacks} | flags()
            trainer(folder, max_epochs=3, **options).fit(models[-1], data)
            seconds = data.batch_seconds
    finally:
        if device == "cuda":
            torch.cuda.set_per_process_memory_fraction(1.0)
    return {"seconds": seconds, "share": peak.share, "is_as_written": have_equal_weights(*models)}


def main(rank, port, folder):
    os.environ.update(torchrun_environment(rank, 2, port))
    device = os.environ.get("LENGTHWISE_TEST_DEVICE", "cuda")
    place = torch.device("cuda:0" if device == "cuda" else device)

    def flags():
        strategy = DDPStrategy(parallel_devices=[place] * 2, process_group_backend="gloo")
        return {"strategy": strategy, "devices": "auto"}

    result = train(folder, device, "product", 1 if rank else 1.5, flags)
    Path(folder, f"{rank}.json").write_text(json.dumps(result))
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (free_port(), sys.argv[1]), 2, start_method="spawn")
