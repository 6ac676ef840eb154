"""Telling which of a call's arguments are sequences, and which argument takes whose lengths."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData
from lengthwise.probing.arguments import Arguments, BoundSequence, convention_for, values_of
from lengthwise.probing.call import some_of
from lengthwise.probing.conventions import Convention, LengthsKind, Stage, describe, parameters_of
from lengthwise.probing.nested import leaves
from lengthwise.probing.reachable import is_sealed
from lengthwise.probing.sandbox import Sandbox

# By what follows a sequence's name, in order of preference. None leaves the kind open.
_ENDINGS: dict[str, LengthsKind | None] = {
    "lens|len|lengths?|counts": None,
    "key_padding_mask": "true_for_padding",
    "attention_mask": "attention_mask",
    "(pad_|padding_)?masks?": "mask",
}


def bind(
    stage: Stage,
    convention: Convention,
    padded: PaddedData,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> PaddedData:
    """`padded` as a `BoundSequence` with the other arguments. Lengths are made from its counts."""
    if not args and not kwargs:
        return padded
    parameters = {each.name: each for each in parameters_of(stage)}
    order = positional_names(parameters.values(), 2 + 2 * len(args))
    if convention.argument is None and convention.kind not in ("tensor", "padded"):
        convention = replace(convention, argument=order[1])
    values: dict[str, Any] = {order[0]: padded}
    conventions, free = {order[0]: convention}, iter(order[1:])

    def add(name: str, value: Any) -> None:
        values[name] = value
        if isinstance(value, PaddedData):
            conventions[name] = argument_convention(stage, name, parameters, convention)
            if (
                conventions[name].argument
                and conventions[name].argument == conventions[order[0]].argument
            ):
                conventions[order[0]] = argument_convention(stage, order[0], parameters, convention)

    for value in args:
        taken = {own.argument for own in conventions.values()}
        add(next(name for name in free if name not in taken), value)
    last = max(order.index(name) for name in (*values, convention.argument) if name in order)
    for name, value in kwargs.items():
        if name in values:
            raise TypeError(f"{describe(stage)} got two values for `{name}`.")
        add(name, value)
    for own in conventions.values():  # they are made anew from the counts
        values.pop(own.argument or "", None)
    if is_sealed(stage):
        conventions |= {
            name: Convention("padded") for name in conventions if conventions[name].kind == "tensor"
        }
    arguments = Arguments(values, tuple(order[: last + 1]), conventions)
    require_rows(arguments, describe(stage))
    return arguments.of()


def as_long(padded: PaddedData) -> dict[str, int]:
    """By name, the time axis of each other argument that is as long as the leading sequence."""
    alike = {}
    for name, value in values_of(padded).items():
        if isinstance(value, PaddedData):
            is_other = isinstance(padded, BoundSequence) and name != padded.name
            if is_other and value.host_counts.equal(padded.host_counts):
                alike[name] = value.time_dim
        elif isinstance(value, Tensor) and value.ndim and len(value) == len(padded.data):
            axes = [axis for axis in range(1, value.ndim) if value.shape[axis] == padded.width]
            if axes:
                alike[name] = padded.time_dim if padded.time_dim in axes else axes[-1]
    return alike


def find_ties(stage: Stage, padded: PaddedData) -> dict[str, int]:
    """Those of `as_long` that are to be cut with the leading sequence.

    A clean signal, frame labels or a pitch track follow the same time axis. An enrolment or an
    embedding may be equally long by chance, so the stage is tried with and without cutting each.
    """
    if not (alike := as_long(padded)) or padded.width < 2:
        return {}
    rows, count = [int(padded.host_counts.argmax())] * 2, padded.width * 3 // 4
    shorter = some_of(padded, rows, [count] * 2, count)

    def is_enough(names: Collection[str]) -> bool:
        return runs(stage, with_ties(shorter, {name: alike[name] for name in names}))

    if not is_enough(alike):
        return {}
    signals = [
        n for n, v in values_of(padded).items() if isinstance(v, Tensor) and v.is_floating_point()
    ]
    return {
        name: axis
        for name, axis in alike.items()
        if name in signals or not is_enough(alike.keys() - {name})
    }


def with_ties(padded: PaddedData, ties: dict[str, int]) -> PaddedData:
    if not ties or not isinstance(padded, BoundSequence):
        return padded
    return replace(padded.arguments, tied=ties).of()


def runs(stage: Stage, padded: PaddedData) -> bool:
    """Whether a call with further arguments can be made."""
    own = convention_for(padded, Convention("tensor"))
    own = own.without_lengths() if own.kind == "mask" else own
    with Sandbox(stage, padded.data.device) as box:
        box.judge_hooks(partial(own.call, stage, padded))
        try:
            box.run(partial(own.call, stage, padded))
        except Exception:
            return False
    return True


def positional_names(parameters: Collection[inspect.Parameter], least: int) -> list[str]:
    """The names of the positional parameters, and numbers for those that have none."""
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [*names, *map(str, range(len(names), least))]


def partner(name: str, among: Collection[str]) -> tuple[str, LengthsKind | None] | None:
    """The argument that is named after this sequence, as `target_lengths` is after `targets`."""
    for ending, kind in _ENDINGS.items():
        for other in among:
            match = re.fullmatch(f"(.+?)_?({ending})", other)
            if match and other != name and name.startswith(match[1]):
                return other, kind
    return None


def is_lengths_name(name: str) -> bool:
    return any(re.fullmatch(f"(.*_|.)?({ending})", name) for ending in _ENDINGS)


def takes_padded(parameter: inspect.Parameter | None) -> bool:
    return parameter is not None and "PaddedData" in str(parameter.annotation)


def argument_convention(
    stage: Stage, name: str, parameters: dict[str, inspect.Parameter], first: Convention
) -> Convention:
    if takes_padded(parameters.get(name)):
        return Convention("padded")
    argument, kind = partner(name, parameters) or (None, "tensor")
    kind = kind or (first.kind if first.kind in ("relative", "counts") else None)
    if kind not in (None, "mask"):
        return Convention(kind or "tensor", argument)
    if parameters[str(argument)].default is None:
        return Convention("tensor")
    raise LengthError(
        f"{describe(stage)} takes `{argument}` for `{name}`, and what it means by that is not "
        "known. Wrap it in a function that takes a PaddedData for each sequence."
    )


def require_rows(arguments: Arguments, receiver: str, scalars: bool = False) -> None:
    """Refuse an argument that can be neither split by utterance nor shared."""
    size = arguments.values[arguments.leader].data.shape[0]
    for path, leaf in leaves(arguments.values):
        if isinstance(leaf, PaddedData) and leaf.data.shape[0] != size:
            raise LengthError(
                f"{receiver} got {len(leaf.data)} utterances as `{path}` and {size} as "
                f"`{arguments.leader}`. Every sequence needs a row for each utterance."
            )
        if isinstance(leaf, Tensor) and not (leaf.shape[0] in (size, 1) if leaf.ndim else scalars):
            raise LengthError(
                f"{receiver} got a tensor of shape {tuple(leaf.shape)} as `{path}`, for {size} "
                "utterances. Give it the batch as its first axis or, to share it, a first axis of "
                "size 1."
            )
        if type(leaf).__name__.endswith("Cache"):
            raise LengthError(
                f"{receiver} got a {type(leaf).__name__} as `{path}`, which cannot be split by "
                "utterance. Decode one utterance at a time."
            )
