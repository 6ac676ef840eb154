"""The rows of one batch, as plain lists."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lengthwise.data.audio import ChangedAudioError, Source
from lengthwise.data.audio.source import DURATION_SLACK_SECONDS
from lengthwise.data.corpus.arrays import STAMP, as_list
from lengthwise.data.corpus.part import Part, sources_of
from lengthwise.data.corpus.recordings import recording_ids, start_seconds
from lengthwise.data.corpus.timed import Annotation
from lengthwise.data.readers.manifest import CHANNEL, FILE, FIRST_FRAME, LINE, RECORDING
from lengthwise.data.readers.report import locate, printable
from lengthwise.errors import CorpusError

# The seconds by which training may move a window to an earlier or a later place.
ROOM_BEFORE, ROOM_AFTER = "/room_before", "/room_after"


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

    def hidden(self, name: str) -> list[Any] | None:
        """One of the tables' own columns, such as `RECORDING`; None if no table has it."""
        values = None
        for number, part in enumerate(self._parts):
            if name in part.names and len(places := np.flatnonzero(self._part_numbers == number)):
                values = values or [None] * len(self)
                found = as_list(part.batch.column(name).take(pa.array(self._rows[places])))
                for place, value in zip(places.tolist(), found, strict=True):
                    values[place] = value
        return values

    def named_by_file(self) -> list[str]:
        """What each row's recording is called where the format gives it no id."""
        if not self.sources:
            return self.ids
        sources = next(iter(self.sources.values()))
        folders = [part.facts.get("shared_folder") for part in self._parts]
        names = {folder: recording_ids(sources, self.ids, folder) for folder in set(folders)}
        if len(names) == 1:
            return names[folders[0]]
        return [names[folders[number]][at] for at, number in enumerate(self._part_numbers.tolist())]

    @property
    def recordings(self) -> list[str]:
        """The id of each row's recording."""
        if (stated := self.hidden(RECORDING)) is None:
            return self.named_by_file()
        if None not in stated:
            return stated
        return [own or name for own, name in zip(stated, self.named_by_file(), strict=True)]

    @property
    def channels(self) -> list[int | None]:
        """Each row's channel of its recording, from 0; None for the mean of all."""
        own = [each.channel for each in next(iter(self.sources.values()), ())] or [None] * len(self)
        if (stated := self.hidden(CHANNEL)) is None:
            return own
        return [b if a is None else a for a, b in zip(stated, own, strict=True)]

    def to_decode(self, training: bool) -> dict[str, list[Source]]:
        """`sources`, but in training a window's is the stretch in which it is placed."""
        if not training or (before := self.hidden(ROOM_BEFORE)) is None:
            return self.sources
        after = self.hidden(ROOM_AFTER) or []
        return {name: list(map(_room, own, before, after)) for name, own in self.sources.items()}

    def starts(self, field: str | None = None) -> list[float]:
        """The second of its recording at which each row's audio, or its first frame, lies."""
        if not self.sources:
            return [each or 0.0 for each in self.hidden(FIRST_FRAME) or [0.0] * len(self)]
        return list(map(start_seconds, self.sources[field or next(iter(self.sources))]))

    @property
    def is_annotated(self) -> bool:
        return any(part.timed is not None for part in self._parts)

    def annotations(self, starts: np.ndarray, stops: np.ndarray) -> list[list[Annotation] | None]:
        """For each row those that overlap these seconds; None if its corpus was given none."""
        tables = [self._parts[number].timed for number in self._part_numbers.tolist()]
        wanted = zip(self.recordings, starts.tolist(), stops.tolist(), self.channels, strict=True)
        return [table and table.within(*each) for table, each in zip(tables, wanted, strict=True)]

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


def _room(source: Source, before: float | None, after: float | None) -> Source:
    if before is None or after is None:
        return source
    return source._replace(
        start=max(source.start - before, 0),
        stop=source.stop and source.stop + after,
        duration=source.duration and source.duration + before + after,
        # The room may end where the file is stated to end, and a stated duration is rounded.
        overshoot=max(source.overshoot or 0, DURATION_SLACK_SECONDS),
    )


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
