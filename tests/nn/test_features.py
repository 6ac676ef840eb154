"""Spectra, features and resampling against torch, torchaudio and SpeechBrain."""

import math

import pytest
import torch
import torchaudio.transforms as T
from hypothesis import given, settings
from hypothesis import strategies as st

import lengthwise as lw
from lengthwise import nn
from lengthwise.errors import LengthError
from tests.nn.cases import assert_close, pad


@pytest.fixture
def waves():
    """Loud, quiet, and silent at first: a floor taken from the batch would show."""
    late = torch.randn(4001) * (torch.arange(4001) > 2000)
    return [torch.randn(16000) / 4, torch.randn(9600) / 1e4, late]


def assert_each_equals(found, waves, reference, tolerance=2e-5):
    for ours, wave in zip(found.unpad(), waves, strict=True):
        assert_close(ours, reference(wave), tolerance)


def test_the_counts_of_the_usual_example():
    wav = lw.PaddedData(torch.randn(2, 16000), [1.0, 0.6])
    features = nn.Fbank(16000, n_mels=40)(wav)
    assert features.data.shape == (2, 101, 40)
    assert features.mask().sum(1).tolist() == [101, 61]
    assert nn.Resample(16000, 8000)(wav).counts.tolist() == [8000, 4800]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"center": False, "n_fft": 512}, {"center": False, "n_fft": 512}),
        (
            {"n_fft": 511, "f_min": 60.0, "f_max": 7000.0},
            {"n_fft": 511, "f_min": 60, "f_max": 7000},
        ),
        ({"filters": "slaney"}, {"mel_scale": "slaney", "norm": "slaney"}),
        (
            {"window": "blackman", "pad_mode": "replicate"},
            {"window_fn": torch.blackman_window, "pad_mode": "replicate"},
        ),
    ],
)
def test_fbank_equals_torchaudio_on_each_utterance(waves, ours, theirs):
    mel = T.MelSpectrogram(16000, win_length=400, hop_length=160, n_mels=40, **theirs)
    decibels = T.AmplitudeToDB(top_db=80)
    assert_each_equals(nn.Fbank(16000, **ours)(pad(waves)), waves, lambda x: decibels(mel(x)).T)


def test_a_long_batch_done_in_blocks_equals_torchaudio():
    waves = [torch.randn(200_000), torch.randn(123_457)]
    mel = T.MelSpectrogram(16000, hop_length=160, n_mels=40)
    assert_each_equals(nn.Fbank(16000)(pad(waves)), waves, lambda x: 10 * mel(x).log10().T)


def test_mfcc_and_deltas_equal_torchaudio(waves):
    mfcc = T.MFCC(16000, 13, melkwargs={"hop_length": 160, "n_mels": 40})
    delta = T.ComputeDeltas(5)

    def reference(wave):
        static = mfcc(wave)
        return torch.cat([static, delta(static), delta(delta(static))]).T

    assert_each_equals(nn.Deltas()(nn.MFCC(16000)(pad(waves))), waves, reference)


def test_fbank_and_deltas_equal_speechbrain(waves):
    theirs = pytest.importorskip("speechbrain.lobes.features").Fbank(deltas=True)
    ours = nn.Fbank(16000, filters="speechbrain", window="hamming", pad_mode="constant")
    assert_each_equals(nn.Deltas()(ours(pad(waves))), waves, lambda x: theirs(x[None])[0])


@pytest.mark.parametrize("time_dim", [1, 2])
def test_an_axis_with_one_channel_is_mono(waves, time_dim):
    channels = pad([wave[:, None] for wave in waves], time_dim=time_dim)
    assert torch.equal(nn.Fbank(16000)(channels).data, nn.Fbank(16000)(pad(waves)).data)


def test_silence_and_a_single_sample_give_finite_values_and_gradients():
    batch = pad([torch.zeros(800), torch.ones(1)])
    batch.data.requires_grad_()
    features = nn.Fbank(16000)(batch)
    assert features.counts.tolist() == [6, 1]
    assert_close(features.unpad()[0], torch.full((6, 40), -100.0))
    nn.StatisticsPooling()(nn.UtteranceNorm()(features)).sum().backward()
    assert batch.data.grad.isfinite().all()


@pytest.mark.parametrize(
    "layer", [nn.Fbank(800, n_mels=4, top_db=10), nn.KaldiMFCC(800, n_mels=4, n_mfcc=3)]
)
def test_gradients_are_the_true_ones(layer):
    data = torch.randn(2, 40, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: layer(lw.PaddedData.from_counts(x, [40, 29])).data, data, fast_mode=True
    )


@settings(max_examples=25)
@given(
    st.integers(8, 64),
    st.integers(1, 4),
    st.integers(0, 9),
    st.lists(st.integers(80, 300), min_size=1, max_size=3),
)
def test_stft_and_its_inverse_equal_torch_and_restore_the_audio(size, hop, spare, counts):
    options = {"win_ms": size, "hop_ms": hop, "n_fft": size + spare}
    theirs = (size + spare, hop, size, torch.hann_window(size))
    waves = [torch.randn(count) for count in counts]
    wav = pad(waves, extra=5)
    spectra = nn.STFT(1000, **options)(wav)
    assert_each_equals(spectra, waves, lambda x: torch.stft(x, *theirs, return_complex=True).T)
    inverse = nn.ISTFT(1000, **options)
    assert_each_equals(inverse(spectra, wav), waves, lambda x: x, 1e-4)
    changed = spectra.with_data(spectra.data * torch.rand(spectra.data.shape)).cleared(math.nan)
    for like in (wav, None):
        for ours, each, count in zip(
            inverse(changed, like).unpad(), changed.unpad(), counts, strict=True
        ):
            assert_close(ours, torch.istft(each.T, *theirs, length=like and count), 1e-4)


@pytest.mark.parametrize("time_dim", [1, 2])
def test_the_inverse_restores_channels_and_dtype(time_dim):
    wav = pad([torch.randn(900, 2), torch.randn(333, 2)], time_dim=time_dim).to(torch.bfloat16)
    spectra = nn.STFT(8000)(wav)
    assert spectra.data.shape == (2, 12, 2, 101)
    back = nn.ISTFT(8000)(spectra, like=wav)
    assert (back.time_dim, back.data.dtype) == (time_dim, torch.bfloat16)
    assert_close(back.data, wav.cleared().data)


def test_the_inverse_refuses_audio_that_is_not_the_spectras_own():
    spectra = nn.STFT(8000)(pad([torch.randn(900), torch.randn(333)]))
    with pytest.raises(LengthError, match=r"utterance 1 \('u1'\) 7 frames, not 5"):
        nn.ISTFT(8000)(spectra, pad([torch.randn(900), torch.randn(500)]))
    with pytest.raises(LengthError, match="holds 1 utterances and the spectra 2"):
        nn.ISTFT(8000)(spectra, pad([torch.randn(900)]))
    with pytest.raises(LengthError, match="complex spectra.*magnitudes"):
        nn.ISTFT(8000)(spectra.with_data(spectra.data.abs()))


@pytest.mark.parametrize("rates", [(16000, 8000), (8000, 16000), (44100, 16000), (16000, 22050)])
def test_resample_equals_torchaudio(waves, rates):
    theirs = T.Resample(*rates, dtype=torch.float64)
    assert_each_equals(nn.Resample(*rates)(pad(waves)), waves, lambda x: theirs(x.double()))


@pytest.mark.parametrize(
    ("rates", "count", "expected"),
    [((16000, 22050), 47561, 65546), ((44100, 16000), 180697, 65560)],
)
def test_resample_keeps_the_sample_that_torchaudio_rounds_away(rates, count, expected):
    assert nn.Resample(*rates)(pad([torch.randn(count)])).counts.tolist() == [expected]


def test_rounding_in_resampling_does_not_show_in_the_empty_band():
    front = torch.nn.Sequential(nn.Resample(8000, 16000), nn.Fbank(16000), nn.UtteranceNorm())
    waves = [(torch.randn(count) / 100).cumsum(0) for count in (9000, 2500, 7001, 4000)]
    assert_each_equals(front(pad(waves)), waves, lambda x: front(pad([x])).data[0], 1e-5)
