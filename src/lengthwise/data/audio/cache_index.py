"""The decoded cache's files: samples that are only ever appended to, and an index into them.

`index.npy` is an int64 table with a column for each entry, sorted by key. Its rows are `FIELDS`.
"""

import json
from pathlib import Path

import numpy as np

from lengthwise.data.audio.file_states import digest, states_of
from lengthwise.data.audio.source import Source
from lengthwise.errors import CorpusError
from lengthwise.writing import replacing

VERSION = 1
# `scale` holds the bits of the float64 by which the 16-bit samples are multiplied. `check` is the
# exclusive or of the name's other 64 bits, the file's state and the three fields after it, so an
# entry that is stale, damaged or for another source is simply not found.
FIELDS = ("key", "check", "offset", "count", "scale")
INDEX, SAMPLES, MARKER = "index.npy", "samples.int16", "cache.json"


def key_of(source: Source) -> tuple[int, int]:
    """128 bits that stand for the source's file, part and channel."""
    stop = None if source.stop is None else float(source.stop)
    name = (
        f"{source.path}\0{float(source.start)}\0{stop}\0{source.in_seconds:d}\0{source.channel}"
        f"\0{source.byte_offset}\0{source.byte_size}\0{source.cell}\0{source.cwd}"
    )
    return digest(name)


def check_version(folder: Path) -> None:
    try:
        version = json.loads((folder / MARKER).read_bytes())["version"]
    except (OSError, ValueError, KeyError, TypeError):
        return
    if version != VERSION:
        raise CorpusError(
            f"The audio cache in {folder} has version {version}, and this lengthwise reads version "
            f"{VERSION}. Upgrade lengthwise, or give `cache_audio` another folder."
        )


def load_index(folder: Path) -> np.ndarray:
    """The index, memory-mapped. It is empty if there is none that fits the samples."""
    check_version(folder)
    try:
        index = np.load(folder / INDEX, mmap_mode="r", allow_pickle=False)
        is_table = index.dtype == np.int64 and index.ndim == 2 and len(index) == len(FIELDS)
        if is_table and 0 <= 2 * samples_in(index) <= (folder / SAMPLES).stat().st_size:
            return np.asarray(index)
    except Exception:  # NumPy's header parser raises many kinds, and all mean: build it again.
        pass
    return np.zeros((len(FIELDS), 0), np.int64)


def samples_in(index: np.ndarray) -> int:
    if not index.shape[1]:
        return 0
    return int((index[FIELDS.index("offset")] + index[FIELDS.index("count")]).max())


def save_index(folder: Path, index: np.ndarray, added: np.ndarray) -> None:
    """Replace the index by one in which `added` outranks the entries with the same keys."""
    merged = np.concatenate([added[:, ::-1], index], axis=1)
    _, newest = np.unique(merged[0], return_index=True)
    with replacing(folder / MARKER, is_locked=True) as file:
        file.write(json.dumps({"version": VERSION}).encode())
    with replacing(folder / INDEX, is_locked=True) as file:
        np.save(file, np.ascontiguousarray(merged[:, newest]))


def make_entry(
    key: tuple[int, int], state: int, offset: int, count: int, scale: int
) -> tuple[int, ...]:
    return key[0], key[1] ^ state ^ offset ^ count ^ scale, offset, count, scale


def find(index: np.ndarray, sources: list[Source]) -> list[list[int] | None]:
    """For each source its offset, count and scale, or None if it is absent or stale."""
    if not index.shape[1] or not sources:
        return [None] * len(sources)
    keys = [key_of(source) for source in sources]
    places = np.searchsorted(index[0], [key for key, _ in keys]).clip(max=index.shape[1] - 1)
    return [
        entry[2:] if tuple(entry) == make_entry(key, state, *entry[2:]) else None
        for state, key, entry in zip(
            states_of(sources), keys, index[:, places].T.tolist(), strict=True
        )
    ]
