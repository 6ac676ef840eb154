"""The loader and the reference models in a real Trainer on the device."""

import warnings

import lightning as L
import pytest
import torch
from torch import nn

import lengthwise as lw
from lengthwise.recipes import CTCModel
from tests.callbacks import foreign
from tests.recipes.test_models import QUIET, RECOGNISERS


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("model_class", RECOGNISERS)
def test_a_recipe_trains_under_the_checks(model_class, precision, device, tmp_path):
    data = lw.SpeechDataModule("demo:valid", "demo:valid", batch_size=8, num_workers=2)
    model = model_class(data.vocab_size)
    checks = [lw.callbacks.LengthCheck("raise"), lw.callbacks.LeakCheck("raise")]
    options = {"max_epochs": 1, "default_root_dir": tmp_path, "enable_checkpointing": False}
    trainer = L.Trainer(
        accelerator=device.type,
        devices=1,
        precision=precision,
        callbacks=checks,
        **options,
        **QUIET,
    )
    assert foreign.said(lambda: trainer.fit(model, data)) == []
    assert checks[1].report.utterances == 8
    assert all(each.isfinite() for each in trainer.callback_metrics.values())


@pytest.mark.parametrize("workers", [0, 2])
def test_pinned_batches_reach_the_device_whole(workers, cuda):
    def batches(pin):
        options = {"batch_size": 4, "num_workers": workers, "pin_memory": pin}
        return lw.SpeechDataModule(val="demo:valid", **options).val_dataloader()

    moved = []
    for batch in batches(True):
        assert batch.wav.data.is_pinned()
        moved.append(batch.to(cuda, non_blocking=True))
    for found, expected in zip(moved, batches(False), strict=True):
        assert torch.equal(found.wav.data.cpu(), expected.wav.data)
        assert found.wav.counts.is_cuda and found.wav.host_counts.is_cpu


def host_syncs(step):
    """Where a warmed-up step waits for the device."""
    for _ in range(5):
        step()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return [f"{w.filename}:{w.lineno}" for w in caught if "synchroniz" in str(w.message)]


def test_the_count_of_host_syncs_sees_one(cuda):
    assert len(host_syncs(lambda: torch.ones(1, device=cuda).item())) == 1


def test_the_reference_encoder_never_waits_for_the_device(cuda):
    model = CTCModel(9).to(cuda)
    wav = lw.PaddedData.from_counts(torch.randn(3, 16000), [16000, 9000, 12345]).to(cuda)
    assert host_syncs(lambda: model.encoder(wav).data.sum().backward()) == []


def test_a_sealed_module_never_waits_for_the_device(cuda):
    layers = nn.Conv1d(4, 4, 3, 2, 1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.BatchNorm1d(4)
    sealed = lw.seal(nn.Sequential(*layers).to(cuda))
    padded = lw.PaddedData.from_counts(torch.randn(2, 4, 90), [90, 41], time_dim=2).to(cuda)
    assert host_syncs(lambda: sealed(padded).data.sum().backward()) == []
