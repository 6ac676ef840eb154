"""What a sealed call returns: its main output with exact counts, and all the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lengthwise.auditing.layout import crop, difference, find_layouts
from lengthwise.errors import SealError
from lengthwise.padded import PaddedData
from lengthwise.probing.conventions import main_output, returned_lengths
from lengthwise.probing.nested import is_column, is_dense, leaves, map_leaves
from lengthwise.sealing.operation import joined

_PLAIN = (bool, int, float, str, type(None))


@dataclass
class Result:
    """The result of a call on a batch.

    Attributes:
        main: The main output, batch first, with zeros in its padding.
        whole: All that the module returned, in its own form; None where nobody asked for it.
        inner: The counts on those further axes of `main` that follow another sequence.
    """

    main: Any
    whole: Any = None
    inner: dict[int, Tensor] = field(default_factory=dict)

    def rows(self) -> list[Tensor]:
        """Each utterance's main output, without padding."""
        rows = self.main.unpad() if isinstance(self.main, PaddedData) else list(self.main)
        for axis, counts in self.inner.items():
            rows = [row.narrow(axis - 1, 0, int(n)) for row, n in zip(rows, counts, strict=True)]
        return rows

    def tensors(self) -> dict[str, Tensor]:
        """By path, the tensors of `whole`."""
        found = {p: v.data if isinstance(v, PaddedData) else v for p, v in leaves(self.whole)}
        return {path: value for path, value in found.items() if is_dense(value)}

    def losses(self) -> dict[str, Tensor]:
        return {p: t for p, t in self.tensors().items() if not t.ndim and t.is_floating_point()}


def with_main(returned: Any, main: Any, batch_dim: int, relative: bool) -> Any:
    """`returned` with a cleared main output and, if it has `relative` lengths, exact ones."""
    if not isinstance(main, PaddedData):
        return returned
    old, lengths = main_output(returned), returned_lengths(returned, main.data.shape[0])
    new = {id(old): main if isinstance(old, PaddedData) else main.data.movedim(0, batch_dim)}
    if relative and lengths is not None and lengths.is_floating_point():
        new[id(lengths)] = main.lengths.to(lengths)
    return map_leaves(lambda _, leaf: new.get(id(leaf), leaf), returned)


def error_of_the_rest(
    batch: Result, alone: Mapping[int, Result], tolerance: float, relative: bool
) -> float:
    """How far the outputs that have a batch axis are from running alone, if beyond rounding."""
    size, truths = len(batch.main.data), {row: each.tensors() for row, each in alone.items()}
    lengths, errors = returned_lengths(batch.whole, size) if relative else None, [0.0]
    for path, tensor in batch.tensors().items():
        true = {row: each[path] for row, each in truths.items() if path in each}
        if not tensor.ndim or not tensor.numel() or not true or tensor is lengths:
            continue
        shapes = {row: tuple(each.shape) for row, each in true.items()}
        gaps = [
            [
                difference(crop(layout.rows(tensor, size)[row], shape), true[row], tolerance, None)
                for row, shape in shapes.items()
            ]
            for layout in find_layouts(tuple(tensor.shape), size, shapes, 1)
        ]
        worst = [max((gap.relative for gap in each if gap), default=0) for each in gaps]
        errors.append(min(worst, default=0))
    return max(errors)


def joined_results(results: Sequence[Any], doubled: Any = None, fill: float = 0) -> Any:
    """The results of single utterances as that of a batch, with `fill` in the padding.

    `doubled` holds one utterance's result and that of two copies of it. They show where the batch
    axis is, and whether a loss is a sum or a mean.
    """
    flat = [dict(leaves(each)) for each in results]
    if any(each.keys() != flat[0].keys() for each in flat):
        raise SealError(
            "The utterances were run alone, and their results have different parts, such as a "
            "score for each step, which cannot be joined. Pass one utterance at a time."
        )
    one, two = (dict(leaves(doubled[at])) if doubled else {} for at in (0, 1))

    def join(path: str, first: Any) -> Any:
        parts = [each[path] for each in flat]
        if isinstance(first, PaddedData):
            counts = torch.cat([each.host_counts for each in parts])
            data = joined([each.data for each in parts], 0, {})
            return PaddedData.from_counts(data, counts, first.time_dim)
        if is_dense(first):
            return _joined_tensor(parts, one.get(path), two.get(path), fill)
        if isinstance(first, list) and all(len(each) == 1 for each in parts):
            return [entry for (entry,) in parts]
        # A cache, say, is of one utterance and of no use for the batch.
        is_plain = isinstance(first, _PLAIN) or is_column(first)
        return first if is_plain and all(each == first for each in parts) else None

    return results[0] if len(results) == 1 else map_leaves(join, results[0])


def _joined_tensor(parts: list[Any], one: Any, two: Any, fill: float) -> Tensor:
    first, is_known = parts[0], is_dense(one) and is_dense(two)
    if is_known and one.ndim < two.ndim:  # `squeeze()` took the batch axis
        return joined([each.unsqueeze(0) for each in parts], 0, {}, fill)
    if not first.ndim:
        is_sum = is_known and bool((two - 2 * one).abs() < (two - one).abs())
        total = torch.stack(parts).sum()
        return total if is_sum else (total / len(parts)).to(first.dtype)
    if is_known:
        axes = [axis for axis in range(one.ndim) if one.shape[axis] != two.shape[axis]]
    else:
        axes = [axis for axis, size in enumerate(first.shape) if size == 1]
    if first.dtype == torch.bool:  # a mask, in which everything is real when alone
        fill = not first.all()
    return joined(parts, axes[0], {}, fill) if axes else max(parts, key=torch.numel)
