"""Padding, variety and speed of the batch plan, beside SpeechBrain's and Lhotse's samplers.

With token counts too, it stands beside fixed buckets on two axes.

python benchmarks/planning.py [--utterances 100000] [--batch-seconds 200] [--timed 10000000]
"""

import argparse
import time
import warnings

import numpy as np

from lengthwise.data.planning import Budget, Planner

BUCKETS, TOKEN_BUCKETS = 30, 5


def speech(count, tokens_per_second=15):
    """Durations over 1-30 s, and token counts at a log-normal speaking rate."""
    rng = np.random.default_rng(0)
    durations = rng.uniform(1, 30, count)
    rates = tokens_per_second * rng.lognormal(0, 0.25, count)
    return durations, np.ceil(durations * rates).astype(np.int32)


def ours(durations, seconds, **options):
    planner = Planner(durations, Budget(size=seconds), **options)
    return lambda epoch: list(planner.plan(epoch))


def fixed_buckets(durations, seconds, tokens):
    """Buckets of equal total duration, each cut into equal parts by token count."""
    order = np.argsort(durations)
    total = np.cumsum(durations[order])
    edges = total.searchsorted(total[-1] * np.arange(1, BUCKETS) / BUCKETS)
    cells = [
        (cell, int(seconds / durations[bucket].max()))
        for bucket in np.split(order, edges)
        for cell in np.array_split(bucket[np.argsort(tokens[bucket])], TOKEN_BUCKETS)
    ]

    def batches(epoch):
        rng = np.random.default_rng(epoch)
        parts = (np.split(rng.permutation(cell), range(n, len(cell), n)) for cell, n in cells)
        return [batch for part in parts for batch in part]

    return batches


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


def padding(batches, sizes):
    return 1 - sizes.sum() / sum(len(rows) * sizes[rows].max() for rows in batches)


def compare_axes(durations, tokens, seconds):
    two_axes = {"tokens": tokens, "by_tokens": True}
    # As `lengthwise pack` lays them out: an hour to a shard, sorted inside.
    shards = (np.cumsum(durations) // 3600).astype(int)
    packed = np.lexsort((durations, shards))
    in_shards = two_axes | {"tokens": tokens[packed], "archives": shards}
    same = np.arange(len(durations))
    contenders = {
        "duration": (same, ours(durations, seconds)),
        "duration, tokens": (same, ours(durations, seconds, **two_axes)),
        f"{BUCKETS} x {TOKEN_BUCKETS} buckets": (same, fixed_buckets(durations, seconds, tokens)),
        "both, packed": (packed, ours(durations[packed], seconds, **in_shards)),
        "both, other tars": (same, ours(durations, seconds, **two_axes, archives=shards)),
    }
    print(f"\n{'bucketed by':18}{'audio':>8}{'tokens':>8}{'pairs again':>13}{'batches':>9}")
    for name, (order, batches) in contenders.items():
        first = batches(0)
        print(
            f"{name:18}{padding(first, durations[order]):8.2%}{padding(first, tokens[order]):8.2%}"
            f"{share_meeting_again(first, batches(1), len(order)):13.2%}{len(first):9}"
        )


def time_two_axes(count, seconds):
    durations, tokens = speech(count)
    start = time.process_time()
    planner = Planner(durations, Budget(size=seconds), tokens=tokens, by_tokens=True)
    ready = time.process_time()
    plan = planner.plan(0)
    print(
        f"{count:,} utterances on two axes: {ready - start:.1f} s once, and "
        f"{time.process_time() - ready:.1f} s an epoch; {plan.padding(durations):.2%} and "
        f"{plan.padding(tokens):.2%} padding"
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
    parser.add_argument("--timed", type=int, default=10_000_000, help="utterances to time")
    arguments = parser.parse_args()
    durations, tokens = speech(arguments.utterances)
    compare(durations, arguments.batch_seconds)
    simulate_ranks(durations, arguments.batch_seconds)
    compare_axes(durations, tokens, arguments.batch_seconds)
    time_two_axes(arguments.timed, arguments.batch_seconds)


if __name__ == "__main__":
    main()
