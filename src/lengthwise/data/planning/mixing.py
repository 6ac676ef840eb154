"""Drawing an epoch from several corpora by weight."""

from collections.abc import Sequence

import numpy as np


class Mixture:
    """The seats of an epoch, and who takes each.

    A corpus that is due more seats than it has utterances repeats whole. Its other seats each
    belong to a few neighbours in `order`, who take turns from epoch to epoch. So a seat's size
    is known ahead, and every utterance comes up regularly.

    Args:
        order: The usable rows, sorted so that neighbours are alike.
        corpus_of: For every row, the number of its corpus.
        weights: Each corpus's share of the epoch's utterances; None takes every row once.
        rng: Chooses whose turn is first.
    """

    def __init__(
        self,
        order: np.ndarray,
        corpus_of: np.ndarray,
        weights: Sequence[float] | None,
        rng: np.random.Generator,
    ) -> None:
        self._pool = order
        self._rows = len(corpus_of)
        self._weighted = weights is not None
        if weights is None:
            return
        pools = [order[corpus_of[order] == corpus] for corpus in range(len(weights))]
        total = sum(weight for weight, pool in zip(weights, pools, strict=True) if len(pool))
        seats, offset = [], 0
        for weight, pool in zip(weights, pools, strict=True):
            if len(pool):
                due = max(round(len(order) * weight / total), 1)
                seats.append(_seats(len(pool), due) + np.array([[offset], [0], [0]]))
                offset += len(pool)
        self._pool = np.concatenate(pools)
        self._first, self._span, self._copy = np.concatenate(seats, axis=1)
        self._phase = np.asarray(rng.integers(self._span))

    def largest(self, values: np.ndarray) -> np.ndarray:
        """For each seat, the largest value among the rows that may take it."""
        pooled = values[self._pool]
        if not self._weighted:
            return pooled
        edges = np.stack([self._first, self._first + self._span], axis=1).ravel()
        return np.maximum.reduceat(np.append(pooled, pooled[-1]), edges)[::2]

    def sort(self, loads: np.ndarray, windows: np.ndarray) -> None:
        """Put the seats in order of window, then of falling load."""
        if self._weighted:
            order = np.lexsort((-self.largest(loads), self.largest(windows)))
            self._first, self._span = self._first[order], self._span[order]
            self._copy, self._phase = self._copy[order], self._phase[order]

    def draws(self, epoch: int) -> np.ndarray:
        """For each seat, its row plus the number of rows for each earlier copy of that row."""
        if not self._weighted:
            return self._pool.copy()
        rows = self._pool[self._first + (self._phase + epoch) % self._span]
        return rows + self._copy * self._rows


def _seats(rows: int, due: int) -> np.ndarray:
    """Three rows: where each seat's candidates start, how many there are, and which copy it is."""
    copies, rest = divmod(due, rows)
    edges = np.arange(rest + 1) * rows // max(rest, 1)
    first = np.concatenate([np.tile(np.arange(rows), copies), edges[:-1]])
    span = np.concatenate([np.ones(rows * copies, np.int64), np.diff(edges)])
    return np.stack([first, span, np.arange(due) // rows])
