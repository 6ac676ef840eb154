"""Layers on `PaddedData` that give an utterance the same counts and values in a batch as alone.

In training mode, too, nothing depends on what the padding holds or how wide it is.

A constructor raises `ConfigError` for an option that is out of range.
"""

from lengthwise.nn.arranging import PadTo, Reverse
from lengthwise.nn.augmentation import SpecAugment, SpeedPerturb
from lengthwise.nn.conformer import Conformer
from lengthwise.nn.features import MFCC, Deltas, Fbank
from lengthwise.nn.kaldi_features import KaldiFbank, KaldiMFCC
from lengthwise.nn.normalisation import (
    BatchNorm,
    GlobalNorm,
    GroupNorm,
    InstanceNorm,
    UtteranceNorm,
)
from lengthwise.nn.pooling import AttentivePooling, MeanPooling, StatisticsPooling
from lengthwise.nn.recurrent import GRU, LSTM
from lengthwise.nn.resampling import Resample
from lengthwise.nn.stft import ISTFT, STFT
from lengthwise.nn.subsampling import ConvSubsampling

__all__ = [
    "GRU",
    "ISTFT",
    "LSTM",
    "MFCC",
    "STFT",
    "AttentivePooling",
    "BatchNorm",
    "Conformer",
    "ConvSubsampling",
    "Deltas",
    "Fbank",
    "GlobalNorm",
    "GroupNorm",
    "InstanceNorm",
    "KaldiFbank",
    "KaldiMFCC",
    "MeanPooling",
    "PadTo",
    "Resample",
    "Reverse",
    "SpecAugment",
    "SpeedPerturb",
    "StatisticsPooling",
    "UtteranceNorm",
]
