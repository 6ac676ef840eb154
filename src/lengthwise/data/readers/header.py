"""Finding the header and the separator of a table among the first lines of a file."""

import csv
import re
from typing import NamedTuple

from lengthwise.data.io.limits import MAX_COLUMNS
from lengthwise.data.readers import names
from lengthwise.data.readers.finder import Finder
from lengthwise.data.readers.headerless import infer_columns, plain_line
from lengthwise.data.readers.manifest import Manifest

_SEPARATORS = ",\t;|"
_SEARCHED_LINES = 50


class Header(NamedTuple):
    """The rows start after `line`. A list that has no header may have a title there."""

    line: int
    separator: str
    names: list[str]
    quoted: bool
    last_cell: str
    is_written: bool = True


def find_header(manifest: Manifest) -> Header | None:
    """The table's header, written or inferred. None if the file is no table of audio."""
    if header := _written_header(manifest):
        return header
    inferred = infer_columns(manifest)
    return inferred and Header(*inferred, last_cell="\n", is_written=False)


def _written_header(manifest: Manifest) -> Header | None:
    """The line that names most known columns, or else the last line above the first audio path."""
    asked = {names.canonical(name) for name in manifest.options.asked}
    # Only pandas writes numbers as a header. Otherwise they are positions.
    if not re.match(r"[,;\t|]?0[,;\t|]1\b", manifest.head_text):
        asked = {name for name in asked if not name.isdecimal()}
    # A rarer name, such as `transcripts`, may well be a title.
    known = dict.fromkeys((*names.OTHER_TEXT, *names.TEXT_FILE), 0.4)
    known |= dict.fromkeys(names.KNOWN | asked, 1)
    best, best_score, above = None, 0.0, None
    lines = manifest.head_text.split("\n", _SEARCHED_LINES)[:_SEARCHED_LINES]
    for number, line in enumerate(lines, 1):
        if line.startswith("```"):
            continue
        splits = {separator: _split(line, separator) for separator in _SEPARATORS}
        if any(names.names_audio(cell) for cells in splits.values() for cell in cells):
            if above is None and all(len(cells) == 1 for cells in splits.values()):
                # A bare list of files needs no header.
                bare = Header(0, "\t", ["path"], '"' in line, "path", is_written=False)
                return None if _has_key(manifest, line.strip()) else bare
            is_list = any(sum(map(bool, cells)) > 1 for cells in splits.values())
            if is_list and above and len(above.names) == 1 and best_score <= 1:
                # A single cell above rows of several is a title.
                return best if best and len(best.names) > 1 else None
            if best_score > 1 or above is None:
                return best
            # One known word is as likely a title as a header.
            is_header = best and best_score == 1 and len(best.names) >= len(above.names)
            return best if is_header else above
        headers = [_header(number, line, *split) for split in splits.items()]
        headers.sort(key=lambda header: -len(header.names))
        if headers[0].names:
            above = headers[0]
        for header in headers:
            score = sum(known.get(name, 0) for name in set(header.names))
            if score > best_score:
                best, best_score = header, score
    # In a list of ids and their text, known words may well stand between commas.
    if best and (best.line > 1 or best.names[0] not in known):
        first = re.split(r"[\s,;|]", plain_line(next(filter(str.strip, lines))).strip())[0]
        if Finder(manifest).candidates(first.strip('"')):
            return None
    return best


def _has_key(manifest: Manifest, line: str) -> bool:
    """Whether a line is `key path`, and not one path with a space in it."""

    def exists(name: str) -> bool:
        return manifest.files.exists(manifest.resolve(name))

    return " " in line and not exists(line) and exists(line.split()[-1])


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _header(number: int, line: str, separator: str, cells: list[str]) -> Header:
    columns = [names.canonical(cell) for cell in cells[: MAX_COLUMNS + 1]]
    while columns and not columns[-1]:
        columns.pop()
    return Header(number, separator, columns, '"' in line, cells[-1] if cells else "")
