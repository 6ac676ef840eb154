"""Walking the tuples, dictionaries and dataclasses in which models pass tensors around."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lengthwise.padded import PaddedBatch, PaddedData

_DEEPEST = 4


def join(path: str, name: object) -> str:
    """Extend a dotted path, either half of which may be empty."""
    return f"{path}.{name}" if path and name != "" else f"{path}{name}"


def lineage(path: str) -> list[str]:
    """The paths from the whole module, which is empty, down to this one."""
    parts = path.split(".") if path else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]


def is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def is_column(value: object) -> bool:
    """Whether this is a list of plain entries, such as ids or lengths."""
    containers = (Tensor, PaddedData, Mapping, tuple, list)
    is_list = isinstance(value, list) or type(value) is tuple
    return is_list and not any(isinstance(each, containers) for each in value)  # type: ignore[attr-defined]


def is_number_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and set(map(type, value)) <= {int, float}


def _is_other_column(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind == "i"
    return type(value) is tuple and is_number_list(list(value))


def _parts(value: Any) -> Mapping[Any, Any]:
    """What a container holds, by key, field name or position; nothing for a leaf."""
    if isinstance(value, Tensor | PaddedData | PaddedBatch | PackedSequence) or is_column(value):
        return {}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return {}


def leaves(value: Any, path: str = "", depth: int = _DEEPEST) -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted path. Padded and packed sequences and columns are leaves."""
    parts = _parts(value) if depth else {}
    if not parts:
        yield path, value
    for name, part in parts.items():
        yield from leaves(part, join(path, name), depth - 1)


def map_leaves(
    edit: Callable[[str, Any], Any], value: Any, path: str = "", depth: int = _DEEPEST
) -> Any:
    """A copy of the containers in `value`, with `edit(path, leaf)` for each leaf."""
    parts = _parts(value) if depth else {}
    if not parts:
        return edit(path, value)
    new = {
        name: map_leaves(edit, each, join(path, name), depth - 1) for name, each in parts.items()
    }
    if isinstance(value, tuple | list):
        entries = list(new.values())
        return type(value)(*entries) if hasattr(value, "_fields") else type(value)(entries)
    result = copy.copy(value)
    for name, part in new.items():
        if isinstance(value, MutableMapping):
            result[name] = part
        elif dataclasses.is_dataclass(value):
            object.__setattr__(result, name, part)
    return result


@dataclass
class Flat:
    """The tensors in a call's arguments or result.

    Attributes:
        tensors: By dotted path, such as `x`, `0` or `logits`.
        stated: For the counts of each `PaddedData`, the path of its data and its time axis.
        copies: Paths whose tensor was made for looking at: changing it changes nothing.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    stated: dict[str, tuple[str, int]] = field(default_factory=dict)
    copies: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, value: object) -> "Flat":
        flat = cls()
        for path, leaf in leaves(value):
            if is_dense(leaf) and leaf.ndim:
                flat.tensors[path] = leaf
            elif isinstance(leaf, PaddedData):
                data, counts = join(path, "data"), join(path, "counts")
                flat.tensors.update({data: leaf.data, counts: leaf._counts})
                flat.stated[counts] = (data, leaf.time_dim)
            elif isinstance(leaf, PackedSequence):
                flat.tensors[path] = pad_packed_sequence(leaf, batch_first=True)[0]
                flat.copies.add(path)
            elif is_number_list(leaf) or (path and _is_other_column(leaf)):
                flat.tensors[path] = torch.tensor(leaf)
                flat.copies.add(path)
        return flat
