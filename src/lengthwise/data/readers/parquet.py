"""Parquet, with the audio embedded as Hugging Face writes it or with a column of paths."""

import posixpath
import re
from collections.abc import Iterator, Mapping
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
            except (pa.ArrowException, OSError, ValueError, OverflowError, LookupError) as error:
                raise CorpusError(
                    f"{path} is cut short, damaged or not Parquet ({error}). Copy it again."
                ) from error


def _files(manifest: Manifest) -> list[str]:
    return [path for path in manifest.listing if path.lower().endswith(".parquet")]


def _blocks(manifest: Manifest, path: str, stream: Any) -> Iterator[Block]:
    import pyarrow.parquet as pq

    file = pq.ParquetFile(stream)
    audio = audio_columns(manifest, path, file.schema_arrow)
    leaves = [file.schema.column(index).path for index in range(len(file.schema))]
    wanted = [f"{name}.path" for name in audio if f"{name}.path" in leaves]
    wanted += plain_columns(file.schema_arrow)
    _check_size(path, file.metadata, audio)
    filled = {name: _filled(file, name, f"{name}.path" in leaves) for name in audio}
    first = 0
    for batch in file.iter_batches(8192, columns=wanted, use_threads=False):
        rows = range(first, first + batch.num_rows)
        first = rows.stop
        embedded = {
            name: [Source(path, cell=(name, row)) if cells[row] else None for row in rows]
            for name, cells in filled.items()
        }
        yield block(path, pa.Table.from_batches([batch]), rows, embedded)


def block(
    path: str, table: pa.Table, rows: range, embedded: Mapping[str, list[Source | None]]
) -> Block:
    """Rows of a table as Hugging Face writes it. Audio that is not `embedded` has a path."""
    columns: dict[str, Any] = {FILE: [path] * len(rows)}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if name in embedded:
            column = part_of(column, "path")
        elif _holds_bytes(column.type):
            continue
        if column is not None:
            column.validate(full=True)
            columns[name.replace("/", "_")] = column.to_pylist()
    stem = posixpath.splitext(posixpath.basename(path))[0]
    for name, sources in embedded.items():
        given = columns.pop(name.replace("/", "_"), [None] * len(rows))
        if STEM not in columns:
            columns[STEM] = [file or f"{stem}-{row}" for file, row in zip(given, rows, strict=True)]
        columns[name.replace("/", "_")] = [a or b for a, b in zip(sources, given, strict=True)]
    return Block([-1 - row for row in rows], columns)


def part_of(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray | None:
    """The `bytes` or the `path` of an audio column, without a copy. A plain column is bytes."""
    if not pa.types.is_struct(column.type):
        return column if name == "bytes" else None
    place = column.type.get_field_index(name)
    return None if place < 0 else column.flatten()[place]


def audio_columns(manifest: Manifest, path: str, schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if _holds_audio(manifest, path, field)]


def plain_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if not _holds_bytes(field.type)]


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return True
    return any(_holds_bytes(kind.field(index).type) for index in range(kind.num_fields))


def _holds_audio(manifest: Manifest, path: str, field: pa.Field) -> bool:
    kind = field.type
    parts = {part.name for part in kind} if pa.types.is_struct(kind) else set()
    if "array" in parts:
        raise CorpusError(
            f"{path}: the column {field.name!r} holds decoded samples, which are not read. Cast it "
            "to datasets.Audio() before saving it, or give the Dataset itself as the split."
        )
    if not _holds_bytes(kind):
        return False
    named = field.name in manifest.options.asked or names.canonical(field.name) in names.AUDIO
    if ("bytes" in parts and "image" not in field.name) or (named and not kind.num_fields):
        return True
    manifest.report.warn(f"{manifest.path}: the binary column {field.name!r} is ignored.")
    return False


def _chunks(metadata: Any) -> Iterator[tuple[int, Any]]:
    """Each column of each row group, with the group's number of rows."""
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        yield from ((group.num_rows, group.column(index)) for index in range(group.num_columns))


def _filled(file: Any, name: str, has_paths: bool) -> list[bool]:
    """Whether each row embeds its audio. Statistics tell without reading it, unless rows differ."""
    filled: list[bool] = []
    chunks = [each for each in _chunks(file.metadata) if each[1].path_in_schema == f"{name}.bytes"]
    for group, (rows, chunk) in enumerate(chunks if has_paths else ()):
        nulls = chunk.statistics.null_count if chunk.is_stats_set else None
        if nulls in (0, rows):
            filled += [not nulls] * rows
        else:
            cells = file.read_row_group(group, [f"{name}.bytes"], use_threads=False).column(0)
            filled += cells.flatten()[0].is_valid().to_pylist()
    return filled + [True] * (file.metadata.num_rows - len(filled))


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
