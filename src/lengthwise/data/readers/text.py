"""Bytes to text: the one place that decides a file's encoding."""

import codecs
import io
import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import IO

from lengthwise.data.readers.limits import MAX_DOCUMENT_BYTES, MAX_LINE_BYTES
from lengthwise.errors import CorpusError

_BLOCK_BYTES = 2**20


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    """The text of a small local file, decoded as `open_text` does."""
    stream = io.BytesIO(Path(path).read_bytes())
    return open_text(stream, os.fspath(path), encoding, whole=True).read()


def open_text(
    stream: IO[bytes],
    name: str,
    encoding: str | None,
    *,
    whole: bool = False,
    warn: Callable[[str], None] = warnings.warn,
) -> IO[str]:
    """Check a seekable stream, then open it as text with every kind of line end turned into `\\n`.

    Without `encoding` it is UTF-8 or UTF-16, or else Windows-1252 with a warning. A file that will
    be read `whole` has a limit on its size, any other on the length of a line.
    """
    chosen = declared_encoding(stream.read(4), encoding)
    fault = _first_fault(stream, name, chosen, whole)
    if fault and encoding is None and chosen == "utf-8":
        if _first_fault(stream, name, "cp1252", whole) is None:
            warn(
                f"{name} is not UTF-8 or UTF-16 ({fault}), so it is read as Windows-1252. If its "
                "letters come out wrong, save it as UTF-8 or set the `encoding` option."
            )
            chosen, fault = "cp1252", None
        else:
            chosen = "UTF-8, UTF-16 or Windows-1252"
    if fault:
        raise CorpusError(
            f"{name} is not {chosen} text ({fault}). If it is whole, save it as UTF-8 or set the "
            "`encoding` option to what it was saved as."
        )
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding=chosen)


def declared_encoding(start: bytes, encoding: str | None) -> str:
    """The encoding that a byte-order mark, the option, or the zero bytes of UTF-16 declare."""
    detected = json.detect_encoding(start[:4])
    has_mark = detected in ("utf-8-sig", "utf-16", "utf-32")
    return detected if has_mark or encoding is None else encoding


def _first_fault(stream: IO[bytes], name: str, encoding: str, whole: bool) -> str | None:
    """Where the stream first fails to decode, if it does. Raises when it passes a limit."""
    stream.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)()
    line, size, unbroken = 1, 0, 0
    while True:
        block = stream.read(_BLOCK_BYTES)
        try:
            decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            return f"byte 0x{error.object[error.start]:02x} in line {line}"
        except UnicodeError as error:
            return str(error)
        if not block:
            return None
        size += len(block)
        line += block.count(b"\n")
        last_break = max(block.rfind(b"\n"), block.rfind(b"\r"))
        unbroken = unbroken + len(block) if last_break < 0 else len(block) - last_break - 1
        if whole and size > MAX_DOCUMENT_BYTES:
            raise CorpusError(
                f"{name} is over the limit of {MAX_DOCUMENT_BYTES >> 30} GiB for a file that must "
                "be parsed whole. Write it as JSON Lines or CSV, which have no such limit."
            )
        if not whole and unbroken > MAX_LINE_BYTES:
            raise CorpusError(
                f"{name}, line {line}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB. A "
                "manifest has one utterance a line; check that this is the right file."
            )
