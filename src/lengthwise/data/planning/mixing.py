"""Drawing an epoch from several corpora, or from the values of a column, by weight.

An epoch is a fixed list of *seats*, and each seat holds one utterance. With weights, an utterance
may have several seats, or share one with others and take it in turn.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_FEW_SEATS = 50
_RATES_AN_OCTAVE = 16


@dataclass(frozen=True, kw_only=True, eq=False)
class Shares:
    """How much of an epoch each corpus gets.

    Args:
        weights: Each corpus's share. By default, its share of the data.
        temperature: Shares are raised to the power of 1 / this, and scaled to the same sum.
        values: For each row, the number of its value in a column. The temperature then applies
            to the shares of those values.
        amounts: What each row counts for, such as its seconds. By default 1.
    """

    weights: Sequence[float] | None = None
    temperature: float = 1.0
    values: np.ndarray | None = None
    amounts: np.ndarray | None = None

    def divide(self, order: np.ndarray, corpus_of: np.ndarray) -> list[tuple[np.ndarray, int]]:
        """Split rows by corpus and value. Returns each part, still in order, and its seats."""
        value_of = corpus_of if self.values is None else self.values
        group = (corpus_of.astype(np.int64) * (int(value_of.max()) + 1) + value_of)[order]
        _, first, group = np.unique(group, return_index=True, return_inverse=True)
        firsts, rows = order[first], np.bincount(group).astype(float)
        has = rows if self.amounts is None else np.bincount(group, self.amounts[order])
        gets = has
        if self.weights is not None:
            corpus, weights = corpus_of[firsts], np.array(self.weights)
            total = sum(weights[np.unique(corpus)].tolist())
            gets = has.sum() * weights[corpus] / total * (has / np.bincount(corpus, has)[corpus])
        if self.temperature != 1:
            of_value = np.bincount(value_of[firsts], gets)[value_of[firsts]]
            gets = gets / of_value * (of_value / of_value.max()) ** (1 / self.temperature)
            gets *= has.sum() / gets.sum()
        if self.values is not None:
            pool = _pooled(corpus_of[firsts], gets / has, rows)
            group = pool[group]
            gets, rows, has = (np.bincount(pool, each) for each in (gets, rows, has))
        due = gets * (rows / has)
        if self.values is not None:
            # Rounded as a running sum, so that a corpus's errors do not add up.
            due = np.diff(np.cumsum(due).round(), prepend=0)
        pools = np.split(order[np.argsort(group, kind="stable")], rows.cumsum()[:-1].astype(int))
        return list(zip(pools, (max(round(each), 1) for each in due.tolist()), strict=True))


def _pooled(corpus: np.ndarray, rates: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Number some groups of rows so that those with too few seats to round share theirs.

    `rates` says how often each row of a group is due. Only groups of one corpus are joined: first
    those of like rate, then whatever is still due less than one seat.
    """
    # By mantissa and exponent, since logarithms differ from processor to processor.
    mantissa, exponent = np.frexp(rates.clip(min=np.finfo(float).tiny))
    like = exponent * _RATES_AN_OCTAVE + np.floor(mantissa * 2 * _RATES_AN_OCTAVE)
    pool, due = np.arange(len(rows)), rates * rows
    for least, kind in [(_FEW_SEATS, like), (1, np.zeros(len(rows)))]:
        is_small = np.bincount(pool, due)[pool] < least
        keys = [corpus, np.where(is_small, -1, pool), np.where(is_small, kind, 0)]
        pool = np.unique(np.stack(keys, axis=1), axis=0, return_inverse=True)[1].ravel()
    return pool


class Mixture:
    """The seats of an epoch, and who takes each.

    A corpus that is due more seats than it has utterances repeats whole. Its other seats each
    belong to a few neighbours in `order`, who take turns from epoch to epoch. So a seat's size
    is known ahead, and every utterance comes up regularly.

    Args:
        order: The usable rows, sorted so that neighbours are alike.
        corpus_of: For every row, the number of its corpus.
        shares: None takes every row once.
        rng: Chooses whose turn is first.
        likeness: For every row, its window and its token count, if those who take turns are to
            be alike in tokens too.
    """

    def __init__(
        self,
        order: np.ndarray,
        corpus_of: np.ndarray,
        shares: Shares | None,
        rng: np.random.Generator,
        likeness: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self._pool = order
        self._rows = len(corpus_of)
        self.is_weighted = shares is not None
        if shares is None:
            return
        pools, seats, offset = [], [], 0
        for pool, due in shares.divide(order, corpus_of):
            pools.append(pool if likeness is None else _alike_in_tokens(pool, due, *likeness))
            seats.append(_seats(len(pool), due) + np.array([[offset], [0], [0], [0]]))
            offset += len(pool)
        self._pool = np.concatenate(pools)
        self._first, self._span, self._copy, copies = np.concatenate(seats, axis=1)
        self._copies = copies.astype(np.int32)
        self._phase = np.asarray(rng.integers(self._span))

    @property
    def copies(self) -> np.ndarray | None:
        """For each seat, how often its row is in an epoch at most. None if no row repeats."""
        return self._copies if self.is_weighted and self._copies.max() > 1 else None

    def largest(self, values: np.ndarray) -> np.ndarray:
        """For each seat, the largest value among the rows that may take it."""
        pooled = values[self._pool]
        if not self.is_weighted:
            return pooled
        # In the pool's order, or each gap between two seats would be reduced too.
        largest, shared = pooled[self._first], np.flatnonzero(self._span > 1)
        shared = shared[np.argsort(self._first[shared])]
        edges = np.stack([self._first[shared], (self._first + self._span)[shared]], axis=1).ravel()
        largest[shared] = np.maximum.reduceat(np.append(pooled, pooled[-1]), edges)[::2]
        return largest

    def rows_of(self, seats: slice | np.ndarray) -> np.ndarray:
        """Every row that may take one of these seats, once."""
        if not self.is_weighted:
            return self._pool[seats]
        first, span = self._first[seats], self._span[seats]
        places = np.arange(span.sum()) + np.repeat(first - (np.cumsum(span) - span), span)
        return self._pool[np.unique(places)]

    def rearrange(self, order: np.ndarray) -> None:
        """Put the seats in this order."""
        if not self.is_weighted:
            self._pool = self._pool[order]
            return
        self._first, self._span = self._first[order], self._span[order]
        self._copy, self._copies = self._copy[order], self._copies[order]
        self._phase = self._phase[order]

    def draws(self, epoch: int) -> np.ndarray:
        """For each seat, its row plus the number of rows for each earlier copy of that row."""
        if not self.is_weighted:
            return self._pool.copy()
        rows = self._pool[self._first + (self._phase + epoch) % self._span]
        return rows + self._copy * self._rows


def _alike_in_tokens(
    pool: np.ndarray, due: int, windows: np.ndarray, tokens: np.ndarray
) -> np.ndarray:
    """Sort stretches of the pool by tokens, so that a seat's rows are near on both axes."""
    if not (shared := due % len(pool)):
        return pool
    stretch = np.arange(len(pool)) * math.isqrt(shared) // len(pool)
    return pool[np.lexsort((-tokens[pool], stretch, windows[pool]))]


def _seats(rows: int, due: int) -> np.ndarray:
    """For each seat: its first candidate, their number, which copy it is, and of how many."""
    copies, rest = divmod(due, rows)
    edges = np.arange(rest + 1) * rows // max(rest, 1)
    first = np.concatenate([np.tile(np.arange(rows), copies), edges[:-1]])
    span = np.concatenate([np.ones(rows * copies, np.int64), np.diff(edges)])
    return np.stack([first, span, np.arange(due) // rows, np.full(due, -(-due // rows))])
