"""Finding the batches that need the most memory, for a model whose costs are not known.

Here `sizes` and `tokens` are by row of the corpus, unless a function says otherwise.
"""

from collections.abc import Iterator

import numpy as np

from lengthwise.data.planning.seating import Seating

PaddedShape = tuple[int, int]


def _costliest(counts: np.ndarray, widths: np.ndarray, token_widths: np.ndarray) -> list[int]:
    """Among batches of so many utterances, padded so far, the worst by each usual kind of cost.

    The first is the longest, and the next the fullest.
    """
    if not widths.any():
        return []
    counts = counts * (widths > 0)
    counts, frames, tokens = (each.astype(np.float64) for each in (counts, widths, token_widths))
    costs = [
        counts * frames,  # convolutions and recurrent layers
        counts * frames * frames,  # self-attention
        counts * frames * tokens,  # cross-attention and transducers
        counts * tokens,  # a decoder and its logits
        counts * tokens * tokens,  # a decoder's self-attention
        counts,  # a model that pads everything to one length
    ]
    costs = [each / each.max() for each in costs if each.any()]
    # A real model has several of these costs, and their sum can peak where none of them does.
    measures = [counts * (frames == frames.max()), *costs, sum(costs[:-1])]
    return list(dict.fromkeys(int(np.argmax(each)) for each in measures))


def _costliest_buckets(
    seating: Seating, cuts: np.ndarray, sizes: np.ndarray, tokens: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    """For sizes and tokens by seat: the seats that can fill each worst batch, and its cut."""
    counts = cuts[:, 1] - cuts[:, 0]
    largest = np.lexsort((-counts, cuts[:, 2]))[np.unique(cuts[:, 2], return_index=True)[1]]
    bucket = np.repeat(np.arange(len(largest)), seating.members)
    if seating.shapes is not None:
        sizes, tokens = seating.shapes[bucket].T
    # In batches of one the longest and the wordiest never meet, so each seat stands for itself.
    starts = np.flatnonzero(np.append(True, np.diff(bucket) > 0) | (counts[largest] == 1)[bucket])
    cut_of, stops = largest[bucket[starts]], np.append(starts[1:], len(bucket))
    widths = (np.maximum.reduceat(each, starts) for each in (sizes, tokens))
    for at in _costliest(counts[cut_of], *widths):
        yield slice(starts[at], stops[at]), cuts[cut_of[at]]


def worst_possible(
    seating: Seating, sizes: np.ndarray, tokens: np.ndarray
) -> Iterator[tuple[np.ndarray, PaddedShape | None]]:
    """The rows and the shapes of the worst batches of any epoch, without rows of size 0."""
    mixture, shapes = seating.mixture, seating.shapes
    cuts = seating.cuts(1)  # More ranks only split batches.
    by_seat = [mixture.largest(sizes), mixture.largest(tokens)]
    if shapes is None:
        # Rows that take turns at a seat may be largest on different axes, and alone never meet.
        is_alone = np.repeat(seating.members == seating.batches, seating.members)
        rows = mixture.rows_of(is_alone)
        for at in _costliest(np.ones(len(rows)), sizes[rows], tokens[rows]):
            yield rows[[at]], None
        by_seat = [np.where(is_alone, 0, each) for each in by_seat]
    for seats, (start, stop, bucket) in _costliest_buckets(seating, cuts, *by_seat):
        rows = mixture.rows_of(seats)
        rows = rows[np.argsort(-sizes[rows], kind="stable")[: np.count_nonzero(sizes[rows])]]
        if len(rows):
            first = rows[sorted({0, int(tokens[rows].argmax())})]
            rows = np.resize(np.append(first, rows[~np.isin(rows, first)]), stop - start)
            yield rows, None if shapes is None else tuple(shapes[bucket].tolist())


def form_worst(
    seating: Seating, draws: np.ndarray, cuts: np.ndarray, sizes: np.ndarray, tokens: np.ndarray
) -> None:
    """Swap draws in place to make the worst batches that any shuffle of them could give."""
    rows = draws % len(sizes)
    sizes, tokens = sizes[rows], tokens[rows]
    for seats, (start, stop, _) in _costliest_buckets(seating, cuts, sizes, tokens):
        if stop - start > 1:
            longest, wordiest = (draws[seats][each[seats].argmax()] for each in (sizes, tokens))
            for place, chosen in enumerate(dict.fromkeys([longest, wordiest]), start):
                origin = seats.start + np.argmax(draws[seats] == chosen)
                draws[origin], draws[place] = draws[place], chosen


def worst_cuts(
    seating: Seating, draws: np.ndarray, cuts: np.ndarray, sizes: np.ndarray, tokens: np.ndarray
) -> list[int]:
    """Which of an epoch's batches, given in order of seat, are the worst."""
    rows, edges = np.append(draws, 0) % len(sizes), cuts[:, :2].ravel()
    widths = [np.maximum.reduceat(each[rows], edges)[::2] for each in (sizes, tokens)]
    if seating.shapes is not None:
        widths = list(seating.shapes[cuts[:, 2]].T)
    return _costliest(cuts[:, 1] - cuts[:, 0], *widths)
