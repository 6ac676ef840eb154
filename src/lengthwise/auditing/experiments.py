"""Asking why a blamed call differs: chance, rounding, the other utterances or the padding.

Each experiment is one more run of the batch in which every blamed call gets its recorded input,
changed in one way. What the change does to the call's witness is the answer.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from lengthwise.auditing.layout import Layout, crop, difference, overwrite
from lengthwise.auditing.leaks import Leak, Search, real_part
from lengthwise.auditing.ports import Port
from lengthwise.auditing.runner import DRAWS, Boundary, Call, Conditions
from lengthwise.auditing.survey import Survey

# Changes a tensor in place, given as a view whose first axis is the batch.
Disturbance = Callable[[Tensor, Layout, int], None]

# A difference must be this many times what another draw, or a nudge of the last bits, produces.
_ABOVE_NOISE = 4


class Experiments:
    """The experiments on one search's leaks. Each returns the calls for which the answer is yes."""

    def __init__(self, survey: Survey, search: Search) -> None:
        self.survey, self.ports = survey, search.ports
        self._noise = torch.Generator().manual_seed(0)

    def random(self, leaks: list[Leak]) -> set[Call]:
        """Whose results depend on random draws, as those of an augmenter do?"""
        found: set[Call] = set()
        for draw in range(len(DRAWS)):
            if self.survey.batch.outcome.is_random and draw != self.survey.conditions.draw:
                left = [leak for leak in leaks if leak.call not in found]
                effects = self._effects(left, None, replace(self.survey.conditions, draw=draw))
                found |= _explained(left, effects)
        return found

    def rounding_noise(self, leaks: list[Leak]) -> set[Call]:
        """Who amplifies rounding errors as far as the difference seen: a logarithm near 0, say?"""

        def nudge(rows: Tensor, layout: Layout, item: int) -> None:
            if rows.element_size() > 2:
                rows.mul_(1 + 2 * torch.finfo(rows.dtype).eps * self._normal(rows))

        return _explained(leaks, self._effects(leaks, nudge, exact=True))

    def mix_utterances(self, leaks: list[Leak]) -> set[Call]:
        """Whose results change when the other utterances do?"""

        def change_others(rows: Tensor, layout: Layout, item: int) -> None:
            others = [at for at, row in enumerate(self.survey.rows) if row != item]
            rows[others] = 4 * rows[others] + _scale(rows) * self._normal(rows[:1]).abs()

        return set(self._effects(leaks, change_others))

    def count_padding(self, leaks: list[Leak]) -> set[Call]:
        """Whose results change with more padding, or else with other values in it?"""

        def fill_padding(rows: Tensor, layout: Layout, item: int) -> None:
            row = rows[self.survey.rows.index(item)]
            real = crop(row, layout.real[item]).clone()
            row += _scale(rows) * (3 + self._normal(row))
            crop(row, layout.real[item]).copy_(real)

        try:
            extra = self.survey.runner.subject.width // 2 + 1
            return set(self._effects(leaks, None, extra_width=extra, strict=True))
        except Exception:  # some modules insist that the longest utterance fills the batch
            return set(self._effects(leaks, fill_padding))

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
    ) -> dict[Call, float]:
        if not leaks:
            return {}
        trial = _Trial(self.survey, self.ports, leaks, disturb, bool(extra_width), exact)
        try:
            self.survey.run_batch(trial, {at.call for at in self.ports}, conditions, extra_width)
        except Exception:  # a module may refuse the changed values; what was seen so far stands
            if strict:
                raise
        return trial.effects


def _explained(leaks: list[Leak], effects: dict[Call, float]) -> set[Call]:
    sizes = {leak.call: leak.seen[leak.witness][1].size for leak in leaks}
    return {call for call, effect in effects.items() if sizes[call] <= _ABOVE_NOISE * effect}


def _scale(rows: Tensor) -> float:
    return float(rows.abs().nan_to_num(0, 0).mean()) or 1.0


class _Trial:
    """Visits a run of the batch: measures, restores the recorded values, and disturbs."""

    def __init__(
        self,
        survey: Survey,
        ports: dict[Boundary, Port],
        leaks: list[Leak],
        disturb: Disturbance | None,
        wider: bool,
        exact: bool,
    ) -> None:
        self.survey, self.ports, self.disturb = survey, ports, disturb
        self.wider, self.exact = wider, exact
        self.witnesses = {leak.call: leak.witness for leak in leaks}
        self.effects: dict[Call, float] = defaultdict(float)
        self._lent: dict[Call, list[tuple[Tensor, Tensor]]] = {}

    def __call__(self, boundary: Boundary, port: Port) -> None:
        if boundary not in self.ports:
            return
        if boundary.sender in self.witnesses and (boundary.call or boundary.out):
            self._measure(boundary, port)
        # A caller may go on using what it passed, and must find it as it was.
        if boundary.out:
            for tensor, data in self._lent.pop(boundary.call, []):
                tensor.data = data
        else:
            self._lent[boundary.call] = [(tensor, tensor.data) for tensor in port.tensors.values()]
        self._restore(boundary, port)
        is_located = boundary.call not in self.survey.unlocated
        if self.disturb and is_located and boundary.receiver in self.witnesses:
            item = self.witnesses[boundary.receiver]
            for path, layout in self._batched(boundary, port):
                if port.tensors[path].is_floating_point() and item in layout.real:
                    self.disturb(
                        layout.rows(port.tensors[path], len(self.survey.rows)), layout, item
                    )

    def _batched(self, boundary: Boundary, port: Port) -> list[tuple[str, Layout]]:
        found = self.survey.layouts(boundary).items()
        return [(path, layouts[0]) for path, layouts in found if path in port.tensors]

    def _measure(self, boundary: Boundary, port: Port) -> None:
        call, item = boundary.sender, self.witnesses[boundary.sender]
        for path, layout in self._batched(boundary, port):
            now, before = port.tensors[path], self.ports[boundary].tensors[path]
            if now.shape != before.shape and not self.wider:
                self.effects[call] = float("inf")
            elif item in layout.real and 0 not in layout.real[item]:
                seen, reference = (real_part(self.survey, t, layout, item) for t in (now, before))
                tolerance = 0 if self.exact else self.survey.tolerance(now.dtype)
                if found := difference(seen, reference, tolerance, None):
                    self.effects[call] = max(self.effects[call], found.size)

    def _restore(self, boundary: Boundary, port: Port) -> None:
        recorded, size = self.ports[boundary].tensors, len(self.survey.rows)
        if not self.wider:
            for path in port.tensors.keys() & recorded.keys():
                if not isinstance(port.tensors[path], torch.nn.Parameter):
                    overwrite(port.tensors[path], recorded[path])
            return
        for path, layout in self._batched(boundary, port):
            tensor, before = port.tensors[path], layout.rows(recorded[path], size)
            overwrite(tensor, tensor)
            crop(layout.rows(tensor, size), tuple(before.shape)).copy_(before)
