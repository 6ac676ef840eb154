"""What noise and reverberation share: a corpus to draw from, and a choice of fields."""

from collections.abc import Sequence

import numpy as np

from lengthwise.data.augment.pool import CorpusSpec, RecordingPool
from lengthwise.data.augment.transform import Example, Transform, audio_fields, check_probability
from lengthwise.errors import ConfigError


class Degradation(Transform):
    def __init__(
        self, corpus: CorpusSpec, *, probability: float = 1.0, fields: Sequence[str] | None = None
    ) -> None:
        self.probability = check_probability(self, probability)
        self.fields = (fields,) if isinstance(fields, str) else tuple(fields or ())
        self._pool = RecordingPool(corpus, type(self).__name__)

    def setup(self) -> None:
        """Read the corpus."""
        self._pool.load()

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        # Of a pair such as noisy and clean, only the user knows which is the model's input.
        present = audio_fields(example)
        fields = self.fields or (present if len(present) == 1 else ("wav",))
        if not set(fields) <= set(present):
            raise ConfigError(
                f"{type(self).__name__} would change {', '.join(fields)}, but the audio fields are "
                f"{', '.join(present) or 'none'}. Set its `fields` to those that it should change."
            )
        if rng.random() >= self.probability:
            return example
        return example | self._degrade(example, fields, rng)

    def _degrade(
        self, example: Example, fields: Sequence[str], rng: np.random.Generator
    ) -> Example:
        """The new samples of those fields."""
        raise NotImplementedError
