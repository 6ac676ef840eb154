"""Bytes to text: the one place that decides a file's encoding."""

import io
import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import IO

from lengthwise.data.io.limits import MAX_DOCUMENT_BYTES, MAX_LINE_BYTES
from lengthwise.errors import CorpusError

Opener = Callable[[], AbstractContextManager[IO[bytes]]]

_PIECE_CHARACTERS = 2**17
_MOST_WARNINGS = 3


class ReadAgain(Exception):
    """A file turned out to be Windows-1252 after some of it was handed out as UTF-8."""


class TextReader:
    """Decodes by the byte-order mark, or else `encoding`, or else as UTF-8, UTF-16 or cp1252."""

    def __init__(self, encoding: str | None, warn: Callable[[str], None] = warnings.warn) -> None:
        self._encoding, self._warn = encoding, warn
        # Where each file that is not UTF-8 first showed it, until that has been said.
        self._not_utf8: dict[str, str] = {}

    def pieces(self, opener: Opener, name: str) -> Iterator[str]:
        """The text in runs of whole lines, which end in `\\n` unless they are over the limit."""
        with opener() as stream:
            encoding: str = json.detect_encoding(stream.read(4))
            if encoding not in ("utf-8-sig", "utf-16", "utf-32"):
                encoding = "cp1252" if name in self._not_utf8 else self._encoding or encoding
            stream.seek(0)
            text, has_begun = io.TextIOWrapper(stream, encoding), False
            try:
                while piece := text.read(_PIECE_CHARACTERS) + text.readline(MAX_LINE_BYTES):
                    self._warn_once(name)
                    yield piece
                    has_begun = True
                return
            except UnicodeError as error:
                self._fall_back(name, encoding, _locate(stream, error))
        if has_begun:
            raise ReadAgain
        yield from self.pieces(opener, name)

    def _fall_back(self, name: str, encoding: str, fault: str) -> None:
        if self._encoding or encoding != "utf-8":
            tried = "UTF-8, UTF-16 or Windows-1252" if name in self._not_utf8 else encoding
            raise CorpusError(
                f"{name} is not {tried} text ({fault}). If it is whole, save it as UTF-8 or set "
                "the `encoding` option to what it was saved as."
            )
        self._not_utf8[name] = fault if len(self._not_utf8) < _MOST_WARNINGS else ""

    def _warn_once(self, name: str) -> None:
        if fault := self._not_utf8.get(name):
            self._not_utf8[name] = ""
            self._warn(
                f"{name} is not UTF-8 or UTF-16 ({fault}), so it and any like it are read as "
                "Windows-1252. If letters come out wrong, save it as UTF-8 or set `encoding`."
            )

    def lines(self, opener: Opener, name: str) -> Iterator[str]:
        """The lines, with their ends."""
        count = 0
        for piece in self.pieces(opener, name):
            lines = io.StringIO(piece).readlines()
            count += len(lines)
            if len(lines[-1]) >= MAX_LINE_BYTES:
                raise CorpusError(
                    f"{name}, line {count}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB. A "
                    "manifest has one utterance a line; check that this is the right file."
                )
            yield from lines

    def whole(self, opener: Opener, name: str) -> str:
        """All the text of a file that cannot be parsed line by line."""
        pieces, size = [], 0
        try:
            for piece in self.pieces(opener, name):
                pieces.append(piece)
                if (size := size + len(piece)) > MAX_DOCUMENT_BYTES:
                    raise CorpusError(
                        f"{name} is over the limit of {MAX_DOCUMENT_BYTES >> 30} GiB for a file "
                        "that must be parsed whole. Write it as JSON Lines or CSV."
                    )
        except ReadAgain:
            return self.whole(opener, name)
        return "".join(pieces)


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    """The text of a small local file."""
    return TextReader(encoding).whole(lambda: open(path, "rb"), os.fspath(path))


def _locate(stream: IO[bytes], error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    offset = stream.tell() - len(error.object) + error.start
    stream.seek(0)
    ends = sum(stream.read(min(left, 2**20)).count(b"\n") for left in range(offset, 0, -(2**20)))
    return f"byte 0x{error.object[error.start]:02x} in line {ends + 1}"
