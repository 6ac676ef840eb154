"""One checked step: watching it, auditing what it called, and agreeing with the other ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

import lightning as L
import torch.distributed as dist

from lengthwise.auditing import Finding
from lengthwise.auditing.steps.check import NO_INPUTS, StepCheck
from lengthwise.errors import LengthError

if TYPE_CHECKING:
    from lengthwise.callbacks.checks import Check

# Of the utterances with wrong values, this many are traced to the stages at fault. Once a leak
# has been reported, one is enough to show any other.
_MOST_TRACED = 3
_SHARDING = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")


def _is_a(value: object, *names: str) -> bool:
    """`isinstance` by name, since `pytorch_lightning` has a copy of each of Lightning's classes."""
    return any(base.__name__ in names for base in type(value).__mro__)


def tensorboards(trainer: L.Trainer) -> list[Any]:
    return [logger for logger in trainer.loggers if _is_a(logger, "TensorBoardLogger")]


def run_checked(
    rounds: list["Round"], step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run the step under watch, and audit what it called before any backward pass."""
    watches = [each.prepare(step, args, kwargs) for each in rounds]
    try:
        with ExitStack() as stack:
            for watch in watches:
                stack.enter_context(watch)
            output = step(*args, **kwargs)
    except (RuntimeError, ValueError, IndexError):
        for each in rounds:  # wrong lengths may be why the step failed
            each.audit()
            each.warn(*map(str, each.fatal))
        raise
    for each in rounds:
        each.audit()
    for each in rounds:
        each.conclude()
    return output


class Round:
    """One step's work for a team of checks that have the same scope."""

    def __init__(
        self, trainer: L.Trainer, model: L.LightningModule, batch: Any, team: list["Check"]
    ) -> None:
        self.trainer, self.model, self.batch, self.team = trainer, model, batch, team
        self.check: StepCheck | None = None
        self.fatal: list[Finding] = []
        self.is_telling = True

    def prepare(
        self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> AbstractContextManager[None]:
        """What to run the real step in. A compiled step is rehearsed now instead."""
        check = self.check = self._find_inputs(step)
        if check and check.is_hidden(step):
            check.rehearse(step, *args, **kwargs)
        elif check:
            return check.capture.watching()
        return nullcontext()

    def _find_inputs(self, step: Callable[..., Any]) -> StepCheck | None:
        scope = self.team[0]._scope
        if _is_a(self.trainer.strategy, *_SHARDING):
            return self._skip("The weights are sharded. Run `lengthwise audit` on one device.")
        try:
            padded = scope.fields.read(self.batch)
        except LengthError as error:
            return self._skip(f"The batch's lengths cannot be used. {error}")
        if padded is None:
            return self._skip(NO_INPUTS)
        self.is_telling = int(padded.host_counts.min()) < padded.width
        check = StepCheck(self.model, padded, scope)
        if (
            check.is_hidden(step)
            and self.trainer.training
            and not self.model.automatic_optimization
        ):
            return self._skip("The step is compiled and updates the weights itself.")
        return check

    def _skip(self, reason: str) -> StepCheck | None:
        self.warn(f"Nothing was checked. {reason}")
        return None

    def warn(self, *messages: str) -> None:
        for message in messages:
            for check in self.team:
                check._say_once(message)

    def audit(self) -> None:
        """Audit the calls that were seen, and let each check warn of its findings."""
        if (check := self.check) is None:
            return
        trainer, data = self.trainer, self.trainer.datamodule  # type: ignore[attr-defined]
        known = {finding.kind for each in self.team for finding in each.findings}
        # The look-ahead follows from the model's structure, so it is measured once.
        new = [each for each in self.team if each.report is None or not each.report.lookahead]
        allowed = [each.lookahead for each in new if each.lookahead is not None]
        report = check.report(
            leaks=any("leak" in each._kinds for each in self.team),
            pictures=trainer.is_global_zero and bool(tensorboards(trainer)),
            most_traced=1 if "leak" in known else _MOST_TRACED,
            lookahead=min(allowed, default=None),
        )
        for each in self.team:
            if "drift" in each._kinds:
                check.check_loader(self.batch, getattr(data, "sample_rate", None), report)
                is_first = trainer.training and each.report is None
                if is_first and (warning := check.ctc_warning(data)):
                    each._say_once(warning)
            self.fatal += each._receive(report, trainer)
        if not report.utterances:
            self._skip(" ".join(report.notes))
        elif self.is_telling or not self.team[0]._retries_left:
            for note in report.notes:
                self.team[0]._say_once(note)

    def conclude(self) -> None:
        """Raise or try again; under DDP on every rank, since one that leaves hangs the others."""
        verdicts = [("\n".join(map(str, self.fatal)), self.is_telling)]
        may_raise = any(each.on_fault == "raise" for each in self.team)
        if may_raise and self.trainer.training and self.trainer.world_size > 1:
            mine, verdicts = verdicts[0], verdicts * self.trainer.world_size
            dist.all_gather_object(verdicts, mine)
        if faults := next((text for text, _ in verdicts if text), None):
            names = " and ".join(
                type(each).__name__ for each in self.team if each.on_fault == "raise"
            )
            raise LengthError(
                f"{names} found faults at step {self.trainer.global_step}. To go on regardless, "
                f"use ignore= or on_fault='warn'.\n{faults}"
            )
        if not any(is_telling for _, is_telling in verdicts):
            for each in self.team:
                each._try_again()
