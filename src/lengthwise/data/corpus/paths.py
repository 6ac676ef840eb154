"""Audio paths: resolved once for each folder, and stored as that folder and a file name."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lengthwise.data.corpus.arrays import TEXT, as_list, as_numpy, joined_text, text, true_at
from lengthwise.data.corpus.draft import Draft
from lengthwise.data.corpus.roles import EMBEDDED
from lengthwise.data.io.remote import is_url
from lengthwise.data.readers.finder import Finder
from lengthwise.data.readers.kaldi import command_source
from lengthwise.data.readers.manifest import Manifest, Table
from lengthwise.data.readers.names import names_audio

_STEP = 2**18
_SAMPLED_ROWS = 16
_NOT_FILES = ("is_command", "data", *EMBEDDED)


def resolve_paths(draft: Draft, roles: dict[str, str], table: Table) -> None:
    """Add `FIELD/folder`, and cut `FIELD/path` down to the name within it."""
    manifest = table.manifest
    for field in draft.audio_fields():
        paths = pc.utf8_trim_whitespace(draft.columns[f"{field}/path"].fill_null(""))
        commands = draft.numbers(f"{field}/is_command", 0) > 0
        if commands.any():
            row = int(commands.argmax())
            command_source(manifest, draft.where(row), paths[row].as_py())
        in_memory = draft.numbers(f"{field}/data", -1) >= 0
        draft.reject(
            true_at(pc.equal(paths, "")) & ~in_memory,
            f"there is no audio path in {roles[field]!r}. Fill it in, or delete the row.",
        )
        verbatim = pa.array(commands | in_memory)
        if not any(f"{field}/{part}" in draft for part in _NOT_FILES):
            paths = _found(draft, paths, table)
        steps = (slice(start, start + _STEP) for start in range(0, len(paths), _STEP))
        halves = [_resolved(manifest, paths[step], verbatim[step]) for step in steps]
        folders, names = map(pa.chunked_array, zip(*halves, strict=True))
        draft.columns[f"{field}/folder"] = folders.combine_chunks()
        draft.columns[f"{field}/path"] = names.combine_chunks()


def _found(draft: Draft, paths: pa.Array, table: Table) -> pa.Array:
    """If the first rows' files are not where they say, all are looked for by their names."""
    manifest = table.manifest
    sample = [name for name in as_list(paths.slice(0, _SAMPLED_ROWS)) if name]
    if not sample or any(_is_there(manifest, name) for name in sample):
        return paths
    finder = Finder(manifest)
    example = next((found[0] for found in map(finder.candidates, sample) if found), None)
    if example is None:
        return paths
    if names_audio(sample[0]) and not table.is_bare:
        manifest.report.warn(
            f"{manifest.path}: its audio is not at {manifest.resolve(sample[0])} and so on, and is "
            f"found by name, as {example}. If those are other files, set `root`."
        )
    encoded, located, faults = paths.dictionary_encode(), [], {}
    for place, name in enumerate(as_list(encoded.dictionary)):
        try:
            located.append(finder.find(name))
        except LookupError as error:
            located.append(name)
            faults[place] = str(error)
    places = as_numpy(encoded.indices)
    draft.reject(np.isin(places, list(faults)), lambda row: faults[places[row]])
    return pa.array(located, TEXT).take(places)


def _is_there(manifest: Manifest, name: str) -> bool:
    """Also true of a path that says in full where it is, and so is not to be looked for."""
    if is_url(name) or name.startswith(("/", "\\", "$", "{", "~")) or name[1:2] == ":":
        return True
    path = manifest.resolve(name)
    if is_url(path):
        return names_audio(name) or manifest.files.exists(path)
    return os.path.isfile(path) or os.path.isfile(f"{manifest.root}/{name}")


def _resolved(manifest: Manifest, paths: pa.Array, verbatim: pa.Array) -> tuple[pa.Array, pa.Array]:
    folders, names = _split(_forward_slashes(paths, verbatim))
    folders = pc.if_else(verbatim, text(None), folders).dictionary_encode()
    resolved = pa.array([*map(manifest.resolve, as_list(folders.dictionary)), ""], TEXT)
    places = folders.indices.fill_null(len(resolved) - 1)
    return resolved.dictionary_encode().take(places), pc.if_else(verbatim, paths, names)


def _forward_slashes(paths: pa.Array, verbatim: pa.Array) -> pa.Array:
    """A backslash is Windows's separator, unless a file really has one in its name."""
    suspects = paths.filter(pc.and_not(pc.match_substring(paths, "\\"), verbatim))
    if not len(suspects) or (os.sep == "/" and os.path.lexists(suspects[0].as_py())):
        return paths
    return pc.replace_substring(paths, "\\", "/")


def _split(paths: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Each path up to and including its last slash, and the rest."""
    has_folder = pc.match_substring(paths, "/")
    rooted = pc.if_else(has_folder, paths, joined_text(text("/"), paths))
    halves = pc.split_pattern(rooted, "/", max_splits=1, reverse=True)
    folders = joined_text(pc.list_element(halves, 0), text("/"))
    return pc.if_else(has_folder, folders, text("")), pc.list_element(halves, 1)
