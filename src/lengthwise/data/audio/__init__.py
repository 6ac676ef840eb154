"""Audio from wherever a corpus keeps it to float32 mono samples. Nothing here imports torch."""

from lengthwise.data.audio.cache import DecodedCache
from lengthwise.data.audio.decoding import probe
from lengthwise.data.audio.reader import AudioReader, DecodedBatch
from lengthwise.data.audio.source import (
    AUDIO_SUFFIXES,
    MAX_SECONDS,
    AudioError,
    AudioInfo,
    ChangedAudioError,
    Crop,
    SharedCrop,
    Source,
    segment_frames,
)

__all__ = [
    "AUDIO_SUFFIXES",
    "MAX_SECONDS",
    "AudioError",
    "AudioInfo",
    "AudioReader",
    "ChangedAudioError",
    "Crop",
    "DecodedBatch",
    "DecodedCache",
    "SharedCrop",
    "Source",
    "probe",
    "segment_frames",
]
