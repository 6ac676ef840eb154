"""Keeping reads from archives close together, by shuffling within windows of nearby rows."""

from typing import NamedTuple

import numpy as np

# A block is this many batches' worth of utterances that lie side by side in an archive.
_BLOCK_BATCHES = 16
# Batches mix the utterances of this many blocks, which is all that a reader has to hold.
_WINDOW_BLOCKS = 4
# Ranks line their batches up by size within this many steps.
_ROUND_STEPS = 16
_RUNS_PER_BATCH = 3
_SHORTEST_RUN = 4
# Runs are sorted by tokens into this many classes, and shuffled within each.
_TOKEN_CLASSES = 8


class ShuffleWindows(NamedTuple):
    """Groups of rows that are batched among themselves. Window 0 holds the plain files."""

    of_row: np.ndarray
    stream: list[int]
    """For each window, a number that it shares with those to be read before or after it."""
    in_runs: list[bool]
    """For each window, whether rows of like size lie side by side, so that runs are cheap."""

    @property
    def in_sequence(self) -> bool:
        return len(set(self.stream)) < len(self.stream)


def find_windows(
    archive: np.ndarray | None,
    corpus_of: np.ndarray,
    sizes: np.ndarray,
    batches_taken: np.ndarray,
    rng: np.random.Generator,
) -> ShuffleWindows:
    """Group the rows, given each one's archive (-1 for a plain file)."""
    windows = ShuffleWindows(np.zeros(len(corpus_of), np.int32), [0], [False])
    if archive is None:
        return windows
    for corpus in range(int(corpus_of[-1]) + 1):
        rows = np.flatnonzero((corpus_of == corpus) & (archive >= 0))
        if len(rows) == 0:
            continue
        rows = rows[np.argsort(archive[rows], kind="stable")]
        in_runs = _sorted_inside(archive[rows], sizes[rows])
        window = np.zeros(len(rows), int) if in_runs else _deal_blocks(batches_taken[rows], rng)
        windows.of_row[rows] = window + len(windows.stream)
        windows.stream.extend([corpus + 1] * (int(window.max()) + 1))
        windows.in_runs.extend([in_runs] * (int(window.max()) + 1))
    return windows


def _sorted_inside(archive: np.ndarray, sizes: np.ndarray) -> bool:
    change = np.diff(sizes)[np.diff(archive) == 0]
    return bool(len(change) and ((change >= 0).all() or (change <= 0).all()))


def _deal_blocks(batches_taken: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    before = np.cumsum(batches_taken) - batches_taken
    block = (before // _BLOCK_BATCHES).astype(np.int64)
    blocks = int(block[-1]) + 1
    return (rng.permutation(blocks) % max(blocks // _WINDOW_BLOCKS, 1))[block]


def shuffle_runs(
    draws: np.ndarray, batch_size: int, rng: np.random.Generator, tokens: np.ndarray | None = None
) -> None:
    """Shuffle in place, keeping short runs of neighbouring rows together.

    With the token count of every row of the corpus, runs go beside others that are as wide.
    """
    length = max(batch_size // _RUNS_PER_BATCH, min(_SHORTEST_RUN, batch_size))
    run = (np.arange(len(draws)) + rng.integers(length)) // length
    in_order = np.sort(draws)
    if tokens is None:
        place = rng.permutation(len(draws) // length + 2)
    else:
        # Shorter runs sort better, and parting rows that are no neighbours costs no read.
        is_first = np.append(True, (np.diff(run) > 0) | (np.diff(in_order) > 1))
        run = np.cumsum(is_first) - 1
        widest = np.maximum.reduceat(tokens[in_order % len(tokens)], np.flatnonzero(is_first))
        place = rng.permutation(len(widest))
        rank = np.argsort(np.lexsort((place, widest)))
        place += rank * _TOKEN_CLASSES // len(place) * len(place)
    draws[:] = in_order[np.argsort(place[run], kind="stable")]


def read_in_sequence(
    window: np.ndarray,
    stream: np.ndarray,
    load: np.ndarray,
    world_size: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Order batches so that each rank works through its own windows, one after another.

    Returns steps × ranks batch numbers; those past the last batch stand for fillers.
    """
    count = len(window)
    turn = rng.permutation(int(window.max()) + 1)[window]
    order = np.lexsort((rng.permutation(count), turn))
    # Corpora advance side by side, so that none is left for the end of the epoch.
    progress = np.empty(count)
    for each in np.unique(stream):
        own = order[stream[order] == each]
        progress[own] = (np.arange(len(own)) + 0.5) / len(own)
    steps = -(-count // world_size)
    fillers = np.arange(count, steps * world_size)
    table = np.append(np.argsort(progress, kind="stable"), fillers).reshape(world_size, steps).T
    load = np.append(load, np.zeros(len(fillers)))
    for start in range(0, steps, _ROUND_STEPS):
        part = table[start : start + _ROUND_STEPS]
        by_load = np.take_along_axis(part, np.argsort(load[part], axis=0, kind="stable"), axis=0)
        part[:] = by_load[rng.permutation(len(part))]
    return table
