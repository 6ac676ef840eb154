"""Turning what the searches found into findings that a person can act on."""

import re
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lengthwise.auditing.drift import drift_finding
from lengthwise.auditing.findings import Finding, LeakSource, ranges_of
from lengthwise.auditing.leaks import Leak
from lengthwise.auditing.lengths_in_use import Drift
from lengthwise.auditing.paired_runs import PairedRuns
from lengthwise.auditing.runner import ROOT, Boundary, Stack
from lengthwise.torch_private import BatchNormBase

# A finding, and the boundary at which it can be seen.
Placed = tuple[Boundary, Finding]

SEAL = "lengthwise.seal_(model)"
_OWN_MODULE = (
    " If seal has to run that code alone, move it to a submodule of its own, since the batch norm "
    "beside it cannot train so."
)
# By a pattern for the class name; the first match wins.
_PADDING_REMEDIES = {
    "SyncBatchNorm": "Leave the padding out of them: use lengthwise.nn.BatchNorm.",
    "BatchNorm": f"Leave the padding out of them: use lengthwise.nn.BatchNorm, or {SEAL}.",
    "GroupNorm|InstanceNorm": (
        f"Use {SEAL}, which needs no retraining, or lengthwise.nn.GroupNorm or InstanceNorm."
    ),
    "LSTM|GRU|RNN": (
        "Its backward direction or last state reads the padding. Pack the sequences, or use "
        f"{SEAL}."
    ),
    "Attention|Transformer|[Ss]dpa": f"Give it a key padding mask, or use {SEAL}.",
    "Spectrogram|STFT|stft|MFCC|Fbank": (
        "It pads the batch's edge, not each utterance's. Use lengthwise.nn.Fbank or STFT, or "
        f"{SEAL}."
    ),
    "^Conv(Transpose)?[123]d$": (
        "Its kernel reaches into the padding. Clear the padding just before it, as "
        f"lengthwise.Chain does between stages, or use {SEAL}."
    ),
    "": (
        "Mask the padding wherever its own code reduces over time, pads an edge or looks ahead "
        f"(PaddedData.mask() gives the mask), or use {SEAL}."
    ),
}
_MIXING_REMEDIES = {
    "BatchNorm": "It uses the batch's statistics in eval mode. Let it track running statistics.",
    "LSTM|GRU|RNN|Attention|Transformer": "It runs along the batch axis. Check batch_first.",
    "ToDB|MFCC": f"Its decibel floor is the batch's. Use lengthwise.nn.Fbank or MFCC, or {SEAL}.",
    "": f"A mean, max or reshape spans the batch. Reduce each utterance by itself, or use {SEAL}.",
}


def place(runs: PairedRuns, stack: Stack, **rest: Any) -> Finding:
    """A finding about this call, which affects nobody yet and has all ids of the batch."""
    runner, ids = runs.runner, runs.runner.call.ids
    rest = {"module": runner.type_name(stack), "training": runs.conditions.training, **rest}
    return Finding("leak", runner.name(stack), [], list(ids) if ids else None, **rest)


def _remedy(runs: PairedRuns, stack: Stack, source: LeakSource, statistics: bool) -> str:
    module, name = runs.runner.module(stack), runs.runner.type_name(stack)
    if getattr(module, "padding_mode", "zeros") != "zeros":  # clearing would not help
        return f"It pads the batch's edge, not each utterance's. Use {SEAL}."
    if statistics and not isinstance(module, nn.SyncBatchNorm):
        name = "BatchNorm"
    remedies = _PADDING_REMEDIES if source == "padding" else _MIXING_REMEDIES
    pattern = next(pattern for pattern in remedies if re.search(pattern, name))
    inside = module.modules() if isinstance(module, nn.Module) and not pattern else ()
    has_norm = any(isinstance(each, BatchNormBase) for each in inside)
    return remedies[pattern] + _OWN_MODULE * has_norm


def describe_leak(
    runs: PairedRuns, leak: Leak, source: LeakSource, statistics: bool = False
) -> Placed:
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
        problem += f" The fault is in its own code, before {runs.runner.name(boundary.call)}."
    elif runs.children[leak.call]:
        problem += " The fault is in its own code, not in a submodule."
    seen = {item: found for item, (_, found) in sorted(leak.seen.items())}
    if leak.results.keys() == seen.keys():
        boundary, seen = Boundary(leak.call, True), dict(sorted(leak.results.items()))
    ranges = [each for item, found in seen.items() for each in ranges_of(item, found.frames)]
    error = max(found.relative for found in seen.values())
    if error == float("inf"):
        problem += " They become NaN or inf."
    finding = place(
        runs,
        leak.call,
        problem=problem,
        remedy=_remedy(runs, leak.call, source, statistics),
        source=source,
        error=None if statistics or error == float("inf") else error,
        ranges=[] if statistics else ranges,
    )
    return boundary, finding._affecting(runs.runner.call.counts if statistics else seen)


def of_a_sample(finding: Finding, utterances: int) -> Finding:
    """The finding, saying so if it may affect utterances that were not traced."""
    if finding.source in (None, "non-finite padding") or len(finding.items) == utterances:
        return finding
    return replace(finding, problem=f"{finding.problem} Only the worst utterances were traced.")


def describe_nonfinite(runs: PairedRuns, stack: Stack, frames: dict[int, Tensor | None]) -> Placed:
    """NaN or inf that a call makes out of padding."""
    return Boundary(stack, True), place(
        runs,
        stack,
        problem="It turns padding into NaN or inf, which reaches the result.",
        remedy="Clamp the argument of the logarithm, root or division. Masking by multiplication "
        "keeps NaN, and torch.where afterwards still lets it into the gradients.",
        source="non-finite padding",
        ranges=[each for item in sorted(frames) for each in ranges_of(item, frames[item])],
    )._affecting(frames)


def describe_gradients(runs: PairedRuns, errors: dict[Stack, float]) -> Placed:
    """Wrong gradients, at the last call that has them, since they spread backward from there."""
    stack, error = next(reversed(errors.items()))
    is_finite = error < float("inf")
    others = f", as are those of {len(errors) - 1} earlier stages" * (len(errors) > 1)
    return Boundary(stack, True), place(
        runs,
        stack,
        problem="The values are right, but its parameters' gradients are "
        f"{'not the sum of those alone' if is_finite else 'NaN or inf'}{others}.",
        remedy="Clear the padding with torch.where before it and before any later logarithm, root, "
        "division or detached term: masking afterwards repairs the values only.",
        source="padding" if is_finite else "non-finite padding",
        error=error if is_finite else None,
    )._affecting(runs.alone)


def describe_cut(runs: PairedRuns, items: list[int]) -> Placed:
    """A result that is larger alone than the batch has room for."""
    problem = "The result is larger alone than in the batch: its size depends on the padded width."
    found = place(runs, ROOT, problem=problem, remedy=f"Use {SEAL}.", source="padding")
    return Boundary(ROOT, True), found._affecting(items)


def describe_drift(runs: PairedRuns, drift: Drift) -> Placed:
    """Wrong lengths in use."""
    runner, seen = runs.runner, drift.seen
    call = seen.boundary.call
    user = call[-1][0] if runner.module(call) is None else runner.name(call) or "the module"
    use = f"that {user} returns" if seen.boundary.out else f"that {user} gets as `{seen.path}`"
    at = seen.boundary if drift.call == seen.boundary.sender else Boundary(drift.call, True)
    return at, drift_finding(place(runs, drift.call), drift.wrong, seen.lengths, use, drift.stale)
