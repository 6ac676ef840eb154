"""A Hugging Face `Dataset` or a map-style torch `Dataset` as rows, with the audio left inside."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from lengthwise.data.audio import Source
from lengthwise.data.corpus.gathering import as_source, holds_audio
from lengthwise.data.io.stamps import file_stamp
from lengthwise.data.readers import names, parquet
from lengthwise.data.readers.manifest import Block, Items, Manifest
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

_BLOCK_ROWS = 256
_RATES = ("sample_rate", "sampling_rate", "sr", "rate")
# Audio is decoded on several threads, which a user's `__getitem__` does not expect.
_lock = threading.Lock()


class MapDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


def is_dataset(value: Any) -> bool:
    is_indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return is_indexed and not isinstance(value, Sequence | Mapping | np.ndarray)


def identity(dataset: Any) -> str | None:
    """What names a Hugging Face data set's content from run to run, if it lies in files."""
    if _arrow_view(dataset) is None or not dataset.cache_files:
        return None
    stamps = [(file["filename"], file_stamp(file["filename"])) for file in dataset.cache_files]
    return repr([getattr(dataset, "_fingerprint", os.urandom(16)), stamps])


def read(manifest: Manifest, dataset: Any) -> Items:
    view = _arrow_view(dataset)
    return _item_rows(manifest, dataset) if view is None else _arrow_blocks(manifest, view)


def _arrow_view(dataset: Any) -> Any:
    """A Hugging Face data set that gives Arrow tables, unless a transform makes its items."""
    if not hasattr(dataset, "cache_files") or dataset.format["type"] == "custom":
        return None
    view = dataset.with_format("arrow", columns=dataset.format["columns"])
    return None if any(map(_holds_samples, view[:0].schema)) else view


def _holds_samples(field: pa.Field) -> bool:
    if pa.types.is_struct(field.type):
        return field.type.get_field_index("array") >= 0
    is_floats = hasattr(field.type, "value_type") and pa.types.is_floating(field.type.value_type)
    return is_floats and names.canonical(field.name) in names.AUDIO


class _ArrowCells:
    """Loads the encoded files of one column. Pickled, it holds only the names of Arrow files."""

    def __init__(self, view: Any, column: str) -> None:
        self._view, self._column = view, column

    def load(self, index: int) -> tuple[memoryview, None]:
        cell = self._view[index].column(self._column)[0]
        cell = cell["bytes"] if pa.types.is_struct(cell.type) else cell
        return memoryview(cell.as_buffer()).cast("B"), None


def _arrow_blocks(manifest: Manifest, view: Any) -> Iterator[Block]:
    audio = parquet.audio_columns(manifest, manifest.path, view[:0].schema)
    loaders = {name: _ArrowCells(view, name) for name in audio}
    for start in range(0, len(view), _BLOCK_ROWS):
        rows = range(start, min(start + _BLOCK_ROWS, len(view)))
        table, embedded = view[rows.start : rows.stop], {}
        for name, loader in loaders.items():
            filled = parquet.part_of(table[name], "bytes").is_valid().to_pylist()  # type: ignore[union-attr]
            embedded[name] = [
                Source("", data=loader, item=row) if is_filled else None
                for row, is_filled in zip(rows, filled, strict=True)
            ]
        yield parquet.block(manifest.path, table, rows, embedded)


class _ItemAudio:
    """Loads one audio field of a data set's items."""

    def __init__(self, dataset: Any, field: str, seeks_rate: bool) -> None:
        self._dataset, self._field, self._seeks_rate = dataset, field, seeks_rate

    def load(self, index: int) -> tuple[Any, int | None]:
        with _lock:
            source = _source(_fields(self._dataset[index], self._seeks_rate), self._field)
        return source.data, source.rate


def _fields(item: Any, seeks_rate: bool) -> dict[str, Any]:
    """An item by column. A tuple is (samples, rate, ...), as torchaudio's data sets give."""
    if isinstance(item, Mapping):
        return dict(item)
    if hasattr(item, "_asdict"):
        return item._asdict()
    values = list(item) if isinstance(item, tuple | list) else [item]
    named = {0: "wav"}
    # Any other number after the samples is a label, such as one of thousands of speakers.
    is_number = len(values) > 1 and isinstance(values[1], int | np.integer)
    if seeks_rate and is_number and values[1] >= 8000 and values[1] % 25 == 0:
        named[1] = "sample_rate"
        if [place for place, value in enumerate(values[2:], 2) if isinstance(value, str)] == [2]:
            named[2] = "text"
    return {named.get(place, f"column_{place}"): value for place, value in enumerate(values)}


def _source(fields: Mapping[str, Any], name: str) -> Source:
    source = as_source(fields[name]) or Source("")
    if not isinstance(source.data, np.ndarray):
        return source
    rate = source.rate or fields.get(names.first_of(fields, _RATES) or "")
    # torchaudio puts channels first.
    is_transposed = source.data.ndim == 2 and source.data.shape[0] < source.data.shape[1]
    samples = source.data.T if is_transposed else source.data
    seconds = len(samples) / int(rate) if rate else None
    return source._replace(data=samples, rate=int(rate) if rate else None, duration=seconds)


def _audio_fields(manifest: Manifest, fields: Mapping[str, Any]) -> list[str]:
    options = manifest.options
    asked = [options.columns.get("wav"), options.columns.get("audio"), *(options.audio or ())]
    found = [name for name in fields if name in asked or holds_audio(str(name), [fields[name]])]
    # Beside samples, a path only says where they came from.
    held = [name for name, value in fields.items() if not isinstance(value, str | os.PathLike)]
    for choice in (held, fields):
        main = names.first_of(map(str, choice), (*names.AUDIO, "waveform", "speech", "array"))
        found = found or ([main] if main else [])
    return found


def _item_rows(manifest: Manifest, dataset: Any) -> Iterator[dict[str, Any]]:
    """Every item is made once, for its columns and its length. Its samples are then let go."""
    loaders: dict[str, _ItemAudio] = {}
    positions = {f"column_{name}": name for name in manifest.options.asked if name.isdecimal()}
    seeks_rate = not names.first_of(manifest.options.set, _RATES)
    for index in range(len(dataset)):
        try:
            fields = _fields(dataset[index], seeks_rate)
            loaders = loaders or {
                n: _ItemAudio(dataset, n, seeks_rate) for n in _audio_fields(manifest, fields)
            }
            sources = {name: _source(fields, name) for name in loaders}
        except Exception as error:  # The data set is the user's own code.
            manifest.reject(-1 - index, f"item {index} cannot be loaded ({error!r}). Correct it.")
            continue
        if not loaders:
            raise CorpusError(
                f"{manifest.path} has no audio among {shown(list(fields))}. Name it with the "
                "option columns: {wav: NAME}."
            )
        for name, source in sources.items():
            if source.data is not None and index == 0:
                _require_repeatable(manifest, source, loaders[name])
            is_held = source.data is not None
            fields[name] = source._replace(data=loaders[name], item=index) if is_held else source
        if "2" in positions.values() and "text" in fields:
            fields["column_2"] = fields.pop("text")
        yield {positions.get(name, name): value for name, value in fields.items()}


def _require_repeatable(manifest: Manifest, first: Source, loader: _ItemAudio) -> None:
    again = loader.load(0)[0]
    is_array = isinstance(again, np.ndarray)
    if not (np.array_equal(first.data, again, equal_nan=True) if is_array else first.data == again):
        raise CorpusError(
            f"{manifest.path} gives other audio each time that item 0 is asked for, so batches "
            "cannot be planned. Move random crops and noise to `crop_seconds` and `augment`."
        )
