"""What Hugging Face's `save_to_disk` wrote: Arrow streams, whose audio is read in place."""

import posixpath
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from lengthwise.data.audio import Source
from lengthwise.data.io.files import reported
from lengthwise.data.io.remote import is_url
from lengthwise.data.readers import json_values, parquet
from lengthwise.data.readers.manifest import Block, Manifest
from lengthwise.errors import CorpusError

_OWN_FILES = ("state.json", "dataset_info.json", "dataset_dict.json")


def detect(manifest: Manifest) -> bool:
    if manifest.name in _OWN_FILES and manifest.beside("state.json", "dataset_dict.json"):
        manifest = manifest.at(manifest.folder)
    is_arrow = any(path.endswith(".arrow") for path in manifest.listing)
    return manifest.is_folder and is_arrow and bool(_states(manifest))


def _states(manifest: Manifest) -> list[str]:
    return [path for path in manifest.listing if posixpath.basename(path) == "state.json"]


def read(manifest: Manifest) -> Iterator[Block]:
    manifest = manifest.at(manifest.folder)
    if is_url(manifest.path):
        raise CorpusError(
            f"A saved data set is read from local files. Copy or mount {manifest.path}."
        )
    folders = [posixpath.dirname(path) for path in _states(manifest)]
    if len(folders) != 1:
        splits = [folder.removeprefix(f"{manifest.path}/") for folder in folders]
        raise CorpusError(
            f"{manifest.path} holds the saved data sets {splits}. Give the folder of one."
        )
    # `map` and `filter` leave other Arrow files in the same folder.
    try:
        state = json_values.parse(manifest.text(f"{folders[0]}/state.json"))
        paths = [f"{folders[0]}/{entry['filename']}" for entry in state["_data_files"]]
    except (ValueError, LookupError, TypeError) as error:
        raise CorpusError(
            f"{folders[0]}/state.json does not list the data's files ({error}). Save it again."
        ) from None
    for path in paths:
        manifest.files.exists(path)
        with reported(path):
            try:
                yield from _blocks(manifest, path)
            except (CorpusError, FileNotFoundError):
                raise
            except (pa.ArrowException, OSError, ValueError, OverflowError, LookupError) as error:
                raise CorpusError(
                    f"{path} is cut short, damaged or compressed ({error}). Save it again."
                ) from error


def _blocks(manifest: Manifest, path: str) -> Iterator[Block]:
    with pa.memory_map(path) as file:
        content = file.read_buffer()
    # A stream that is cut between two batches would just seem shorter.
    if content[-8:].to_pybytes() != b"\xff\xff\xff\xff\0\0\0\0":
        raise ValueError("it has no end mark")
    batches = pa.ipc.open_stream(content)
    audio, first = parquet.audio_columns(manifest, path, batches.schema), 0
    for batch in batches:
        table, rows = pa.Table.from_batches([batch]), range(first, first + len(batch))
        batch.validate()
        first = rows.stop
        embedded = {name: _sources(path, content, table[name]) for name in audio if rows}
        yield parquet.block(path, table, rows, embedded)


def _sources(path: str, content: pa.Buffer, column: pa.ChunkedArray) -> list[Source | None]:
    """Where each cell's bytes lie in the file. The mapped batch points straight at them."""
    cells = parquet.part_of(column, "bytes").chunk(0)  # type: ignore[union-attr]
    _, offsets, data = cells.buffers()
    kind = np.int64 if pa.types.is_large_binary(cells.type) else np.int32
    edges = np.frombuffer(offsets, kind, len(cells) + 1, cells.offset * kind().itemsize).tolist()
    start = data.address - content.address if data else 0
    if not 0 <= start <= content.size:
        raise ValueError("its audio does not lie in it as it is")
    return [
        Source(path, byte_offset=start + begin, byte_size=end - begin) if end > begin else None
        for begin, end in pairwise(edges)
    ]
