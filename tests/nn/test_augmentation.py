import pytest
import torch
import torchaudio.functional as AF

from lengthwise import nn
from tests.nn.cases import assert_close, pad


def ones(count, copies, bins=12):
    """Many short utterances beside one that makes the padding wide."""
    return pad([torch.ones(400, bins), *[torch.ones(count, bins)] * copies])


@pytest.mark.parametrize("layer", [nn.SpecAugment(time_warp=5), nn.SpeedPerturb([0.9])])
def test_eval_mode_changes_nothing_and_draws_nothing(layer):
    batch, state = ones(20, 3), torch.get_rng_state()
    assert layer.eval()(batch) is batch
    assert torch.equal(torch.get_rng_state(), state)


def test_stretches_fall_anywhere_inside_the_real_frames_and_keep_their_limits():
    layer = nn.SpecAugment(freq_masks=0, time_masks=1, time_width=50, time_ratio=0.25)
    hidden = layer(ones(20, 600)).data[1:, :20, 0] == 0
    assert set(hidden.sum(1).tolist()) == set(range(6))
    # A stretch that ran into the padding would come out shorter than it was drawn.
    assert hidden.sum(1).float().mean() == pytest.approx(2.5, abs=0.2)
    assert hidden.any(0).all()
    assert (hidden.int().diff(dim=1).abs().sum(1) <= 2).all()


def test_bands_cover_all_real_frames_and_keep_their_limit():
    hidden = (
        nn.SpecAugment(freq_masks=1, freq_width=4, time_masks=0)(ones(20, 300)).data[1:, :20] == 0
    )
    assert torch.equal(hidden.all(1), hidden.any(1))
    assert set(hidden[:, 0].sum(1).tolist()) == set(range(5))
    assert hidden[:, 0].any(0).all()


def test_the_mean_fill_is_the_utterances_own():
    alone = [torch.randn(50, 12) + 5, torch.randn(30, 12) - 5]
    for found, x in zip(nn.SpecAugment(fill="mean")(pad(alone)).unpad(), alone, strict=True):
        assert_close(found[found != x].unique(), x.mean()[None])


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 9, 60])
def test_warping_keeps_the_order_and_both_ends(count):
    ramp = torch.arange(count, dtype=torch.float32)[:, None]
    layer = nn.SpecAugment(freq_masks=0, time_masks=0, time_warp=5)
    warped = layer(pad([ramp] * 200, extra=30)).data[:, :count, 0]
    assert (warped[:, 0] == 0).all()
    assert (warped[:, -1] == count - 1).all()
    assert (warped.diff(dim=1) > 0).all()
    assert (warped - ramp.T).abs().max() == min(5, max(count - 3, 0) // 2)


@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_the_probability_is_for_each_utterance(p):
    masked = nn.SpecAugment(freq_masks=8, time_warp=3, probability=p)(ones(20, 500)).data[1:, :20]
    assert (masked == 0).flatten(1).any(1).float().mean() == pytest.approx(p, abs=0.06)
    counts = nn.SpeedPerturb([0.9, 1.1], probability=p)(pad([torch.ones(100)] * 500)).counts
    assert (counts != 100).float().mean() == pytest.approx(p, abs=0.06)


@pytest.mark.parametrize("time_dim", [1, 2])
def test_each_utterance_gets_a_speed_of_its_own_and_torchaudios_samples(time_dim):
    waves = [torch.randn(300 + 7 * item, 2) for item in range(20)]
    out, seen = nn.SpeedPerturb()(pad(waves, time_dim=time_dim)), set()
    for found, wave in zip(out.unpad(), waves, strict=True):
        found = found.movedim(time_dim - 1, 0)
        speed = round(len(wave) / len(found), 1)
        assert_close(found, AF.speed(wave.T.contiguous().double(), 100, speed + 1e-9)[0].T)
        seen.add(speed)
    assert seen == {0.9, 1.0, 1.1}
