"""Columns that a manifest does not spell out: from files that it names, from paths, or constant."""

import os
import re
from operator import add

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lengthwise.data.corpus.arrays import TEXT, as_list, each, joined_text, plain
from lengthwise.data.corpus.draft import Draft
from lengthwise.data.corpus.roles import EMBEDDED
from lengthwise.data.io.remote import is_url
from lengthwise.data.readers import names
from lengthwise.data.readers.manifest import JSON, STEM, Manifest, Table
from lengthwise.data.readers.patterns import compile_pattern, known_pattern
from lengthwise.data.readers.report import shown
from lengthwise.data.readers.transcripts import read_transcript
from lengthwise.errors import ConfigError, CorpusError

_SAMPLED_ROWS = 16
_SHARD_NUMBER = re.compile(r"[\d_.-]*(of[\d_.-]*)?\.(tar|tgz|tar\.gz)$")
_NOT_PLAIN = r"\.(json|xml|eaf|stm|ctm|rttm|srt|vtt|textgrid|csv|tsv|npy|pt)\s*$"


def read_text_files(draft: Draft, manifest: Manifest) -> bool:
    """Fill in the text from the files that a column names, if one does, as in NeMo's manifests."""
    if (source := _column_of_files(draft, manifest)) is None:
        return False
    is_given = source != "text" and "text" in draft
    if is_given and not draft.columns["text"].null_count:
        return False
    found = as_list(draft.columns["text"]) if is_given else [None] * len(draft)
    faults = {}
    for row, name in enumerate(each(draft.columns[source])):
        if found[row] is None and name and name.strip():
            try:
                found[row] = read_transcript(manifest, manifest.resolve(name.strip()))
            except CorpusError as error:
                faults[row] = f"its transcript {error} To do without, set columns: {{text: null}}."
    draft.columns["text"] = pa.array(found, TEXT)
    draft.reject(np.isin(np.arange(len(draft)), list(faults)), faults.__getitem__)
    return True


def _column_of_files(draft: Draft, manifest: Manifest) -> str | None:
    if "text" in draft and _names_files(draft.columns["text"], manifest):
        return "text"
    texts = [name for name, column in draft.columns.items() if column.type == TEXT]
    name = names.first_of(texts, names.TEXT_FILE)
    if name is None or "text" in manifest.options.columns:
        return None
    is_structured = pc.match_substring_regex(draft.columns[name], _NOT_PLAIN, ignore_case=True)
    return None if pc.any(is_structured).as_py() else name


def _names_files(column: pa.Array, manifest: Manifest) -> bool:
    sample = [cell.strip() for cell in as_list(column.slice(0, _SAMPLED_ROWS)) if cell]
    if not sample or not all(cell.endswith(names.SIDECARS) for cell in sample):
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
        if name == "id" and len(column.unique().drop_null()) + column.null_count < len(column):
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


def mark_splits(draft: Draft, table: Table) -> None:
    """Give the rows of a folder the split that their place in it names, and tell of a mixture."""
    manifest, fields = table.manifest, draft.audio_fields()
    # A column that the corpus itself calls `split` is the user's to know of.
    is_own = "split" + JSON in draft or ("split" in draft and not table.is_bare)
    if is_own or not (fields and len(draft) and manifest.is_folder):
        return
    if "split" not in draft:
        places = plain(draft.columns[f"{fields[0]}/folder"])
        # An archive is named as a folder would be.
        if f"{fields[0]}/byte_size" in draft:
            places = joined_text(places, draft.columns[f"{fields[0]}/path"])
        encoded, prefix = places.dictionary_encode(), f"{manifest.path}/"
        inner = (p[len(prefix) :] * p.startswith(prefix) for p in as_list(encoded.dictionary))
        splits = [name and _SHARD_NUMBER.sub("", name) for name in map(names.split_in, inner)]
        if len(set(splits) - {None}) < 2:
            return
        draft.columns["split"] = pa.array(splits, TEXT).take(encoded.indices)
    if manifest.options.format is None:
        found = as_list(draft.columns["split"].unique().drop_null())
        if not all(map(names.is_training, found)):
            manifest.report.mixes(manifest.path, "split", found)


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
