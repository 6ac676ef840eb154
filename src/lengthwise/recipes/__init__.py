"""Reference models: small, exact in batches, and meant to be read and copied."""

from lengthwise.recipes.attention import AttentionModel
from lengthwise.recipes.ctc import CTCModel
from lengthwise.recipes.frames import FrameModel
from lengthwise.recipes.joint import JointModel
from lengthwise.recipes.speaker import SpeakerModel
from lengthwise.recipes.transducer import TransducerModel
from lengthwise.recipes.wav2vec2 import Wav2Vec2Model

__all__ = [
    "AttentionModel",
    "CTCModel",
    "FrameModel",
    "JointModel",
    "SpeakerModel",
    "TransducerModel",
    "Wav2Vec2Model",
]
