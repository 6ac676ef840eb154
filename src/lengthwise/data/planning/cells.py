"""Buckets on two axes: bands of like size, each cut into cells of like token count."""

import math

import numpy as np

from lengthwise.data.planning.buckets import Bucket, reach
from lengthwise.data.planning.budget import Budget
from lengthwise.data.planning.copies import batches_for_copies

# As in `buckets`, but lower, since a larger cell pads more on both axes.
_VARIETY = 0.3
# A band has this multiple of the root of all cells. More of them trade audio padding for tokens'.
_CELLS_ACROSS = 0.45
_POINTS_PER_CELL = 4


def cut_cells(
    size_loads: np.ndarray, tokens: np.ndarray, budget: Budget, copies: np.ndarray | None
) -> tuple[np.ndarray, list[Bucket]]:
    """For utterances in falling order of size, a new order and the buckets that it is cut into."""
    token_loads = tokens / (budget.tokens or math.inf)
    taken = np.cumsum(budget.batches_taken(np.maximum(size_loads, token_loads)))
    per_cell = max(_VARIETY * math.sqrt(taken[-1]), 2)
    per_band = per_cell * max(_CELLS_ACROSS * math.sqrt(taken[-1] / per_cell), 2)
    rising, order = -size_loads, np.arange(len(tokens))
    buckets: list[Bucket] = []
    start = 0
    while start < len(tokens):
        top = float(size_loads[start])
        _, near, within_reach = reach(rising, start)
        wanted = int(taken.searchsorted(taken[start] + per_band)) - start
        members = max(near, min(wanted, within_reach))
        size = budget.capacity(max(top, token_loads[start : start + members].max()))
        batches = max(round(members / size), 2)
        batches = batches_for_copies(copies, start, size, batches, -(-within_reach // size))
        stop = start + batches * size
        # The last few join this band.
        stop = len(tokens) if len(tokens) - stop < size else stop
        band = order[start:stop] = start + np.argsort(-tokens[start:stop], kind="stable")
        loads = np.maximum(top, token_loads[band])
        cells = max(round(budget.batches_taken(loads).sum() / per_cell), 1)
        edges = _edges(tokens[band], cells, size)
        buckets += _cut_band(loads, edges, budget, None if copies is None else copies[band])
        start = stop
    return order, buckets


def _edges(tokens: np.ndarray, cells: int, batch_size: int) -> list[float]:
    """Where cells of falling token counts should end, so that each has as much padding.

    A cell's padding goes with its members times its range, so cells are smaller in the tails.
    """
    if cells == 1:
        return [len(tokens)]
    # From half a batch in, since the few highest counts pad only the batches that they are in.
    first = min(batch_size // 2, len(tokens) - 1)
    places = np.linspace(first, len(tokens) - 1, _POINTS_PER_CELL * cells + 1)
    # The constant divides equal counts evenly.
    shares = np.append(0, np.cumsum(np.sqrt(1e-3 - np.diff(tokens[places.astype(int)]))))
    inner = np.interp(np.arange(1, cells) / cells * shares[-1], shares, places)
    return [*inner.tolist(), len(tokens)]


def _cut_band(
    loads: np.ndarray, edges: list[float], budget: Budget, copies: np.ndarray | None
) -> list[Bucket]:
    """Cells of whole batches, for loads in falling order, that end near these edges."""
    cells: list[Bucket] = []
    start = 0
    for edge in edges:
        if start >= min(edge, len(loads)):
            continue
        size, left = budget.capacity(float(loads[start])), len(loads) - start
        batches = max(round((edge - start) / size), 2)
        batches = batches_for_copies(copies, start, size, batches, left)
        rest = left - batches * size
        # What would be too little for a cell of its own stays in this one.
        fewest = 2 if copies is None else max(int(copies[-max(rest, 1) :].max()), 2)
        members = left if edge == len(loads) or rest < fewest * size else batches * size
        cells.append((members, size))
        start += members
    return cells
