"""What stays the same in every epoch: the seats (see `mixing`), cut into buckets."""

from dataclasses import dataclass

import numpy as np

from lengthwise.data.planning.buckets import Bucket, Style, cut_buckets, divide, even_out
from lengthwise.data.planning.budget import Budget
from lengthwise.data.planning.cells import cut_cells
from lengthwise.data.planning.copies import thinned
from lengthwise.data.planning.locality import ShuffleWindows
from lengthwise.data.planning.mixing import Mixture


@dataclass(frozen=True, eq=False)
class Seating:
    """A mixture's seats, in buckets. The arrays have an entry for each bucket."""

    mixture: Mixture
    members: np.ndarray
    batch_sizes: np.ndarray
    loads: np.ndarray
    window: np.ndarray
    shapes: np.ndarray | None
    """The size and the token count to pad to."""
    counts_only: bool
    has_copies: bool
    """Whether rows repeat, and the buckets have room to keep their copies apart."""

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.members) - self.members

    @property
    def batches(self) -> np.ndarray:
        return -(-self.members // self.batch_sizes)

    def cuts(self, world_size: int) -> np.ndarray:
        """A row for each batch, in order of seat: its start, its stop and its bucket."""
        batches = even_out(self.members, self.batches, world_size)
        # Unless a batch size is promised, the last few are spread out, not left as a tiny batch.
        is_promised = self.shapes is not None or (self.counts_only and world_size == 1)
        whole = is_promised & (batches == self.batches)
        steps = np.where(whole, self.batch_sizes, self.members / batches)
        return divide(self.starts, self.members, batches, steps)


def seat(
    mixture: Mixture,
    windows: ShuffleWindows,
    sizes: np.ndarray,
    tokens: np.ndarray,
    budget: Budget,
    style: Style,
    *,
    by_tokens: bool = False,
    separates_copies: bool = True,
) -> Seating:
    """Order the mixture's seats and cut them into buckets, given each row's size and tokens."""
    window = mixture.largest(windows.of_row)
    keys = loads = mixture.largest(budget.loads(sizes, tokens))
    # Cells would part the neighbours in a sorted shard, so there each epoch sorts runs instead.
    in_cells = by_tokens & ~np.array(windows.in_runs)
    if by_tokens:
        keys = np.where(in_cells[window], mixture.largest(budget.size_loads(sizes)), loads)
    if mixture.is_weighted:
        mixture.rearrange(order := np.lexsort((-keys, window)))
        window, keys, loads = window[order], keys[order], loads[order]

    copies = mixture.copies if separates_copies else None
    counts = mixture.largest(tokens) if by_tokens else tokens
    order = np.arange(len(keys) * by_tokens)
    edges = [0, *(np.flatnonzero(np.diff(window)) + 1).tolist(), len(keys)]
    buckets: list[Bucket] = []
    for part in map(slice, edges, edges[1:]):
        own = None if copies is None else copies[part]
        if in_cells[window[part.start]]:
            within, cells = cut_cells(keys[part], counts[part], budget, own)
            order[part] = part.start + within
            buckets += cells
        else:
            buckets += cut_buckets(keys[part], budget, style, own)
    if by_tokens:
        mixture.rearrange(order)
        loads, copies = loads[order], None if copies is None else copies[order]

    members, batch_sizes = np.array(buckets).T
    starts, shapes = np.cumsum(members) - members, None
    if copies is not None:
        batch_sizes = thinned(members, batch_sizes, copies)
    if style == "fixed":
        widest = [np.maximum.reduceat(mixture.largest(each), starts) for each in (sizes, tokens)]
        shapes = np.stack(widest, axis=1).astype(np.int64)
    tops = np.maximum.reduceat(loads, starts)
    has_copies = copies is not None
    return Seating(
        mixture, members, batch_sizes, tops, window[starts], shapes, budget.counts_only, has_copies
    )
