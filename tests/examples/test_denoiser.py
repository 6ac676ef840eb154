import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

import lengthwise as lw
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


@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "64-true", "bf16-mixed"])
def test_it_trains_under_every_precision(precision):
    model = denoiser.Denoiser(hidden_size=4)
    # Adam's epsilon is zero in float16, whatever the model.
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0.1)
    pairs = [{"clean": torch.arange(count).sin()} for count in (3000, 1001)]
    batch = lw.PaddedBatch(
        [p | {"noisy": p["clean"] + torch.randn(len(p["clean"]))} for p in pairs]
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", precision=precision, max_steps=2, **quiet)
    trainer.fit(model, DataLoader([batch], batch_size=None))
    assert trainer.callback_metrics["train_loss"].isfinite()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
