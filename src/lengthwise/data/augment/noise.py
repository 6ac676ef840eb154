"""Additive noise from a corpus."""

import math
from collections.abc import Sequence

import numpy as np

from lengthwise.data.augment.degradation import Degradation
from lengthwise.data.augment.pool import CorpusSpec
from lengthwise.data.augment.transform import Example, power
from lengthwise.errors import ConfigError, CorpusError

# Noise corpora hold stretches of digital silence, which no gain can bring to an SNR.
_DRAWS = 50


class AddNoise(Degradation):
    """Add a random stretch of a random recording, at a random signal-to-noise ratio.

    The ratio is that of the mean squares over the whole utterance. Noise is resampled to the
    example's rate, and looped if it is short. The sum is not clipped.

    Args:
        corpus: The noises: a path, a list of paths, a mapping with `path` and the options of
            `Corpus.read`, or a `Corpus`.
        snr_db: The lowest and highest ratio in decibels, drawn uniformly; or one fixed ratio.
        probability: The share of examples that get noise.
        fields: The audio fields that get it, all the same stretch. Default: the only one, or
            else `wav`.
    """

    def __init__(
        self,
        corpus: CorpusSpec,
        snr_db: float | Sequence[float] = (5.0, 20.0),
        *,
        probability: float = 1.0,
        fields: Sequence[str] | None = None,
    ) -> None:
        bounds = (snr_db, snr_db) if isinstance(snr_db, (int, float)) else tuple(snr_db)
        if len(bounds) != 2 or not -200 <= bounds[0] <= bounds[1] <= 200:
            raise ConfigError(
                f"AddNoise's snr_db must be [lowest, highest] in decibels, not {snr_db}."
            )
        self.snr_db = bounds
        super().__init__(corpus, probability=probability, fields=fields)

    def _degrade(
        self, example: Example, fields: Sequence[str], rng: np.random.Generator
    ) -> Example:
        noise = self._audible_noise(example, rng, max(len(example[name]) for name in fields))
        ratio = 10 ** (rng.uniform(*self.snr_db) / 10)
        return {name: _mix(example[name], noise, ratio) for name in fields}

    def _audible_noise(self, example: Example, rng: np.random.Generator, count: int) -> np.ndarray:
        for _ in range(_DRAWS):
            noise = self._pool.draw(example, rng, count=count)
            if len(noise) < count:
                noise = np.resize(np.roll(noise, rng.integers(len(noise))), count)
            if power(noise) > 0:
                return noise
        raise CorpusError(
            f"AddNoise drew {_DRAWS} stretches of {self._pool.load().name} in a row that are all "
            "silence. Remove the silent recordings from that corpus."
        )


def _mix(speech: np.ndarray, noise: np.ndarray, ratio: float) -> np.ndarray:
    noise = noise[: len(speech)]
    return speech + noise * np.float32(math.sqrt(power(speech) / ((power(noise) or 1) * ratio)))
