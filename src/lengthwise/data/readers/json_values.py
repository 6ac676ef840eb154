"""The records of a JSON Lines file, a JSON array or an object keyed by id, with their lines."""

import contextlib
import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from lengthwise.data.io.limits import MAX_DOCUMENT_BYTES, MAX_JSON_DEPTH
from lengthwise.data.readers import names
from lengthwise.data.readers.manifest import Manifest
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

_REMARKS = ("//", "#", "```")
_GAP = re.compile(r"(?:\s+|(?://|#|```)[^\n]*)*")
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_FIRST_ENTRY = re.compile(r'\{\s*"([^"]*)"\s*:\s*\{')
_FIELDS_THAT_NEST = {*names.AUDIO, "recording", "custom", "features", "alignment"}
_DECODER = json.JSONDecoder(strict=False)


def opening(manifest: Manifest) -> str:
    """The start of the file's text, after any comment or code fence."""
    return manifest.head_text[_skip(manifest.head_text, 0) :]


def records(manifest: Manifest) -> Iterator[tuple[int, str | None, dict[str, Any]]]:
    """Each record's line, its key if the file is one object, and its fields."""
    values = _lines(manifest) if _is_line_based(opening(manifest)) else _document(manifest)
    for line, key, value in values:
        if value == {} and key is None:
            continue
        if isinstance(value, dict):
            yield line, key, value
        else:
            why = f"{shown(value)} stands where an object of fields should. Correct or delete it."
            manifest.reject(line, why, key)


def outer_keys(manifest: Manifest) -> dict[str, int]:
    """The keys of the file's first object, up to one that holds a long value, and where each is."""
    text, keys = manifest.head_text, {}
    with contextlib.suppress(ValueError, RecursionError):
        position = _expect(text, _skip(text, 0), "{")
        while text.startswith('"', position):
            key, position = _DECODER.raw_decode(text, position)
            keys[key] = position = _expect(text, _skip(text, position), ":")
            position = _expect(text, _skip(text, _DECODER.raw_decode(text, position)[1]), ",")
    return keys


def listed(manifest: Manifest, key: str) -> Iterator[tuple[int, None, dict[str, Any]]]:
    """The records of an array under one of the `outer_keys`, in a file of any size."""
    pieces, position, line, counted = manifest.pieces(), outer_keys(manifest)[key], 1, 0
    text, mark = next(pieces), "["
    while True:
        try:
            start = _skip(text, position)
            if text.startswith("]", start) and mark == ",":
                break
            start = _expect(text, start, mark)
            if text.startswith("]", start):
                break
            value, position = _DECODER.raw_decode(text, start)
            _check_depth(text[start:position])
        except (ValueError, RecursionError) as error:
            # The record may only be incomplete so far. Doubling keeps the retries cheap.
            size = len(text) - position
            more = "".join(islice(pieces, size // 2**17 + 1)) if size < MAX_DOCUMENT_BYTES else ""
            if not more or not _breaks_off(error):
                line += text.count("\n", counted, getattr(error, "pos", position))
                raise CorpusError(f"{manifest.path}, line {line}: {_explain(error)}") from None
            line += text.count("\n", counted, position)
            text, position, counted = text[position:] + more, 0, 0
            continue
        line, counted, mark = line + text.count("\n", counted, start), start, ","
        if isinstance(value, dict):
            yield line, None, value
        else:
            manifest.reject(line, f"{shown(value)} stands where an object of fields should.")
    try:
        parse('{"": [' + (text[start:] + "".join(pieces)).rstrip().removesuffix("```"))
    except ValueError as error:
        raise CorpusError(f"{manifest.path}, after {key!r}: {_explain(error)}") from None


def _breaks_off(error: Exception) -> bool:
    """Whether the fault is so near the end of the text that more text may mend it."""
    return isinstance(error, json.JSONDecodeError) and (
        len(error.doc) - error.pos < 16 or error.msg.startswith("Unterminated")
    )


def parse(text: str) -> Any:
    """One JSON value. Raises ValueError, with the cause, for anything else."""
    _check_depth(text)
    text = text.strip()
    value, end = _DECODER.raw_decode(text)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def _is_line_based(start: str) -> bool:
    if start.startswith("["):
        return False
    first, _, rest = start.partition("\n")
    if rest[_skip(rest, 0) :].startswith("{"):
        return True
    if first.strip() == "{":
        return False
    entry = _FIRST_ENTRY.match(start)
    if entry is None:
        return True
    try:
        return not all(isinstance(value, dict) for value in parse(first).values()) or (
            entry[1] in _FIELDS_THAT_NEST
        )
    except ValueError:
        return entry[1] in _FIELDS_THAT_NEST


def _lines(manifest: Manifest) -> Iterator[tuple[int, None, Any]]:
    for number, line in enumerate(manifest.lines(), 1):
        # Files joined by `cat` keep their byte-order marks.
        line = line.lstrip("\ufeff").strip()
        if not line or line.startswith(_REMARKS):
            continue
        try:
            value = parse(line)
        except ValueError as error:
            manifest.reject(number, _explain(error))
        else:
            yield number, None, value


def _document(manifest: Manifest) -> Iterator[tuple[int, str | None, Any]]:
    text = manifest.text()
    line, counted = 1, 0
    try:
        _check_depth(text)
        for position, key, value in _entries(text):
            line, counted = line + text.count("\n", counted, position), position
            yield line, key, value
    except CorpusError:
        raise
    except ValueError as error:
        line = getattr(error, "lineno", line)
        raise CorpusError(f"{manifest.path}, line {line}: {_explain(error)}") from error


def _entries(text: str) -> Iterator[tuple[int, str | None, Any]]:
    """The outer container's entries one by one: `json.loads` would hide a repeated key."""
    position = _skip(text, 0)
    keyed = text.startswith("{", position)
    if keyed and not _FIRST_ENTRY.match(text, position):
        # Indented records, one after another, as jq prints them.
        while position < len(text):
            value, end = _DECODER.raw_decode(text, position)
            yield position, None, value
            position = _skip(text, end)
        return
    closing = "}" if keyed else "]"
    position = _skip(text, position + 1)
    while not text.startswith(closing, position):
        start, key = position, None
        if keyed:
            _expect(text, position, '"')
            key, position = _DECODER.raw_decode(text, position)
            position = _expect(text, _skip(text, position), ":")
        value, position = _DECODER.raw_decode(text, position)
        yield start, key, value
        position = _skip(text, position)
        if not text.startswith(closing, position):
            position = _expect(text, position, ",")
    end = _skip(text, position + 1)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)


def _skip(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position


def _expect(text: str, position: int, mark: str) -> int:
    if not text.startswith(mark, position):
        raise json.JSONDecodeError(f"Expecting {mark!r}", text, position)
    return _skip(text, position + 1)


def _check_depth(text: str) -> None:
    if text.count("{") + text.count("[") <= MAX_JSON_DEPTH:
        return
    marks = re.sub(r"[^\[\]{}]+", "", _STRING.sub("", text)).encode()
    steps = np.frombuffer(marks.translate(bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")), np.int8)
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        raise ValueError(f"JSON nesting is deeper than the limit of {MAX_JSON_DEPTH} levels")


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"JSON nesting is deeper than the limit of {MAX_JSON_DEPTH} levels."
    if not isinstance(error, json.JSONDecodeError):
        return f"{error}. Check that this is the right file."
    if not error.doc[error.pos :].strip() or error.msg.startswith("Unterminated"):
        return f"the JSON breaks off ({error.msg}). The file may be cut short; write it again."
    found = shown(error.doc[max(0, error.pos - 15) : error.pos + 15])
    remedy = "Correct it there."
    if error.doc[: error.pos].rstrip().endswith(",") and error.doc[error.pos] in "}]":
        remedy = "Delete the trailing comma."
    elif "escape" in error.msg:
        remedy = "Write a backslash as \\\\ or, in a path, as /."
    return f"not valid JSON ({error.msg} at column {error.colno}, near {found}). {remedy}"
