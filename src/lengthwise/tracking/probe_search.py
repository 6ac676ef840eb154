"""Choosing the probes that establish a module's length map, and putting it to the test."""

import random
from collections.abc import Callable

import torch

from lengthwise.errors import LengthError
from lengthwise.tracking.arithmetic import Calculation, DoubtfulCounts, calculations
from lengthwise.tracking.fitting import Derivation, Series, derive
from lengthwise.tracking.prober import ROWS, ProbeError, Prober
from lengthwise.tracking.recorder import OUTPUT, Shape, Trace

MOST_PROBES = 200
# The largest probes, in input elements: to find a length that runs at all, and to see the output
# grow.
_SEARCH_ELEMENTS = 2**17
_SPREAD_ELEMENTS = 2**14
# An output that seems fixed is probed beyond 30 s, in samples at 16 kHz or frames of 80 values.
_FAR_ELEMENTS = 2**19
_LEVELS_WANTED = 8
_PROBES_A_ROUND = 5
# Unevenly spaced, so that they do not all fall on one phase of a longer period.
_HAND_COMPUTED_EDGES = (2, 3, 5, 8, 11, 15, 20, 26, 33, 41, 50, 60, 71, 83, 96)
_REPEATS = 16
_TEXTS = 4
_CONTENT_STEPS = 4000
_PRODUCTS = ("matmul", "__matmul__", "bmm", "einsum")


class NotDetermined(LengthError):
    """The output's length is not a function of the input's."""


class ProbeSearch:
    """The probes of one stage, and what follows from them. Use it inside `prober.session()`.

    Attributes:
        traces: The trace of each count that the stage accepted.
        refusals: What the stage said to each count that it did not.
        reach: The largest count up to which the formulas have been put to the test.
    """

    def __init__(self, prober: Prober) -> None:
        self.prober = prober
        self.traces: dict[int, Trace] = {}
        self.refusals: dict[int, str] = {}
        self.reach = 0
        self._random = random.Random(0)
        self._rank = 0
        self.min_length = self._find_minimum()
        self._spread()
        self._look_for_late_growth()
        self._refuse_squeezed()

    def probe(self, length: int) -> Trace | None:
        """The trace at this count, or None if the stage refuses it or returns nothing."""
        if length not in self.traces and length not in self.refusals:
            try:
                trace = self.prober.run(length)
                if 0 in trace.output:
                    raise ProbeError("it returns no frames")
                if len(trace.output) < self._rank:
                    raise ProbeError("it squeezes its only frame away")
                self.traces[length] = trace
            except ProbeError as refusal:
                self.refusals[length] = str(refusal)
        return self.traces.get(length)

    def _find_minimum(self) -> int:
        example = self.prober.example_length
        limit = max(_SEARCH_ELEMENTS // self.prober.step_size, 16)
        ladder = [4**power for power in range(9) if 4**power <= limit]
        high = next((n for n in sorted({*ladder, example} - {0}) if self.probe(n)), None)
        if high is None and self.prober.shapes_only:
            # Perhaps the stage checks its own values, and refuses those zeros.
            self.prober.shapes_only = False
            self.refusals.clear()
            return self._find_minimum()
        if high is None:
            raise ProbeError(self.refusals[example or 1])
        return self._shortest_accepted(high)

    def _shortest_accepted(self, high: int) -> int:
        low = max((length for length in self.refusals if length < high), default=0)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.probe(middle) else (middle, high)
        return high

    def _spread(self) -> None:
        """Probe ever longer inputs until the output has taken enough different sizes."""
        prober, low = self.prober, self.min_length
        limit = max(2 * prober.example_length, 64 * low, _SPREAD_ELEMENTS // prober.step_size)
        high = 2 * low + 16
        while True:
            lengths = self._random.sample(range(low, high + 1), _PROBES_A_ROUND)
            accepted = [self.probe(length) is not None for length in sorted(lengths)]
            levels = len({trace.output for trace in self.traces.values()})
            low, high = high, 3 * high
            if levels >= _LEVELS_WANTED or low >= limit or not all(accepted):
                return
            if not prober.is_cheap(high):
                return

    def _look_for_late_growth(self) -> None:
        """An output padded to a minimum or to whole chunks looks fixed to short probes."""
        first, length = self.traces[self.min_length], max(self.traces)
        far = 0 if self._only_pools() else _FAR_ELEMENTS // self.prober.step_size
        while length < far and len({trace.output for trace in self.traces.values()}) == 1:
            length = min(4 * length, far)
            trace = self.probe(length) if self.prober.is_cheap(length) else None
            # A Python loop over the steps would make the next probe slow.
            if trace is None or len(trace.shapes) > 2 * len(first.shapes):
                self.refusals.pop(length, None)
                return

    def _refuse_squeezed(self) -> None:
        """`squeeze()` takes the time axis of a one-frame output, so two frames are the minimum."""
        rank = len(self.traces[max(self.traces)].output)
        squeezed = sorted(n for n, trace in self.traces.items() if len(trace.output) < rank)
        if squeezed and squeezed == sorted(self.traces)[: len(squeezed)]:
            self._rank = rank
            for length in squeezed:
                del self.traces[length]
                self.probe(length)
            self.min_length = self._shortest_accepted(min(self.traces))

    def output_axes(self) -> tuple[int | None, int]:
        """The output's time axis (None: pooled away) and batch axis, told by which ones grow."""
        shapes = [trace.output for trace in self.traces.values()]
        growing = [axis for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1]  # noqa: B905
        if len(growing) > 1 or len({len(shape) for shape in shapes}) > 1:
            raise LengthError(
                f"its output has no single time axis: the shape goes from {shapes[0]} to "
                f"{self.traces[max(self.traces)].output} as the input grows. Make it one module "
                "with the stage after it"
            )
        return growing[0] if growing else self._fixed_axis(shapes[0]), self._batch_axis(growing)

    def _batch_axis(self, growing: list[int]) -> int:
        if self.prober.batch_dim is None:
            return 0
        shape = self.traces[self.min_length].output
        wider = self.prober.run(self.min_length, ROWS + 1).output
        axes = [axis for axis, sizes in enumerate(zip(shape, wider)) if sizes == (ROWS, ROWS + 1)]  # noqa: B905
        if len(axes) != 1 or axes == growing:
            raise LengthError(
                f"its output has no batch axis: {ROWS} utterances give shape {shape} and "
                f"{ROWS + 1} give {wider}. Make it one module with the stage that restores the axis"
            )
        return axes[0]

    def _fixed_axis(self, shape: Shape) -> int | None:
        """With nothing growing, time was either pooled away or padded to a fixed size."""
        given = self.prober.shape(2, ROWS)
        same_form = len(shape) == len(given) and shape.count(1) <= given.count(1)
        return self.prober.time_dim if same_form and not self._only_pools() else None

    def _only_pools(self) -> bool:
        """Whether each operation that ends the dependence on the length sums an axis up."""
        short, long = self.traces[self.min_length].shapes, self.traces[max(self.traces)].shapes
        pools = []
        for (site, position), shape in long.items():
            result = long.get((site, OUTPUT))
            if short.get((site, position), shape) == shape:
                continue
            if site.function == "__setitem__":
                return False
            if result is not None and result == short.get((site, OUTPUT)):
                shrinks = len(result) < len(shape) or result.count(1) > shape.count(1)
                pools.append(shrinks or site.function in _PRODUCTS)
        return bool(pools) and all(pools)

    def calculations(self) -> list[Calculation]:
        """What the stage's own Python computes from the sizes of time axes."""
        notes = {length: trace.notes for length, trace in self.traces.items()}
        if not any(notes.values()):
            return []
        return calculations(notes, [each.formula for each in derive(self.traces, None).values()])

    def doubtful_counts(self) -> DoubtfulCounts:
        """The counts to which a formula from these probes may not apply."""
        notes = {length: trace.notes for length, trace in self.traces.items()}
        return DoubtfulCounts(self.calculations(), notes)

    def series(self, axis: int) -> Series:
        """The sizes that the output had on this axis, in the order of `traces`."""
        return tuple(trace.output[axis] for trace in self.traces.values())

    def establish(self, axis: int, reach: int) -> Derivation | None:
        """An output axis's formula, tested up to `reach`; None if it takes asking each time."""
        found = self.settle(lambda: [self.series(axis)], reach, axis)
        return found.get(self.series(axis))

    def settle(
        self, wanted: Callable[[], list[Series]], reach: int, axis: int | None
    ) -> dict[Series, Derivation]:
        """Probe at the edges of the wanted series' formulas until none is refuted any more."""
        self.reach = max(self.reach, reach, *self.traces)
        budget = len(self.traces) + MOST_PROBES
        while len(self.traces) < budget and self._is_regular():
            known = derive(self.traces, None if axis is None else self.series(axis))
            formulas = {series: known[series] for series in wanted() if series in known}
            doubts = [n for each in formulas.values() for n in self._doubts(each)]
            untested = [length for length in doubts if length not in self.traces]
            if not untested:
                return formulas
            for length in untested[:2]:
                self.probe(length)
        return {}

    def _is_regular(self) -> bool:
        ranks = {len(trace.output) for trace in self.traces.values()}
        gaps = [length for length in self.refusals if self.min_length < length <= self.reach]
        return len(ranks) == 1 and not gaps

    def _doubts(self, derivation: Derivation) -> list[int]:
        """The counts on both sides of the formula's steps, near and far, and at its two ends."""
        formula, low, high = derivation.formula, self.min_length, self.reach
        # A stride's edges are as good a test nearby, where probes are cheap.
        while high > 4 * low and not self.prober.is_cheap(high):
            high //= 2
        first, last = formula.at(low), formula.at(high)
        values = [first + 1, first + 1 + (last - first) // 3, last]
        if derivation.hand_computed:
            values += [first + step for step in _HAND_COMPUTED_EDGES if first + step < last]
        doubts = []
        for value in values if last > first else []:
            edge = formula.first_reaching(value, low, high)
            doubts += [edge - 1, edge]
        return [*doubts, (low + high) // 2, high]

    def check_determined(self, thorough: bool) -> None:
        """Raise if utterances of one length can give outputs of two lengths."""
        modest = max(4 * self.min_length, _CONTENT_STEPS // self.prober.step_size)
        length = max(n for n in self.traces if n <= modest)
        loud = torch.ones(length)
        middle = (torch.arange(length) * 3 // length == 1).float()
        trials: list[tuple[int, torch.Tensor | None]] = [(length, loud), (length, middle)]
        if not self.prober.is_signal:  # two random texts may well last equally long
            trials += [(length, loud)] * _TEXTS
        if thorough:
            longest = max((n for n in self.traces if self.prober.is_cheap(n)), default=length)
            trials += [(longest, None)] * _REPEATS
        for count, content in trials:
            try:
                output = self.prober.run(count, content=content).output
            except ProbeError:
                continue
            if output != self.traces[count].output:
                raise not_determined(count, self.traces[count].output, output)


def not_determined(length: int, first: object, second: object) -> NotDetermined:
    """The error for a stage that gave two sizes for one count."""
    return NotDetermined(
        f"{length} steps in gave {first} once and {second} another time, so the length depends "
        "on chance or on the values. Have the stage take and return PaddedData (as "
        "lengthwise.nn.SpeedPerturb does), or take and return counts, wrapped in WithCounts"
    )
