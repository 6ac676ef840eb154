"""Keeping the copies of a repeated utterance out of each other's batches.

That can be done if a bucket has as many full batches as any of its rows has copies.
"""

from itertools import cycle, islice

import numpy as np


def batches_for_copies(
    copies: np.ndarray | None, start: int, size: int, batches: int, most: int
) -> int:
    """Raise the batches of the bucket at `start`, up to `most`, until its copies have one each."""
    while copies is not None:
        needed = min(int(copies[start : start + batches * size].max()), most)
        if needed <= batches:
            break
        batches = needed
    return batches


def thinned(members: np.ndarray, sizes: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """The batch sizes, lowered where a bucket could not be widened enough."""
    needed = np.maximum.reduceat(copies, np.cumsum(members) - members)
    return np.minimum(sizes, np.maximum(members // needed, 1))


def separate_copies(
    draws: np.ndarray, corpus_rows: int, cuts: np.ndarray, rng: np.random.Generator
) -> None:
    """Swap members between a bucket's batches, in place, until none holds a row twice.

    `cuts` has each batch's start, stop and bucket, and covers `draws` in order.
    """
    batch_of = np.repeat(np.arange(len(cuts)), cuts[:, 1] - cuts[:, 0])
    rows, buckets = draws % corpus_rows, cuts[:, 2].copy()
    keys = np.sort(batch_of * corpus_rows + rows)
    is_doubled = np.zeros(len(cuts), bool)
    is_doubled[keys[1:][keys[1:] == keys[:-1]] // corpus_rows] = True
    for bucket in np.unique(buckets[is_doubled]).tolist():
        own = slice(*buckets.searchsorted([bucket, bucket + 1]))
        seats = slice(cuts[own.start, 0], cuts[own.stop - 1, 1])
        members = _Members(rows[seats], cuts[own, :2] - seats.start, rng)
        for batch in np.flatnonzero(is_doubled[own]).tolist():
            members.separate(batch)
        draws[seats] = draws[seats][members.order]


class _Members:
    """One bucket's rows, by batch. Each swap leaves fewer doubles than there were.

    Batches are gone through from their ends, since `longest_first` has chosen their heads.
    """

    def __init__(self, rows: np.ndarray, edges: np.ndarray, rng: np.random.Generator) -> None:
        listed = rows.tolist()
        self.order = list(range(len(listed)))
        self._starts = edges[:, 0].tolist()
        self._batches = [listed[start:stop] for start, stop in edges.tolist()]
        self._others = cycle(rng.permutation(len(edges)).tolist())

    def separate(self, number: int) -> None:
        batch = self._batches[number]
        while len(held := set(batch)) < len(batch):
            first = dict(zip(reversed(batch), reversed(range(len(batch))), strict=True))
            for at in [at for at, row in enumerate(batch) if first[row] != at]:
                self._swap(number, at, held)

    def _swap(self, number: int, at: int, held: set[int]) -> None:
        """Trade a double for a row that its batch lacks, or for another batch's double."""
        batch, order = self._batches[number], self.order
        for other in islice(self._others, len(self._batches)):
            theirs = self._batches[other]
            for place in () if batch[at] in theirs else reversed(range(len(theirs))):
                if theirs[place] not in held or theirs.count(theirs[place]) > 1:
                    held.add(theirs[place])
                    batch[at], theirs[place] = theirs[place], batch[at]
                    here, there = self._starts[number] + at, self._starts[other] + place
                    order[here], order[there] = order[there], order[here]
                    return
        raise AssertionError("A bucket has fewer full batches than one of its rows has copies.")
