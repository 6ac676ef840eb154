"""Cepstral mean and variance normalisation, with the statistics and arithmetic of Kaldi."""

import numpy as np
from numpy.typing import NDArray

from lengthwise.errors import CorpusError
from lengthwise.kaldi.arrays import Array

MODES = ("mean", "mean_var")
_LEAST_VARIANCE = 1e-20


def statistics(frames: Array) -> NDArray[np.float64]:
    """Sums and the count of frames, above sums of squares. Those of utterances add up."""
    stats = np.zeros((2, frames.shape[1] + 1))
    stats[0, -1] = len(frames)
    stats[:, :-1] = frames.sum(0, np.float64), np.square(frames).sum(0, np.float64)
    return stats


def scale_and_offset(stats: Array, mode: str, size: int, where: str) -> NDArray[np.float32]:
    """What normalises frames of `size` values: two rows, to multiply by and then to add."""
    if stats.shape != (2, size + 1):
        raise CorpusError(
            f"The CMVN statistics at {where} have shape {stats.shape}, but features of size {size} "
            f"need {(2, size + 1)}. Compute them again with compute-cmvn-stats."
        )
    stats = stats.astype(np.float64)
    if not np.isfinite(stats).all() or stats[0, -1] < 1:
        raise CorpusError(
            f"The CMVN statistics at {where} count {stats[0, -1]:g} frames, or are not finite. "
            "Compute them again with compute-cmvn-stats."
        )
    mean, squares = stats[:, :-1] / stats[0, -1]
    variance = np.maximum(squares - mean**2, _LEAST_VARIANCE)
    scale = 1 / np.sqrt(variance) if mode == "mean_var" else np.ones(size)
    return np.array([scale, -mean * scale], np.float32)
