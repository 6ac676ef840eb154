"""What a batch's audio was before resampling, for checks of its lengths."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from lengthwise.data.audio import Source, probe, segment_frames
from lengthwise.data.corpus import Corpus
from lengthwise.data.corpus.recordings import audio_of


class Origin(NamedTuple):
    """The file's rate, the count of samples there, and the duration that a manifest stated."""

    source_rate: int
    source_samples: int
    stated_seconds: float | None


class Origins(Sequence[Origin | None]):
    """One `Origin` for each example, or None where the loader changed its length on purpose.

    The files are only opened when someone looks.
    """

    def __init__(self, corpus: Corpus, rows: list[int], resized: Collection[int]) -> None:
        self._corpus, self._rows, self._resized = corpus, rows, resized

    @cached_property
    def _entries(self) -> list[Origin | None]:
        sources = self._corpus.take(self._rows).sources[self._corpus.audio_fields[0]]
        return [None if at in self._resized else _origin(each) for at, each in enumerate(sources)]

    @property
    def audio(self) -> list[str]:
        """Names the whole audio that each example is part of."""
        return list(map(audio_of, self._corpus.sources(self._rows)))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: Any) -> Any:
        return self._entries[position]

    # Copying or pickling a batch must not take the corpus along.
    def __deepcopy__(self, memo: dict[int, Any]) -> "Origins":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.__dict__.get("_entries", [None] * len(self)),)


def _origin(source: Source) -> Origin:
    info = probe(source)
    first, last = segment_frames(source, info)
    is_stated = not source.stamp and source.stop is None
    return Origin(info.rate, last - first, source.duration if is_stated else None)
