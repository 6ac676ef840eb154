"""Recognising lengths among a call's tensors: relative lengths, counts and masks."""

import re
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lengthwise.padded import to_counts

_LENGTHS = re.compile(r"len(s|gths?)?($|_)|(^|_)(counts?|sizes|num_(frames|samples))$", re.I)
_NOT_AUDIO = re.compile(
    r"target|tgt|label|token|text|word|phn|char|hyp|(^|_)(ys?_|[yuo]lens?)", re.I
)


@dataclass(frozen=True)
class Claim:
    """What a tensor seems to say about each utterance's length.

    Attributes:
        kind: Whether `values` are relative lengths, counts, or the counts that a mask keeps.
        values: One for each utterance.
        named: Whether its name says that it holds lengths.
        width: The size of a mask's time axis.
    """

    kind: Literal["relative", "counts", "mask"]
    values: tuple[float, ...]
    named: bool
    width: int | None = None

    def counts(self, width: int) -> list[int]:
        """The counts that a consumer gets from it, on a time axis of `width` steps."""
        if self.kind == "relative":
            return to_counts(torch.tensor(self.values, dtype=torch.float64), width).tolist()
        return [round(value) for value in self.values]


def is_mask(path: str, tensor: Tensor) -> bool:
    return tensor.dtype == torch.bool or "mask" in path.lower()


def read_claim(path: str, tensor: Tensor, rows: int) -> Claim | None:
    """The lengths of audio that a tensor may hold, in a batch of `rows` utterances."""
    name = path.rpartition(".")[2]
    if tensor.shape[0] != rows or tensor.is_complex() or not tensor.numel():
        return None
    if tensor.ndim > 1:
        return _read_mask(tensor) if is_mask(name, tensor) and not _NOT_AUDIO.search(path) else None
    if tensor.dtype == torch.bool or _NOT_AUDIO.search(path):
        return None
    named, values = bool(_LENGTHS.search(name)), tuple(tensor.tolist())
    if not all(abs(value) < float("inf") for value in values):
        return None
    if not tensor.is_floating_point() or (named and max(values) > 1.5):
        return Claim("counts", values, named)
    fits = min(values) >= 0 and max(values) <= 1 and (named or max(values) == 1)
    return Claim("relative", values, named) if fits else None


def _read_mask(tensor: Tensor) -> Claim | None:
    flat = tensor.reshape(len(tensor), -1)
    if flat.shape[1] != max(tensor.shape[1:]):
        return None
    # Masks come in both polarities and as biases; in all of them the first step is real.
    kept = flat == flat[0, 0]
    if (kept[:, 1:] > kept[:, :-1]).any() or len(flat[~kept].unique()) > 1:
        return None
    return Claim("mask", tuple(kept.sum(1).tolist()), True, flat.shape[1])
