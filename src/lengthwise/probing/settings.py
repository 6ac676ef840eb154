"""Noticing that a module's strides, pads or submodules changed after it was probed."""

import operator
from collections import Counter
from typing import Any

from lengthwise.probing.reachable import modules_within

# A step counter looks like a setting. One that changed this often to no effect is left alone.
_IDLE_CHANGES = 2
_PLAIN = (int, bool, str, type(None))


class Settings:
    """The whole numbers, flags, words and submodules that a stage has now."""

    def __init__(self, stage: object) -> None:
        self._stage = stage
        self._idle: Counter[tuple[int, str]] = Counter()
        self._latest: list[tuple[int, str]] = []
        self._read()

    def _read(self) -> None:
        modules = modules_within(self._stage)
        self._places = [
            (module, name)
            for module in modules
            for name, value in [*vars(module).items()]
            if _is_setting(name, value) and self._idle[id(module), name] < _IDLE_CHANGES
        ]
        self._owners = [vars(module) for module, _ in self._places]
        self._names = [name for _, name in self._places]
        self._values = list(map(dict.get, self._owners, self._names))
        self._children = [
            m._modules for m in modules if isinstance(m._modules, dict) and m._modules
        ]
        self._structure = self._present_structure()

    def _present_structure(self) -> list[Any]:
        return [child for table in self._children for child in table.values()]

    def changed(self) -> bool:
        """Whether any of them differs from what it was when this was last asked."""
        values = list(map(dict.get, self._owners, self._names))
        same_structure = self._present_structure() == self._structure
        if same_structure and all(map(operator.is_, values, self._values)):
            return False
        changed = [
            (module, name)
            for (module, name), old, new in zip(self._places, self._values, values, strict=True)
            if not (_is_setting(name, new) and old == new)
        ]
        self._latest = [(id(m), n) for m, n in changed if n not in getattr(m, "__constants__", ())]
        self._read()
        return bool(changed) or not same_structure

    def had_no_effect(self) -> None:
        """Note that probing found the same after the latest change."""
        self._idle.update(self._latest)
        self._latest = []
        self._read()


def _is_setting(name: str, value: object) -> bool:
    if name in ("training", "_compiled_call_impl", "_is_full_backward_hook"):
        return False
    entries = value if type(value) is tuple else (value,)
    return name == "scale_factor" or all(type(each) in _PLAIN for each in entries)
