"""One call of a module on a batch, which can be made again on any of its utterances."""

import copy
import inspect
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.padded import PaddedData, pad_right_to
from lengthwise.probing.arguments import BoundConvention, BoundSequence, rebind, sequences
from lengthwise.probing.conventions import Convention, Stage, is_sealed_in_place
from lengthwise.probing.length_detection import DetectedLengths, find_lengths, is_mask
from lengthwise.probing.nested import Flat, is_column, is_dense, join, map_leaves
from lengthwise.torch_private import unwrap_compiled

HALVES = (torch.bfloat16, torch.float16)


class Call:
    """A stage with a copy of its arguments, each known as a sequence, as lengths or as shared.

    Args:
        stage: A module or function; None for a call that is looked at and never made.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        size: The batch size, by which the batch axes are recognised.
        rows: The batch positions to keep.

    Attributes:
        batch_dims: By path, the batch axis of each tensor that has one. The others are shared.
        lengths: By path, whatever looks like relative lengths, counts or a mask.
        signals: The paths of the tensors that are neither lengths, masks nor tokens.
        main: The signal whose time axis is the audio's; None if there is no signal.
        counts: By batch position, the true counts on that axis; zeros until `set_time`.
        autocast: The type that autocast was lowering to, if it was on.
    """

    def __init__(
        self, stage: Any, args: Sequence[Any], kwargs: Any, size: int, rows: Iterable[int]
    ) -> None:
        self.stage, self.rows, self._positional = stage, list(rows), len(args)
        self.batch_dims: dict[str, int] = {}
        self._columns: set[str] = set()
        values = named_arguments(stage, args, kwargs)
        self.values = map_leaves(lambda path, leaf: self._keep(path, leaf, size), values)
        self.flat = Flat.of(self.values)
        found = find_lengths(self.flat, len(self.rows))
        self.lengths = {p: found[p] for p in found if p in self._columns or p in self.batch_dims}
        self.signals = [p for p in self.batch_dims if _is_signal(p, self.flat.tensors[p])]
        self.main = next(iter(self.signals), None)
        self.counts, self.width = dict.fromkeys(self.rows, 0), 0
        self.time_dim: int | None = None
        self._remade: frozenset[str] = frozenset()
        self.ids: Sequence[str] | None = None
        self.autocast = autocast_type(self.signal.device) if self.main else None

    @classmethod
    def on(cls, stage: Stage, convention: Convention, padded: PaddedData) -> "Call":
        """`stage` on `padded`, with relative lengths, counts or a mask as `convention` says."""
        size, width = len(padded.data), padded.width
        if isinstance(convention, BoundConvention):
            stage, convention = partial(convention.call, stage), Convention("padded")
        elif convention.kind == "tensor" and is_sealed_in_place(stage):
            convention = Convention("padded")
        # With no padding in it, a mask shows which of its values means real.
        full = padded.with_data(padded.data, counts=[width] * size)
        call = cls(stage, *convention.arguments(full), size, range(size))
        call.main, *others = call.flat.tensors
        kind: Any = {"relative": "relative", "counts": "counts", "padded": "counts"}
        given = DetectedLengths(kind.get(convention.kind, "mask"), (width,) * size)
        call.lengths = dict.fromkeys(others, given)
        call.set_time(padded.time_dim, dict(enumerate(padded.host_counts.tolist())), others)
        call.ids, call.autocast = padded.ids, autocast_type(padded.data.device)
        return call

    def _keep(self, path: str, value: Any, size: int) -> Any:
        if isinstance(value, PaddedData) and len(value.data) == size:
            self.batch_dims.update({join(path, "data"): 0, join(path, "counts"): 0})
            return some_of(value, self.rows)
        if is_dense(value) and value.ndim:
            if size not in value.shape[:2]:
                return value.detach().clone()
            self.batch_dims[path] = value.shape.index(size)
            return _take(value, self.batch_dims[path], self.rows, {})
        if is_column(value) and len(value) == size:
            self._columns.add(path)
            return type(value)(value[row] for row in self.rows)
        return value

    @property
    def signal(self) -> Tensor:
        """The main tensor."""
        return self.flat.tensors[self.main or ""]

    def has_padding(self) -> bool:
        """Whether the main tensor has any, or another sequence that it is bound to."""
        given = [
            s for v in self.values.values() if isinstance(v, BoundSequence) for s in sequences(v)
        ]
        others = any(each.host_counts.min() < each.width for each in given)
        return others or set(self.counts.values()) != {self.width}

    def set_time(self, time_dim: int, counts: dict[int, int], lengths: Iterable[str]) -> None:
        """Give the main tensor's time axis and true counts, and the lengths to make from them."""
        self.time_dim, self.width = time_dim, self.signal.shape[time_dim]
        self.counts, self._remade = {row: counts[row] for row in self.rows}, frozenset(lengths)

    def select(self, items: Sequence[int], width: int | None = None) -> "Call":
        """The call to make for these batch positions, on `width` steps, with true lengths.

        By default the width is the longest count: for one position, that is running alone.
        """
        rows, counts = [self.rows.index(item) for item in items], [self.counts[i] for i in items]
        steps = max(counts) if width is None else width

        def cut(path: str, value: Any) -> Any:
            if isinstance(value, PaddedData) and join(path, "data") in self.batch_dims:
                is_main = join(path, "counts") in self._remade
                return some_of(value, rows, counts, steps) if is_main else some_of(value, rows)
            if path in self._remade:
                return self.lengths[path].remade(value, counts, steps)
            if path in self._columns:
                return type(value)(value[row] for row in rows)
            if not is_dense(value):
                return value
            batch = self.batch_dims.get(path)
            axes = [at for at, size in enumerate(value.shape) if size == self.width and at != batch]
            if path == self.main and self.time_dim is not None:
                axes = [self.time_dim]
            if batch is None:
                index = tuple(slice(steps if at in axes else None) for at in range(value.ndim))
                return value[index].clone()
            return _take(value, batch, rows, dict.fromkeys(axes, steps))

        selected = copy.copy(self)
        selected.values = map_leaves(cut, self.values)
        return selected

    def __call__(self) -> Any:
        pairs = list(self.values.items())
        args = [value for _, value in pairs[: self._positional]]
        return self.stage(*args, **dict(pairs[self._positional :]))


def some_of(
    padded: PaddedData, rows: Sequence[int], counts: list[int] | None = None, width: int = 0
) -> PaddedData:
    """A copy of these rows; given `counts`, with those, on `width` steps."""
    data = _take(padded.data, 0, rows, {padded.time_dim: width} if counts else {})
    ids = padded.ids and [padded.ids[row] for row in rows]
    own = counts or padded.host_counts[list(rows)]
    return rebind(PaddedData.from_counts(data, own, padded.time_dim, ids), padded, rows)


def in_float32(value: Any) -> Any:
    """`value` with its 16-bit tensors widened."""
    return cast(value, torch.float32, HALVES)


def cast(value: Any, dtype: torch.dtype, among: Container[torch.dtype]) -> Any:
    """`value` with its tensors of these types in another."""

    def change(path: str, leaf: Any) -> Any:
        if isinstance(leaf, BoundSequence):
            values = cast(leaf.arguments.values, dtype, among)
            return leaf.arguments.with_values(values).of(leaf.name)
        is_among = isinstance(leaf, Tensor | PaddedData) and leaf.data.dtype in among
        return leaf.to(dtype) if is_among else leaf

    return map_leaves(change, value)


def autocast_type(device: torch.device) -> torch.dtype | None:
    """The type that autocast is lowering to on this device, or None."""
    kind = device.type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def named_arguments(stage: Any, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """A call's arguments under the names that the stage gives them."""
    stage = unwrap_compiled(stage)
    if isinstance(stage, nn.Module):
        names = _positional_names(getattr(type(stage), "forward", None))[1:]
    else:
        names = _positional_names.__wrapped__(stage)
    labels = [*names, *map(str, range(len(names), len(args)))]
    return {**dict(zip(labels, args, strict=False)), **kwargs}


@lru_cache(maxsize=1024)
def _positional_names(function: Any) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # scripted and built-in functions have no signature
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


def _is_signal(path: str, tensor: Tensor) -> bool:
    is_real_valued = tensor.is_floating_point() or tensor.is_complex()
    return tensor.ndim > 1 and is_real_valued and not is_mask(path, tensor)


def _take(tensor: Tensor, axis: int, rows: Sequence[int], sizes: dict[int, int]) -> Tensor:
    """A copy of some rows, with other axes cut, or extended with zeros, to the given sizes."""
    tensor = tensor.detach()
    for at, size in sizes.items():
        tensor = tensor.narrow(at, 0, min(size, tensor.shape[at]))
    tensor = tensor.index_select(axis, torch.tensor(rows, device=tensor.device))
    shape = [sizes.get(at, size) for at, size in enumerate(tensor.shape)]
    return tensor if list(tensor.shape) == shape else pad_right_to(tensor, shape)[0]
