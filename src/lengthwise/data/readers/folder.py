"""A folder of audio files, or one file, with whatever transcripts are keyed by their names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from lengthwise.data.readers import transcripts
from lengthwise.data.readers.manifest import LINE, Manifest, Table
from lengthwise.data.readers.names import names_audio, split_word
from lengthwise.data.readers.patterns import KNOWN
from lengthwise.data.readers.transcripts import Tables, audio_of, own_files, tables_of
from lengthwise.errors import CorpusError

_AUDIO_MAGIC = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"NIST_1A", b"FORM", b"ID3\x03", b"ID3\x04")
_MANIFESTS = (".csv", ".tsv", ".json", ".jsonl")
_TIMED = (".stm", ".rttm", ".ctm", ".textgrid", ".srt", ".vtt")
_LISTS = (*_MANIFESTS, ".txt", ".psv", ".lst", ".list", ".scp", ".parquet", ".data")
_OTHER_TEXTS = (".lab", ".trn", ".wrd", ".phn", ".xml", ".eaf", ".cha", ".trs", ".xlsx", ".mlf")
_ARCHIVES = (".zip", ".7z", ".rar", ".bz2", ".xz")
_SHOWN_FILES = 5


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
            + (_advice(manifest, _others(manifest, ())) or "Check the path.")
        )
    for remark in tables.remarks[:_SHOWN_FILES]:
        manifest.report.warn(remark)
    manifest.report.dropped["transcripts without audio"] += tables.without_audio
    splits, lists = _splits(manifest, audio, tables)
    listed = tables.rows or transcripts.own_records(manifest, [] if own else audio)
    if manifest.options.format is None:
        manifest.report.mixes(manifest.path, "split", splits.values())
        used = {*own.values(), *lists, *(row["table"] for row in listed.values())}
        _warn_of_unused(manifest, used, 2 * len(own.keys() | listed.keys()) >= len(audio))
        _warn_of_lost_texts(manifest, set(own.values()), used)
    return Table(manifest, _rows(manifest, audio, own, listed, splits), is_bare=True)


def read_files(manifest: Manifest, audio: list[str]) -> Table:
    """Files that were named one by one, or by a glob. Only transcripts beside them count."""
    own = {}
    for path in audio:
        beside = (posixpath.splitext(path)[0] + ending for ending in transcripts.SIDECARS)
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
    named: dict[str, str | None] = {}

    def split_of(path: str) -> str | None:
        if path not in named:
            named[path] = next(filter(split_word, path[len(manifest.path) :].split("/")), None)
        return named[path]

    splits = {}
    for path in audio:
        table = tables.rows.get(path, {}).get("table", "")
        if name := split_of(posixpath.dirname(path)) or split_of(posixpath.splitext(table)[0]):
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


def _others(manifest: Manifest, used: Collection[str]) -> dict[str, list[str]]:
    """The files that may say something about the audio, by their ending."""
    found = defaultdict(list)
    for path in manifest.listing:
        name = path.removeprefix(f"{manifest.path}/")
        stem, ending = posixpath.splitext(name.lower().removesuffix(".gz"))
        if (
            path in used
            or names_audio(name)
            or transcripts.PAPERWORK.search(posixpath.basename(stem))
        ):
            continue
        is_named = transcripts.NAMED_FOR_TEXT.search(posixpath.basename(name.lower()))
        if ending in (*_LISTS, *_TIMED, *_OTHER_TEXTS, *_ARCHIVES) or is_named:
            found[ending].append(name)
    return found


def _advice(manifest: Manifest, others: Mapping[str, list[str]]) -> str:
    """What each kind of file is good for."""

    def some(endings: Collection[str]) -> str:
        found = sorted(name for ending in endings for name in others.get(ending, ()))
        more = f" and {len(found) - _SHOWN_FILES} more" if len(found) > _SHOWN_FILES else ""
        return ", ".join(found[:_SHOWN_FILES]) + more

    advice = []
    if timed := [ending for ending in _TIMED if ending in others]:
        advice.append(
            f"For the segments in {some(timed)}, give such a file's path or set format: "
            f"{timed[0][1:]}."
        )
    if lists := some(_LISTS):
        advice.append(f"If one of {lists} lists utterances, give that file's path.")
    if archives := some(_ARCHIVES):
        advice.append(f"Unpack {archives} to read what is inside.")
    if not advice and (rest := some(others)):
        advice.append(f"To use {rest}, give your own reader as `format`.")
    return " ".join(advice)


def _warn_of_unused(manifest: Manifest, used: set[str], has_text: bool) -> None:
    others = _others(manifest, used)
    if has_text:
        # Then only a manifest or a list of a split can have more to say.
        manifests = () if manifest.once(tables_of).rows else _MANIFESTS
        others = {
            ending: [n for n in found if "/" not in n and (ending in manifests or split_word(n))]
            for ending, found in others.items()
            if ending in _LISTS
        }
    if advice := _advice(manifest, others):
        refused = [] if has_text else manifest.once(tables_of).refused[:1]
        how = "a plain folder of audio" + ("" if has_text else ", without transcripts")
        manifest.report.warn(
            " ".join([f"{manifest.path} is read as {how}.", *refused, advice])
            + " To read it so without this warning, set format: folder."
        )


def _warn_of_lost_texts(manifest: Manifest, texts: set[str], used: set[str]) -> None:
    """Files like the transcripts, and in their folders, whose audio is missing."""

    def place(path: str) -> tuple[str, str]:
        folder, name = posixpath.split(path)
        return folder, name.partition(".")[2]

    places = set(map(place, texts))
    lost = [path for path in manifest.listing if path not in used and place(path) in places]
    if lost := [
        path for path in lost if not transcripts.PAPERWORK.search(posixpath.basename(path))
    ]:
        manifest.report.dropped["transcripts without audio"] += len(lost)
        manifest.report.warn(
            f"{manifest.path}: {len(lost)} transcripts have no audio and are left out, such as "
            f"{lost[0]}."
        )
