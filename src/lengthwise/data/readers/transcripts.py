"""Transcripts keyed by file name: a file for each recording, or tables for many."""

import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lengthwise.data.io.files import shared_folder
from lengthwise.data.readers import common_voice, delimited, fairseq, json_values, names
from lengthwise.data.readers.finder import AudioFiles, Finder, without_ending
from lengthwise.data.readers.header import find_header
from lengthwise.data.readers.headerless import is_prose
from lengthwise.data.readers.manifest import Block, Manifest
from lengthwise.data.readers.patterns import KNOWN
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

PAPERWORK = re.compile(
    r"(?<![a-z])(readme|licen[cs]e|copying|notice|change(s|log)|authors|citation|md5|sha\d)", re.I
)
TAKEN = "{} is taken to hold the transcripts. If it does not, set columns: {{text: null}}."
_TABLES = ("", ".txt", ".tsv", ".csv", ".psv", ".lst", ".list", ".data", ".text", ".trans")
_MICROPHONE = re.compile(r"_mic\d$")


def audio_of(manifest: Manifest) -> AudioFiles:
    return AudioFiles(filter(names.names_audio, manifest.listing))


def read_transcript(manifest: Manifest, path: str, audio: str = "") -> str:
    """The text of one utterance's own file, on one line."""
    lines = manifest.text(path).strip().split("\n")
    if KNOWN["TIMIT"].search(audio) and (span := re.match(r"\d+\s+\d+\s", lines[0])):
        lines[0] = lines[0][span.end() :]
    return " ".join(lines)


def own_files(manifest: Manifest) -> dict[str, str]:
    """For each audio file of a folder its transcript, beside it or in a parallel tree."""
    audio, listed = manifest.once(audio_of), set(manifest.listing)
    found = {}
    for path in audio.paths:
        stem = posixpath.splitext(path)[0]
        if beside := next((stem + end for end in names.SIDECARS if stem + end in listed), None):
            found[path] = beside
    if len(found) == len(audio.paths):
        return found
    parallel = _parallel_files(manifest, audio) | found
    # A guess that left some audio without text would stop a run that needs none.
    return found if len(parallel) < len(audio.paths) and doubtful_tree(parallel) else parallel


def doubtful_tree(own: Mapping[str, str]) -> str | None:
    """A folder of these texts whose name does not say that they are transcripts, such as f0/."""
    for audio, text in own.items():
        shared = len(shared_folder([audio, text]))
        tree, slash, _ = text[shared:].partition("/")
        if slash and not (names.NAMED_FOR_TEXT.search(tree) or text.lower().endswith(".lab")):
            return text[:shared] + tree
    return None


def own_records(manifest: Manifest, audio: list[str]) -> dict[str, dict[str, Any]]:
    """The text and speaker in a JSON file beside each audio file, if the first has text."""
    listed, found = set(manifest.listing), {}
    for path in audio:
        if (file := f"{posixpath.splitext(path)[0]}.json") in listed:
            try:
                record = dict(json_values.parse(manifest.text(file)))
            except (ValueError, TypeError):
                record = {}
            text = names.first_of(record, (*names.TEXT, *names.OTHER_TEXT))
            if text and isinstance(record[text], str):
                speaker = {name: record[name] for name in names.SPEAKER if name in record}
                found[path] = {"text": record[text], **speaker, "table": file}
            elif not found:
                break
    return found


def _parallel_files(manifest: Manifest, audio: AudioFiles) -> dict[str, str]:
    """Texts whose path is the audio's, but for one folder that holds no audio: txt/ for wav/."""
    # By the folder that both trees are in, and the path below the one that differs.
    texts: dict[tuple[str, str], dict[str, str]] = {}
    for ending in reversed(names.SIDECARS):
        for path in (path for path in manifest.listing if path.endswith(ending)):
            tree = path
            while not audio.has_any_under(parent := tree.rpartition("/")[0]) and parent:
                tree = parent
            if tree != path:
                below = without_ending(path[len(tree) : -len(ending)])
                texts.setdefault((parent, below), {})[tree] = path
    uses = Counter(without_ending(posixpath.basename(path)) for path in audio.paths if texts)
    found = {}
    for path in audio.paths if texts else ():
        stem = without_ending(path)
        name, tree = posixpath.basename(stem), stem.rpartition("/")[0]
        while len(tree) > len(manifest.path) and path not in found:
            parent, below = tree.rpartition("/")[0], stem[len(tree) :]
            # A flat folder of texts serves a tree of audio, if the name alone is clear.
            spellings = below, _MICROPHONE.sub("", below), f"/{name}" * (uses[name] == 1)
            trees = next((texts[parent, s] for s in spellings if (parent, s) in texts), {})
            if len(trees) > 1:
                trees = {
                    t: p for t, p in trees.items() if names.NAMED_FOR_TEXT.search(t[len(parent) :])
                }
            if len(trees) == 1:
                found[path] = next(iter(trees.values()))
            tree = parent
    return found


@dataclass
class Tables:
    """What a folder's tables say of its audio.

    Attributes:
        rows: The columns of each audio file, with the table's path as `table`.
        remarks: Warnings that hold if the rows are used.
        refused: Why tables that seem to hold transcripts cannot be used.
    """

    rows: dict[str, dict[str, Any]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    without_audio: int = 0


def tables_of(manifest: Manifest) -> Tables:
    """The transcripts in a folder's tables, if they cover most audio and never disagree."""
    count, own = len(manifest.once(audio_of).paths), manifest.once(own_files)
    if 2 * len(own) >= count:
        return Tables()
    taken, named, unnamed, has_header = set(own.values()), Tables(), Tables(), False
    for path in manifest.listing:
        stem, ending = posixpath.splitext(path.removeprefix(manifest.path).removesuffix(".gz"))
        if (
            path in taken
            or ending.lower() not in _TABLES
            or PAPERWORK.search(posixpath.basename(stem))
        ):
            continue
        table, is_named = (
            manifest.at(path).quiet().rooted(manifest.path),
            names.NAMED_FOR_TEXT.search(stem),
        )
        try:
            header = table.once(find_header)
            if header and (text := names.first_of(header.names, (*names.TEXT, *names.OTHER_TEXT))):
                # Only FLEURS has columns that are known without a header.
                is_sure = bool(is_named or header.is_written or "raw_text" in header.names)
                has_header |= (
                    _add(table, text, named if is_sure else unnamed, is_sure) and header.is_written
                )
        except CorpusError as error:
            named.refused += [str(error)] if is_named else []
    found = named if named.rows or named.refused else unnamed
    # A manifest with a header may be meant to choose some of the files, and a guess may be wrong.
    if found.refused or len(found.rows) < (count if has_header or found is unnamed else count / 2):
        return Tables(refused=found.refused)
    return found


def _add(table: Manifest, text: str, tables: Tables, is_sure: bool) -> bool:
    """Enter a table's rows, and return whether it is a table of this folder's transcripts."""
    header, finder = table.once(find_header), Finder(table)
    assert header is not None
    kept = {text: "text"}
    for name in (names.first_of(header.names, each) for each in (names.SPEAKER, ["split"])):
        kept |= {name: name} if name else {}
    if names.first_of(header.names, (*names.START, *names.STOP)):
        return False
    rows, lost = [], []
    is_escaped = fairseq.detect_s2t(table)
    is_unquoted = is_escaped or common_voice.detect(table)
    for block in delimited.blocks(table, escaped=is_escaped, quotes_are_text=is_unquoted):
        cells = (block.columns[name] for name in (_key(block), *kept))
        for name, *values in zip(*(map(str, column) for column in cells), strict=True):
            found = finder.candidates(name.strip())
            row = dict(zip(kept.values(), values, strict=True), table=table.path)
            rows += [(found[0], row)] if len(found) == 1 else []
            lost += [] if len(found) == 1 else [name]
    if not rows or not (is_sure or is_prose(tuple(row["text"] for _, row in rows[:200]))):
        return False
    for path, row in rows:
        if (first := tables.rows.setdefault(path, row)) is not row:
            tables.refused.append(
                f"{path} is listed in {first['table']} and again in {table.path}."
            )
            break
    tables.remarks += table.report.warnings
    tables.without_audio += len(lost)
    if lost:
        tables.remarks.append(
            f"{table.path}: {len(lost)} transcripts have no audio file of their own and are left "
            f"out, such as {shown(lost[0])}."
        )
    if not is_sure:
        tables.remarks.append(TAKEN.format(table.path))
    return True


def _key(block: Block) -> str:
    """The column that names the audio. Beside one of file names, `id` may just count the rows."""
    columns = block.columns
    listed = (name for name, cells in columns.items() if names.names_audio(str(cells[0])))
    named = names.first_of(columns, names.AUDIO) or next(listed, None)
    return named or names.first_of(columns, names.ID) or next(iter(columns))
