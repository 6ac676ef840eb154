"""A CTC model written without lengthwise, and its data in several kinds of batch."""

import warnings

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

COUNTS = [1600, 1010, 1370, 760]


def examples(number=8):
    generator = torch.Generator().manual_seed(0)
    return [
        {
            "id": f"utt{at}",
            "sig": torch.randn(COUNTS[at % 4], generator=generator),
            "tokens": torch.tensor([1, 2, 3][: 3 - at % 2]),
        }
        for at in range(number)
    ]


def pad(rows, key):
    values = [row[key] for row in rows]
    return pad_sequence(values, batch_first=True), torch.tensor([len(value) for value in values])


def as_tuple(rows):
    wav, counts = pad(rows, "sig")
    return wav, counts / wav.shape[1], *pad(rows, "tokens"), [row["id"] for row in rows]


def loader(collate=as_tuple, number=8, **options):
    return DataLoader(examples(number), batch_size=4, collate_fn=collate, **options)


class Frames(nn.Module):
    """Waveforms to (batch, time, 8), with windows of 200 and a hop of 80."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 8, 200, 80)

    def forward(self, wav):
        return self.conv(wav[:, None]).mT


class OverTime(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, frames):
        return self.layer(frames.mT).mT


def exact(relative, samples, frames):
    return ((relative * samples).round().long() - 120) // 80


def reused(relative, samples, frames):
    return (relative * frames).round().long()


class Model(L.LightningModule):
    def __init__(self, middle=None, counts=exact, unpack=lambda batch: batch[:4]):
        super().__init__()
        self.front = Frames()
        self.middle = middle or nn.Dropout(0.1)
        self.head = nn.Linear(8, 5)
        self.counts, self.unpack = counts, unpack

    def training_step(self, batch, batch_idx):
        wav, relative, tokens, sizes = self.unpack(batch)
        scores = self.head(self.middle(self.front(wav))).log_softmax(-1)
        frames = self.counts(relative, wav.shape[1], scores.shape[1])
        loss = F.ctc_loss(scores.transpose(0, 1).float(), tokens, frames, sizes, zero_infinity=True)
        self.log("loss", loss, on_epoch=True, batch_size=len(wav))
        return loss

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def trainer(callbacks, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    defaults = {"max_steps": 2, "accelerator": "cpu", "enable_model_summary": False, **quiet}
    return L.Trainer(callbacks=callbacks, **{**defaults, **options})


def said(run):
    """The warnings of this library's callbacks during a call."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    texts = [str(each.message) for each in caught]
    return [text for text in texts if text.startswith(("LengthCheck", "LeakCheck", "PaddingMon"))]


def fit(model, callbacks, data=None, **options):
    return said(lambda: trainer(callbacks, **options).fit(model, data or loader()))


def found(check):
    return [(each.kind, each.stage) for each in check.findings]
