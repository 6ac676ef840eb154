"""The finished table of one `Corpus.read`: a single Arrow record batch."""

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import add
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lengthwise.data.audio import Source
from lengthwise.data.corpus import store
from lengthwise.data.corpus.arrays import STAMP, as_list, as_numpy, plain
from lengthwise.data.corpus.timed import TimedLabels
from lengthwise.data.io.remote import DEFAULT_STORAGE, Storage
from lengthwise.data.readers.manifest import JSON
from lengthwise.data.readers.names import SPEAKER, canonical


class Part:
    """Rows and the facts about them: `name`, `format`, `fingerprint`, `audio_fields`, `skipped`.

    One that lies in the cache is pickled as its `path`. `held` is the audio that is in memory.
    """

    def __init__(
        self,
        batch: pa.RecordBatch,
        facts: dict[str, Any],
        held: Sequence[Any] = (),
        path: Path | None = None,
        storage: Storage = DEFAULT_STORAGE,
    ) -> None:
        self.storage = storage
        self.timed: TimedLabels | None = None
        self.batch, self.facts, self.held, self.path = batch, facts, held, path
        self.names: list[str] = batch.schema.names
        self.audio_fields: tuple[str, ...] = tuple(facts["audio_fields"])
        # The stored name of each column that a user sees.
        self.stored = {
            name.removesuffix(JSON): name
            for name in self.names
            if "/" not in name.removesuffix(JSON)
        }

    def stored_as(self, name: str) -> str | None:
        """Where a column is, if anywhere. Joined corpora may each have their word for speaker."""
        if name in self.stored or canonical(name) not in SPEAKER:
            return self.stored.get(name)
        known = {canonical(column): stored for column, stored in self.stored.items()}
        return next((known[alias] for alias in SPEAKER if alias in known), None)

    @classmethod
    def open(cls, path: Path) -> "Part":
        return cls(*store.reopen(path), path=path)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.path is None:
            return (
                Part,
                (self.batch, self.facts, self.held, None, self.storage),
                {"timed": self.timed},
            )
        return Part.open, (self.path,), {"storage": self.storage, "timed": self.timed}

    def __len__(self) -> int:
        return self.batch.num_rows

    @property
    def durations(self) -> np.ndarray:
        return as_numpy(self.batch.column("/duration"))

    def take(self, rows: np.ndarray) -> dict[str, pa.Array]:
        return dict(zip(self.names, self.batch.take(pa.array(rows)).columns, strict=True))

    def fingerprint_without_text(self) -> str:
        columns = {name: self.batch.column(name) for name in self.names if name != "text"}
        return fingerprint(columns, self.audio_fields)

    def forget_scan(self) -> None:
        """Make the next start measure the audio again."""
        for path in self.facts["stale_with_audio"]:
            with contextlib.suppress(OSError):
                Path(path).unlink()

    def archives(self) -> tuple[list[str], np.ndarray]:
        """The tars, zips and Parquet files, and each row's place among them or -1."""
        field = self.audio_fields[0] if self.audio_fields else ""
        inside = np.zeros(len(self), bool)
        for name in {f"{field}/byte_size", f"{field}/cell_row"}.intersection(self.names):
            inside |= as_numpy(self.batch.column(name).is_valid())
        return self._files(field, inside)

    def recordings(self) -> np.ndarray:
        """For each row the number of its file, in the order of their first rows."""
        return self._files(self.audio_fields[0], np.ones(len(self), bool))[1]

    def _files(self, field: str, inside: np.ndarray) -> tuple[list[str], np.ndarray]:
        numbers = np.full(len(self), -1, np.int32)
        if not inside.any():
            return [], numbers
        folders, names = (
            self.batch.column(f"{field}/{part}").filter(pa.array(inside)).dictionary_encode()
            for part in ("folder", "path")
        )
        width = len(names.dictionary)
        pairs = as_numpy(folders.indices).astype(np.int64) * width + as_numpy(names.indices)
        found = pa.array(pairs).dictionary_encode()
        numbers[inside] = as_numpy(found.indices)
        folder_at, name_at = np.divmod(as_numpy(found.dictionary), width)
        halves = (
            as_list(folders.dictionary.take(folder_at)),
            as_list(names.dictionary.take(name_at)),
        )
        return list(map(add, *halves)), numbers


def sources_of(
    columns: Mapping[str, pa.Array],
    field: str,
    durations: Sequence[Any],
    held: Sequence[Any],
    storage: Storage,
) -> list[Source]:
    """One audio field of some rows, built column by column."""

    def values(name: str, default: Any = None) -> Any:
        column = columns.get(name if name == STAMP else f"{field}/{name}")
        if column is None:
            return repeat(default)
        if column.null_count and default is not None:
            column = column.fill_null(default)
        return as_list(column)

    cells: Any = repeat(None)
    if f"{field}/cell_row" in columns:
        pairs = zip(values("cell_column"), values("cell_row"), strict=False)
        cells = [None if pair[1] is None else pair for pair in pairs]
    data = values("data")
    if f"{field}/data" in columns:
        data = [None if place is None else held[place] for place in data]
    parts = (
        map(add, values("folder"), values("path")),
        durations,
        values(STAMP, 0),
        values("start", 0),
        values("stop"),
        values("in_seconds", False),
        values("channel"),
        values("byte_offset", 0),
        values("byte_size"),
        cells,
        data,
        values("rate"),
        values("is_command", False),
        values("cwd"),
        values("stated_rate"),
        values("overshoot"),
        values("item"),
        repeat(storage),
    )
    return list(map(Source._make, zip(*parts, strict=False)))


def fingerprint(columns: Mapping[str, pa.Array], fields: Sequence[str]) -> str:
    """Folders are left out, so that a corpus may move."""
    names = ["id", "text", "/duration"]
    names += [f"{field}/{part}" for field in fields for part in ("path", "start")]
    return checksum({name: columns[name] for name in names if name in columns})


def checksum(columns: Mapping[str, pa.Array]) -> str:
    """A hash of the values, whatever way Arrow happens to hold them."""
    digest = hashlib.sha256()
    for name, column in columns.items():
        digest.update(name.encode())
        for start in range(0, len(column), 2**16):
            piece = plain(column.slice(start, 2**16))
            if pa.types.is_large_string(piece.type):
                digest.update(as_numpy(pc.binary_length(piece).fill_null(-1)).tobytes())
                offsets = np.frombuffer(piece.buffers()[1], np.int64)
                first, last = offsets[piece.offset], offsets[piece.offset + len(piece)]
                digest.update(memoryview(piece.buffers()[2] or b"")[first:last])
            else:
                digest.update(as_numpy(piece.cast(pa.float64(), safe=False)).tobytes())
    return digest.hexdigest()[:32]
