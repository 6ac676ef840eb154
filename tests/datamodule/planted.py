"""A corpus with speaking rates, and a model that runs out of memory above a planted limit."""

import lightning as L
import numpy as np
import torch
from torch import nn

from lengthwise import Corpus

RATE = 1000
# Of a batch's utterances, padded seconds and padded tokens.
COSTS = {
    "linear": lambda count, seconds, tokens: count * seconds,
    "quadratic": lambda count, seconds, tokens: count * seconds**2,
    "product": lambda count, seconds, tokens: count * seconds * tokens,
}
LIMITS = {"linear": 150, "quadratic": 1000, "product": 17_000}


def spoken(count, seed=0, longest=8.0, **columns):
    """Noise of 1 s and more, with about ten characters a second."""
    rng = np.random.default_rng(seed)
    rows = []
    for number, seconds in enumerate(rng.uniform(1, longest, count)):
        characters = int(np.ceil(seconds * 10 * rng.lognormal(0, 0.25)))
        wav = rng.uniform(-0.5, 0.5, int(seconds * RATE)).astype(np.float32)
        text = "".join(rng.choice(list("abc"), characters))
        row = {"id": f"u{seed}-{number}", "wav": wav, "sample_rate": RATE, "text": text}
        rows.append(row | {name: make(number) for name, make in columns.items()})
    return Corpus.from_rows(rows)


def cost_of(kind, batch):
    count, samples = batch.wav.data.shape
    return COSTS[kind](count, samples / RATE, batch.tokens_eos.data.shape[1])


class Planted(L.LightningModule):
    """Has dropout, running statistics, Adam and a schedule: a search could disturb any of them."""

    def __init__(self, kind="linear", limit=None, scheduled=True):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(2, 8), nn.Dropout(0.3), nn.BatchNorm1d(1), nn.Linear(8, 1)
        )
        self.kind, self.limit, self.scheduled = kind, limit or LIMITS[kind], scheduled
        self.costs, self.ids = [], []

    def loss_of(self, batch):
        if (cost := cost_of(self.kind, batch)) > self.limit:
            raise torch.OutOfMemoryError(f"{cost} is over {self.limit}")
        self.costs.append(cost)
        self.ids.append(batch.id)
        energy = batch.wav.data.square().mean(1)
        inputs = torch.stack([energy, batch.wav.lengths.to(energy.dtype)], 1)[:, None]
        loss = (self.layers(inputs).float() - np.random.random()).square().mean()
        self.log("loss", loss, batch_size=len(batch), sync_dist=True)
        return loss

    def training_step(self, batch):
        return self.loss_of(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        if not self.scheduled:
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.5, 0.1, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def have_equal_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)
