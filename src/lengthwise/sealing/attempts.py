"""What a sealed module has found out so far."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, ClassVar

from torch import nn

from lengthwise.padded import PaddedData
from lengthwise.probing.arguments import outline
from lengthwise.probing.reachable import modules_within
from lengthwise.probing.settings import Settings
from lengthwise.sealing.checked import CheckedProgram

_MOST_VALUES = 4
_tokens = itertools.count()


class Attempts:
    """The programs found so far. They refer to the original's submodules, so a copy starts anew.

    Attributes:
        tokens: By whether it is training, a name that changes when a new program has run.
            Compiled code finds its module by it, and is compiled again when it changes.
        tables: The weights and buffers of every submodule, for compiled code.
    """

    owners: ClassVar["weakref.WeakValueDictionary[str, Any]"] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.by_layout: dict[Hashable, CheckedProgram] = {}
        self.outdated: dict[Hashable, CheckedProgram] = {}
        self.latest: CheckedProgram | None = None
        self.settings: Settings | None = None
        self.batches = 0
        self.has_new_weights = False
        self.announced: set[str | None] = set()
        self.ties: dict[Hashable, dict[str, int]] = {}
        self.tokens = {False: "", True: ""}
        self.tables: list[dict[str, Any]] = []
        self.graphs: list[object] = []
        self._numbers: dict[str, set[float]] = defaultdict(set)

    def __reduce__(self) -> tuple[Any, ...]:
        return Attempts, ()

    def layout(self, padded: PaddedData) -> Hashable:
        """What a program is for. A number that keeps changing is a step or a rate, and no part."""
        structure, numbers = outline(padded)
        for path, number in numbers.items():
            if len(self._numbers[path]) <= _MOST_VALUES:
                self._numbers[path].add(number)
        return structure, *[
            (path, number if len(self._numbers[path]) <= _MOST_VALUES else None)
            for path, number in numbers.items()
        ]

    def refresh(self, module: nn.Module) -> None:
        """Set the programs aside if the module's settings or submodules have changed."""
        self.settings = self.settings or Settings(module)
        if self.settings.changed() and self.by_layout:
            self.outdated, self.by_layout = self.by_layout, {}

    def is_steady(self) -> bool:
        """False if the module has step counters or generators, by which any part may decide."""
        return self.settings is not None and not self.settings.has_state

    def offer(self, sealed: Any) -> None:
        """Let the compiler know that a program has run in the present mode for the first time."""
        token = self.tokens[sealed.original.training] = f"sealed {next(_tokens)}"
        self.owners[token] = sealed
        tables = [t for m in modules_within(sealed.original) for t in (m._parameters, m._buffers)]
        self.tables = [table for table in tables if isinstance(table, dict) and table]
