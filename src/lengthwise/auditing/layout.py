"""Finding one utterance inside a batch's tensor, and comparing it with the utterance alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

Shape = tuple[int, ...]

# Times a tensor's largest magnitude. Each is a few times what one layer's rounding reaches;
# errors do not add up over layers, because stages are compared on identical inputs.
_TOLERANCES = {torch.float64: 5e-7, torch.float16: 8e-3, torch.bfloat16: 3e-2}
# What a whole network may differ by in float32, and still be called exact.
EXACT = 1e-4


def stage_tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCES.get(dtype, EXACT / 2)


@dataclass(frozen=True)
class Layout:
    """Where the utterances lie in a tensor, as told by its shapes in the batch and alone.

    Attributes:
        axis: The axis that holds the batch, perhaps merged with time or with attention heads.
        batch_outer: In a merged axis, whether an utterance's entries are consecutive.
        padded: The shape of one utterance's share of the batch, padding included.
        real: By batch position, the shape that the utterance has alone.
        time: The first axis on which some utterance is shorter alone, if there is one.
    """

    axis: int
    batch_outer: bool
    padded: Shape
    real: Mapping[int, Shape]
    time: int | None

    @property
    def width(self) -> int | None:
        return None if self.time is None else self.padded[self.time]

    @property
    def counts(self) -> dict[int, int]:
        """By batch position, the true count on the time axis; empty if there is no such axis."""
        if self.time is None:
            return {}
        return {item: shape[self.time] for item, shape in self.real.items()}

    def rows(self, tensor: Tensor, size: int) -> Tensor:
        """A view with a new first axis that runs over the `size` utterances."""
        share = tensor.shape[self.axis] // size
        if self.batch_outer:
            return tensor.unflatten(self.axis, (size, share)).movedim(self.axis, 0)
        return tensor.unflatten(self.axis, (share, size)).movedim(self.axis + 1, 0)


def find_layouts(batch: Shape, rows: int, alone: Mapping[int, Shape], copies: int) -> list[Layout]:
    """Every layout that fits the shapes; none for a tensor that has no batch axis.

    `alone` holds the shapes from runs on `copies` copies of a single utterance.
    """
    if not alone or any(len(shape) != len(batch) for shape in alone.values()):
        return []
    plain, merged = [], []
    for axis, size in enumerate(batch):
        if not size or size % rows or any(shape[axis] % copies for shape in alone.values()):
            continue
        padded = _share(batch, axis, rows)
        real = {item: _share(shape, axis, copies) for item, shape in alone.items()}
        gaps = [
            [room - used for room, used in zip(padded, each, strict=True)] for each in real.values()
        ]
        if min(map(min, gaps)) < 0:
            continue
        time = next((at for at in range(len(batch)) if any(gap[at] for gap in gaps)), None)
        if size == rows:
            plain.append(Layout(axis, True, padded, real, time))
        else:
            merged += [Layout(axis, outer, padded, real, time) for outer in (True, False)]
    return plain or merged


def _share(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], shape[axis] // size, *shape[axis + 1 :])


def crop(tensor: Tensor, shape: Shape) -> Tensor:
    """The start of every axis, as a view."""
    return tensor[tuple(map(slice, shape))]


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor other values, leaving alone whatever it was a view of: a weight, perhaps."""
    same = tensor.shape == values.shape
    tensor.data = torch.empty_like(tensor).copy_(values) if same else values.clone()


@dataclass(frozen=True)
class Difference:
    """How an utterance's real frames differ between two runs.

    Attributes:
        size: The largest absolute difference.
        scale: The largest finite magnitude in the reference.
        share: The fraction of the values that differ by more than the tolerance.
        frames: For each frame, its largest difference if that is above the tolerance, else zero.
    """

    size: float
    scale: float
    share: float
    frames: Tensor | None

    @property
    def relative(self) -> float:
        return self.size / self.scale if self.scale else self.size


def difference(
    seen: Tensor, reference: Tensor, tolerance: float, time: int | None
) -> Difference | None:
    """None if the two agree within `tolerance` times the reference's largest magnitude."""
    if seen.dtype == reference.dtype and torch.equal(seen, reference):
        return None
    if not (seen.is_floating_point() or seen.is_complex()):
        tolerance = 0
    common = torch.promote_types(torch.promote_types(seen.dtype, reference.dtype), torch.float32)
    seen, reference = seen.to(common), reference.to(common)
    gaps = (seen - reference).abs()
    size, scale = float(gaps.max()), float(reference.abs().max())
    if not size + scale < float("inf"):
        alike = (seen == reference) | (seen.isnan() & reference.isnan())
        gaps = gaps.masked_fill(gaps.isnan(), float("inf")).masked_fill(alike, 0)
        size, scale = float(gaps.max()), float(reference.abs().nan_to_num(0, 0).max())
    if size <= tolerance * scale:
        return None
    wrong = gaps > tolerance * scale
    frames = None
    if time is not None:
        frames = (gaps * wrong).movedim(time, 0).reshape(gaps.shape[time], -1).amax(1).cpu()
    return Difference(size, scale, float(wrong.sum()) / wrong.numel(), frames)
