"""Augmentation of one example at a time, in the loader."""

from lengthwise.data.augment.noise import AddNoise
from lengthwise.data.augment.reverb import Reverberate
from lengthwise.data.augment.speed import SpeedPerturb
from lengthwise.data.augment.transform import Transform

__all__ = ["AddNoise", "Reverberate", "SpeedPerturb", "Transform"]
