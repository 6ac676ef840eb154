"""The small batches on which a seal is checked, and the record of what they have covered."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch

from lengthwise.padded import PaddedData
from lengthwise.sealing.plan import Plan
from lengthwise.sealing.repairing import Calls

# The first sample's longest utterance is cut to about this many values. The others fall short of
# it by these shares and by their row, so that they meet a stride in every phase.
_SAMPLE_ELEMENTS = 2**15
_SHORTFALLS = (0, 0, 0, 0.013, 0.04, 0.13, 0.29, 0.48)
_RETEST_GROWTH = 2


def first_sample(padded: PaddedData, plan: Plan, may_grow: bool = True) -> PaddedData:
    """Utterances from one step to half short of a width that `may_grow` beyond the batch's."""
    least, rows = plan.output.min_length, len(_SHORTFALLS)
    most = max(_SAMPLE_ELEMENTS // plan.output.search.prober.step_size, 16 * least, 64)
    longest = max(min(int(padded.host_counts.max()), most), 3 * (least + rows) * may_grow, least)
    gaps = [int(longest * share) // rows * rows + row for row, share in enumerate(_SHORTFALLS)]
    return sample(padded, [max(longest - gap, least) for gap in gaps])


def sample(padded: PaddedData, counts: Sequence[int]) -> PaddedData:
    """Utterances of these counts, the longest first, made by cutting or repeating real ones."""
    real = sorted((each.detach() for each in padded.unpad()), key=lambda each: -each.numel())
    axis = padded.time_dim - 1
    blank = real[0].new_zeros([1 if at == axis else size for at, size in enumerate(real[0].shape)])
    real = [each for each in real if each.numel()] or [blank]
    steps = torch.arange(counts[0], device=padded.data.device)
    picked = [real[row % len(real)] for row in range(len(counts))]
    data = torch.stack([each.index_select(axis, steps % each.shape[axis]) for each in picked])
    if data.is_floating_point():
        # Unequal levels and a little noise, so that silence or a constant cannot hide a leak.
        noise = torch.randn(data.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        gains = torch.linspace(1, 0.5, len(counts)).view(-1, *[1] * (data.ndim - 1)).to(data)
        data = data.nan_to_num(0, 0, 0)
        data = gains * (data + 0.1 * noise.to(data) * (data if data.any() else 1))
    return PaddedData.from_counts(data, counts, padded.time_dim).cleared()


class Coverage:
    """What a seal has been checked on: which widths and counts, calls, and sides of branches."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._widest, self.shortest = 0, np.inf
        self._seen: set[Hashable] = set()
        self.calls: Calls = set()

    def add(self, checked: PaddedData) -> None:
        """Note a batch that needs no further check."""
        self._widest = max(self._widest, checked.width)
        self.shortest = min(self.shortest, *checked.host_counts.tolist())
        self._seen.update(self._kinds(checked))

    def _kinds(self, padded: PaddedData) -> dict[Hashable, int]:
        """With a count for each, the ways in which the model's Python treats these counts."""
        counts = np.append(np.sort(padded.host_counts.numpy()), padded.width)
        counts = counts[counts >= min(self._plan.output.min_length, padded.width)]
        kinds: dict[Hashable, int] = {n: n for n in self._plan.output.off_formula(counts)}
        for branch in self._plan.branches:
            *taken, in_batch = branch(counts).tolist()
            kinds.update(
                zip([(branch, in_batch, side) for side in taken], counts.tolist(), strict=False)
            )
        # The model may round its relative lengths down, up or to the nearest count.
        relative = (counts / padded.width).astype(np.float32)
        for formula in self._plan.formulas if self._plan.convention.kind == "relative" else ():
            true = formula(counts)
            scaled = relative * np.float32(true[-1])
            errors = np.sign([way(scaled) - true for way in (np.floor, np.rint, np.ceil)]).T
            kinds.update(
                {(formula, *e): n for e, n in zip(errors.tolist(), counts.tolist(), strict=True)}
            )
        return kinds

    def samples(self, padded: PaddedData, is_new: bool = False) -> list[PaddedData]:
        """What to check if `padded` is of a new kind, or if `is_new` says so."""
        width, real = padded.width, [count for count in padded.host_counts.tolist() if count]
        if not real or real == [width]:
            return []
        counts = {count for kind, count in self._kinds(padded).items() if kind not in self._seen}
        growth = 1 if self._plan.hides_branches else _RETEST_GROWTH
        if is_new or width > growth * self._widest:
            counts |= {width - 1, width * 5 // 7}
            # Short utterances agreed with narrower batches, which may have taken another path.
            self.shortest = np.inf
        if min(real) < self.shortest:
            counts.add(min(real))
        usable = sorted(count for count in counts if count >= self._plan.output.min_length)
        # No sample needs more memory than the batch does.
        size = max(len(real) - 1, 1)
        return [
            sample(padded, [width, *usable[at : at + size]]) for at in range(0, len(usable), size)
        ]
