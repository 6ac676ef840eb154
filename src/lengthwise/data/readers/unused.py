"""What a folder holds beside the audio and transcripts that were read, and how to use it."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress

from lengthwise.data.readers.manifest import Manifest
from lengthwise.data.readers.names import AUDIO_FOLDER, NAMED_FOR_TEXT, names_audio, split_word
from lengthwise.data.readers.transcripts import PAPERWORK, tables_of
from lengthwise.errors import CorpusError

_MANIFESTS = (".csv", ".tsv", ".json", ".jsonl")
_TIMED = (".stm", ".rttm", ".ctm", ".textgrid", ".srt", ".vtt")
_LISTS = (*_MANIFESTS, ".txt", ".psv", ".lst", ".list", ".scp", ".parquet", ".data", "")
_ARCHIVES = (".zip", ".7z", ".rar", ".bz2", ".xz")
_DOCUMENTS = (".xlsx", ".xls", ".ods", ".docx")
_HARMLESS = (".md", ".rst", ".pdf", ".html", ".svg", ".log", ".ini", ".m3u", ".py", ".sh", ".ipynb")
_REGIONS = ".uem"
_SHOWN_FILES = 5


def advice(manifest: Manifest) -> str:
    """What to do with the files of a folder that has no audio."""
    return _advice(_others(manifest, ()))


def warn_of_unused(manifest: Manifest, used: set[str], has_text: bool) -> None:
    others, is_annotated = _others(manifest, used), manifest.options.annotations is not None
    for ending in (*_TIMED, _REGIONS) if is_annotated else ():
        others.pop(ending, None)
    if has_text:
        # Then only a manifest or a list of a split can have more to say.
        manifests = () if manifest.once(tables_of).rows else _MANIFESTS
        others = {
            ending: [n for n in found if "/" not in n and (ending in manifests or split_word(n))]
            for ending, found in others.items()
            if ending in _LISTS
        }
    if remedy := _advice(others):
        refused = [] if has_text else manifest.once(tables_of).refused[:1]
        how = "a plain folder of audio" + ("" if has_text else ", without transcripts")
        manifest.report.warn(
            " ".join([f"{manifest.path} is read as {how}.", *refused, remedy])
            + " To read it so without this warning, set format: folder."
        )
    elif not has_text and (beside := _texts_beside(manifest)):
        manifest.report.warn(
            f"{manifest.path} is read as a plain folder of audio, without transcripts. If they are "
            f"in {beside[0]} beside it, give the folder that holds both. To read it so without "
            "this warning, set format: folder."
        )


def _texts_beside(manifest: Manifest) -> list[str]:
    """People often give a corpus's wavs/ where its own folder is meant."""
    if AUDIO_FOLDER.match(manifest.name):
        with suppress(OSError):
            beside = sorted(os.listdir(posixpath.dirname(manifest.path)))
            return [n for n in beside if n == "stm" or NAMED_FOR_TEXT.search(n.partition(".")[0])]
    return []


def warn_of_lost_texts(manifest: Manifest, texts: set[str], used: set[str]) -> None:
    """Files like the transcripts, and in their folders, whose audio is missing."""

    def place(path: str) -> tuple[str, str]:
        folder, name = posixpath.split(path)
        return folder, name.partition(".")[2]

    places = set(map(place, texts))
    alike = (path for path in manifest.listing if path not in used and place(path) in places)
    if lost := [path for path in alike if not PAPERWORK.search(posixpath.basename(path))]:
        manifest.report.leave_out(manifest.path, "transcripts", "audio", lost)


def _others(manifest: Manifest, used: Collection[str]) -> dict[str, list[str]]:
    """The files that may say something about the audio, by their ending."""
    found = defaultdict(list)
    for path in manifest.listing:
        stem, ending = posixpath.splitext(posixpath.basename(path).lower().removesuffix(".gz"))
        if not (path in used or names_audio(path) or PAPERWORK.search(stem) or ending in _HARMLESS):
            found[ending].append(path.removeprefix(f"{manifest.path}/"))
    # Corpora invent endings of their own, so any other file of text counts too.
    known = (*_LISTS, *_TIMED, *_ARCHIVES, *_DOCUMENTS)
    return {
        ending: names
        for ending, names in found.items()
        if ending in known or _is_text(manifest.at(f"{manifest.path}/{names[0]}"))
    }


def _is_text(file: Manifest) -> bool:
    with suppress(CorpusError):
        return b"\0" not in file.head or file.head.startswith((b"\xff\xfe", b"\xfe\xff"))
    return False


def _advice(others: Mapping[str, list[str]]) -> str:
    """What each kind of file is good for."""

    def some(endings: Collection[str]) -> str:
        found = sorted(name for ending in endings for name in others.get(ending, ()))
        more = f" and {len(found) - _SHOWN_FILES} more" if len(found) > _SHOWN_FILES else ""
        return ", ".join(found[:_SHOWN_FILES]) + more

    remedies = []
    if timed := [ending for ending in _TIMED if ending in others]:
        remedies.append(
            f"For the segments in {some(timed)}, give such a file's path or set format: "
            f"{timed[0][1:]}. To put its labels on whole recordings, give it as `annotations`."
        )
    elif regions := some([_REGIONS]):
        remedies.append(f"To keep only the regions in {regions}, give it as `annotations`.")
    if lists := some(_LISTS):
        remedies.append(f"If one of {lists} lists utterances, give that file's path.")
    if archives := some(_ARCHIVES):
        remedies.append(f"Unpack {archives} to read what is inside.")
    if rest := some(others.keys() - {*_TIMED, _REGIONS, *_LISTS, *_ARCHIVES}):
        remedies.append(f"To use {rest}, give your own reader as `format`.")
    return " ".join(remedies)
