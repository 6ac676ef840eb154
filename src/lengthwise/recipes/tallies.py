"""Counting errors as integers, so that no division into batches or ranks changes a rate."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist


class ErrorCounts(tuple[int, int]):
    """A batch's errors and cases for one metric, made from a pair for each utterance."""

    each: list[tuple[int, int]]

    def __new__(cls, errors: Iterable[int], cases: Iterable[int]) -> "ErrorCounts":
        each = list(zip(map(int, errors), map(int, cases), strict=True))
        counts = super().__new__(cls, (sum(n for n, _ in each), sum(n for _, n in each)))
        counts.each = each
        return counts

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(zip(*self.each, strict=True))


class ColumnTallies:
    """For each value of some columns, each metric's errors and cases."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, str], Any] = defaultdict(int)

    def add(self, column: str, values: Sequence[Any], counts: Sequence[ErrorCounts]) -> None:
        by_utterance = np.array([each.each for each in counts]).swapaxes(0, 1)
        for value, own in zip(values, by_utterance, strict=True):
            self._sums[column, "none" if value in (None, "") else str(value)] += own

    def totals(self, world_size: int) -> dict[str, list[list[int]]]:
        """By `COLUMN/VALUE`, the sums over all ranks, which may each have seen other values."""
        ranks: list[Any] = [self._sums] * world_size
        if world_size > 1:
            dist.all_gather_object(ranks, self._sums)
        keys = sorted({key for sums in ranks for key in sums})
        return {
            "/".join(key): np.sum([sums[key] for sums in ranks if key in sums], axis=0).tolist()
            for key in keys
        }
