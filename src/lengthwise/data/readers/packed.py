"""`index.parquet`: a row for each utterance, with the shard and byte range of its audio.

Columns: `id`, `duration`, `text` if there is any, the corpus's other columns, and for each audio
field `FIELD/shard`, `FIELD/byte_offset` and `FIELD/byte_size`. A column of mixed or
nested values is JSON text, named `COLUMN/json`. The schema's metadata holds a JSON object
under `METADATA_KEY`, with `version`, `audio_fields`, `digest` and `skipped`.
"""

import json
import os
import re
import tarfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lengthwise.data.audio.blobs import open_blob
from lengthwise.data.audio.source import Fault, Source
from lengthwise.data.io import remote
from lengthwise.data.io.files import reported
from lengthwise.data.readers.manifest import JSON, Block, Manifest, Table
from lengthwise.errors import CorpusError

VERSION = 1
INDEX = "index.parquet"
METADATA_KEY = b"lengthwise.shards"
# Holds the rows of each finished shard until the index is written.
UNFINISHED = ".packing"
_RANGE_COLUMNS = ("shard", "byte_offset", "byte_size")
_CHECKED_ROWS = 50_000
# A tar header starts with this much of the name.
_NAME_BYTES = 100
SHARD_NAME = re.compile(r"shard-\d{6,}\.tar")


def shard_name(number: int) -> str:
    return f"shard-{number:06d}.tar"


def is_plain(values: Iterable[Any]) -> bool:
    """Whether a column's values have one Parquet type, from which they come back unchanged."""
    kinds = {list if type(v) is int and abs(v) >> 63 else type(v) for v in values if v is not None}
    return len(kinds) <= 1 and kinds <= {str, int, float, bool}


def table_of(rows: list[dict[str, Any]], as_json: list[str]) -> pa.Table:
    """Rows of the index, with the columns that are not plain as JSON text."""
    columns = {}
    for name in rows[0] if rows else ():
        values = [row[name] for row in rows]
        if name in as_json:
            columns[name + JSON] = [v if v is None else json.dumps(v) for v in values]
        else:
            columns[name] = values
    return pa.table(columns)


def _index_path(path: str) -> str:
    return path if path.endswith(f"/{INDEX}") else f"{path.rstrip('/')}/{INDEX}"


def detect(manifest: Manifest) -> bool:
    """Whether `pack` wrote this folder or index, be it local or at a URL, finished or not."""
    index = _index_path(manifest.path)
    if remote.is_url(index):
        with reported(manifest.path):
            return manifest.path == index or _exists_remotely(index, manifest.files.storage)
    if not os.path.isfile(index):
        return os.path.isdir(os.path.join(os.path.dirname(index), UNFINISHED))
    try:
        return METADATA_KEY in (pq.read_schema(index).metadata or {})
    except (pa.ArrowException, OSError, ValueError):
        # A damaged index beside shards is reported as such, not read as another format.
        return os.path.exists(os.path.join(os.path.dirname(index), shard_name(0)))


def _exists_remotely(url: str, storage: remote.Storage) -> bool:
    if re.search(r"\?|\.(csv|tsv|json|jsonl|gz|tar|parquet|scp)/" + INDEX, url):
        return False
    try:
        return storage.fetch_range(url, 0, 4) == b"PAR1"
    except OSError:  # Object stores refuse what is missing, rather than say so.
        return False


def describe(schema: pa.Schema, path: str) -> dict[str, Any]:
    """The index's own metadata, once its version is known to be readable."""
    try:
        about = json.loads((schema.metadata or {})[METADATA_KEY])
        version = about["version"]
        fields = tuple(about["audio_fields"]) if version == VERSION else ()
    except (KeyError, ValueError, TypeError):
        raise CorpusError(f"{path} is not an index that `lengthwise pack` wrote.") from None
    if version != VERSION:
        raise CorpusError(
            f"{path} has version {version}, and this lengthwise reads version {VERSION}. "
            "Upgrade lengthwise, or pack the corpus again."
        )
    return about | {"audio_fields": fields}


def read(manifest: Manifest) -> Table:
    """The rows of a packed corpus, in the order of storage."""
    path, options = _index_path(manifest.path), manifest.options
    if not remote.is_url(path) and not os.path.exists(path):
        raise CorpusError(
            f"Packing into {path.removesuffix(INDEX)} has not finished. Run the same `lengthwise "
            "pack` again; it goes on where it stopped."
        )
    with _explained(path):
        with manifest.files.open(path, copy=True) as stream:
            content = pa.BufferReader(stream.read())
        file = pq.ParquetFile(content, page_checksum_verification=True)
        fields = list(describe(file.schema_arrow, path)["audio_fields"])
        ranges = {f"{field}/{part}" for field in fields for part in _RANGE_COLUMNS}
        names = file.schema_arrow.names
        if {name for name in names if "/" in name.removesuffix(JSON)} != ranges:
            raise ValueError("its columns are not those of its audio fields")
    # Roles were settled before packing: no other column may be guessed to be audio or text.
    is_chosen = options.audio or {"wav", "audio"} & options.columns.keys()
    options = replace(
        options,
        audio=options.audio if is_chosen else fields,
        columns={**({} if "text" in names else {"text": None}), **options.columns},
    )
    return Table(replace(manifest, options=options), _blocks(manifest, path, file, fields))


def _blocks(
    manifest: Manifest, path: str, file: pq.ParquetFile, fields: list[str]
) -> Iterator[Block]:
    folder, done = path.removesuffix(INDEX), 0
    names: dict[str, list[tuple[int, str]]] = {}
    count = file.metadata.num_rows
    # Each look at a remote shard is a request.
    step = max(1, count if remote.is_url(path) else count // _CHECKED_ROWS)
    with _explained(path):
        for batch in file.iter_batches():
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            for field in fields:
                columns[f"{field}/path"] = _shard_paths(folder, columns.pop(f"{field}/shard"))
            _note_members(names, columns, fields[0], step)
            yield Block(range(done + 1, done + len(batch) + 1), columns)
            done += len(batch)
    with ThreadPoolExecutor(remote.CONNECTIONS) as pool:
        list(pool.map(partial(_check_shard, manifest), names, names.values()))


def escape(text: str) -> str:
    """WebDataset ends a key at its first dot and skips `__names__`; a slash would make a folder."""
    escaped = quote(text, safe="").replace(".", "%2E")
    return "%5F" + escaped[1:] if escaped.startswith("__") else escaped


def _note_members(
    names: dict[str, list[tuple[int, str]]], columns: dict[str, Any], field: str, step: int
) -> None:
    """Note the offset and id of every `step`th row, and of each shard's first and last."""
    shards = columns[f"{field}/path"]
    changes = np.flatnonzero(pc.not_equal(shards[1:], shards[:-1]).to_numpy(zero_copy_only=False))
    rows = np.unique(np.r_[0 : len(shards) : step, changes, changes + 1, len(shards) - 1])
    noted = (
        c.take(rows).to_pylist() for c in (shards, columns[f"{field}/byte_offset"], columns["id"])
    )
    for shard, offset, name in zip(*noted, strict=True):
        names.setdefault(shard, []).append((int(offset), str(name)))


def _check_shard(manifest: Manifest, path: str, members: list[tuple[int, str]]) -> None:
    """Compare a shard's names with the index. A missing or cut shard is reported when decoded."""
    if not remote.is_url(path):
        manifest.files.exists(path)
    with suppress(OSError, Fault):
        for offset, name in members:
            header = Source(path, byte_offset=offset - tarfile.BLOCKSIZE, byte_size=_NAME_BYTES)
            header = header._replace(storage=manifest.files.storage)
            with closing(open_blob(header, whole=True)) as blob:
                found = bytes(blob.at(0, _NAME_BYTES))
            if not found.startswith(f"{escape(name)}.".encode()[:_NAME_BYTES]):
                raise CorpusError(
                    f"{path} does not belong to the {INDEX} beside it: the utterance {name!r} is "
                    f"not at byte {offset}. Copy the whole folder again, or pack the corpus again."
                )


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except CorpusError:
        raise
    except (pa.ArrowException, OSError, KeyError, ValueError, TypeError) as error:
        raise CorpusError(
            f"{path} cannot be read ({error}). Copy it again, or pack the corpus again."
        ) from None


def _shard_paths(folder: str, names: pa.Array) -> pa.Array:
    for name in names.unique().to_pylist():
        if not SHARD_NAME.fullmatch(str(name)):
            raise ValueError(f"it names {name!r} as a shard")
    return pc.binary_join_element_wise(folder, names, "")
