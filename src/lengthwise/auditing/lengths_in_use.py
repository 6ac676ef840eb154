"""Finding the lengths that a model passes around, and the call that made them wrong."""

from dataclasses import dataclass, field

from torch import nn

from lengthwise.auditing import drift
from lengthwise.auditing.drift import Miscounts, TimeAxis, assumed, miscounts
from lengthwise.auditing.layout import Layout, overwrite
from lengthwise.auditing.leaks import ExplainedDifferences
from lengthwise.auditing.paired_runs import RESULT, PairedRuns
from lengthwise.auditing.runner import ROOT, Boundary, Stack
from lengthwise.probing.length_detection import DetectedLengths
from lengthwise.probing.nested import Flat
from lengthwise.probing.reachable import is_sealed


@dataclass
class SeenLengths:
    """Lengths seen at a boundary beside the tensor that they describe.

    Attributes:
        wrong: The utterances whose count is wrong.
        harmful: Those of them whose values may differ from alone as a result.
    """

    boundary: Boundary
    path: str
    lengths: DetectedLengths
    width: int
    wrong: Miscounts = field(default_factory=dict)
    harmful: set[int] = field(default_factory=set)

    @property
    def is_doubtful(self) -> bool:
        return not self.boundary.out and drift.is_doubtful(self.lengths, self.width, 1)


@dataclass
class Drift:
    """A call that is at fault. `stale` says that it changed time and the lengths stayed."""

    call: Stack
    seen: SeenLengths
    wrong: Miscounts
    stale: bool


def find_lengths_in_use(runs: PairedRuns) -> list[SeenLengths]:
    """All lengths in use, in execution order."""
    in_use: list[SeenLengths] = []
    truth = _Truth(runs)
    for boundary, view in runs.batch.views.items():
        if not view.lengths or boundary == Boundary(ROOT, False):
            continue
        around = [runs.runner.module(boundary.call[:at]) for at in range(len(boundary.call))]
        # A sealed module gives exact counts, whatever the lengths inside it are.
        if any(map(is_sealed, around)) or not runs.is_paired(boundary.call):
            continue
        layouts = {data: each[0] for data, each in runs.layouts(boundary).items()}
        if not runs.timed(boundary) and any(each.certain for each in view.lengths.values()):
            layouts = {data: runs.with_time(boundary, data, it) for data, it in layouts.items()}
        for path, lengths in view.lengths.items():
            options = [
                truth.judge(SeenLengths(boundary, path, lengths, width), data, layout)
                for data, layout in layouts.items()
                if (width := layout.width) is not None
                and view.stated.get(path, (data,))[0] == data
                and drift.describes(
                    lengths,
                    runs.rows,
                    TimeAxis(width, layout.counts),
                    drift.other_widths(view.shapes.values(), width),
                )
            ]
            if options:
                in_use.append(next((each for each in options if not each.wrong), options[0]))
    return [each for each in in_use if not _is_for_later(runs, each, in_use)]


class _Truth:
    """Reads true counts off the runs alone. Those may hold padding too, of the model's making."""

    def __init__(self, runs: PairedRuns) -> None:
        self._runs = runs
        self._earlier = {item: {runs.runner.call.counts[item]} for item in runs.alone}
        # By batch position, for those that are padded even alone: the share that is real.
        self._real_share: dict[int, float] = {}

    def judge(self, seen: SeenLengths, data: str, layout: Layout) -> SeenLengths:
        """Fill in what is wrong, if the lengths are about the tensor at `data`.

        The true count is the tensor's size alone, unless the model pads even there. Then its own
        count is believed, as long as it covers more than half of what it did at first.
        """
        runs, time = self._runs, layout.time or 0
        views = {item: runs.alone[item].views[seen.boundary] for item in layout.real}
        merged = runs.copies if time == layout.axis else 1
        sizes = {item: view.shapes[data][time] // merged for item, view in views.items()}
        found = {item: view.lengths.get(seen.path) for item, view in views.items()}
        own = {i: each.counts(sizes[i])[0] if each else sizes[i] for i, each in found.items()}
        # Only a `PaddedData` can say that an axis of one size for all is time, and partly padding.
        is_stated = seen.path in runs.batch.views[seen.boundary].stated
        is_fixed = is_stated and set(sizes.values()) == {seen.width}
        longest = max(sizes, key=sizes.__getitem__)
        # Take it for padding to whole chunks if the gap is above a formula's slip, and under half.
        in_chunks = any(sizes[i] - own[i] > drift.SLACK for i in own)
        in_chunks &= 2 * own[longest] > sizes[longest]
        true, said = dict(sizes), assumed(seen.lengths, runs.rows, seen.width)
        for item, size in sizes.items():
            is_cleared = (data, time) in views[item].zero_ends
            is_meant = is_fixed or (is_cleared and (in_chunks or own[item] in self._earlier[item]))
            if 0 < own[item] < size and is_meant:
                self._real_share.setdefault(item, own[item] / size)
            if size * self._real_share.get(item, 2) / 2 < own[item] <= size:
                true[item] = own[item]
            self._earlier[item].add(true[item])
            # If Python or NumPy drew other numbers than in the batch, judge the run alone.
            if runs.alone[item].observed.host_state != runs.batch.observed.host_state:
                said[item] = own[item]
        seen.wrong = miscounts(said, true)
        seen.harmful = {i for i in seen.wrong if said[i] != own[i] or said[i] > sizes[i]}
        return seen


def _is_for_later(runs: PairedRuns, seen: SeenLengths, in_use: list[SeenLengths]) -> bool:
    """Whether these are the counts of the callee's result, or counts that it converts rightly."""
    call, lengths = seen.boundary.call, seen.lengths
    result = runs.timed(Boundary(call, True)) if seen.wrong and lengths.kind == "counts" else None
    if (
        result
        and not seen.boundary.out
        and not miscounts(assumed(lengths, runs.rows, 0), result[1].counts)
    ):
        return True
    inside = (each for each in in_use if each.boundary.call[: len(call)] == call)
    return seen.is_doubtful and lengths.kind != "mask" and any(not each.wrong for each in inside)


def explain_differences(
    runs: PairedRuns, in_use: list[SeenLengths], explained: ExplainedDifferences
) -> None:
    """Values that differ because of wrong lengths are part of that fault, and no leak."""
    order = list(runs.batch.views)
    for seen in in_use:
        boundary = seen.boundary
        if not seen.harmful:
            continue
        if not boundary.out:
            explained.calls[boundary.call] |= seen.harmful
        explained.boundaries[boundary] |= seen.harmful
        for later in order[order.index(boundary) :]:
            if later.sender == boundary.call[:-1] and boundary.call:
                explained.boundaries[later] |= seen.harmful


def find_drifts(runs: PairedRuns, in_use: list[SeenLengths]) -> list[Drift]:
    """Blame each wrong length on where it first went wrong, not on who handed it on."""
    renewed = _wrong_from_right_counts(runs, in_use)
    drifts, drifting = [], set[int]()
    earlier = [_input_axis(runs)]
    since = Boundary(ROOT, False)
    for seen in in_use:
        lengths, width = seen.lengths, seen.width
        fresh = {
            item: counts
            for item, counts in seen.wrong.items()
            if item not in drifting or (seen.boundary, item) in renewed
        }
        if fresh:
            others = [axis for axis in earlier if axis.width != width]
            stale = drift.is_stale(lengths, runs.rows, width, others)
            drifts.append(Drift(_culprit(runs, seen, since, stale), seen, fresh, stale))
        if seen.boundary != since:
            drifting.clear()
        drifting |= seen.wrong.keys()
        since = seen.boundary
        earlier.append(TimeAxis(width, assumed(lengths, runs.rows, width)))
    return drifts


def _input_axis(runs: PairedRuns) -> TimeAxis:
    return TimeAxis(runs.runner.call.width, runs.runner.call.counts)


def _culprit(runs: PairedRuns, seen: SeenLengths, since: Boundary, stale: bool) -> Stack:
    boundary = seen.boundary
    if not stale or (boundary.out and boundary.call):
        return boundary.sender
    order = list(runs.batch.views)
    between = order[order.index(since) : order.index(boundary)]
    return first_resizer(runs, boundary.sender, set(between), set(seen.wrong), seen.lengths)


def first_resizer(
    runs: PairedRuns, caller: Stack, among: set[Boundary], items: set[int], lengths: DetectedLengths
) -> Stack:
    """The first stage that `caller` runs after which `lengths` is wrong for one of these items."""
    changers = resizers(runs, caller, among)
    for call, layout in changers.items():
        if items & miscounts(assumed(lengths, runs.rows, layout.width or 0), layout.counts).keys():
            is_plain = not isinstance(runs.runner.module(call), nn.Sequential)
            if is_plain and len(resizers(runs, call, among)) < 2:
                return call
            return first_resizer(runs, call, among, items, lengths)
    sent = [at for at in among if at.sender == caller or at.receiver == caller]
    widths = {timed[1].width for at in sent if (timed := runs.timed(at))}
    return next(reversed(changers)) if changers and len(widths) <= len(changers) + 1 else caller


def resizers(runs: PairedRuns, caller: Stack, among: set[Boundary]) -> dict[Stack, Layout]:
    found = {}
    for call in runs.children[caller]:
        before, after = (runs.timed(Boundary(call, out)) for out in (False, True))
        counts_before = before and (before[1].width, before[1].counts)
        is_among = Boundary(call, True) in among
        if after and is_among and counts_before != (after[1].width, after[1].counts):
            found[call] = after[1]
    return found


def _wrong_from_right_counts(
    runs: PairedRuns, in_use: list[SeenLengths]
) -> set[tuple[Boundary, int]]:
    """Where counts go wrong again, alone, although all earlier ones are put right."""
    wrong = {each.boundary: each for each in in_use if each.wrong and each.lengths.kind == "counts"}
    found = set()
    if len(wrong) < 2:
        return set()
    for item in {item for each in wrong.values() for item in each.wrong}:

        def put_right(boundary: Boundary, flat: Flat, item: int = item) -> None:
            seen = wrong.get(boundary)
            if seen and item in seen.wrong and seen.path in flat.tensors:
                counts, true = flat.tensors[seen.path], seen.wrong[item][1]
                if seen.path not in flat.copies and int(counts[0]) != true:
                    found.add((boundary, item))
                    overwrite(counts, counts.new_full(counts.shape, true))

        try:
            runs.run_alone(item, put_right, {boundary.call for boundary in wrong})
        except Exception:  # the module may depend on its own mistake
            continue
    return found


def find_rounding(runs: PairedRuns, in_use: list[SeenLengths]) -> tuple[Stack, Miscounts] | None:
    """If the result comes without lengths: who makes the input's relative lengths wrong for it."""
    timed = runs.timed(RESULT)
    if not timed or timed[1].width is None:
        return None
    layout, width = timed[1], timed[1].width
    if any(each.boundary == RESULT or each.width == width for each in in_use):
        return None
    lengths = _input_axis(runs).reused(runs.rows)
    if wrong := miscounts(assumed(lengths, runs.rows, width), layout.counts):
        return first_resizer(runs, ROOT, set(runs.batch.views), set(layout.real), lengths), wrong
    return None
