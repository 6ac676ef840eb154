"""What a sealed call returns: its main output with exact counts, and all the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lengthwise.auditing.layout import crop, difference, find_layouts
from lengthwise.errors import SealError
from lengthwise.padded import PaddedData
from lengthwise.probing.conventions import main_output, returned_lengths
from lengthwise.probing.nested import is_column, is_dense, leaves, map_leaves
from lengthwise.sealing.operation import pad_and_cat

_PLAIN = (bool, str, type(None))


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


def with_main(returned: Any, main: Any, batch_dim: int, relative: bool) -> Any:
    """`returned` with its main output cleared, and its masks and `relative` lengths exact."""
    if not isinstance(main, PaddedData):
        return returned
    old, lengths = main_output(returned), returned_lengths(returned, main.data.shape[0])
    new = {id(old): main if isinstance(old, PaddedData) else main.data.movedim(0, batch_dim)}
    if relative and lengths is not None and lengths.is_floating_point():
        new[id(lengths)] = main.lengths.to(lengths)

    def exact(path: str, leaf: Any) -> Any:
        if id(leaf) in new or not is_dense(leaf) or leaf.is_floating_point() or leaf.ndim != 2:
            return new.get(id(leaf), leaf)
        if leaf.shape != (main.data.shape[0], main.width) or not main.width:
            return leaf
        is_mask = leaf.dtype == torch.bool or "mask" in path
        return (
            torch.where(main.mask(), leaf, (leaf[:, :1] == 0).to(leaf.dtype)) if is_mask else leaf
        )

    return map_leaves(exact, returned)


def compare_the_rest(
    batch: Result, alone: Mapping[int, Result], tolerance: float, relative: bool
) -> tuple[float, list[str]]:
    """How far the outputs with a batch axis are from alone, and the paths of those with none."""
    size, truths = len(batch.main.data), {row: each.tensors() for row, each in alone.items()}
    lengths = returned_lengths(batch.whole, size) if relative else None
    errors, shared = [0.0], []
    for path, tensor in batch.tensors().items():
        if not tensor.numel() or tensor is lengths:
            continue
        true = {row: each[path] for row, each in truths.items() if path in each}
        # `squeeze()` takes the batch axis from one utterance.
        true = {row: t[None] if t.ndim == tensor.ndim - 1 else t for row, t in true.items()}
        shapes = {row: tuple(each.shape) for row, each in true.items()}
        gaps = [
            [
                difference(crop(layout.rows(tensor, size)[row], shape), true[row], tolerance, None)
                for row, shape in shapes.items()
            ]
            for layout in find_layouts(tuple(tensor.shape), size, shapes, 1)
        ]
        if gaps:
            errors.append(
                min(max((gap.relative for gap in each if gap), default=0) for each in gaps)
            )
        else:
            shared.append(path)
    return max(errors), shared


def differ(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Whether two tensors differ where they overlap."""
    overlap = tuple(map(min, first.shape, second.shape))
    return difference(crop(first, overlap), crop(second, overlap), tolerance, None) is not None


def joined_results(results: Sequence[Any], doubled: Any = None, fill: float = 0) -> Any:
    """The results of single utterances as that of a batch, with `fill` in the padding.

    `doubled` holds one utterance's result and that of two copies of it. They show where the batch
    axis is, and whether a loss is a sum or a mean.
    """
    flat = [dict(leaves(each)) for each in results]
    if any(each.keys() != flat[0].keys() for each in flat):
        raise _unjoinable("have different parts, such as a score for each step")
    one, two = (dict(leaves(doubled[at])) if doubled else {} for at in (0, 1))

    def join(path: str, first: Any) -> Any:
        parts = [each[path] for each in flat]
        if isinstance(first, PaddedData):
            counts = torch.cat([each.host_counts for each in parts])
            data = pad_and_cat([each.data for each in parts], 0, {})
            return PaddedData.from_counts(data, counts, first.time_dim)
        if is_dense(first):
            return _joined_tensor(path, parts, one.get(path), two.get(path), fill)
        if isinstance(first, np.ndarray | np.number) or type(first) in (int, float):
            tensors = [torch.as_tensor(np.array(each)) for each in parts]
            pair = [
                torch.as_tensor(np.array(each[path])) if path in each else None
                for each in (one, two)
            ]
            whole = _joined_tensor(path, tensors, pair[0], pair[1], fill)
            return whole.numpy() if isinstance(first, np.ndarray) else whole.item()
        if isinstance(first, list) and all(len(each) == 1 for each in parts):
            return [entry for (entry,) in parts]
        if type(first).__name__.endswith("Cache"):  # of one utterance, and of no use for the batch
            return None
        if (isinstance(first, _PLAIN) or is_column(first)) and all(each == first for each in parts):
            return first
        raise _unjoinable(f"hold a {type(first).__name__} each{f' as `{path}`' * bool(path)}")

    return results[0] if len(results) == 1 else map_leaves(join, results[0])


def _joined_tensor(path: str, parts: list[Any], one: Any, two: Any, fill: float) -> Tensor:
    first, is_known = parts[0], is_dense(one) and is_dense(two)
    if is_known and one.ndim < two.ndim:  # `squeeze()` took the batch axis
        return pad_and_cat([each.unsqueeze(0) for each in parts], 0, {}, fill)
    if is_known:
        axes = [axis for axis in range(one.ndim) if one.shape[axis] != two.shape[axis]]
    else:
        axes = [axis for axis, size in enumerate(first.shape) if size == 1]
    if axes:  # Alone, everything in a mask is real.
        return pad_and_cat(
            parts, axes[0], {}, not first.all() if first.dtype == torch.bool else fill
        )
    longest = max(parts, key=torch.numel)
    is_alike = all(each.shape == first.shape for each in parts)
    if is_known and is_alike and (two - 2 * one).abs().sum() < (two - one).abs().sum():
        return torch.stack(parts).sum(0).to(first.dtype)
    if all(each.equal(crop(longest, each.shape)) for each in parts) and not first.requires_grad:
        return longest
    if first.is_floating_point() and is_alike:
        return torch.stack(parts).mean(0)
    raise _unjoinable(f"differ in `{path}`, which is neither by utterance nor a sum or a mean")


def _unjoinable(how: str) -> SealError:
    return SealError(
        f"The utterances were run alone, and their results {how}, so they cannot be joined. Seal "
        "the submodules instead, or pass one utterance at a time."
    )
