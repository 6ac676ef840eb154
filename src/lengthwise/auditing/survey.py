"""The first look: every call's shapes and lengths, in the batch and for each utterance alone."""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lengthwise.auditing.claims import Claim, is_mask, read_claim
from lengthwise.auditing.layout import Layout, Shape, find_layouts
from lengthwise.auditing.ports import Port
from lengthwise.auditing.runner import ROOT, Boundary, Call, Conditions, Runner, Visitor

RESULT = Boundary(ROOT, True)

# Times a tensor's largest magnitude. Each is a few times what one layer's rounding reaches;
# errors do not add up over layers, because stages are compared on identical inputs.
_TOLERANCES = {torch.float64: 5e-7, torch.float16: 8e-3, torch.bfloat16: 3e-2}
_FLOAT32_TOLERANCE = 5e-5
_TF32_TOLERANCE = 2e-3


@dataclass
class Sight:
    """What is remembered of a boundary: no values, except lengths."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)
    stated: dict[str, tuple[str, int]] = field(default_factory=dict)
    # Alone, and beside lengths: the tensors and axes whose last step is all zero.
    zero_ends: set[tuple[str, int]] = field(default_factory=set)

    @classmethod
    def of(cls, port: Port, rows: int) -> "Sight":
        sight = cls(stated=port.stated)
        for path, tensor in port.tensors.items():
            if claim := read_claim(path, tensor, rows):
                sight.claims[path] = claim
            if not (is_mask(path, tensor) or (claim and _is_lengths(claim, port))):
                sight.shapes[path] = tuple(tensor.shape)
        return sight


def _is_lengths(claim: Claim, port: Port) -> bool:
    return claim.named or len(port.tensors) > 1


class Trace:
    """One run: a sight of each boundary, in execution order, and a copy of the result."""

    def __init__(
        self, runner: Runner, rows: Sequence[int], width: int, conditions: Conditions
    ) -> None:
        self.sights: dict[Boundary, Sight] = {}
        self.result = Port()
        self.nbytes = 0
        self._rows = len(rows)
        self._is_alone = len(set(rows)) == 1
        outcome = runner.run(rows, width, conditions, self._visit, fingerprint=True)
        assert outcome is not None
        self.outcome = outcome
        self.calls = Counter(
            (at.call[:-1], at.call[-1][0]) for at in self.sights if at.call and at.out
        )

    def _visit(self, boundary: Boundary, port: Port) -> None:
        sight = self.sights[boundary] = Sight.of(port, self._rows)
        if self._is_alone and sight.claims:
            sight.zero_ends = _zero_ends(sight, port)
        if boundary.out:
            self.nbytes += sum(tensor.nbytes for tensor in port.tensors.values())
        if boundary == RESULT:
            self.result = snapshot(port)


def _zero_ends(sight: Sight, port: Port) -> set[tuple[str, int]]:
    counts = [claim.values[0] for claim in sight.claims.values() if claim.kind != "relative"]
    axes = sight.stated.values() or [
        (path, axis) for path, shape in sight.shapes.items() for axis in range(len(shape))
    ]
    return {
        (path, axis)
        for path, axis in axes
        if counts
        and port.tensors[path].shape[axis] > max(min(counts), 0)
        and not port.tensors[path].select(axis, -1).any()
    }


def snapshot(port: Port) -> Port:
    """A copy that later work in place cannot change."""
    return replace(port, tensors={path: tensor.clone() for path, tensor in port.tensors.items()})


class Survey:
    """A batch and its utterances, lined up boundary by boundary.

    Attributes:
        rows: The batch positions that make up the batch here.
        batch: The trace of the batch.
        alone: By batch position, the traces of the utterances alone.
        refused: By batch position, what the module raised for an utterance alone.
        copies: How many copies of an utterance make it "alone": one, unless the module needs more.
        needs_width: Whether the module takes one width only, so that padding stays on alone.
        healed: The calls whose NaN and inf are removed in later runs, so that they do not spread.
        unlocated: The calls whose input has a merged batch axis, in an order that stays in doubt.
        children: For each call, the calls that it makes both in the batch and alone.
    """

    def __init__(self, runner: Runner, rows: Sequence[int], conditions: Conditions) -> None:
        self.runner, self.conditions = runner, conditions
        # With a single row, nothing would tell the batch axis from any other axis of size 1.
        self.rows = list(rows) if len(rows) > 1 else [*rows, *rows]
        self.batch = Trace(runner, self.rows, runner.subject.width, conditions)
        self.alone: dict[int, Trace] = {}
        self.refused: dict[int, Exception] = {}
        self.copies = 1
        self.needs_width = False
        self.healed: set[Call] = set()
        self.unlocated: set[Call] = set()
        self.children: dict[Call, list[Call]] = defaultdict(list)
        self._layouts: dict[Boundary, dict[str, list[Layout]]] = {}

    def add_alone(self, items: Sequence[int]) -> None:
        """Run these utterances alone, longest first."""
        counts = self.runner.subject.counts
        longest, *others = sorted(set(items), key=lambda item: (-counts[item], item))
        self._trace_alone(longest)
        # Batch statistics refuse a single row, and a careless `squeeze()` drops its batch axis.
        if longest in self.refused or _ranks(self.alone[longest]) != _ranks(self.batch):
            self.copies = 3 if len(self.rows) == 2 else 2
            self.alone.clear()
            self.refused.clear()
            self._trace_alone(longest)
        for item in others:
            self._trace_alone(item)
        if self.refused and self._takes_one_width(min(self.refused, key=counts.__getitem__)):
            self.needs_width = True
            for item in list(self.refused):
                del self.refused[item]
                self._trace_alone(item)
        self.alone = dict(sorted(self.alone.items()))
        self._pair_calls()

    def part(self, rows: Sequence[int]) -> "Survey":
        """A smaller batch of utterances that have been run alone already."""
        part = Survey(self.runner, rows, self.conditions)
        if self.copies == len(part.rows):
            part.add_alone(rows)
        else:
            part.alone = {item: self.alone[item] for item in rows}
            part.copies, part.needs_width = self.copies, self.needs_width
            part._pair_calls()
        part.healed = self.healed
        return part

    def _pair_calls(self) -> None:
        for at in self.batch.sights:
            if at.call and at.out and self._is_called_alike(at.call):
                self.children[at.call[:-1]].append(at.call)

    def _takes_one_width(self, item: int) -> bool:
        subject = self.runner.subject
        try:
            Trace(self.runner, [item] * self.copies, subject.width + 1, self.conditions)
        except Exception:
            return all(subject.counts[each] == subject.width for each in self.alone)
        return False

    def _width_alone(self, item: int) -> int:
        return self.runner.subject.width if self.needs_width else self.runner.subject.counts[item]

    def _trace_alone(self, item: int) -> None:
        rows, width = [item] * self.copies, self._width_alone(item)
        try:
            self.alone[item] = Trace(self.runner, rows, width, self.conditions)
        except Exception as error:  # most often an utterance shorter than a kernel
            self.refused[item] = error.with_traceback(None)

    def _is_called_alike(self, call: Call) -> bool:
        """False inside a loop over frames or utterances, where calls cannot be paired."""
        key = (call[:-1], call[-1][0])
        return all(trace.calls[key] == self.batch.calls[key] for trace in self.alone.values())

    def is_paired(self, call: Call) -> bool:
        """Whether this call of the batch has a counterpart alone, as have all around it."""
        return all(self._is_called_alike(call[: at + 1]) for at in range(len(call)))

    def layouts(self, boundary: Boundary) -> dict[str, list[Layout]]:
        """For each tensor here that has a batch axis, where the utterances may lie in it."""
        if boundary not in self._layouts:
            sights = {i: t.sights[boundary] for i, t in self.alone.items() if boundary in t.sights}
            found = {}
            for path, shape in self.batch.sights.get(boundary, Sight()).shapes.items():
                alone = {
                    i: sight.shapes[path] for i, sight in sights.items() if path in sight.shapes
                }
                if layouts := find_layouts(shape, len(self.rows), alone, self.copies):
                    found[path] = [self._within_counts(each, path, sights) for each in layouts]
            self._layouts[boundary] = found
        return self._layouts[boundary]

    def _within_counts(self, layout: Layout, path: str, sights: dict[int, Sight]) -> Layout:
        """An utterance alone can have padding too, after a stage that pads to a fixed size."""
        real, time = dict(layout.real), layout.time
        for item, sight in sights.items():
            name = next((n for n, (data, _) in sight.stated.items() if data == path), None)
            if name not in sight.claims or item not in real:
                continue
            time, shape = sight.stated[name][1], real[item]
            count = min(shape[time], int(sight.claims[name].values[0]))
            real[item] = (*shape[:time], count, *shape[time + 1 :])
        return replace(layout, real=real, time=time)

    def timed(self, boundary: Boundary) -> tuple[str, Layout] | None:
        """The first tensor here that has a time axis."""
        found = self.layouts(boundary).items()
        return next(((path, each[0]) for path, each in found if each[0].time is not None), None)

    def tolerance(self, dtype: torch.dtype) -> float:
        """The largest difference that counts as rounding, as a fraction of a tensor's scale."""
        on_cpu = self.runner.subject.device.type == "cpu"
        usual = _FLOAT32_TOLERANCE if on_cpu else _TF32_TOLERANCE
        return max(_TOLERANCES.get(each, usual) for each in (dtype, *self.batch.outcome.halves))

    def run_batch(
        self,
        visit: Visitor,
        watched: Container[Call] | None,
        conditions: Conditions | None = None,
        extra_width: int = 0,
    ) -> None:
        """Run the batch again, with NaN and inf removed from the results of `healed` calls."""

        def heal_and_visit(boundary: Boundary, port: Port) -> None:
            if boundary.out and boundary.call in self.healed:
                for tensor in port.tensors.values():
                    if tensor.is_floating_point():
                        tensor.data = tensor.nan_to_num(0, 0, 0)
            if watched is None or boundary.call in watched:
                visit(boundary, port)

        width = self.runner.subject.width + extra_width
        shown = None if self.healed else watched
        self.runner.run(self.rows, width, conditions or self.conditions, heal_and_visit, shown)

    def run_alone(self, item: int, visit: Visitor, watched: Container[Call] | None) -> None:
        """Run one utterance alone again."""
        width = self._width_alone(item)
        self.runner.run([item] * self.copies, width, self.conditions, visit, watched)

    def record(self, calls: Container[Call], extra_width: int = 0) -> dict[Boundary, Port]:
        """Copies of what crosses the boundaries of these calls in the batch."""
        ports: dict[Boundary, Port] = {}
        last: list[Tensor] = []

        def keep(boundary: Boundary, port: Port) -> None:
            # Most results are the next call's argument: one copy serves both.
            tensors = {
                path: next((old for old in last if _same(old, tensor)), None)
                for path, tensor in port.tensors.items()
            }
            copies = {p: port.tensors[p].clone() if t is None else t for p, t in tensors.items()}
            last[:] = copies.values()
            ports[boundary] = replace(port, tensors=copies)

        self.run_batch(keep, calls, extra_width=extra_width)
        return ports


def _same(first: Tensor, second: Tensor) -> bool:
    alike = (first.dtype, first.device) == (second.dtype, second.device)
    return alike and torch.equal(first, second)


def _ranks(trace: Trace) -> list[int]:
    return [tensor.ndim for tensor in trace.result.tensors.values()]
