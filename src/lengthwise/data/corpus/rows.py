"""The rows of one batch, as plain lists."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lengthwise.data.audio import ChangedAudioError, Source
from lengthwise.data.corpus.arrays import STAMP, as_list
from lengthwise.data.corpus.part import Part, sources_of
from lengthwise.data.readers.manifest import FILE, LINE
from lengthwise.data.readers.report import locate, printable
from lengthwise.errors import CorpusError


class Rows:
    """Some rows of a corpus, by column, in the order in which they were asked for.

    Attributes:
        ids: The utterances' ids.
        texts: Their transcripts, None for one that has none; None if the corpus has no text.
        durations: Their lengths in seconds.
        columns: The corpus's other columns, by name.
        sources: For each audio field, where each utterance's audio is.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        part_numbers: np.ndarray,
        rows: np.ndarray,
        columns: Sequence[str],
        has_text: bool,
    ) -> None:
        self._parts, self._part_numbers, self._rows = parts, part_numbers, rows
        fields = parts[0].audio_fields
        names = ["id", *(["text"] if has_text else []), *columns]
        if len(parts) == 1:
            lists = _lists(parts[0], rows, names)
        else:
            lists = [[None] * len(rows) for _ in range(1 + len(fields) + len(names))]
            for number in np.unique(part_numbers).tolist():
                places = np.flatnonzero(part_numbers == number)
                pieces = _lists(parts[number], rows[places], names)
                for merged, piece in zip(lists, pieces, strict=True):
                    for place, value in zip(places.tolist(), piece, strict=True):
                        merged[place] = value
        self.durations: list[float] = lists[0]
        self.sources: dict[str, list[Source]] = dict(zip(fields, lists[1:], strict=False))
        self.columns: dict[str, list[Any]] = dict(zip(names, lists[1 + len(fields) :], strict=True))
        self.ids: list[str] = self.columns.pop("id")
        self.texts: list[Any] | None = self.columns.pop("text", None)

    def __len__(self) -> int:
        return len(self.ids)

    def dicts(self) -> Iterator[dict[str, Any]]:
        """Each row by column. Its audio fields say where the audio is, and are not decoded."""
        text = {} if self.texts is None else {"text": self.texts}
        lists = {"id": self.ids, **self.sources, **text, "duration": self.durations, **self.columns}
        return (dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))

    def where(self, position: int) -> str:
        """The manifest, line and id of a row, for a message."""
        part, row = self._parts[self._part_numbers[position]], int(self._rows[position])
        file = part.batch.column(FILE)[row].as_py() if FILE in part.names else None
        line = part.batch.column(LINE)[row].as_py()
        return locate(file or part.facts["name"], line, self.ids[position])

    def explain(self, position: int, error: Exception) -> CorpusError:
        """The error of a row's audio, with the row named. A scan that it disproves is dropped."""
        part = self._parts[self._part_numbers[position]]
        if isinstance(error, ChangedAudioError) or part.facts["scanned_without_stamps"]:
            part.forget_scan()
        return CorpusError(printable(f"{self.where(position)}: {error}"))


def _lists(part: Part, rows: np.ndarray, names: Sequence[str]) -> list[list[Any]]:
    """Durations, the sources of each field, then the named columns."""
    taken = part.take(rows)
    durations = as_list(taken["/duration"])
    lists: list[list[Any]] = [durations]
    for field in part.audio_fields:
        lists.append(sources_of(taken, field, durations, part.held, part.storage))
        # Only the first field was scanned.
        taken.pop(STAMP, None)
    for stored in map(part.stored_as, names):
        lists.append([None] * len(rows) if stored is None else as_list(taken[stored], stored))
    return lists
