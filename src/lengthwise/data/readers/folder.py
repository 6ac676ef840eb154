"""A folder of audio files, or one file. A `.txt` or `.lab` of the same name is its transcript."""

import posixpath
from collections.abc import Iterator
from typing import Any

from lengthwise.data.readers.manifest import LINE, Manifest
from lengthwise.data.readers.names import names_audio
from lengthwise.errors import CorpusError

_AUDIO_MAGIC = (b"RIFF", b"RF64", b"fLaC", b"OggS", b"NIST_1A", b"FORM", b"ID3\x03", b"ID3\x04")
_TRANSCRIPTS = (".txt", ".lab", ".normalized.txt")
_MANIFESTS = (".csv", ".tsv", ".json", ".jsonl", ".jsonl.gz", ".json.gz", ".csv.gz")


def detect(manifest: Manifest) -> bool:
    return (
        manifest.is_folder or names_audio(manifest.name) or manifest.head.startswith(_AUDIO_MAGIC)
    )


def read(manifest: Manifest) -> Iterator[dict[str, Any]]:
    if not manifest.is_folder:
        return read_files(manifest, [manifest.path])
    audio = [path for path in manifest.listing if names_audio(path)]
    tables = [
        posixpath.basename(path)
        for path in manifest.listing
        if path.lower().endswith(_MANIFESTS) and posixpath.dirname(path) == manifest.path
    ]
    hint = f" To read a manifest in it ({', '.join(tables[:5])}), give that file's path."
    if not audio:
        raise CorpusError(
            f"{manifest.path} holds no audio files and no corpus in a known layout."
            + (hint if tables else " Check the path.")
        )
    if tables and manifest.options.format is None:
        manifest.report.warn(f"{manifest.path} is read as a plain folder of audio.{hint}")
    return read_files(manifest, audio, set(manifest.listing))


def read_files(
    manifest: Manifest, audio: list[str], listed: set[str] | None = None
) -> Iterator[dict[str, Any]]:
    """A row for each file. Where files lie in several folders, the folder's name is `label`."""
    exists = manifest.files.exists if listed is None else listed.__contains__
    labelled = len({posixpath.dirname(path) for path in audio}) > 1
    for path in audio:
        row: dict[str, Any] = {"wav": path, LINE: 0}
        stem = posixpath.splitext(path)[0]
        if transcript := next(filter(exists, (stem + end for end in _TRANSCRIPTS)), None):
            row["text"] = " ".join(manifest.text(transcript).strip().split("\n"))
        if labelled:
            row["label"] = posixpath.basename(posixpath.dirname(path))
        yield row
