"""Putting an attempt to the test: an audit at first, and spot checks on batches of a new kind."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from lengthwise.auditing.examination import Examination
from lengthwise.auditing.subject import Subject
from lengthwise.errors import LengthError, SealError
from lengthwise.padded import PaddedData
from lengthwise.sealing.plan import Plan
from lengthwise.tracking.calling import describe
from lengthwise.tracking.isolation import modules_within, untraced
from lengthwise.tracking.sites import aside

# The verifying batch: shares of the longest utterance, which is cut to about this many values.
_SAMPLE_SHARES = (1.0, 0.87, 0.71, 0.52)
_SAMPLE_ELEMENTS = 2**15
_SPOT_SHARES = (0.98, 0.71)
# A larger difference from running alone is no verdict yet; it calls for an audit.
_SPOT_TOLERANCE = 1e-4
_RETEST_GROWTH = 2


def verifying_batch(padded: PaddedData, plan: Plan) -> PaddedData | None:
    """A small batch of unequal counts cut from `padded`; None if it is too short for that."""
    step_size = plan.output.survey.prober.step_size
    wanted = max(_SAMPLE_ELEMENTS // step_size, 16 * plan.min_length, 64)
    longest = min(int(padded.host_counts.max()), wanted)
    if longest < 2 * plan.min_length + len(_SAMPLE_SHARES):
        return None
    # Every remainder by 4 occurs, so that the lengths cannot all meet a stride in the same phase.
    gaps = [int(longest * (1 - share)) // 4 * 4 + row for row, share in enumerate(_SAMPLE_SHARES)]
    return _sample(padded, [max(longest - gap, plan.min_length) for gap in gaps])


def _sample(padded: PaddedData, counts: Sequence[int]) -> PaddedData:
    """Utterances of these counts, the longest first, made by cutting or repeating real ones."""
    real = sorted(padded.unpad(), key=lambda each: -each.numel())
    real, axis = [each.detach() for each in real if each.numel()], padded.time_dim - 1
    steps = torch.arange(counts[0], device=padded.data.device)
    picked = [real[row % len(real)] for row in range(len(counts))]
    data = torch.stack([each.index_select(axis, steps % each.shape[axis]) for each in picked])
    if data.is_floating_point():
        # Unequal levels and a little noise, so that silence or a constant cannot hide a leak.
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(data.shape, generator=generator, device="cpu").to(data)
        gains = data.new_tensor(_SAMPLE_SHARES[: len(counts)]).view(-1, *[1] * (data.ndim - 1))
        data = gains * (data + 0.1 * noise * (data if data.any() else 1))
    return PaddedData.from_counts(data, counts, padded.time_dim).cleared()


class Coverage:
    """What an attempt has been checked on: how wide, by which calls, and on which branches."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._width = 0
        self._calls: set[Hashable] = set()
        self._branches: set[Hashable] = set()

    def add(self, width: int, calls: set[Hashable]) -> None:
        """Note a pass that has been checked."""
        self._width = max(self._width, width)
        self._calls |= calls

    def spot_checks(self, padded: PaddedData, calls: set[Hashable]) -> list[PaddedData]:
        """Pairs of utterances to check after a pass on `padded`, if it was of a new kind."""
        counts, width = padded.host_counts.numpy(), padded.width
        if not counts.max() > 0 or counts.min() == width:
            return []
        shorter = []
        if width > _RETEST_GROWTH * self._width or not calls <= self._calls:
            shorter += [int(width * share) for share in _SPOT_SHARES]
            shorter.append(int(counts.min()))
        for branch in self._plan.branches:
            if branch not in self._branches:
                taken = branch(np.append(counts, width))
                if (others := counts[taken[:-1] != taken[-1]]).size:
                    shorter.append(int(others.max()))
        usable = sorted({count for count in shorter if self._plan.min_length <= count < width})
        return [_sample(padded, [width, count]) for count in usable]

    def passed(self, pairs: list[PaddedData], calls: set[Hashable]) -> None:
        """Note that these spot checks found nothing."""
        self.add(pairs[0].width, calls)
        for branch in self._plan.branches:
            if any(len(set(branch(pair.host_counts.numpy()))) > 1 for pair in pairs):
                self._branches.add(branch)


def spot_check(candidate: nn.Module, pair: PaddedData) -> str | None:
    """What is wrong with the second of two utterances. Cheaper than an audit where nothing is."""
    short = pair.unpad()[1][None]
    alone = PaddedData.from_counts(short, pair.host_counts[1:], pair.time_dim)
    with _in_eval_mode(candidate), untraced(candidate, short.device):
        found, expected = _last_row(candidate(pair)), _last_row(candidate(alone))
    if found is not None and expected is not None and found.shape == expected.shape:
        scale = expected.abs().max() if expected.numel() else 0
        if bool(((found - expected).abs() <= _SPOT_TOLERANCE * scale).all()):
            return None
    return audit_failure(candidate, pair)


def _last_row(output: object) -> Tensor | None:
    row = output.unpad()[-1] if isinstance(output, PaddedData) else output
    if not isinstance(row, Tensor) or row.dtype == torch.bool:
        return None
    return row[-1] if row is output and row.ndim else row


def audit_failure(candidate: nn.Module, sample: PaddedData) -> str | None:
    """What an audit in eval mode finds wrong, worded for a `SealError`; None if nothing."""
    try:
        with _in_eval_mode(candidate):
            report = Examination(Subject.of(candidate, sample), pictures=False).run()
    except SealError:
        raise
    except (LengthError, RuntimeError) as error:
        return f"With the repairs in place it fails: {error}"
    if report.ok:
        return None if report.utterances else f"It could not be verified: {' '.join(report.notes)}"
    finding = next(each for each in report.findings if each.kind != "rounding")
    return (
        f"After the repairs, {_layer(candidate, finding.stage)} still has a {finding.kind}, in a "
        f"batch with counts {sample.host_counts.tolist()}. It probably computes with the padded "
        "width (x.shape) or mixes utterances. Have it take a PaddedData, or replace it with a "
        "layer of lengthwise.nn; audit(module, batch) says more."
    )


@contextmanager
def _in_eval_mode(candidate: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in modules_within(candidate)}
    training = candidate.training
    try:
        candidate.eval()
        for module in modes:
            module.training = False
        with aside():
            yield
    finally:
        candidate.train(training)
        for module, training in modes.items():
            module.training = training


def _layer(root: nn.Module, name: str) -> str:
    module = dict(root.named_modules()).get(name)
    return f"layer {name!r} ({describe(module)})" if name and module else "its own forward"
