"""Each repair against the unsealed module on each utterance alone."""

import random

import pytest
import torch
import torchaudio.transforms as T
from torch import nn
from torch.nn import functional as F

from lengthwise import PaddedData, seal
from lengthwise.probing.conventions import main_output
from tests.tracking.stacks import Apply, random_stack

C = 6


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.project, self.attend = nn.Linear(C, 3 * C), attend

    def forward(self, x):
        parts = self.project(x.mT).unflatten(2, (3, 2, C // 2)).permute(2, 0, 3, 1, 4)
        return self.attend(*parts).transpose(1, 2).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(C, 2)

    def forward(self, x):
        x = x.permute(2, 0, 1)
        return self.attention(x, x, x)[0].transpose(0, 1)


class LastState(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(C, 3, num_layers=2, batch_first=True)

    def forward(self, x):
        output, (hidden, cell) = self.rnn(x.mT)
        return torch.cat([hidden[0], cell[-1], output[:, -1]], 1)


def by_hand(q, k, v):
    q, k, v = (part.flatten(0, 1) for part in (q, k, v))
    return torch.bmm(torch.bmm(q, k.mT).softmax(-1), v).unflatten(0, (-1, 2))


def stacked(x):
    x = x.mT
    if x.shape[1] % 3:
        x = F.pad(x, (0, 0, 0, -x.shape[1] % 3))
    return x.reshape(len(x), -1, 3 * C)


def padded_as_tensorflow(x, mode="constant"):
    total = 3 + x.shape[2] % 2
    return F.pad(x, (total // 2, total - total // 2), mode).unfold(2, 5, 2).sum(3)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def windowed(q, k, v):
    steps = torch.arange(q.shape[2], device=q.device)
    return F.scaled_dot_product_attention(q, k, v, (steps[:, None] - steps).abs() < 4)


ON_FEATURES = {
    "same convolution": lambda: nn.Conv1d(C, C, 4, padding="same"),
    "reflecting convolution": lambda: nn.Conv1d(C, C, 5, 2, 2, padding_mode="reflect"),
    "transposed convolution": lambda: nn.ConvTranspose1d(C, C, 5, 2, 1),
    "padding with a value": lambda: nn.ConstantPad1d((1, 2), 3.0),
    "padding by parity": lambda: Apply(padded_as_tensorflow),
    "reflection by parity": lambda: Apply(lambda x: padded_as_tensorflow(x, "reflect")),
    "left padding to a multiple": lambda: Apply(lambda x: F.pad(x, (-x.shape[2] % 4, 0))),
    "singular at zero": lambda: nn.Sequential(
        nn.MaxPool1d(2),
        Apply(lambda x: (x / x.norm(dim=1, keepdim=True)) + x.square().sum(1, True).log().mul(2)),
        nn.Conv1d(C, C, 1),
    ),
    "max pool": lambda: nn.MaxPool1d(3, 2, 1, ceil_mode=True),
    "average pool": lambda: nn.AvgPool1d(4, 3, 1, ceil_mode=True),
    "power pool": lambda: nn.LPPool1d(2, 3, ceil_mode=True),
    "adaptive pool": lambda: nn.AdaptiveAvgPool1d(1),
    "group norm": lambda: nn.GroupNorm(2, C),
    "instance norm": lambda: nn.InstanceNorm1d(C, affine=True),
    "layer norm over time": lambda: Apply(lambda x: F.layer_norm(x, x.shape[1:])),
    "mean and deviation": lambda: Apply(lambda x: (x - x.mean(2, True)) / x.std(-1, keepdim=True)),
    "statistics": lambda: Apply(lambda x: torch.cat(torch.var_mean(x, dim=2, correction=0), 1)),
    "peaks": lambda: Apply(lambda x: x.amax(2) + x.min(2).values + x.logsumexp(2) + x.sum(2)),
    "tallies": lambda: Apply(lambda x: x[..., 0] * (x > -0.5).sum(2) + (x.abs() < 0.9).all(2)),
    "median": lambda: Apply(lambda x: x.median(2).values),
    "unit length": lambda: Apply(lambda x: F.normalize(x, dim=2) / x.norm(dim=2, keepdim=True)),
    "whole-tensor norm": lambda: Apply(lambda x: (x - x.mean()) / x.std() / x.abs().max()),
    "squeeze and excite": lambda: Apply(lambda x: x * x.mean(2, keepdim=True).sigmoid()),
    "attentive pooling": lambda: Apply(lambda x: (x * x.softmax(2)).sum(2)),
    "covariance": lambda: Apply(lambda x: x @ x.mT + torch.einsum("bct,bdt->bcd", x, x)),
    "reversal": lambda: Apply(lambda x: x.flip(-1).cumsum(2) + torch.roll(x, 2, 2)),
    "joined in time": lambda: Apply(lambda x: torch.cat([x[..., :1], x, x[..., -2:], x], 2)),
    "stacking": lambda: Apply(stacked),
    "stretching": lambda: Apply(lambda x: F.interpolate(x, 2 * x.shape[2], mode="linear")),
    "last state": LastState,
    "bidirectional": lambda: nn.Sequential(
        Apply(lambda x: x.mT), nn.GRU(C, 3, batch_first=True, bidirectional=True)
    ),
    "multi-head attention": SelfAttention,
    "transformer": lambda: nn.Sequential(
        Apply(lambda x: x.mT), nn.TransformerEncoderLayer(C, 2, 8, batch_first=True)
    ),
    "fused attention": lambda: Attention(F.scaled_dot_product_attention),
    "causal attention": lambda: Attention(causal),
    "windowed attention": lambda: Attention(windowed),
    "attention by hand": lambda: Attention(by_hand),
}
RUN_ALONE = ("padding by parity", "reflection by parity", "left padding to a multiple", "stacking")
ON_SAMPLES = {
    "mel": lambda: T.MelSpectrogram(n_mels=10),
    "zero-padded spectrogram": lambda: T.Spectrogram(64, pad_mode="constant"),
    "mfcc with its decibel floor": lambda: T.MFCC(n_mfcc=5, melkwargs={"n_mels": 10}),
    "deltas": lambda: nn.Sequential(T.Spectrogram(64), T.ComputeDeltas()),
    "there and back": lambda: nn.Sequential(
        T.Spectrogram(64, power=None), T.InverseSpectrogram(64)
    ),
    "resampling": lambda: T.Resample(16000, 11025),
}


def assert_equals_alone(sealed, module, padded, tolerance=1e-5, fill=torch.nan):
    output = sealed(padded.cleared(fill))
    found = output.unpad() if isinstance(output, PaddedData) else list(output)
    expected = [main_output(module(each[None]))[0] for each in padded.unpad()]
    parameters = list(module.parameters())
    pairs = list(zip(found, expected, strict=True))
    if parameters and torch.is_grad_enabled():
        losses = [sum(each.sin().sum() for each in side) for side in (found, expected)]
        grads = [torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in losses]
        pairs.append([torch.cat([each.flatten() for each in side]) for side in grads])
    for mine, alone in pairs:
        torch.testing.assert_close(mine, alone, rtol=0, atol=tolerance * alone.abs().max().item())


@pytest.mark.filterwarnings("ignore:Sealed")
@pytest.mark.parametrize("name", ON_FEATURES)
def test_on_features(name):
    # The convolution's bias puts values in the padding, which the next layer must not see.
    module = nn.Sequential(nn.Conv1d(C, C, 1), ON_FEATURES[name]()).eval()
    sealed = seal(module, fallback=name in RUN_ALONE)
    for counts in ([41, 30, 17], [12, 90, 89, 55]):
        data = torch.randn(len(counts), C, max(counts))
        assert_equals_alone(sealed, module, PaddedData.from_counts(data, counts, time_dim=2))


@pytest.mark.parametrize("name", ON_SAMPLES)
def test_on_samples(name):
    module = nn.Sequential(Apply(lambda x: x + 1e-6), ON_SAMPLES[name]())
    sealed = seal(module, fallback=False)
    for counts in ([3000, 2001, 1234], [4000, 4000, 4000]):
        data = torch.randn(3, max(counts)) * torch.tensor([[1.0], [1e-5], [0.1]])
        assert_equals_alone(sealed, module, PaddedData.from_counts(data, counts))


@pytest.mark.parametrize("seed", range(12))
def test_random_stacks(seed):
    rng = random.Random(2000 + seed)
    module = nn.Sequential(*random_stack(rng)).eval()
    counts = [rng.randint(20_000, 40_000) for _ in range(3)]
    padded = PaddedData.from_counts(torch.randn(3, max(counts)) / 10, counts)
    assert_equals_alone(seal(module), module, padded, tolerance=1e-4)
