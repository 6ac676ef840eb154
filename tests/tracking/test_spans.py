import math
import random
from fractions import Fraction

import pytest
import torch
import torchaudio.transforms as T
from torch import nn
from torch.nn import functional as F

import lengthwise as lw
from lengthwise.errors import LengthError
from tests.tracking.stacks import Apply, random_stack

INF = math.inf


def smooth(module):
    """The same strides and windows, with a gradient for every step in them."""
    for name, child in module.named_children():
        if isinstance(child, nn.MaxPool1d):
            same = nn.AvgPool1d(child.kernel_size, child.stride, child.padding, child.ceil_mode)
            setattr(module, name, same)
    return module


def by_autograd(module, example, frames, time_dim=-1):
    x = example.clone().requires_grad_()
    output = module(x)
    for frame in frames:
        part = output.select(time_dim, frame)
        (gradient,) = torch.autograd.grad(part, x, torch.rand_like(part) + 1, retain_graph=True)
        steps = gradient.movedim(time_dim, 0).flatten(1).ne(0).any(1).nonzero()
        yield (int(steps.min()), int(steps.max())) if len(steps) else (0, -1)


def is_bounded(stages):
    unbounded = (nn.RNNBase, nn.GroupNorm)
    return not any(isinstance(m, unbounded) for stage in stages for m in stage.modules())


def bounded_stack(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        stages = random_stack(rng)
        is_circular = any(getattr(stage, "padding_mode", "") == "circular" for stage in stages)
        if is_bounded(stages) and not is_circular:
            return nn.Sequential(*stages).eval()


@pytest.mark.parametrize("seed", range(16))
def test_the_span_of_a_random_stack_is_what_autograd_shows(seed):
    module = bounded_stack(seed).double()
    found = lw.length_map(module, torch.randn(1, 9000).double())
    example = torch.randn(1, math.ceil(found.hop * 150) + 4 * found.min_length).double()
    frames = [0, 1, 7, 40, 41, 42, 99]
    assert [found.span(each) for each in frames] == list(
        by_autograd(smooth(module), example, frames)
    )


@pytest.mark.parametrize("seed", range(100, 110))
def test_a_random_stack_in_chunks_equals_the_whole(seed):
    # In float32, the whole is the inexact one: interpolation rounds its positions.
    module, rng = bounded_stack(seed).double(), random.Random(seed)
    counts = [rng.randint(200_000, 300_000), rng.randint(9000, 12_000), 150_000]
    padded = lw.PaddedData.from_counts(torch.randn(3, max(counts)).double(), counts)
    with torch.no_grad():
        result = lw.chunked(module, 30_000)(padded)
        for row, wav in zip(result.unpad(), padded.unpad(), strict=True):
            whole = module(wav[None])[0]
            torch.testing.assert_close(row, whole, rtol=0, atol=1e-5 * max(whole.abs().max(), 1))


@pytest.mark.parametrize("seed", range(200, 230))
def test_with_even_padding_a_frame_lies_at_the_centre_of_its_span(seed):
    rng, stages = random.Random(seed), []
    for _ in range(rng.randint(1, 4)):
        kernel, stride = rng.randint(1, 7), rng.randint(1, 4)
        padding, start = rng.randint(0, kernel // 2), rng.randint(0, 9)
        stages += rng.choice(
            [
                [nn.Conv1d(2, 2, kernel, stride, rng.randint(0, 5), rng.randint(1, 3))],
                [nn.AvgPool1d(kernel, stride, padding, ceil_mode=rng.random() < 0.5)],
                [nn.ConstantPad1d(padding, 0), nn.Conv1d(2, 2, 2 * padding + 1, stride)],
                [Apply(lambda x, start=start: x[..., start::2])],
                [Apply(lambda x, k=kernel, s=stride: x.unfold(2, k, s).sum(-1))],
                [Apply(lambda x: F.pad(x, (0, -x.shape[2] % 3)).unflatten(2, (-1, 3)).sum(-1))],
            ]
        )
    module, example = nn.Sequential(*stages), torch.randn(1, 2, 40_000)
    ((first, last),) = by_autograd(module, example, [30])
    padded = lw.PaddedData(example, [1.0], 2).with_clock(1)
    for way in (lw.Chain(module), lw.Chain(*stages)):
        assert way(padded).times()[0, 30] == (first + last) / 2


@pytest.mark.parametrize(
    ("norm", "span", "lookahead"), [("layer", (3200, 3599), 80), ("group", (-INF, INF), INF)]
)
def test_wav2vec2s_convolutions(norm, span, lookahead):
    transformers = pytest.importorskip("transformers")
    from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2FeatureEncoder

    config = transformers.Wav2Vec2Config(feat_extract_norm=norm, conv_dim=[8] * 7)
    module, wav = Wav2Vec2FeatureEncoder(config).eval(), torch.randn(1, 16000)
    found = lw.length_map(module, wav)
    assert (found.hop, found.span(10), found.lookahead) == (320, span, lookahead)
    assert type(found.hop) is Fraction
    times = lw.Chain(module)(lw.PaddedData(wav, [1.0]).with_clock(16000)).times()
    assert times[0, 10].item() == pytest.approx(3399.5 / 16000, abs=1e-12)


def attention(mask):
    def attend(x):
        steps = torch.arange(x.shape[1])
        return F.scaled_dot_product_attention(x, x, x, mask(steps[:, None], steps))

    return attend


@pytest.mark.parametrize(
    ("module", "span", "lookahead"),
    [
        (nn.LSTM(4, 4, batch_first=True), (-INF, 50), 0),
        (nn.GRU(4, 4, batch_first=True, bidirectional=True), (-INF, INF), INF),
        (lw.nn.LSTM(4, 4, bidirectional=False), (-INF, 50), 0),
        (lambda x: x.cumsum(1), (-INF, 50), 0),
        (lambda x: x - x.mean(1, keepdim=True), (-INF, INF), INF),
        (lambda x: x / float(x.abs().max()), (-INF, INF), INF),
        (lambda x: torch.tensor(x.numpy() - x.numpy().mean()), (-INF, INF), INF),
        (attention(lambda row, key: key <= row), (-INF, 50), 0),
        (attention(lambda row, key: (key - row).abs() <= 3), (47, 53), 3),
        (attention(lambda row, key: key // 8 == row // 8), (48, 55), 7),
        (nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), (-INF, INF), INF),
        (nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Dropout(0.9), nn.LayerNorm(4)), (50, 50), 0),
        (lambda x: F.embedding(x.argmax(-1), torch.eye(4)), (50, 50), 0),
        (lw.nn.Deltas(), (46, 54), 4),
    ],
)
def test_which_ends_are_unbounded(module, span, lookahead):
    found = lw.length_map(module, torch.randn(1, 60, 4))
    assert (found.span(50), found.lookahead) == (span, lookahead)


def test_a_batch_norm_joins_time_only_in_training():
    module, example = nn.BatchNorm1d(4), torch.randn(2, 4, 30)
    assert lw.length_map(module, example, 2).span(5) == (-INF, INF)
    assert lw.length_map(module.eval(), example, 2).span(5) == (5, 5)
    assert module.num_batches_tracked == 0


def test_a_weight_that_starts_at_zero_hides_nothing():
    conv = nn.Conv1d(1, 1, 5)
    nn.init.zeros_(conv.weight)
    assert lw.length_map(conv, torch.randn(1, 1, 30), 2).span(3) == (3, 7)
    assert not conv.weight.any()


def test_a_reach_longer_than_the_first_probe_is_still_bounded():
    module = nn.Sequential(*(nn.Conv1d(8, 8, 3, padding=2**n, dilation=2**n) for n in range(12)))
    assert lw.length_map(module, torch.randn(1, 8, 30), 2).span(9000) == (9000 - 4095, 9000 + 4095)


def test_a_fractional_hop_does_not_drift():
    module = nn.Sequential(T.Resample(44100, 16000), T.Spectrogram(400, hop_length=110))
    found = lw.length_map(module, torch.randn(1, 20000))
    assert found.hop == Fraction(44100 * 110, 16000)
    frame = 16000 * 3600 // 110
    assert sum(found.span(frame)) / 2 == pytest.approx(float(frame * found.hop), abs=2)


def test_what_has_no_hop_says_so():
    with pytest.raises(LengthError, match="pools time away"):
        _ = lw.length_map(lambda x: x.mean(1), torch.randn(1, 30, 4)).hop
    with pytest.raises(LengthError, match="from 0"):
        lw.length_map(nn.Identity(), torch.randn(1, 30)).span(-1)
