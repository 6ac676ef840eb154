"""Noticing that a module's strides, pads or submodules changed after it was probed."""

import dataclasses
import operator
from collections import Counter
from itertools import chain
from typing import Any

from torch import nn

from lengthwise.probing.hooks import hook_numbers
from lengthwise.probing.nested import is_column, leaves
from lengthwise.probing.reachable import modules_within
from lengthwise.probing.state import own_generators
from lengthwise.torch_private import BOOKKEEPING, child_table

# A step counter looks like a setting. One is ignored once it has changed this often to no effect.
_IDLE_CHANGES = 2
_PLAIN = (int, float, bool, str, type(None))
_HOOKS = (0, "hooks")
# No setting of these moves a frame, and they are most of a model's modules.
_POINTWISE = nn.Linear, nn.Dropout, nn.ReLU, nn.GELU, nn.SiLU


class Settings:
    """The numbers, flags, words and submodules of a stage and its configs, and `hooks` if asked.

    With `containers`, also its lists and dictionaries of such values.

    Attributes:
        has_state: Whether it has step counters or random generators of its own.
    """

    def __init__(self, stage: object, hooks: bool = False, containers: bool = False) -> None:
        self._stage, self._has_hooks, self._has_containers = stage, hooks, containers
        self._idle: Counter[tuple[int, str]] = Counter()
        self._latest: list[tuple[int, str]] = []
        self._read()

    def _read(self) -> None:
        self._within = modules_within(self._stage)
        idle = (nn.Linear,) if self._has_containers else _POINTWISE
        modules = [each for each in self._within if type(each) not in idle]
        attributes = [each for module in modules for each in [*vars(module).items()]]
        configs = {id(value): value for name, value in attributes if _is_config(name, value)}
        self._places = [
            (owner, name)
            for owner in [*modules, *configs.values()]
            for name, value in [*vars(owner).items()]
            if _is_setting(name, value) and self._idle[id(owner), name] < _IDLE_CHANGES
        ]
        self._owners = [vars(owner) for owner, _ in self._places]
        self._names = [name for _, name in self._places]
        self._values = list(map(dict.get, self._owners, self._names))
        self._lists = [each for each in self._values if type(each) is list]
        self._lists += [each for _, each in attributes if self._has_containers and _is_table(each)]
        self._texts = list(map(repr, self._values))
        self._children = [each for each in map(child_table, modules) if isinstance(each, dict)]
        self._structure, self._contents = self._present_structure(), repr(self._lists)
        self._hooks = self._present_hooks()
        self.has_state = bool(self._idle.keys() - {_HOOKS} or own_generators(modules))

    def _present_structure(self) -> list[Any]:
        return [*chain.from_iterable(map(dict.values, filter(None, self._children)))]

    def _present_hooks(self) -> list[int]:
        is_watched = self._has_hooks and self._idle[_HOOKS] < _IDLE_CHANGES
        return hook_numbers(self._within) if is_watched else []

    def changed(self) -> bool:
        """Whether any of them differs from what it was when this was last asked."""
        values = list(map(dict.get, self._owners, self._names))
        same_structure = self._present_structure() == self._structure
        same_values = all(map(operator.is_, values, self._values))
        new_hooks = self._present_hooks() != self._hooks
        if same_structure and same_values and not new_hooks and repr(self._lists) == self._contents:
            return False
        changed = [
            (owner, name)
            for (owner, name), old, new in zip(self._places, self._texts, values, strict=True)
            if not (_is_setting(name, new) and old == repr(new))
        ]
        counters = [(owner, name) for owner, name in changed if not _is_declared(owner, name)]
        self._latest = [(id(owner), name) for owner, name in counters] + [_HOOKS] * new_hooks
        is_edited = self._has_containers and repr(self._lists) != self._contents
        self._read()
        return bool(changed) or is_edited or new_hooks or not same_structure

    def had_no_effect(self) -> None:
        """Note that probing found the same after the latest change."""
        self._idle.update(self._latest)
        self._latest = []
        self._read()


def _is_declared(owner: object, name: str) -> bool:
    """Whether torch declares it a constant, as for strides. A dropout rate may change anyway."""
    is_rate = isinstance(vars(owner).get(name), float) and name != "scale_factor"
    return name in getattr(type(owner), "__constants__", ()) and not is_rate


def _is_config(name: str, value: object) -> bool:
    is_named = name.strip("_") in ("config", "cfg") or dataclasses.is_dataclass(value)
    return is_named and isinstance(getattr(value, "__dict__", None), dict)


def _is_table(value: Any) -> bool:
    is_container = type(value) in (list, dict) and len(value) > 0
    return is_container and all(
        type(each) in _PLAIN or is_column(each) for _, each in leaves(value)
    )


def _is_setting(name: str, value: Any) -> bool:
    if name in ("training", "_is_hf_initialized", *BOOKKEEPING):
        return False
    if type(value) is list:  # of sizes, and not a log or a vocabulary
        return bool(value) and all(type(each) is int for each in value)
    return all(type(each) in _PLAIN for each in (value if type(value) is tuple else (value,)))
