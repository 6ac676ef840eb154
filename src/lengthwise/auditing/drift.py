"""Judging the lengths that a model passes around, and finding who made them wrong."""

from dataclasses import dataclass, field
from itertools import pairwise

from torch import nn

from lengthwise.auditing.claims import Claim
from lengthwise.auditing.layout import Layout, overwrite
from lengthwise.auditing.leaks import Excuses
from lengthwise.auditing.ports import Port
from lengthwise.auditing.runner import ROOT, Boundary, Call
from lengthwise.auditing.survey import RESULT, Survey
from lengthwise.padded import to_counts, to_relative

# By batch position: the count that is assumed, and the true one.
Miscounts = dict[int, tuple[int, int]]

# A wrong formula loses a frame or two. More zeros than that after the end are meant as padding.
_WORST_FORMULA = 3


@dataclass
class Sighting:
    """Lengths seen at a boundary beside the tensor that they describe.

    Attributes:
        wrong: The utterances whose count is wrong.
        harmful: Those of them whose values may differ from alone as a result.
    """

    boundary: Boundary
    path: str
    claim: Claim
    width: int
    wrong: Miscounts = field(default_factory=dict)
    harmful: set[int] = field(default_factory=set)

    @property
    def overshoots(self) -> bool:
        """Counts beyond the axis may be those of an earlier axis, for the callee to convert."""
        return not self.boundary.out and max(self.claim.counts(self.width)) > self.width


@dataclass
class Drift:
    """A call that is at fault. `stale` says that it changed time and the lengths stayed."""

    call: Call
    sighting: Sighting
    wrong: Miscounts
    stale: bool


def find_sightings(survey: Survey) -> list[Sighting]:
    """All lengths in use, in execution order."""
    sightings: list[Sighting] = []
    known = {item: {survey.runner.subject.counts[item]} for item in survey.alone}
    slack: set[int] = set()
    for boundary, sight in survey.batch.sights.items():
        if not sight.claims or boundary == Boundary(ROOT, False):
            continue
        if not survey.is_paired(boundary.call):
            continue
        for path, claim in sight.claims.items():
            options = [
                _judge(survey, Sighting(boundary, path, claim, width), data, layout, known, slack)
                for data, layout, width in _described(survey, boundary, path, claim)
            ]
            if options:
                sightings.append(next((each for each in options if not each.wrong), options[0]))
    return [each for each in sightings if not _is_converted(each, sightings)]


def _described(
    survey: Survey, boundary: Boundary, path: str, claim: Claim
) -> list[tuple[str, Layout, int]]:
    """The tensors here that the claim may be about, each with the size of its time axis."""
    stated = survey.batch.sights[boundary].stated.get(path)
    found = []
    for data, (layout, *_) in survey.layouts(boundary).items():
        width = layout.width
        if width is None or (stated and stated[0] != data) or claim.width not in (None, width):
            continue
        if claim.named or _follows_lengths(survey, claim, width):
            found.append((data, layout, width))
    return found


def _follows_lengths(survey: Survey, claim: Claim, width: int) -> bool:
    """Tells nameless lengths from class labels and scores: they grow with the input."""
    counts = survey.runner.subject.counts
    ordered = [
        value
        for _, value in sorted(zip(map(counts.get, survey.rows), claim.counts(width), strict=True))
    ]
    grows = all(first <= second for first, second in pairwise(ordered))
    return grows and ordered[0] < ordered[-1] and 4 * ordered[-1] >= width


def _judge(
    survey: Survey,
    sighting: Sighting,
    data: str,
    layout: Layout,
    known: dict[int, set[int]],
    slack: set[int],
) -> Sighting:
    """Fill in what is wrong. `known` gathers true counts; `slack`, who has padding even alone."""
    assert layout.time is not None
    in_batch = dict(zip(survey.rows, sighting.claim.counts(sighting.width), strict=True))
    sights = {item: survey.alone[item].sights[sighting.boundary] for item in layout.real}
    merged = survey.copies if layout.time == layout.axis else 1
    sizes = {item: sight.shapes[data][layout.time] // merged for item, sight in sights.items()}
    is_fixed = set(sizes.values()) == {sighting.width}
    claims = {item: sight.claims.get(sighting.path) for item, sight in sights.items()}
    own = {i: claim.counts(sizes[i])[0] if claim else sizes[i] for i, claim in claims.items()}
    has_room = any(sizes[item] - own[item] > _WORST_FORMULA for item in own)
    for item, size in sizes.items():
        by_itself, ends_in_zeros = own[item], (data, layout.time) in sights[item].zero_ends
        only_padded = ends_in_zeros and (has_room or by_itself in known[item])
        if by_itself < size and (is_fixed or only_padded):
            slack.add(item)
        true = by_itself if item in slack and by_itself <= size else size
        # Python's and NumPy's draws cannot be fixed: with others, the batch is another experiment.
        same_draws = survey.alone[item].outcome.host_state == survey.batch.outcome.host_state
        assumed = in_batch[item] if same_draws else by_itself
        if assumed != true:
            sighting.wrong[item] = (assumed, true)
            if assumed != by_itself or assumed > size:
                sighting.harmful.add(item)
        known[item].add(true)
    return sighting


def _is_converted(sighting: Sighting, sightings: list[Sighting]) -> bool:
    call = sighting.boundary.call
    inside = (each for each in sightings if each.boundary.call[: len(call)] == call)
    return sighting.overshoots and any(not each.wrong for each in inside)


def excuse(survey: Survey, sightings: list[Sighting], excuses: Excuses) -> None:
    """Values that differ because of wrong lengths are part of that fault, and no leak."""
    order = list(survey.batch.sights)
    for sighting in sightings:
        boundary = sighting.boundary
        if not sighting.harmful:
            continue
        if not boundary.out:
            excuses.calls[boundary.call] |= sighting.harmful
        excuses.boundaries[boundary] |= sighting.harmful
        for later in order[order.index(boundary) :]:
            if later.sender == boundary.call[:-1] and boundary.call:
                excuses.boundaries[later] |= sighting.harmful


def find_drifts(survey: Survey, sightings: list[Sighting]) -> list[Drift]:
    """Blame each wrong length on where it first went wrong, not on who handed it on."""
    renewed = _wrong_from_right_counts(survey, sightings)
    drifts, drifting = [], set[int]()
    earlier = _given(survey)
    since = Boundary(ROOT, False)
    for sighting in sightings:
        fresh = {
            item: counts
            for item, counts in sighting.wrong.items()
            if item not in drifting or (sighting.boundary, item) in renewed
        }
        if fresh:
            stale = _is_stale(survey, sighting, earlier)
            drifts.append(Drift(_culprit(survey, sighting, since, stale), sighting, fresh, stale))
        if sighting.boundary != since:
            drifting.clear()
        drifting |= sighting.wrong.keys()
        since = sighting.boundary
        earlier.append((sighting.claim.counts(sighting.width), sighting.width))
    return drifts


def _given(survey: Survey) -> list[tuple[list[int], int]]:
    subject = survey.runner.subject
    return [([subject.counts[row] for row in survey.rows], subject.width)]


def _is_stale(survey: Survey, sighting: Sighting, earlier: list[tuple[list[int], int]]) -> bool:
    """Whether these are earlier lengths: the same counts, or the same relative lengths."""
    now = sighting.claim.counts(sighting.width)
    return sighting.claim.kind == "relative" or any(
        now in (counts, reused(counts, width, sighting.width))
        for counts, width in earlier
        if width != sighting.width and max(counts) <= width and min(counts) >= 0
    )


def reused(counts: list[int], width: int, new_width: int) -> list[int]:
    """The counts that come of reusing relative lengths on an axis of another size."""
    return to_counts(to_relative(counts, width), new_width).tolist()


def _culprit(survey: Survey, sighting: Sighting, since: Boundary, stale: bool) -> Call:
    boundary = sighting.boundary
    if not stale or (boundary.out and boundary.call):
        return boundary.sender
    order = list(survey.batch.sights)
    between = order[order.index(since) : order.index(boundary)]
    return first_resizer(survey, boundary.sender, set(between), set(sighting.wrong), sighting.claim)


def first_resizer(
    survey: Survey, caller: Call, among: set[Boundary], items: set[int], claim: Claim
) -> Call:
    """The first stage that `caller` runs after which `claim` is wrong for one of these items."""
    changers = resizers(survey, caller, among)
    for call, layout in changers.items():
        assumed = dict(zip(survey.rows, claim.counts(layout.width or 0), strict=True))
        if any(assumed[item] != count for item, count in layout.counts.items() if item in items):
            is_plain = not isinstance(survey.runner.module(call), nn.Sequential)
            if is_plain and len(resizers(survey, call, among)) < 2:
                return call
            return first_resizer(survey, call, among, items, claim)
    sent = [at for at in among if at.sender == caller or at.receiver == caller]
    widths = {timed[1].width for at in sent if (timed := survey.timed(at))}
    return next(reversed(changers)) if changers and len(widths) <= len(changers) + 1 else caller


def resizers(survey: Survey, caller: Call, among: set[Boundary]) -> dict[Call, Layout]:
    found = {}
    for call in survey.children[caller]:
        before, after = (survey.timed(Boundary(call, out)) for out in (False, True))
        counts_before = before and (before[1].width, before[1].counts)
        is_among = Boundary(call, True) in among
        if after and is_among and counts_before != (after[1].width, after[1].counts):
            found[call] = after[1]
    return found


def _wrong_from_right_counts(
    survey: Survey, sightings: list[Sighting]
) -> set[tuple[Boundary, int]]:
    """Where counts go wrong again, alone, although all earlier ones are put right."""
    wrong = {
        each.boundary: each for each in sightings if each.wrong and each.claim.kind == "counts"
    }
    found = set()
    if len(wrong) < 2:
        return set()
    for item in {item for each in wrong.values() for item in each.wrong}:

        def put_right(boundary: Boundary, port: Port, item: int = item) -> None:
            sighting = wrong.get(boundary)
            if sighting and item in sighting.wrong and sighting.path in port.tensors:
                counts, true = port.tensors[sighting.path], sighting.wrong[item][1]
                if sighting.path not in port.copies and int(counts[0]) != true:
                    found.add((boundary, item))
                    overwrite(counts, counts.new_full(counts.shape, true))

        try:
            survey.run_alone(item, put_right, {boundary.call for boundary in wrong})
        except Exception:  # the module may depend on its own mistake
            continue
    return found


def find_rounding(survey: Survey, sightings: list[Sighting]) -> tuple[Call, Miscounts] | None:
    """If the result comes without lengths: who makes the input's relative lengths wrong for it."""
    timed = survey.timed(RESULT)
    if not timed or timed[1].width is None:
        return None
    layout, width = timed[1], timed[1].width
    if any(each.boundary == RESULT or each.width == width for each in sightings):
        return None
    ((counts, given_width),) = _given(survey)
    claim = Claim("relative", tuple(to_relative(counts, given_width).tolist()), True)
    assumed = dict(zip(survey.rows, claim.counts(width), strict=True))
    wrong = {item: (assumed[item], n) for item, n in layout.counts.items() if assumed[item] != n}
    if not wrong:
        return None
    return first_resizer(survey, ROOT, set(survey.batch.sights), set(layout.real), claim), wrong
