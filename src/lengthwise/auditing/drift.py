"""Deciding whether lengths belong to a time axis, are right for it, or are from an earlier one.

The audit and the step checks find the true counts in their own ways, and both use these rules.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from lengthwise.auditing.findings import Finding, FindingKind
from lengthwise.probing.length_detection import DetectedLengths

# By batch position: the count that is assumed, and the true one.
Miscounts = dict[int, tuple[int, int]]

# How many frames a wrong formula or a rounding loses.
SLACK = 3
_NEW_LENGTHS = (
    "Take new lengths after this stage: run it in a lengthwise.Chain, or get its exact counts "
    "from lengthwise.length_map(stage, example)."
)
_OWN_LENGTHS = (
    "It changes time only in training, so have it take and return a PaddedData with the new "
    "counts, as lengthwise.nn.SpeedPerturb does."
)
_NO_FORMULA = (
    "Replace the arithmetic on lengths by lengthwise.length_map(stage, example), or let a "
    "lengthwise.Chain carry them. Relative lengths become counts by lengthwise.to_counts."
)
_WORDS = {"relative": "relative lengths", "counts": "counts", "mask": "mask's counts"}


@dataclass
class TimeAxis:
    """A time axis: its padded size and, by batch position, its counts."""

    width: int
    counts: dict[int, int]

    def reused(self, rows: Sequence[int]) -> DetectedLengths:
        """Its relative lengths, as a model that never updates them hands them on."""
        return DetectedLengths(
            "relative", tuple(self.counts[row] / max(self.width, 1) for row in rows)
        )


def assumed(lengths: DetectedLengths, rows: Sequence[int], width: int) -> dict[int, int]:
    """By batch position, the counts that these lengths give on an axis of `width` steps."""
    return dict(zip(rows, lengths.counts(width), strict=True))


def miscounts(said: Mapping[int, int], true: Mapping[int, int], slack: float = 0) -> Miscounts:
    """Where counts are further than `slack` from the true ones."""
    pairs = {item: (count, true[item]) for item, count in said.items() if item in true}
    return {item: pair for item, pair in pairs.items() if abs(pair[0] - pair[1]) > slack}


def describes(
    lengths: DetectedLengths, rows: Sequence[int], axis: TimeAxis, other_widths: Container[int]
) -> bool:
    """Whether lengths are meant for this axis, however wrong, and not for another sequence."""
    said = assumed(lengths, rows, axis.width)
    if lengths.width not in (None, axis.width):
        return False
    if not miscounts(said, axis.counts, SLACK - 1):
        return True
    if lengths.kind == "counts" and max(said.values()) in other_widths:
        return False
    # Class labels and scores do not grow with the input, as nameless lengths do.
    ordered = [
        said[item] for item in sorted(said.keys() & axis.counts, key=axis.counts.__getitem__)
    ]
    grows = all(a <= b for a, b in pairwise(ordered)) and ordered[0] < ordered[-1]
    return lengths.certain or (grows and 4 * ordered[-1] >= axis.width)


def is_doubtful(lengths: DetectedLengths, width: int, beyond: float) -> bool:
    """Whether a call's wrong lengths are a fault only if its result is wrong too.

    Counts `beyond` the axis may be an earlier one's, for the callee to convert. A mask that hides
    nothing may be no mask of lengths.
    """
    if lengths.kind == "mask":
        return set(lengths.values) == {width}
    return max(lengths.values) > beyond * width


def other_widths(shapes: Iterable[Sequence[int]], width: int) -> set[int]:
    """The widths of those sequences of a call, such as tokens, that lack this time axis."""
    return {shape[1] for shape in shapes if len(shape) > 1 and width not in shape}


def is_stale(
    lengths: DetectedLengths, rows: Sequence[int], width: int, earlier: Iterable[TimeAxis]
) -> bool:
    """Whether these are the counts of an earlier axis, or come of its relative lengths."""
    now = lengths.counts(width)
    return lengths.kind == "relative" or any(
        now in ([axis.counts[row] for row in rows], axis.reused(rows).counts(width))
        for axis in earlier
        if all(0 <= axis.counts[row] <= axis.width for row in rows)
    )


def drift_finding(
    place: Finding, wrong: Miscounts, lengths: DetectedLengths, use: str, stale: bool
) -> Finding:
    """`place`, a finding with just a stage and all ids, as one about wrong lengths in `use`."""
    named = f"{_WORDS[lengths.kind]} {use}"
    if not stale:
        problem = f"The {named} are not the counts of the utterances alone."
        return with_miscounts(place, "drift", wrong, problem, _NO_FORMULA)
    problem = f"It changes the time axis, but the {named} are those from before."
    remedy = _OWN_LENGTHS if place.training else _NEW_LENGTHS
    return with_miscounts(place, "drift", wrong, problem, remedy)


def rounding_finding(place: Finding, wrong: Miscounts) -> Finding:
    """The advisory that the input's relative lengths do not fit the result."""
    problem = (
        "No lengths come with the result. From this stage on, the input's relative lengths round "
        "to wrong counts, so they must not be reused."
    )
    remedy = _OWN_LENGTHS if place.training else _NEW_LENGTHS
    return with_miscounts(place, "rounding", wrong, problem, remedy)


def with_miscounts(
    place: Finding, kind: FindingKind, wrong: Miscounts, problem: str, remedy: str
) -> Finding:
    """A finding about wrong counts. Its frames are those between the assumed and the true end."""
    counts = dict(sorted(wrong.items()))
    ranges = [(item, max(min(pair), 0), max(pair) - 1) for item, pair in counts.items()]
    found = replace(place, kind=kind, problem=problem, remedy=remedy, counts=counts, ranges=ranges)
    return found._affecting(counts)
