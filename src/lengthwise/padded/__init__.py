"""Padded tensors and the two kinds of length. Depends on torch alone."""

from lengthwise.padded.batch import PaddedBatch
from lengthwise.padded.conversions import length_to_mask, to_counts, to_relative
from lengthwise.padded.data import PaddedData
from lengthwise.padded.padding import batch_pad_right, pad_right_to

__all__ = [
    "PaddedBatch",
    "PaddedData",
    "batch_pad_right",
    "length_to_mask",
    "pad_right_to",
    "to_counts",
    "to_relative",
]
