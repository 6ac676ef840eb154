"""Collating examples into a batch of named fields."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate, default_convert

from lengthwise.errors import LengthError
from lengthwise.padded.data import PaddedData, move
from lengthwise.padded.display import batch_html
from lengthwise.padded.padding import batch_pad_right
from lengthwise.torch_private import pytree

PaddingFunction = Callable[..., tuple[Tensor, Tensor]]


# A dataclass, because that is how Lightning's precision plugins find the audio to cast.
@dataclass(init=False, repr=False, eq=False)
class PaddedBatch:
    """Collates a list of dictionaries as SpeechBrain's class does; usable as a `collate_fn`.

    A tensor field becomes a `PaddedData`, which unpacks as data and relative lengths.

    >>> batch = PaddedBatch([{"id": "a", "wav": torch.ones(4)}, {"id": "b", "wav": torch.ones(2)}])
    >>> wav, lengths = batch.wav
    >>> batch.id, lengths.tolist()
    (['a', 'b'], [1.0, 0.5])

    Args:
        examples: Dictionaries with the same keys. Their order is kept.
        padded_keys: The keys to pad. By default, those that hold tensors with at least one axis.
        device_prep_keys: The keys that `to` and `pin_memory` touch. By default, all tensors.
        padding_func: Takes a list of tensors; returns the batch and relative lengths.
        padding_kwargs: Further arguments of `padding_func`.
        per_key_padding_kwargs: By key, arguments that replace `padding_kwargs`.
        apply_default_convert: Whether NumPy arrays become tensors.
        nonpadded_stack: Whether unpadded numbers and same-shaped tensors are stacked.

    Raises:
        LengthError: If there is no example, or a field's tensors differ on an axis other than the
            first.
        KeyError: If an example lacks a key that the first one has.
    """

    _fields: dict[str, Any]
    if not TYPE_CHECKING:
        # No field, but `dataclasses.replace` hands this property to the constructor.
        _replaced: InitVar[PaddedBatch]

    def __init__(
        self,
        examples: Sequence[Mapping[str, Any]] = (),
        padded_keys: Collection[str] | None = None,
        device_prep_keys: Collection[str] | None = None,
        padding_func: PaddingFunction = batch_pad_right,
        padding_kwargs: Mapping[str, Any] | None = None,
        per_key_padding_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
        apply_default_convert: bool = True,
        nonpadded_stack: bool = True,
        *,
        _fields: dict[str, Any] | None = None,
        _replaced: PaddedBatch | None = None,
    ) -> None:
        if _replaced is not None:
            vars(self).update(vars(_replaced), _fields=dict(_fields or {}))
            return
        columns = _columns(examples)
        fields: dict[str, Any] = {}
        for key, values in columns.items():
            if apply_default_convert:
                values = default_convert(values)
            has_steps = isinstance(values[0], Tensor) and values[0].ndim > 0
            if has_steps if padded_keys is None else key in padded_keys:
                options = (per_key_padding_kwargs or {}).get(key, padding_kwargs or {})
                fields[key] = _pad(key, values, padding_func, options, columns.get("id"))
            else:
                fields[key] = _stack(key, values) if nonpadded_stack else values
        self._fill(fields, len(examples), False, device_prep_keys)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any], is_filler: bool = False) -> PaddedBatch:
        """Wrap fields that are collated already: `PaddedData`, tensors and lists.

        Args:
            fields: By name, values with one entry for each example.
            is_filler: Whether the batch only keeps a rank in step.

        Returns:
            The batch.

        Raises:
            LengthError: If the fields have different numbers of entries.
        """
        sizes = {
            key: len(value.data if isinstance(value, PaddedData) else value)
            for key, value in fields.items()
        }
        if len(set(sizes.values())) != 1:
            raise LengthError(f"Every field needs one entry for each example, but got {sizes}.")
        batch = object.__new__(cls)
        batch._fill(dict(fields), next(iter(sizes.values())), is_filler, None)
        return batch

    def _fill(
        self, fields: dict[str, Any], size: int, is_filler: bool, moved: Collection[str] | None
    ) -> None:
        self._fields = fields
        self._size = size
        self._moved = None if moved is None else frozenset(moved)
        self.is_filler = is_filler or any(getattr(f, "is_filler", False) for f in fields.values())

    @property
    def _replaced(self) -> PaddedBatch:
        return self

    @property
    def is_filler(self) -> bool:
        """True for a stand-in batch that only keeps a rank in step. Give it weight zero."""
        return self._is_filler

    @is_filler.setter
    def is_filler(self, is_filler: bool) -> None:
        self._is_filler = is_filler
        for key, value in self._fields.items():
            if isinstance(value, PaddedData):
                self._fields[key] = value._as_filler(is_filler)

    @property
    def batchsize(self) -> int:
        """The number of examples."""
        return self._size

    def as_dict(self) -> dict[str, Any]:
        """The fields by name, in order."""
        return dict(self._fields)

    def at_position(self, position: int) -> Any:
        """The field (not the example) at this position."""
        return list(self._fields.values())[position.__index__()]

    def to(self, *args: Any, **kwargs: Any) -> PaddedBatch:
        """Move or cast in place, as `Tensor.to` does. Integers and lengths are never cast."""
        return self._map_tensors(lambda tensor: move(tensor, *args, **kwargs))

    def pin_memory(self) -> PaddedBatch:
        """Pin the tensors, in place."""
        return self._map_tensors(lambda tensor: tensor.pin_memory())

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> PaddedBatch:
        for key, value in self._fields.items():
            if _holds_tensors(value) if self._moved is None else key in self._moved:
                self._fields[key] = _on_tensors(value, function)
        return self

    def __getattr__(self, name: str) -> Any:
        # Unpickling asks for attributes before there are any fields.
        if name.startswith("__") or name == "_fields":
            raise AttributeError(name)
        if name not in self._fields:
            raise AttributeError(self._no_field(name))
        return self._fields[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "is_filler" and name in self.__dict__.get("_fields", ()):
            self._fields[name] = value
        else:
            object.__setattr__(self, name, value)

    def __getitem__(self, key: str) -> Any:
        if key not in self._fields:
            raise KeyError(self._no_field(key))
        return self._fields[key]

    def _no_field(self, key: object) -> str:
        return f"The batch has no field {key!r}; it has {', '.join(map(str, self._fields))}."

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fields.values())

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"PaddedBatch({self._size} examples: {', '.join(map(str, self._fields))})"

    def _repr_html_(self) -> str:
        return batch_html(self._fields, self._size, self.is_filler)


@dataclass(frozen=True)
class _Structure:
    """A batch without its fields' values, as a pytree's context."""

    keys: tuple[str, ...]
    size: int
    is_filler: bool
    attributes: dict[str, Any] = field(compare=False, repr=False)


def _flatten(batch: PaddedBatch) -> tuple[list[Any], _Structure]:
    own = {name: value for name, value in vars(batch).items() if name != "_fields"}
    return list(batch), _Structure(tuple(batch._fields), len(batch), batch.is_filler, own)


def _flatten_with_keys(batch: PaddedBatch) -> tuple[list[tuple[Any, Any]], _Structure]:
    keyed: list[Any] = [(pytree.MappingKey(key), value) for key, value in batch._fields.items()]
    return keyed, _flatten(batch)[1]


def _unflatten(values: Iterable[Any], structure: _Structure) -> PaddedBatch:
    batch = object.__new__(PaddedBatch)
    vars(batch).update(structure.attributes, _fields=dict(zip(structure.keys, values, strict=True)))
    return batch


pytree.register_pytree_node(
    PaddedBatch, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys
)


def _columns(examples: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    if len(examples) == 0:
        raise LengthError("PaddedBatch needs at least one example, but got an empty list.")
    for item, example in enumerate(examples):
        if not isinstance(example, Mapping):
            raise TypeError(
                f"PaddedBatch takes a list of dictionaries, but example {item} is a "
                f"{type(example).__name__}. Have the dataset return {{'wav': ..., ...}}."
            )
        if missing := [key for key in examples[0] if key not in example]:
            raise KeyError(f"Example {item} lacks {missing}, which the first example has.")
        if extra := [key for key in example if key not in examples[0]]:
            warnings.warn(f"Leaving out {extra}, which the first example lacks.", stacklevel=3)
    return {key: [example[key] for example in examples] for key in examples[0]}


def _pad(
    key: str,
    values: list[Any],
    function: PaddingFunction,
    options: Mapping[str, Any],
    ids: Sequence[object] | None,
) -> PaddedData:
    values = [
        torch.as_tensor(value, dtype=None if len(value) else torch.int64)
        if isinstance(value, list | tuple | np.ndarray)
        else value
        for value in values
    ]
    try:
        data, lengths = function(values, **options)
        return PaddedData(data, lengths, ids=ids)
    except LengthError as error:
        raise LengthError(f"Field {key!r}: {error}") from None


def _stack(key: str, values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biufc":
        values = [torch.as_tensor(value) for value in values]
    if isinstance(values[0], Tensor):
        same = all(isinstance(each, Tensor) and each.shape == values[0].shape for each in values)
        return torch.stack(values) if same else values
    if not isinstance(first, int | float):
        return values
    for item, value in enumerate(values):
        if value is None or isinstance(value, str):
            raise TypeError(f"Field {key!r} holds numbers, but example {item} has {value!r}.")
    if any(isinstance(value, float) for value in values):
        return torch.tensor(values, dtype=torch.float64)
    return default_collate(values)


def _holds_tensors(value: Any) -> bool:
    """As in SpeechBrain, tensors nested in each example's own list or dictionary do not count."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Tensor | PaddedData)


def _on_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, PaddedData):
        return value.with_data(function(value.data))
    if isinstance(value, list):
        return [_on_tensors(entry, function) for entry in value]
    if isinstance(value, dict):
        return {key: _on_tensors(entry, function) for key, entry in value.items()}
    return value
