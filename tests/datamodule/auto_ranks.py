"""Two ranks with different limits and counts, for test_auto.py: `python -m ...auto_ranks DIR`."""

import json
import os
import sys
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

from lengthwise import SpeechDataModule
from lengthwise.errors import LengthwiseError
from lengthwise.recipes.tallies import ColumnTallies, ErrorCounts
from tests.datamodule.kit import trainer
from tests.datamodule.planted import LIMITS, RATE, Planted, have_equal_weights, spoken
from tests.launching import free_port, torchrun_environment

# DDP counts the backward passes that it sees under the last two.
STRATEGIES = [{}, {"static_graph": True}, {"find_unused_parameters": True}]


class Talkative(Planted):
    """A rank that runs out of memory never reaches these collectives."""

    def training_step(self, batch):
        loss = self.loss_of(batch)
        dist.all_reduce(count := torch.tensor(len(batch)))
        every = self.all_gather(loss[None], sync_grads=True)
        assert dist.is_initialized() and every.shape == (2, 1)
        assert self.trainer.strategy.broadcast("word") == "word"
        return every.mean() * len(batch) / count


def fit(folder, corpus, model, seconds, options):
    L.seed_everything(1, verbose=False)
    data = SpeechDataModule(corpus, sample_rate=RATE, batch_seconds=seconds)
    trainer(folder, devices=2, strategy=DDPStrategy(**options), max_epochs=3).fit(model, data)
    return data.batch_seconds


def main(rank, port, folder):
    os.environ.update(torchrun_environment(rank, 2, port))
    corpus, seen = spoken(400), {}
    for number, (kind, limit) in enumerate(LIMITS.items()):
        own, options = limit * (1.7 if rank == number % 2 else 1), STRATEGIES[number]
        model, written = Talkative(kind, own, number != 1), Talkative(kind, own, number != 1)
        seconds = fit(folder, corpus, model, "auto", options)
        fit(folder, corpus, written, seconds, options)
        is_same = have_equal_weights(model, written) and model.ids == written.ids
        seen[kind] = {"seconds": seconds, "costs": model.costs, "is_as_written": is_same}
    try:
        fit(folder, corpus, Talkative(limit=5 if rank else 100), "auto", {})
    except LengthwiseError as error:
        seen["too long"] = str(error)
    tallies = ColumnTallies()
    tallies.add(
        "x", ["all", 1][: rank + 1], [ErrorCounts([rank + 1, 5][: rank + 1], [10, 5][: rank + 1])]
    )
    seen["by column"] = tallies.totals(2)
    Path(folder, f"{rank}.json").write_text(json.dumps(seen))
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (free_port(), sys.argv[1]), 2, start_method="fork")
