"""The module that `seal` returns."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lengthwise.errors import ConfigError, LengthError, SealError
from lengthwise.nn.functional import is_recomputing
from lengthwise.padded import PaddedData
from lengthwise.padded.data import require_padded
from lengthwise.probing.arguments import BoundSequence, leading, sequences
from lengthwise.probing.binding import bind, with_ties
from lengthwise.probing.conventions import Convention, Function, Stage, describe, unwrap
from lengthwise.probing.observers import observed_call
from lengthwise.probing.threads import in_sandbox, inside_seal, serving
from lengthwise.sealing.checked import CheckedProgram
from lengthwise.sealing.program import Mode, Program
from lengthwise.sealing.results import Result
from lengthwise.sealing.state import SealState
from lengthwise.sealing.traced import traced_pass
from lengthwise.torch_private import SharedState, is_exporting
from lengthwise.tracking.exported import (
    assert_counts,
    exported_counts,
    refuse_strict_export,
    refuse_tracing,
)

CHECK_EVERY = 100
# Pickles of the first release name it so.
_Attempts = SealState


class Sealed(SharedState):
    """Runs a module with repairs. It has the module's children, parameters and `state_dict`.

    Attributes:
        original: The module that was sealed, unchanged.
    """

    ignores_padding = True
    original: nn.Module
    _fallback = True
    _check_every: int | None = CHECK_EVERY

    def __init__(self, module: nn.Module, convention: Convention) -> None:
        super().__init__(module)
        self.training = module.training
        self._convention = convention
        self._seal_state = SealState()

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_attempts", None)  # the first release's name for it
        super().__setstate__({**state, "_seal_state": SealState()})

    @property
    def repairs(self) -> dict[str, str]:
        """By dotted name, each submodule's rung: "untouched", "masked" or "alone".

        The module's own code has the empty name. Before the first batch there is no entry.
        """
        program = self._seal_state.latest and self._seal_state.latest.program
        return {path: program.rung(path) for path in sorted(program.modules)} if program else {}

    def forward(self, padded: PaddedData, *args: Any, **kwargs: Any) -> Any:
        """Run the module with its repairs.

        Args:
            padded: The first sequence, with its counts.
            *args: The module's further arguments, lengths left out.
            **kwargs: Its keyword arguments, likewise.

        Returns:
            The main output with exact counts, or a plain tensor if the module pools time away.

        Raises:
            SealError: If no exact way to run it is found.
            LengthError: If an utterance is too short for the module.
        """
        return self._dispatch((padded, *args), kwargs)

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling():
            refuse_tracing(self.original)
            return self._eagerly(*args, **kwargs)
        if is_exporting():
            refuse_strict_export(self.original)
            padded, checked = self._traced(args, kwargs, None)
            result, least = traced_pass(checked.program, padded, exported_counts)
            for each, count in zip(sequences(padded), least, strict=True):
                assert_counts(each.host_counts, count, describe(self.original))
            return self._answer(result)
        if token := self._seal_state.tokens[self.original.training]:
            from lengthwise.sealing.compiled import compiled_call

            return compiled_call(self._seal_state, token, args, kwargs)
        return torch.compiler.disable(self._eagerly)(*args, **kwargs)

    def _eagerly(self, /, *args: Any, **kwargs: Any) -> Any:
        return observed_call(self, self._run, args, kwargs)

    def _input(self, args: Any, kwargs: Any) -> PaddedData:
        """The call's first sequence, bound to its other arguments."""
        padded = require_padded(args[0], "A sealed module")
        return self._tied(bind(self.original, self._convention, padded, args[1:], kwargs))

    def _tied(self, padded: PaddedData) -> PaddedData:
        if not isinstance(padded, BoundSequence):
            return padded
        return with_ties(padded, self._seal_state.ties_for(self.original, padded))

    def _traced(
        self, args: Any, kwargs: Any, counts: Tensor | None
    ) -> tuple[PaddedData, CheckedProgram]:
        """The input of a traced call, with each sequence's `counts` if given, and its program."""
        state, padded = self._seal_state, self._input(args, kwargs)
        if counts is None:
            state.refresh(self.original)
        checked = state.by_signature.get(state.signature(padded))
        if checked is None or checked.program.mode not in checked.modes_run:
            raise SealError(
                f"Sealed {describe(self.original)} has not run on such an input in its present "
                "mode. Run it on one batch first, or use lengthwise.export."
            )
        for at, own in enumerate([] if counts is None else counts):
            each = sequences(padded)[at]
            padded = leading(each.with_data(each.data, counts=own))
        return padded, checked

    def _answer(self, result: Result) -> Any:
        return result.main

    def _verify(self, *args: Any) -> None:
        """Find and check the repairs now, on this batch."""
        with serving(self), inside_seal():
            self._prepared(self._input(args, {}))

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        state = self._seal_state
        with serving(self), inside_seal():
            padded = self._input(args, kwargs)
            if is_recomputing() and (checked := state.by_signature.get(state.signature(padded))):
                return checked.program(padded)
            periodic, result = self._periodic(), None
            while result is None:
                checked, mode = self._prepared(padded, periodic)
                modes = len(checked.modes_run)
                result = checked.attempt(padded, mode, periodic is None and state.is_steady())
                if len(checked.modes_run) > modes:
                    state.offer(self)
            return self._answer(result)

    def _periodic(self) -> int | None:
        """Count this batch. If a periodic check is due, return its number."""
        state = self._seal_state
        if not self._check_every or in_sandbox():
            return None
        state.batches += 1
        turn, phase = divmod(state.batches, self._check_every)
        is_due, state.has_new_weights = not phase or state.has_new_weights, False
        return turn if is_due else None

    def _prepared(
        self, padded: PaddedData, periodic: int | None = None
    ) -> tuple[CheckedProgram, Mode]:
        state, signature = self._seal_state, self._seal_state.signature(padded)
        if not len(padded.data):
            raise LengthError("A sealed module got a batch with no utterance.")
        if not state.latest and any(map(is_lazy, self.parameters())):
            raise SealError(f"{describe(self.original)} has lazy parameters. Run it once first.")
        state.refresh(self.original)
        if (checked := state.by_signature.get(signature)) is None or not checked.has_same_hooks(
            padded
        ):
            checked = CheckedProgram(self.original, self._convention, padded, state.latest)
            outdated, state.outdated = state.outdated.get(signature), {}
            state.by_signature[signature] = checked
            if state.settings and outdated and _summary(outdated) == _summary(checked):
                state.settings.had_no_effect()
        state.latest = checked
        checked.prepare(padded, mode := checked.program.mode, periodic)
        self._announce(checked.program)
        return checked, mode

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
            if path not in self._seal_state.announced:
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
            if key not in self._seal_state.announced and not in_sandbox():
                self._seal_state.announced.add(key)
                warnings.warn(f"Sealed {describe(self.original)}: {text}", stacklevel=2)

    def train(self, mode: bool = True) -> "Sealed":
        self.original.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.original.state_dict(*args, **kwargs)

    def _on_new_weights(self) -> None:
        self._seal_state.has_new_weights = self._seal_state.latest is not None

    def extra_repr(self) -> str:
        return describe(self.original)


def _summary(checked: CheckedProgram) -> object:
    program = checked.program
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

    Returns:
        The sealed module.

    Raises:
        SealError: Now if there is an `example`, or else on a batch: if a submodule can be neither
            masked nor run alone.
        LengthError: If the module takes lengths of an unknown kind.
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
