"""`lengthwise demo`: train the reference CTC model on the embedded corpus. Writes no files."""

import argparse
import json
import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities import disable_possible_user_warnings
from rich.console import Console
from rich.table import Table

from lengthwise.datamodule import SpeechDataModule
from lengthwise.padded import PaddedData, to_counts
from lengthwise.recipes import CTCModel

_EPOCHS = 24
_TRANSCRIPTS = 5
_BATCH_SIZE = 16


def run(argv: list[str]) -> int:
    """Train, score held-out strings, and show where plain rounding would have gone wrong."""
    parser = argparse.ArgumentParser(prog="lengthwise demo", description=__doc__)
    parser.add_argument("--epochs", type=int, default=_EPOCHS, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_args(argv)
    if options.epochs < 1 or not 0 <= options.seed < 2**32:
        parser.error("--epochs must be 1 or more, and --seed from 0 to 2^32 - 1")

    console = Console(stderr=options.json, highlight=False)
    with _quiet_lightning():
        result = _demonstrate(options.epochs, options.seed, console)
    if options.json:
        print(json.dumps(result, indent=2))
    return 0


def _demonstrate(epochs: int, seed: int, console: Console) -> dict[str, Any]:
    L.seed_everything(seed, verbose=False)
    splits = ("demo:train", "demo:valid", "demo:test")
    data = SpeechDataModule(
        *splits, sample_rate=8000, batch_seconds=12, eval_batch_size=_BATCH_SIZE, seed=seed
    )
    model = CTCModel(data.vocab_size, blank_id=data.blank_id, sample_rate=data.sample_rate)
    (train,) = data.corpora("train").values()
    console.print(
        f"[bold]Corpus[/]: {len(train)} strings of spoken digits to train on "
        f"({train.durations.sum():.0f} s, {len(train.distinct('speaker'))} synthetic voices).\n"
    )
    data.setup()
    rounding = _count_wrong_lengths(model, data)
    _show_rounding(rounding, console)

    trainer = L.Trainer(
        accelerator="cpu",
        devices=1,
        max_epochs=epochs,
        gradient_clip_val=1.0,
        callbacks=[_Progress(console)],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    console.print("\n[bold]Training[/] a CTC recogniser on the CPU:")
    started = time.monotonic()
    trainer.fit(model, data)
    result: dict[str, Any] = {"training_seconds": round(time.monotonic() - started, 1)}
    result |= trainer.test(model, data, verbose=False)[0]
    result |= {"transcripts": _transcripts(model, data), "rounding": rounding}

    console.print("\n[bold]Held-out strings[/]:")
    for line in result["transcripts"]:
        console.print(
            f"  said:  {line['reference']}\n  heard: {line['hypothesis']}\n", markup=False
        )
    console.print(
        f"[bold]Held-out WER: {result['test_wer']:.1%}[/] (CER {result['test_cer']:.1%}), after "
        f"{result['training_seconds']:.0f} s of training."
    )
    return result


@torch.no_grad()
def _count_wrong_lengths(model: CTCModel, data: SpeechDataModule) -> list[dict[str, Any]]:
    """After the filterbank and after the whole encoder, compare both counts with running alone."""
    rows = []
    loader: Any = data.test_dataloader()
    parts = {"filterbank": model.encoder[:1], "whole encoder": model.encoder}
    model.eval()
    for name, part in parts.items():
        row: dict[str, Any] = {"after": name, "utterances": 0, "rounding": 0, "lengthwise": 0}
        for batch in loader:
            wav = batch.wav
            frames = part(wav)
            alone = torch.tensor([part(PaddedData(one[None], [1.0])).width for one in wav.unpad()])
            row["utterances"] += len(alone)
            row["rounding"] += int((to_counts(wav.lengths, frames.width) != alone).sum())
            row["lengthwise"] += int((frames.counts != alone).sum())
        rows.append(row)
    model.train()
    return rows


def _show_rounding(rows: list[dict[str, Any]], console: Console) -> None:
    console.print(
        f"[bold]Lengths[/]: frame counts in batches of {_BATCH_SIZE} that differ from the "
        "utterance run alone."
    )
    table = Table("after", "plain rounding of relative lengths", "lengthwise")
    for row in rows:
        wrong = (f"{row[way]} of {row['utterances']} wrong" for way in ("rounding", "lengthwise"))
        table.add_row(row["after"], *wrong)
    console.print(table)


def _transcripts(model: CTCModel, data: SpeechDataModule) -> list[dict[str, str]]:
    batch: Any = next(iter(data.test_dataloader()))
    lines = zip(batch.id, batch.text, model.eval().transcribe(batch.wav), strict=True)
    keys = ("id", "reference", "hypothesis")
    return [dict(zip(keys, line, strict=True)) for line in lines][:_TRANSCRIPTS]


class _Progress(L.Callback):
    """A line for each epoch, which reads as well in a log as in a terminal."""

    def __init__(self, console: Console) -> None:
        self.console = console

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        loss, wer = (trainer.callback_metrics[name] for name in ("train_loss", "val_wer"))
        self.console.print(
            f"  epoch {trainer.current_epoch + 1:2d}/{trainer.max_epochs}   loss {loss:6.3f}   "
            f"validation WER {wer:6.1%}"
        )


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            disable_possible_user_warnings()
            # Between Lightning and torch; nothing that a user can act on.
            warnings.filterwarnings("ignore", ".*LeafSpec")
            yield
    finally:
        logger.setLevel(level)
