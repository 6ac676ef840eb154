"""Checkpoints from the first release still open. Add samples; never change these."""

import json
from pathlib import Path

import pytest
import torch

import lengthwise as lw
from lengthwise.cli import main

STORED = Path(__file__).parent / "stored"
CHECKPOINT = str(STORED / "ctc_v1.ckpt")
DEFAULT_MODELS = {
    "CTCModel": (20,),
    "AttentionModel": (20,),
    "JointModel": (20,),
    "TransducerModel": (20,),
    "SpeakerModel": (6,),
    "FrameModel": (23, 31),
}


def shapes_of(name):
    model = getattr(lw.recipes, name)(*DEFAULT_MODELS[name])
    return " ".join(f"{key}{list(value.shape)}" for key, value in model.state_dict().items())


def test_the_model_computes_what_it_did():
    model = lw.recipes.CTCModel.load_from_checkpoint(CHECKPOINT).eval()
    chirp = torch.arange(2000.0).square().div(3000).sin()
    logits = model(lw.PaddedData(chirp[None], [1.0])).data[0, 5, :4]
    assert logits.tolist() == pytest.approx([0.002376, 0.133634, -0.255713, -0.012775], abs=1e-4)
    assert model.tokenizer.decode([12, 10, 5]) == "rne"


def test_training_resumes_from_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["fit", "--ckpt_path", CHECKPOINT, "--trainer.max_epochs", "2"]) == 0
    assert torch.load(next(tmp_path.rglob("last.ckpt")))["global_step"] == 2 * 7


@pytest.mark.parametrize("name", DEFAULT_MODELS)
def test_the_default_models_keep_their_weights_names_and_shapes(name):
    assert shapes_of(name) == json.loads((STORED / "weights_v1.json").read_text())[name]


def test_a_chain_and_a_sealed_module_that_were_pickled_whole_still_run():
    stored = torch.load(Path(__file__).parent / "stored" / "modules_v1.pt", weights_only=False)
    found = stored["module"](stored["input"])
    torch.testing.assert_close(found.unpad(), stored["output"].unpad())
