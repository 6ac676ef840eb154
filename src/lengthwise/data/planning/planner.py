"""The batch plan: a pure function of sizes, seed, epoch and world size."""

import hashlib
from collections.abc import Sequence

import numpy as np

from lengthwise.data.planning.buckets import Style, cut_buckets, divide, even_out
from lengthwise.data.planning.budget import Budget
from lengthwise.data.planning.locality import find_windows, read_in_sequence, shuffle_runs
from lengthwise.data.planning.mixing import Mixture
from lengthwise.data.planning.plan import Plan
from lengthwise.data.planning.shapes import round_up_to_shapes
from lengthwise.errors import ConfigError

# Each use of the seed has a stream of its own.
_LAYOUT, _MEMBERS, _ORDER = range(3)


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
        tokens: Each utterance's token count, for a budget of tokens or for `shapes`.
        shapes: Pad to at most this many widths, which are then whole numbers.
        shortest_first: Go through epoch 0 from the shortest utterance to the longest.
        longest_first: Start every epoch with the batch that holds the longest utterance.
        corpus_sizes: How many of the rows, in order, come from each corpus.
        weights: Each corpus's share of an epoch's utterances. By default all are taken once.
        archives: For each row, the number of the archive that holds it (-1 for none), whose
            rows are in the order of storage. Batches then read neighbouring utterances.

    Attributes:
        over_budget: The rows that do not fit the budget even alone.
    """

    def __init__(
        self,
        sizes: Sequence[float] | np.ndarray,
        budget: Budget,
        *,
        seed: int = 0,
        shuffle: bool = True,
        tokens: np.ndarray | None = None,
        shapes: int | None = None,
        shortest_first: bool = False,
        longest_first: bool = False,
        corpus_sizes: Sequence[int] | None = None,
        weights: Sequence[float] | None = None,
        archives: np.ndarray | None = None,
    ) -> None:
        exact = sizes = np.asarray(sizes, np.float64)
        if sizes.ndim != 1 or not len(sizes) or not 0 < sizes.min() <= sizes.max() < np.inf:
            raise ConfigError("A plan needs at least one size, and all finite and above 0.")
        self._seed, self._shuffle, self._rows = seed, shuffle, len(sizes)
        self._shortest_first, self._longest_first = shortest_first, longest_first
        self._counts_only = budget.counts_only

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
        # Stable sorts only: the others order ties by processor, and ranks must agree.
        order = np.argsort(-loads, kind="stable")
        if len(self._windows.stream) > 1:
            order = order[np.argsort(window_of[order], kind="stable")]
        self._mixture = Mixture(order[fits[order]] if shuffle else order, corpus_of, weights, rng)
        self._mixture.sort(loads, window_of)

        style: Style = "fixed" if shapes is not None else "varied" if shuffle else "tight"
        self._cut(self._mixture.largest(loads), self._mixture.largest(window_of), budget, style)
        self._shapes = None
        if shapes is not None:
            columns = (sizes, np.zeros(len(sizes)) if tokens is None else tokens)
            widest = [np.maximum.reduceat(self._mixture.largest(c), self._starts) for c in columns]
            self._shapes = np.stack(widest, axis=1).astype(np.int64)

    def _cut(self, loads: np.ndarray, windows: np.ndarray, budget: Budget, style: Style) -> None:
        parts = np.split(loads, np.flatnonzero(np.diff(windows)) + 1)
        buckets = [bucket for part in parts for bucket in cut_buckets(part, budget, style)]
        self._members, self._batch_sizes = np.array(buckets).T
        self._batches = -(-self._members // self._batch_sizes)
        self._starts = np.cumsum(self._members) - self._members
        self._loads, self._window = loads[self._starts], windows[self._starts]

    def _rng(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))

    @property
    def fingerprint(self) -> str:
        """Changes with the buckets and the order asked for; the seed and the rows are not in it."""
        flags = np.array([self._shuffle, self._shortest_first, self._longest_first])
        layout = np.concatenate([self._members, self._batch_sizes, self._window, flags])
        return hashlib.blake2b(layout.astype("<i8").tobytes(), digest_size=8).hexdigest()

    def steps(self, world_size: int = 1) -> int:
        """The number of batches that each rank takes in every epoch."""
        return -(-int(self._batches.sum()) // world_size)

    def plan(self, epoch: int, world_size: int = 1) -> Plan:
        """The batches of one epoch."""
        draws = self._mixture.draws(epoch)
        if self._is_shuffled(epoch):
            self._shuffle_buckets(draws, self._rng(_MEMBERS, epoch))
        batches = even_out(self._members, self._batches, world_size)
        # Unless a batch size is promised, the last few are spread out, not left as a tiny batch.
        is_promised = self._shapes is not None or (self._counts_only and world_size == 1)
        whole = is_promised & (batches == self._batches)
        steps = np.where(whole, self._batch_sizes, self._members / batches)
        cuts = divide(self._starts, self._members, batches, steps)
        return Plan(epoch, draws, self._deal(cuts, epoch, world_size), self._rows, self._shapes)

    def rest(self, plan: Plan, steps_taken: int, world_size: int) -> Plan:
        """What is left of `plan` after some steps, dealt to another number of ranks."""
        left = plan._table[steps_taken:].reshape(-1, 3)
        left = left[left[:, 1] > left[:, 0]]
        start, stop, bucket = left[np.argsort(left[:, 0])].T
        pieces = even_out(stop - start, np.ones(len(left), np.int64), world_size)
        cuts = divide(start, stop - start, pieces, (stop - start) / pieces)
        cuts[:, 2] = bucket[cuts[:, 2]]
        table = self._deal(cuts, plan.epoch, world_size)
        return Plan(plan.epoch, plan._draws, table, self._rows, self._shapes)

    def _is_shuffled(self, epoch: int) -> bool:
        return self._shuffle and not (self._shortest_first and epoch == 0)

    def _shuffle_buckets(self, draws: np.ndarray, rng: np.random.Generator) -> None:
        starts = self._starts.copy()
        # The longest utterance keeps its place at the head of its bucket's first batch.
        starts[self._loads.argmax()] += self._longest_first
        columns = (starts, self._starts + self._members, self._batch_sizes, self._window)
        for start, stop, size, window in zip(*(each.tolist() for each in columns), strict=True):
            if self._windows.in_runs[window]:
                shuffle_runs(draws[start:stop], size, rng)
            else:
                rng.shuffle(draws[start:stop])

    def _deal(self, cuts: np.ndarray, epoch: int, world_size: int) -> np.ndarray:
        """Lay batches out as steps × ranks, with empty ones where there are too few."""
        rng = self._rng(_ORDER, epoch)
        loads, window = self._loads[cuts[:, 2]], self._window[cuts[:, 2]]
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
            first = (table == loads.argmax()).any(axis=1)
            table = np.concatenate([table[first], table[~first]])
        filler = [[0, 0, int(self._loads.argmin())]]
        return np.concatenate([cuts, filler])[np.minimum(table, len(cuts))]
