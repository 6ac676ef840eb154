"""Faults that an audit of the first batch, in eval mode, does not show."""

import copy

import pytest
import torch
from torch import nn

from lengthwise import PaddedData, seal
from lengthwise.errors import SealError
from tests.sealing.test_repairs import assert_equals_alone
from tests.tracking.stacks import Apply


def features(*counts):
    return PaddedData.from_counts(torch.randn(len(counts), 3, max(counts)), counts, time_dim=2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat([chunk - chunk.mean(2, True) for chunk in x.split(50, 2)], 2),
        lambda x: x * 2 if x.shape[2] > 60 else x,
        lambda x: x * 2 if x.size(2) == 55 else x,
        lambda x: x * (2 if len(x[0, 0]) > 60 else 1),
    ],
    ids=["chunks", "long inputs", "one length", "by len"],
)
def test_what_only_a_later_batch_reaches_falls_back_then(function):
    module, later = Apply(function), features(70, 55, 30)
    sealed, strict = (seal(module, features(41, 30), fallback=each) for each in (True, False))
    with pytest.warns(UserWarning, match="Apply cannot be masked"):
        assert_equals_alone(sealed, module, later)
    for _ in range(2):
        with pytest.raises(SealError, match="Apply cannot be masked"):
            strict(later)


def test_spot_checks_are_rare_and_leave_no_trace():
    passes = []
    module = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), Apply(lambda x: passes.append(1) or x))
    sealed, wide = seal(module, features(41, 30)), features(300, 200)
    twin = seal(copy.deepcopy(module), wide)
    results = []
    for each in (sealed, twin):
        torch.manual_seed(0)
        results.append((each(wide).data, each.state_dict(), torch.rand(1)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    passes.clear()
    sealed(features(290, 233))
    assert len(passes) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_sorted_batches_are_not_all_checked(order):
    passes, checked = [], 0
    sealed = seal(Apply(lambda x: passes.append(1) or x).eval(), check_every=0)
    for width in range(200, 400, 2)[::order]:
        passes.clear()
        sealed(features(width, width - 1))
        checked += len(passes) > 1
    assert checked <= 25


def test_a_floor_below_the_peak_is_each_utterances_own_before_it_ever_bites():
    def floored(x):
        decades = x.abs().clamp(min=1e-20).log10()
        return torch.maximum(decades, decades.max() - 8)

    module, quiet = Apply(floored), features(41, 30)
    quiet.data[1] *= 1e-9
    assert_equals_alone(seal(module, features(41, 30)), module, quiet)


class Rearranged(nn.BatchNorm1d):
    def __init__(self, arrange):
        super().__init__(3, momentum=1)
        self.arrange = arrange

    def forward(self, x):
        super().forward(self.arrange(x))
        return x


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.mT.reshape(-1, 3),
        lambda x: x.permute(2, 0, 1).flatten(0, 1),
        lambda x: torch.cat([x, x]),
        lambda x: x.repeat_interleave(2, 0),
        lambda x: torch.cat([x, x.flip(2)]).mT.reshape(-1, 3),
    ],
    ids=["folded", "time first", "tiled", "interleaved", "both directions"],
)
def test_batch_norm_on_rearranged_rows_counts_real_frames_only(arrange):
    norm, padded = Rearranged(arrange), features(41, 12, 30)
    seal(norm)(padded)
    torch.testing.assert_close(norm.running_mean, torch.cat(padded.unpad(), 1).mean(1))


def test_batch_norm_that_would_count_padding_is_refused_in_training_only():
    cropped = Rearranged(lambda x: x[..., : int(x.shape[2] * 0.7) + 1])
    scripted = [torch.jit.script(nn.BatchNorm1d(3))] if hasattr(torch.jit, "script") else []
    for norm in (cropped, *scripted):
        sealed = seal(nn.Sequential(norm).eval())
        sealed(features(41, 30))
        with pytest.raises(SealError, match="layer '0'.* in training"):
            sealed.train()(features(41, 30))


def test_an_empty_utterance_spoils_no_gradient():
    module = nn.Sequential(nn.Conv1d(3, 3, 1), Apply(lambda x: x * x.mean(2, True)))
    seal(module)(features(30, 0)).data.sum().backward()
    assert module[0].weight.grad.isfinite().all()
