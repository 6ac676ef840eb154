"""Where time and the batch are in each tensor that a repair may touch, found by probing."""

from collections.abc import Collection
from itertools import pairwise

from torch import nn

from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData
from lengthwise.probing.conventions import Convention, Function, describe
from lengthwise.probing.hooks import has_hooks
from lengthwise.probing.reachable import submodules
from lengthwise.sealing.axes import Axes, AxesReader
from lengthwise.tracking.fitting import Series, derive
from lengthwise.tracking.formula import Stride
from lengthwise.tracking.prober import ProbeError, Prober
from lengthwise.tracking.recorder import Slot, Trace
from lengthwise.tracking.stage_map import StageMap

_EDGES_THAT_PIN = 2
_INERT = (nn.Linear, nn.Dropout, nn.Identity, nn.ReLU, nn.GELU, nn.SiLU, nn.ModuleList)


def output_map(
    module: nn.Module, convention: Convention, padded: PaddedData, batch_dim: int | None = 0
) -> StageMap:
    """The map of a module's main output. With no `batch_dim`, probes have one utterance."""
    longest = int(padded.host_counts.argmax())
    example = padded.data[longest : longest + 1]
    stage = module.func if isinstance(module, Function) else module
    # In training, layers are dropped at random and short inputs may be refused.
    prober = Prober(stage, convention, example, padded.time_dim, batch_dim, in_eval_mode=True)
    return StageMap(prober, describe(module))


class AxisPlan:
    """The axes at each site of a module, and the map of its output, for one kind of input.

    Attributes:
        sound: The paths of the layers that keep padding out by themselves.
        formulas: Those of all inner time axes.
        branches: The comparisons that the module's Python makes with the sizes of those axes.
        called: The paths of the submodules that a pass calls.
        strided: The paths of those whose own code has a tensor that went through a stride.
        unplaced: The slots that real passes have reached, and for which probing found no axes.
    """

    def __init__(
        self,
        module: nn.Module,
        convention: Convention,
        padded: PaddedData,
        repaired: Collection[str],
    ) -> None:
        self.module, self.convention, self.modules = module, convention, submodules(module)
        self.sound = {p for p, m in self.modules.items() if getattr(m, "ignores_padding", False)}
        self._functions = {"forward", *repaired}
        self.unplaced: set[Slot] = set()
        self._explored: set[tuple[bool, int]] = set()
        self.output = output_map(module, convention, padded)
        if self.output.undetermined:
            raise LengthError("the length of its result depends on the values, or on chance")
        self.extend(0)
        busy = {site.module for site, _ in self._axes if site.function != "forward"}
        self._inert = {p for p, m in self.modules.items() if type(m) in _INERT and p not in busy}
        self.called = {site.module for site, _ in self._axes if site.function == "forward"}
        self.strided = {site.module for (site, _), axes in self._axes.items() if _is_strided(axes)}

    def watched(self) -> dict[str, nn.Module]:
        """The submodules that a pass has to tell apart: all but torch's that need no repair."""
        return {p: m for p, m in self.modules.items() if p not in self._inert or has_hooks(m)}

    def extend(self, width: int) -> None:
        """Find the axes from the probes so far and, unless it is 0, one of this count."""
        search = self.output.search
        with self.output.probing():
            if width:
                search.probe(width)
            search.settle(self._unpinned_series, width, None)
            self.formulas = [each.formula for each in derive(search.traces, None).values()]
            self._axes: dict[Slot, Axes] = {}
            self._index(search.traces, search.prober)
            self.branches = {each for each in search.calculations() if each.is_branch}

    def _unpinned_series(self) -> list[Series]:
        """The inner sizes that have not yet been seen to step, twice, between adjacent counts."""
        traces = self.output.search.traces
        order = sorted((length, position) for position, length in enumerate(traces))
        adjacent = [(a[1], b[1]) for a, b in pairwise(order) if b[0] == a[0] + 1]
        return [
            series
            for series in derive(traces, None)
            if sum(series[a] != series[b] for a, b in adjacent) < _EDGES_THAT_PIN
        ]

    def axes(self, slot: Slot, width: int, training: bool) -> Axes | None:
        """The axes at a slot. Code that only runs in training or at such a width is probed now."""
        situation = training, width.bit_length()
        if slot not in self._axes and situation not in self._explored:
            self._explored.add(situation)
            prober, traces = self.output.search.prober.in_present_mode(), {}
            with prober.session():
                for length in sorted({width * 5 // 7, width * 9 // 10, width - 1, width}):
                    try:
                        traces[length] = prober.run(length)
                    except ProbeError:
                        continue
                self._index(traces, prober)
        if slot not in self._axes:
            self.unplaced.add(slot)
        return self._axes.get(slot)

    def known(self, slot: Slot) -> Axes | None:
        """The axes at a slot, as far as they have been found."""
        return self._axes.get(slot)

    def _index(self, traces: dict[int, Trace], prober: Prober) -> None:
        reader = AxesReader(traces, prober, self.formulas)
        for slot in {slot: None for trace in traces.values() for slot in trace.shapes}:
            wanted = slot[0].function in self._functions and slot not in self._axes
            if wanted and (axes := reader.read(slot)):
                self._axes[slot] = axes


def _is_strided(axes: Axes) -> bool:
    steps = [step for formula in axes.time.values() for step in formula.steps]
    return bool(axes.lost) or any(not isinstance(step, Stride) or step.stride > 1 for step in steps)
