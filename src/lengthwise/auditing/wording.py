"""Turning what the searches found into findings that a person can act on."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from lengthwise.auditing.drift import Drift, Miscounts
from lengthwise.auditing.findings import (
    FORMULA_REMEDY,
    STALE_REMEDY,
    Finding,
    Kind,
    Source,
    leak_remedy,
    miscounted,
    ranges_of,
)
from lengthwise.auditing.leaks import Leak
from lengthwise.auditing.runner import Boundary, Call
from lengthwise.auditing.survey import Survey

# A finding, and the boundary at which it can be seen.
Placed = tuple[Boundary, Finding]

LENGTHS_WORDS = {"relative": "relative lengths", "counts": "counts", "mask": "mask's counts"}


def _finding(survey: Survey, kind: Kind, call: Call, items: Iterable[int], **rest: Any) -> Finding:
    runner, positions = survey.runner, sorted(items)
    ids = runner.subject.ids and [runner.subject.ids[item] for item in positions]
    return Finding(
        kind,
        runner.name(call),
        positions,
        list(ids) if ids else None,
        runner.type_name(call),
        training=survey.conditions.training,
        **rest,
    )


def describe_leak(survey: Survey, leak: Leak, source: Source, statistics: bool = False) -> Placed:
    """A leak; `statistics` says that padding enters statistics which the batch shares."""
    boundary = leak.seen[leak.witness][0]
    if statistics:
        problem = (
            "Its statistics over the batch include the padding, which changes every utterance."
        )
    else:
        cause = "The padding changes" if source == "padding" else "Other utterances change"
        problem = f"{cause} real frames."
    if not boundary.out:
        problem += f" The fault is in its own code, before {survey.runner.name(boundary.call)}."
    elif survey.children[leak.call]:
        problem += " The fault is in its own code, not in a submodule."
    seen = {item: found for item, (_, found) in sorted(leak.seen.items())}
    ranges = [each for item, found in seen.items() for each in ranges_of(item, found.frames)]
    error = max(found.relative for found in seen.values())
    if error == float("inf"):
        problem += " They become NaN or inf."
    return boundary, _finding(
        survey,
        "leak",
        leak.call,
        set(survey.rows) if statistics else seen,
        problem=problem,
        remedy=leak_remedy(
            "BatchNorm" if statistics else survey.runner.type_name(leak.call), source
        ),
        source=source,
        error=None if statistics or error == float("inf") else error,
        ranges=[] if statistics else ranges,
    )


def describe_birth(survey: Survey, call: Call, frames: dict[int, Tensor | None]) -> Placed:
    """NaN or inf that a call makes out of padding."""
    return Boundary(call, True), _finding(
        survey,
        "leak",
        call,
        frames,
        problem="It turns padding into NaN or inf, which reaches the result.",
        remedy=leak_remedy("", "non-finite padding"),
        source="non-finite padding",
        ranges=[each for item in sorted(frames) for each in ranges_of(item, frames[item])],
    )


def describe_drift(survey: Survey, drift: Drift) -> Placed:
    """Wrong lengths in use."""
    seen = drift.sighting
    user = survey.runner.name(seen.boundary.call) or survey.runner.type_name(seen.boundary.call)
    if seen.boundary.call and survey.runner.module(seen.boundary.call) is None:
        user = seen.boundary.call[-1][0]
    use = f"that {user} returns" if seen.boundary.out else f"that {user} gets as `{seen.path}`"
    lengths = f"{LENGTHS_WORDS[seen.claim.kind]} {use}"
    if drift.stale:
        problem = f"It changes the time axis, but the {lengths} are still those from before."
    else:
        problem = f"The {lengths} are not the counts of the utterances alone."
    place = seen.boundary if drift.call == seen.boundary.sender else Boundary(drift.call, True)
    return place, _finding(
        survey,
        "drift",
        drift.call,
        drift.wrong,
        problem=problem,
        remedy=STALE_REMEDY if drift.stale else FORMULA_REMEDY,
        counts=drift.wrong,
        ranges=miscounted(drift.wrong),
    )


def describe_rounding(survey: Survey, call: Call, wrong: Miscounts) -> Placed:
    """The advisory that the input's relative lengths do not fit the result."""
    return Boundary(call, True), _finding(
        survey,
        "rounding",
        call,
        wrong,
        problem=(
            "No lengths come with the result. From this stage on, the input's relative lengths "
            "round to wrong counts, so they must not be reused."
        ),
        remedy=STALE_REMEDY,
        counts=wrong,
        ranges=miscounted(wrong),
    )
