import json

import pytest
import yaml

from lengthwise.cli import main
from lengthwise.cli.flags import respelled


def printed(capsys, *arguments):
    assert main(arguments) == 0
    return capsys.readouterr().out


def test_inspect_and_pack_take_underscores(capsys, tmp_path):
    typed = printed(capsys, "inspect", "demo:test", "--batch_seconds=7", "--max_duration", "2")
    usual = printed(capsys, "inspect", "demo:test", "--batch-seconds=7", "--max-duration", "2")
    assert typed == usual != printed(capsys, "inspect", "demo:test")
    report = printed(capsys, "pack", "demo:test", str(tmp_path), "--shard_seconds", "20", "--json")
    assert json.loads(report)["shards"] > 1


@pytest.mark.parametrize("command", ["fit", "validate", "test", "predict"])
def test_the_trainers_commands_take_hyphens(capsys, command):
    flags = [
        "--seed-everything=3",
        "--trainer.max-epochs=7",
        "--model.init-args.learning-rate=0.25",
        "--data.batch-seconds=9",
        '--data.train={"path": "a-b_c.csv"}',
        "--data.train.window-seconds=4",
    ]
    config = yaml.safe_load(printed(capsys, command, "--config", "ctc", *flags, "--print-config"))
    assert config["seed_everything"] == 3
    assert config["trainer"]["max_epochs"] == 7
    assert config["model"]["init_args"]["learning_rate"] == 0.25
    assert config["data"]["batch_seconds"] == 9
    assert config["data"]["train"]["path"] == "a-b_c.csv"
    assert float(config["data"]["train"]["window_seconds"]) == 4


def test_features_audit_and_export_take_hyphens(capsys, tmp_path):
    folder = tmp_path / "my-out_put"
    printed(capsys, "features", "--data.predict", "demo:test", f"--output-dir={folder}")
    assert (folder / "feats.scp").is_file()
    for command in (["audit"], ["export", "--output", "model.pt2"]):
        assert main([*command, "--ckpt-path", "no-such_file.ckpt"]) == 2
        assert "no checkpoint file 'no-such_file.ckpt'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--trainer.callbacks.on-fault", "--trainer.callbacks.on_fault"),
        ("--lr-scheduler.step-size=a-b", "--lr_scheduler.step_size=a-b"),
        ("--data.init-args.tokenizer.vocab-size", "--data.init_args.tokenizer.vocab_size"),
        ("--model.encoder.init-args.hidden-size", "--model.encoder.init_args.hidden_size"),
        ("--model.front-end+", "--model.front_end+"),
    ],
)
def test_nested_options_are_respelled(typed, meant):
    assert respelled([typed], "_") == [meant]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--data.train.where.speaker-id", "a-b"],
        ["--data.temperature.lang-id=3"],
        ["--model.init_args.weights.dev-clean", "-1e-3"],
        ["--set", "--a-b c"],
        ["--", "--a-file.csv"],
    ],
)
def test_the_users_own_keys_and_values_stay_as_typed(arguments):
    assert respelled(arguments, "_") == arguments
