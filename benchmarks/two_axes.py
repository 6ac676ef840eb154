"""Utterances a second in training, with batches grouped by duration alone and by tokens too.

python benchmarks/two_axes.py [--batches 24] [--device cpu]

Each plan covers the 100,000 utterances of planning.py. Its batches are sorted by frames × tokens,
an even sample of them is timed on noise, and the mean is scaled to the plan's epoch.
"""

import argparse
from functools import partial

import numpy as np
import torch
from planning import speech
from timing import median_seconds

import lengthwise as lw
from lengthwise.data.planning import Budget, Planner
from lengthwise.recipes import AttentionModel, TransducerModel

RATE, VOCABULARY, TOKENS_PER_SECOND = 8000, 128, 4


def sample(plan, durations, tokens, count):
    batches = sorted(plan, key=lambda r: len(r) * durations[r].max() * tokens[r].max())
    return [batches[int((at + 0.5) / count * len(batches))] for at in range(count)]


def example(seconds, count):
    ids = torch.randint(4, VOCABULARY, (count,))
    bos, eos = torch.tensor([1]), torch.tensor([2])
    fields = {"tokens_bos": torch.cat([bos, ids]), "tokens_eos": torch.cat([ids, eos])}
    return {"wav": torch.randn(int(seconds * RATE)), "tokens": ids, **fields}


def step(model, optimizer, batch):
    model.loss_of(batch).backward()
    optimizer.step()
    optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=24)
    parser.add_argument("--batch-seconds", type=float, default=200)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    durations, tokens = speech(100_000, TOKENS_PER_SECOND)
    planner = partial(Planner, durations, Budget(size=arguments.batch_seconds), tokens=tokens)
    plans = {"duration": planner().plan(0), "duration, tokens": planner(by_tokens=True).plan(0)}
    samples = [sample(plan, durations, tokens, arguments.batches) for plan in plans.values()]

    for kind in (AttentionModel, TransducerModel):
        torch.manual_seed(0)
        model = kind(VOCABULARY, sample_rate=RATE).to(arguments.device)
        optimizer, seconds = torch.optim.AdamW(model.parameters(), 1e-5), []
        for pair in zip(*samples, strict=True):
            batches = [lw.PaddedBatch([example(durations[r], tokens[r]) for r in p]) for p in pair]
            steps = [partial(step, model, optimizer, b.to(arguments.device)) for b in batches]
            seconds.append([*median_seconds(dict(enumerate(steps)), repeats=1).values()])
        epochs = np.mean(seconds, axis=0) * [plan.steps for plan in plans.values()]
        speeds = len(durations) / epochs
        told = "; ".join(f"{name}: {each:.1f}" for name, each in zip(plans, speeds, strict=True))
        print(f"{kind.__name__}, utterances a second. {told} ({speeds[1] / speeds[0]:.2f} times)")


if __name__ == "__main__":
    main()
