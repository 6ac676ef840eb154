"""Choosing a program for one kind of input, and keeping it exact as batches come."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from lengthwise.errors import LengthError, SealError
from lengthwise.nn.functional import is_distributed
from lengthwise.padded import PaddedData
from lengthwise.probing import ranks
from lengthwise.probing.arguments import callee, convention_for, method_of, sequences
from lengthwise.probing.call import HALVES, autocast_type, in_float32, some_of
from lengthwise.probing.conventions import Convention, describe, is_optional
from lengthwise.probing.hooks import HookNumbers, hook_numbers
from lengthwise.probing.masks import resolved
from lengthwise.probing.nested import lineage
from lengthwise.probing.sandbox import Sandbox
from lengthwise.sealing import samples
from lengthwise.sealing.alone import doubled
from lengthwise.sealing.ladder import Faults, Ladder, failure
from lengthwise.sealing.operation import Unrepairable
from lengthwise.sealing.plan import AxisPlan, output_map
from lengthwise.sealing.program import EVAL, Mode, Program
from lengthwise.sealing.repairing import ALONE, REPAIRS
from lengthwise.sealing.results import Result
from lengthwise.tracking.prober import ProbeError

_MOST_WIDENED = 2**30
_STEPWISE = "its `generate` decodes step by step"


class CheckedProgram:
    """A module's program for inputs like `padded`, with the checks that keep it exact.

    Faults that the `earlier` program met on later batches carry over: a sample may not show them.
    """

    def __init__(
        self,
        module: nn.Module,
        convention: Convention,
        padded: PaddedData,
        earlier: "CheckedProgram | None",
    ) -> None:
        self._module, self._modes = module, {EVAL}
        self.modes_run: set[Mode] = set()
        self._half: torch.dtype | None = None
        with Sandbox(module, padded.data.device, all_ranks=True):
            self._convention = resolved(module, convention_for(padded, convention), padded)
            self._half = self._needed_half(padded)
            with self._sandbox(padded) as box:
                self._ladder, self.program = self._choose(box, self._convention, padded)
                self._at_first = set(self.program.alone_paths())
                if earlier and self.ladder and (faults := earlier._later_faults(self.program)):
                    self.ladder.demote(faults, to_the_end=True)
                    self.ladder.check(box, [samples.pair(padded, 0)])
        self.hook_numbers = HookNumbers(self.program.modules.values())
        self._hooks, self._planned_hooks = self.hook_numbers(), self._acting

    def _later_faults(self, new: Program) -> Faults:
        """Why submodules went alone after the first verification, if `new` still has them."""
        old = self.program
        replaced = {path for path, each in old.modules.items() if new.modules.get(path) is not each}
        changed = {outer for path in replaced for outer in lineage(path)}
        paths = set(old.alone_paths()) - self._at_first - changed
        return {path: old.reasons[path] for path in paths if new.holder(path) is None}

    @contextmanager
    def _sandbox(
        self, padded: PaddedData, all_ranks: bool = False, rejudge: bool = False
    ) -> Iterator[Sandbox]:
        """A sandbox in float32 if the module allows it, since 16-bit rounding can hide a leak."""
        device = padded.data.device
        with Sandbox(self._module, device, all_ranks) as box:
            self._acting = box.judge_hooks(partial(self._call, padded), rejudge)
            if not self._half:
                box.convert(in_float32)
            with nullcontext() if self._half else torch.autocast(device.type, enabled=False):
                yield box

    def _call(self, padded: PaddedData) -> Any:
        return self._convention.call(self._module, _copy(padded))

    def _needed_half(self, padded: PaddedData) -> torch.dtype | None:
        """The 16-bit type of the real pass, if float32 copies would be too large or do not run."""
        halves = [w for w in (padded.data, *self._module.parameters()) if w.dtype in HALVES]
        half = autocast_type(padded.data.device) or next((each.dtype for each in halves), None)
        self._half = half if sum(map(torch.numel, halves)) > _MOST_WIDENED else None
        with self._sandbox(padded, rejudge=True) as box:
            try:
                if half and not self._half:
                    box.run(partial(self._call, in_float32(samples.pair(padded, 0))))
            except Exception:  # a kernel for 16 bits only
                return half
        return self._half

    def has_same_hooks(self, padded: PaddedData) -> bool:
        """False if a hook that is part of the model has been added or removed."""
        before, self._hooks = self._hooks, self.hook_numbers()
        if before == self._hooks:
            return True
        with self._sandbox(padded):
            return self._acting == self._planned_hooks

    def _choose(
        self, box: Sandbox, convention: Convention, padded: PaddedData
    ) -> tuple[Ladder | None, Program]:
        module, ladders, reasons = self._module, [], []
        if method_of(padded) == "generate":
            return None, Program(module, convention, [], rungs={"": ALONE}, reasons={"": _STEPWISE})
        others = [(convention_for(each, convention), each) for each in sequences(padded)[1:]]
        for candidate, true_lengths in _candidates(module, convention, padded):
            try:
                plans = [
                    AxisPlan(module, *each, REPAIRS) for each in [(candidate, padded), *others]
                ]
            except LengthError as error:
                reasons.append(str(error).rstrip("."))
                continue
            program = Program(module, convention, [p.output for p in plans], plans, true_lengths)
            ladders.append(Ladder(program, padded, self._half))
            ladders[-1].start(box, padded)
            if not ladders[-1].program.alone_paths():
                break
        if ladder := min(ladders, key=lambda each: _share_alone(each.program), default=None):
            return ladder, ladder.program
        try:
            outputs = [output_map(module, *each, None) for each in [(convention, padded), *others]]
        except LengthError as error:
            if not method_of(padded) or isinstance(error.__cause__, ProbeError):
                raise SealError(f"Cannot seal {describe(module)}. {error}") from error
            outputs = []  # its caller wants the result as it is, and no counts
        return None, Program(
            module, convention, outputs, rungs={"": ALONE}, reasons={"": reasons[0]}
        )

    @property
    def ladder(self) -> Ladder | None:
        """None once the whole module runs alone, which needs no check."""
        return None if self.program.rungs.get("") == ALONE else self._ladder

    def prepare(self, padded: PaddedData, mode: Mode, periodic: int | None) -> None:
        """Make the checks that are due before a pass. `periodic` picks an utterance to compare."""
        program = self.program
        if program.convention.kind != "padded":
            for output, each in zip(program.outputs, sequences(padded), strict=False):
                if min(each._counts.tolist()) < output.min_length:
                    output.check_minimum(each.host_counts.numpy(), padded.ids)
        program.require_exact_rungs()
        rungs = program.rungs
        if (ladder := self.ladder) and (periodic is not None or mode not in self._modes):
            with self._sandbox(padded, all_ranks=True) as box:
                if mode not in self._modes:
                    ladder.start_training(box, mode)
                if periodic is not None and padded.host_counts.any():
                    ladder.check(box, [samples.pair(padded, periodic)], mode, quick=True)
            self._modes.add(mode)
        if ladder := self.ladder:
            self._check(padded, ladder.coverage[mode].samples(padded))
        if program.rungs is not rungs:
            program.require_exact_rungs()
        if not self.ladder and method_of(padded) and program.doubled is None:
            with self._sandbox(padded) as box:
                program.doubled = doubled(box, self._convention, self._given(padded))

    def _given(self, padded: PaddedData) -> PaddedData:
        return padded if self._half else in_float32(padded)

    def _check(self, padded: PaddedData, batches: list[PaddedData], hooks: bool = False) -> bool:
        """Verify on these samples; `hooks` has those judged again. True if a submodule moved."""
        if not batches or not (ladder := self.ladder):
            return False
        mode = self.program.mode
        with self._sandbox(padded, rejudge=hooks) as box:
            return ladder.check(box, batches, mode)

    def attempt(self, padded: PaddedData, mode: Mode, may_be_light: bool) -> Result | None:
        """One real pass. None if its result does not stand, and a submodule has moved down."""
        ladder = self.ladder
        is_light = may_be_light and self.program.may_be_light(padded, mode)
        try:
            result, calls = self.program.run(padded, is_light, mode)
        except Unrepairable as error:
            assert ladder is not None
            with self._sandbox(padded):
                ladder.demote(failure(error))
            self._check(padded, [samples.pair(padded, 0)])
        except (SealError, torch.OutOfMemoryError):
            raise
        except Exception:
            # If the utterances run alone, the fault is the seal's and not the caller's.
            if not self._check(padded, [_copy(padded)]):
                raise
        else:
            has_run = mode in self.modes_run
            self.modes_run.add(mode)
            if ladder is None or not (new := calls - ladder.coverage[mode].calls):
                return result
            batches = ladder.coverage[mode].samples(padded, is_new=True)
            # A hook that only watched so far may have begun to act.
            places = {self.program.modules[path] for path, _ in new}
            busy = set(self.program.watchlist.busy)
            if not self._check(padded, batches, has_run and bool(hook_numbers(places))):
                ladder.coverage[mode].calls |= calls if batches else set()
                # The new path may lead through a submodule that a light pass did not watch.
                if not is_light or busy == self.program.watchlist.busy:
                    return result
        self._require_repeatable()
        return None

    def _require_repeatable(self) -> None:
        modules = self.program.modules.values()
        syncs = any(isinstance(each, nn.SyncBatchNorm) and each.training for each in modules)
        if is_distributed() and (syncs or any(map(ranks.is_sharded, modules))):
            path, reason = next(reversed(self.program.reasons.items()), ("", "it took a new path"))
            raise SealError(
                f"Cannot seal {self.program.title(path)} for this batch: {reason}. The pass "
                "communicates with other ranks, so this rank cannot repeat it. Give seal an "
                "example of this kind on every rank."
            )


def _candidates(
    module: nn.Module, convention: Convention, padded: PaddedData
) -> Iterator[tuple[Convention, bool]]:
    """The two ways to call a module: with its true lengths, or without and repaired instead."""
    if convention.kind in ("tensor", "padded"):
        return iter([(convention, True)])
    is_spare = is_optional(callee(module, padded), convention.argument)
    without = convention.without_lengths() if is_spare else convention
    both = [(convention, True), (without, False)]
    # Relative lengths are wrong after the first stride, so try without them first.
    return iter(both[::-1] if convention.kind == "relative" else both)


def _share_alone(program: Program) -> int:
    return sum(program.rung(path) == ALONE for path in program.modules)


def _copy(padded: PaddedData) -> PaddedData:
    # Reversed, so that nothing which a hook kept from a real pass on this batch fits it.
    return some_of(padded, range(len(padded.data))[::-1]).cleared()
