"""Recognising lengths among a call's tensors: relative lengths, counts and masks."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lengthwise.padded import to_counts, to_relative
from lengthwise.probing.nested import Flat

_LENGTHS = re.compile(r"len(s|gths?)?($|_)|(^|_)(counts?|sizes|n(um)?_(frames|samples))$", re.I)
_NOT_AUDIO = re.compile(
    r"target|tgt|label|token|(?<!con)text|word|phn|char|hyp|(^|_)(ys?_|[yuo]lens?)", re.I
)


@dataclass(frozen=True)
class DetectedLengths:
    """What a tensor seems to say about each utterance's length.

    Attributes:
        kind: Whether `values` are relative lengths, counts, or the counts that a mask keeps.
        values: One for each utterance.
        certain: Whether its name or its place says that it holds lengths, whatever the values.
        width: The size of a mask's time axis.
    """

    kind: Literal["relative", "counts", "mask"]
    values: tuple[float, ...]
    certain: bool = True
    width: int | None = None

    def counts(self, width: int) -> list[int]:
        """The counts that a consumer gets from it, on a time axis of `width` steps."""
        if self.kind == "relative":
            return to_counts(torch.tensor(self.values, dtype=torch.float64), width).tolist()
        return [round(value) for value in self.values]

    def remade(self, old: Any, counts: list[int], width: int) -> Any:
        """Relative lengths, counts or a mask for `counts`, in the form of `old`, its source."""
        if self.kind != "mask":
            new = to_relative(counts, width) if self.kind == "relative" else torch.tensor(counts)
            if not isinstance(old, Tensor):
                return new.tolist()
            return new.to(old).view(-1, *old.shape[1:])
        flat = old.reshape(len(old), -1)
        real, padding = flat[0, 0], flat[self.values.index(min(self.values)), -1]
        if bool(real == padding):
            padding = ~real if old.dtype == torch.bool else 1 - real
        kept = torch.arange(width)[None] < torch.tensor(counts)[:, None]
        shape = [width if size > 1 else 1 for size in old.shape[1:]]
        return torch.where(kept.to(old.device), real, padding).view(len(counts), *shape)


def is_mask(path: str, tensor: Tensor) -> bool:
    return tensor.dtype == torch.bool or "mask" in path.lower()


def is_of_audio(path: str) -> bool:
    """False for the lengths, relative or counts, that are named after tokens."""
    return not _NOT_AUDIO.search(path)


def find_lengths(flat: Flat, rows: int, given: Collection[str] = ()) -> dict[str, DetectedLengths]:
    """By path, all lengths of audio, relative or counts, that a batch of `rows` may hold.

    For the result of a call, `given` has the kinds of lengths that the call got. The second entry
    of such a result holds the new ones, unless it looks like scores.
    """
    found = {path: read_lengths(path, tensor, rows) for path, tensor in flat.tensors.items()}
    if given and "1" in found and (second := read_lengths("lengths", flat.tensors["1"], rows)):
        is_whole = all(value == round(value) for value in second.values)
        if is_whole if second.kind == "counts" else second.kind in given:
            found["1"] = second
    return {path: lengths for path, lengths in found.items() if lengths}


def read_lengths(path: str, tensor: Tensor, rows: int) -> DetectedLengths | None:
    """The lengths of audio, relative or counts, that one tensor may hold."""
    name = path.rpartition(".")[2]
    if len(tensor) != rows or tensor.is_complex() or not tensor.numel() or not is_of_audio(path):
        return None
    named = bool(_LENGTHS.search(name))
    if tensor.ndim > 1 and not (named and tensor.numel() == rows):
        return _read_mask(tensor) if is_mask(name, tensor) else None
    values = tuple(tensor.flatten().tolist())
    if tensor.dtype == torch.bool or not all(abs(value) < float("inf") for value in values):
        return None
    if not tensor.is_floating_point() or (named and max(values) > 1.5):
        return DetectedLengths("counts", values, named)
    fits = min(values) >= 0 and max(values) <= 1 and (named or max(values) == 1)
    return DetectedLengths("relative", values, named) if fits else None


def _read_mask(tensor: Tensor) -> DetectedLengths | None:
    flat = tensor.reshape(len(tensor), -1)
    if flat.shape[1] != max(tensor.shape[1:]):
        return None
    # Masks come in both polarities and as biases; in all of them the first step is real.
    kept = flat == flat[0, 0]
    if (kept[:, 1:] > kept[:, :-1]).any() or len(flat[~kept].unique()) > 1:
        return None
    return DetectedLengths("mask", tuple(kept.sum(1).tolist()), width=flat.shape[1])
