"""A folder of audio files, or one file, with whatever transcripts are keyed by their names."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from lengthwise.data.readers import transcripts, unused
from lengthwise.data.readers.manifest import LINE, Manifest, Table
from lengthwise.data.readers.names import SIDECARS, names_audio, split_in, split_word
from lengthwise.data.readers.patterns import KNOWN
from lengthwise.data.readers.transcripts import Tables, audio_of, own_files, tables_of
from lengthwise.errors import CorpusError

_AUDIO_MAGIC = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"NIST_1A", b"FORM", b"ID3\x03", b"ID3\x04")
_MOST_REMARKS = 5


def detect(manifest: Manifest) -> bool:
    return (
        manifest.is_folder or names_audio(manifest.name) or manifest.head.startswith(_AUDIO_MAGIC)
    )


def detect_tables(manifest: Manifest) -> bool:
    return manifest.is_folder and bool(manifest.once(tables_of).rows)


def read_with_tables(manifest: Manifest) -> Table:
    if not detect_tables(manifest):
        why = " ".join(manifest.once(tables_of).refused[:1]) if manifest.is_folder else ""
        raise CorpusError(
            f"{manifest.path} is no folder with tables of transcripts for most of its audio. "
            f"{why} Give the path of one table."
        )
    return read(manifest, manifest.once(tables_of))


def read(manifest: Manifest, tables: Tables | None = None) -> Table:
    if not manifest.is_folder:
        return read_files(manifest, [manifest.path])
    audio, own, tables = _utterances(manifest), manifest.once(own_files), tables or Tables()
    if not audio:
        raise CorpusError(
            f"{manifest.path} holds no audio files and no corpus in a known layout. "
            + (unused.advice(manifest) or "Check the path.")
        )
    remarks = list(tables.remarks)
    if manifest.options.format is None and (tree := transcripts.doubtful_tree(own)):
        remarks.append(transcripts.TAKEN.format(tree))
    for remark in remarks[:_MOST_REMARKS] if "text" not in manifest.options.columns else ():
        manifest.report.warn(remark)
    manifest.report.dropped["transcripts without audio"] += tables.without_audio
    splits, lists = _splits(manifest, audio, tables)
    listed = tables.rows or transcripts.own_records(manifest, [] if own else audio)
    if manifest.options.format is None:
        used = {*own.values(), *lists, *(row["table"] for row in listed.values())}
        unused.warn_of_unused(manifest, used, 2 * len(own.keys() | listed.keys()) >= len(audio))
        unused.warn_of_lost_texts(manifest, set(own.values()), used)
    return Table(manifest, _rows(manifest, audio, own, listed, splits), is_bare=True)


def read_files(manifest: Manifest, audio: list[str]) -> Table:
    """Files that were named one by one, or by a glob. Only transcripts beside them count."""
    own = {}
    for path in audio:
        beside = (posixpath.splitext(path)[0] + ending for ending in SIDECARS)
        if found := next(filter(manifest.files.exists, beside), None):
            own[path] = found
    return Table(manifest, _rows(manifest, audio, own, {}, {}), is_bare=True)


def _rows(
    manifest: Manifest,
    audio: list[str],
    own: Mapping[str, str],
    listed: Mapping[str, Mapping[str, Any]],
    splits: Mapping[str, str],
) -> Iterator[dict[str, Any]]:
    """A row for each file. Where files lie in several folders, the folder's name is `label`."""
    labelled = len({posixpath.dirname(path) for path in audio}) > 1
    for path in audio:
        row: dict[str, Any] = {"wav": path, LINE: 0, **listed.get(path, {})}
        row.pop("table", None)
        if path in own:
            row["text"] = transcripts.read_transcript(manifest, own[path], path)
        if labelled:
            row["label"] = posixpath.basename(posixpath.dirname(path))
        if splits:
            row["split"] = splits.get(path)
        yield row


def _utterances(manifest: Manifest) -> list[str]:
    """The audio files, without converted copies such as SA1.WAV.wav and a corpus's own noise."""
    audio = manifest.once(audio_of).paths
    present = set(audio)
    left_out = {"converted copies": {p for p in audio if posixpath.splitext(p)[0] in present}}
    if any(map(KNOWN["Speech Commands"].search, (p for p in audio if "_nohash_" in p))):
        left_out["files of background noise"] = {p for p in audio if "/_background_noise_/" in p}
    for reason, paths in left_out.items():
        manifest.report.dropped[reason] += len(paths)
        present -= paths
    return [path for path in audio if path in present]


def _splits(
    manifest: Manifest, audio: list[str], tables: Tables
) -> tuple[dict[str, str], set[str]]:
    """Each file's split, if there are several, and the lists that said so."""
    folders = {posixpath.dirname(path) for path in audio}
    of_folder = {folder: split_in(folder.removeprefix(manifest.path)) for folder in folders}
    stems = {
        table: posixpath.splitext(table.removeprefix(f"{manifest.path}/"))[0]
        for table in {row["table"] for row in tables.rows.values()}
    }
    of_table = {table: split_in(stem) for table, stem in stems.items()}
    # Beside train.tsv, other.tsv is a split too.
    if any(of_table.values()):
        of_table = {table: name or stems[table] for table, name in of_table.items()}
    splits = {}
    for path in audio:
        row = tables.rows.get(path, {})
        by_name = of_folder[posixpath.dirname(path)] or of_table.get(row.get("table", ""))
        if name := row.get("split") or by_name:
            splits[path] = name
    lists, present = set(), set(audio)
    for path in manifest.listing if not splits else ():
        stem, ending = posixpath.splitext(path.removeprefix(f"{manifest.path}/"))
        if "/" not in stem and ending in (".txt", ".lst", ".list") and split_word(stem):
            try:
                lines = list(manifest.lines(path))
            except CorpusError:
                continue
            listed = {f"{manifest.path}/{line.strip()}" for line in lines} & present
            # Lists that overlap are no splits, and are left to the warning of unused files.
            if listed and listed.isdisjoint(splits):
                splits |= dict.fromkeys(listed, stem.removesuffix("_list"))
                lists.add(path)
    if lists and not any(re.search("train", name, re.I) for name in set(splits.values())):
        splits = dict.fromkeys(audio, "train") | splits
    return (splits, lists) if len(set(splits.values())) > 1 else ({}, set())
