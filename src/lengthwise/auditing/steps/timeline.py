"""Following the true counts from one call of a step to the next."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product

from torch import Tensor

from lengthwise.auditing import drift
from lengthwise.auditing.drift import SLACK, Miscounts, TimeAxis, assumed, miscounts
from lengthwise.auditing.findings import Finding
from lengthwise.auditing.steps.batches import ends_flat
from lengthwise.auditing.steps.capture import StageCall
from lengthwise.padded import PaddedData
from lengthwise.probing.call import Call
from lengthwise.probing.length_detection import DetectedLengths


@dataclass
class StepAxis(TimeAxis):
    """A time axis that the step has had.

    Attributes:
        blamed: The dotted name and class of the submodule in which time changed.
        slack: How far the counts may be from the truth.
        other_draw: The counts that a random stage gives at other times, if it changed none here.
        has_lengths: Whether any lengths for it were seen.
        in_training: Whether that submodule changes time in training mode only.
        before: The axis that a submodule made this one from, if one did.
        count_for: Maps any count on that axis to the count on this one.
    """

    blamed: tuple[str, str] = ("", "")
    slack: float = 0
    other_draw: dict[int, int] = field(default_factory=dict)
    has_lengths: bool = False
    in_training: bool = False
    before: "StepAxis | None" = None
    count_for: Callable[[int], int] | None = None

    @property
    def is_unbroken(self) -> bool:
        """Whether time changed only inside submodules on the way from the batch to here."""
        return self.before.is_unbroken if self.before else self.slack == 0

    def frames_for(self, count: int) -> int:
        """The count here for any count in the batch, by running the stages between."""
        if self.before and self.count_for:
            count = self.before.frames_for(count)
            return count and self.count_for(count)
        return count


class Timeline:
    """The time axes of one step, oldest first."""

    def __init__(self, padded: PaddedData, rows: list[int]) -> None:
        counts = padded.host_counts.tolist()
        self.axes = [StepAxis(padded.width, {row: counts[row] for row in rows}, has_lengths=True)]
        self.ids = padded.ids
        self.drifting: set[int] = set()
        # The sizes of all axes of the calls' results: tokens and features as well as time.
        self.sizes: set[int] = set()

    def locate(self, call: Call) -> tuple[StepAxis, int, set[str]] | None:
        """The time axis of a call's main tensor, its place there, and the paths of its lengths."""
        found = self._known_axis(call) or self._new_axis(call)
        return found and (
            *found,
            {path for path in call.lengths if _describes(call, path, found[0])},
        )

    def _known_axis(self, call: Call) -> tuple[StepAxis, int] | None:
        """Also makes that tensor the main one: a decoder has its tokens first, then the audio."""
        for main, axis in product(call.signals, reversed(self.axes)):
            call.main = main
            places = [at for at in _places(call) if call.signal.shape[at] == axis.width]
            if places:
                flat = [at for at in places if len(places) > 1 and _ends_flat(call, at, axis)]
                return axis, (flat or places)[0]
        call.main = call.signals[0]
        return None

    def _new_axis(self, call: Call) -> tuple[StepAxis, int] | None:
        """After the step's own code changed time, lengths are taken on trust, or estimated."""
        last = self.axes[-1]
        for at in _places(call):
            width = call.signal.shape[at]
            axis = StepAxis(width, scaled(last, width), slack=math.inf, has_lengths=True)
            for path, lengths in call.lengths.items():
                said = assumed(lengths, call.rows, width)
                is_tight = lengths.kind != "relative" and max(said.values()) == width
                in_proportion = not miscounts(said, axis.counts, SLACK + width / 20)
                if path in call.flat.stated or (is_tight and in_proportion):
                    axis.counts = {**axis.counts, **said}
                    break
            else:
                if _ends_flat(call, at, axis):
                    axis.counts = {**axis.counts, **_before_flat_end(call, at, axis)}
                elif call.stage is not None:
                    continue
                if call.stage is None:  # a loss or a packing: time is here, and the counts are its
                    axis.slack = SLACK + width / 2
            self.axes.append(axis)
            return axis, at
        return None

    def judge(self, seen: StageCall, axis: StepAxis, paths: set[str]) -> list[Finding]:
        """Drift in the lengths at these paths, which the step hands to a call."""
        findings, rows = [], seen.call.rows
        for path in sorted(paths):
            lengths = seen.call.lengths[path]
            said = assumed(lengths, rows, axis.width)
            is_unchanged = lengths.kind != "relative" and said.items() <= axis.counts.items()
            true = axis.other_draw if axis.other_draw and is_unchanged else axis.counts
            wrong = miscounts(said, {i: true[i] for i in true.keys() - self.drifting}, axis.slack)
            if wrong:
                earlier = [each for each in self.axes if each is not axis]
                stale = drift.is_stale(lengths, rows, axis.width, earlier)
                place = self._place(self._first_to_spoil(lengths, rows, wrong) if stale else axis)
                use = f"that {seen.name or 'forward'} gets as `{path}`"
                findings.append(drift.drift_finding(place, wrong, lengths, use, stale))
                self.drifting |= wrong.keys()
            axis.has_lengths = True
        return findings

    def _first_to_spoil(
        self, lengths: DetectedLengths, rows: list[int], wrong: Miscounts
    ) -> StepAxis:
        last_seen = max(at for at, axis in enumerate(self.axes) if axis.has_lengths)
        for axis in self.axes[last_seen + 1 :]:
            spoilt = miscounts(assumed(lengths, rows, axis.width), axis.counts)
            if axis.other_draw or spoilt.keys() & wrong.keys():
                return axis
        return self.axes[-1]

    def rounding(self) -> list[Finding]:
        """The advisory for a last axis that no lengths were seen for."""
        rows, last = list(self.axes[0].counts), self.axes[-1]
        lengths = self.axes[0].reused(rows)
        wrong = miscounts(assumed(lengths, rows, last.width), last.counts)
        if last.has_lengths or last.slack or not wrong:
            return []
        return [
            drift.rounding_finding(self._place(self._first_to_spoil(lengths, rows, wrong)), wrong)
        ]

    def _place(self, axis: StepAxis) -> Finding:
        stage, module = axis.blamed if any(axis.blamed) else ("", "the step's own code")
        return Finding("drift", stage, [], self.ids, module, training=axis.in_training)


def scaled(axis: StepAxis, width: int) -> dict[int, int]:
    """The counts on an axis of another size, if time were only stretched."""
    return {item: -(-count * width // axis.width) for item, count in axis.counts.items()}


def _places(call: Call) -> list[int]:
    stated = [at for data, at in call.flat.stated.values() if data == call.main]
    return stated or [
        at for at in range(call.signal.ndim) if at != call.batch_dims[call.main or ""]
    ]


def _row(call: Call, item: int, at: int) -> Tensor:
    batch = call.batch_dims[call.main or ""]
    return call.signal.select(batch, call.rows.index(item)).movedim(at - (at > batch), 0)


def _ends_flat(call: Call, at: int, axis: StepAxis) -> bool:
    shortest = min(call.rows, key=axis.counts.__getitem__)
    return ends_flat(_row(call, shortest, at), 0, axis.counts[shortest] / axis.width)


def _before_flat_end(call: Call, at: int, axis: StepAxis) -> dict[int, int]:
    """Estimates, lengthened over the few frames in which an utterance still dies away."""
    counts = {}
    for item in call.rows:
        count = axis.counts[item]
        tail = _row(call, item, at)[count : count + 2 * SLACK]
        changes = [step for step in range(1, len(tail)) if not tail[step].equal(tail[step - 1])]
        counts[item] = count + max(changes, default=0)
    return counts


def _describes(call: Call, path: str, axis: StepAxis) -> bool:
    tensors = call.flat.tensors
    if path in call.flat.stated:
        data, at = call.flat.stated[path]
        is_alike = tensors[data].is_floating_point() and tensors[data].shape[at] == axis.width
        return data == call.main or is_alike
    others = drift.other_widths((tensors[each].shape for each in call.batch_dims), axis.width)
    return drift.describes(call.lengths[path], call.rows, axis, others)
