"""The batch plan: a pure function of sizes, seed, epoch and world size."""

import copy
import hashlib
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from lengthwise.data.planning.buckets import Style, divide, even_out
from lengthwise.data.planning.budget import Budget
from lengthwise.data.planning.copies import separate_copies
from lengthwise.data.planning.locality import find_windows, read_in_sequence, shuffle_runs
from lengthwise.data.planning.mixing import Mixture, Shares
from lengthwise.data.planning.plan import Plan
from lengthwise.data.planning.seating import seat
from lengthwise.data.planning.shapes import round_up_to_shapes
from lengthwise.data.planning.worst_batches import (
    PaddedShape,
    form_worst,
    worst_cuts,
    worst_possible,
)
from lengthwise.errors import ConfigError

# Each use of the seed has a stream of its own.
_LAYOUT, _MEMBERS, _ORDER, _COPIES = range(4)


class Planner:
    """Groups utterances of like size into batches, and deals those to ranks.

    Every epoch has the same number of steps, every rank takes one batch at each step, and the
    batches of one step hold utterances of like size.

    >>> planner = Planner([1.0, 4.0, 1.1, 3.9], Budget(size=8), shuffle=False)
    >>> [rows.tolist() for rows in planner.plan(epoch=0)]
    [[1, 3], [2, 0]]

    Args:
        sizes: Each utterance's duration, in any unit.
        budget: The limits on a batch, its size being in that unit.
        seed: With the epoch, decides the batches and their order.
        shuffle: True for training, which leaves out what is `over_budget`. False gives every
            epoch the same batches, longest first, and such an utterance a batch of its own.
        tokens: Each utterance's token count, for a budget of tokens, `by_tokens`, `shapes` and
            `longest_first`.
        by_tokens: Group by token count as well as by size.
        shapes: Pad to at most this many widths, which are then whole numbers.
        shortest_first: Go through epoch 0 from the shortest utterance to the longest.
        longest_first: Start every epoch with the batches that may need the most memory.
        corpus_sizes: How many of the rows, in order, come from each corpus.
        weights: Each corpus's share of an epoch's utterances, or `Shares`. By default all are
            taken once.
        archives: For each row, the number of the archive that holds it (-1 for none), whose
            rows are in the order of storage. Batches then read neighbouring utterances.

    Attributes:
        over_budget: The rows that do not fit the budget even alone.
        version: Of the rules that it follows, if the plan depends on that, and 1 otherwise. In
            version 1 copies could share a batch, and `longest_first` moved one batch alone.
    """

    def __init__(
        self,
        sizes: Sequence[float] | np.ndarray,
        budget: Budget,
        *,
        seed: int = 0,
        shuffle: bool = True,
        tokens: np.ndarray | None = None,
        by_tokens: bool = False,
        shapes: int | None = None,
        shortest_first: bool = False,
        longest_first: bool = False,
        corpus_sizes: Sequence[int] | None = None,
        weights: Sequence[float] | Shares | None = None,
        archives: np.ndarray | None = None,
    ) -> None:
        exact = sizes = np.asarray(sizes, np.float64)
        if sizes.ndim != 1 or not len(sizes) or not 0 < sizes.min() <= sizes.max() < np.inf:
            raise ConfigError("A plan needs at least one size, and all finite and above 0.")
        if by_tokens and (tokens is None or shapes is not None):
            raise ConfigError("by_tokens needs each utterance's token count, and no shapes.")
        self._seed, self._shuffle, self._rows = seed, shuffle, len(sizes)
        self._shortest_first, self._longest_first = shortest_first, longest_first

        loads = budget.loads(sizes, tokens)
        fits = ~budget.exceeded_by(loads)
        self.over_budget = np.flatnonzero(~fits)
        if shuffle and not fits.any():
            raise ConfigError(
                "Every utterance is over the batch budget, even alone. Raise batch_seconds or "
                "batch_tokens, and check that the durations are in seconds."
            )
        if shapes is not None:
            sizes = np.ceil(sizes)
            if fits.any():
                sizes[fits] = round_up_to_shapes(sizes[fits], shapes)
            loads = budget.loads(sizes, tokens)

        counts = [len(sizes)] if corpus_sizes is None else corpus_sizes
        corpus_of = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        rng = self._rng(_LAYOUT)
        self._windows = find_windows(archives, corpus_of, exact, budget.batches_taken(loads), rng)
        window_of = self._windows.of_row
        tokens = np.zeros(len(sizes), np.int8) if tokens is None else np.asarray(tokens)
        if by_tokens:
            in_runs = np.array(self._windows.in_runs)[window_of]
            loads = np.where(in_runs, loads, budget.size_loads(sizes))
        # Stable sorts only: the others order ties by processor, and ranks must agree.
        order = np.argsort(-loads, kind="stable")
        if len(self._windows.stream) > 1:
            order = order[np.argsort(window_of[order], kind="stable")]
        del loads  # There may be millions.
        shares = weights if isinstance(weights, Shares | None) else Shares(weights=weights)
        likeness = (window_of, tokens) if by_tokens else None
        order = order[fits[order]] if shuffle else order
        mixture = Mixture(order, corpus_of, shares, rng, likeness)

        style: Style = "fixed" if shapes is not None else "varied" if shuffle else "tight"
        seated = partial(seat, mixture, self._windows, sizes, tokens, budget, style)
        self._seating = seated(by_tokens=by_tokens)
        self._run_tokens = tokens if by_tokens else None
        self._measures = (sizes, tokens) if longest_first else None
        self._is_new = by_tokens or isinstance(weights, Shares)
        self._seated = seated if self._seating.has_copies else None
        self.version = 2 if self._is_new or longest_first or self._seating.has_copies else 1

    def _rng(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))

    def first_version(self) -> "Planner":
        """The planner for a run that began with version 1; this one, if that lacked its options."""
        if self.version == 1 or self._is_new:
            return self
        first = copy.copy(self)
        first.version, first._measures = 1, None
        vars(first).pop("fingerprint", None)
        if self._seated is not None:
            first._seating = self._seated(separates_copies=False)
        return first

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the buckets and the order asked for; the seed is not in it."""
        seating = self._seating
        flags = np.array([self._shuffle, self._shortest_first, self._longest_first])
        layout = [seating.members, seating.batch_sizes, seating.window, flags]
        if self.version > 1:
            # A column's values can decide each row's seat, and no other fingerprint covers them.
            rows = seating.mixture.largest(np.arange(self._rows))
            layout += [np.array([self.version, self._run_tokens is None]), rows]
        return hashlib.blake2b(np.concatenate(layout).astype("<i8").data, digest_size=8).hexdigest()

    def steps(self, world_size: int = 1) -> int:
        """The number of batches that each rank takes in every epoch."""
        return -(-int(self._seating.batches.sum()) // world_size)

    def plan(self, epoch: int, world_size: int = 1) -> Plan:
        """The batches of one epoch."""
        seating = self._seating
        draws, cuts = seating.mixture.draws(epoch), seating.cuts(world_size)
        if self._is_shuffled(epoch):
            self._shuffle_buckets(draws, self._rng(_MEMBERS, epoch))
        if self._measures is not None:
            form_worst(seating, draws, cuts, *self._measures)
        if seating.has_copies:
            separate_copies(draws, self._rows, cuts, self._rng(_COPIES, epoch))
        return self._deal(draws, cuts, epoch, world_size)

    def rest(self, plan: Plan, steps_taken: int, world_size: int) -> Plan:
        """What is left of `plan` after some steps, dealt to another number of ranks."""
        left = plan._table[steps_taken:].reshape(-1, 3)
        left = left[left[:, 1] > left[:, 0]]
        start, stop, bucket = left[np.argsort(left[:, 0])].T
        pieces = even_out(stop - start, np.ones(len(left), np.int64), world_size)
        cuts = divide(start, stop - start, pieces, (stop - start) / pieces)
        cuts[:, 2] = bucket[cuts[:, 2]]
        return self._deal(plan._draws, cuts, plan.epoch, world_size)

    def draw_counts(self) -> np.ndarray:
        """How often each row comes up in the first epoch."""
        return np.bincount(self._seating.mixture.draws(0) % self._rows, minlength=self._rows)

    def worst_batches(
        self, sizes: np.ndarray, tokens: np.ndarray
    ) -> list[tuple[np.ndarray, PaddedShape | None]]:
        """The rows and the shapes of the batches that need the most memory, over all epochs.

        They are judged by these sizes and token counts. Rows with 0 for both are passed over.
        """
        return list(worst_possible(self._seating, sizes, tokens))

    def _is_shuffled(self, epoch: int) -> bool:
        return self._shuffle and not (self._shortest_first and epoch == 0)

    def _shuffle_buckets(self, draws: np.ndarray, rng: np.random.Generator) -> None:
        seating = self._seating
        starts, stops = seating.starts, np.cumsum(seating.members)
        # In version 1 the longest utterance keeps its place at the head of its bucket.
        starts[seating.loads.argmax()] += self._longest_first and self.version == 1
        columns = (starts, stops, seating.batch_sizes, seating.window)
        for start, stop, size, window in zip(*(each.tolist() for each in columns), strict=True):
            if self._windows.in_runs[window]:
                shuffle_runs(draws[start:stop], size, rng, self._run_tokens)
            else:
                rng.shuffle(draws[start:stop])

    def _deal(self, draws: np.ndarray, cuts: np.ndarray, epoch: int, world_size: int) -> Plan:
        """Lay batches out as steps × ranks, with empty ones where there are too few."""
        seating, rng = self._seating, self._rng(_ORDER, epoch)
        loads, window = seating.loads[cuts[:, 2]], seating.window[cuts[:, 2]]
        fillers = np.arange(len(cuts), len(cuts) + -len(cuts) % world_size)
        rising = self._shuffle and not self._is_shuffled(epoch)
        if self._windows.in_sequence and len(cuts) and not rising:
            stream = np.array(self._windows.stream)[window]
            rng = rng if self._shuffle else self._rng(_ORDER)
            table = read_in_sequence(window, stream, loads, world_size, rng)
        else:
            table = np.append(np.argsort(-loads, kind="stable"), fillers).reshape(-1, world_size)
            if self._shuffle:
                table = table[::-1] if rising else table[rng.permutation(len(table))]
        if self._longest_first and len(cuts):
            worst = [int(loads.argmax())]
            if self._measures is not None:
                worst = worst_cuts(seating, draws, cuts, *self._measures)
            first = list(dict.fromkeys((table == cut).any(axis=1).argmax() for cut in worst))
            table = np.concatenate([table[first], np.delete(table, first, axis=0)])
        filler = [[0, 0, int(seating.loads.argmin())]]
        table = np.concatenate([cuts, filler])[np.minimum(table, len(cuts))]
        return Plan(epoch, draws, table, self._rows, seating.shapes)
