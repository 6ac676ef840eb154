"""One stage's frames: their hop, their place and their spans, each found when first needed."""

import math
from contextlib import suppress
from functools import cached_property

from lengthwise.errors import LengthError
from lengthwise.probing.conventions import describe
from lengthwise.tracking.fitting import derive
from lengthwise.tracking.placement import hop_of, period_of, start_of
from lengthwise.tracking.probe_search import ProbeSearch
from lengthwise.tracking.prober import Refusal
from lengthwise.tracking.receptive_field import FEWEST_FRAMES, Edge, ProbeLengths, ReceptiveField
from lengthwise.tracking.steps import Formula


class Frames:
    """The steps on `axis` of a stage's output, whose counts `formula` gives."""

    def __init__(self, search: ProbeSearch, axis: int, formula: Formula | None, name: str) -> None:
        self._search, self._axis, self._name = search, axis, name
        try:
            if formula is None:
                raise LengthError("no formula gives its counts")
            self.formula, self.hop = formula, hop_of(formula)
        except LengthError as reason:
            raise LengthError(f"{name} has no fixed hop: {reason}.") from None

    @cached_property
    def start(self) -> float:
        """The centre of the first frame, in input steps."""
        traces, starts = self._search.traces, set()
        # A stage that is built from our layers says where its frames lie.
        with suppress(LengthError):
            clocks = [trace.clock for trace in traces.values() if trace.clock]
            starts = {float(clock.read(counts)[0][0]) for clock, counts in clocks}
        try:
            if len(starts) > 1:
                raise LengthError("they depend on the length or on chance")
            return starts.pop() if starts else start_of(traces, self._search.series(self._axis))
        except LengthError as reason:
            raise LengthError(
                f"{self._name} has no fixed places for its frames: {reason}."
            ) from None

    @cached_property
    def period(self) -> int:
        """The least shift of the input that shifts the whole computation, in input steps."""
        edges = [edge.period for edge in (self.field.first, self.field.last) if edge]
        period = math.lcm(period_of([self.formula]), *edges)
        # A U-Net's inner strides are coarser than its output's. Their fits were never put to the
        # test, but a wrong multiple of the period does no harm.
        inner = [period_of([each.formula]) for each in derive(self._search.traces, None).values()]
        return max([period, *(each for each in inner if each % period == 0)])

    @cached_property
    def last(self) -> tuple[Edge | None, str]:
        return self._edge(backwards=False)

    @cached_property
    def field(self) -> ReceptiveField:
        (first, before), (last, after) = self._edge(backwards=True), self.last
        return ReceptiveField(first, last, after or before)

    def _edge(self, backwards: bool) -> tuple[Edge | None, str]:
        """One end of the spans, or the reason why it is unbounded."""
        prober, period = self._search.prober, period_of([self.formula])
        least = max(8 * self._search.min_length, math.ceil(FEWEST_FRAMES * self.hop), 8 * period)
        lengths = ProbeLengths(
            least, period, prober.step_size, prober.is_signal, prober.is_bearable
        )
        with prober.session():
            for length in lengths:
                with lengths.trying(Refusal):
                    numbers, observer = prober.follow(length, self._axis, backwards)
                    lengths.passes.append(observer)
                    edge = Edge.of(numbers, length, backwards)
                    if edge and edge.hop != self.hop:
                        return (
                            None,
                            f"its spans move on by {edge.hop} steps a frame, not {self.hop}",
                        )
                    if edge:
                        return edge, ""
        if not lengths.passes:
            raise LengthError(f"The spans of {self._name} are not known: {lengths.failure}")
        if (joiner := lengths.passes[-1].joiner) is None:
            return None, f"its spans do not repeat within {lengths.passes[-1].length} steps"
        path, function = joiner
        layer = f"layer {path!r} ({describe(prober.modules[path])})" if path else "its own code"
        return None, f"{layer} joins all of time, in {function.strip('_')}"
