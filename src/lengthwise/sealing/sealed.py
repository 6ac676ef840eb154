"""The module that `seal` returns."""

import warnings
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lengthwise.errors import ConfigError, LengthError, SealError
from lengthwise.nn.functional import is_recomputing
from lengthwise.padded import PaddedData
from lengthwise.padded.data import require_padded
from lengthwise.probing.arguments import Accompanied, outline
from lengthwise.probing.binding import bind, find_ties, require_ties, with_ties
from lengthwise.probing.conventions import Convention, Function, Stage, describe, unwrap
from lengthwise.probing.observers import observed_call
from lengthwise.probing.settings import Settings
from lengthwise.probing.threads import in_sandbox, inside_seal, serving
from lengthwise.sealing.checked import CheckedProgram
from lengthwise.sealing.program import Program
from lengthwise.sealing.results import Result

CHECK_EVERY = 100
_MOST_VALUES = 4


class _Attempts:
    """The programs found so far. They refer to the original's submodules, so a copy starts anew."""

    def __init__(self) -> None:
        self.by_layout: dict[Hashable, CheckedProgram] = {}
        self.latest: CheckedProgram | None = None
        self.settings: Settings | None = None
        self.batches = 0
        self.has_new_weights = False
        self.announced: set[str | None] = set()
        self.ties: dict[Hashable, dict[str, int]] = {}
        self._numbers: dict[str, set[float]] = defaultdict(set)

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

    def __reduce__(self) -> tuple[Any, ...]:
        return _Attempts, ()


class Sealed(nn.Module):
    """Runs a module with repairs. It has the module's children, parameters and `state_dict`."""

    ignores_padding = True
    original: nn.Module
    _fallback = True
    _check_every: int | None = CHECK_EVERY

    def __init__(self, module: nn.Module, convention: Convention) -> None:
        super().__init__()
        # The original stays out of these tables, so that no key gains a prefix.
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[table] = vars(module)[table]
        vars(self)["original"] = module
        self.training = module.training
        self._convention = convention
        self._attempts = _Attempts()

    @property
    def repairs(self) -> dict[str, str]:
        """By dotted name, each submodule's rung: "untouched", "masked" or "alone".

        The module's own code has the empty name. Before the first batch there is no entry.
        """
        program = self._attempts.latest and self._attempts.latest.program
        return {path: program.rung(path) for path in sorted(program.modules)} if program else {}

    def forward(self, padded: PaddedData, *args: Any, **kwargs: Any) -> Any:
        """The module's main output with exact counts; a plain tensor if it pools time away."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run)(padded, *args, **kwargs)
        return observed_call(self, self._run, (padded, *args), kwargs)

    def _bound(self, padded: PaddedData, args: Any, kwargs: Any) -> PaddedData:
        padded = require_padded(padded, "A sealed module")
        padded = bind(self.original, self._convention, padded, args, kwargs)
        if not isinstance(padded, Accompanied):
            return padded
        known, structure = self._attempts.ties, outline(padded)[0]
        if structure not in known:
            known[structure] = find_ties(self.original, padded)
        if not torch.compiler.is_compiling():
            require_ties(padded, known[structure], describe(self.original))
        return with_ties(padded, known[structure])

    def _answer(self, result: Result) -> Any:
        return result.main

    def _verify(self, example: PaddedData) -> None:
        """Find and check the repairs now, on this batch."""
        with serving(self), inside_seal():
            self._prepared(self._bound(example, (), {}))

    def _run(self, padded: PaddedData, /, *args: Any, **kwargs: Any) -> Any:
        known = self._attempts
        with serving(self), inside_seal():
            padded = self._bound(padded, args, kwargs)
            if is_recomputing() and (checked := known.by_layout.get(known.layout(padded))):
                return checked.program(padded)
            periodic = None
            if self._check_every and not in_sandbox():
                known.batches += 1
                turn, phase = divmod(known.batches, self._check_every)
                periodic = None if phase and not known.has_new_weights else turn
                known.has_new_weights = False
            while True:
                if result := self._prepared(padded, periodic).attempt(padded):
                    return self._answer(result)

    def _prepared(self, padded: PaddedData, periodic: int | None = None) -> CheckedProgram:
        known, layout, outdated = self._attempts, self._attempts.layout(padded), None
        if not len(padded.data):
            raise LengthError("A sealed module got a batch with no utterance.")
        if not known.latest and any(map(is_lazy, self.parameters())):
            raise SealError(f"{describe(self.original)} has lazy parameters. Run it once first.")
        settings = known.settings = known.settings or Settings(self.original)
        if settings.changed():
            outdated, known.by_layout = known.by_layout.get(layout), {}
        if (checked := known.by_layout.get(layout)) is None or not checked.has_same_hooks(padded):
            checked = CheckedProgram(self.original, self._convention, padded, known.latest)
            known.by_layout[layout] = checked
            if outdated and _outline(outdated.program) == _outline(checked.program):
                settings.had_no_effect()
        known.latest = checked
        checked.prepare(padded, periodic)
        self._announce(checked.program)
        return checked

    def _announce(self, program: Program) -> None:
        """Warn once of each fallback, or refuse it."""
        news: dict[str | None, str] = {}
        for path in program.alone_paths():
            problem = f"{program.title(path)} cannot be masked: {program.reasons[path]}."
            if not self._fallback:
                raise SealError(
                    f"In {describe(self.original)}, {problem} Allow fallback=True to run it on "
                    "each utterance alone, or have it take a PaddedData."
                )
            if path not in self._attempts.announced:
                sizes = [
                    sum(map(torch.numel, m.parameters())) for m in (program.modules[path], self)
                ]
                news[path] = (
                    f"{problem} It runs on each utterance alone, which is exact, but costs a call "
                    f"for each in place of one for the batch, for {sizes[0]:,} of {sizes[1]:,} "
                    "parameters."
                )
        if not (
            program.true_lengths or program.convention.kind == "relative" or "" in program.reasons
        ):
            news[None] = (
                "Its own use of lengths is not exact, so it is told that every step is real."
            )
        for key, text in news.items():
            if key not in self._attempts.announced and not in_sandbox():
                self._attempts.announced.add(key)
                warnings.warn(f"Sealed {describe(self.original)}: {text}", stacklevel=2)

    def train(self, mode: bool = True) -> "Sealed":
        self.original.train(mode)
        self.training = mode
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> "Sealed":
        self.original._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.original.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._attempts.has_new_weights = self._attempts.latest is not None
        self.original._load_from_state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return describe(self.original)


def _outline(program: Program) -> object:
    return repr(program.outputs), [plan.formulas for plan in program.plans], program.rungs


def require_interval(check_every: object) -> None:
    if check_every is not None and (not isinstance(check_every, int) or check_every < 0):
        raise ConfigError(f"check_every is a number of batches, or 0, but got {check_every!r}.")


def seal(
    module: nn.Module | Stage,
    example: PaddedData | None = None,
    *,
    fallback: bool = True,
    check_every: int | None = CHECK_EVERY,
) -> nn.Module:
    """Make a module give each utterance the counts and values that it gets alone.

    The result takes and returns `PaddedData` (a tensor, if time is pooled away), shares the
    parameters and has the same `state_dict`. `module` itself is not changed, and stays reachable
    as `.original`. Each submodule is left untouched, masked or, with a warning, run on each
    utterance alone; `.repairs` says which. That is verified before the first batch runs.

    Further arguments are passed on, lengths left out. A `PaddedData` is a sequence with counts of
    its own; a tensor has the batch first, or 1 there to be shared; the rest is shared.

    >>> conv = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.GroupNorm(2, 4))
    >>> seal(conv)(PaddedData.from_counts(torch.randn(2, 4, 20), [20, 12], time_dim=2)).counts
    tensor([20, 12])

    Args:
        module: A module or function. If it takes lengths, `WithRelative` or `WithCounts` says
            whether they are relative or counts.
        example: A batch on which to verify it now.
        fallback: If False, raise `SealError` where a submodule would run alone.
        check_every: Compare an utterance with running alone every so many batches; 0 for never.
    """
    require_interval(check_every)
    stage, convention = unwrap(module)
    if not isinstance(stage, Sealed):
        stage = Sealed(stage if isinstance(stage, nn.Module) else Function(stage), convention)
    stage._fallback &= fallback
    if check_every != CHECK_EVERY:
        stage._check_every = check_every
    if example is not None:
        stage._verify(require_padded(example, "seal"))
    return stage
