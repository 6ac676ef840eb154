"""`audit`, the public way in."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lengthwise.auditing.examination import Examination
from lengthwise.auditing.lookahead import Lookahead, require_steps
from lengthwise.auditing.report import Report
from lengthwise.padded import PaddedData
from lengthwise.padded.data import require_padded
from lengthwise.probing.arguments import convention_for
from lengthwise.probing.binding import bind, find_ties, with_ties
from lengthwise.probing.call import Call
from lengthwise.probing.conventions import Stage, unwrap
from lengthwise.probing.masks import MASK_REMEDY, resolved


def audit(
    module: nn.Module | Stage,
    padded: PaddedData,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    gradients: bool = False,
    lookahead: int | None = None,
) -> Report:
    """Compare what `module` gives each utterance in the batch with what it gives it alone.

    >>> import torch
    >>> padded = PaddedData.from_counts(torch.randn(2, 4, 50), [50, 30], time_dim=2)
    >>> report = audit(nn.Sequential(nn.Conv1d(4, 4, 1), nn.GroupNorm(2, 4)), padded)
    >>> [(each.kind, each.stage, each.items) for each in report.findings]
    [('leak', '1', [1])]

    Args:
        module: A module or function. It gets what a stage of a `Chain` would: the tensor, the
            `PaddedData`, or the tensor with relative lengths, counts or a mask. It is checked in
            eval mode, and also in training mode if it is in it, and is left exactly as it was.
        padded: Utterances of different lengths, with the padding that the module really gets.
        args: The module's further arguments, lengths left out. A `PaddedData` is a sequence with
            counts of its own; a tensor has the batch first, or 1 there to be shared; the rest is
            shared.
        kwargs: Its keyword arguments, likewise.
        gradients: If the values are right, also compare the parameters' gradients with the sum
            of those that the utterances give alone.
        lookahead: Also measure, in eval mode, how far each stage sees into the future, and blame
            the first whose frames see more than this count of input steps past their own hop.

    Returns:
        The report. `report.ok` is true if something was checked and has no fault.

    Raises:
        LengthError: If the module takes lengths of an unknown kind, or an argument cannot be split
            by utterance.
        ConfigError: If the module has lazy parameters, or `lookahead` is not a count.
    """
    require_steps(lookahead)
    if not callable(module) or isinstance(module, type):
        raise TypeError(f"audit takes a module or a function first, but got {module!r}.")
    padded, (stage, given) = require_padded(padded, "audit"), unwrap(module)
    padded = bind(stage, given, padded, args, kwargs or {})
    padded = with_ties(padded, find_ties(stage, padded))
    convention = resolved(stage, convention_for(padded, given), padded)
    call = Call.on(stage, convention, padded)
    report = Examination(call, stage, gradients=gradients, all_ranks=True).run()
    if lookahead is not None:
        Lookahead(call, lookahead, stage).add_to(report)
    if given.kind == "mask":
        meaning = "real steps" if convention.kind == "true_for_real" else "padding"
        report.notes.append(
            f"`{given.argument}` was given a batch × time mask, true for {meaning}."
            if convention.argument
            else f"`{given.argument}` was left out, since a batch × time mask fails. {MASK_REMEDY}"
        )
    return report
