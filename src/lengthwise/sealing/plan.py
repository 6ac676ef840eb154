"""Where time and the batch are in each tensor that a repair may touch, found by probing."""

from collections.abc import Collection
from itertools import pairwise

from lengthwise.padded import PaddedData
from lengthwise.sealing.axes import Axes, AxesReader
from lengthwise.sealing.branches import SkippedPads
from lengthwise.tracking.calling import Convention, Stage
from lengthwise.tracking.fitting import Series, derive
from lengthwise.tracking.probing import Prober, Refusal
from lengthwise.tracking.recording import OUTPUT, Slot, Trace
from lengthwise.tracking.sites import Site
from lengthwise.tracking.stage_map import StageMap
from lengthwise.tracking.steps import Formula

_EDGES_THAT_PIN = 2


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
        self._stage, self.convention, self._functions = stage, convention, functions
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
        return Prober(self._stage, self.convention, self._example, self._time_dim, 0, in_eval_mode)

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
            self.branches = [each for each in survey.calculations() if each.is_branch]
        self.min_length = max(self.output.min_length, self.skipped_pads.min_length)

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
        reader = AxesReader(traces, prober, self._formulas)
        for slot in {slot: None for trace in traces.values() for slot in trace.shapes}:
            wanted = slot[0].function in self._functions and slot not in self._axes
            if wanted and (axes := reader.read(slot)):
                self._axes[slot] = axes
