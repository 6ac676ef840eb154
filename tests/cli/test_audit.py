import json

import pytest
import yaml

from lengthwise.cli import main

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
