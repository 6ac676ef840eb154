from pathlib import Path

from lengthwise.cli.train import SpeechCLI

CONFIG = Path(__file__).parents[2] / "examples" / "voice_activity.yaml"


def test_the_detector_learns_from_yaml(shared_data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(CONFIG.parents[1])
    monkeypatch.chdir(shared_data)
    options = ["--trainer.default_root_dir", str(tmp_path), "--trainer.accelerator", "cpu"]
    cli = SpeechCLI(["fit", "--config", str(CONFIG), *options, "--trainer.max_epochs", "15"])
    model = cli.model.eval()
    speech = [model.logits_and_targets(batch)[1] for batch in cli.datamodule.val_dataloader()]
    share = sum(each.sum() for each in speech) / sum(map(len, speech))
    assert cli.trainer.callback_metrics["val_accuracy"] > max(share, 1 - share) + 0.05
