"""Running a batch and each of its utterances alone, and lining up their shapes and lengths."""

import copy
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from lengthwise.auditing.layout import Layout, Shape, find_layouts, stage_tolerance
from lengthwise.auditing.runner import ROOT, Boundary, Conditions, Runner, Stack, Visitor
from lengthwise.probing.length_detection import DetectedLengths, find_lengths, is_mask
from lengthwise.probing.nested import Flat

RESULT = Boundary(ROOT, True)
_ZERO = torch.zeros((), device="cpu")


@dataclass
class BoundaryView:
    """What is remembered of a boundary: no values, except lengths."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    lengths: dict[str, DetectedLengths] = field(default_factory=dict)
    stated: dict[str, tuple[str, int]] = field(default_factory=dict)
    # Alone, and beside lengths: the tensors and axes whose last step is all zero.
    zero_ends: set[tuple[str, int]] = field(default_factory=set)

    @classmethod
    def of(cls, flat: Flat, rows: int, given: Collection[str] = ()) -> "BoundaryView":
        view = cls(lengths=find_lengths(flat, rows, given), stated=flat.stated)
        for path, tensor in flat.tensors.items():
            found = view.lengths.get(path)
            if not (is_mask(path, tensor) or (found and (found.certain or len(flat.tensors) > 1))):
                view.shapes[path] = tuple(tensor.shape)
        return view


class Run:
    """One run: a view of each boundary, in execution order, and a copy of the result."""

    def __init__(
        self, runner: Runner, rows: Sequence[int], width: int, conditions: Conditions
    ) -> None:
        self.views: dict[Boundary, BoundaryView] = {}
        self.result = Flat()
        self.nbytes = 0
        self._rows = len(rows)
        self._is_alone = len(set(rows)) == 1
        self.observed = runner.run(rows, width, conditions, self._visit)
        self.calls = Counter(
            (at.call[:-1], at.call[-1][0]) for at in self.views if at.call and at.out
        )

    def _visit(self, boundary: Boundary, flat: Flat) -> None:
        given = self.views[boundary._replace(out=False)].lengths if boundary.out else {}
        kinds = {lengths.kind for lengths in given.values()}
        view = self.views[boundary] = BoundaryView.of(flat, self._rows, kinds)
        if self._is_alone and view.lengths:
            view.zero_ends = _zero_ends(view, flat)
        if boundary.out:
            self.nbytes += sum(tensor.nbytes for tensor in flat.tensors.values())
        if boundary == RESULT:
            self.result = replace(flat, tensors={p: t.clone() for p, t in flat.tensors.items()})


def _zero_ends(view: BoundaryView, flat: Flat) -> set[tuple[str, int]]:
    counts = [lengths.values[0] for lengths in view.lengths.values() if lengths.kind != "relative"]
    axes = view.stated.values() or [
        (path, axis) for path, shape in view.shapes.items() for axis in range(len(shape))
    ]
    return {
        (path, axis)
        for path, axis in axes
        if counts
        and flat.tensors[path].shape[axis] > max(min(counts), 0)
        and not flat.tensors[path].select(axis, -1).any()
    }


class PairedRuns:
    """A batch and its utterances, lined up boundary by boundary.

    Attributes:
        rows: The batch positions that make up the batch here.
        batch: The run of the batch.
        alone: By batch position, the runs of the utterances alone.
        refused: By batch position, what the module raised for an utterance alone.
        copies: How many copies of an utterance make it "alone": one, unless the module needs more.
        strictness: What the usual tolerance is divided by.
        needs_width: Whether the module takes one width only, so that padding stays on alone.
        healed: The calls whose NaN and inf are removed in later runs, so that they do not spread.
        unlocated: The calls whose input has a merged batch axis, in an order that stays in doubt.
        children: For each call, the calls that it makes both in the batch and alone.
    """

    def __init__(self, runner: Runner, rows: Sequence[int], conditions: Conditions) -> None:
        self.runner, self.conditions = runner, conditions
        # With a single row, nothing would tell the batch axis from any other axis of size 1.
        self.rows = list(rows) if len(rows) > 1 else [*rows, *rows]
        self.batch = Run(runner, self.rows, runner.call.width, conditions)
        self.alone: dict[int, Run] = {}
        self.refused: dict[int, Exception] = {}
        self.copies = self.strictness = 1
        self.needs_width = False
        self.healed: set[Stack] = set()
        self.unlocated: set[Stack] = set()
        self.children: dict[Stack, list[Stack]] = defaultdict(list)
        self._layouts: dict[Boundary, dict[str, list[Layout]]] = {}

    def add_alone(self, items: Sequence[int]) -> None:
        """Run these utterances alone, longest first."""
        counts = self.runner.call.counts
        longest, *others = sorted(set(items), key=lambda item: (-counts[item], item))
        self._run_alone(longest)
        # Batch statistics refuse a single row, and a careless `squeeze()` drops its batch axis.
        if longest in self.refused or _ranks(self.alone[longest]) != _ranks(self.batch):
            self.copies = 3 if len(self.rows) == 2 else 2
            self.alone.clear()
            self.refused.clear()
            self._run_alone(longest)
        for item in others:
            self._run_alone(item)
        if self.refused and self._takes_one_width(min(self.refused, key=counts.__getitem__)):
            self.needs_width = True
            for item in list(self.refused):
                del self.refused[item]
                self._run_alone(item)
        self.alone = dict(sorted(self.alone.items()))
        self._pair_calls()

    def part(self, rows: Sequence[int]) -> "PairedRuns":
        """A smaller batch of utterances that have been run alone already."""
        part = PairedRuns(self.runner, rows, self.conditions)
        if self.copies == len(part.rows):
            part.add_alone(rows)
        else:
            part.alone = {item: self.alone[item] for item in rows}
            part.copies, part.needs_width = self.copies, self.needs_width
            part._pair_calls()
        part.healed = self.healed
        return part

    def _pair_calls(self) -> None:
        for at in self.batch.views:
            if at.call and at.out and self._is_called_alike(at.call):
                self.children[at.call[:-1]].append(at.call)

    def _takes_one_width(self, item: int) -> bool:
        call = self.runner.call
        try:
            Run(self.runner, [item] * self.copies, call.width + 1, self.conditions)
        except Exception:
            return all(call.counts[each] == call.width for each in self.alone)
        return False

    def width_alone(self, item: int) -> int:
        return self.runner.call.width if self.needs_width else self.runner.call.counts[item]

    def _run_alone(self, item: int) -> None:
        rows, width = [item] * self.copies, self.width_alone(item)
        try:
            self.alone[item] = Run(self.runner, rows, width, self.conditions)
        except Exception as error:  # most often an utterance shorter than a kernel
            self.refused[item] = error.with_traceback(None)

    def _is_called_alike(self, call: Stack) -> bool:
        """False inside a loop over frames or utterances, where calls cannot be paired."""
        key = (call[:-1], call[-1][0])
        return all(run.calls[key] == self.batch.calls[key] for run in self.alone.values())

    def is_paired(self, call: Stack) -> bool:
        """Whether this call of the batch has a counterpart alone, as have all around it."""
        return all(self._is_called_alike(call[: at + 1]) for at in range(len(call)))

    def layouts(self, boundary: Boundary) -> dict[str, list[Layout]]:
        """For each tensor here that has a batch axis, where the utterances may lie in it."""
        if boundary not in self._layouts:
            views = {i: t.views[boundary] for i, t in self.alone.items() if boundary in t.views}
            found = {}
            for path, shape in self.batch.views.get(boundary, BoundaryView()).shapes.items():
                alone = {i: view.shapes[path] for i, view in views.items() if path in view.shapes}
                if layouts := find_layouts(shape, len(self.rows), alone, self.copies):
                    found[path] = [self._within_counts(each, path, views) for each in layouts]
            self._layouts[boundary] = found
        return self._layouts[boundary]

    def _within_counts(self, layout: Layout, path: str, views: dict[int, BoundaryView]) -> Layout:
        """An utterance alone can have padding too, after a stage that pads to a fixed size."""
        real, time = dict(layout.real), layout.time
        for item, view in views.items():
            name = next((n for n, (data, _) in view.stated.items() if data == path), None)
            if name not in view.lengths or item not in real:
                continue
            time, shape = view.stated[name][1], real[item]
            count = min(shape[time], int(view.lengths[name].values[0]))
            real[item] = (*shape[:time], count, *shape[time + 1 :])
        return replace(layout, real=real, time=time)

    def timed(self, boundary: Boundary) -> tuple[str, Layout] | None:
        """The first tensor here that has a time axis."""
        found = self.layouts(boundary).items()
        return next(((path, each[0]) for path, each in found if each[0].time is not None), None)

    def with_time(self, boundary: Boundary, path: str, layout: Layout) -> Layout:
        """If all utterances are of one size here, find the time axis by halving one of them."""
        if layout.time is not None or self._halved is None:
            return layout
        shape = self.batch.views[boundary].shapes[path]
        short = self._halved.views.get(boundary, BoundaryView()).shapes.get(path, ())
        found = find_layouts(shape, len(self.rows), {0: short}, self.copies)
        return replace(layout, time=found[0].time) if found else layout

    @cached_property
    def _halved(self) -> Run | None:
        runner, item = copy.copy(self.runner), next(iter(self.alone))
        runner.call = copy.copy(runner.call)
        runner.call.counts = {item: runner.call.counts[item] // 2}
        try:
            return Run(runner, [item] * self.copies, runner.call.counts[item], self.conditions)
        except Exception:  # it is shorter than a kernel, or the module takes one width only
            return None

    def draws_alike(self) -> bool:
        """Whether every utterance got the same random draws alone as in the batch."""
        states = {run.observed.host_state for run in (self.batch, *self.alone.values())}
        return len(states) == 1 and not self.runner.sandbox.has_generators

    def tolerance(self, dtype: torch.dtype) -> float:
        """The largest difference that counts as rounding, as a fraction of a tensor's scale."""
        return max(map(stage_tolerance, (dtype, *self.batch.observed.halves))) / self.strictness

    def compared(self) -> set[int]:
        """The utterances that can be found in some call's result, and are not all NaN alone."""
        found: set[int] = set()
        for at in reversed(self.batch.views):
            if at.out and len(found) < len(self.alone) and self.is_paired(at.call):
                found.update(item for each in self.layouts(at).values() for item in each[0].real)
        blank = {i for i in found if all(t.isnan().all() for t in self._results(i) or [_ZERO])}
        return found - blank

    def _results(self, item: int) -> list[Tensor]:
        return list(self.alone[item].result.tensors.values())

    def cut_short(self) -> list[int]:
        """Those whose first result is larger alone than their row of the batch."""
        batch = next(iter(self.batch.result.tensors.values()), _ZERO).shape
        firsts = {item: (*self._results(item), _ZERO)[0].shape for item in self.alone}
        return [
            item
            for item, shape in firsts.items()
            if (batch[:1], shape[:1], len(shape)) == ((len(self.rows),), (self.copies,), len(batch))
            and any(alone > room for alone, room in zip(shape[1:], batch[1:], strict=True))
        ]

    def run_batch(
        self,
        visit: Visitor,
        watched: Container[Stack] | None,
        conditions: Conditions | None = None,
        extra_width: int = 0,
    ) -> None:
        """Run the batch again, with NaN and inf removed from the results of `healed` calls."""

        def heal_and_visit(boundary: Boundary, flat: Flat) -> None:
            if boundary.out and boundary.call in self.healed:
                for tensor in flat.tensors.values():
                    if tensor.is_floating_point():
                        tensor.data = tensor.nan_to_num(0, 0, 0)
            if watched is None or boundary.call in watched:
                visit(boundary, flat)

        width = self.runner.call.width + extra_width
        shown = None if self.healed else watched
        self.runner.run(self.rows, width, conditions or self.conditions, heal_and_visit, shown)

    def run_alone(self, item: int, visit: Visitor, watched: Container[Stack] | None) -> None:
        """Run one utterance alone again."""
        width = self.width_alone(item)
        self.runner.run([item] * self.copies, width, self.conditions, visit, watched)

    def record(self, calls: Container[Stack], extra_width: int = 0) -> dict[Boundary, Flat]:
        """Copies of what crosses the boundaries of these calls in the batch."""
        recorded: dict[Boundary, Flat] = {}
        last: list[Tensor] = []

        def keep(boundary: Boundary, flat: Flat) -> None:
            # Most results are the next call's argument: one copy serves both.
            tensors = {
                path: next((old for old in last if _same(old, tensor)), None)
                for path, tensor in flat.tensors.items()
            }
            copies = {p: flat.tensors[p].clone() if t is None else t for p, t in tensors.items()}
            last[:] = copies.values()
            recorded[boundary] = replace(flat, tensors=copies)

        self.run_batch(keep, calls, extra_width=extra_width)
        return recorded


def _same(first: Tensor, second: Tensor) -> bool:
    alike = (first.dtype, first.device) == (second.dtype, second.device)
    return alike and torch.equal(first, second)


def _ranks(run: Run) -> list[int]:
    return [tensor.ndim for tensor in run.result.tensors.values()]
