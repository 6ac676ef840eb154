"""The real part of each inner tensor in one pass, from the counts of the pass's input."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from lengthwise.padded import PaddedData
from lengthwise.probing.observers import Site
from lengthwise.sealing.axes import Axes
from lengthwise.sealing.operation import Extent, Unrepairable
from lengthwise.sealing.plan import AxisPlan
from lengthwise.tracking.formula import Formula


class Extents:
    """Applies one sequence's plan to its counts."""

    def __init__(self, plan: AxisPlan, padded: PaddedData, training: bool) -> None:
        self.plan, self._training = plan, training
        self.counts, self._width = padded.host_counts.numpy(), padded.width
        self._shortest = min(self.counts.tolist())
        self._mapped: dict[Formula, tuple[Tensor, int, int, int]] = {}
        self._repeated: dict[Hashable, Tensor] = {}
        self._masks: dict[Hashable, Tensor] = {}

    def at(self, site: Site, position: int | str, tensor: Tensor | None) -> Extent | None:
        """That of an argument or a result; None if it has no batch axis."""
        axes = self.plan.axes((site, position), self._width, self._training)
        if axes is None or (axes.batch_dim is None and site.function != "forward"):
            return None
        tensor = None if axes.folded else tensor
        if tensor is not None and not self._fits(axes, tensor):
            self.plan.extend(self._width)
            axes = self.plan.axes((site, position), self._width, self._training)
            if axes is None or not self._fits(axes, tensor):
                raise Unrepairable("the sizes of its tensors do not follow from the input's length")
        lost = axes.lost.union(axes.time) if self._shortest < axes.least else axes.lost
        lost = lost if self._shortest < self._width else frozenset()
        extent = Extent(axes.batch_dim, {}, {}, lost, axes.tiled, axes.folded, masks=self._masks)
        extent.has_lost = bool(axes.lost)
        for axis, formula in axes.time.items():
            counts, size, shortest, _ = self._map(formula)
            extent.counts[axis] = self._by_row(counts, axes)
            extent.sizes[axis] = size if tensor is None else tensor.shape[axis]
            extent.with_padding += [axis] * (shortest < extent.sizes[axis])
        return extent

    def _by_row(self, counts: Tensor, axes: Axes) -> Tensor:
        if axes.rows <= 1:
            return counts
        if (key := (id(counts), axes.rows, axes.tiled)) not in self._repeated:
            each = counts.expand(axes.rows, -1)
            self._repeated[key] = (each if axes.tiled else each.T).flatten()
        return self._repeated[key]

    def _map(self, formula: Formula) -> tuple[Tensor, int, int, int]:
        """The counts on an axis, its size, and the least and the greatest of the counts."""
        if (found := self._mapped.get(formula)) is None:
            counts = np.maximum(formula(self.counts), 0)
            ends = min(listed := counts.tolist()), max(listed)
            found = self._mapped[formula] = torch.from_numpy(counts), formula.at(self._width), *ends
        return found

    def _fits(self, axes: Axes, tensor: Tensor) -> bool:
        for axis, formula in axes.time.items() if self._width >= axes.least else ():
            _, size, _, longest = self._map(formula)
            # A module that knows the lengths may cut a tensor to the longest utterance.
            if axis >= tensor.ndim or tensor.shape[axis] not in (size, longest):
                return False
        return True


def merged(first: Extent | None, second: Extent | None) -> Extent | None:
    """What two sequences say of one tensor. An axis that grows with both has no formula."""
    if first is None or second is None:
        return first or second
    both = first.counts.keys() & second.counts.keys()
    first.with_padding += [axis for axis in second.with_padding if axis not in first.with_padding]
    first.lost |= second.lost | both.intersection(first.with_padding)
    first.has_lost |= second.has_lost
    first.counts.update(second.counts)
    first.formulas.update(second.formulas)
    first.sizes.update(second.sizes)
    return first
