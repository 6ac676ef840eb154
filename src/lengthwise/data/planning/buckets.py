"""Cutting sorted utterances into buckets that hold a whole number of batches.

Utterances are shuffled inside their bucket only. Any cut of a bucket then fits the budget, so
the number of batches is the same in every epoch.
"""

import heapq
import math
from typing import Literal

import numpy as np

from lengthwise.data.planning.budget import Budget
from lengthwise.data.planning.copies import batches_for_copies

Style = Literal["varied", "tight", "fixed"]
# Its number of utterances, and its batch size.
Bucket = tuple[int, int]

# Utterances this close to a bucket's longest join it: they add variety and next to no padding.
_NEAR = 0.99
# A bucket stops growing here, so that an outlier does not thin out many batches.
_FAR = 0.55
# A bucket gets this multiple of the square root of all batches. Larger buckets pad more, and in
# smaller ones the same utterances meet more often. With the root, both fall as the corpus grows.
_VARIETY = 0.45


def reach(rising: np.ndarray, start: int) -> list[int]:
    """How many loads from `start` on equal the first, are near it, and may share its bucket.

    `rising` holds the loads negated, since a binary search needs them in rising order.
    """
    return (
        rising.searchsorted(rising[start] * np.array([1, _NEAR, _FAR]), "right") - start
    ).tolist()


def cut_buckets(
    loads: np.ndarray, budget: Budget, style: Style, copies: np.ndarray | None = None
) -> list[Bucket]:
    """The buckets for loads in falling order, whose rows have so many `copies` in an epoch.

    `varied` buckets leave room to shuffle, `tight` ones pad least, and `fixed` ones hold the
    utterances of one load.
    """
    rising = -loads
    wanted = round(_VARIETY * math.sqrt(budget.batches_taken(loads).sum()))
    buckets: list[Bucket] = []
    start = 0
    while start < len(loads):
        size = budget.capacity(float(loads[start]))
        equal, near, within_reach = reach(rising, start)
        if style == "fixed":
            batches = math.ceil(equal / size)
        elif style == "tight":
            batches = max(near // size, 1)
        else:
            most = math.ceil(within_reach / size)
            batches = max(near // size, min(wanted, most), 2)
            batches = batches_for_copies(copies, start, size, batches, most)
        members = min(batches * size, len(loads) - start)
        start += members
        # The last few join the bucket before, whose batches can then share the shortfall.
        if style != "fixed" and buckets and members < size and members <= buckets[-1][1]:
            earlier, size = buckets.pop()
            members += earlier
        buckets.append((members, size))
    return buckets


def even_out(members: np.ndarray, batches: np.ndarray, world_size: int) -> np.ndarray:
    """Add batches until the ranks divide them, or until each holds a single utterance.

    Each goes where the batches stay fullest.
    """
    batches = batches.copy()
    missing = -int(batches.sum()) % world_size
    roomy = np.flatnonzero(batches < members)[::-1] if missing else np.empty(0, int)

    def entry(bucket: int, added: int) -> tuple[float, int, int]:
        return (added + 1) / (batches[bucket] + 1), -bucket, added

    heap = [entry(bucket, 0) for bucket in roomy.tolist()]
    heapq.heapify(heap)
    while missing and heap:
        _, negated, added = heapq.heappop(heap)
        batches[-negated] += 1
        missing -= 1
        if batches[-negated] < members[-negated]:
            heapq.heappush(heap, entry(-negated, added + 1))
    return batches


def divide(
    starts: np.ndarray, members: np.ndarray, batches: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Cut ranges into batches of `steps` utterances, which may be a fraction.

    Returns a row for each batch: its start, its stop and the number of its range.
    """
    owner = np.repeat(np.arange(len(batches)), batches)
    place = np.arange(len(owner)) - np.repeat(np.cumsum(batches) - batches, batches)
    first = starts[owner] + np.rint(place * steps[owner]).astype(np.int64)
    is_last = place == batches[owner] - 1
    stop = np.where(is_last, (starts + members)[owner], np.roll(first, -1))
    return np.stack([first, stop, owner], axis=1)
