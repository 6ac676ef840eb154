"""Between a padded batch and Kaldi's view of it: rows with indexes, and no padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lengthwise.errors import ConfigError, LengthError
from lengthwise.kaldi.indexes import Indexes, IndexVector

# torch is imported where it is used, so that reading a corpus's tables does not load it.
if TYPE_CHECKING:
    from torch import Tensor

    from lengthwise.padded import PaddedData

_ORDERS = ("utterance", "time")
# Without a batch size, an `n` this far above the number of rows is taken for damaged data.
_MOST_EMPTY = 1 << 16


class FrameLayout(NamedTuple):
    """How the steps of a batch are numbered and ordered: `to_rows(padded, *layout)`.

    Attributes:
        first_t: The `t` of the first step, or of each utterance's. Left context makes it negative.
        step: The distance in `t` between steps: the subsampling factor.
        order: "utterance" (all of one, then the next) or "time" (Kaldi's sorted order).
    """

    first_t: int | Sequence[int] = 0
    step: int = 1
    order: str = "utterance"


def to_rows(
    padded: PaddedData,
    first_t: int | Sequence[int] = 0,
    step: int = 1,
    order: str = "utterance",
    *,
    like: Indexes | None = None,
) -> tuple[Tensor, IndexVector]:
    """The real steps of a batch as rows, and an index for each. Gradients pass through.

    Args:
        padded: The batch.
        first_t: See `FrameLayout`.
        step: See `FrameLayout`.
        order: See `FrameLayout`.
        like: In place of those three, the very indexes to use: undoes `from_rows`.

    Returns:
        The rows, one for each real step, and their indexes.

    Raises:
        LengthError: If the indexes of `like` give other counts than the batch has.
        ConfigError: For an unknown `order`, or `like` together with the other options.
    """
    import torch

    from lengthwise.padded.data import require_padded

    padded = require_padded(padded, "to_rows")
    counts = padded.host_counts.numpy()
    if like is None:
        indexes, places = _numbered(counts, FrameLayout(first_t, step, order))
    elif (np.any(first_t), step, order) != (False, 1, _ORDERS[0]):
        raise ConfigError("like= fixes the indexes, so first_t, step and order cannot be given.")
    else:
        indexes = IndexVector(like)
        places, found = _places(indexes, len(counts))
        if not np.array_equal(found, counts):
            raise LengthError(
                f"The indexes have counts {found.tolist()}, but the batch has {counts.tolist()}."
            )
    members = torch.from_numpy(indexes.n.astype(np.int64))
    return padded.data.movedim(padded.time_dim, 1)[members, torch.from_numpy(places)], indexes


def from_rows(
    rows: Tensor | NDArray[Any],
    indexes: Indexes,
    *,
    batch_size: int | None = None,
    ids: Sequence[object] | None = None,
    allow_gaps: bool = False,
) -> PaddedData:
    """Rows, in any order, as batch × time × ... with counts. Gradients pass through.

    Utterance `n` holds its rows in order of `t`, left context first. `frame_layout(indexes)`
    tells which `t` each step had.

    Args:
        rows: One for each index.
        indexes: Their indexes.
        batch_size: By default, the number of ids or else the highest `n` and one.
        ids: The utterances' names.
        allow_gaps: Whether frames that are unevenly spaced in `t` may become neighbours.

    Returns:
        The batch, with counts and with zeros in the padding.

    Raises:
        LengthError: If an index is used twice or names no utterance, or frames are unevenly spaced.
    """
    import torch

    from lengthwise.padded import PaddedData

    vector = IndexVector(indexes)
    rows = rows if isinstance(rows, torch.Tensor) else torch.tensor(np.ascontiguousarray(rows))
    if len(rows) != len(vector):
        raise LengthError(f"There are {len(rows)} rows but {len(vector)} indexes.")
    places, counts = _places(vector, len(ids) if batch_size is None and ids else batch_size)
    if not allow_gaps:
        frame_layout(vector)
    data = rows.new_zeros(len(counts), int(counts.max(initial=0)), *rows.shape[1:])
    data[torch.from_numpy(vector.n.astype(np.int64)), torch.from_numpy(places)] = rows
    return PaddedData.from_counts(data, torch.from_numpy(counts), ids=ids)


def frame_layout(indexes: Indexes) -> FrameLayout:
    """The context, subsampling and order of evenly spaced indexes.

    Args:
        indexes: Those of a batch's rows.

    Returns:
        The arguments with which `to_rows` gives these indexes.

    Raises:
        LengthError: If the frames are unevenly spaced.
    """
    vector = IndexVector(indexes)
    places, counts = _places(vector, None)
    t = vector.t.astype(np.int64)
    firsts = np.zeros(len(counts), np.int64)
    firsts[vector.n[places == 0]] = t[places == 0]
    since = t - firsts[vector.n]
    step = int(since[places == 1].min()) if (places == 1).any() else 1
    if len(uneven := np.flatnonzero(since != places * step)):
        raise LengthError(
            f"The frames are not evenly spaced: the index {vector[int(uneven[0])]} breaks a step "
            f"of {step}. To make them neighbours all the same, call from_rows with allow_gaps=True."
        )
    shared = np.unique(firsts[counts > 0]).tolist() or [0]
    order = "time" if (np.diff(vector.n) < 0).any() else "utterance"
    return FrameLayout(shared[0] if len(shared) == 1 else firsts.tolist(), step, order)


def _numbered(counts: NDArray[Any], layout: FrameLayout) -> tuple[IndexVector, NDArray[np.int64]]:
    if layout.order not in _ORDERS:
        raise ConfigError(f"Unknown order {layout.order!r}; choose from {', '.join(_ORDERS)}.")
    firsts = np.asarray(layout.first_t)
    if layout.step < 1 or firsts.shape not in ((), counts.shape):
        raise ConfigError(
            f"Expected a step of 1 or more and one first_t, or one for each of {len(counts)} "
            f"utterances, but got step={layout.step} and {firsts.size}."
        )
    n = np.repeat(np.arange(len(counts)), counts)
    places = np.arange(len(n)) - np.repeat(np.cumsum(counts) - counts, counts)
    t = np.broadcast_to(firsts, counts.shape)[n] + layout.step * places
    indexes = IndexVector(np.stack([n, t, np.zeros_like(n)], axis=1))
    if layout.order == "time":
        order = np.argsort(indexes.t, kind="stable")
        return indexes[order], places[order]
    return indexes, places


def _places(
    indexes: IndexVector, batch_size: int | None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each row's step within its utterance, and the utterances' counts."""
    n, limit = indexes.n, len(indexes) + _MOST_EMPTY if batch_size is None else batch_size
    if len(outside := np.flatnonzero((n < 0) | (n >= limit))):
        raise LengthError(
            f"The index {indexes[int(outside[0])]} names no utterance: n must be from 0 to "
            f"{limit - 1}. For a larger batch, pass batch_size."
        )
    order = np.lexsort((indexes.t, n))
    steps = np.diff(indexes.array[order], axis=0)
    clashes = np.flatnonzero((steps[:, 0] == 0) & ((steps[:, 1] == 0) | (steps[:, 2] != 0)))
    if len(clashes):
        first, second = indexes[order[clashes[0] : clashes[0] + 2]]
        raise LengthError(
            f"The indexes {first} and {second} do not fit one time axis: an utterance needs one "
            "x, and each t once. Select the rows of one x first."
        )
    counts = np.bincount(n, minlength=batch_size or 0)
    places = np.empty(len(n), np.int64)
    places[order] = np.arange(len(n)) - np.repeat(np.cumsum(counts) - counts, counts)
    return places, counts
