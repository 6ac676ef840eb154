"""What the loader expects of a transform."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lengthwise.errors import ConfigError

Example = dict[str, Any]
# The key under which a transform tells the loader by what factor it has sped the audio up.
SPEED = "/speed"


class Transform:
    """A change to one example. Any callable with the same arguments will do as well.

    The example holds `id`, `text`, the corpus's other columns, each audio field as float32 mono
    samples, their names in `audio_fields`, and the data module's `sample_rate` and `on_error`. Draw
    only from the generator that is passed: it depends on the seed, the epoch and the utterance,
    and not on workers or ranks.

    Attributes:
        max_stretch: Audio of `n` samples comes out with at most `ceil(n * max_stretch)`.
            The batch budget allows for it.
    """

    max_stretch: float = 1.0

    def setup(self) -> None:
        """Do slow preparation once, before the workers start."""

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        """Change one example.

        Args:
            example: The utterance's fields.
            rng: The only source of randomness to use.

        Returns:
            The example to go on with.
        """
        raise NotImplementedError


def audio_fields(example: Example) -> Sequence[str]:
    return example.get("audio_fields", ("wav",))


def check_probability(owner: Transform, probability: float) -> float:
    if not 0 <= probability <= 1:
        raise ConfigError(
            f"{type(owner).__name__}'s probability must be from 0 to 1, not {probability}."
        )
    return probability


def power(samples: np.ndarray) -> float:
    """The mean square. Summed without BLAS, whose result varies with its thread count."""
    return float(np.square(samples).mean(dtype=np.float64))
