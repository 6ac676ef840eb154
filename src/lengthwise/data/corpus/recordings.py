"""Which recording a row is part of, and where in it the row starts."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lengthwise.data.audio import Source, probe
from lengthwise.data.corpus.arrays import as_list, as_numpy, joined_text, plain, text
from lengthwise.data.io.files import shared_folder
from lengthwise.data.readers.manifest import RECORDING

UNPLACED = (
    "Its features have no known place in their recording. Correct its line in the data directory's "
    "`segments` or `utt2first_frame`, and --frame-length under `conf`."
)
_NOT_PLAIN_FILES = ("byte_size", "cell_row", "data")


def tell_files_apart(columns: dict[str, pa.Array], fields: Sequence[str]) -> int | None:
    """The length of the folder that all audio is under, if files of one stem lie in several.

    Files that differ only in their endings get a `RECORDING` that keeps the ending.
    """
    if not fields or f"{fields[0]}/folder" not in columns:
        return None
    folders, names = (plain(columns[f"{fields[0]}/{part}"]) for part in ("folder", "path"))
    distinct, stems = folders.unique(), _stems(names)
    shared = None
    if len(distinct) > 1 and _lies_in_several(stems, pc.index_in(folders, value_set=distinct)):
        shared = len(shared_folder(as_list(distinct)))
    # Grouping by folder and stem takes gigabytes for millions of rows, so it is a last resort.
    if stems is names or len(stems.unique()) == len(names.unique()):
        return shared
    table = pa.table({"folder": folders, "stem": stems, "name": names})
    files = table.group_by(["folder", "stem"]).aggregate([("name", "count_distinct")])
    if len(twins := files.filter(pc.greater(files["name_count_distinct"], 1))):
        wanted = joined_text(twins["folder"], twins["stem"]).combine_chunks()
        is_twin = np.array(as_numpy(pc.is_in(joined_text(folders, stems), value_set=wanted)))
        for name in columns.keys() & {f"{fields[0]}/{part}" for part in _NOT_PLAIN_FILES}:
            is_twin &= as_numpy(columns[name].is_null())
        if shared is not None:
            names = joined_text(pc.utf8_slice_codeunits(folders, shared), names)
        own = pc.if_else(pa.array(is_twin), names, text(None))
        columns[RECORDING] = pc.coalesce(columns.get(RECORDING, own), own)
    return shared


def _lies_in_several(stems: pa.Array, folder_numbers: pa.Array) -> bool:
    """Whether any stem comes with more than one folder."""
    stem_numbers = as_numpy(stems.dictionary_encode(null_encoding="encode").indices)
    folders = as_numpy(folder_numbers)
    one_folder_of = np.empty(len(stems), folders.dtype)
    one_folder_of[stem_numbers] = folders
    return bool((one_folder_of[stem_numbers] != folders).any())


def _stems(names: pa.Array) -> pa.Array:
    """Where all have one ending, as usual, the names themselves will do."""
    ending = "." + names[0].as_py().rpartition(".")[2]
    if pc.all(pc.ends_with(names, ending)).as_py():
        return names
    return pc.replace_substring_regex(names, r"(.)\.[^.]*$", r"\1")


def audio_of(source: Source) -> str:
    """Names the whole audio that a source is part of, and differs for any other."""
    return source.describe() + (f" in {source.cwd}" if source.cwd else "")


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
