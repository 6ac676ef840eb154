"""Following the true counts from one call of a step to the next, and judging the lengths used."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product

from torch import Tensor

from lengthwise.auditing.claims import Claim
from lengthwise.auditing.drift import Miscounts, reused
from lengthwise.auditing.findings import Finding, Kind
from lengthwise.auditing.wording import miscount, misuse_problem, rounding_problem
from lengthwise.callbacks.steps.arguments import Kept, Time
from lengthwise.callbacks.steps.batches import ends_flat
from lengthwise.callbacks.steps.capture import StageCall
from lengthwise.padded import PaddedData

# How far off a count may be that was only scaled, and not found by running the utterance alone.
SLACK = 3
# Lengths further than this from the axis belong to another one, such as that of the samples.
_SCALES = (1 / 4, 8)


@dataclass
class Axis:
    """A time axis that the step has had.

    Attributes:
        counts: By batch position, the true counts.
        blamed: The dotted name and class of the submodule in which time changed.
        slack: How far the counts may be from the truth.
        other_draw: The counts that a random stage gives at other times, if it changed none here.
        has_lengths: Whether any lengths for it were seen.
        before: The axis that a submodule made this one from, if one did.
        count_for: Maps any count on that axis to the count on this one.
    """

    width: int
    counts: dict[int, int]
    blamed: tuple[str, str] = ("", "")
    slack: float = 0
    other_draw: dict[int, int] = field(default_factory=dict)
    has_lengths: bool = False
    before: "Axis | None" = None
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
        self.axes = [Axis(padded.width, {row: counts[row] for row in rows}, has_lengths=True)]
        self.ids = padded.ids
        self.drifting: set[int] = set()
        # The sizes of all axes of the calls' results: tokens and features as well as time.
        self.sizes: set[int] = set()

    def locate(self, kept: Kept) -> tuple[Axis, Time] | None:
        """The time axis of a call's main tensor, and the arguments that hold its lengths."""
        found = self._known_axis(kept) or self._new_axis(kept)
        if found is None:
            return None
        axis, at = found
        paths = [path for path, claim in kept.claims.items() if _describes(claim, axis, kept, path)]
        return axis, Time(at, axis.counts, frozenset(paths))

    def _known_axis(self, kept: Kept) -> tuple[Axis, int] | None:
        """Also makes that tensor the main one: a decoder has its tokens first, then the audio."""
        for main, axis in product(kept.signals, reversed(self.axes)):
            kept.main = main
            places = [at for at in _places(kept) if kept.signal.shape[at] == axis.width]
            if places:
                flat = [at for at in places if len(places) > 1 and _ends_flat(kept, at, axis)]
                return axis, (flat or places)[0]
        kept.main = kept.signals[0]
        return None

    def _new_axis(self, kept: Kept) -> tuple[Axis, int] | None:
        """After the step's own code changed time, lengths are taken on trust, or estimated."""
        last = self.axes[-1]
        for at in _places(kept):
            width = kept.signal.shape[at]
            axis = Axis(width, scaled(last, width), slack=math.inf, has_lengths=True)
            for path, claim in kept.claims.items():
                said = claim.counts(width)
                is_tight = claim.kind != "relative" and max(said) == width
                if path in kept.port.stated or (is_tight and _describes(claim, axis, kept, path)):
                    axis.counts = {**axis.counts, **dict(zip(kept.rows, said, strict=True))}
                    break
            else:
                if not _ends_flat(kept, at, axis):
                    continue
                axis.counts = {**axis.counts, **_before_flat_end(kept, at, axis)}
            self.axes.append(axis)
            return axis, at
        return None

    def judge(self, call: StageCall, axis: Axis, time: Time) -> list[Finding]:
        """Drift in the lengths that the step hands to this call."""
        findings, kept = [], call.arguments
        for path in sorted(time.lengths):
            claim = kept.claims[path]
            said = dict(zip(kept.rows, claim.counts(axis.width), strict=True))
            is_unchanged = claim.kind != "relative" and said.items() <= axis.counts.items()
            true = axis.other_draw if axis.other_draw and is_unchanged else axis.counts
            wrong = {
                item: (count, true[item])
                for item, count in said.items()
                if abs(count - true[item]) > axis.slack and item not in self.drifting
            }
            if wrong:
                stale = self._is_stale(claim, said, axis)
                culprit = self._first_to_spoil(claim, kept.rows, wrong) if stale else axis
                use = f"that {call.name or 'forward'} gets as `{path}`"
                problem, remedy = misuse_problem(claim.kind, use, stale)
                findings.append(self._finding("drift", culprit, wrong, problem, remedy))
                self.drifting |= wrong.keys()
            axis.has_lengths = True
        return findings

    def _is_stale(self, claim: Claim, said: dict[int, int], axis: Axis) -> bool:
        for earlier in self.axes:
            old = [earlier.counts[item] for item in said]
            again = (old, reused(old, earlier.width, axis.width))
            if earlier is not axis and list(said.values()) in again:
                return True
        return claim.kind == "relative"

    def _first_to_spoil(self, claim: Claim, rows: list[int], wrong: Miscounts) -> Axis:
        last_seen = max(at for at, axis in enumerate(self.axes) if axis.has_lengths)
        for axis in self.axes[last_seen + 1 :]:
            said = dict(zip(rows, claim.counts(axis.width), strict=True))
            if axis.other_draw or any(said[item] != axis.counts[item] for item in wrong):
                return axis
        return self.axes[-1]

    def rounding(self) -> list[Finding]:
        """The advisory for a last axis that no lengths were seen for."""
        first, last = self.axes[0], self.axes[-1]
        if last.has_lengths or last.slack:
            return []
        rows, old = list(first.counts), list(first.counts.values())
        said = dict(zip(rows, reused(old, first.width, last.width), strict=True))
        wrong = {i: (count, last.counts[i]) for i, count in said.items() if count != last.counts[i]}
        if not wrong:
            return []
        claim = Claim("relative", tuple(count / first.width for count in old), True)
        culprit = self._first_to_spoil(claim, rows, wrong)
        return [self._finding("rounding", culprit, wrong, *rounding_problem())]

    def _finding(
        self, kind: Kind, axis: Axis, wrong: Miscounts, problem: str, remedy: str
    ) -> Finding:
        stage, module = axis.blamed if any(axis.blamed) else ("", "the step's own code")
        return miscount(kind, stage, module, wrong, self.ids, problem, remedy)


def scaled(axis: Axis, width: int) -> dict[int, int]:
    """The counts on an axis of another size, if time were only stretched."""
    return {item: -(-count * width // axis.width) for item, count in axis.counts.items()}


def _places(kept: Kept) -> list[int]:
    stated = [at for data, at in kept.port.stated.values() if data == kept.main]
    return stated or [at for at in range(kept.signal.ndim) if at != kept.axes[kept.main or ""]]


def _row(kept: Kept, item: int, at: int) -> Tensor:
    batch = kept.axes[kept.main or ""]
    return kept.signal.select(batch, kept.rows.index(item)).movedim(at - (at > batch), 0)


def _ends_flat(kept: Kept, at: int, axis: Axis) -> bool:
    shortest = min(kept.rows, key=axis.counts.__getitem__)
    return ends_flat(_row(kept, shortest, at), 0, axis.counts[shortest] / axis.width)


def _before_flat_end(kept: Kept, at: int, axis: Axis) -> dict[int, int]:
    """Estimates, lengthened over the few frames in which an utterance still dies away."""
    counts = {}
    for item in kept.rows:
        count = axis.counts[item]
        tail = _row(kept, item, at)[count : count + 2 * SLACK]
        changes = [step for step in range(1, len(tail)) if not tail[step].equal(tail[step - 1])]
        counts[item] = count + max(changes, default=0)
    return counts


def _describes(claim: Claim, axis: Axis, kept: Kept, path: str) -> bool:
    """Whether these lengths are meant for this axis, rightly or not: they are in proportion."""
    if path in kept.port.stated:
        data, at = kept.port.stated[path]
        return data == kept.main or (
            kept.port.tensors[data].is_floating_point()
            and kept.port.tensors[data].shape[at] == axis.width
        )
    said, true = claim.counts(axis.width), [axis.counts[item] for item in kept.rows]
    scale = max(said) / max(*true, 1)
    if claim.width not in (None, axis.width) or not _SCALES[0] <= scale <= _SCALES[1]:
        return False
    room = (SLACK + axis.width / 20) * max(scale, 1) if claim.named else SLACK - 1
    scale = scale if claim.named else 1
    return all(abs(count - scale * other) <= room for count, other in zip(said, true, strict=True))
