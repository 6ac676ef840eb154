"""fairseq's collater for speech recognition."""

import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lengthwise.compat.fairseq import arrange
from lengthwise.errors import CorpusError, LengthError
from lengthwise.padded import PaddedData, batch_pad_right

Sample = Mapping[str, Any]


@dataclass
class Seq2SeqCollater:
    """Collates samples `{"id": int, "data": sequence}` into fairseq's dictionary.

    Rows are ordered longest first, and all lengths are counts.

    >>> sample = {"id": 7, "data": [torch.ones(3, 2), [5, 6, 2]]}
    >>> Seq2SeqCollater().collate([sample])["net_input"]["prev_output_tokens"].tolist()
    [[2, 5, 6]]

    Args:
        feature_index: The place in `data` of the features, with time first.
        label_index: The place in `data` of the target, or of None.
        pad_index: Fills the padding of the targets. Features are padded with 0.
        eos_index: The id that must close each target if it is to be moved.
        move_eos_to_beginning: Whether `prev_output_tokens` is the target with its eos moved to
            the front, or a plain copy.

    Attributes:
        pad_index: As given.
        eos_index: As given.
    """

    feature_index: int = 0
    label_index: int = 1
    pad_index: int = 1
    eos_index: int = 2
    move_eos_to_beginning: bool = True

    def collate(self, samples: Sequence[Sample | None]) -> dict[str, Any]:
        """Pad samples into one batch. Samples without features are left out, with a warning.

        Args:
            samples: Mappings with an integer `id` and a sequence `data`.

        Returns:
            fairseq's dictionary, whose lengths are counts. It is empty if no sample has features.

        Raises:
            CorpusError: If an id is no integer, only some samples have a target, or a target does
                not end in `eos_index`.
            LengthError: If the features differ in more than their lengths.
        """
        kept = self._with_features(samples)
        if not kept:
            return {}
        ids = torch.tensor([_number(sample["id"]) for sample in kept])
        source = _padded([_tensor(self._slot(sample, self.feature_index)) for sample in kept], ids)
        first = self.eos_index if self.move_eos_to_beginning else None
        return arrange(ids, source, self._targets(kept, ids), self.pad_index, first, {})

    __call__ = collate

    def _with_features(self, samples: Sequence[Sample | None]) -> list[Sample]:
        kept, lost = [], []
        for sample in samples:
            if sample is None or self._slot(sample, self.feature_index) is None:
                lost.append(sample and sample["id"])
            else:
                kept.append(sample)
        if lost:
            warnings.warn(f"Leaving out samples that have no features: {lost}.", stacklevel=3)
        return kept

    def _slot(self, sample: Sample, position: int) -> Any:
        try:
            return sample["data"][position]
        except IndexError:
            raise CorpusError(
                f"Sample {sample['id']} has no entry {position} in its data. Check feature_index "
                "and label_index; a sample with no target holds None in that place."
            ) from None

    def _targets(self, samples: list[Sample], ids: Tensor) -> PaddedData | None:
        labels = [self._slot(sample, self.label_index) for sample in samples]
        missing = [int(id_) for id_, label in zip(ids, labels, strict=True) if label is None]
        if len(missing) == len(labels):
            return None
        if missing:
            raise CorpusError(
                f"Samples {missing} have no target, but others in the batch have one. "
                "Give all of them a target, or none."
            )
        targets = [each if isinstance(each, Tensor) else _tensor(each).long() for each in labels]
        for id_, target in zip(ids.tolist(), targets, strict=True):
            if target.ndim != 1:
                raise LengthError(f"The target of sample {id_} has {target.ndim} axes, not one.")
            if self.move_eos_to_beginning and target[-1:].tolist() != [self.eos_index]:
                raise CorpusError(
                    f"The target of sample {id_} does not end in eos_index={self.eos_index}, so "
                    "a decoder would never learn to stop. Append it, or set "
                    "move_eos_to_beginning=False."
                )
        return _padded(targets, ids)


def _number(id_: Any) -> int:
    try:
        return operator.index(id_)
    except TypeError:
        raise CorpusError(
            f"fairseq's ids are integers, but a sample has {id_!r}. Use its place in the dataset."
        ) from None


def _tensor(value: Any) -> Tensor:
    # A copy, as torch takes neither read-only arrays nor negative strides.
    return torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value)


def _padded(tensors: list[Tensor], ids: Tensor) -> PaddedData:
    try:
        data, _ = batch_pad_right(tensors)
    except LengthError as error:
        raise LengthError(f"Samples {ids.tolist()}: {error}") from None
    return PaddedData.from_counts(data, [len(tensor) for tensor in tensors])
