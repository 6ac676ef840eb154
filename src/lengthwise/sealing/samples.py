"""The small batches on which a seal is checked, and the record of what they have covered."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch

from lengthwise.padded import PaddedData
from lengthwise.probing.arguments import leading, rebind, sequences
from lengthwise.probing.call import some_of
from lengthwise.sealing.plan import AxisPlan
from lengthwise.sealing.repairing import Calls

# The first sample's longest utterance is cut to about this many values. The others fall short of
# it by these shares and by their row, so that they meet a stride in every phase.
_SAMPLE_ELEMENTS = 2**15
_SHORTFALLS = (0, 0, 0, 0.013, 0.04, 0.13, 0.29, 0.48)
# A batch that is wider or has a shorter utterance than any before is checked. In sorted batches
# that happens all the time, so after this many it has to differ by this factor.
_FREE_RECORDS, _RECORD_FACTOR = 16, 1.1
# An utterance that varies this much less than the loudest counts as silent.
_SILENCE = 1e-3


def first_sample(
    padded: PaddedData, plans: Sequence[AxisPlan], may_grow: bool = True
) -> PaddedData:
    """Utterances from one step to half short of a width that `may_grow` beyond the batch's."""
    for at, plan in reversed(list(enumerate(plans))):
        padded = _staggered(sequences(padded)[at], plan, may_grow)
    return padded


def _staggered(padded: PaddedData, plan: AxisPlan, may_grow: bool) -> PaddedData:
    least, rows = plan.output.min_length, len(_SHORTFALLS)
    most = max(_SAMPLE_ELEMENTS // plan.output.search.prober.step_size, 16 * least, 64)
    longest = max(min(int(padded.host_counts.max()), most), 3 * (least + rows) * may_grow, least)
    gaps = [int(longest * share) // rows * rows + row for row, share in enumerate(_SHORTFALLS)]
    return sample(padded, [max(longest - gap, least) for gap in gaps])


def sample(padded: PaddedData, counts: Sequence[int]) -> PaddedData:
    """Utterances of these counts, the longest first, made by cutting or repeating real ones."""
    rows, axis = [each.detach() for each in padded.unpad()], padded.time_dim - 1
    blank = rows[0].new_zeros([1 if at == axis else size for at, size in enumerate(rows[0].shape)])
    real = _audible(padded) or [row for row, each in enumerate(rows) if each.numel()] or [0]
    real = sorted(real, key=lambda row: -rows[row].numel())
    steps = torch.arange(counts[0], device=padded.data.device)
    chosen = [real[row % len(real)] for row in range(len(counts))]
    picked = [rows[row] if rows[row].numel() else blank for row in chosen]
    data = torch.stack([each.index_select(axis, steps % each.shape[axis]) for each in picked])
    if data.is_floating_point():
        # Unequal levels and a little noise, so that silence or a constant cannot hide a leak.
        noise = torch.randn(data.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        gains = torch.linspace(1, 0.5, len(counts)).view(-1, *[1] * (data.ndim - 1)).to(data)
        data = data.nan_to_num(0, 0, 0)
        data = gains * (data + 0.1 * noise.to(data) * (data if data.any() else 1))
    made = PaddedData.from_counts(data, counts, padded.time_dim).cleared()
    return leading(rebind(made, padded, chosen))


def pair(padded: PaddedData, turn: int) -> PaddedData:
    """A copy of the longest utterance and, by turns, of another that is shorter or is cut so."""
    counts = padded.host_counts.tolist()
    longest = max(counts)
    others = [row for row, count in enumerate(counts) if 0 < count < longest] or range(len(counts))
    rows = [counts.index(longest), others[turn % len(others)]]
    count = counts[rows[1]] if 0 < counts[rows[1]] < longest else max(longest * 5 // 7, 1)
    if not set(rows) <= set(_audible(padded)):
        return sample(padded, [longest, count])
    return some_of(padded, rows, [longest, count], longest).cleared()


def _audible(padded: PaddedData) -> list[int]:
    """The rows that are not silent. A norm turns silence into rounding noise, even alone."""
    rows, axis = [each.detach() for each in padded.unpad()], padded.time_dim - 1
    if not padded.data.is_floating_point():
        return [row for row, each in enumerate(rows) if each.numel()]
    steps = [each.diff(dim=axis).abs().nan_to_num(0, 0) for each in rows]
    levels = [float(each.max()) if each.numel() else 0 for each in steps]
    return [row for row, level in enumerate(levels) if level > _SILENCE * max(levels)]


class Coverage:
    """What a seal has been checked on: which calls, and which counts of each sequence."""

    def __init__(self, plans: Sequence[AxisPlan]) -> None:
        self.counts = [_CoveredCounts(plan) for plan in plans]
        self.calls: Calls = set()

    def add(self, checked: PaddedData, calls: Calls) -> None:
        """Note a batch that needs no further check, and the calls of its pass."""
        self.calls |= calls
        for covered, each in zip(self.counts, sequences(checked), strict=True):
            covered.add(each)

    def samples(self, padded: PaddedData, is_new: bool = False) -> list[PaddedData]:
        """What to check if `padded` is of a new kind, or if `is_new` says so."""
        pairs = zip(self.counts, sequences(padded), strict=True)
        return [batch for covered, each in pairs for batch in covered.samples(each, is_new)]


class _CoveredCounts:
    """The widths, counts and sides of branches that one sequence has been checked on."""

    def __init__(self, plan: AxisPlan) -> None:
        self._plan = plan
        self._widest, self.shortest, self._records = 0, np.inf, 0
        self._seen: set[Hashable] = set()

    def add(self, checked: PaddedData) -> None:
        self._widest = max(self._widest, checked.width)
        self.shortest = min(self.shortest, *checked.host_counts.tolist())
        self._seen.update(self._kinds(checked))

    def _kinds(self, padded: PaddedData) -> dict[Hashable, int]:
        """The cases that these counts fall into, each with one such count.

        A case is an exception to the length formula, a side of a branch, or a way to round wrongly.
        """
        least = min(self._plan.output.min_length, width := padded.width)
        listed = [count for count in (*sorted(padded._counts.tolist()), width) if count >= least]
        counts = np.array(listed)
        kinds: dict[Hashable, int] = {n: n for n in self._plan.output.off_formula(counts)}
        for branch in self._plan.branches:
            *taken, in_batch = branch(counts).tolist()
            kinds.update(zip([(branch, in_batch, side) for side in taken], listed, strict=False))
        # The model may round its relative lengths down, up or to the nearest count.
        for formula in self._plan.formulas if self._plan.convention.kind == "relative" else ():
            true, relative = formula(counts), (counts / width).astype(np.float32)
            scaled = relative * np.float32(true[-1])
            errors = np.sign([rounded(scaled) - true for rounded in (np.floor, np.rint, np.ceil)]).T
            kinds.update({(formula, *e): n for e, n in zip(errors.tolist(), listed, strict=True)})
        return kinds

    def samples(self, padded: PaddedData, is_new: bool) -> list[PaddedData]:
        width, real = padded.width, [count for count in padded._counts.tolist() if count]
        if not real or real == [width]:
            return []
        counts = {count for kind, count in self._kinds(padded).items() if kind not in self._seen}
        factor = 1 if self._records < _FREE_RECORDS else _RECORD_FACTOR
        is_widest = width > factor * self._widest
        self._records += is_widest or factor * min(real) < self.shortest
        if is_new or is_widest:
            counts |= {width - 1, width * 5 // 7}
            # Short utterances agreed with narrower batches, which may have taken another path.
            self.shortest = np.inf
        if factor * min(real) < self.shortest:
            counts.add(min(real))
        usable = sorted(count for count in counts if count >= self._plan.output.min_length)
        # No sample needs more memory than the batch does.
        size = max(len(real) - 1, 1)
        return [
            sample(padded, [width, *usable[at : at + size]]) for at in range(0, len(usable), size)
        ]
