"""How far each stage of a call sees into the future, and which is the first to see too far.

The figures come from following the operators. Where those leave the future unbounded, as a causal
filter that is applied by FFT does, signals decide: what comes later is changed, and what came
earlier has to stay as it was.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from lengthwise.auditing.findings import Finding
from lengthwise.auditing.report import Report
from lengthwise.auditing.runner import ROOT, Boundary, Conditions, Runner, Stack
from lengthwise.errors import ConfigError, first_line
from lengthwise.probing.call import Call
from lengthwise.probing.nested import Flat
from lengthwise.probing.reachable import is_sealed
from lengthwise.probing.sandbox import Sandbox
from lengthwise.tracking.dependence import Dependence, with_trained_weights
from lengthwise.tracking.receptive_field import Edge, ProbeLengths

# The gain of the past, and two of the future. A floor below the peak shows only if the past is
# quiet and the future loud.
_SIGNALS = ((1, 1, 1), (1e-4, 1e-4, 100), (1, 1, 100))
UNCHECKED = "The look-ahead was not checked"
_ABOVE_ROUNDING = 3e-5
_MOST_VALUES = 2**26
_MOST_KEPT = 2**18
_LONGEST_START = 2**15
_REMEDIES = {
    "conv": "Pad it on the left only, by the kernel's reach.",
    "pool": "Pad it on the left only, by the kernel's reach.",
    "norm": "Normalise each frame by itself, or with statistics of the past only.",
    "softmax": "Mask every later key: is_causal=True, or torch.triu(..., diagonal=1).",
    "attention": "Mask every later key: is_causal=True, or torch.triu(..., diagonal=1).",
    "lstm": "Make it one-directional.",
    "gru": "Make it one-directional.",
    "max": "A peak is taken from the whole utterance. Use a fixed floor, such as top_db=None.",
    "spectrogram": "Use center=False, and pad on the left by the window less the hop.",
    "": "Pad on the left only, and take no statistic from the whole utterance.",
}
_INPUT, _RESULT = Boundary(ROOT, False), Boundary(ROOT, True)
# A tensor that crosses a boundary, by its path there.
Place = tuple[Boundary, str]


class Reach(NamedTuple):
    """Of a time axis: its hop, and how far past its own hop a frame sees, in input steps."""

    hop: Fraction = Fraction(1)
    ahead: float = 0

    def then(self, later: "Reach") -> "Reach":
        ahead = self.ahead + later.ahead * self.hop
        return Reach(self.hop * later.hop, ahead if math.isinf(ahead) else math.ceil(ahead))


@dataclass
class Lookahead:
    """The look-ahead of one call, in eval mode, away from the start of the utterance.

    Args:
        call: What to measure, with its time axis set.
        allowed: The input steps by which a frame may see past its own hop.
        owner: The module whose submodules are named, if not the call's stage.
        name: Its dotted name in a larger model.
        before: What the call's own input has seen already.
    """

    call: Call
    allowed: int
    owner: object = None
    name: str = ""
    before: Reach = field(default_factory=Reach)

    def add_to(self, report: Report) -> Reach | None:
        """Add the figures, notes and any finding. Returns the result's sight, if it has time."""
        self._shapes: list[dict[Place, torch.Size]] = []
        self._notes = report.notes
        owner = self.call.stage if self.owner is None else self.owner
        with Sandbox(owner, self.call.signal.device) as self._box:
            self._box.swap_weights(with_trained_weights)
            reaches = self._measure()
        for (boundary, _), reach in reaches.items():
            if boundary.out:
                name = self._runner.name(boundary.call)
                report.lookahead[name] = max(report.lookahead.get(name, 0), reach.ahead)
        results = [reach for (at, _), reach in reaches.items() if at == _RESULT]
        over = [(at, reach) for (at, _), reach in reaches.items() if reach.ahead > self.allowed]
        # What a later delay makes up for, or no result uses, is no fault.
        is_made_up = results and max(each.ahead for each in results) <= self.allowed
        if over and not is_made_up and self.before.ahead <= self.allowed:
            report.findings.append(self._finding(over[0][0].sender, over[0][1].ahead))
        return results[0] if results else None

    def _measure(self) -> dict[Place, Reach]:
        call = self.call
        step_size = call.signal.numel() // max(len(call.rows) * call.width, 1)
        least, is_signal = min(max(call.counts.values()), _LONGEST_START), bool(call.signals)
        lengths = ProbeLengths(least, 1, step_size, is_signal, self._is_bearable)
        edges: dict[Place, Edge | None] = {}
        for length in lengths:
            with lengths.trying(Exception):
                observer, numbers = self._follow(length)
                lengths.passes.append(observer)
                self._length = length
                edges = {place: Edge.of(each, length) for place, each in numbers.items()}
            timed = [edge for (at, _), edge in edges.items() if at == _RESULT]
            if edges and all(timed or edges.values()):
                break
        if not any(at.out for at, _ in edges):
            cause = first_line(lengths.failure) if lengths.failure else "no result has a time axis."
            self._notes.append(f"{UNCHECKED}: {cause}")
            return {}
        self._joiner = lengths.passes[-1].joiner
        reaches = {place: Reach(each.hop, each.ahead) for place, each in edges.items() if each}
        for (boundary, _), edge in edges.items():
            if edge and boundary == _RESULT and edge.ahead_at_start > edge.ahead:
                self._notes.append(
                    f"The first frames see {edge.ahead_at_start * self.before.hop:.0f} steps "
                    "ahead, as reflected padding makes them. That is not counted."
                )
        if unbounded := [place for place, edge in edges.items() if edge is None]:
            reaches |= self._try_signals(unbounded, reaches, lengths.passes[-2].length)
        return {place: self.before.then(reaches[place]) for place in edges if place in reaches}

    def _is_bearable(self, length: int) -> bool:
        largest = max(shape.numel() for shape in self._shapes[-1].values())
        return largest * length / self._length <= _MOST_VALUES

    def _pass(
        self, length: int, visit: Callable[[Boundary, Flat], None], *others: Dependence
    ) -> None:
        call = copy.copy(self.call)
        call.counts = dict.fromkeys(call.rows, length)
        self._runner = Runner(call, self._box, self.name)
        self._runner.run(call.rows[:1], length, Conditions(), visit, None, others)

    def _axis(self, place: Place, shape: torch.Size, earlier: int = -1) -> int | None:
        """The one axis that has grown since an earlier pass."""
        before = self._shapes[earlier].get(place, shape) if self._shapes else shape
        grown = [at for at, sizes in enumerate(zip(before, shape)) if sizes[0] != sizes[1]]  # noqa: B905
        return grown[0] if len(grown) == 1 and len(before) == len(shape) else None

    def _follow(self, length: int) -> tuple[Dependence, dict[Place, Tensor]]:
        shapes: dict[Place, torch.Size] = {}
        numbers: dict[Place, Tensor] = {}

        def visit(boundary: Boundary, flat: Flat) -> None:
            if boundary == _INPUT:
                with observer.paused():
                    self._fill(flat, (1, 1), length, 0)
                observer.mark(flat.tensors[self.call.main or ""], self.call.time_dim or 0)
            for path, tensor in flat.tensors.items():
                shapes[boundary, path] = tensor.shape
                axis = self._axis((boundary, path), tensor.shape)
                if axis is None or not tensor.numel():
                    continue
                if (found := observer.along(tensor, axis)).any():
                    numbers[boundary, path] = found

        observer = Dependence(Runner(self.call, self._box, self.name).modules, length)
        if any(map(is_sealed, self._box.modules)):  # its checks would read the values
            self._pass(length, lambda boundary, flat: None)
        self._pass(length, visit, observer)
        self._shapes.append(shapes)
        return observer, numbers

    def _fill(self, flat: Flat, gains: tuple[float, float], cut: int, seed: int) -> None:
        """Put noise into the input, with another draw and gain from step `cut` on."""
        signal = flat.tensors[self.call.main or ""]
        parts = signal.split([cut, signal.shape[self.call.time_dim or 0] - cut], self.call.time_dim)
        real = self.call.signal.flatten()
        real = real[real.isfinite()]
        for part, gain, draw in zip(parts, gains, (0, seed + 1), strict=True):
            # The real values in another order, so that tokens and energies stay valid.
            generator = torch.Generator().manual_seed(draw)
            picks = torch.randint(len(real), part.shape, generator=generator, device="cpu")
            values = real[picks.to(real.device)]
            part.copy_(values * gain if values.is_floating_point() else values)

    def _try_signals(
        self, places: list[Place], bounded: dict[Place, Reach], shorter: int
    ) -> dict[Place, Reach]:
        """Those of these places at which a change to the future shows in the past."""
        length, (before, after) = self._length, self._shapes[-2:]
        axes = {place: self._axis(place, after[place], -2) or 0 for place in (*bounded, *places)}
        sizes = {place: (before[place][at], after[place][at]) for place, at in axes.items()}
        known = {sizes[place]: reach.hop for place, reach in bounded.items()}
        # Otherwise at most this, since the two lengths may have left different remainders.
        hops = {
            place: known.get((few, many), Fraction(length - shorter, max(many - few - 1, 1)))
            for place, (few, many) in sizes.items()
        }
        axes = {place: axes[place] for place in places}
        seen: dict[Place, Reach] = {}
        for cut in (length // 2, length * 7 // 8):
            for place, frame in self._first_changes(axes, cut):
                reach = Reach(hops[place], cut - math.ceil((frame + 1) * hops[place]) + 1)
                if self.before.then(reach).ahead > self.allowed:
                    seen[place] = reach._replace(ahead=math.inf)
        if not seen and any(at == _RESULT for at, _ in places):
            where = "" if self._joiner is None else f" at {self._joiner[0] or 'its own code'}"
            self._notes.append(
                f"The look-ahead could not be bounded{where}, though no change to a signal's "
                "future showed in its past."
            )
        return seen

    def _first_changes(self, axes: dict[Place, int], cut: int) -> Iterator[tuple[Place, int]]:
        for past, *futures in _SIGNALS:
            first, second = (
                self._values(axes, (past, future), cut, seed) for seed, future in enumerate(futures)
            )
            for place in first.keys() & second.keys():
                if (frame := _first_change(first[place], second[place])) is not None:
                    yield place, frame

    def _values(
        self, places: dict[Place, int], gains: tuple[float, float], cut: int, seed: int
    ) -> dict[Place, Tensor]:
        values: dict[Place, Tensor] = {}

        def visit(boundary: Boundary, flat: Flat) -> None:
            if boundary == _INPUT:
                self._fill(flat, gains, cut, seed)
            for path, tensor in flat.tensors.items():
                if (boundary, path) in places:
                    values[boundary, path] = _sample(tensor, places[boundary, path])

        self._pass(self._length, visit)
        return values

    def _finding(self, stack: Stack, ahead: float) -> Finding:
        kind = self._runner.type_name(stack)
        how_far = "to the end of the utterance" if math.isinf(ahead) else f"{ahead} steps ahead"
        hints = f"{kind} {self._joiner[1] if self._joiner and math.isinf(ahead) else ''}".lower()
        ids = None if self.call.ids is None else list(self.call.ids)
        finding = Finding("lookahead", self._runner.name(stack), [], ids, kind)
        return replace(
            finding._affecting(self.call.rows),
            problem=f"Its frames see {how_far}, and {self.allowed} input steps are allowed.",
            remedy=next(remedy for word, remedy in _REMEDIES.items() if word in hints),
        )


def _sample(tensor: Tensor, axis: int) -> Tensor:
    """Time × values, with few enough of those that every boundary's can be kept."""
    rows = tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)
    return rows[:, :: rows.numel() // _MOST_KEPT + 1].clone()


def _first_change(first: Tensor, second: Tensor) -> int | None:
    """The first frame that differs by more than the rounding of either run."""
    precision = torch.finfo(first.dtype).eps if first.is_floating_point() else 0
    dtype = torch.promote_types(first.dtype, torch.float32)
    first, second = (each.to(dtype).nan_to_num(0, 0, 0) for each in (first, second))
    noise = max(_ABOVE_ROUNDING, 4 * precision) * max(first.abs().max(), second.abs().max())
    changed = ((first - second).abs().amax(1) > noise).nonzero()
    return int(changed[0]) if len(changed) else None


def require_steps(lookahead: object) -> None:
    if lookahead is not None and (
        isinstance(lookahead, bool) or not isinstance(lookahead, Integral) or int(lookahead) < 0
    ):
        raise ConfigError(
            f"lookahead is a count of input steps from 0, such as seconds times the sample rate, "
            f"but got {lookahead!r}."
        )
