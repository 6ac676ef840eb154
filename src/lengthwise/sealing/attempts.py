"""Running a module with the repairs, and finding by audit the way of doing so that is exact."""

import inspect
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lengthwise.errors import LengthError, SealError
from lengthwise.nn.functional import is_distributed
from lengthwise.padded import PaddedData, pad_right_to
from lengthwise.sealing.plan import Plan
from lengthwise.sealing.repairing import REPAIRS, Repairing
from lengthwise.sealing.verifying import Coverage, audit_failure, spot_check, verifying_batch
from lengthwise.tracking.calling import Convention, describe, main_output

# The reductions over a whole tensor that become one for each utterance, in the order tried. Peaks
# come first because a floor below the peak may not bite on the verifying batch, and will later.
_PEAKS = frozenset({"max", "min", "amax", "amin"})
_BY_UTTERANCE = (_PEAKS, frozenset[str](), frozenset(REPAIRS))


class Attempt:
    """One way to run a module repaired, for one layout of input.

    Attributes:
        names: For messages, the name of each submodule; empty if it needs no repairs.
        verified: Whether an audit has passed it.
    """

    def __init__(
        self, module: nn.Module, convention: Convention, plan: Plan, by_utterance: frozenset[str]
    ) -> None:
        self.module, self.convention, self.plan = module, convention, plan
        self.names = _repairable_names(module)
        self.verified = False
        self._by_utterance = by_utterance
        self._coverage = Coverage(plan)
        self._unseen_norms = [each for each in module.modules() if _counts_padding_unseen(each)]
        self._refuse_unseen_norms()

    def verify(self, sample: PaddedData) -> str | None:
        """Audit it on this batch. Returns what is wrong, if anything."""
        trial = _Trial(self)
        failure = audit_failure(trial, sample)
        self.verified = failure is None
        self._coverage.add(sample.width, trial.calls.made)
        return failure

    def __call__(self, padded: PaddedData) -> Any:
        """The repaired result, spot-checked if the audit did not cover a batch of this kind."""
        output, calls = self.run(padded)
        if self.verified and (pairs := self._coverage.spot_checks(padded, calls)):
            for pair in pairs:
                if failure := spot_check(_Trial(self), pair):
                    raise SealError(f"Cannot seal {describe(self.module)}. {failure}")
            self._coverage.passed(pairs, calls)
        return output

    def run(self, padded: PaddedData) -> tuple[Any, set[Hashable]]:
        """The repaired result, and the calls that the pass made."""
        if self.convention.kind != "padded":
            self.plan.output.check_minimum(padded.host_counts.numpy(), padded.ids)
        self._refuse_unseen_norms()
        wide = _widened(padded.cleared(), self.plan.skipped_pads.width_for(padded))
        training = any(module.training for module in self.names if module is not None)
        mode = Repairing(self.plan, wide, self.names, training, self._by_utterance)
        with mode.checkpoints_replayed():
            output = main_output(mode.run(self.convention.call, self.module, wide))
        if isinstance(output, Tensor):
            output = self._with_counts(output, padded, wide.width)
        return output.cleared() if isinstance(output, PaddedData) else output, mode.calls()

    def _with_counts(self, output: Tensor, padded: PaddedData, width: int) -> Tensor | PaddedData:
        found, counts = self.plan.output, padded.host_counts.numpy()
        if found.time_dim is None:
            # The plan is of eval mode, and a classifier may return other things in training.
            if not self.module.training:
                found.require_pooled(output)
            return output
        if output.ndim != found.rank:
            output = found.unsqueezed(output, counts, padded.ids)
        counts = found.follow(counts, width, output.shape[found.time_dim], padded.ids)
        if width > padded.width:
            output = output.narrow(found.time_dim, 0, found.predict(np.array([padded.width]))[0])
        return padded.with_data(
            output.movedim(found.batch_dim, 0),
            counts=torch.from_numpy(counts),
            time_dim=found.time_dim + (found.time_dim < found.batch_dim),
        )

    def _refuse_unseen_norms(self) -> None:
        for norm in self._unseen_norms:
            if not norm.training or not self.names[norm]:
                continue
            if isinstance(norm, torch.jit.ScriptModule):
                raise SealError(
                    f"Cannot seal {self.names[norm]} in training: its batch statistics count "
                    "padding inside TorchScript. Seal it unscripted, or put it in eval mode."
                )
            if is_distributed():
                raise SealError(
                    f"Cannot seal {self.names[norm]}: across ranks it counts padding in a kernel "
                    "of its own. Turn sync_batchnorm off, or use lengthwise.nn.BatchNorm."
                )


class _Calls:
    """Not a plain set, since an audit undoes what a module does to those."""

    def __init__(self) -> None:
        self.made: set[Hashable] = set()


class _Trial(nn.Module):
    """An attempt as a module that can be audited, with the original's names for its layers."""

    ignores_padding = True

    def __init__(self, attempt: Attempt) -> None:
        super().__init__()
        share_state(self, attempt.module)
        self.calls = _Calls()
        self._attempt = attempt

    def forward(self, padded: PaddedData) -> Any:
        output, calls = self._attempt.run(padded)
        self.calls.made |= calls
        return output

    def train(self, mode: bool = True) -> "_Trial":
        self._attempt.module.train(mode)
        self.training = mode
        return self


def share_state(wrapper: nn.Module, module: nn.Module) -> None:
    """Give `wrapper` the tables of `module`, which stays out of them: no key gains a prefix."""
    for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(wrapper)[table] = vars(module)[table]
    vars(wrapper)["original"] = module
    wrapper.training = module.training


def _widened(padded: PaddedData, width: int) -> PaddedData:
    if width == padded.width:
        return padded
    shape = list(padded.data.shape)
    shape[padded.time_dim] = width
    return padded.with_data(pad_right_to(padded.data, shape)[0], counts=padded.host_counts)


def find_attempt(module: nn.Module, convention: Convention, padded: PaddedData) -> Attempt:
    """The first attempt that passes an audit, or the first of all if `padded` is too short."""
    failures = []
    for each in _conventions(module, convention):
        try:
            plan = Plan(module, each, padded, describe(module), REPAIRS)
        except LengthError as error:
            failures.append(str(error))
            continue
        sample, reasons = verifying_batch(padded, plan), []
        for by_utterance in _BY_UTTERANCE:
            attempt = Attempt(module, each, plan, by_utterance)
            if sample is None or (reason := attempt.verify(sample)) is None:
                return attempt
            reasons.append(reason)
        failures.append(reasons[_BY_UTTERANCE.index(frozenset())])
    raise SealError(f"Cannot seal {describe(module)}. {failures[0]}")


def _conventions(module: nn.Module, convention: Convention) -> list[Convention]:
    """Where lengths are optional, the repairs alone may do better than the module's own use."""
    forward = getattr(module, "func", module.forward)
    parameter = None
    if convention.argument is not None:
        parameter = inspect.signature(forward).parameters.get(convention.argument)
    if parameter is None or parameter.default is not None:
        return [convention]
    # Relative lengths go stale at the first stride.
    both = [convention, Convention("tensor")]
    return both[::-1] if convention.kind == "relative" else both


def _repairable_names(root: nn.Module) -> dict[nn.Module | None, str]:
    """Names for messages; empty for the layers that keep the promise by themselves."""
    names: dict[nn.Module | None, str] = {
        module: f"layer {name!r} ({describe(module)})" if name else describe(module)
        for name, module in root.named_modules()
    }
    for module in root.modules():
        if getattr(module, "ignores_padding", False):
            names.update(dict.fromkeys(module.modules(), ""))
    return names


def _counts_padding_unseen(module: nn.Module) -> bool:
    """Batch statistics in a kernel that no repair reaches, and that no eval-mode audit runs."""
    if isinstance(module, torch.jit.ScriptModule):
        return "BatchNorm" in getattr(module, "original_name", "")
    return isinstance(module, nn.SyncBatchNorm)
