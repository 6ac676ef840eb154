"""Running a module with the repairs, and finding by audit the way of doing so that is exact."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lengthwise.auditing import audit
from lengthwise.errors import LengthError, SealError
from lengthwise.nn.functional import is_distributed
from lengthwise.padded import PaddedData, pad_right_to
from lengthwise.sealing.plan import Plan
from lengthwise.sealing.repairing import REPAIRS, Repairing
from lengthwise.tracking.calling import Convention, describe, main_output
from lengthwise.tracking.sites import aside

# The verifying batch: shares of the longest utterance, which is cut to about this many values.
_SAMPLE_SHARES = (1.0, 0.87, 0.71, 0.52)
_SAMPLE_ELEMENTS = 2**15


class Attempt:
    """One way to run a module repaired, for one layout of input."""

    def __init__(
        self, module: nn.Module, convention: Convention, plan: Plan, whole_by_utterance: bool
    ) -> None:
        self.module, self.convention, self.plan = module, convention, plan
        self.whole_by_utterance = whole_by_utterance
        self.names = _repairable_names(module)

    def __call__(self, padded: PaddedData) -> Any:
        found, counts = self.plan.output, padded.host_counts.numpy()
        if self.convention.kind != "padded":
            found.check_minimum(counts, padded.ids)
        wide = _widened(padded.cleared(), self.plan.skipped_pads.width_for(padded))
        training = any(module.training for module in self.names if module is not None)
        mode = Repairing(self.plan, wide, self.names, training, self.whole_by_utterance)
        with mode.checkpoints_replayed():
            output = main_output(mode.run(self.convention.call, self.module, wide))
        if isinstance(output, Tensor) and found.time_dim is not None:
            counts = found.follow(counts, wide.width, output.shape[found.time_dim], padded.ids)
            if wide.width > padded.width:
                output = output.narrow(
                    found.time_dim, 0, found.predict(np.array([padded.width]))[0]
                )
            output = padded.with_data(
                output.movedim(found.batch_dim, 0),
                counts=torch.from_numpy(counts),
                time_dim=found.time_dim + (found.time_dim < found.batch_dim),
            )
        return output.cleared() if isinstance(output, PaddedData) else output


def _widened(padded: PaddedData, width: int) -> PaddedData:
    if width == padded.width:
        return padded
    shape = list(padded.data.shape)
    shape[padded.time_dim] = width
    return padded.with_data(pad_right_to(padded.data, shape)[0], counts=padded.host_counts)


@dataclass
class Verdict:
    """The attempt to use, and whether an audit has passed it yet."""

    attempt: Attempt
    verified: bool


def find_attempt(
    module: nn.Module, convention: Convention, padded: PaddedData, wrap: Any
) -> Verdict:
    """The first attempt that passes an audit; `wrap` makes a module of one, to be audited."""
    _refuse_sync_batch_norm(module)
    failures = []
    for each in _conventions(module, convention):
        try:
            plan = Plan(module, each, padded, describe(module), REPAIRS)
        except LengthError as error:
            failures.append(str(error))
            continue
        sample = verifying_batch(padded, plan)
        for whole_by_utterance in (False, True):
            attempt = Attempt(module, each, plan, whole_by_utterance)
            failure = None if sample is None else _failure(wrap(attempt), sample)
            if failure is None:
                return Verdict(attempt, sample is not None)
            failures.append(failure)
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


def verifying_batch(padded: PaddedData, plan: Plan) -> PaddedData | None:
    """A small batch of unequal counts cut from `padded`; None if it is too short for that."""
    least = max(plan.output.min_length, plan.skipped_pads.min_length)
    step_size = plan.output.survey.prober.step_size
    order = padded.host_counts.argsort(descending=True).tolist()
    longest = min(int(padded.host_counts.max()), max(_SAMPLE_ELEMENTS // step_size, 16 * least, 64))
    if longest < 2 * least + len(_SAMPLE_SHARES):
        return None
    rows = [order[position % len(order)] for position in range(len(_SAMPLE_SHARES))]
    counts = [
        max(min(int(longest * share), int(padded.host_counts[row])), least)
        for share, row in zip(_SAMPLE_SHARES, rows, strict=True)
    ]
    data = padded.cleared().data.detach()[rows].narrow(padded.time_dim, 0, longest)
    if data.is_floating_point():
        # Unequal levels and a little noise, so that silence or a constant cannot hide a leak.
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(data.shape, generator=generator, device="cpu").to(data)
        gains = data.new_tensor(_SAMPLE_SHARES).view(-1, *[1] * (data.ndim - 1))
        data = gains * (data + 0.1 * noise * (data if data.any() else 1))
    return PaddedData.from_counts(data, counts, padded.time_dim).cleared()


def _failure(candidate: nn.Module, sample: PaddedData) -> str | None:
    modes = {module: module.training for module in candidate.modules()}
    training = candidate.training
    try:
        with aside():
            report = audit(candidate.eval(), sample)
    except SealError:
        raise
    except (LengthError, RuntimeError) as error:
        return f"With the repairs in place it fails: {error}"
    finally:
        candidate.train(training)
        for module, training in modes.items():
            module.training = training
    if report.ok:
        return None if report.utterances else f"It could not be verified: {' '.join(report.notes)}"
    finding = next(each for each in report.findings if each.kind != "rounding")
    return (
        f"After the repairs, {_layer(candidate, finding.stage)} still has a {finding.kind}. It "
        "probably computes with the padded width (x.shape) or mixes utterances. Have it take a "
        "PaddedData, or replace it with a layer of lengthwise.nn; audit(module, batch) says more."
    )


def _layer(root: nn.Module, name: str) -> str:
    module = dict(root.named_modules()).get(name)
    return f"layer {name!r} ({describe(module)})" if name and module else "its own forward"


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


def _refuse_sync_batch_norm(root: nn.Module) -> None:
    for module, name in _repairable_names(root).items():
        if name and isinstance(module, nn.SyncBatchNorm) and is_distributed():
            raise SealError(
                f"Cannot seal {name}: across ranks it counts padding in a kernel of its own. "
                "Turn sync_batchnorm off, or use lengthwise.nn.BatchNorm."
            )
