"""Where time and the batch are in each tensor that a repair may touch, found by probing."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from lengthwise.padded import PaddedData
from lengthwise.sealing.branches import SkippedPads
from lengthwise.tracking.calling import Convention, Stage
from lengthwise.tracking.fitting import Series, derive
from lengthwise.tracking.probing import ROWS, Prober, Refusal
from lengthwise.tracking.recording import OUTPUT, Slot, Trace
from lengthwise.tracking.sites import Site
from lengthwise.tracking.stage_map import StageMap
from lengthwise.tracking.steps import Formula

_EDGES_THAT_PIN = 2


@dataclass(frozen=True)
class Axes:
    """A tensor's batch axis, its rows for each utterance (heads, say), and its time formulas."""

    batch_dim: int | None
    rows: int
    time: dict[int, Formula]


class Plan:
    """The axes at each site of a stage, and the map of its output, for one layout of input."""

    def __init__(
        self,
        stage: Stage,
        convention: Convention,
        padded: PaddedData,
        name: str,
        functions: Collection[str],
    ) -> None:
        self._stage, self._convention, self._functions = stage, convention, functions
        longest = int(padded.host_counts.argmax())
        self._example = padded.data[longest : longest + 1].detach().clone()
        self._time_dim = padded.time_dim
        self._axes: dict[Slot, Axes] = {}
        self._formulas: list[Formula] = []
        self._explored: set[tuple[bool, int]] = set()
        # In training, layers are dropped at random and short inputs may be refused.
        self.output = StageMap(self._prober(in_eval_mode=True), name)
        self.survey(0)

    def _prober(self, in_eval_mode: bool) -> Prober:
        return Prober(self._stage, self._convention, self._example, self._time_dim, 0, in_eval_mode)

    def survey(self, width: int) -> None:
        """Find the axes from the probes so far and, unless it is 0, one of this count."""
        survey = self.output.survey
        with self.output.probing():
            if width:
                survey.probe(width)
            survey.settle(self._unpinned_series, width, None)
            self._formulas = [each.formula for each in derive(survey.traces, None).values()]
            self._axes.clear()
            self._index(survey.traces, survey.prober)
            self.skipped_pads = SkippedPads(survey, self._sizes_around)

    def _sizes_around(self, site: Site) -> list[tuple[Formula, Formula]]:
        """For each time axis, its formula before and after the operation at this site."""
        before, after = (self._axes.get((site, position)) for position in (0, OUTPUT))
        if before is None or after is None:
            return []
        return [
            (each, after.time[axis]) for axis, each in before.time.items() if axis in after.time
        ]

    def _unpinned_series(self) -> list[Series]:
        """The inner sizes that have not yet been seen to step, twice, between adjacent counts."""
        traces = self.output.survey.traces
        order = sorted((length, position) for position, length in enumerate(traces))
        adjacent = [(a[1], b[1]) for a, b in pairwise(order) if b[0] == a[0] + 1]
        return [
            series
            for series in derive(traces, None)
            if sum(series[a] != series[b] for a, b in adjacent) < _EDGES_THAT_PIN
        ]

    def axes(self, slot: Slot, width: int, training: bool) -> Axes | None:
        """The axes at a slot. Code that only runs in training or at such a width is probed now."""
        occasion = training, width.bit_length()
        if slot not in self._axes and occasion not in self._explored:
            self._explored.add(occasion)
            prober, traces = self._prober(in_eval_mode=False), {}
            with prober.session():
                for length in sorted({width * 5 // 7, width * 9 // 10, width - 1, width}):
                    try:
                        traces[length] = prober.run(length)
                    except Refusal:
                        continue
                self._index(traces, prober)
        return self._axes.get(slot)

    def _index(self, traces: dict[int, Trace], prober: Prober) -> None:
        slots = {slot: None for trace in traces.values() for slot in trace.shapes}
        wider: dict[int, Trace] = {}
        formulas: dict[tuple[Series, Series], Formula | None] = {}
        for slot in slots:
            if slot[0].function not in self._functions or slot in self._axes:
                continue
            lengths = tuple(length for length, trace in traces.items() if slot in trace.shapes)
            shapes = [traces[length].shapes[slot] for length in lengths]
            if len(lengths) < 2 or len({len(shape) for shape in shapes}) > 1:
                continue
            batch_dim = self._batch_axis(slot, lengths, traces, wider, prober)
            time = {}
            for axis, sizes in enumerate(zip(*shapes, strict=True)):
                if min(sizes) < max(sizes) and axis != batch_dim:
                    if (lengths, sizes) not in formulas:
                        formulas[lengths, sizes] = self._formula_of(lengths, sizes)
                    if formula := formulas[lengths, sizes]:
                        time[axis] = formula
            rows = 0 if batch_dim is None else shapes[0][batch_dim] // ROWS
            # With time folded into the batch axis, no row belongs to one utterance.
            steady = batch_dim is not None and len({shape[batch_dim] for shape in shapes}) == 1
            self._axes[slot] = Axes(batch_dim if steady else None, rows, time)

    def _formula_of(self, lengths: Series, sizes: Series) -> Formula | None:
        return next(
            (each for each in self._formulas if tuple(map(each.at, lengths)) == sizes), None
        )

    @staticmethod
    def _batch_axis(
        slot: Slot, lengths: Series, traces: dict[int, Trace], wider: dict[int, Trace], by: Prober
    ) -> int | None:
        known = [length for length in lengths if length in wider and slot in wider[length].shapes]
        length = known[0] if known else min(lengths)
        if length not in wider:
            try:
                wider[length] = by.run(length, ROWS + 1)
            except Refusal:
                wider[length] = Trace()
        sizes = zip(traces[length].shapes[slot], wider[length].shapes.get(slot, ()), strict=False)
        axes = [axis for axis, (a, b) in enumerate(sizes) if a and a * (ROWS + 1) == b * ROWS]
        return axes[0] if len(axes) == 1 else None
