"""Parquet, with the audio embedded as Hugging Face writes it or with a column of paths."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from lengthwise.data.audio import Source
from lengthwise.data.io import limits
from lengthwise.data.readers import names
from lengthwise.data.readers.manifest import FILE, STEM, Block, Manifest
from lengthwise.errors import CorpusError

_SPLIT = re.compile(r"(?:^|[/_.-])(train|test|validation|valid|val|dev)(?=[/_.-])")


def detect(manifest: Manifest) -> bool:
    if manifest.is_folder:
        return bool(_files(manifest)) and not any(map(names.names_audio, manifest.listing))
    return manifest.head.startswith(b"PAR1")


def read(manifest: Manifest) -> Iterator[Block]:
    paths = _files(manifest) if manifest.is_folder else [manifest.path]
    splits = {s for path in paths for s in _SPLIT.findall(path.removeprefix(manifest.path))[:1]}
    if len(splits) > 1:
        raise CorpusError(
            f"{manifest.path} holds the splits {sorted(splits)}. Choose one with a pattern such as "
            f"{manifest.path}/**/{min(splits)}*.parquet."
        )
    for path in paths:
        with manifest.open(path) as stream:
            try:
                yield from _blocks(manifest, path, stream)
            except CorpusError:
                raise
            except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError) as error:
                raise CorpusError(
                    f"{path} is cut short, damaged or not Parquet ({error}). Copy it again."
                ) from error


def _files(manifest: Manifest) -> list[str]:
    return [path for path in manifest.listing if path.lower().endswith(".parquet")]


def _blocks(manifest: Manifest, path: str, stream: Any) -> Iterator[Block]:
    import pyarrow.parquet as pq

    file = pq.ParquetFile(stream)
    audio = [field.name for field in file.schema_arrow if _holds_audio(manifest, path, field)]
    embedded = [name for name in audio if not _is_all_null(file.metadata, f"{name}.bytes")]
    leaves = [file.schema.column(index).path for index in range(len(file.schema))]
    wanted = [f"{name}.path" for name in audio if f"{name}.path" in leaves]
    wanted += [field.name for field in file.schema_arrow if not _holds_bytes(field.type)]
    _check_size(path, file.metadata, embedded)
    first = 0
    for batch in file.iter_batches(8192, columns=wanted, use_threads=False):
        rows = range(first, first + batch.num_rows)
        first = rows.stop
        columns: dict[str, Any] = {FILE: [path] * len(rows)}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            column.validate(full=True)
            values = column.field("path") if name in audio else column
            columns[name.replace("/", "_")] = values.to_pylist()
        if embedded:
            stem = posixpath.splitext(posixpath.basename(path))[0]
            given = columns.get(embedded[0], [None] * len(rows))
            columns[STEM] = [name or f"{stem}-{row}" for name, row in zip(given, rows, strict=True)]
        columns |= {name: [Source(path, cell=(name, row)) for row in rows] for name in embedded}
        yield Block([-1 - row for row in rows], columns)


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return True
    return any(_holds_bytes(kind.field(index).type) for index in range(kind.num_fields))


def _holds_audio(manifest: Manifest, path: str, field: pa.Field) -> bool:
    kind, options = field.type, manifest.options
    parts = {part.name for part in kind} if pa.types.is_struct(kind) else set()
    if "array" in parts:
        raise CorpusError(
            f"{path}: the column {field.name!r} holds decoded samples, which are not read. Cast it "
            "to datasets.Audio() before to_parquet, so that it holds encoded files."
        )
    if not _holds_bytes(kind):
        return False
    asked = [*options.columns.values(), *(options.audio or ())]
    named = field.name in asked or names.canonical(field.name) in names.AUDIO
    if ("bytes" in parts and "image" not in field.name) or (named and not kind.num_fields):
        return True
    manifest.report.warn(f"{manifest.path}: the binary column {field.name!r} is ignored.")
    return False


def _chunks(metadata: Any) -> Iterator[tuple[int, Any]]:
    """Each column of each row group, with the group's number of rows."""
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        yield from ((group.num_rows, group.column(index)) for index in range(group.num_columns))


def _is_all_null(metadata: Any, leaf: str) -> bool:
    """Whether an audio column only names files, which its statistics tell without reading it."""
    nulls = [
        chunk.is_stats_set and chunk.statistics.null_count == rows
        for rows, chunk in _chunks(metadata)
        if chunk.path_in_schema == leaf
    ]
    return bool(nulls) and all(nulls)


def _check_size(path: str, metadata: Any, embedded: list[str]) -> None:
    read = [c for _, c in _chunks(metadata) if c.path_in_schema.partition(".")[0] not in embedded]
    packed = sum(chunk.total_compressed_size for _, chunk in _chunks(metadata))
    allowed = max(limits.EXPANSION_ALLOWANCE_BYTES, limits.MAX_EXPANSION * packed)
    # Run-length coding can state any number of rows in a few bytes.
    if metadata.num_rows + sum(chunk.total_uncompressed_size for chunk in read) > allowed:
        raise CorpusError(
            f"{path} decompresses past the limit of {limits.MAX_EXPANSION} times its size. If it "
            "really is a corpus, write it without compression."
        )
