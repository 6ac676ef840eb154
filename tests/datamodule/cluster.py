"""What two ranks go through in one launch of `ranks.py`: data that differs, and sharded models."""

import json
import os
import shutil
import warnings
from pathlib import Path
from unittest import mock

import lightning as L
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

import lengthwise as lw
from lengthwise.errors import LengthwiseError
from tests.datamodule.kit import SaveEverywhere, Witness, trainer, write_corpus


def write_nodes(folder):
    """Each rank gets a copy of a corpus. In rank 1's, a file is damaged."""
    manifest = Path(write_corpus(folder / "node0", 30))
    lines = [line.split(",") for line in manifest.read_text().splitlines()]
    shutil.copytree(manifest.parent, folder / "node1")
    (folder / "node1" / "train7.wav").write_bytes(b"not audio")
    for rank in (0, 1):
        rows = [[name, wav, text] for name, _, wav, _, text in lines]
        (folder / f"node{rank}" / "scanned.csv").write_text("\n".join(map(",".join, rows)))
        rows[8][2] += " z"
        (folder / f"node{rank}" / "rare.csv").write_text("\n".join(map(",".join, rows)))
        del rows[8]
        turned = rows[:1] + rows[:0:-1] if rank else rows
        (folder / f"node{rank}" / "order.csv").write_text("\n".join(map(",".join, turned)))
        rows[3][2] += " one" * rank
        (folder / f"node{rank}" / "text.csv").write_text("\n".join(map(",".join, rows)))


def warm_one_cache(folder):
    """Both ranks read one copy. Rank 0 has it in its cache from before a file was damaged."""
    shutil.copytree(folder / "node0", folder / "both")
    with (
        mock.patch.dict(os.environ, LENGTHWISE_CACHE=str(folder / "cache0")),
        mock.patch("lengthwise.data.corpus.index.MIN_ROWS", 0),
    ):
        lw.SpeechDataModule(folder / "both" / "scanned.csv", on_error="skip").setup()
    (folder / "both" / "train7.wav").write_bytes(b"not audio")


class SetUpOnOneRank(L.Callback):
    def on_train_start(self, trainer, model):
        if trainer.is_global_zero:
            trainer.datamodule.setup("test")
            next(iter(trainer.datamodule.test_dataloader()))


def disagreements(folder, rank):
    def fit(name, checkpoint=None, callbacks=None, is_sized=False, **options):
        path, model = folder / f"node{rank}" / f"{name}.csv", Witness()
        data = lw.SpeechDataModule(path, batch_size=4, **options)
        runner = trainer(folder / "nodes", devices=2, max_epochs=1, callbacks=callbacks)
        try:
            if is_sized:
                _ = data.vocab_size
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*changed since")
                runner.fit(model, data, ckpt_path=checkpoint)
        except LengthwiseError as error:
            return str(error)
        return {
            **{stage: [batch["ids"] for batch in model.of(stage)] for stage in ("train", "val")},
            "skipped": [each.id for each in data.skipped],
            "reasons": [each.reason for each in data.skipped],
            "tokens": data.tokenizer.encode("one two z"),
        }

    skip = {"on_error": "skip", "val_fraction": 0.2}
    alone = {"test": folder / f"node{rank}" / "order.csv", "callbacks": [SetUpOnOneRank()]}
    return {
        "skip": fit("scanned", callbacks=[SaveEverywhere(folder / "nodes")], **skip),
        "resumed": fit("scanned", folder / "nodes" / "batch-0-0.ckpt", **skip),
        "warm": fit("../both/scanned", **skip),
        "rare": fit("rare", on_error="skip"),
        "rare and sized": fit("rare", is_sized=True, on_error="skip"),
        "unreadable": fit("scanned"),
        "text": fit("text"),
        "order": fit("order", on_error="skip"),
        "seed": fit("order", seed=rank, on_error="skip"),
        "alone": fit("train", on_error="skip", **alone),
    }


class Blocks(L.LightningModule):
    """A Chain and a sealed module. Notes how far each step is from its utterances alone."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.front = lw.Chain(lambda x: x[:, None], nn.Conv1d(1, 4, 400, 160), nn.Conv1d(4, 4, 3))
        self.back = lw.seal(nn.Sequential(nn.Conv1d(4, 4, 3, 2, 1), nn.GroupNorm(2, 4)))
        self.steps = []

    def configure_model(self):
        if self.device_mesh is not None:
            convolutions = [each for each in self.modules() if isinstance(each, nn.Conv1d)]
            for block in [*convolutions, self.front, self.back]:
                fully_shard(block, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        output = self.back(self.front(batch.wav))
        with torch.no_grad():
            shortest = int(batch.wav.counts.argmin())
            wav = batch.wav.unpad()[shortest]
            alone = self.back(self.front(lw.PaddedData(wav[None], [1.0]))).data[0]
            error = float((output.unpad()[shortest] - alone).abs().max())
        loss = (output.cleared().data - 1).square().mean()
        self.steps.append([error, loss.item()])
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class FSDPOnCPU(FSDPStrategy):
    """Lightning refuses its own class without a GPU, and names the device by its index."""

    def _setup_model(self, model):
        options = {"device_id": torch.device("cpu"), **self.kwargs}
        return torch.distributed.fsdp.FullyShardedDataParallel(model, **options)


def sharding(folder):
    strategies = {
        "ddp": "ddp",
        "fsdp": FSDPOnCPU(auto_wrap_policy={nn.Conv1d}),
        "model parallel": ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
    }
    steps = {}
    for name, strategy in strategies.items():
        data = lw.SpeechDataModule(folder / "node0" / "train.csv", batch_size=5)
        trainer(folder, devices=2, max_epochs=1, strategy=strategy).fit(model := Blocks(), data)
        whole = sum(each.numel() for each in Blocks().parameters())
        held = sum(getattr(p, "_local_tensor", p).numel() for p in model.parameters())
        steps[name] = {"steps": model.steps, "share": held / whole}
    return steps


def run(folder):
    rank = int(os.environ["RANK"])
    os.environ["LENGTHWISE_CACHE"] = str(folder / f"cache{rank}")
    seen = disagreements(folder, rank) | sharding(folder)
    (folder / f"cluster-{rank}.json").write_text(json.dumps(seen))
