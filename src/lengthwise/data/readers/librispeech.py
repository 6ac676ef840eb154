"""A LibriSpeech tree: SPEAKER/CHAPTER/SPEAKER-CHAPTER.trans.txt beside the chapter's audio."""

import posixpath
from collections.abc import Iterator
from typing import Any

from lengthwise.data.readers.manifest import FILE, LINE, Manifest
from lengthwise.data.readers.names import names_audio


def detect(manifest: Manifest) -> bool:
    return any(path.endswith(".trans.txt") for path in manifest.listing)


def read(manifest: Manifest) -> Iterator[dict[str, Any]]:
    # Some copies were converted to WAV, beside the FLAC or in its place.
    audio = sorted(filter(names_audio, manifest.listing), key=lambda path: path.endswith(".flac"))
    unclaimed = {posixpath.splitext(path)[0]: path for path in audio}
    for path in (path for path in manifest.listing if path.endswith(".trans.txt")):
        for line, key, text in manifest.keyed(path):
            stem = f"{posixpath.dirname(path)}/{key}"
            wav, speaker = unclaimed.pop(stem, f"{stem}.flac"), key.partition("-")[0]
            yield {"id": key, "wav": wav, "text": text, "speaker": speaker, FILE: path, LINE: line}
    if unclaimed:
        manifest.report.dropped["audio files without transcripts"] += len(unclaimed)
        manifest.report.warn(
            f"{manifest.path}: {len(unclaimed)} audio files are in no .trans.txt and are left out, "
            f"such as {min(unclaimed.values())}."
        )
