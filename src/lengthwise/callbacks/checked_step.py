"""One checked step: watching it, auditing what it called, and agreeing with the other ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

import lightning as L
import torch.distributed as dist

from lengthwise.auditing import Finding
from lengthwise.auditing.steps.check import NO_INPUTS, StepCheck
from lengthwise.errors import LengthError
from lengthwise.lightning_private import SHARDING_STRATEGIES, is_a

if TYPE_CHECKING:
    from lengthwise.callbacks.checks import Check

# Of the utterances with wrong values, this many are traced to the stages at fault. Once a leak
# has been reported, one is enough to show any other.
_MOST_TRACED = 3


def tensorboards(trainer: L.Trainer) -> list[Any]:
    return [logger for logger in trainer.loggers if is_a(logger, "TensorBoardLogger")]


def run_checked(
    audits: list["CheckedStep"],
    step: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run the step under watch, and audit what it called before any backward pass."""
    watches = [each.prepare(step, args, kwargs) for each in audits]
    try:
        with ExitStack() as stack:
            for watch in watches:
                stack.enter_context(watch)
            output = step(*args, **kwargs)
    except (RuntimeError, ValueError, IndexError):
        for each in audits:  # wrong lengths may be why the step failed
            each.audit()
            each.warn(*map(str, each.fatal))
        raise
    for each in audits:
        each.audit()
    for each in audits:
        each.conclude()
    return output


class CheckedStep:
    """One step's audit, shared by the callbacks that have the same scope."""

    def __init__(
        self, trainer: L.Trainer, model: L.LightningModule, batch: Any, checks: list["Check"]
    ) -> None:
        self.trainer, self.model, self.batch, self.checks = trainer, model, batch, checks
        self.step_check: StepCheck | None = None
        self.fatal: list[Finding] = []
        self.has_padding = True

    def prepare(
        self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> AbstractContextManager[None]:
        """What to run the real step in. A compiled step is rehearsed now instead."""
        step_check = self.step_check = self._find_inputs(step)
        if step_check and step_check.is_hidden(step):
            step_check.rehearse(step, *args, **kwargs)
        elif step_check:
            return step_check.capture.watching()
        return nullcontext()

    def _find_inputs(self, step: Callable[..., Any]) -> StepCheck | None:
        scope = self.checks[0]._scope
        if is_a(self.trainer.strategy, *SHARDING_STRATEGIES):
            return self._skip("The weights are sharded. Run `lengthwise audit` on one device.")
        try:
            padded = scope.fields.read(self.batch)
        except LengthError as error:
            return self._skip(f"The batch's lengths cannot be used. {error}")
        if padded is None:
            return self._skip(NO_INPUTS)
        self.has_padding = int(padded.host_counts.min()) < padded.width
        step_check = StepCheck(self.model, padded, scope)
        if (
            step_check.is_hidden(step)
            and self.trainer.training
            and not self.model.automatic_optimization
        ):
            return self._skip("The step is compiled and updates the weights itself.")
        return step_check

    def _skip(self, reason: str) -> StepCheck | None:
        self.warn(f"Nothing was checked. {reason}")
        return None

    def warn(self, *messages: str) -> None:
        for message in messages:
            for check in self.checks:
                check._say_once(message)

    def audit(self) -> None:
        """Audit the calls that were seen, and let each check warn of its findings."""
        if (step_check := self.step_check) is None:
            return
        trainer, data = self.trainer, self.trainer.datamodule  # type: ignore[attr-defined]
        known = {finding.kind for each in self.checks for finding in each.findings}
        # The look-ahead follows from the model's structure, so it is measured once.
        new = [each for each in self.checks if each.report is None or not each.report.lookahead]
        allowed = [each.lookahead for each in new if each.lookahead is not None]
        report = step_check.report(
            leaks=any("leak" in each._kinds for each in self.checks),
            pictures=trainer.is_global_zero and bool(tensorboards(trainer)),
            most_traced=1 if "leak" in known else _MOST_TRACED,
            lookahead=min(allowed, default=None),
        )
        for each in self.checks:
            if "drift" in each._kinds:
                step_check.check_loader(self.batch, getattr(data, "sample_rate", None), report)
                is_first = trainer.training and each.report is None
                if is_first and (warning := step_check.ctc_warning(data)):
                    each._say_once(warning)
            self.fatal += each._receive(report, trainer)
        if not report.utterances:
            self._skip(" ".join(report.notes))
        elif self.has_padding or not self.checks[0]._retries_left:
            for note in report.notes:
                self.checks[0]._say_once(note)

    def conclude(self) -> None:
        """Raise or try again; under DDP on every rank, since one that leaves hangs the others."""
        verdicts = [("\n".join(map(str, self.fatal)), self.has_padding)]
        may_raise = any(each.on_fault == "raise" for each in self.checks)
        if may_raise and self.trainer.training and self.trainer.world_size > 1:
            mine, verdicts = verdicts[0], verdicts * self.trainer.world_size
            dist.all_gather_object(verdicts, mine)
        if faults := next((text for text, _ in verdicts if text), None):
            names = " and ".join(
                type(each).__name__ for each in self.checks if each.on_fault == "raise"
            )
            raise LengthError(
                f"{names} found faults at step {self.trainer.global_step}. To go on regardless, "
                f"use ignore= or on_fault='warn'.\n{faults}"
            )
        if not any(has_padding for _, has_padding in verdicts):
            for each in self.checks:
                each._try_again()
