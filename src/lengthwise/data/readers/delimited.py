"""CSV and TSV: SpeechBrain's, a spreadsheet's, or a list such as `path|text` with no header."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from lengthwise.data.io.limits import MAX_COLUMNS, MAX_LINE_BYTES
from lengthwise.data.readers import names
from lengthwise.data.readers.header import Header, find_header
from lengthwise.data.readers.headerless import words_of
from lengthwise.data.readers.manifest import Block, Items, Manifest, Table
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

_BLOCK_LINES = 8192
_QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')
_LONE_BACKSLASH = re.compile(r'(\\[\\"\t\n])|\\')
_SWALLOWED_ROW = re.compile(rf"\n.*(?:{names.AUDIO_SUFFIX})(?:[,;\t|]|$)", re.I | re.M)


def read(manifest: Manifest, rows: Items | None = None) -> Table:
    """The table, with its `blocks` or with the `rows` that another reader makes of those."""
    header = _require_header(manifest)
    rows = rows or (_by_position(manifest, header, block) for block in blocks(manifest))
    # Spreadsheets that separate cells by semicolons do so because the comma is their decimal.
    return Table(
        manifest, rows, decimal_comma=header.separator == ";", is_bare=not header.is_written
    )


def _by_position(manifest: Manifest, header: Header, block: Block) -> Block:
    """Columns that the options call by their position get that as their name."""
    asked = {name for name in manifest.options.asked if name.isdecimal()} - set(header.names)
    renamed = {name: str(n) for n, name in enumerate(header.names) if str(n) in asked}
    return Block(block.lines, {renamed.get(k, k): cells for k, cells in block.columns.items()})


def blocks(
    manifest: Manifest, *, escaped: bool = False, quotes_are_text: bool = False
) -> Iterator[Block]:
    """The table's rows.

    With `escaped`, a backslash protects a quote, a tab or a line end. With `quotes_are_text`, the
    format has no quoting, and only clear signs that a spreadsheet saved it say otherwise.
    """
    header = _require_header(manifest)
    if header.separator == " ":
        yield from _spaced_blocks(manifest, header)
        return
    quoting = manifest.options.quoting
    if quoting is None:
        quoting = header.separator in ",;" or header.quoted
        quoting = quoting or _is_quoted(manifest, header, quotes_are_text)
    lines: Iterator[str] = islice(manifest.lines(), header.line, None)
    if escaped and not quoting:
        lines = (_LONE_BACKSLASH.sub(lambda m: m[1] or r"\\", line) for line in lines)
    done = header.line
    while chunk := list(islice(lines, _BLOCK_LINES)):
        if not quotes_are_text and (block := _plain_block(header, chunk, done)):
            done += len(chunk)
            yield block
            continue
        # The last row may go on past the chunk, inside quotes.
        reader = csv.reader(
            chain(chunk, lines),
            delimiter=header.separator,
            quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
            escapechar="\\" if escaped and not quoting else None,
            skipinitialspace=True,
            strict=True,
        )
        block = _block(header, _rows(manifest, header, reader, done, chunk))
        done += reader.line_num
        if block and escaped and quoting:
            cells = {k: [c.replace('\\"', '"') for c in v] for k, v in block.columns.items()}
            block = Block(block.lines, cells)
        if block:
            yield block


def _spaced_blocks(manifest: Manifest, header: Header) -> Iterator[Block]:
    """Rows with only spaces between their cells, the last of which is the rest of the line."""
    width, numbered = max(2, len(header.names)), enumerate(manifest.lines(), 1)
    while chunk := list(islice(numbered, _BLOCK_LINES)):
        split = ((words_of(line, width - 1), n) for n, line in chunk if not line.startswith("```"))
        rows = [[*row, *[""] * (width - len(row)), n] for row, n in split if row]
        if rows:
            *cells, lines = zip(*rows, strict=True)
            has_text = len(header.names) == 1 and any(cells[1])
            columns = ["path", "text"] if has_text else header.names
            yield Block(lines, dict(zip(columns, cells, strict=False)))


def _plain_block(header: Header, chunk: list[str], done: int) -> Block | None:
    """Arrow's far quicker parse of many lines, if they hold nothing but regular, unquoted rows."""
    text = "".join(chunk)
    if len(chunk) < _BLOCK_LINES or '"' in text or text.startswith("\ufeff"):
        return None
    numbers = [str(number) for number in range(len(header.names))]
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(text.encode()),
            arrow_csv.ReadOptions(column_names=numbers, use_threads=False),
            arrow_csv.ParseOptions(delimiter=header.separator),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    # An empty row has a blank first cell, and a repeated header ends in the last column's name.
    blank = pc.any(pc.equal(pc.utf8_trim_whitespace(table[0]), "")).as_py()
    repeated = pc.any(pc.equal(table[-1], header.last_cell)).as_py()
    if blank or repeated or len(table) != len(chunk):
        return None
    columns = {name: cells for name, cells in zip(header.names, table.columns, strict=True) if name}
    return Block(np.arange(done + 1, done + 1 + len(chunk), dtype=np.int32), columns)


def _require_header(manifest: Manifest) -> Header:
    if manifest.is_folder:
        raise CorpusError(f"{manifest.path} is a folder. Give the path of the table in it.")
    header = manifest.once(find_header)
    if header is None:
        first = next((line.strip() for line in manifest.lines() if line.strip()), None)
        if first is None:
            raise CorpusError(f"{manifest.path} is empty. Write or export it again.")
        raise CorpusError(
            f"{manifest.path} is in no known format, and no column of it names audio files in or "
            f"near {manifest.root}; it starts with {shown(first)}. If it lists utterances, set "
            "`root` to the folder of their audio. For another format, give your own reader."
        )
    where = f"{manifest.path}, line {header.line}"
    if len(header.names) > MAX_COLUMNS:
        raise CorpusError(f"{where}: more than the limit of {MAX_COLUMNS} columns.")
    for name, count in Counter(filter(None, header.names)).items():
        if count > 1:
            raise CorpusError(f"{where}: {count} columns are called {shown(name)}. Rename one.")
    return header


def _is_quoted(manifest: Manifest, header: Header, quotes_are_text: bool) -> bool:
    """Whether quotes in a TSV enclose cells, as pandas and Excel write, or are part of the text."""
    bare = doubled = split = False
    enclosed: list[str] = []
    for line in islice(manifest.lines(), header.line, None):
        if '"' not in line:
            continue
        cells = [cell.strip() for cell in line.split(header.separator)]
        split |= len(cells) < len(header.names) or any(cells[len(header.names) :])
        for cell in (cell for cell in cells if '"' in cell):
            if not _QUOTED_CELL.fullmatch(cell):
                bare = True
            elif '"' in cell[1:-1] or cell == '""':
                doubled = True
            elif not enclosed or "," not in cell:
                enclosed = [cell]
    if bare:
        return split and _parses_quoted(manifest, header)
    if doubled or not enclosed or quotes_are_text:
        return doubled
    # Excel encloses a cell that holds a comma; no writer encloses plain words alone.
    quoted = "," in enclosed[0]
    manifest.report.warn(
        f"{manifest.path}: the quotes around cells such as {shown(enclosed[0])} are "
        f"{'removed' if quoted else 'kept as text'}. Set `quoting` to true to remove them or to "
        "false to keep them."
    )
    return quoted


def _parses_quoted(manifest: Manifest, header: Header) -> bool:
    lines = islice(manifest.lines(), header.line, None)
    rows = csv.reader(lines, delimiter=header.separator, skipinitialspace=True, strict=True)
    try:
        return not any(_SWALLOWED_ROW.search(cell) for row in rows for cell in row if "\n" in cell)
    except csv.Error:
        return False


def _block(header: Header, numbered_rows: Iterator[list[Any]]) -> Block | None:
    # The csv module's limit is one for the whole process, so it is raised only meanwhile.
    limit = csv.field_size_limit(MAX_LINE_BYTES)
    try:
        rows = list(numbered_rows)
    finally:
        csv.field_size_limit(limit)
    if not rows:
        return None
    *cells, lines = zip(*rows, strict=True)
    # A column without a name is the row number that pandas and R write.
    return Block(lines, {k: v for k, v in zip(header.names, cells, strict=True) if k})


def _rows(
    manifest: Manifest, header: Header, reader: Any, done: int, chunk: list[str]
) -> Iterator[list[Any]]:
    """The rows that start in these lines, each with its line number appended."""
    width, last_cell = len(header.names), header.last_cell
    while (before := reader.line_num) < len(chunk):
        line = done + before + 1
        try:
            row = next(reader)
        except csv.Error as error:
            row = _unpadded(chunk[before], header) if reader.line_num == before + 1 else None
            if row is None:
                _refuse_quote(manifest, line, reader.line_num - before, str(error))
                continue
        regular = len(row) == width and reader.line_num == before + 1
        if (regular and row[0].strip() and row[-1] != last_cell) or _repair(
            manifest, header, row, line
        ):
            row.append(line)
            yield row


def _unpadded(line: str, header: Header) -> list[str] | None:
    """The cells of a line whose only fault is spaces after a closing quote."""
    # Every other piece lies outside quotes.
    pieces = (line.rstrip() + "\n").split('"')
    for index in range(2, len(pieces), 2):
        if pieces[index].lstrip(" ").startswith((header.separator, "\n")):
            pieces[index] = pieces[index].lstrip(" ")
    line = '"'.join(pieces)
    try:
        return next(
            csv.reader([line], delimiter=header.separator, skipinitialspace=True, strict=True)
        )
    except csv.Error:
        return None


def _repair(manifest: Manifest, header: Header, row: list[str], line: int) -> bool:
    """Fit an unusual row to the header in place; False if it is to be left out."""
    width = len(header.names)
    # Old Windows programs end a file with Ctrl-Z.
    if not "".join(row).strip().strip("\x1a") or (len(row) == 1 and row[0].startswith("```")):
        return False
    if [names.canonical(cell) for cell in row[:width]] == header.names:
        return False
    if any(_SWALLOWED_ROW.search(cell) for cell in row if "\n" in cell):
        _refuse_quote(manifest, line, 2, "it encloses the rows below")
    # Editors trim the tabs of empty cells from the end of a line.
    if header.separator == "\t" and names.KNOWN.isdisjoint(header.names[len(row) :]):
        row += [""] * (width - len(row))
    if len(row) >= width and not "".join(row[width:]).strip():
        del row[width:]
        return True
    remedy = (
        f"Put quotes around a cell that holds {header.separator!r}."
        if len(row) > width
        else "Complete or delete the row; if it is the last, the file may be cut short."
    )
    model = "the header" if header.is_written else "the first row"
    cells = shown(header.separator.join(row))
    manifest.reject(line, f"{len(row)} cells where {model} has {width}: {cells}. {remedy}")
    return False


def _refuse_quote(manifest: Manifest, line: int, lines_taken: int, detail: str) -> None:
    why = (
        f'a quote is not closed where its cell ends ({detail}). Write a quote inside a cell as "" '
        "and enclose the cell in quotes, or set `quoting` to false if quotes are plain text."
    )
    if lines_taken > 1:
        # Skipping it would lose the rows that it ran over without naming them.
        raise CorpusError(f"{manifest.path}, line {line}: {why}")
    manifest.reject(line, why)
