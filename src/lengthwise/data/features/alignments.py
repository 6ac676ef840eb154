"""Finding frame targets and taking their measure."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lengthwise.data.features.spill import spill
from lengthwise.errors import ConfigError, CorpusError
from lengthwise.kaldi.arrays import Array, scan_array
from lengthwise.kaldi.files import is_command, scanning
from lengthwise.kaldi.locations import Location, scp_entries
from lengthwise.kaldi.tables import archives_for, is_scp, scan_key, without_specifier

_USUAL_NAMES = ("ali.scp", "ali.ark")


class Alignment(NamedTuple):
    """Where an utterance's labels are, how many there are, and their range."""

    location: Location
    origin: str
    frames: int
    lowest: int
    highest: int


def find_alignments(
    folder: Path, given: str | Sequence[str] | None, root: str | None, allow_commands: bool
) -> dict[str, Alignment] | None:
    """The alignments by utterance, or None if none are asked for and the folder has none."""
    if given is None:
        given = [name for name in _USUAL_NAMES if (folder / name).exists()][:1]
    names: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise ConfigError(f"alignments must be a path, a pattern or a list of them, not {given!r}.")
    found: dict[str, Alignment] = {}
    for name in names:
        for source in _expanded(without_specifier(name), folder, root):
            listed = is_scp(name) or is_scp(source)
            for key, entry in _measured(source, listed, folder, root, allow_commands):
                if found.setdefault(key, entry) is not entry:
                    raise CorpusError(
                        f"Utterance {key!r} has an alignment in {found[key].origin} and another "
                        f"in {source}. Keep one."
                    )
    return found if names else None


def _expanded(name: str, folder: Path, root: str | None) -> list[str]:
    if is_command(name):
        return [name]
    bases = [*([Path(root)] if root else []), folder, Path.cwd()]
    for base in bases:
        pattern = os.path.join(glob.escape(str(base.absolute())), name)
        exact = (base / name).absolute()
        if paths := [str(exact)] if exact.exists() else sorted(glob.glob(pattern)):
            return paths
    raise CorpusError(
        f"There are no alignments at {name!r}, looking from {' and '.join(map(str, bases))}. "
        "Correct the corpus option alignments."
    )


def _measured(
    source: str, listed: bool, folder: Path, root: str | None, allow_commands: bool
) -> list[tuple[str, Alignment]]:
    entries: list[tuple[str, Alignment]] = []

    def unreachable() -> Iterator[tuple[str, Array]]:
        if listed:
            values = _listed(source, root, allow_commands)
        else:
            values = _archived(source, root or folder, allow_commands)
        for key, labels, location, seekable in values:
            if labels.dtype.kind != "i":
                raise CorpusError(
                    f"{source}, key {key!r}: an alignment is a vector of integers, but this holds "
                    "floats. Give the output of ali-to-pdf or ali-to-phones --per-frame."
                )
            ends = (int(labels.min(initial=0)), int(labels.max(initial=0)))
            entries.append((key, Alignment(location, source, len(labels), *ends)))
            if not seekable:
                yield key, labels

    copies = spill(unreachable())
    return [(k, e._replace(location=copies[k]) if k in copies else e) for k, e in entries]


def _listed(
    path: str, root: str | None, allow_commands: bool
) -> Iterator[tuple[str, Array, Location, bool]]:
    archives = archives_for(path, root, allow_commands)
    for key, location, _ in scp_entries(path, root, allow_commands):
        yield key, archives.array(location, key), location, _is_seekable(location.source)


def _archived(
    source: str, cwd: str | Path, allow_commands: bool
) -> Iterator[tuple[str, Array, Location, bool]]:
    with scanning(source, allow_commands, cwd) as scanner:
        while (key := scan_key(scanner)) is not None:
            location = Location(source, scanner.offset)
            yield key, scan_array(scanner), location, _is_seekable(source)


def _is_seekable(source: str) -> bool:
    return not is_command(source) and not source.endswith(".gz")
