"""Times as people and spreadsheets write them: 1.5, 1,5, 1 234,5, 16,000 or 0:01:30.5."""

import math
import re
import sys
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lengthwise.data.corpus.arrays import TEXT, as_list, as_numpy, text
from lengthwise.data.corpus.draft import Draft
from lengthwise.data.readers.report import shown

_LONGEST_NUMBER = 100
_MISSING = {"", "na", "n/a", "nan", "null", "none", "#n/a", "-"}
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_CLOCK = re.compile(r"(?:(\d{1,6}):)?(\d{1,6}):(\d\d(?:[.,]\d+)?)", re.ASCII)
# One separator before three digits: a thousand times more under one convention than the other.
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    ".": re.compile(r"[1-9]\d{0,2}([, ']\d{3})+(\.\d*)?"),
    ",": re.compile(r"[1-9]\d{0,2}([. ']\d{3})+(,\d*)?"),
}


def parse_numbers(draft: Draft, labels: dict[str, str], decimal_comma: bool) -> None:
    """Turn the columns in `labels` into floats in place, NaN where a cell is blank.

    The values that can be read only one way say which decimal mark the others use.
    """
    parsed = {name: _cast(draft.columns[name]) for name in labels}
    if any(column is None for column in parsed.values()):
        texts = {
            name: draft.columns[name].fill_null("").dictionary_encode()
            for name in labels
            if draft.columns[name].type == TEXT
        }
        cells = {name: list(map(_tidy, as_list(c.dictionary))) for name, c in texts.items()}
        marks = {_decimal_mark(cell) for column in cells.values() for cell in column} - {None}
        if not marks and decimal_comma and any("," in c for v in cells.values() for c in v):
            marks = {","}
        mark = marks.pop() if len(marks) == 1 else None
        for name, column in texts.items():
            distinct = np.array([_parse(cell, mark) for cell in cells[name]], float)
            parsed[name] = pa.array(distinct[as_numpy(column.indices)])
    for name, column in parsed.items():
        written, draft.columns[name] = draft.columns[name], column
        _reject_unreadable(draft, labels[name], written, np.isinf(draft.numbers(name)))


def as_numbers(column: pa.Array) -> np.ndarray:
    """Any column as floats: NaN for a missing value, and infinity for one that is no number."""
    if (numbers := _cast(column)) is None:
        missing = pc.is_in(pc.ascii_lower(column), value_set=pa.array(_MISSING, TEXT))
        numbers = _cast(pc.if_else(missing, text(None), column))
    if numbers is not None:
        # A true infinity, such as the SNR of clean audio, still compares.
        return as_numpy(numbers).clip(-sys.float_info.max, sys.float_info.max)
    encoded = column.fill_null("").dictionary_encode()
    cells = list(map(_tidy, as_list(encoded.dictionary)))
    marks = set(map(_decimal_mark, cells)) - {None}
    mark = marks.pop() if len(marks) == 1 else None
    return np.array([_parse(cell, mark) for cell in cells], float)[as_numpy(encoded.indices)]


def _cast(column: pa.Array) -> pa.Array | None:
    if column.type == TEXT:
        column = pc.if_else(pc.equal(column, ""), text(None), column)
    try:
        return column.cast(pa.float64(), safe=False)
    except pa.ArrowInvalid:
        return None


def _tidy(cell: str) -> str:
    if len(cell) > _LONGEST_NUMBER:
        return "too long"
    return cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("’", "'")


def _read(cell: str, mark: str) -> float | None:
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^\d{mark}]", "", cell)
    elif mark == "," and "." in cell:
        return None
    cell = cell.replace(mark, ".")
    return float(cell) if _PLAIN.fullmatch(cell) else None


def _decimal_mark(cell: str) -> str | None:
    possible = [mark for mark in ".," if _read(cell, mark) is not None]
    return possible[0] if len(possible) == 1 else None


def _parse(cell: str, mark: str | None) -> float:
    """NaN for a missing value, and infinity for one that cannot be read."""
    if cell.lower() in _MISSING:
        return math.nan
    if clock := _CLOCK.fullmatch(cell):
        return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
    if mark is None and "," in cell and _EITHER.fullmatch(cell):
        return math.inf
    value = _read(cell, _decimal_mark(cell) or mark or ".")
    return math.inf if value is None else value


def _reject_unreadable(draft: Draft, label: str, written: pa.Array, mask: np.ndarray) -> None:
    def why(row: int) -> str:
        cell = written[row].as_py()
        if _EITHER.fullmatch(str(cell)):
            return (
                f"the comma in {label} {shown(cell)} may mark decimals or thousands. Write it with "
                "a decimal point and no thousands separator."
            )
        return (
            f"{label} {shown(cell)} is not a finite number. Correct it or, if the column means "
            "something else, set its role to null in the `columns` option."
        )

    draft.reject(mask, why)
