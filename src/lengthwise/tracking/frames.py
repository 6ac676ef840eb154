"""One stage's frames: their period and their spans, each found when first needed."""

import math
from functools import cached_property

from lengthwise.errors import LengthError
from lengthwise.probing.conventions import describe
from lengthwise.tracking.fitting import derive
from lengthwise.tracking.hops import period_of
from lengthwise.tracking.placement import Placement
from lengthwise.tracking.probe_search import ProbeSearch
from lengthwise.tracking.prober import ProbeError
from lengthwise.tracking.receptive_field import FEWEST_FRAMES, Edge, ProbeLengths, ReceptiveField


class Frames:
    """The steps on `axis` of a stage's output."""

    def __init__(self, search: ProbeSearch, axis: int, placement: Placement, name: str) -> None:
        self._search, self._axis, self._name = search, axis, name
        self.formula, self.hop = placement.formula, placement.hop

    @cached_property
    def period(self) -> int:
        """The least shift of the input that shifts the whole computation, in input steps."""
        edges = [edge.period for edge in (self.field.first, self.field.last) if edge]
        # A U-Net's inner strides are coarser than its output's, and branches may have others.
        inner = [e.formula for e in derive(self._search.traces, None).values() if e.is_pinned]
        return math.lcm(period_of([self.formula, *inner]), *edges)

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
                with lengths.trying(ProbeError):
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
        return None, f"{layer} reads the whole input for each frame, in {function.strip('_')}"
