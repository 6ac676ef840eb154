"""Asking why a blamed call differs: chance, rounding, the other utterances or the padding.

Each experiment is one more run of the batch in which every blamed call gets its recorded input,
changed in one way. The answer is whether that changes the result for the call's *witness*, the
utterance that shows the leak most clearly.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lengthwise.auditing.layout import Layout, crop, difference, overwrite
from lengthwise.auditing.leaks import Leak, Search, real_part
from lengthwise.auditing.paired_runs import PairedRuns
from lengthwise.auditing.runner import ROOT, Boundary, Conditions, Stack
from lengthwise.probing.determinism import DRAWS
from lengthwise.probing.nested import Flat

# Changes a tensor in place, given as a view whose first axis is the batch.
Disturbance = Callable[[Tensor, Layout, int], None]

# A difference must be this many times what another draw, or a nudge of the last bits, produces.
_ABOVE_NOISE = 4
# However much a stage amplifies rounding, it is forgiven this many tolerances at most.
_MOST_NOISE = 10


class Experiments:
    """The experiments on one search's leaks. Each returns the calls for which the answer is yes."""

    def __init__(self, runs: PairedRuns, search: Search) -> None:
        has_input = Boundary(ROOT, False) in search.recorded
        self.runs, self.recorded = runs, search.recorded if has_input else runs.record({ROOT})
        self._noise = torch.Generator().manual_seed(0)

    def random(self, leaks: list[Leak]) -> set[Stack]:
        """Whose results depend on random draws, as those of an augmenter do?"""
        found: set[Stack] = set()
        for draw in range(len(DRAWS)):
            if self.runs.batch.observed.is_random and draw != self.runs.conditions.draw:
                left = [leak for leak in leaks if leak.call not in found]
                effects = self._effects(left, None, replace(self.runs.conditions, draw=draw))
                found |= _explained(left, effects)
        return found

    def rounding_noise(self, leaks: list[Leak]) -> set[Stack]:
        """Who amplifies rounding errors as far as the difference seen: a logarithm near 0, say?"""

        def nudge(rows: Tensor, layout: Layout, item: int) -> None:
            if rows.element_size() > 2:
                rows.mul_(1 + 2 * torch.finfo(rows.dtype).eps * self._normal(rows))

        most = _MOST_NOISE * self.runs.tolerance(torch.float32) * self.runs.strictness
        small = [leak for leak in leaks if leak.seen[leak.witness][1].relative <= most]
        return _explained(small, self._effects(small, nudge, exact=True))

    def mix_utterances(self, leaks: list[Leak]) -> set[Stack]:
        """Whose results change when the other utterances do?"""

        def change_others(rows: Tensor, layout: Layout, item: int) -> None:
            others = [at for at, row in enumerate(self.runs.rows) if row != item]
            rows[others] = 4 * rows[others] + _scale(rows) * self._normal(rows[:1]).abs()

        return set(self._effects(leaks, change_others))

    def read_padding(self, leaks: list[Leak]) -> set[Stack]:
        """Whose results change with other values in the padding?"""

        def fill_padding(rows: Tensor, layout: Layout, item: int) -> None:
            row = rows[self.runs.rows.index(item)]
            real = crop(row, layout.real[item]).clone()
            row += _scale(rows) * (3 + self._normal(row))
            crop(row, layout.real[item]).copy_(real)

        return set(self._effects(leaks, fill_padding))

    def count_padding(self, leaks: list[Leak]) -> set[Stack]:
        """Whose results change with more padding, or else with other values in it?"""
        try:
            extra = self.runs.runner.call.width // 2 + 1
            return set(self._effects(leaks, None, extra_width=extra, strict=True))
        except Exception:  # some modules insist that the longest utterance fills the batch
            return self.read_padding(leaks)

    def _normal(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._noise, device="cpu").to(like)

    def _effects(
        self,
        leaks: list[Leak],
        disturb: Disturbance | None,
        conditions: Conditions | None = None,
        extra_width: int = 0,
        exact: bool = False,
        strict: bool = False,
    ) -> dict[Stack, float]:
        if not leaks:
            return {}
        trial = _Trial(self.runs, self.recorded, leaks, disturb, bool(extra_width), exact)
        try:
            self.runs.run_batch(trial, {at.call for at in self.recorded}, conditions, extra_width)
        except Exception:  # a module may refuse the changed values; what was seen so far stands
            if strict:
                raise
        return trial.effects


def _explained(leaks: list[Leak], effects: dict[Stack, float]) -> set[Stack]:
    sizes = {leak.call: leak.seen[leak.witness][1].size for leak in leaks}
    return {call for call, effect in effects.items() if sizes[call] <= _ABOVE_NOISE * effect}


def _scale(rows: Tensor) -> float:
    return float(rows.abs().nan_to_num(0, 0).mean()) or 1.0


class _Trial:
    """Visits a run of the batch: measures, restores the recorded values, and disturbs."""

    def __init__(
        self,
        runs: PairedRuns,
        recorded: dict[Boundary, Flat],
        leaks: list[Leak],
        disturb: Disturbance | None,
        wider: bool,
        exact: bool,
    ) -> None:
        self.runs, self.recorded, self.disturb = runs, recorded, disturb
        self.wider, self.exact = wider, exact
        self.witnesses = {leak.call: leak.witness for leak in leaks}
        self.effects: dict[Stack, float] = defaultdict(float)
        self._lent: dict[Stack, list[tuple[Tensor, Tensor]]] = {}

    def __call__(self, boundary: Boundary, flat: Flat) -> None:
        if boundary not in self.recorded:
            return
        if boundary.sender in self.witnesses and (boundary.call or boundary.out):
            self._measure(boundary, flat)
        # A caller may go on using what it passed, and must find it as it was.
        if boundary.out:
            for tensor, data in self._lent.pop(boundary.call, []):
                tensor.data = data
        else:
            self._lent[boundary.call] = [(tensor, tensor.data) for tensor in flat.tensors.values()]
        self._restore(boundary, flat)
        is_located = boundary.call not in self.runs.unlocated
        if self.disturb and is_located and boundary.receiver in self.witnesses:
            item = self.witnesses[boundary.receiver]
            for path, layout in self._batched(boundary, flat):
                if flat.tensors[path].is_floating_point() and item in layout.real:
                    self.disturb(layout.rows(flat.tensors[path], len(self.runs.rows)), layout, item)

    def _batched(self, boundary: Boundary, flat: Flat) -> list[tuple[str, Layout]]:
        found = self.runs.layouts(boundary).items()
        return [(path, layouts[0]) for path, layouts in found if path in flat.tensors]

    def _measure(self, boundary: Boundary, flat: Flat) -> None:
        call, item = boundary.sender, self.witnesses[boundary.sender]
        for path, layout in self._batched(boundary, flat):
            now, before = flat.tensors[path], self.recorded[boundary].tensors[path]
            if now.shape != before.shape and not self.wider:
                self.effects[call] = float("inf")
            elif item in layout.real and 0 not in layout.real[item]:
                seen, reference = (real_part(self.runs, t, layout, item) for t in (now, before))
                tolerance = 0 if self.exact else self.runs.tolerance(now.dtype)
                if found := difference(seen, reference, tolerance, None):
                    self.effects[call] = max(self.effects[call], found.size)

    def _restore(self, boundary: Boundary, flat: Flat) -> None:
        kept, size = self.recorded[boundary].tensors, len(self.runs.rows)
        if not self.wider:
            for path in flat.tensors.keys() & kept.keys():
                if not isinstance(flat.tensors[path], torch.nn.Parameter):
                    overwrite(flat.tensors[path], kept[path])
            return
        for path, layout in self._batched(boundary, flat):
            tensor, before = flat.tensors[path], layout.rows(kept[path], size)
            overwrite(tensor, tensor)
            crop(layout.rows(tensor, size), tuple(before.shape)).copy_(before)
