"""`audit`, the public way in."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from lengthwise.auditing.examination import Examination
from lengthwise.auditing.report import Report
from lengthwise.auditing.subject import Arguments, Subject
from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData
from lengthwise.padded.data import require_padded
from lengthwise.tracking.calling import Stage, describe, unwrap

_MASK_NAME = re.compile(r"(x_|xs_|.*pad_|.*padding_)?masks?")


def audit(module: nn.Module | Stage, padded: PaddedData) -> Report:
    """Compare what `module` gives each utterance in the batch with what it gives it alone.

    >>> padded = PaddedData.from_counts(torch.randn(2, 4, 50), [50, 30], time_dim=2)
    >>> report = audit(nn.Sequential(nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4)), padded)
    >>> [(each.kind, each.stage, each.items) for each in report.findings]
    [('leak', '1', [1])]

    Args:
        module: A module or function. It gets what a stage of a `Chain` would: the tensor, the
            `PaddedData`, or the tensor with relative lengths, counts or a mask. It is checked in
            eval mode, and also in training mode if it is in it, and is left exactly as it was.
        padded: Utterances of different lengths, with the padding that the module really gets.
    """
    if not callable(module) or isinstance(module, type):
        raise TypeError(f"audit takes a module or a function first, but got {module!r}.")
    subject = Subject.of(module, require_padded(padded, "audit"))
    if unwrap(module)[1].kind == "tensor" and (mask := _mask_parameter(module)):
        return _audit_with_mask(subject, mask)
    return Examination(subject).run()


def _mask_parameter(module: Stage) -> inspect.Parameter | None:
    module = getattr(module, "_orig_mod", module)
    try:
        parameters = inspect.signature(getattr(module, "forward", module)).parameters.values()
    except (TypeError, ValueError):  # scripted and built-in functions have no signature
        return None
    return next((each for each in list(parameters)[1:] if _MASK_NAME.fullmatch(each.name)), None)


def _audit_with_mask(subject: Subject, mask: inspect.Parameter) -> Report:
    """Nobody agrees on what true means in `mask` or `padding_mask`, so try both.

    The wrong one hides a whole utterance when it is alone, and shows the batch only its padding.
    """
    ranked: list[tuple[bool, int, int, Report]] = []
    for true_is_real in (False, True) if "pad" in mask.name else (True, False):
        examination = Examination(_masked(subject, mask.name, true_is_real))
        try:
            report = examination.run()
        except (RuntimeError, ValueError, IndexError, AssertionError):
            continue
        meaning = "real steps" if true_is_real else "padding"
        report.notes.append(f"`{mask.name}` was given a batch × time mask, true for {meaning}.")
        if report.utterances:
            faults = sum(finding.kind != "rounding" for finding in report.findings)
            ranked.append((_is_blank(examination), faults, len(ranked), report))
    if ranked:
        return min(ranked)[-1]
    remedy = "Wrap it in a function that takes a PaddedData and makes the mask that it needs."
    if mask.default is mask.empty:
        raise LengthError(
            f"{describe(subject.stage)} fails on a batch × time `{mask.name}`. {remedy}"
        )
    report = Examination(subject).run()
    report.notes.append(f"`{mask.name}` was left out, since a batch × time mask fails. {remedy}")
    return report


def _masked(subject: Subject, name: str, true_is_real: bool) -> Subject:
    def arguments(rows: Sequence[int], width: int) -> Arguments:
        counts = torch.tensor([subject.counts[row] for row in rows])
        mask = (torch.arange(width) < counts[:, None]) == true_is_real
        return subject.arguments(rows, width)[0], {name: mask.to(subject.device)}

    return replace(subject, arguments=arguments)


def _is_blank(examination: Examination) -> bool:
    """Whether the utterances alone give nothing: NaN, or one value throughout."""
    results = [trace.result.tensors.values() for trace in examination.survey.alone.values()]
    firsts = [tensor for tensors in results for tensor in list(tensors)[:1]]
    values = torch.cat([tensor.flatten() for tensor in firsts] or [torch.zeros(1)])
    return bool(values.isnan().all() or (values == values[:1]).all())
