import json
import math

import lightning as L
import pytest
import torch
import torchaudio.transforms as T
from torch import nn
from torch.nn import functional as F

import lengthwise as lw
from lengthwise.errors import ConfigError, LengthError
from lengthwise.testing import assert_padding_invariant

SIZE = 8


class Own(nn.Module):
    """Runs a function of its input and its layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def conv(left, right, stride=1):
    layer = nn.Conv1d(SIZE, SIZE, left + right + stride, stride)
    return Own(lambda x, conv: conv(F.pad(x.mT, (left, right))).mT, layer)


def time_last(layer):
    return Own(lambda x, layer: layer(x.mT).mT, layer)


def attention(diagonal):
    def attend(x, layer):
        hidden = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(diagonal)
        return layer(x, x, x, attn_mask=hidden)[0]

    return Own(attend, nn.MultiheadAttention(SIZE, 2, batch_first=True))


def recurrent(kind, both_ways=False):
    layer = kind(SIZE, SIZE // (1 + both_ways), batch_first=True, bidirectional=both_ways)
    return Own(lambda x, rnn: rnn(x)[0], layer)


def in_blocks(x):
    blocks = torch.arange(x.shape[1]) // 4
    return F.scaled_dot_product_attention(x, x, x, blocks[:, None] >= blocks)


def by_fft(x, shift=0):
    size, kernel = 2 * x.shape[1] + 16, torch.linspace(1, 0.1, 8)[:, None]
    product = torch.fft.rfft(x, size, 1) * torch.fft.rfft(kernel, size, 0)
    return torch.fft.irfft(product, size, 1)[:, shift : shift + x.shape[1]]


def by_hand(x):
    scores = (x @ x.mT / 8).masked_fill(torch.ones(x.shape[1], x.shape[1]).triu(1).bool(), -1e9)
    return scores.softmax(-1) @ x


def frames():
    torch.manual_seed(0)
    return lw.PaddedData.from_counts(torch.randn(2, 40, SIZE), [40, 31]).cleared()


def waves(*shape):
    torch.manual_seed(0)
    data = 0.1 * torch.randn(2, *shape, 4000)
    return lw.PaddedData.from_counts(data, [4000, 3100], -1).cleared()


def faults(report):
    return [each.stage for each in report.findings if each.kind == "lookahead"]


PLANTED = {
    "centred convolution": (time_last(nn.Conv1d(SIZE, SIZE, 5, padding=2)), "1.layers.0", 2),
    "one step of right padding": (conv(3, 1), "1.layers.0", 1),
    "group norm": (time_last(nn.GroupNorm(2, SIZE)), "1.layers.0", math.inf),
    "instance norm": (time_last(nn.InstanceNorm1d(SIZE)), "1.layers.0", math.inf),
    "mean in its own code": (Own(lambda x, f: f(x - x.mean(1, True)), nn.Tanh()), "1", math.inf),
    "mask off by one": (attention(2), "1.layers.0", 1),
    "no mask": (nn.TransformerEncoderLayer(SIZE, 2, 8, batch_first=True), "1.self_attn", math.inf),
    "blocks": (Own(in_blocks), "1", 3),
    "two-way LSTM": (recurrent(nn.LSTM, both_ways=True), "1.layers.0", math.inf),
    "centred pool": (time_last(nn.MaxPool1d(3, 1, 1)), "1.layers.0", 1),
    "floor under the peak": (Own(lambda x: x.maximum(x.amax((1, 2), True) - 40)), "1", math.inf),
    "squeeze and excitation": (
        Own(lambda x, pool: x * pool(x.mT).mT.sigmoid(), nn.AdaptiveAvgPool1d(1)),
        "1",
        math.inf,
    ),
    "linear interpolation": (time_last(nn.Upsample(None, 2, "linear")), "1.layers.0", 1),
    "deltas": (Own(lambda x: T.ComputeDeltas()(x.mT).mT), "1", 2),
    "one step, after a filter by FFT": (
        Own(lambda x, f: f(by_fft(x)), conv(0, 1)),
        "1.layers.0.layers.0",
        math.inf,
    ),
    "a centred filter by FFT": (Own(lambda x: by_fft(x, 6)), "1", math.inf),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_blamed(name):
    fault, stage, steps = PLANTED[name]
    report = lw.audit(nn.Sequential(conv(2, 0), fault, conv(4, 0)).eval(), frames(), lookahead=0)
    assert faults(report) == [stage]
    assert (report.lookahead["0"], report.lookahead["1"]) == (0, steps)
    assert not report.ok


def test_a_decibel_floor_shows_though_the_batch_never_reaches_it():
    spectra = T.Spectrogram(200, hop_length=80, center=False)
    floored, fixed = (nn.Sequential(spectra, T.AmplitudeToDB(top_db=n)) for n in (80, None))
    assert faults(lw.audit(floored, waves(), lookahead=120)) == ["1"]
    assert faults(lw.audit(fixed, waves(), lookahead=120)) == []
    assert faults(lw.audit(fixed, waves(), lookahead=119)) == ["0"]
    ours = lw.Chain(lw.nn.Fbank(8000, n_mels=SIZE), nn.Tanh())
    assert faults(lw.audit(ours, waves(), lookahead=400)) == ["0"]


def test_the_first_stage_to_pass_the_limit_is_blamed_in_the_inputs_steps():
    model = nn.Sequential(conv(1, 1, stride=4), conv(1, 1), conv(1, 1), conv(1, 1))
    report = lw.audit(model, frames(), lookahead=5)
    assert [report.lookahead[name] for name in "0123"] == [1, 5, 9, 13]
    assert faults(report) == ["2.layers.0"]
    assert "9 steps ahead" in str(report)
    assert json.loads(report.to_json())["lookahead"][""] == 13
    assert faults(lw.audit(model, frames(), lookahead=13)) == []


CAUSAL = {
    "left padding": (conv(6, 0), 0),
    "strided": (nn.Sequential(conv(2, 0, stride=2), conv(3, 0, stride=3)), 0),
    "chomped": (Own(lambda x, f: f(x.mT)[..., :-4].mT, nn.Conv1d(SIZE, SIZE, 3, 1, 4, 2)), 0),
    "transposed": (Own(lambda x, f: f(x.mT)[..., :-2].mT, nn.ConvTranspose1d(SIZE, 4, 4, 2)), 0),
    "LSTM": (recurrent(nn.LSTM), 0),
    "GRU": (lw.nn.GRU(SIZE, SIZE, bidirectional=False), 0),
    "masked attention": (attention(1), 0),
    "attention by hand": (Own(by_hand), 0),
    "attention in blocks": (Own(in_blocks), 3),
    "running mean": (Own(lambda x: x - x.cumsum(1) / torch.ones_like(x).cumsum(1)), 0),
    "batch norm": (time_last(nn.BatchNorm1d(SIZE)), 0),
    "a delay that makes up for it": (
        nn.Sequential(conv(2, 2), Own(lambda x: F.pad(x, (0, 0, 2, -2)))),
        0,
    ),
    "sealed": (lw.seal(nn.Sequential(conv(2, 1), recurrent(nn.GRU))), 1),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_module_stays_within_its_delay(name):
    module, delay = CAUSAL[name]
    report = lw.audit(module.eval(), frames(), lookahead=delay)
    assert (faults(report), report.lookahead[""]) == ([], delay)


def test_a_causal_filter_by_fft_is_no_fault_and_is_mentioned():
    report = lw.audit(Own(by_fft), frames(), lookahead=0)
    assert faults(report) == []
    assert any("could not be bounded" in note for note in report.notes)


@pytest.mark.parametrize("name", ["Encodec", "Mimi"])
@pytest.mark.parametrize("is_causal", [True, False])
def test_the_codecs_are_causal_only_if_configured_so(name, is_causal):
    transformers = pytest.importorskip("transformers")
    sizes = {"num_filters": 2, "hidden_size": 8, "upsampling_ratios": [4, 2], "codebook_size": 16}
    if name == "Mimi":
        sizes |= {"num_hidden_layers": 1, "upsample_groups": 8, "codebook_dim": 8}
    config = getattr(transformers, f"{name}Config")(use_causal_conv=is_causal, **sizes)
    model = getattr(transformers, f"{name}Model")(config).eval()
    latents = frames().with_data(frames().data.mT, time_dim=2)
    for part, given in ((model.encoder, waves(1)), (model.decoder, latents)):
        report = lw.audit(nn.Sequential(part), given, lookahead=0)
        assert bool(faults(report)) != is_causal
        assert (report.lookahead[""] == 0) == is_causal


def test_the_assertion_takes_the_option_too():
    assert_padding_invariant(lw.seal(conv(1, 1)), frames(), lookahead=1)
    with pytest.raises(AssertionError, match="1 look-ahead fault"):
        assert_padding_invariant(lw.seal(conv(1, 1)), frames(), lookahead=0)
    with pytest.raises(AssertionError, match="look-ahead was not checked"):
        assert_padding_invariant(lambda x: x[:, 0], frames(), lookahead=0)
    with pytest.raises(ConfigError, match="count of input steps"):
        lw.audit(conv(1, 1), frames(), lookahead=0.02)


class Streaming(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.front = lw.nn.Fbank(8000, n_mels=SIZE, center=False, top_db=None)
        self.first, self.second = lw.Chain(conv(1, 1)), lw.Chain(conv(1, 1))

    def training_step(self, batch):
        return self.second(self.first(self.front(batch.wav))).data.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


@pytest.mark.parametrize(("allowed", "blamed"), [(280, []), (279, ["second.0.layers.0"])])
def test_the_callback_adds_up_the_calls_of_a_step(allowed, blamed):
    check = lw.callbacks.LeakCheck("raise", lookahead=allowed)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_steps=1, callbacks=[check], accelerator="cpu", **options)
    data = lw.SpeechDataModule("demo:train", sample_rate=8000, batch_size=4)
    if blamed:
        with pytest.raises(LengthError, match="280 steps ahead"):
            trainer.fit(Streaming(), data)
    else:
        trainer.fit(Streaming(), data)
    assert [each.stage for each in check.findings] == blamed
    assert [check.report.lookahead[name] for name in ("front", "first")] == [120, 200]
