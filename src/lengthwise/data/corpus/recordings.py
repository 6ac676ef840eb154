"""Which recording a row is part of, and where in it the row starts."""

import posixpath
from collections.abc import Mapping, Sequence
from functools import lru_cache

import pyarrow as pa

from lengthwise.data.audio import Source, probe
from lengthwise.data.corpus.arrays import as_list, plain


def shared_folder(columns: Mapping[str, pa.Array], fields: Sequence[str]) -> int | None:
    """The length of the folder that all audio is under, if files of one name lie in several."""
    if not fields or f"{fields[0]}/folder" not in columns:
        return None
    folders, names = (plain(columns[f"{fields[0]}/{part}"]) for part in ("folder", "path"))
    if len(distinct := folders.unique()) == 1 or (count := len(names.unique())) == len(names):
        return None
    files = pa.table({"folder": folders, "name": names}).group_by(["folder", "name"]).aggregate([])
    return None if len(files) == count else posixpath.commonprefix(as_list(distinct)).rfind("/") + 1


def recording_ids(sources: Sequence[Source], ids: Sequence[str], folder: int | None) -> list[str]:
    """A file's name without its ending, or its path below `folder`. Other audio is its own."""
    if folder is None:
        names = [source.path.rpartition("/")[2] for source in sources]
    else:
        names = [source.path[folder:] for source in sources]
    return [
        (name.rpartition(".")[0] or name)
        if source.byte_size is source.cell is source.data is None and not source.is_command
        else own
        for name, source, own in zip(names, sources, ids, strict=True)
    ]


def needs_header(source: Source) -> bool:
    """Whether only the file can say how many seconds its segment's start is."""
    return bool(source.start) and not (source.in_seconds or source.stated_rate or source.rate)


def start_seconds(source: Source) -> float:
    if source.in_seconds or not source.start:
        return source.start
    return source.start / (source.stated_rate or source.rate or _header(source)[0])


def recording_seconds(source: Source) -> float:
    rate, frames = _header(source)
    return frames / rate


def _header(source: Source) -> tuple[int, int]:
    whole = source._replace(start=0, stop=None, duration=None)
    return (_read_header if whole.data is None else _read_header.__wrapped__)(whole)


@lru_cache(maxsize=4096)
def _read_header(source: Source) -> tuple[int, int]:
    info = probe(source)
    return info.rate, info.frames
