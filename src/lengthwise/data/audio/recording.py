"""What every decoder offers, and the one for samples that are already decoded."""

import numpy as np

from lengthwise.data.audio.source import Fault


class Recording:
    """An open recording, whose `frames` is the count that decoding really gives."""

    rate: int
    channels: int
    frames: int

    def read(self, first: int, last: int) -> np.ndarray:
        """Exactly those frames, shaped (frames, channels): int16, or float32 scaled to ±1."""
        raise NotImplementedError

    def close(self) -> None:
        """Release the decoder."""


class ArrayRecording(Recording):
    def __init__(self, samples: np.ndarray, rate: int) -> None:
        is_pcm = samples.dtype in (np.int16, np.int32, np.uint8)
        if samples.ndim not in (1, 2) or not (is_pcm or samples.dtype.kind == "f"):
            raise Fault(
                f"has shape {samples.shape} and type {samples.dtype}. Give floats, int16 or int32, "
                "shaped (frames,) or (frames, channels)."
            )
        self._samples = samples[:, None] if samples.ndim == 1 else samples
        self.rate = rate
        self.frames, self.channels = self._samples.shape
        if 0 < self.frames < self.channels and self.channels > 64:
            raise Fault(f"has shape {samples.shape}. Transpose it to (frames, channels).")

    def read(self, first: int, last: int) -> np.ndarray:
        part = self._samples[first:last]
        # A copy, so that a transform that works in place leaves the corpus alone.
        return part.astype(np.float32) if part.dtype.kind == "f" else normalize(part)


def normalize(samples: np.ndarray) -> np.ndarray:
    """PCM of any type as int16 or float32, with libsndfile's scale."""
    if samples.dtype == np.int16:
        return samples
    if samples.dtype == np.uint8:
        return (samples.astype(np.int16) - 128) << 8
    with np.errstate(over="ignore", invalid="ignore"):
        floats = samples.astype(np.float32)
    if samples.dtype.kind == "i":
        floats *= np.float32(2.0 ** (1 - 8 * samples.itemsize))
    return floats
