import copy
import dataclasses
import gc
import io
import pickle
import weakref

import pytest
import torch
import torchaudio.transforms as T
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import lengthwise as lw
from lengthwise.errors import LengthError
from lengthwise.recipes.encoder import RandomTempo
from tests.tracking.stacks import Apply

RATE, STARTS = 8000, torch.tensor([3600.0, 0.25], dtype=torch.float64)


def clicks(at=(5000, 2222), counts=(8000, 6001)):
    data = torch.zeros(2, max(counts))
    data[[0, 1], at] = 1
    wav = lw.PaddedData.from_counts(data, counts).with_clock(RATE, STARTS)
    return wav, STARTS + torch.tensor(at).double() / RATE


def loudest(frames):
    """The time of each utterance's loudest frame, and the step."""
    values = frames.data.abs() if frames.data.is_complex() else frames.data
    energy = values.movedim(frames.time_dim, 1).reshape(2, frames.width, -1).sum(-1)
    peaks = energy.masked_fill(~frames.mask(), -torch.inf).argmax(1)
    times = frames.times()
    return times[[0, 1], peaks], (times[:, 1] - times[:, 0]).abs()


def bump(kernel, stride, padding=0, kind=nn.Conv1d):
    conv = kind(1, 1, kernel, stride, padding, bias=False)
    conv.weight.data[:] = torch.hann_window(kernel + 2, periodic=False)[1:-1]
    return conv


def channel(x):
    return x[:, None]


class Halve(nn.Module):
    def forward(self, wav: lw.PaddedData):
        data = F.avg_pool1d(wav.data[:, None], 4)[:, 0]
        return wav.with_data(data, counts=wav.host_counts // 4)


STRIDED = nn.Sequential(Apply(channel), bump(31, 5, 4), bump(9, 4))
FRONT_ENDS = {
    "Fbank": lw.nn.Fbank(RATE, n_mels=8),
    "MFCC's filters, not centred": lw.nn.Fbank(RATE, n_mels=8, center=False, n_fft=512),
    "STFT and back": lw.Chain(lw.nn.STFT(RATE), lw.nn.ISTFT(RATE)),
    "Kaldi": lw.nn.KaldiFbank(RATE, remove_dc_offset=False),
    "Kaldi, not snipped": lw.nn.KaldiFbank(RATE, snip_edges=False, remove_dc_offset=False),
    "Kaldi, sealed": lw.seal(lw.nn.KaldiFbank(RATE, snip_edges=False, remove_dc_offset=False)),
    "Resample": lw.nn.Resample(RATE, 11025),
    "SpeedPerturb": lw.nn.SpeedPerturb((0.8, 1.3)),
    "Reverse and PadTo": lw.Chain(lw.nn.Reverse(), lw.nn.PadTo(9000)),
    "RandomTempo": lw.Chain(lw.nn.Fbank(RATE, n_mels=8, win_ms=60), RandomTempo().eval()),
    "torchaudio": lw.Chain(T.Resample(RATE, 11025), T.Spectrogram(256, hop_length=110)),
    "convolutions": lw.Chain(STRIDED),
    "sealed": lw.seal(nn.Sequential(STRIDED, nn.GroupNorm(1, 1))),
    "chunked": lw.chunked(STRIDED, 1000),
    "transposed": lw.Chain(channel, bump(9, 2, 1), bump(7, 3, 2, nn.ConvTranspose1d)),
    "interpolated": lw.Chain(channel, nn.Upsample(scale_factor=2.5, mode="linear")),
    "cropped": lw.Chain(lambda x: x[:, 300:-7], lambda x: x.split([9, x.shape[1] - 9], 1)[1]),
    "the user's own counts": lw.Chain(Halve(), Halve()),
}


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_a_click_is_found_within_half_a_frame(name):
    wav, truth = clicks()
    frames = FRONT_ENDS[name](wav)
    found, step = loudest(frames)
    assert frames.times().dtype == torch.float64
    assert ((found - truth).abs() <= step / 2 + 1e-9).all()


def test_subsampling_keeps_frame_zero_and_multiplies_the_step():
    frames = lw.PaddedData(torch.randn(1, 40, 8), [1.0]).with_clock(100, 7)
    times = lw.nn.ConvSubsampling(8, 8)(frames).times()
    assert times[0, :3].tolist() == pytest.approx([7, 7.04, 7.08])


@pytest.mark.parametrize(
    "causal",
    [
        nn.Sequential(nn.ConstantPad1d((6, 0), 0), nn.Conv1d(2, 2, 7)),
        nn.Sequential(nn.Conv1d(2, 2, 7, padding=6), Apply(lambda x: x[..., :-6])),
        nn.Sequential(Apply(lambda x: torch.cat([x[..., :1]] * 6 + [x], 2)), nn.Conv1d(2, 2, 7)),
        nn.Conv1d(2, 2, 4, padding="same"),
        Apply(lambda x: x.flip(2).cumsum(2).flip(2)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_lopsided_padding_leaves_frames_where_they_were(causal):
    given = lw.PaddedData(torch.randn(1, 2, 50), [1.0], 2).with_clock(10, 3)
    assert torch.equal(lw.Chain(causal)(given).times(), given.times())


def test_a_causal_stride_and_its_transposition_meet_again():
    down = nn.Sequential(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(2, 2, 8, 4))
    up = nn.Sequential(nn.ConvTranspose1d(2, 2, 8, 4), Apply(lambda x: x[..., :-4]))
    given = lw.PaddedData(torch.randn(1, 2, 48), [1.0], 2).with_clock(1)
    assert lw.Chain(down)(given).times()[0, :2].tolist() == [1.5, 5.5]
    assert torch.equal(lw.Chain(down, up)(given).times(), given.times())


def to_multiple(block, pool):
    return lambda x: pool(F.pad(x, (0, -x.shape[2] % block)))


def mean_of(size):
    return lambda x: F.avg_pool1d(x, size)


# On a ramp, each of these gives a frame the value of its own time.
AVERAGES = {
    "silence after": lambda x: F.pad(x, (0, 400)),
    "silence before": lambda x: F.avg_pool1d(F.pad(x, (400, 0)), 25, 10),
    "silence joined on": lambda x: F.avg_pool1d(torch.cat([x[..., :1] * 0] * 9 + [x], 2), 2),
    "silence after, then a cut": lambda x: F.avg_pool1d(F.pad(x, (0, 400)), 9, 4)[..., :-3],
    "a negative pad": lambda x: F.pad(x, (-100, 0)),
    "a pad, then a longer cut": lambda x: F.pad(x, (100, 100))[..., 150:],
    "a pad, then a strided cut": lambda x: F.pad(F.pad(x, (10, 0))[..., 10::2], (9, 9)),
    "blocks of 64 in fours": to_multiple(64, mean_of(4)),
    "blocks of 512 in 441s": to_multiple(512, mean_of(441)),
    "blocks of 16000 in 160s": to_multiple(16000, mean_of(160)),
    "blocks of 512, sliced": to_multiple(512, lambda x: x[..., 3::320]),
    "blocks of 512, stacked": to_multiple(512, lambda x: x.unflatten(2, (-1, 8)).mean(3)),
}


@pytest.mark.parametrize("name", AVERAGES)
@pytest.mark.parametrize("count", [2003, 8000])
def test_pads_cuts_and_blocks_neither_shift_the_clock_nor_let_it_drift(name, count):
    ramp = lw.PaddedData(torch.arange(count).double()[None, None], [1.0], 2).with_clock(1)
    frames = lw.Chain(AVERAGES[name])(ramp)
    times = frames.times()[0]
    inside = (times > 250) & (times < count - 250)
    assert inside.sum() > 2 and torch.allclose(times[inside], frames.data[0, 0, inside])


def test_silence_that_is_added_before_a_causal_stride_does_not_move_its_frames():
    down = [nn.ConstantPad1d((4, 0), 0), nn.Conv1d(2, 2, 8, 4)]
    given = lw.PaddedData(torch.randn(1, 2, 48), [1.0], 2).with_clock(1)
    for sides, first in (((0, 40), 1.5), ((40, 0), -38.5)):
        module = nn.Sequential(nn.ConstantPad1d(sides, 0), *down)
        assert lw.Chain(module)(given).times()[0, 0] == first


class Thinning(nn.Module):
    def forward(self, x):
        return x[:, :: 2 if self.training else 4]


def test_a_result_keeps_its_times_and_not_its_module():
    model, wav = lw.Chain(Thinning(), lw.seal(nn.AvgPool1d(3))), clicks()[0]
    frames, inner = model(wav), weakref.ref(model[0])
    model.eval()(wav)
    del model
    gc.collect()
    assert inner() is None
    assert torch.allclose(frames.times()[:, 1], STARTS + 8 / RATE, rtol=0)


def test_a_stage_that_is_probed_only_after_a_change_has_no_times():
    class Own(Thinning):
        def forward(self, wav: lw.PaddedData):
            counts = wav.host_counts // (2 if self.training else 4)
            return wav.with_data(super().forward(wav.data), counts=counts)

    frames = (model := lw.Chain(Own()))(clicks()[0])
    model.eval()
    with pytest.raises(LengthError, match="before the change"):
        frames.times()


def test_the_clock_lasts_through_thousands_of_stages():
    model, frames = lw.Chain(nn.Tanh()), clicks()[0]
    for _ in range(3000):
        frames = model(frames)
    assert torch.equal(pickle.loads(pickle.dumps(frames)).times(), clicks()[0].times())


def test_a_random_tempo_stretches_the_clock():
    torch.manual_seed(0)
    given = lw.PaddedData(torch.arange(200.0).expand(3, -1)[..., None], [1.0] * 3).with_clock(1)
    result = RandomTempo()(given)
    assert result.host_counts.unique().numel() == 3
    assert ((result.times() - result.data[..., 0]).abs()[result.mask()] <= 1).all()


@pytest.mark.parametrize(
    ("stage", "cause"),
    [
        (lambda x: x.flip(1), "reverses time"),
        (lambda x: x[:, x.shape[1] // 2 :], "a share of its length"),
        (lambda x: x[:, x.shape[1] % 8 :], "depends on the length"),
        (lambda x: x[:, :-9].mean() + x[:, 9:], "at two places"),
        (lambda x: x[:, : x.shape[1] // 2], "a share of its length"),
        (lambda x: torch.cat([x, x], 1), "a share of its length"),
        (lambda x: x.repeat(1, 2, 1), "a share of its length"),
        (lambda x: x.index_select(1, torch.arange(9, x.shape[1])), "index_select changes"),
        (lambda x: torch.fft.irfft(torch.fft.rfft(x, dim=1), x.shape[1] + 9, 1), "unknown way"),
        (lw.nn.SpecAugment(time_warp=5), "time_warp"),
    ],
)
def test_frames_on_no_even_grid_have_no_times(stage, cause):
    frames = lw.Chain(stage)(lw.PaddedData(torch.randn(1, 50, 4), [1.0]).with_clock(100))
    with pytest.raises(LengthError, match=cause):
        frames.times()


def test_without_a_clock_the_error_says_how_to_give_one():
    wav, _ = clicks()
    for lost in (lw.nn.Fbank(RATE)(lw.PaddedData(*wav)), lw.nn.Fbank(RATE)(Halve()(wav))):
        with pytest.raises(LengthError, match=r"with_clock\(rate, start\)"):
            lost.times()
    for rate in (0, [1, 2, 3], torch.nan):
        with pytest.raises(LengthError, match="a rate above 0"):
            wav.with_clock(rate)


def test_nothing_is_probed_for_times_until_they_are_asked_for():
    calls = []

    class Counting(Halve):
        def forward(self, wav: lw.PaddedData):
            calls.append(wav.width)
            return super().forward(wav)

    frames = lw.Chain(Counting())(clicks()[0])
    assert len(calls) == 1
    frames.times()
    assert len(calls) > 1


def test_the_clock_survives_copies_casts_and_files():
    frames = lw.Chain(STRIDED)(clicks()[0])
    frames = frames.with_data(frames.data.detach())
    torch.save(frames, file := io.BytesIO())
    copies = [
        copy.deepcopy(frames),
        pickle.loads(pickle.dumps(frames)),
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        frames.to(torch.bfloat16),
        dataclasses.replace(frames, data=frames.data + 1),
        pytree.tree_map(torch.clone, frames),
    ]
    assert all(torch.equal(each.times(), frames.times()) for each in copies)


@pytest.mark.parametrize("wrap", [lw.Chain, lw.seal])
def test_compiled_code_carries_the_clock_in_one_graph(wrap):
    model, graphs = lw.Chain(lw.nn.Resample(RATE, 4000), wrap(copy.deepcopy(STRIDED))).eval(), []
    wav, _ = clicks()
    model(wav)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for start in (1.0, 2.0, 3.0):
        given = wav.with_clock(RATE, start)
        assert torch.equal(compiled(given).times(), model(given).times())
    assert len(graphs) == 1
