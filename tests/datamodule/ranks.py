"""Runs the scenarios of test_distributed.py on real processes: `python -m ...ranks FOLDER`.

Ranks are forked with the environment that torchrun gives them, so that Lightning is imported
once. The command's tests go through Lightning's own launcher.
"""

import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

from lengthwise import Corpus, SpeechDataModule
from lengthwise.data import pack
from tests.datamodule import cluster
from tests.datamodule.kit import Witness, jitter, trainer, write_corpus
from tests.launching import free_port, torchrun_environment

FOLDER = Path(sys.argv[1])
TRAIN, VAL, TINY, BROKEN = (str(FOLDER / f"{n}.csv") for n in ("train", "val", "tiny", "broken"))
BROKEN_ROWS = (0, 3, 4, 9)
PATIENCE = 300


class Doomed(Witness):
    def fail(self):
        os.killpg(0, signal.SIGKILL)  # The group that `rank` made: this rank and its workers.


class NoteDecoding:
    def __init__(self, name):
        self.path = FOLDER / f"{name}.decoded"

    def __call__(self, example, rng):
        with self.path.open("a") as stream:
            stream.write(example["id"] + "\n")
        return jitter(example, rng)


def run(name, devices, *, resume=None, kill_at=None, epochs=2, evaluate=False, **options):
    defaults = {"train": TRAIN, "val": VAL, "batch_seconds": 1.5, "augment": [NoteDecoding(name)]}
    options = defaults | options
    data = SpeechDataModule(**options, test=options["val"], predict=options["val"])
    model = (Doomed if kill_at else Witness)(FOLDER / name, kill_at)
    saver = ModelCheckpoint(FOLDER / name, "{epoch}-{step}", every_n_train_steps=1, save_top_k=-1)
    flags = {"devices": devices, "max_epochs": epochs, "enable_checkpointing": bool(kill_at)}
    runner = trainer(FOLDER / name, **flags, callbacks=[saver] if kill_at else [])
    steps = resume and {int(p.stem.split("=")[-1]): p for p in (FOLDER / resume).glob("*.ckpt")}
    runner.fit(model, data, ckpt_path=steps and steps[max(steps)])
    if evaluate:
        logged = dict(runner.callback_metrics) | runner.test(model, data, verbose=False)[0]
        runner.predict(model, data)
    else:
        logged = runner.callback_metrics
    result = {
        "weights": model.weight.tolist(),
        "logged": {key: float(value) for key, value in logged.items()},
        "estimated": runner.estimated_stepping_batches,
        "global_step": runner.global_step,
    }
    (FOLDER / f"{name}-{runner.global_rank}.json").write_text(json.dumps(result))


def rank(number, devices, port, name, options):
    os.setsid()
    os.environ.update(torchrun_environment(number, devices, port))
    L.seed_everything(number, verbose=False)  # Ranks need not agree on this.
    cluster.run(FOLDER) if name == "cluster" else run(name, devices, **options)


def launch(name, devices, **options):
    port = free_port()
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=rank, args=(number, devices, port, name, options))
        for number in range(devices)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + PATIENCE
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    codes = [process.exitcode for process in processes]
    for process in processes:
        if process.exitcode is None:
            os.killpg(process.pid, signal.SIGKILL)
    (FOLDER / f"{name}.exit").write_text(json.dumps(codes))


def scenarios():
    write_corpus(FOLDER, 61)
    write_corpus(FOLDER, 11, name="val", seed=1)
    write_corpus(FOLDER, 2, name="tiny", seed=2)
    write_corpus(FOLDER, 13, name="broken", seed=3)
    for row in BROKEN_ROWS:
        (FOLDER / f"broken{row}.wav").write_bytes(b"not audio")

    for name in ("torch._dynamo", "s3fs", "pandas"):  # Each rank would import them in passing.
        importlib.import_module(name)
    gc.freeze()  # Or each rank copies the pages of all that was imported.
    launch("one", 1, evaluate=True)
    launch("two", 2, evaluate=True, num_workers=2)
    launch("three", 3, evaluate=True)
    launch("tiny-one", 1, train=TINY, val=TINY, evaluate=True, epochs=1)
    launch("tiny", 3, train=TINY, val=TINY, evaluate=True, epochs=1)
    broken = {"train": BROKEN, "val": BROKEN, "batch_size": 1, "epochs": 1}
    launch("skip", 2, **broken, on_error="skip", evaluate=True)
    launch("raise", 2, **broken)
    pack(Corpus.read(TRAIN), FOLDER / "packed")
    launch("shards", 3, train=FOLDER / "packed")
    launch("killed", 2, kill_at=(1, 3), num_workers=2)
    launch("resumed", 2, resume="killed", num_workers=2)
    launch("to-three", 3, resume="killed", kill_at=(1, 5))
    launch("to-one", 1, resume="to-three", epochs=3)
    launch("late", 1, kill_at=(0, 13))
    launch("late-to-three", 3, resume="late")
    cluster.write_nodes(FOLDER)
    cluster.warm_one_cache(FOLDER)
    launch("cluster", 2)


if __name__ == "__main__":
    scenarios()
