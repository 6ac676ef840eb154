"""An assertion for the unit tests of your own layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.auditing import Report, audit
from lengthwise.auditing.findings import without_ignored
from lengthwise.auditing.lookahead import UNCHECKED
from lengthwise.padded import PaddedData, batch_pad_right
from lengthwise.padded.data import require_padded
from lengthwise.probing.conventions import Stage, unwrap
from lengthwise.probing.nested import leaves, map_leaves

__all__ = ["assert_padding_invariant"]


def assert_padding_invariant(
    module: nn.Module | Stage,
    padded: PaddedData | Sequence[Tensor],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    garbage: bool = True,
    nan: bool = False,
    ignore: str | Sequence[str] = (),
    lookahead: int | None = None,
) -> Report:
    """Fail unless `module` gives each utterance the same counts and values in a batch as alone.

    It also fails where it would prove nothing: if the batch has no padding, or an utterance
    cannot be run alone.

    >>> assert_padding_invariant(nn.Linear(4, 2), [torch.randn(9, 4), torch.randn(5, 4)]).ok
    True

    Args:
        module: What `lengthwise.audit` takes. In training mode, both modes are checked.
        padded: A `PaddedData`, or utterances of different lengths with time first.
        *args: The module's further arguments, as for `lengthwise.audit`.
        kwargs: Its keyword arguments.
        garbage: If the module is told the lengths, also try it with large values in the padding.
        nan: Also try it with NaN in the padding, which fails code that masks by multiplying.
        ignore: Globs for stages whose findings are left out, with those of their submodules.
        lookahead: Also fail if a frame sees more than this count of input steps past its own hop.

    Returns:
        The report of the audit with the given padding.

    Raises:
        AssertionError: With the findings, or with the reason why nothing could be shown.
    """
    __tracebackhide__ = True
    if isinstance(padded, list):
        padded = PaddedData(*batch_pad_right(padded))
    padded = require_padded(padded, "assert_padding_invariant")
    given = (padded, *args), dict(kwargs or {})
    if all(each.mask().all() for _, each in leaves(given) if isinstance(each, PaddedData)):
        raise AssertionError("The batch has no padding. Give utterances of different lengths.")
    batches = {"the given padding": given}
    if padded.data.is_floating_point() and garbage and unwrap(module)[1].kind != "tensor":
        batches["garbage in the padding"] = (_with_garbage(padded), *args), given[1]
    if nan:
        batches["NaN in the padding"] = map_leaves(_with_nan, given)
    reports: list[Report] = []
    for padding, (positional, named) in batches.items():
        report = audit(module, *positional, kwargs=named, lookahead=None if reports else lookahead)
        reports.append(report.with_findings(without_ignored(report.findings, ignore)))
        if not reports[-1].ok:
            raise AssertionError(f"With {padding}: {reports[-1]}")
        if report.utterances < len(padded.data):
            raise AssertionError(f"Not every utterance could be checked. {report}")
        if any(note.startswith(UNCHECKED) for note in report.notes):
            raise AssertionError(str(report))
    return reports[0]


def _with_nan(path: str, value: Any) -> Any:
    is_signal = isinstance(value, PaddedData) and value.data.is_floating_point()
    return value.cleared(torch.nan) if is_signal else value


def _with_garbage(padded: PaddedData) -> PaddedData:
    data = padded.cleared().data.detach()
    noise = torch.randn(data.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    garbage = (noise.to(data) + 3) * data.abs().max()
    return padded.with_data(torch.where(padded.mask(broadcast=True), data, garbage))
