import torch

from examples import denoiser
from tests.nn.cases import assert_close, pad


def test_a_few_steps_remove_noise_from_held_out_pairs(tmp_path):
    pairs = denoiser.write_pairs(tmp_path, "demo:valid")
    assert denoiser.main(["--pairs", str(pairs), "--steps", "12"]) > 2


def test_each_utterance_comes_back_with_its_own_samples():
    model, waves = denoiser.Denoiser().eval(), [torch.randn(count) for count in (3000, 1001)]
    for found, wave in zip(model(pad(waves)).unpad(), waves, strict=True):
        assert len(found) == len(wave)
        assert_close(found, model(pad([wave])).data[0])
