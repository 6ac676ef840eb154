"""One epoch's batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Plan:
    """The rows that each rank takes at each step of an epoch. Made by `Planner.plan`."""

    epoch: int
    _draws: np.ndarray
    _table: np.ndarray
    """Steps × ranks × (start, stop, bucket), the first two being places in `_draws`."""
    _corpus_rows: int
    _shapes: np.ndarray | None

    @property
    def steps(self) -> int:
        """The number of batches that each rank takes."""
        return self._table.shape[0]

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._table.shape[1]

    def rows(self, step: int, rank: int = 0) -> np.ndarray:
        """The corpus rows of one batch. None at all means that the rank needs a filler."""
        start, stop, _ = self._table[step, rank]
        return self._draws[start:stop] % self._corpus_rows

    def copies(self, step: int, rank: int = 0) -> np.ndarray:
        """For each of `rows`, a number that tells its repeats in a weighted epoch apart."""
        start, stop, _ = self._table[step, rank]
        return self._draws[start:stop] // self._corpus_rows

    def shape(self, step: int, rank: int = 0) -> tuple[int, int] | None:
        """The size and the token count to pad to, where the planner was given `shapes`."""
        if self._shapes is None:
            return None
        size, tokens = self._shapes[self._table[step, rank, 2]].tolist()
        return size, tokens

    def __iter__(self) -> Iterator[np.ndarray]:
        """The rows of every batch, step by step and rank by rank."""
        for step, rank in np.ndindex(self.steps, self.world_size):
            yield self.rows(step, rank)

    def padding(self, sizes: np.ndarray) -> float:
        """The share of the epoch's padded size that is padding, for rows of these sizes."""
        batches = self._table.reshape(-1, 3)
        start, stop, bucket = batches[batches[:, 1] > batches[:, 0]].T
        order = np.argsort(start)
        edges = np.stack([start[order], stop[order]], axis=1).ravel()
        drawn = np.append(np.asarray(sizes, float)[self._draws % self._corpus_rows], 0)
        widths = np.maximum.reduceat(drawn, edges)[::2]
        if self._shapes is not None:
            widths = self._shapes[bucket[order], 0]
        real, padded = np.add.reduceat(drawn, edges)[::2].sum(), widths @ (stop - start)[order]
        return float(1 - real / padded) if padded else 0.0
