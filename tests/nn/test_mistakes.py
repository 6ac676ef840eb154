"""The usual mistakes get a short message with the remedy."""

import pytest
import torch

import lengthwise as lw
from lengthwise import nn
from lengthwise.errors import ConfigError, LengthError
from tests.nn.cases import CASES, pad

SIZED = {name: case for name, case in CASES.items() if "input_size" in case.options}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_plain_tensor_is_refused(case):
    with pytest.raises(LengthError, match=f"{case.layer.__name__} takes a PaddedData.*from_counts"):
        case.build()(case.batch().data)


@pytest.mark.parametrize("case", SIZED.values(), ids=SIZED)
def test_features_with_time_last_are_refused_until_declared(case):
    data, layer = torch.randn(2, 8, 30), case.build().eval()
    with pytest.raises(LengthError, match=r"built for 8 features.*\(2, 8, 30\).*time_dim=-1"):
        layer(lw.PaddedData(data, [1.0, 0.5]))
    declared = layer(lw.PaddedData(data, [1.0, 0.5], time_dim=-1))
    transposed = layer(lw.PaddedData(data.transpose(1, 2), [1.0, 0.5]))
    if isinstance(declared, lw.PaddedData):
        declared, transposed = declared.data.movedim(declared.time_dim, 1), transposed.data
    torch.testing.assert_close(declared, transposed)


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.Fbank(8000, center=False), (199,), "at least 200 samples"),
        (nn.Fbank(8000), (0,), "at least 1 sample"),
        (nn.KaldiFbank(8000), (199,), "at least 200 samples"),
        (nn.KaldiMFCC(8000, snip_edges=False), (39,), "at least 40 samples"),
        (nn.MeanPooling(), (0, 8), "at least 1 frame"),
        (nn.StatisticsPooling(), (0, 8), "at least 1 frame"),
        (nn.AttentivePooling(8), (0, 8), "at least 1 frame"),
        (nn.ConvSubsampling(8, 4), (0, 8), "at least 1 frame"),
        (nn.GRU(8, 4), (0, 8), "at least 1 frame"),
        (nn.Conformer(8, num_layers=1), (0, 8), "at least 1 frame"),
    ],
)
def test_a_short_utterance_is_named_with_the_minimum(layer, shape, message):
    enough = torch.ones(shape[0] + 1, *shape[1:])
    layer(pad([enough]))
    with pytest.raises(LengthError, match=rf"{message}, but utterance 1 \('u1'\) has {shape[0]}\."):
        layer(pad([enough, torch.ones(shape)]))
    with pytest.raises(LengthError, match="no utterances"):
        layer(lw.PaddedData.from_counts(enough[None][:0], []))


@pytest.mark.parametrize(
    ("layer", "utterance", "message"),
    [
        (nn.Fbank(8000), torch.ones(900, 2), "mono waveforms.*Average the channels"),
        (nn.Fbank(8000), torch.ones(900, dtype=torch.int16), "Divide 16-bit samples by 32768"),
        (nn.UtteranceNorm(), torch.ones(9, 4, dtype=torch.complex64), "magnitude"),
        (nn.SpecAugment(), torch.ones(900), "Compute features first"),
        (nn.BatchNorm(9), torch.ones(9), "built for 9 features"),
        (nn.LSTM(8, 4), torch.ones(9, 2, 4), "Flatten"),
        (nn.LSTM(8, 4), torch.ones(9, 5), "the stage before it"),
        (nn.PadTo(5), torch.ones(9), r"holds 5 steps, but utterance 0 \('u0'\) has 9.*truncate"),
    ],
)
def test_the_wrong_data_is_refused(layer, utterance, message):
    with pytest.raises(LengthError, match=message):
        layer(pad([utterance], fill=0))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Fbank(40), "sample rate comes first"),
        (lambda: nn.Fbank(16000, win_ms=0.025), "milliseconds"),
        (lambda: nn.Fbank(16000, n_fft=256), "shorter than the window of 400"),
        (lambda: nn.Fbank(8000, f_max=8000), "f_max <= 4000"),
        (lambda: nn.Fbank(8000, window="hanning"), "choose from hann"),
        (lambda: nn.MFCC(8000, n_mfcc=41), "n_mfcc from 1 to 40"),
        (lambda: nn.KaldiFbank(8000, n_mels=200), "fewer filters"),
        (lambda: nn.Resample(16000, 15999), "common divisor"),
        (lambda: nn.Resample(16000, 0), "new_rate above 0"),
        (lambda: nn.SpeedPerturb([90, 100]), "not percentages"),
        (lambda: nn.SpeedPerturb(16000), "list of factors"),
        (lambda: nn.SpecAugment(probability=50), "probability from 0 to 1"),
        (lambda: nn.GroupNorm(8, 4), "number of groups comes first"),
        (lambda: nn.GlobalNorm(4, mean=[0.0] * 4), "both mean and std"),
        (lambda: nn.GlobalNorm(4, mean=[0.0], std=[1.0]), "4 finite numbers as mean"),
        (lambda: nn.ConvSubsampling(8, 8, factor=3), "power of 2"),
        (lambda: nn.Conformer(12), "multiple of 8"),
        (lambda: nn.Conformer(8, kernel_size=4), "odd kernel_size"),
    ],
)
def test_wrong_options_are_refused(build, message):
    with pytest.raises(ConfigError, match=message):
        build()
