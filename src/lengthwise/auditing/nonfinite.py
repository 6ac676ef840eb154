"""Finding where NaN or inf is born in the padding, when some of it reaches the result."""

import torch
from torch import Tensor

from lengthwise.auditing.ports import Port
from lengthwise.auditing.runner import ROOT, Boundary, Call
from lengthwise.auditing.survey import RESULT, Survey

_MOST_SUSPECTS = 8


def find_births(survey: Survey) -> dict[Call, dict[int, Tensor | None]]:
    """By call and utterance, the frames that turn non-finite. Marks those calls as healed."""
    if not _spoilt(survey, RESULT, survey.batch.result):
        return {}
    spoilt: dict[Boundary, dict[int, Tensor | None]] = {}
    survey.run_batch(lambda at, port: spoilt.update({at: _spoilt(survey, at, port)}), None)
    births = [
        at.call for at in spoilt if at.out and spoilt[at] and not spoilt[at._replace(out=False)]
    ]
    innermost = [
        call
        for call in births
        if not any(len(other) > len(call) and other[: len(call)] == call for other in births)
    ][-_MOST_SUSPECTS:]
    # A birth whose NaN is cleared further on does no harm.
    guilty = [
        call
        for call in innermost
        if len(innermost) == 1 or _survives(survey, set(innermost) - {call})
    ]
    if innermost and innermost != [ROOT] and _survives(survey, set(innermost)):
        guilty = [call for call in births if call not in innermost][:1]
    survey.healed = set(guilty)
    return {call: spoilt[Boundary(call, True)] for call in guilty}


def _survives(survey: Survey, healed: set[Call]) -> bool:
    survey.healed = healed
    return bool(_spoilt(survey, RESULT, survey.record({ROOT})[RESULT]))


def _spoilt(survey: Survey, boundary: Boundary, port: Port) -> dict[int, Tensor | None]:
    """The utterances with NaN or inf here, of those whose result alone is finite."""
    found: dict[int, Tensor | None] = {}
    for path, (layout, *_) in survey.layouts(boundary).items():
        tensor = port.tensors[path]
        if tensor.isfinite().all() or (boundary != RESULT and _is_bias(tensor)):
            continue
        rows = layout.rows(~tensor.isfinite(), len(survey.rows))
        for item in layout.real:
            row = rows[survey.rows.index(item)]
            has_padding = survey.runner.subject.counts[item] < survey.runner.subject.width
            if has_padding and row.any() and is_finite_alone(survey, item):
                frames = None
                if layout.time is not None:
                    frames = (
                        row.movedim(layout.time, 0).reshape(row.shape[layout.time], -1).any(1).cpu()
                    )
                found.setdefault(item, frames)
    return found


def is_finite_alone(survey: Survey, item: int) -> bool:
    return all(tensor.isfinite().all() for tensor in survey.alone[item].result.tensors.values())


def _is_bias(tensor: Tensor) -> bool:
    """Whether this is an additive attention mask, whose -inf is there on purpose."""
    return bool(((tensor == 0) | (tensor == -torch.inf)).all())
