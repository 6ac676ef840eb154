"""What the columns of a list without a header are, judged by its first rows."""

import csv
import posixpath
import re
from difflib import SequenceMatcher
from itertools import takewhile

from lengthwise.data.io.limits import MAX_COLUMNS
from lengthwise.data.readers.finder import Finder
from lengthwise.data.readers.manifest import Manifest
from lengthwise.data.readers.names import AUDIO_SUFFIX, SIDECARS, names_audio
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

Cells = tuple[str, ...]

_SAMPLED_ROWS = 200
_MOST_FIELDS = 8
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")
_FIELD = re.compile(r"[\d_/]")
_PHONETIC = re.compile("[\u0250-\u02b8\u02c8\u02cc\u02d0]")
# Festival's prompts, as in CMU ARCTIC: ( id "text" )
_FESTIVAL = re.compile(r'\(\s*(\S+)\s+"(.*)"\s*\)')
_FLEURS = ["sentence_id", "path", "raw_text", "text", "letters", "num_samples", "gender"]


def plain_line(line: str) -> str:
    """A line of Festival's as a key and its text, and any other as it is."""
    prompt = _FESTIVAL.fullmatch(line.strip()) if line.lstrip().startswith("(") else None
    return line if prompt is None else f"{prompt[1]} " + prompt[2].replace('\\"', '"')


def words_of(line: str, text_at: int) -> list[str]:
    """The cells of a line that has only spaces between them. The one at `text_at` is the rest."""
    return plain_line(line.lstrip("\ufeff")).strip("\x1a \t\n").split(maxsplit=text_at)


def is_prose(cells: Cells) -> bool:
    """Whether most cells hold several words, or are in a script that has no spaces."""
    wordy = (" " in cell or (len(cell) > 3 and min(cell) >= "\u0e00") for cell in cells)
    return 2 * sum(wordy) > len(cells)


def infer_columns(manifest: Manifest) -> tuple[int, str, list[str], bool] | None:
    """The lines of any title, the separator, the columns' names and whether cells are quoted."""
    head = list(map(plain_line, manifest.head_text.split("\n", _SAMPLED_ROWS)[:_SAMPLED_ROWS]))
    filled = [number for number, line in enumerate(head) if line.strip(" \t,;|\x1a")]
    separator = _separator([head[number] for number in filled])
    titles = list(takewhile(lambda number: _is_title(manifest, head[number], separator), filled))
    lines = [head[number] for number in filled[len(titles) :]]
    if not lines or (names := _names(manifest, lines, separator)) is None:
        return None
    return titles[-1] + 1 if titles else 0, separator, names, lines[0].lstrip().startswith('"')


def _is_title(manifest: Manifest, line: str, separator: str) -> bool:
    """One cell where rows have several, unless it starts with the name of some audio."""
    cells = [cell.strip() for cell in _split(line, separator) if cell.strip()]
    if separator == " " or len(cells) != 1 or re.search(AUDIO_SUFFIX, line, re.IGNORECASE):
        return False
    return not any(map(Finder(manifest).candidates, (cells[0], *re.split(r"[\s,;|]", line)[:1])))


def _names(manifest: Manifest, lines: list[str], separator: str) -> list[str] | None:
    """None if no column is of audio."""
    if separator == " ":
        text_at = _text_position(manifest, lines)
        rows = [words_of(line, text_at) for line in lines]
    else:
        rows = [_split(line, separator) for line in lines]
    width = max(map(len, rows)) if separator == " " else len(rows[0])
    # The reader will name the rows that are too long or too short.
    written = list(zip(*(row for row in rows if len(row) == width), strict=True))
    if width > MAX_COLUMNS:
        return None
    columns = [tuple(cell.strip() for cell in column) for column in written]
    while columns and not any(columns[-1]):
        columns.pop()
    names = [f"column_{number}" for number in range(len(columns))]
    audio = [n for n, cells in enumerate(columns) if 2 * sum(map(names_audio, cells)) > len(cells)]
    if not audio:
        finder = Finder(manifest)
        found = [sum(map(bool, map(finder.candidates, set(cells)))) for cells in columns]
        audio = [found.index(max(found))] if any(found) else []
    if positions(manifest):
        if len(audio) == 1 and not {"wav", "audio"} & manifest.options.columns.keys():
            names[audio[0]] = "path"
        return names
    if not audio:
        return None
    is_spelt = len(columns) == len(_FLEURS) and all(c.endswith(("|", '|"')) for c in columns[4])
    if audio == [1] and is_spelt:
        return _FLEURS
    names[audio[0]] = "path"
    rest = [number for number in range(len(columns)) if number != audio[0]]
    roles = None if len(audio) > 1 else _roles([columns[n] for n in rest], columns[audio[0]])
    # A space after a comma shows that the comma belongs to a sentence.
    is_split_text = separator in ",;" and len(rest) > 1 and written[-1][0].startswith(" ")
    is_reversed = roles == ["original_text", "text"] and audio != [0]
    is_split_text = is_split_text and not written[1][0].startswith(" ")
    if roles is None or is_reversed or is_split_text or (separator == " " and len(rest) > 1):
        cells = ", ".join(f"{number}: {shown(column[0])}" for number, column in enumerate(columns))
        text = max(rest, key=lambda number: len(columns[number][0]))
        raise CorpusError(
            f"{manifest.path} has no header, and its columns can be read in several ways "
            f"({cells[:600]}). Give this file's path and name them by position, from 0, with an "
            f"option such as columns: {{wav: {audio[0]}, text: {text}}}."
        )
    for number, role in zip(rest, roles, strict=True):
        names[number] = role
    if roles == ["text", "speaker"] and all(map(str.isalpha, last := columns[rest[1]])):
        manifest.report.warn(
            f"{manifest.path} has no header, and its column {rest[1]}, as in {shown(last[0])}, is "
            f"read as the speaker. Say what it is with the option columns: {{text: {rest[0]}, "
            f"speaker: {rest[1]}}}."
        )
    return names


def positions(manifest: Manifest) -> list[int]:
    """The columns that the options call by their number."""
    numbers = (name.removeprefix("column_") for name in manifest.options.asked)
    return [int(number) for number in numbers if number.isdecimal()]


def _text_position(manifest: Manifest, lines: list[str]) -> int:
    """Where the text starts in lines of words: after the key, and any ids or numbers after that."""
    if asked := positions(manifest):
        is_last = str(manifest.options.columns.get("text")).endswith(str(max(asked)))
        return min(max(asked) + (not is_last), MAX_COLUMNS)
    rows, place = [line.split(maxsplit=_MOST_FIELDS) for line in lines], 1
    while place < _MOST_FIELDS and all(len(row) > place + 1 for row in rows):
        is_in_key = all(row[place] in re.split(r"[/_.-]", row[0]) for row in rows)
        if not (is_in_key or _are_fields(tuple(row[place] for row in rows))):
            break
        place += 1
    return place


def _separator(lines: list[str]) -> str:
    """The mark that follows an audio file's name in most lines, or else what can be an id."""
    for mark in "\t|;,":
        cells = (line.split(mark)[:-1] for line in lines)
        count = sum(any(names_audio(cell.strip('"')) for cell in row) for row in cells)
        if 2 * count > len(lines):
            return mark
    for mark in "\t|;,":
        firsts = [line.partition(mark)[0].strip(' "') for line in lines if mark in line]
        is_name = (" " not in first or names_audio(first) for first in firsts)
        if 2 * (len(firsts) if mark in "\t|" else sum(is_name)) > len(lines):
            return mark
    return " "


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split(maxsplit=1)
    if separator in ",;" or line.startswith('"'):
        try:
            return next(csv.reader([line], delimiter=separator))
        except csv.Error:
            pass
    return line.split(separator)


def _roles(columns: list[Cells], audio: Cells) -> list[str] | None:
    """The names of the columns beside the audio, if only one reading is likely."""
    if len(columns) < 2:
        is_doubtful = any(
            _is_numeric(c) or _are_fields(c) or _are_folders(c, audio) for c in columns
        )
        return None if is_doubtful else ["text"] * len(columns)
    texts = [number for number, cells in enumerate(columns) if is_prose(cells)]
    if len(columns) == 2 and not any(map(_is_numeric, columns)) and _are_alike(*columns):
        return ["original_text", "text"]
    if len(columns) == 2 and len(texts) == 1 and _is_speaker(columns[1 - texts[0]], audio):
        return ["text", "speaker"] if texts == [0] else ["speaker", "text"]
    return None


def _is_numeric(cells: Cells) -> bool:
    return all(_NUMBER.fullmatch(cell) for cell in cells if cell)


def _are_fields(cells: Cells) -> bool:
    """Ids, numbers or paths, as opposed to words. The file that holds a text stands for it."""
    is_field = (" " not in cell and cell.isascii() and _FIELD.search(cell) for cell in cells)
    return all(is_field) and not cells[0].endswith(SIDECARS)


def _are_folders(cells: Cells, audio: Cells) -> bool:
    """A folder's name may be the speaker, a label or the word that is said."""
    return all(cell in path.split("/")[:-1] for cell, path in zip(cells, audio, strict=True))


def _is_speaker(cells: Cells, audio: Cells) -> bool:
    """Short labels that repeat, or are part of the path. Long numbers may be counts of samples."""
    if any(not cell or " " in cell or re.fullmatch(r"\d+[.,]\d+", cell) for cell in cells):
        return False
    repeats, is_short = 1 - len(set(cells)) / len(cells), len(cells) < 10
    if all(cell in posixpath.splitext(path)[0] for cell, path in zip(cells, audio, strict=True)):
        return repeats > 0 or is_short
    if all(cell.isdecimal() and len(cell) > 3 for cell in cells):
        return False
    return repeats >= 0.25 or (is_short and all(c.isdecimal() and len(c) < 3 for c in cells))


def _are_alike(written: Cells, normalised: Cells) -> bool:
    """Whether the second column is the first with numbers and the like spelt out."""
    if _PHONETIC.search("".join(set("".join(normalised)) - set("".join(written)))):
        return False
    pairs = [(a[:200].lower(), b[:200].lower()) for a, b in zip(written, normalised, strict=True)]
    ratios = [SequenceMatcher(None, *pair, autojunk=False).ratio() for pair in pairs[:20]]
    return sum(ratios) > 0.65 * len(ratios)
