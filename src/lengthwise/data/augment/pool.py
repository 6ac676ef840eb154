"""A corpus of noises or impulse responses to draw from."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from lengthwise.data.audio import AudioError, AudioReader, Crop
from lengthwise.data.augment.transform import Example
from lengthwise.data.corpus import Corpus
from lengthwise.data.readers.report import printable
from lengthwise.errors import ConfigError, CorpusError

# The last member lets a `Corpus` through without offering it to YAML as a class to build.
CorpusSpec = str | Path | list[str] | dict[str, Any] | Any
_DRAWS = 50


class RecordingPool:
    """Reads its corpus on first use, so that a run that only tests never needs it."""

    def __init__(self, spec: CorpusSpec, owner: str) -> None:
        if isinstance(spec, dict) and "path" not in spec:
            raise ConfigError(f"{owner}'s corpus needs a `path`, but has only {sorted(spec)}.")
        self._spec, self._owner = spec, owner
        self._corpus: Corpus | None = None
        self._bad: set[int] = set()

    def load(self) -> Corpus:
        if self._corpus is None:
            spec = self._spec
            with warnings.catch_warnings():
                # Noise needs no transcripts, and MUSAN has files that look like some.
                warnings.filterwarnings("ignore", ".*(without|hold the) transcripts")
                if isinstance(spec, dict):
                    spec = Corpus.read(**spec)
                elif isinstance(spec, (str, os.PathLike, list)):
                    spec = Corpus.read(spec)
            if not isinstance(spec, Corpus) or not spec.audio_fields:
                raise ConfigError(f"{self._owner} needs a corpus of audio, or its path: {spec!r}.")
            self._corpus = spec
        return self._corpus

    def draw(
        self,
        example: Example,
        rng: np.random.Generator,
        *,
        count: int | None = None,
        channel: int | None = None,
        may_be_silent: bool = True,
    ) -> np.ndarray:
        """A random recording at the example's rate, or a random `count` samples of one.

        `channel` applies where the corpus chooses none. Under `on_error="skip"` a bad recording
        is warned of and another is drawn, since the utterance is not at fault.
        """
        if "sample_rate" not in example:
            raise ConfigError(f"{self._owner} needs the example's `sample_rate`. Add that key.")
        corpus = self.load()
        for _ in range(_DRAWS):
            row = int(rng.integers(len(corpus)))
            rows = corpus.take([row])
            source = rows.sources[corpus.audio_fields[0]][0]
            if source.channel is None:
                source = source._replace(channel=channel)
            crop = None if count is None else Crop(count, rng.random())
            try:
                samples = AudioReader(example["sample_rate"]).read(source, crop)
                if may_be_silent or samples.any():
                    return samples
                fault = "it is silent, which would erase the speech. Remove the silent recordings."
            except AudioError as error:
                fault = str(error)
            message = printable(f"{self._owner}'s corpus, {rows.where(0)}: {fault}")
            if example.get("on_error") != "skip":
                raise CorpusError(message)
            if row not in self._bad:
                self._bad.add(row)
                warnings.warn(f"Drawing another recording in place of {message}", stacklevel=2)
        raise CorpusError(f"{_DRAWS} draws in a row were bad. The last: {message}")
