"""The audit inside a `Trainer`."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import lightning as L

from lengthwise.auditing import Finding, Report
from lengthwise.auditing.findings import without_ignored
from lengthwise.auditing.lookahead import require_steps
from lengthwise.auditing.steps.batches import Fields
from lengthwise.auditing.steps.check import Scope
from lengthwise.auditing.wording import SEAL
from lengthwise.callbacks.checked_step import CheckedStep, run_checked, tensorboards
from lengthwise.errors import ConfigError, MissingExtraError

# A batch with no padding shows little, so the next is tried, up to this many times in a run.
_MOST_RETRIES = 3
_ENTRY = " In YAML, add to trainer.callbacks: {class_path: lengthwise.callbacks.Seal}"
_STEPS = {"validate": "validation_step", "test": "test_step", "predict": "predict_step"}


class Check(L.Callback):
    """Audits the submodules that a step really calls, on their real arguments.

    Attributes:
        findings: Everything found so far, each once.
        report: The report of the latest check, or None.
    """

    _kinds: tuple[str, ...]
    lookahead: int | None = None

    def __init__(
        self,
        on_fault: Literal["warn", "raise"] = "warn",
        every_n_steps: int = 500,
        ignore: str | Sequence[str] = (),
        *,
        stages: str | Sequence[str] | None = None,
        inputs: str | int | None = None,
        lengths: str | int | None = None,
        ids: str | int | None = None,
        time_dim: int | None = None,
        max_utterances: int = 16,
    ) -> None:
        if on_fault not in ("warn", "raise"):
            raise ConfigError(f"on_fault is 'warn' or 'raise', but got {on_fault!r}.")
        if every_n_steps < 1 or max_utterances < 2:
            raise ConfigError(
                f"every_n_steps must be at least 1 and max_utterances at least 2, but they are "
                f"{every_n_steps} and {max_utterances}."
            )
        self.on_fault, self.every_n_steps, self.ignore = on_fault, every_n_steps, ignore
        names = (stages,) if isinstance(stages, str) else stages
        fields = Fields.of(inputs, lengths, ids, time_dim)
        self._scope = Scope(None if names is None else tuple(names), fields, max_utterances)
        self.findings: list[Finding] = []
        self.report: Report | None = None
        self._said: set[str] = set()
        self._checked_at: int | None = None
        self._retries_left = _MOST_RETRIES
        self._undo: Callable[[], None] | None = None

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._start(pl_module)

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._start(pl_module)

    on_test_start = on_predict_start = on_validation_start

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._disarm()
        if self._is_due(trainer):
            self._arm(trainer, pl_module, batch)

    def on_validation_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        self._disarm()
        if trainer.state.fn != "fit" and self._is_due(trainer):
            self._arm(trainer, pl_module, batch)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._disarm()

    def _start(self, model: L.LightningModule) -> None:
        self._scope.validate(model)
        self._checked_at, self._retries_left = None, _MOST_RETRIES

    def _is_due(self, trainer: L.Trainer) -> bool:
        last = self._checked_at
        return last is None or trainer.global_step - last >= self.every_n_steps

    def _arm(self, trainer: L.Trainer, model: L.LightningModule, batch: Any) -> None:
        """Wrap the step for one call, for all checks that are due. Equal scopes share the work."""
        by_scope: dict[Scope, list[Check]] = defaultdict(list)
        for check in checks_of(trainer):
            if check._is_due(trainer):
                by_scope[check._scope].append(check)
                check._checked_at = trainer.global_step
        audits = [CheckedStep(trainer, model, batch, checks) for checks in by_scope.values()]
        name = "training_step" if trainer.training else _STEPS[str(trainer.state.fn.value)]  # type: ignore[union-attr]
        step = getattr(model, name)

        def wrapped_step(*args: Any, **kwargs: Any) -> Any:
            self._disarm()
            return run_checked(audits, step, args, kwargs)

        # Lightning reads the step's signature through exactly one level of wrapping.
        functools.update_wrapper(wrapped_step, getattr(step, "__wrapped__", step))
        state, own = vars(model), vars(model).get(name)
        state[name] = wrapped_step
        self._undo = lambda: state.pop(name) if own is None else state.update({name: own})

    def _disarm(self) -> None:
        if self._undo:
            self._undo()
            self._undo = None

    def _try_again(self) -> None:
        if self._retries_left:
            self._checked_at, self._retries_left = None, self._retries_left - 1

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(f"{type(self).__name__}: {message}", stacklevel=2)

    def _receive(self, report: Report, trainer: L.Trainer) -> list[Finding]:
        """Warn of what is new and of this check's kinds; return the faults to raise."""
        mine = [_with_entry(each) for each in report.findings if each.kind in self._kinds]
        ahead = report.lookahead or (self.report.lookahead if self.report else {})
        self.report = report.with_findings(without_ignored(mine, self.ignore))
        self.report.lookahead = ahead
        known = {(each.kind, each.stage) for each in self.findings}
        new = [each for each in self.report.findings if (each.kind, each.stage) not in known]
        self.findings += new
        fatal = [
            f for f in self.report.findings if self.on_fault == "raise" and f.kind != "rounding"
        ]
        for finding in new:
            if finding not in fatal:
                self._say_once(str(finding))
        if new and trainer.is_global_zero:
            self._send_to_tensorboard(self.report, trainer)
        return fatal

    def _send_to_tensorboard(self, report: Report, trainer: L.Trainer) -> None:
        tag, step = f"lengthwise/{type(self).__name__}", trainer.global_step
        for logger in tensorboards(trainer):
            logger.experiment.add_text(tag, f"```\n{report}\n```", step)
            try:
                logger.experiment.add_figure(tag, report.plot(), step, close=False)
            except MissingExtraError as error:
                self._say_once(str(error))


class LengthCheck(Check):
    """Finds drift: lengths in use that differ from the counts of each utterance alone.

    It advises against reusing relative lengths where they would round wrongly. With a
    `SpeechDataModule` it also checks resampling and stated durations, and warns before the first
    update if the encoder leaves too few frames for CTC.

    It audits the submodules that a step really calls, on their real arguments.
    Training goes exactly as it would without it. In `validate`, `test` and `predict` it checks
    the first batch.

    Args:
        on_fault: "warn", once for each finding, or "raise". Advisories only ever warn.
        every_n_steps: Check the first batch, and then after this many optimiser steps.
        ignore: Globs for stages whose findings are left out, with those of their submodules.
        stages: Dotted names of the submodules to audit. By default, all that the step calls.
        inputs: The dotted path to the padded audio or features in the batch: keys, attributes
            and positions, such as `net_input.src_tokens` or `0`. Usually found without it.
        lengths: The path to their relative lengths (floats), counts (integers) or mask.
        ids: The path to the utterances' ids.
        time_dim: The time axis of the inputs, where the lengths leave it open.
        max_utterances: How many utterances of a batch to check, from the shortest to the longest.

    Raises:
        LengthError: In a step with a fault, if `on_fault` is "raise".
        ConfigError: If an argument is out of range, or `stages` names no submodule.
    """

    _kinds = ("drift", "rounding")


class LeakCheck(Check):
    """Finds leaks: padding or other utterances that change real frames, and NaN born in padding.

    It works as `LengthCheck` does, and has its arguments, its `findings` and its `report`.

    Args:
        lookahead: Also blame the first stage whose frames see more than this count of the batch's
            input steps past their own hop.
    """

    _kinds: tuple[str, ...] = ("leak",)

    def __init__(
        self,
        on_fault: Literal["warn", "raise"] = "warn",
        every_n_steps: int = 500,
        ignore: str | Sequence[str] = (),
        *,
        stages: str | Sequence[str] | None = None,
        inputs: str | int | None = None,
        lengths: str | int | None = None,
        ids: str | int | None = None,
        time_dim: int | None = None,
        max_utterances: int = 16,
        lookahead: int | None = None,
    ) -> None:
        super().__init__(
            on_fault,
            every_n_steps,
            ignore,
            stages=stages,
            inputs=inputs,
            lengths=lengths,
            ids=ids,
            time_dim=time_dim,
            max_utterances=max_utterances,
        )
        require_steps(lookahead)
        self.lookahead = lookahead
        self._kinds += ("lookahead",) * (lookahead is not None)


def _with_entry(finding: Finding) -> Finding:
    """Inside a trainer, the shortest way to seal is one more callback."""
    if SEAL not in finding.remedy:
        return finding
    return replace(finding, remedy=finding.remedy.replace(SEAL, "the callback Seal") + _ENTRY)


def checks_of(trainer: L.Trainer) -> list[Check]:
    return [each for each in trainer.callbacks if isinstance(each, Check)]  # type: ignore[attr-defined]
