"""The counts that are known within one step, for modules that are called without any."""

import weakref

from torch import Tensor

from lengthwise.padded import PaddedData


class KnownLengths:
    """Those of the batch, and of what sealed modules have made of it so far."""

    def __init__(self) -> None:
        self._known: list[tuple[weakref.ref[Tensor], PaddedData]] = []

    def clear(self) -> None:
        self._known = []

    def add(self, padded: object) -> None:
        """Note a signal's counts, without keeping its values alive."""
        if isinstance(padded, PaddedData) and padded.data.is_floating_point():
            outline = padded.data.new_empty(()).expand(padded.data.shape)
            self._known.append((weakref.ref(padded.data), PaddedData.with_data(padded, outline)))

    def find(self, tensor: Tensor, time_dim: int | None) -> PaddedData | None:
        """`tensor` with the counts of the one signal that is as wide, on `time_dim` if known."""
        for source, padded in self._known:
            if source() is tensor:
                return padded.with_data(tensor)
        found = {}
        for _, padded in self._known if tensor.is_floating_point() or tensor.is_complex() else ():
            # A vector for each utterance, made of frames, has no time axis whatever its size.
            if len(tensor) != len(padded.data) or tensor.ndim < min(padded.data.ndim, 3):
                continue
            axes = [time_dim] if time_dim else [*range(1, tensor.ndim)]
            if axes := [axis for axis in axes if tensor.shape[axis] == padded.width]:
                axis = padded.time_dim if padded.time_dim in axes else axes[0]
                found[tuple(padded.host_counts.tolist())] = padded.with_data(tensor, time_dim=axis)
        return next(iter(found.values())) if len(found) == 1 else None
