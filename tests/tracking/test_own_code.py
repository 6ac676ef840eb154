"""Stages as users write them, against each utterance alone."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lengthwise import Chain, PaddedData, length_map
from lengthwise.errors import LengthError


def padded(counts, *features):
    return PaddedData.from_counts(torch.randn(len(counts), max(counts), *features), counts)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.shape[1] % 1000 == 0 else F.pad(x, (0, 1)),
        lambda x: F.pad(x, (0, 1)) if 2005 < x.size(1) < 2009 else x,
        lambda x: x[:, : int(x.shape[1] / 16000 * 8000)],
        lambda x: x[:, : int(x.shape[-1] / 100 * 100)],
        lambda x: (y := x[:, ::2])[:, : y.shape[1] - (not y.shape[1] % 503)],
    ],
    ids=["multiples", "a band", "seconds and back", "nearly the same", "an inner size"],
)
def test_rare_lengths_that_python_treats_apart(function):
    counts = [9001, 58, *range(1995, 2015)]
    expected = [function(torch.ones(1, count)).shape[1] for count in counts]
    batch = padded(counts)
    assert Chain(function)(batch).counts.tolist() == expected
    assert batch.counts.tolist() == counts
    assert length_map(function, batch.data)(counts).tolist() == expected


def test_a_short_first_batch_does_not_make_a_minimum_size_look_like_pooling():
    def framed(x, least=48000):
        return F.pad(x, (0, max(least - x.shape[1], 0))).unfold(1, 400, 160)

    chain = Chain(framed)
    assert chain(padded([300, 200])).counts.tolist() == [298, 298]
    assert chain(padded([64000, 200])).counts.tolist() == [398, 298]
    chain = Chain(lambda x: framed(x, 600_000))
    chain(padded([300, 200]))
    with pytest.raises(LengthError, match="as if it pooled time away"):
        chain(padded([700_000]))


def test_an_embedding_of_a_waveform_is_not_taken_for_samples():
    batch = padded([900, 500])
    assert Chain(lambda x: x.unfold(1, 8, 4).sum(1))(batch).shape == (2, 8)
    fixed = Chain(lambda x: F.pad(x - x.mean(1, True), (0, 1000 - x.shape[1])))(batch)
    assert fixed.counts.tolist() == [1000, 1000]


def test_squeeze_with_one_utterance_or_one_frame():
    convolution = nn.Conv1d(1, 1, 3)
    chain = Chain(lambda x: convolution(x[:, None]).squeeze())
    assert chain(padded([30])).data.shape == (1, 28)
    assert chain(padded([30, 4])).counts.tolist() == [28, 2]
    for counts in ([30, 3], [3, 3]):
        with pytest.raises(LengthError, match="needs at least 4 steps"):
            chain(padded(counts))


class Gain:
    def __init__(self):
        self.random, self.calls = random.Random(0), 0

    def __call__(self, x):
        self.calls += 1
        return x * self.random.random()


def test_probing_spares_callable_objects_and_the_generators_of_a_closure():
    def stages():
        ours, numpys = torch.Generator().manual_seed(0), np.random.default_rng(0)
        return Gain(), lambda x: x * numpys.random() * torch.rand(1, generator=ours)

    batch, probed, plain = padded([30, 30]), stages(), stages()
    chain = Chain(*probed)
    for _ in range(2):
        assert torch.equal(chain(batch).data, plain[1](plain[0](batch.data)))
    assert probed[0].calls == 2


def test_a_layer_that_expects_another_layout_says_so():
    with pytest.raises(LengthError, match="batch_first=False"):
        Chain(nn.TransformerEncoderLayer(4, 2, 4))(padded([2, 1], 4))
    with pytest.raises(LengthError, match=r"Stage 0 \(Conv1d\) takes axis 1 for features.*x.mT"):
        Chain(nn.Conv1d(4, 4, 1))(padded([9, 5], 4))
    with pytest.raises(LengthError, match=r"Stage 1 \(Linear\) takes axis 2 for features"):
        Chain(lambda x: x.mT, nn.Linear(4, 4))(padded([9, 5], 4))


def test_a_pooling_stage_may_get_another_head():
    stage = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(3, 2))
    chain, batch = Chain(lambda x: x.mT, stage), padded([9, 9], 3)
    assert chain(batch).shape == (2, 2)
    stage[2] = nn.Linear(3, 5)
    assert chain(batch).shape == (2, 5)
