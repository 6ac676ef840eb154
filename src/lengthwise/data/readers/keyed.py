"""Kaldi's text tables, which LibriSpeech shares: a key, white space, and the rest of the line."""

from collections.abc import Iterator

from lengthwise.data.readers.manifest import Manifest


def keyed_lines(manifest: Manifest, path: str) -> Iterator[tuple[int, str, str]]:
    """The number, key and value of each line that is not blank."""
    for number, line in enumerate(manifest.lines(path), 1):
        if parts := line.lstrip("\ufeff").split(maxsplit=1):
            yield number, parts[0], parts[1].rstrip() if len(parts) > 1 else ""


def keyed_table(manifest: Manifest, path: str) -> dict[str, str]:
    table: dict[str, str] = {}
    for number, key, value in keyed_lines(manifest, path):
        if key in table:
            manifest.report.reject(path, number, key, "the key is listed twice. Delete one line.")
        else:
            table[key] = value
    return table
