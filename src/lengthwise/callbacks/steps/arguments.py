"""Keeping a call's real arguments, and cutting them down to some utterances."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lengthwise.auditing.claims import Claim, is_mask, read_claim
from lengthwise.auditing.ports import Port, is_number_list, join, parts
from lengthwise.auditing.subject import Arguments, take
from lengthwise.padded import PaddedBatch, PaddedData, to_relative

Edit = Callable[[str, Any], Any]


@dataclass(frozen=True)
class Time:
    """The time axis of a call's main tensor, and the arguments that hold its lengths.

    Attributes:
        axis: Which axis it is.
        counts: By batch position, the true counts.
        lengths: The paths of the arguments to make afresh from `counts`.
    """

    axis: int
    counts: dict[int, int]
    lengths: frozenset[str] = frozenset()


class Kept:
    """A copy of named values, reduced to some rows of the batch.

    Attributes:
        axes: By path, the batch axis of each tensor that has one.
        signals: The paths of those that are neither lengths, masks nor tokens.
        main: The one whose time axis is the audio's; None if there is no signal.
        claims: By path, whatever looks like lengths.
    """

    def __init__(self, values: dict[str, Any], size: int, rows: Sequence[int]) -> None:
        self.rows = list(rows)
        self.axes: dict[str, int] = {}
        self._columns: set[str] = set()
        self._size = size
        self.values = _edited(values, "", self._keep)
        self.port = Port.of(self.values)
        tensors = self.port.tensors
        claims = {path: read_claim(path, tensor, len(rows)) for path, tensor in tensors.items()}
        self.claims: dict[str, Claim] = {
            path: claim
            for path, claim in claims.items()
            if claim and path in self._columns | self.axes.keys()
        }
        self.signals = [path for path in self.axes if _is_signal(path, tensors[path])]
        self.main = next(iter(self.signals), None)

    def _keep(self, path: str, value: Any) -> Any:
        if isinstance(value, PaddedData) and len(value.data) == self._size:
            self.axes.update({join(path, "data"): 0, join(path, "counts"): 0})
            return _some_of(value, self.rows)
        if isinstance(value, Tensor) and value.ndim and value.layout == torch.strided:
            if self._size not in value.shape[:2]:
                return value.detach().clone()
            self.axes[path] = value.shape.index(self._size)
            return take(value, self.axes[path], self.rows, {})
        if _is_column(value, self._size):
            self._columns.add(path)
            return type(value)(value[row] for row in self.rows)
        return value if isinstance(value, PaddedBatch) else NotImplemented

    @property
    def signal(self) -> Tensor:
        """The main tensor."""
        return self.port.tensors[self.main or ""]

    def cut(self, items: Sequence[int], width: int, time: Time | None) -> dict[str, Any]:
        """The values for these batch positions, on `width` steps, with true lengths."""
        rows = [self.rows.index(item) for item in items]
        counts = [time.counts[item] for item in items] if time else []
        full = self.signal.shape[time.axis] if time else None

        def edit(path: str, value: Any) -> Any:
            if isinstance(value, PaddedData) and join(path, "data") in self.axes:
                is_main = time and join(path, "counts") in time.lengths
                return _some_of(value, rows, counts, width) if is_main else _some_of(value, rows)
            if time and path in time.lengths:
                return _lengths_like(value, self.claims[path], counts, width)
            if path in self._columns:
                return type(value)(value[row] for row in rows)
            if not isinstance(value, Tensor):
                return value if isinstance(value, PaddedBatch) else NotImplemented
            batch = self.axes.get(path)
            axes = [at for at, size in enumerate(value.shape) if size == full and at != batch]
            if time and path == self.main:
                axes = [time.axis]
            if batch is None:
                return value[
                    tuple(slice(width if at in axes else None) for at in range(value.ndim))
                ].clone()
            return take(value, batch, rows, dict.fromkeys(axes, width))

        return _edited(self.values, "", edit)


def as_call(values: dict[str, Any], positional: int) -> Arguments:
    """Named values as the positional and keyword arguments that they came from."""
    pairs = list(values.items())
    return tuple(value for _, value in pairs[:positional]), dict(pairs[positional:])


def _is_signal(path: str, tensor: Tensor) -> bool:
    is_real_valued = tensor.is_floating_point() or tensor.is_complex()
    return tensor.ndim > 1 and is_real_valued and not is_mask(path, tensor)


def _is_column(value: Any, size: int) -> bool:
    plain = type(value) in (list, tuple) and len(value) == size
    return plain and not any(isinstance(each, Tensor | PaddedData) for each in value)


def _some_of(
    padded: PaddedData, rows: Sequence[int], counts: list[int] | None = None, width: int = 0
) -> PaddedData:
    data = take(padded.data, 0, rows, {padded.time_dim: width} if counts else {})
    ids = padded.ids and [padded.ids[row] for row in rows]
    return PaddedData.from_counts(
        data, counts or padded.host_counts[list(rows)], padded.time_dim, ids
    )


def _lengths_like(old: Any, claim: Claim, counts: list[int], width: int) -> Any:
    """Relative lengths, counts or a mask for `counts`, in the form that `old` has."""
    if claim.kind == "mask":
        flat = old.reshape(len(old), -1)
        real, padding = flat[0, 0], flat[claim.values.index(min(claim.values)), -1]
        if bool(real == padding):
            padding = ~real if old.dtype == torch.bool else 1 - real
        kept = torch.arange(width)[None] < torch.tensor(counts)[:, None]
        shape = [width if size > 1 else 1 for size in old.shape[1:]]
        return torch.where(kept.to(old.device), real, padding).view(len(counts), *shape)
    new = to_relative(counts, width) if claim.kind == "relative" else torch.tensor(counts)
    return new.tolist() if is_number_list(old) else new.to(old)


def _edited(value: Any, path: str, edit: Edit) -> Any:
    """`value` with `edit` applied to it or, where that returns NotImplemented, to its parts."""
    result = edit(path, value)
    if result is not NotImplemented:
        return result
    held = {name: _edited(part, join(path, name), edit) for name, part in parts(value).items()}
    if not held:
        return value
    if isinstance(value, tuple | list):
        entries = list(held.values())
        return type(value)(*entries) if hasattr(value, "_fields") else type(value)(entries)
    result = copy.copy(value)
    for name, part in held.items():
        if isinstance(value, MutableMapping):
            result[name] = part
        elif dataclasses.is_dataclass(value):
            object.__setattr__(result, name, part)
    return result
