"""Reverberation from a corpus of impulse responses."""

import math
from collections.abc import Sequence

import numpy as np

from lengthwise.data.augment.degradation import Degradation
from lengthwise.data.augment.transform import Example, power


class Reverberate(Degradation):
    """Convolve with a random impulse response, keeping the audio's length, timing and power.

    The response is resampled to the example's rate. Its strongest tap is taken as the direct
    sound and causes no delay, so that a clean target or an alignment still fits. Of several
    channels the first is used, unless the corpus chooses one.

    Args:
        corpus: The responses: a path, a list of paths, a mapping with `path` and the options of
            `Corpus.read`, or a `Corpus`.
        probability: The share of examples that are reverberated.
        fields: The audio fields to change, all with the same response. Default: the only one,
            or else `wav`.
    """

    def _degrade(
        self, example: Example, fields: Sequence[str], rng: np.random.Generator
    ) -> Example:
        response = self._pool.draw(example, rng, channel=0, may_be_silent=False)
        return {name: _convolve(example[name], response) for name in fields}


def _convolve(speech: np.ndarray, response: np.ndarray) -> np.ndarray:
    delay = int(np.abs(response).argmax())
    response = response[: delay + len(speech)]
    size = _fast_size(len(speech) + len(response) - 1)
    spectrum = np.fft.rfft(speech, size) * np.fft.rfft(response, size)
    wet = np.fft.irfft(spectrum, size)[delay : delay + len(speech)]
    return (wet * math.sqrt(power(speech) / (power(wet) or 1))).astype(np.float32)


def _fast_size(count: int) -> int:
    """A size of at least `count` whose only prime factors are 2, 3 and 5."""
    return min(odd << (-(-count // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))
