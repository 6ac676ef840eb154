"""Ragged inputs for each loss, and torch's own value for one utterance."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torchaudio.functional import rnnt_loss
from torchmetrics.functional.audio import scale_invariant_signal_noise_ratio

from lengthwise import PaddedData, losses

CLASSES = 6


class Case(NamedTuple):
    module: Callable
    draw: Callable
    alone: Callable


def labels(count):
    return torch.randint(1, CLASSES, (count,))


def ctc_alone(logits, target):
    log_probs = logits.log_softmax(-1)
    return F.ctc_loss(log_probs, target, (len(logits),), (len(target),), reduction="sum")


def transducer_alone(logits, target):
    if len(target) == 0:
        return -logits.log_softmax(-1)[:, 0, 0].sum()
    counts = [torch.tensor([len(each)], dtype=torch.int32) for each in (logits, target)]
    return rnnt_loss(logits[None].float(), target[None].int(), *counts, blank=0, reduction="sum")


CASES = {
    "ctc": Case(losses.CTCLoss, lambda n: (torch.randn(2 * n + 1, CLASSES), labels(n)), ctc_alone),
    "attention": Case(
        lambda **options: losses.AttentionLoss(0.1, **options),
        lambda n: (torch.randn(n, CLASSES), labels(n) - 1),
        lambda logits, target: F.cross_entropy(
            logits, target, reduction="sum", label_smoothing=0.1
        ),
    ),
    "transducer": Case(
        losses.TransducerLoss,
        lambda n: (torch.randn(1 + 7 * n % 5, n + 1, CLASSES), labels(n)),
        transducer_alone,
    ),
    "l1": Case(
        losses.L1Loss,
        lambda n: (torch.randn(n, 3), torch.randn(n, 3)),
        lambda ours, theirs: F.l1_loss(ours, theirs, reduction="sum"),
    ),
    "mse": Case(
        losses.MSELoss,
        lambda n: (torch.randn(n, 3), torch.randn(n, 3)),
        lambda ours, theirs: F.mse_loss(ours, theirs, reduction="sum"),
    ),
    "si_snr": Case(
        losses.SISNRLoss,
        lambda n: tuple(torch.randn(2, 10 * n + 20) + torch.randn(10 * n + 20) + 1),
        lambda ours, theirs: -scale_invariant_signal_noise_ratio(ours, theirs),
    ),
}


def spoiled(items, extra=2, ids=None):
    """A batch that is wider than its items on every ragged axis, with poison in the padding."""
    shape = [max(sizes) for sizes in zip(*(item.shape for item in items), strict=True)]
    shape[0] += extra
    poison = float("nan") if items[0].is_floating_point() else 10_000
    data = torch.full((len(items), *shape), poison, dtype=items[0].dtype)
    for row, item in enumerate(items):
        data[(row, *map(slice, item.shape))] = item
    return PaddedData.from_counts(data, [len(item) for item in items], ids=ids)


def draw(name, sizes):
    """Outputs and targets, as two lists."""
    return map(list, zip(*(CASES[name].draw(size) for size in sizes), strict=True))
