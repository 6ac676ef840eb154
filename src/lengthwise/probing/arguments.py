"""Carrying a call's further arguments along with its first sequence.

Probes, audits and seals pass one `PaddedData` around. Where a module takes more, that is a
`BoundSequence`, and choosing some of its utterances chooses them in the other arguments too.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from lengthwise.padded import PaddedData
from lengthwise.probing.conventions import Convention, Stage, signature_of
from lengthwise.probing.nested import is_dense, leaves, map_leaves


@dataclass(frozen=True)
class Arguments:
    """All arguments of one call on a batch, but for the lengths, which are made from the counts.

    Attributes:
        values: By name, or by position where there is no name. A sequence is a `PaddedData`, a
            tensor with the batch's size first has a row for each utterance, and the rest is shared.
        positional: The names that are passed by position, as far as none is missing.
        conventions: How each sequence is handed its lengths. The first is the leading sequence.
        tied: By name, the time axis of what has to be exactly as long as the leading sequence.
        method: The method that is called in place of the stage itself.
    """

    values: dict[str, Any]
    positional: tuple[str, ...]
    conventions: dict[str, Convention]
    tied: dict[str, int] = field(default_factory=dict)
    method: str | None = None

    @property
    def leader(self) -> str:
        return next(iter(self.conventions))

    def of(self, name: str | None = None) -> BoundSequence:
        """One of the sequences, by default the leading one, bound to the other arguments."""
        name = name or self.leader
        padded = object.__new__(BoundSequence)
        vars(padded).update(vars(self.values[name]), arguments=self, name=name)
        return padded

    def with_values(self, values: dict[str, Any]) -> Arguments:
        return replace(self, values={**self.values, **values})

    def select(self, rows: Sequence[int], extra: int = 0, detach: bool = True) -> Arguments:
        """These utterances. One alone has no padding; several have the batch's, and `extra`."""
        size = len(self.values[self.leader].data)

        def take(path: str, leaf: Any) -> Any:
            if isinstance(leaf, PaddedData):
                counts, axis = leaf.host_counts[list(rows)], leaf.time_dim
                spare = leaf.width - int(leaf.host_counts.max()) + extra
                more = int(counts.max()) + spare * (len(set(rows)) > 1) - leaf.width
                data = _lengthened(take(path, leaf.data), axis, more)
                return PaddedData.from_counts(data, counts, axis)
            if type(leaf) in (dict, list, set):  # a trial must not write to the caller's own
                return leaf.copy()
            if not is_dense(leaf):
                return leaf
            leaf = leaf.detach() if detach else leaf
            return leaf[list(rows)] if leaf.ndim and len(leaf) == size else leaf.clone()

        return replace(self, values=map_leaves(take, self.values))

    def handed(self, conventions: dict[str, Convention]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments, with `conventions` in place of the usual ones."""
        values = dict(self.values)
        for name, axis in self.tied.items():
            values[name] = _fitted(values[name], axis, values[self.leader])
        for name, convention in {**self.conventions, **conventions}.items():
            padded = values[name]
            values[name] = padded if convention.kind == "padded" else padded.data
            if convention.argument is not None:
                values[convention.argument] = convention.lengths(padded)
        names = list(takewhile(values.__contains__, self.positional))
        return tuple([values.pop(name) for name in names]), values


class BoundSequence(PaddedData):
    """The sequence called `name` among some `arguments`, which it carries along."""

    arguments: Arguments
    name: str

    def with_data(self, data: Tensor, **changes: Any) -> PaddedData:
        return rebind(super().with_data(data, **changes), self)


@dataclass(frozen=True)
class BoundConvention(Convention):
    """The convention of a `BoundSequence`. A probe gets the other arguments of `example`."""

    example: BoundSequence | None = field(default=None, compare=False, repr=False)

    def call(self, stage: Stage, padded: PaddedData, batch_dim: int = 0) -> Any:
        args, kwargs = self.arguments(padded := self.with_other_arguments(padded))
        return callee(stage, padded)(*args, **kwargs)

    def arguments(
        self, padded: PaddedData, batch_dim: int = 0
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        padded = self.with_other_arguments(padded)
        assert isinstance(padded, BoundSequence)
        return padded.arguments.handed({padded.name: self})

    def with_other_arguments(self, padded: PaddedData) -> PaddedData:
        if isinstance(padded, BoundSequence) or self.example is None:
            return padded
        return rebind(padded, self.example, [0] * len(padded.data))


def convention_for(padded: PaddedData, alone: Convention) -> Convention:
    """The convention of a sequence among other arguments, or `alone` if there are none."""
    if not isinstance(padded, BoundSequence):
        return alone
    convention, longest = (
        padded.arguments.conventions[padded.name],
        int(padded.host_counts.argmax()),
    )
    return BoundConvention(
        convention.kind,
        convention.argument,
        convention.form,
        padded.arguments.select([longest]).of(padded.name),
    )


def rebind(
    new: PaddedData, old: PaddedData, rows: Sequence[int] | None = None, detach: bool = True
) -> PaddedData:
    """`new` in the place of `old`, bound to those `rows` of its other arguments."""
    if not isinstance(old, BoundSequence):
        return new
    arguments = old.arguments
    if rows is not None:
        arguments = arguments.select(rows, max(new.width - old.width, 0), detach)
    return arguments.with_values({old.name: unbound(new)}).of(old.name)


def unbound(padded: PaddedData) -> PaddedData:
    return padded.arguments.values[padded.name] if isinstance(padded, BoundSequence) else padded


def sequences(padded: PaddedData) -> list[PaddedData]:
    """Each sequence of the call that has counts of its own, the leading one first."""
    if not isinstance(padded, BoundSequence):
        return [padded]
    arguments = padded.arguments
    return [arguments.of(name) for name in arguments.conventions if name not in arguments.tied]


def leading(padded: PaddedData) -> PaddedData:
    return padded.arguments.of() if isinstance(padded, BoundSequence) else padded


def map_sequences(change: Any, padded: PaddedData) -> PaddedData:
    """The call with a change made to each of its sequences."""
    if not isinstance(padded, BoundSequence):
        return change(padded)
    arguments = padded.arguments
    changed = {name: change(arguments.values[name]) for name in arguments.conventions}
    return arguments.with_values(changed).of(padded.name)


def call_signature(padded: PaddedData) -> tuple[tuple[Hashable, ...], dict[str, float]]:
    """All that probing depends on: the call's structure and, by path, its plain numbers."""
    if not isinstance(padded, BoundSequence):
        return signature_of(padded), {}
    arguments, size = padded.arguments, padded.data.shape[0]
    parts: list[Any] = [arguments.method, *arguments.conventions.items(), *arguments.tied.items()]
    numbers = {}
    for path, leaf in leaves(arguments.values):
        if isinstance(leaf, PaddedData):
            parts.append((path, signature_of(leaf)))
        elif isinstance(leaf, Tensor):
            is_shared = not leaf.ndim or bool(leaf.shape[0] != size)
            parts.append((path, leaf.dtype, leaf.ndim, is_shared))
        elif type(leaf) in (int, float):
            numbers[path] = leaf
        else:
            parts.append((path, leaf if isinstance(leaf, bool | str) else type(leaf)))
    return tuple(parts), numbers


def values_of(padded: PaddedData) -> dict[str, Any]:
    """The arguments that it is bound to, by name."""
    return padded.arguments.values if isinstance(padded, BoundSequence) else {}


def method_of(padded: PaddedData) -> str | None:
    """The method whose whole result the caller wants; None if only the main output counts."""
    return padded.arguments.method if isinstance(padded, BoundSequence) else None


def callee(stage: Stage, padded: PaddedData) -> Stage:
    """The stage, or that method of it for which these are the arguments."""
    return getattr(stage, method) if (method := method_of(padded)) else stage


def _fitted(value: Tensor | PaddedData, axis: int, leader: PaddedData) -> Tensor | PaddedData:
    """Cut or zero-padded to the leader's width, and with its counts."""
    data = value.data if isinstance(value, PaddedData) else value
    if data.shape[axis] != leader.width:
        data = _lengthened(data, axis, leader.width - data.shape[axis])
    return leader.with_data(data, time_dim=axis) if isinstance(value, PaddedData) else data


def _lengthened(data: Tensor, axis: int, more: int) -> Tensor:
    return pad(data, [0, 0] * (data.ndim - 1 - axis) + [0, more])
