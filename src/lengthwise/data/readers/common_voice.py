"""Common Voice: a TSV without quoting, the audio in clips/, durations in clip_durations.tsv."""

import posixpath
from collections.abc import Iterator

from lengthwise.data.io.remote import is_url
from lengthwise.data.readers import delimited
from lengthwise.data.readers.header import find_header
from lengthwise.data.readers.manifest import Block, Manifest, Table


def detect(manifest: Manifest) -> bool:
    header = manifest.once(find_header)
    return header is not None and {"client_id", "path", "sentence"} <= set(header.names)


def read(manifest: Manifest) -> Table:
    return delimited.read(manifest, _blocks(manifest))


def _blocks(manifest: Manifest) -> Iterator[Block]:
    durations = _clip_durations(manifest)
    clips = f"{manifest.root}/clips"
    has_clips = is_url(clips) or manifest.files.exists(clips)
    for block in delimited.blocks(manifest, quotes_are_text=True):
        columns = dict(block.columns)
        paths = [path.strip() for path in columns.get("path", ())]
        if has_clips and paths:
            columns["path"] = [p if posixpath.dirname(p) or not p else f"clips/{p}" for p in paths]
        if durations and paths and "duration_ms" not in columns:
            columns["duration_ms"] = [durations.get(path, "") for path in paths]
        yield Block(block.lines, columns)


def _clip_durations(manifest: Manifest) -> dict[str, str]:
    path = manifest.beside("clip_durations.tsv")
    rows = (line.split() for line in manifest.lines(path)) if path else ()
    # A clip without a usable line here is measured instead.
    return {row[0]: row[1] for row in rows if len(row) == 2 and row[1].isdecimal()}
