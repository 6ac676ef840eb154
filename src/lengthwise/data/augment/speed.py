"""Speed perturbation."""

from collections.abc import Sequence

import numpy as np

from lengthwise.data.audio.decoding import resample
from lengthwise.data.augment.transform import (
    SPEED,
    Example,
    Transform,
    audio_fields,
    check_probability,
)
from lengthwise.errors import ConfigError

_SLOWEST, _FASTEST = 0.25, 4.0


class SpeedPerturb(Transform):
    """Play the audio faster or slower by resampling, which shifts the pitch too.

    Every audio field gets the same factor, so that pairs stay aligned.

    Args:
        factors: The speeds to draw from, with equal chances. 0.9 is slower and so longer.
        probability: The share of examples for which a factor is drawn.
    """

    def __init__(
        self, factors: Sequence[float] = (0.9, 1.0, 1.1), *, probability: float = 1.0
    ) -> None:
        if not len(factors) or not all(_SLOWEST <= factor <= _FASTEST for factor in factors):
            raise ConfigError(
                f"SpeedPerturb's factors must be from {_SLOWEST} to {_FASTEST}, such as "
                f"[0.9, 1.0, 1.1] (not percentages), but are {list(factors)}."
            )
        self.factors = tuple(float(factor) for factor in factors)
        self.probability = check_probability(self, probability)
        self.max_stretch = max(1.0, 1 / min(self.factors))

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        if not audio_fields(example):
            raise ConfigError("SpeedPerturb changes audio, and this corpus has none. Leave it out.")
        if rng.random() >= self.probability:
            return example
        factor = self.factors[rng.integers(len(self.factors))]
        if factor == 1:
            return example
        played = {name: _play(example[name], factor) for name in audio_fields(example)}
        return example | played | ({SPEED: example[SPEED] * factor} if SPEED in example else {})


def _play(samples: np.ndarray, factor: float) -> np.ndarray:
    played = resample(samples, factor, 1)
    return played if len(played) else samples
