"""The tensors that cross a module's boundary, however they are wrapped."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lengthwise.padded import PaddedData

_DEEPEST = 4


@dataclass
class Port:
    """A call's arguments or its result, flattened.

    Attributes:
        tensors: By dotted path, such as `x`, `0` or `logits`.
        stated: For the counts of each `PaddedData`, the path of its data and its time axis.
        copies: Paths whose tensor was made for looking at: changing it changes nothing.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    stated: dict[str, tuple[str, int]] = field(default_factory=dict)
    copies: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, value: object) -> "Port":
        port = cls()
        port._add("", value, 0)
        return port

    def _add(self, path: str, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            if value.ndim and value.layout == torch.strided and not value.is_nested:
                self.tensors[path] = value
        elif isinstance(value, PaddedData):
            self.tensors[join(path, "data")] = value.data
            self.tensors[join(path, "counts")] = value.host_counts
            self.stated[join(path, "counts")] = (join(path, "data"), value.time_dim)
        elif isinstance(value, PackedSequence):
            self.tensors[path] = pad_packed_sequence(value, batch_first=True)[0]
            self.copies.add(path)
        elif is_number_list(value):
            self.tensors[path] = torch.tensor(value)
            self.copies.add(path)
        elif depth < _DEEPEST:
            for name, part in parts(value).items():
                self._add(join(path, name), part, depth + 1)


def join(path: str, name: object) -> str:
    """Extend a dotted path, either half of which may be empty."""
    return f"{path}.{name}" if path and name != "" else f"{path}{name}"


def is_number_list(value: object) -> bool:
    """Whether this is a plain list of numbers, as lengths sometimes are."""
    return (
        isinstance(value, list)
        and bool(value)
        and all(type(each) in (int, float) for each in value)
    )


def parts(value: Any) -> Mapping[Any, Any]:
    """What a container holds, by key, field name or position; nothing for any other object."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return {}


def named_arguments(
    module: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's arguments under the names that the module's `forward` gives them."""
    forward = getattr(module, "_orig_mod", module)
    forward = forward.forward if isinstance(forward, nn.Module) else forward
    function = getattr(forward, "__func__", None)
    names = _positional_names(function)[1:] if function else _positional_names.__wrapped__(forward)
    labels = [*names, *map(str, range(len(names), len(args)))]
    return {**dict(zip(labels, args, strict=False)), **kwargs}


@lru_cache(maxsize=1024)
def _positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # scripted and built-in functions have no signature
        return ()
    return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)
