import json

import lightning as L
import pytest
import yaml
from torch import nn

from lengthwise.cli import main
from tests.callbacks import foreign

FBANK = {"class_path": "lengthwise.nn.Fbank", "init_args": {"sample_rate": 8000, "n_mels": 16}}
SOFTMAX = {"class_path": "torch.nn.Softmax", "init_args": {"dim": 1}}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(*stages, callbacks=()):
        model = {
            "class_path": "lengthwise.recipes.CTCModel",
            "init_args": {"encoder": list(stages)},
        }
        data = {"train": "demo:valid", "sample_rate": 8000, "batch_size": 3}
        text = yaml.safe_dump(
            {"model": model, "data": data, "trainer": {"callbacks": list(callbacks)}}
        )
        (tmp_path / "model.yaml").write_text(text)
        return ["audit", "--config", "model.yaml", "--batches", "1"]

    return write


def test_a_sound_model_gives_status_0_and_writes_nothing(config, capsys, tmp_path):
    assert main([*config(FBANK), "--batches", "2"]) == 0
    assert capsys.readouterr().out == "No fault in 4 stages, on 6 utterances.\n"
    assert [path.name for path in tmp_path.iterdir()] == ["model.yaml"]


def test_a_leak_gives_status_1_json_and_a_plot(config, capsys, tmp_path):
    assert main([*config(FBANK, SOFTMAX), "--json", "--plot", "audit.png"]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["kind"], finding["stage"], len(finding["ids"])) == ("leak", "encoder.1", 2)
    assert (tmp_path / "audit.png").read_bytes().startswith(b"\x89PNG")


def test_a_decoders_tokens_are_not_taken_for_the_frames_of_ctc(capsys):
    assert main(["audit", "--config", "joint", "--batches", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["notes"] == []


def test_a_check_in_the_config_lends_its_options(config):
    check = {"class_path": "lengthwise.callbacks.LeakCheck", "init_args": {"ignore": ["encoder.1"]}}
    assert main(config(FBANK, SOFTMAX, callbacks=[check])) == 0


@pytest.mark.parametrize("options", [[], ["--config", "missing.yaml"], ["--batches", "x"]])
def test_a_wrong_call_gives_status_2(options, capsys):
    assert main(["audit", *options]) == 2
    assert "Traceback" not in capsys.readouterr().err


class Leaky(foreign.Model):
    def __init__(self, sample_rate: int = 1):
        super().__init__(foreign.OverTime(nn.GroupNorm(2, 8)))
        assert sample_rate == 8000


class WithLoader(Leaky):
    def val_dataloader(self):
        return foreign.loader()


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return foreign.loader(lambda rows: {"rows": rows})

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return foreign.as_tuple(batch["rows"])


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ("Leaky", ["--config", f"data: {{class_path: {__name__}.Data}}"]),
        ("Leaky", [f"--data={__name__}.Data"]),
        ("WithLoader", []),
    ],
)
def test_a_model_is_audited_on_its_own_loaders(model, data, capsys):
    options = [f"--model={__name__}.{model}", "--model.sample_rate=8000", *data]
    assert main(["audit", *options, "--json", "--batches=1"]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["stage"], finding["ids"]) == ("middle.layer", ["utt1", "utt2", "utt3"])


def test_no_data_at_all_is_said(capsys):
    assert main(["audit", f"--model={__name__}.Leaky", "--model.sample_rate=8000"]) == 2
    assert "There is no data" in capsys.readouterr().err


class Failing(foreign.Model):
    def __init__(self):
        super().__init__(counts=lambda *_: {}["frames"])


def test_a_step_that_fails_does_not_pass(capsys):
    assert main(["audit", f"--model={__name__}.Failing", f"--data={__name__}.Data"]) == 2
    assert "no verdict. KeyError('frames')" in capsys.readouterr().err


@pytest.mark.parametrize(("allowed", "status"), [(120, 0), (119, 1)])
def test_it_takes_the_lookahead_from_a_check(config, capsys, allowed, status):
    """A window of 200 samples passes its hop of 80 by 120."""
    front = FBANK | {"init_args": FBANK["init_args"] | {"center": False, "top_db": None}}
    options = {"lookahead": allowed, "on_fault": "raise"}
    check = {"class_path": "lengthwise.callbacks.LeakCheck", "init_args": options}
    assert main([*config(front, callbacks=[check]), "--batches", "2", "--json"]) == status
    assert json.loads(capsys.readouterr().out)["lookahead"]["encoder"] == 120
