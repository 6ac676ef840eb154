"""Turning what the searches found into findings that a person can act on."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from lengthwise.auditing.drift import Drift, Miscounts
from lengthwise.auditing.findings import (
    Finding,
    Kind,
    Source,
    leak_remedy,
    ranges_of,
)
from lengthwise.auditing.leaks import Leak
from lengthwise.auditing.runner import Boundary, Call
from lengthwise.auditing.survey import Survey

# A finding, and the boundary at which it can be seen.
Placed = tuple[Boundary, Finding]

_NEW_LENGTHS = (
    "Take new lengths after this stage: run it in a lengthwise.Chain, or get its exact counts "
    "from lengthwise.length_map(stage, example)."
)
_NO_FORMULA = (
    "Replace the arithmetic on lengths by lengthwise.length_map(stage, example), or let a "
    "lengthwise.Chain carry them. Relative lengths become counts by lengthwise.to_counts."
)
_LENGTHS_WORDS = {"relative": "relative lengths", "counts": "counts", "mask": "mask's counts"}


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
    if leak.results.keys() == seen.keys():
        boundary, seen = Boundary(leak.call, True), dict(sorted(leak.results.items()))
    ranges = [each for item, found in seen.items() for each in ranges_of(item, found.frames)]
    error = max(found.relative for found in seen.values())
    if error == float("inf"):
        problem += " They become NaN or inf."
    return boundary, _finding(
        survey,
        "leak",
        leak.call,
        survey.runner.subject.counts if statistics else seen,
        problem=problem,
        remedy=leak_remedy(
            "BatchNorm" if statistics else survey.runner.type_name(leak.call), source
        ),
        source=source,
        error=None if statistics or error == float("inf") else error,
        ranges=[] if statistics else ranges,
    )


def of_a_sample(finding: Finding, utterances: int) -> Finding:
    """The finding, saying so if it may affect utterances that were not traced."""
    if finding.source in (None, "non-finite padding") or len(finding.items) == utterances:
        return finding
    return replace(finding, problem=f"{finding.problem} Only the worst utterances were traced.")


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
    runner, seen = survey.runner, drift.sighting
    call = seen.boundary.call
    user = call[-1][0] if runner.module(call) is None else runner.name(call) or "the module"
    use = f"that {user} returns" if seen.boundary.out else f"that {user} gets as `{seen.path}`"
    place = seen.boundary if drift.call == seen.boundary.sender else Boundary(drift.call, True)
    words = misuse_problem(seen.claim.kind, use, drift.stale)
    return place, _miscount(survey, "drift", drift.call, drift.wrong, words)


def describe_rounding(survey: Survey, call: Call, wrong: Miscounts) -> Placed:
    """The advisory that the input's relative lengths do not fit the result."""
    return Boundary(call, True), _miscount(survey, "rounding", call, wrong, rounding_problem())


def _miscount(
    survey: Survey, kind: Kind, call: Call, wrong: Miscounts, words: tuple[str, str]
) -> Finding:
    runner = survey.runner
    found = miscount(
        kind, runner.name(call), runner.type_name(call), wrong, runner.subject.ids, *words
    )
    return replace(found, training=survey.conditions.training)


def miscount(
    kind: Kind,
    stage: str,
    module: str,
    wrong: Miscounts,
    ids: Sequence[str] | None,
    problem: str,
    remedy: str,
) -> Finding:
    """A finding about wrong counts. Its frames are those between the assumed and the true end."""
    counts = dict(sorted(wrong.items()))
    ranges = [(item, max(min(pair), 0), max(pair) - 1) for item, pair in counts.items()]
    named = [ids[item] for item in counts] if ids else None
    return Finding(
        kind, stage, list(counts), named, module, problem, remedy, counts=counts, ranges=ranges
    )


def misuse_problem(kind: str, use: str, stale: bool) -> tuple[str, str]:
    """The problem and the remedy for wrong lengths: relative lengths, counts or a mask."""
    lengths = f"{_LENGTHS_WORDS[kind]} {use}"
    if stale:
        return f"It changes the time axis, but the {lengths} are those from before.", _NEW_LENGTHS
    return f"The {lengths} are not the counts of the utterances alone.", _NO_FORMULA


def rounding_problem() -> tuple[str, str]:
    """The problem and the remedy where no lengths were seen."""
    problem = (
        "No lengths come with the result. From this stage on, the input's relative lengths round "
        "to wrong counts, so they must not be reused."
    )
    return problem, _NEW_LENGTHS
