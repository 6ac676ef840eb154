"""Padding, variety and speed of the batch plan, beside SpeechBrain's and Lhotse's samplers.

python benchmarks/planning.py [--utterances 100000] [--batch-seconds 200]
"""

import argparse
import time
import warnings

import numpy as np

from lengthwise.data.planning import Budget, Planner

BUCKETS = 30


def ours(durations, seconds):
    planner = Planner(durations, Budget(size=seconds))
    return lambda epoch: list(planner.plan(epoch))


def speechbrain(durations, seconds):
    from speechbrain.dataio.sampler import DynamicBatchSampler

    sampler = DynamicBatchSampler(
        durations, seconds, BUCKETS, shuffle=True, lengths_list=durations.tolist()
    )

    def batches(epoch):
        sampler.set_epoch(epoch)
        return list(sampler)

    return batches


def lhotse(durations, seconds):
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    warnings.filterwarnings("ignore", ".*eagerly read CutSet")
    cuts = CutSet([MonoCut(str(row), 0, each, 0) for row, each in enumerate(durations.tolist())])
    sampler = DynamicBucketingSampler(cuts, max_duration=seconds, num_buckets=BUCKETS, shuffle=True)

    def batches(epoch):
        sampler.set_epoch(epoch)
        return [[int(cut.id) for cut in batch] for batch in sampler]

    return batches


def count_pairs(labels):
    members = np.unique(labels, return_counts=True)[1]
    return int((members * (members - 1) // 2).sum())


def share_meeting_again(first, second, count):
    labels = np.zeros((2, count), np.int64)
    for epoch, batches in enumerate((first, second)):
        for number, rows in enumerate(batches):
            labels[epoch, rows] = number
    return count_pairs(labels[0] * count + labels[1]) / count_pairs(labels[0])


def compare(durations, seconds):
    print(f"{len(durations):,} durations over 1-30 s, {seconds:g} s a batch")
    print(f"{'':12}{'padding':>9}{'pairs again':>13}{'largest':>10}{'batches':>14}{'epoch':>10}")
    for name, make in {"lengthwise": ours, "SpeechBrain": speechbrain, "Lhotse": lhotse}.items():
        batches = make(durations, seconds)
        first = batches(0)
        start = time.process_time()
        second = batches(1)
        elapsed = time.process_time() - start
        padded = np.array([len(rows) * durations[rows].max() for rows in first])
        print(
            f"{name:12}{1 - durations.sum() / padded.sum():9.2%}"
            f"{share_meeting_again(first, second, len(durations)):13.2%}{padded.max():8.1f} s"
            f"{f'{len(first)}, {len(second)}':>14}{elapsed:8.2f} s"
        )


def simulate_ranks(durations, seconds, world_size=1024):
    planner = Planner(durations, Budget(size=seconds))
    plan = planner.plan(0, world_size)
    batches = list(plan)
    padded = np.array([len(rows) * durations[rows].max(initial=0) for rows in batches])
    steps = padded.reshape(-1, world_size)
    is_whole = np.array_equal(np.sort(np.concatenate(batches)), np.arange(len(durations)))
    print(
        f"{world_size} ranks: {plan.steps} steps, then {planner.plan(1, world_size).steps}; "
        f"each utterance once: {is_whole}; fillers: {np.count_nonzero(padded == 0)}; "
        f"largest batch {padded.max():.1f} s; a step's smallest batch is at least "
        f"{(steps.min(axis=1) / steps.max(axis=1)).min():.0%} of its largest"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--utterances", type=int, default=100_000)
    parser.add_argument("--batch-seconds", type=float, default=200)
    arguments = parser.parse_args()
    durations = np.random.default_rng(0).uniform(1, 30, arguments.utterances)
    compare(durations, arguments.batch_seconds)
    simulate_ranks(durations, arguments.batch_seconds)


if __name__ == "__main__":
    main()
