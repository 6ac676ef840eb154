import json
import sys

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from lengthwise import SpeechDataModule
from lengthwise.data.tokenizers import WordTokenizer
from tests.datamodule.kit import Witness


class Model(Witness):
    def __init__(self, vocab_size: int, blank_id: int, num_classes: int):
        super().__init__()
        self.save_hyperparameters()


class Linking(LightningCLI):
    def add_arguments_to_parser(self, parser):
        for name in ("vocab_size", "blank_id", "num_classes"):
            parser.link_arguments(f"data.{name}", f"model.{name}", apply_on="instantiate")


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["cli"])

    def configure(data, *arguments):
        trainer = {"accelerator": "cpu", "max_epochs": 1, "logger": False}
        config = {"data": {"label": "spk_id", **data}, "trainer": trainer, "seed_everything": False}
        (tmp_path / "given.yaml").write_text(yaml.safe_dump(config))
        return Linking(Model, SpeechDataModule, run=False, args=["-c", "given.yaml", *arguments])

    return configure


def test_a_whole_config_trains_and_its_checkpoint_is_safe(configure, train, val, tmp_path):
    speed = {"class_path": "lengthwise.data.augment.SpeedPerturb"}
    noise = {"class_path": "lengthwise.data.augment.AddNoise", "init_args": {"corpus": val}}
    cli = configure(
        {
            "train": [{"path": train, "weight": 2}, val],
            "val": {"dev": val},
            "tokenizer": {"kind": "word"},
            "augment": [speed, noise],
            "transforms": ["tests.datamodule.kit.jitter"],
            "batch_seconds": 4,
        }
    )
    assert (
        dict(cli.model.hparams).items()
        >= {"vocab_size": 9, "blank_id": 0, "num_classes": 4}.items()
    )
    cli.trainer.fit(cli.model, cli.datamodule)
    assert sum(len(batch["ids"]) for batch in cli.model.of("train")) == 48
    torch.load(cli.trainer.checkpoint_callback.best_model_path, weights_only=True)
    assert yaml.safe_load(cli.parser.dump(cli.config))["data"]["train"][0]["weight"] == 2


def test_splits_on_the_command_line(configure, train, val):
    tokenizer = {"class_path": "lengthwise.data.tokenizers.WordTokenizer"}
    arguments = ["--data.train", train, "--data.val", f"[{train}, {val}]"]
    arguments += ["--data.test", f"{{path: {val}, name: dev}}"]
    data = configure({"train": {"path": "gone.csv"}, "tokenizer": tokenizer}, *arguments).datamodule
    assert [list(data.corpora(split)) for split in ("val", "test")] == [["train", "val"], ["dev"]]
    assert isinstance(data.tokenizer, WordTokenizer)


def test_a_json_manifest_is_not_taken_for_a_config(configure, train, tmp_path):
    row = {"wav": train.replace("train.csv", "train0.wav"), "wrd": "a", "spk_id": "s"}
    (tmp_path / "train.json").write_text(json.dumps({"u": row}))
    assert (
        len(configure({}, "--data.train", "train.json").datamodule.corpora("train")["train"]) == 1
    )
