"""The counts that are known within one step, for modules that are called without any."""

import weakref

import torch
from torch import Tensor

from lengthwise.padded import PaddedData


class KnownLengths:
    """The counts of the batch, and of the outputs of sealed modules so far."""

    def __init__(self) -> None:
        self._known: list[tuple[weakref.ref[Tensor], PaddedData]] = []

    def clear(self) -> None:
        self._known = []

    def add(self, padded: object) -> None:
        """Note a signal's counts, without keeping its values alive."""
        if isinstance(padded, PaddedData) and padded.data.is_floating_point():
            shape_only = padded.data.new_empty(()).expand(padded.data.shape)
            self._known.append((weakref.ref(padded.data), PaddedData.with_data(padded, shape_only)))

    def find(
        self, tensor: Tensor, time_dim: int | None, relative: Tensor | None = None
    ) -> PaddedData | None:
        """`tensor` with its counts, on `time_dim` if that is known.

        The same width is not enough, since the step may have reordered the rows. It must be a known
        tensor, or look padded from those counts on, or come with the batch's `relative` lengths.
        """
        for source, padded in self._known:
            if source() is tensor and (relative is None or self._has(relative)):
                return padded.with_data(tensor)
        if relative is not None and not self._has(relative):
            return None
        found = {}
        for each in self.as_wide(tensor, time_dim):
            is_full = time_dim and bool((each.host_counts == each.width).all())
            if (relative is not None and time_dim) or is_full or looks_padded(each):
                found[each.time_dim, tuple(each.host_counts.tolist())] = each
        return next(iter(found.values())) if len(found) == 1 else None

    def as_wide(self, tensor: Tensor, time_dim: int | None = None) -> list[PaddedData]:
        """`tensor` with the counts of each known signal that is as wide as one of its axes."""
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return []
        return [
            padded.with_data(tensor, time_dim=axis)
            for _, padded in self._known
            # A vector for each utterance, made of frames, has no time axis whatever its size.
            if len(tensor) == len(padded.data) and tensor.ndim >= min(padded.data.ndim, 3)
            for axis in ([time_dim] if time_dim else range(1, tensor.ndim))
            if tensor.shape[axis] == padded.width
        ]

    def _has(self, relative: Tensor) -> bool:
        given = relative.flatten().double().cpu()
        known = [each.host_counts / max(each.width, 1) for _, each in self._known]
        return any(len(k) == len(given) and torch.allclose(k.double(), given) for k in known)


def looks_padded(padded: PaddedData) -> bool:
    """Whether there is padding, and it repeats one step, as features of zeros do."""
    steps = padded.data.detach().movedim(padded.time_dim, 1)[~padded.mask()]
    if len(steps) < 2:
        return len(steps) == 1 and not steps.any()
    return bool(torch.isclose(steps, steps[0], 1e-4, 1e-6, equal_nan=True).all())
