import csv
import json
import subprocess
import sys
from pathlib import Path

import jiwer
import pytest
import torch
import yaml

from lengthwise import PaddedData
from lengthwise.cli import main
from lengthwise.cli.configs import packaged_configs, read_config, with_configs_found
from lengthwise.cli.train import SpeechCLI, build
from lengthwise.data.demo import demo_manifest
from lengthwise.recipes import CTCModel

QUIET = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]
BRIEF = ["--trainer.max_epochs=1", "--trainer.limit_train_batches=2", *QUIET]
MISSPELT_CHECK = "{class_path: lengthwise.callbacks.LeakCheck, init_args: {on_falt: raise}}"
CONFIG = """\
# Größe: a tiny model
seed_everything: 1
model:
  class_path: lengthwise.recipes.CTCModel
  init_args:
    learning_rate: 1e-9
    encoder:
      - class_path: lengthwise.nn.Fbank
        init_args: {sample_rate: 8000, n_mels: 10}
      - class_path: torch.nn.Linear
        init_args: {in_features: 10, out_features: 12}
data:
  train: demo:valid
  val: demo:valid
  sample_rate: 8000
  batch_size: 5
trainer:
  logger: false
"""


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def manifest(path, texts):
    with demo_manifest("test").open() as stream:
        rows = list(csv.DictReader(stream))
    with path.open("w") as stream:
        for row, text in zip(rows, texts, strict=False):
            line = {"id": row["ID"], "audio_filepath": str(demo_manifest().parent / row["wav"])}
            print(json.dumps(line | ({"text": text} if text else {})), file=stream)
    return path


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A config and the checkpoint of a run on other data, which is gone since."""
    folder = tmp_path_factory.mktemp("run")
    (folder / "tiny.yaml").write_text(CONFIG, "utf-8")
    train = manifest(folder / "train.jsonl", ["ab", "b a", "c"])
    options = [
        f"--data.train={train}",
        f"--data.val={train}",
        f"--trainer.default_root_dir={folder}",
    ]
    assert main(["fit", "--config", str(folder / "tiny.yaml"), *options, *BRIEF]) == 0
    train.unlink()
    assert {path.name for path in (folder / "checkpoints").iterdir()} == {"best.ckpt", "last.ckpt"}
    return str(folder / "tiny.yaml"), str(folder / "checkpoints" / "best.ckpt")


def test_export_needs_only_the_checkpoint(trained, capsys):
    assert main(["export", "--ckpt_path", trained[1], "--output", "out/model.pt2"]) == 0
    assert (
        "Wrote out/model.pt2: it takes data (batch, time), with counts from"
        in capsys.readouterr().out
    )
    model, wav = build(["--ckpt_path", trained[1]]).model.eval(), torch.randn(2, 5000)
    logits, counts = torch.export.load("out/model.pt2").module()(wav, torch.tensor([5000, 901]))
    alone = model(PaddedData(wav[1:, :901], [1.0])).data[0]
    torch.testing.assert_close(logits[1, : counts[1]], alone, atol=1e-3, rtol=1e-3)
    assert main(["export", "--ckpt_path", trained[1], "--output=a.pt2", "--module=enc"]) == 2
    assert "'enc', which is no submodule of CTCModel. It has encoder" in capsys.readouterr().err


def test_test_and_predict_work_from_a_checkpoint_on_another_manifest(trained, tmp_path, capsys):
    config, checkpoint = trained
    texts = ["a b", "cab", "b"]
    other = manifest(tmp_path / "other.jsonl", texts)
    options = ["--ckpt_path", checkpoint, *QUIET]
    assert main(["test", "--config", config, f"--data.test={other}", *options]) == 0
    tested = lines(tmp_path / "test.jsonl")
    assert [line["id"] for line in tested] == ["test_000", "test_001", "test_002"]
    assert [line["reference"] for line in tested] == texts
    assert set("".join(line["hypothesis"] for line in tested)) & set("abc")
    assert "test_wer" in capsys.readouterr().out

    # With no config either: the checkpoint holds it.
    bare = manifest(tmp_path / "bare.jsonl", [None] * 3)
    assert main(["predict", f"--data.predict={bare}", "--output_dir=out", *options]) == 0
    expected = [{"id": line["id"], "hypothesis": line["hypothesis"]} for line in tested]
    assert lines(tmp_path / "out" / "predict.jsonl") == expected

    assert main(["test", f"--data.test={bare}", *options]) == 2
    assert "use predict" in capsys.readouterr().err


def test_a_checkpoint_loads_in_python_with_its_encoder_and_tokenizer(trained):
    config, checkpoint = trained
    loaded = CTCModel.load_from_checkpoint(checkpoint)
    built = build(["--config", config, "--ckpt_path", checkpoint])
    assert loaded.output.weight.shape == (8, 12)
    assert loaded.tokenizer.state_dict() == built.datamodule.tokenizer.state_dict()
    torch.testing.assert_close(loaded.state_dict(), built.model.state_dict())


def test_two_ranks_train_and_give_one_processs_rates_and_predictions(trained, tmp_path):
    config, checkpoint = trained
    # One utterance for two ranks: the second gets a filler.
    sets = [
        {"path": str(manifest(tmp_path / f"{name}.jsonl", texts)), "name": name}
        for name, texts in {
            "one": ["a b"],
            "odd": ["a", "b c", "cab", "a a", "c", "b", "ba"],
        }.items()
    ]
    script = tmp_path / "ranks.py"
    script.write_text(
        "import json, sys\n"
        "from lengthwise.cli.train import SpeechCLI\n"
        "cli = SpeechCLI(sys.argv[1:])\n"
        "scores = cli.trainer.test(cli.model, cli.datamodule, verbose=False)\n"
        "if cli.trainer.is_global_zero:\n"
        "    open('scores.json', 'w').write(json.dumps(scores))\n"
    )
    writer = "--trainer.callbacks+=lengthwise.callbacks.PredictionWriter"
    options = [
        f"--data.test={json.dumps(sets)}",
        "--trainer.devices=2",
        "--trainer.accelerator=cpu",
    ]
    command = [sys.executable, script, "fit", "--config", config, writer, *options, *BRIEF]
    subprocess.run(command, check=True, timeout=600)
    scores = {
        key: value
        for part in json.loads(Path("scores.json").read_text())
        for key, value in part.items()
    }

    checkpoint = "checkpoints/last.ckpt"
    assert main(["test", "--ckpt_path", checkpoint, "--output_dir=alone", *QUIET]) == 0
    written = {name: lines(tmp_path / f"test-{name}.jsonl") for name in ("one", "odd")}
    for name, rows in written.items():
        assert rows == lines(tmp_path / "alone" / f"test-{name}.jsonl")
    assert [len(rows) for rows in written.values()] == [1, 7]
    for suffix, rows in [("/one", written["one"]), ("", written["one"] + written["odd"])]:
        pairs = [[row[key] for row in rows] for key in ("reference", "hypothesis")]
        assert scores[f"test_wer{suffix}"] == pytest.approx(jiwer.wer(*pairs))
        assert scores[f"test_cer{suffix}"] == pytest.approx(jiwer.cer(*pairs))


@pytest.mark.parametrize("name", ["ctc", "attention", "joint", "transducer", "speaker"])
def test_a_packaged_config_runs_by_name_from_an_empty_folder(name, tmp_path):
    options = ["--trainer.logger=false", "--trainer.limit_val_batches=1", *BRIEF]
    assert main(["fit", "--config", name, *options]) == 0
    checkpoint = torch.load(tmp_path / "checkpoints" / "best.ckpt")
    assert checkpoint["global_step"] == 2


def test_every_packaged_config_loads(capsys):
    assert {"ctc", "wav2vec2"} <= set(packaged_configs())
    for name in packaged_configs():
        assert main(["fit", "--config", name, "--print_config"]) == 0
        assert "class_path: lengthwise.recipes." in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.filterwarnings("ignore:.*Windows-1252")
def test_a_config_saved_on_windows_reads_the_same(encoding, tmp_path):
    (tmp_path / "saved.yaml").write_bytes(CONFIG.replace("\n", "\r\n").encode(encoding))
    assert read_config("saved.yaml") == CONFIG
    assert build(["--config=saved.yaml"]).model.output.in_features == 12


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (("batch_size", "batch_sise"), [], "'data.batch_sise'. Did you mean 'batch_size'?"),
        (("learning_rate", "learning_rte"), [], "Did you mean 'learning_rate'?"),
        (("n_mels", "n_mel"), [], "Did you mean 'n_mels'?"),
        (("trainer", "traner"), [], "Did you mean 'trainer'?"),
        (("CTCModel", "CTCModl"), [], "Did you mean 'CTCModel'?"),
        (("in_features: 10", "in_features: 11"), [], "input size"),
        (("  val:", "\tval:"), [], "line 14: not valid YAML"),
        (("class_path: lengthwise.r", "class_path:\xa0lengthwise.r"), [], "no-break spaces"),
        (("trainer:", "data:"), [], "line 17: 'data' is set already in line 12"),
        ((CONFIG, ""), [], "holds no settings"),
        (None, ["--trainer.max_epocs=1"], "Did you mean 'max_epochs'?"),
        (None, ["--trainer.max_epochs=many"], "max_epochs"),
        (None, ["--model.on_infeasible=Skip"], "['raise', 'skip']"),
        (None, ["--trainer.accelerator=abacus"], "abacus"),
        (None, ["--data.train=missing.csv"], "missing.csv"),
        (None, ["--data.train=null"], "Pass --data.train PATH"),
        (None, ["--data.tokenizer=none"], "no vocab_size"),
        (None, ["--data", "train.csv"], "as in --data.train train.csv"),
        (("  class_path: lengthwise.recipes.CTCModel\n", ""), [], "class is not named"),
        (None, ["--ckpt_path=best"], "no checkpoint file 'best'"),
        (None, ["--model=nowhere.Model"], "there is no module 'nowhere'"),
        (("logger: false", f"callbacks: [{MISSPELT_CHECK}]"), [], "Did you mean 'on_fault'?"),
        (("class_path: torch", "x: !new:torch"), [], "line 10: !new:torch.nn.Linear is a tag"),
        (None, ["--config=configs/ctc.yaml"], "--config ctc"),
        (None, ["--ckpt_path=missing.ckpt"], "no checkpoint file 'missing.ckpt'"),
        (None, ["--ckpt_path=wrong.yaml"], "not a checkpoint"),
        (None, ["--config=wav2vec2"], "'huggingface' extra"),
    ],
)
def test_a_mistake_gets_a_short_message(change, options, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    Path("wrong.yaml").write_text(CONFIG.replace(*change) if change else CONFIG, "utf-8")
    assert main(["fit", "--config", "wrong.yaml", *options, *QUIET]) == 2
    said = capsys.readouterr().err.rpartition("lengthwise fit: error: ")[2]
    assert message in said
    assert len(said) < 500


def test_a_sample_rate_other_than_the_checkpoints_is_refused(trained, capsys):
    options = ["--data.test=demo:test", "--data.sample_rate=16000"]
    assert main(["test", "--ckpt_path", trained[1], *options]) == 2
    assert "8000" in capsys.readouterr().err


def test_a_users_config_yaml_is_never_overwritten(capsys):
    Path("config.yaml").write_text(CONFIG, "utf-8")
    assert main(["fit", "--config", "config.yaml", *BRIEF]) == 2
    assert "default_root_dir" in capsys.readouterr().err
    assert Path("config.yaml").read_text("utf-8") == CONFIG


def test_torchaudios_transforms_can_be_stages(tmp_path):
    config = CONFIG.replace("lengthwise.nn.Fbank", "torchaudio.transforms.MelSpectrogram")
    config = config.replace("torch.nn.Linear", "stages_here.TimeFirst")
    Path("mel.yaml").write_text(config.replace("in_features: 10, out_features: 12", ""), "utf-8")
    Path("stages_here.py").write_text(
        "import torch\nclass TimeFirst(torch.nn.Module):\n"
        "    def __init__(self):\n        super().__init__()\n"
        "    def forward(self, x):\n        return x.mT\n"
    )
    assert main(["fit", "--config=mel.yaml", "--trainer.limit_val_batches=1", *BRIEF]) == 0
    assert build(["--ckpt_path=checkpoints/last.ckpt"]).model.output.in_features == 10


OWN_MODEL = """\
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self, size: int = 3, fails: bool = False):
        super().__init__()
        self.linear, self.fails = torch.nn.Linear(size, 1), fails

    def training_step(self, batch):
        if self.fails:
            raise RuntimeError("a fault of my own")
        return self.linear(batch.wav.data[:, None].expand(-1, 3, -1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
"""


def test_time_last_features_get_the_users_line_and_other_errors_their_traceback(trained, capsys):
    Path("time_last.py").write_text(OWN_MODEL)
    command = ["fit", "--model=time_last.Model", "--data.train=demo:valid", *BRIEF]
    assert main(command) == 2
    said = capsys.readouterr().err
    assert "time_last.py, line 11: " in said and "mat1 and mat2" in said
    assert "x.mT" in said
    with pytest.raises(RuntimeError, match="of my own"):
        main([*command, "--model.fails=true"])

    torch.save({"state_dict": {}}, "other.ckpt")
    assert main(["audit", *command[1:], "--ckpt_path=other.ckpt"]) == 2
    assert "does not fit the model" in capsys.readouterr().err


def test_the_data_module_named_by_class_is_linked_and_comes_back_from_the_checkpoint(capsys):
    settings = yaml.safe_load(CONFIG.replace("1e-9", "0.001"))
    settings["data"] = {"class_path": "lengthwise.SpeechDataModule", "init_args": settings["data"]}
    Path("named.yaml").write_text(yaml.safe_dump(settings))
    assert main(["fit", "--config=named.yaml", "--trainer.max_steps=1", *QUIET]) == 0
    assert "No best checkpoint was kept" in capsys.readouterr().out

    options = ["--data.test=demo:test", "--trainer.limit_test_batches=1", *QUIET]
    assert main(["test", "--ckpt_path=checkpoints/best.ckpt", *options]) == 2
    assert "checkpoints holds last.ckpt" in capsys.readouterr().err
    assert main(["test", "--ckpt_path=checkpoints/last.ckpt", *options]) == 0
    assert "test_wer" in capsys.readouterr().out


def test_resuming_from_the_checkpoint_alone_keeps_the_trainers_options():
    Path("logged.yaml").write_text(CONFIG.replace("logger: false", "gradient_clip_val: 3"), "utf-8")
    assert main(["fit", "--config=logged.yaml", "--trainer.limit_val_batches=1", *BRIEF]) == 0
    last = "lightning_logs/version_0/checkpoints/last.ckpt"
    resumed = SpeechCLI(["fit", "--ckpt_path", last, "--trainer.max_epochs=2"]).trainer
    assert (resumed.global_step, resumed.gradient_clip_val) == (4, 3)

    Path(last).rename("moved.ckpt")
    with pytest.warns(UserWarning, match="have their defaults"):
        with_configs_found("fit", ["--ckpt_path=moved.ckpt"])


def test_a_checkpoints_options_come_back_whole_and_its_metrics_by_gives_way():
    Path("tiny.yaml").write_text(CONFIG, "utf-8")
    given = ["--data.temperature={speaker: .inf}", "--model.metrics_by=speaker"]
    given += ["--data.test={b: 'demo:valid', a: 'demo:test'}"]
    assert main(["fit", "--config", "tiny.yaml", *given, *BRIEF]) == 0

    def built(*options):
        return build(["--ckpt_path", "checkpoints/last.ckpt", *options])

    stored = built()
    assert stored.datamodule.hparams["temperature"] == {"speaker": float("inf")}
    assert list(stored.datamodule.corpora("test")) == ["b", "a"]
    assert stored.model._columns == ["speaker"]
    assert built("--model.metrics_by=null").model._columns == []
    assert built("--config=tiny.yaml", "--model.metrics_by=id").model._columns == ["id"]
