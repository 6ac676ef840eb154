"""Runs whose mid-epoch checkpoints are kept in stored/, beside the batches that came after.

To add some, with the release that writes them first on the path:
`python -m tests.datamodule.stored_runs FOLDER NAME...`
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import lightning as L

from lengthwise import SpeechDataModule
from tests.datamodule.kit import Witness, trainer

MIXED = [
    {"path": "demo:valid", "weight": 1},
    {"path": "demo:test", "weight": 5, "max_duration": 1.5},
]
RUNS = {
    "plain": {"train": "demo:valid"},
    "longest_first": {"train": "demo:valid", "longest_first": True},
    "weights": {"train": MIXED},
    "both": {"train": MIXED, "longest_first": True},
    "two_axes": {
        "train": ["demo:valid", {"path": "demo:test", "max_duration": 1.5}],
        "bucket_by": ["duration", "tokens"],
        "temperature": 9,
        "weight_by": "seconds",
    },
}
SAVED_AFTER = 3


class Save(L.Callback):
    def __init__(self, path, step):
        self.path, self.step = path, step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint(self.path)


def make_data(name, **changed):
    return SpeechDataModule(**{"sample_rate": 8000, "batch_seconds": 9} | RUNS[name] | changed)


def run(data, checkpoint=None, callbacks=()):
    """The checksum of each batch's ids, to the end of the second epoch."""
    model = Witness()
    with tempfile.TemporaryDirectory() as folder:
        trainer(folder, max_epochs=2, callbacks=list(callbacks)).fit(
            model, data, ckpt_path=checkpoint
        )
    return [checksum(batch["ids"]) for batch in model.of("train")]


def checksum(ids):
    return zlib.crc32(" ".join(ids).encode())


if __name__ == "__main__":
    for name in sys.argv[2:]:
        path = Path(sys.argv[1], f"{name}.ckpt")
        path.parent.mkdir(parents=True, exist_ok=True)
        batches = run(make_data(name), callbacks=[Save(path, SAVED_AFTER)])
        path.with_suffix(".json").write_text(json.dumps(batches[SAVED_AFTER:]) + "\n")
