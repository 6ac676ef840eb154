"""Finding where NaN or inf first appears in the padding, when some of it reaches the result."""

import torch
from torch import Tensor

from lengthwise.auditing.paired_runs import RESULT, PairedRuns
from lengthwise.auditing.runner import ROOT, Boundary, Stack
from lengthwise.probing.nested import Flat

_MOST_SUSPECTS = 8


def find_nonfinite(runs: PairedRuns) -> dict[Stack, dict[int, Tensor | None]]:
    """By call and utterance, the frames that turn non-finite. Marks those calls as healed."""
    if not _spoilt(runs, RESULT, runs.batch.result):
        return {}
    spoilt: dict[Boundary, dict[int, Tensor | None]] = {}
    runs.run_batch(lambda at, flat: spoilt.update({at: _spoilt(runs, at, flat)}), None)
    sources = [
        at.call for at in spoilt if at.out and spoilt[at] and not spoilt[at._replace(out=False)]
    ]
    innermost = [
        call
        for call in sources
        if not any(len(other) > len(call) and other[: len(call)] == call for other in sources)
    ][-_MOST_SUSPECTS:]
    # Ignore NaN that a later layer removes.
    guilty = [
        call
        for call in innermost
        if len(innermost) == 1 or _survives(runs, set(innermost) - {call})
    ]
    if innermost and innermost != [ROOT] and _survives(runs, set(innermost)):
        guilty = [call for call in sources if call not in innermost][:1]
    runs.healed = set(guilty)
    return {call: spoilt[Boundary(call, True)] for call in guilty}


def _survives(runs: PairedRuns, healed: set[Stack]) -> bool:
    runs.healed = healed
    return bool(_spoilt(runs, RESULT, runs.record({ROOT})[RESULT]))


def _spoilt(runs: PairedRuns, boundary: Boundary, flat: Flat) -> dict[int, Tensor | None]:
    """The utterances with NaN or inf here, of those whose result alone is finite."""
    found: dict[int, Tensor | None] = {}
    for path, (layout, *_) in runs.layouts(boundary).items():
        tensor = flat.tensors[path]
        if tensor.isfinite().all() or (boundary != RESULT and _is_bias(tensor)):
            continue
        rows = layout.rows(~tensor.isfinite(), len(runs.rows))
        for item in layout.real:
            row = rows[runs.rows.index(item)]
            has_padding = runs.runner.call.counts[item] < runs.runner.call.width
            if has_padding and row.any() and is_finite_alone(runs, item):
                frames = None
                if layout.time is not None:
                    frames = (
                        row.movedim(layout.time, 0).reshape(row.shape[layout.time], -1).any(1).cpu()
                    )
                found.setdefault(item, frames)
    return found


def is_finite_alone(runs: PairedRuns, item: int) -> bool:
    return all(tensor.isfinite().all() for tensor in runs.alone[item].result.tensors.values())


def _is_bias(tensor: Tensor) -> bool:
    """Whether this is an additive attention mask, whose -inf is there on purpose."""
    return bool(((tensor == 0) | (tensor == -torch.inf)).all())
