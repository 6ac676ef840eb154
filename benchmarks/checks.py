"""What LengthCheck and LeakCheck add to a 1,000-step run, at their default settings.

    python benchmarks/checks.py

Two whole runs differ by more than 1% for other reasons, so one run is timed in parts: everything
spent in the checks' hooks and around the steps that they watch, against all the rest.
"""

import argparse
import logging
import time
import warnings
from statistics import median

import lightning as L
import torch
import torchaudio
from torch import nn

import lengthwise as lw
from lengthwise.callbacks import LeakCheck, LengthCheck
from lengthwise.recipes import CTCModel

RATE = 8000


class Ordinary(L.LightningModule):
    """Written without lengthwise, with leaks and a drift: the checks' expensive case."""

    def __init__(self, vocab_size):
        super().__init__()
        self.mel = torchaudio.transforms.MelSpectrogram(RATE, 200, hop_length=80, n_mels=32)
        self.convolutions = nn.Sequential(
            nn.Conv1d(32, 96, 5, 2, 2), nn.BatchNorm1d(96), nn.ReLU(), nn.Conv1d(96, 96, 3, 1, 1)
        )
        self.rnn = nn.LSTM(96, 96, bidirectional=True, batch_first=True)
        self.head = nn.Linear(192, vocab_size)

    def training_step(self, batch):
        wav, lengths = batch.wav
        frames = self.rnn(self.convolutions((self.mel(wav) + 1e-6).log()).mT)[0]
        scores = self.head(frames).log_softmax(-1).transpose(0, 1)
        counts = (lengths * len(scores)).round().long()
        return nn.functional.ctc_loss(scores, batch.tokens.data, counts, batch.tokens.counts)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


class Stopwatch(L.Callback):
    """Times the span from a step's first hook to its backward pass, less the step's own forward."""

    def __init__(self, clock):
        self.clock = clock
        self.extra, self.forwards = [], []

    def on_train_start(self, trainer, model):
        step = model.training_step

        def timed_step(batch):
            start = self.clock()
            loss = step(batch)
            self.forwards.append(self.clock() - start)
            return loss

        model.training_step = timed_step
        self.start = self.clock()

    def on_train_batch_start(self, *_):
        self.batch_start = self.clock()

    def on_before_backward(self, *_):
        self.extra.append(self.clock() - self.batch_start - self.forwards[-1])

    def on_train_end(self, *_):
        self.total = self.clock() - self.start


def train(make_model, steps, checks, clock):
    L.seed_everything(0, verbose=False)
    data = lw.SpeechDataModule(train="demo:train", sample_rate=RATE, batch_seconds=12)
    watch = Stopwatch(clock)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"max_steps": steps, "limit_val_batches": 0, "enable_model_summary": False, **quiet}
    model = make_model(data.vocab_size)
    L.Trainer(accelerator="cpu", callbacks=[watch, *checks], **options).fit(model, data)
    return watch


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    models = {
        "reference CTC model": lambda size: CTCModel(size, sample_rate=RATE, on_infeasible="skip"),
        "ordinary model": Ordinary,
    }
    print(f"{'model':22}{'findings':>9}{'run':>9}{'checked steps':>22}{'added':>8}")
    for name, make_model in models.items():
        checks = [LengthCheck(), LeakCheck()]
        watch = train(make_model, arguments.steps, checks, clock)
        # A checked step's forward also copies arguments. The first is slow with or without the
        # checks, so it is charged what the last checked step lost.
        checked = range(0, arguments.steps, checks[0].every_n_steps)
        copying = max(watch.forwards[checked[-1]] - median(watch.forwards), 0) * (checked[-1] > 0)
        costs = [watch.extra[step] - median(watch.extra) + copying for step in checked]
        share = sum(costs) / (watch.total - sum(costs))
        each = " + ".join(f"{cost * 1000:.0f}" for cost in costs)
        findings = sum(len(check.findings) for check in checks)
        print(f"{name:22}{findings:9}{watch.total:8.1f}s{each:>19} ms{share:8.2%}")


if __name__ == "__main__":
    main()
