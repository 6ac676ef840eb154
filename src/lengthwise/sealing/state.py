"""What a sealed module has found out so far."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData
from lengthwise.padded.clock import SET_A_CLOCK
from lengthwise.probing.arguments import BoundSequence, call_signature
from lengthwise.probing.binding import as_long, find_ties
from lengthwise.probing.conventions import describe
from lengthwise.probing.reachable import modules_within
from lengthwise.probing.settings import Settings
from lengthwise.sealing.checked import CheckedProgram
from lengthwise.torch_private import buffer_table, parameter_table

_MOST_VALUES = 4
_tokens = itertools.count()


class SealState:
    """The programs found so far. They refer to the original's submodules, so a copy starts anew.

    Attributes:
        tokens: By whether it is training, a name that changes when a new program has run.
            Compiled code finds its module by it, and is compiled again when it changes.
        places: Where the submodules hold their weights, buffers and other tensors.
    """

    owners: ClassVar["weakref.WeakValueDictionary[str, Any]"] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self.by_signature: dict[Hashable, CheckedProgram] = {}
        self.outdated: dict[Hashable, CheckedProgram] = {}
        self.latest: CheckedProgram | None = None
        self.settings: Settings | None = None
        self.batches = 0
        self.has_new_weights = False
        self.announced: set[str | None] = set()
        # By a call's structure, and by which of its arguments were as long as the first.
        self._ties: dict[Hashable, dict[Hashable, dict[str, int]]] = defaultdict(dict)
        self.tokens = {False: "", True: ""}
        self.places: list[tuple[dict[str, Any], str]] = []
        self.graphs: list[object] = []
        self._numbers: dict[str, set[float]] = defaultdict(set)

    def __reduce__(self) -> tuple[Any, ...]:
        return SealState, ()

    def signature(self, padded: PaddedData) -> Hashable:
        """The key of the program for this input. Numbers that keep changing are left out of it."""
        structure, numbers = call_signature(padded)
        for path, number in numbers.items():
            if len(self._numbers[path]) <= _MOST_VALUES:
                self._numbers[path].add(number)
        return structure, *[
            (path, number if len(self._numbers[path]) <= _MOST_VALUES else None)
            for path, number in numbers.items()
        ]

    def ties_for(self, module: nn.Module, padded: BoundSequence) -> dict[str, int]:
        """The arguments to cut with the leading sequence. A traced call gets the latest."""
        known = self._ties[call_signature(padded)[0]]
        if torch.compiler.is_compiling():
            return next(reversed(known.values()), {})
        alike = as_long(padded)
        for name in {name for ties in known.values() for name in ties} - alike.keys():
            if isinstance(padded.arguments.values[name], PaddedData):
                raise LengthError(
                    f"{describe(module)} needs `{name}` to be as long as `{padded.name}` in each "
                    "utterance, and in this batch it is not. Cut or pad the two to the same counts."
                )
        ties = known.pop(key := tuple(alike.items()), None)
        known[key] = find_ties(module, padded) if ties is None else ties
        return known[key]

    def refresh(self, module: nn.Module) -> None:
        """Set the programs aside if the module's settings or submodules have changed."""
        self.settings = self.settings or Settings(module)
        if self.settings.changed() and self.by_signature:
            self.outdated, self.by_signature = self.by_signature, {}

    def grid(self, given: Tensor, counts: Tensor) -> tuple[float, float]:
        """Where the result of a compiled call lies, in steps of its first sequence."""
        if self.latest is None or self.latest.program.source:
            raise LengthError(
                "The times are not known: compiled, a sealed module has them only for a result "
                f"that follows its first sequence. {SET_A_CLOCK}"
            )
        return self.latest.program.output.placement.grid(given, counts)

    def is_steady(self) -> bool:
        """False if step counters or random generators may send the module down another path."""
        has_steps = any(len(seen) > _MOST_VALUES for seen in self._numbers.values())
        return self.settings is not None and not (self.settings.has_state or has_steps)

    def offer(self, sealed: Any) -> None:
        """Let the compiler know that a program has run in the present mode for the first time."""
        token = self.tokens[sealed.original.training] = f"sealed {next(_tokens)}"
        self.owners[token] = sealed
        modules = modules_within(sealed.original)
        tables = [t for m in modules for t in (parameter_table(m), buffer_table(m), vars(m))]
        self.places = [
            (table, name)
            for table in tables
            if isinstance(table, dict)
            for name, value in table.items()
            # What a hook computes from the weights is computed again in the graph.
            if isinstance(value, Tensor) and value.grad_fn is None
        ]
