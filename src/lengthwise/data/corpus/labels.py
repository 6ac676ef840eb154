"""Columns that a manifest does not spell out: from files that it names, from paths, or constant."""

import os
import re
from operator import add

import numpy as np
import pyarrow as pa

from lengthwise.data.corpus.arrays import JSON, TEXT, as_list, each
from lengthwise.data.corpus.draft import Draft
from lengthwise.data.corpus.roles import EMBEDDED
from lengthwise.data.io.remote import is_url
from lengthwise.data.readers import names
from lengthwise.data.readers.manifest import STEM, Manifest, Table
from lengthwise.data.readers.patterns import compile_pattern, known_pattern
from lengthwise.data.readers.report import shown
from lengthwise.data.readers.transcripts import SIDECARS, read_transcript
from lengthwise.errors import ConfigError, CorpusError

_SAMPLED_ROWS = 16


def read_text_files(draft: Draft, manifest: Manifest) -> None:
    """Fill in the text from the files that a column names, as NeMo's `text_filepath` does."""
    texts = [name for name, column in draft.columns.items() if column.type == TEXT]
    source = names.first_of(texts, names.TEXT_FILE)
    if "text" in draft and _names_files(draft.columns["text"], manifest):
        source = "text"
    elif source is None or "text" in manifest.options.columns:
        return
    is_given = source != "text" and "text" in draft
    if is_given and not draft.columns["text"].null_count:
        return
    found = as_list(draft.columns["text"]) if is_given else [None] * len(draft)
    faults = {}
    for row, name in enumerate(each(draft.columns[source])):
        if found[row] is None and name and name.strip():
            try:
                found[row] = read_transcript(manifest, manifest.resolve(name.strip()))
            except CorpusError as error:
                faults[row] = f"its transcript {error}"
    draft.columns["text"] = pa.array(found, TEXT)
    draft.reject(np.isin(np.arange(len(draft)), list(faults)), faults.__getitem__)


def _names_files(column: pa.Array, manifest: Manifest) -> bool:
    sample = [cell.strip() for cell in as_list(column.slice(0, _SAMPLED_ROWS)) if cell]
    if not sample or not all(cell.endswith(SIDECARS) for cell in sample):
        return False
    paths = list(map(manifest.resolve, sample))
    return all("/" in cell for cell in sample) or any(is_url(p) or os.path.isfile(p) for p in paths)


def apply_pattern(draft: Draft, table: Table) -> None:
    """Add the columns that the audio's paths spell, by the user's pattern or a well-known one."""
    given, fields = table.manifest.options.pattern, draft.audio_fields()
    if given and not fields:
        raise ConfigError(f"{draft.name} has no audio files for `pattern` to match. Leave it out.")
    if not len(draft) or not (given or table.is_bare):
        return
    folders, files = (draft.columns[f"{fields[0]}/{part}"] for part in ("folder", "path"))
    paths = list(map(add, each(folders), each(files)))
    # Embedded audio goes by the name that it had as a file.
    is_embedded = any(f"{fields[0]}/{part}" in draft for part in EMBEDDED)
    if given and is_embedded and STEM in draft:
        paths = [
            f"/{stem}" if stem else p
            for stem, p in zip(each(draft.columns[STEM]), paths, strict=True)
        ]
    pattern = compile_pattern(given) if given else known_pattern(paths[0])
    if pattern is None:
        return
    columns, unmatched = _matched(pattern, paths)
    if given and unmatched.any():
        _drop_unmatched(draft, given, unmatched, paths[int(unmatched.argmax())])
    elif unmatched.any():
        return
    for name, column in columns.items():
        aliases = names.SPEAKER if name == "speaker" else [name]
        if not given and (
            column.null_count == len(column) or names.first_of(draft.columns, aliases)
        ):
            continue
        # VoxCeleb has a 00001.wav for each video, so there the ids are made from the whole path.
        repeats = name == "id" and len(column.unique().drop_null()) + column.null_count < len(
            column
        )
        if repeats:
            draft.columns.setdefault("original_id", column)
        else:
            _put(draft, name, column, "pattern")


def _matched(pattern: re.Pattern[str], paths: list[str]) -> tuple[dict[str, pa.Array], np.ndarray]:
    values: dict[str, list[str | None]] = {name: [] for name in pattern.groupindex}
    unmatched = np.zeros(len(paths), bool)
    for row, match in enumerate(map(pattern.search, paths)):
        unmatched[row] = match is None
        for name, column in values.items():
            column.append(match[name] if match else None)
    return {name: pa.array(column, TEXT) for name, column in values.items()}, unmatched


def _drop_unmatched(draft: Draft, pattern: str, unmatched: np.ndarray, example: str) -> None:
    if unmatched.all():
        raise CorpusError(
            f"{draft.name}: the pattern {pattern!r} matches the end of no audio file's path, such "
            f"as {shown(example[-100:])}. Correct it."
        )
    draft.report.dropped["not matching the pattern"] += int(unmatched.sum())
    draft.report.warn(
        f"{draft.name}: {unmatched.sum()} utterances do not match the pattern {pattern!r} and are "
        f"left out, such as {example}."
    )
    draft.bad |= unmatched


def set_constants(draft: Draft, manifest: Manifest) -> None:
    for name, value in manifest.options.set.items():
        if isinstance(value, bool) and names.canonical(name) in ("language", "lang", "locale"):
            raise ConfigError(f"`set` gives {name} as {value}. In YAML, write Norwegian as 'no'.")
        if name == "id":
            raise ConfigError("`set` cannot give all rows one id. Leave it out.")
        try:
            scalar = (
                pa.scalar(str(value), TEXT)
                if isinstance(value, str) or name == "text"
                else pa.scalar(value)
            )
        except (OverflowError, UnicodeError, pa.ArrowException):
            raise ConfigError(f"`set` cannot store {name} as {shown(value)}. Correct it.") from None
        _put(draft, name, pa.repeat(scalar, len(draft)), "set")


def _put(draft: Draft, name: str, column: pa.Array, option: str) -> None:
    """Add a column. One that it replaces keeps its values under another name."""
    if not name or "/" in name or name in ("duration", *draft.audio_fields()):
        raise ConfigError(f"`{option}` cannot make a column {name!r}. Give it another name.")
    for ending in ("", JSON):
        if name + ending in draft:
            draft.columns[f"original_{name}{ending}"] = draft.columns.pop(name + ending)
    draft.columns[name] = column
