"""What a reader is given, and what it gives back."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np

from lengthwise.data.readers.files import Files, absolute, is_url
from lengthwise.data.readers.report import Report, shown
from lengthwise.data.readers.text import declared_encoding, open_text
from lengthwise.errors import CorpusError

HEAD_BYTES = 2**17
# Keys that a reader may add to a row: the file and line that it came from, and a name from which
# an id can be made.
FILE, LINE, STEM = "/file", "/line", "/stem"
# The key that marks rows which point at features, and so need no audio.
FEATURES = "/features"

_PLACEHOLDER = re.compile(r"\$\{(\w+)\}|\$(\w+)|\{(\w+)\}")
_DRIVE = re.compile(r"[A-Za-z]:/")


class Block(NamedTuple):
    """Many rows at once, by column: quicker than a dict for each.

    A column is a sequence or an Arrow array. The parts of an audio field's `Source` may be given
    as columns of their own: `wav/path`, `wav/byte_offset` and so on.
    """

    lines: Sequence[int] | np.ndarray
    columns: Mapping[str, Any]


class Manifest:
    """A file or folder that holds a corpus, with the options and helpers for reading it."""

    def __init__(self, path: str, files: Files, report: Report) -> None:
        self.path, self.files, self.report = path, files, report
        self.options = report.options
        self.name = posixpath.basename(path)
        # Spreadsheets that separate cells by semicolons do so because the comma is their decimal.
        self.decimal_comma = False

    @cached_property
    def is_folder(self) -> bool:
        return self.files.is_folder(self.path)

    @cached_property
    def folder(self) -> str:
        return self.path if self.is_folder else posixpath.dirname(self.path)

    @cached_property
    def root(self) -> str:
        """Where relative audio paths start. A reader may move it."""
        return absolute(self.options.root) if self.options.root else self.folder

    @cached_property
    def listing(self) -> list[str]:
        """The files under a folder, or the file itself."""
        return self.files.walk(self.path) if self.is_folder else [self.path]

    @cached_property
    def head(self) -> bytes:
        """The first bytes, by which a format is recognised; none for a folder."""
        if self.is_folder:
            return b""
        with self.open(self.path) as stream:
            return stream.read(HEAD_BYTES)

    @cached_property
    def head_text(self) -> str:
        text = self.head.decode(declared_encoding(self.head, self.options.encoding), "replace")
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def at(self, path: str) -> "Manifest":
        """Another file that belongs to this corpus."""
        return Manifest(path, self.files, self.report)

    def beside(self, *names: str) -> str | None:
        """The path of the first of `names` that exists in the folder."""
        paths = (f"{self.folder}/{name}" for name in names)
        return next((path for path in paths if self.files.exists(path)), None)

    def open(self, path: str) -> AbstractContextManager[IO[bytes]]:
        return self.files.open(path)

    def lines(self, path: str | None = None, *, whole: bool = False) -> Iterator[str]:
        """The lines of a text file, with their ends, or with `whole` its text in one piece."""
        path, encoding = path or self.path, self.options.encoding
        with self.files.open(path, copy=True) as stream:
            text = open_text(stream, path, encoding, whole=whole, warn=self.report.warn)
            yield from [text.read()] if whole else text

    def text(self, path: str | None = None) -> str:
        return "".join(self.lines(path, whole=True))

    def reject(self, line: int | None, why: str, utterance: str | None = None) -> None:
        """Raise for one bad utterance or, if bad ones are skipped, record it and return."""
        self.report.reject(self.path, line, utterance, why)

    def resolve(self, path: str) -> str:
        """The absolute path or URL of an audio file or folder, as a manifest names it."""
        path = path.replace("\\", "/").removeprefix("file://")
        if "$" in path or "{" in path:
            path = _PLACEHOLDER.sub(self._fill, path)
        for old, new in self.options.replacements.items():
            prefix = old.replace("\\", "/").rstrip("/") + "/"
            if not old.isidentifier() and path.startswith(prefix):
                path = f"{absolute(new)}/{path[len(prefix) :]}"
                break
        if path.startswith("~/"):
            path = os.path.expanduser(path)
        if _DRIVE.match(path) and os.name != "nt":
            raise CorpusError(
                f"{self.path} has Windows paths such as {shown(path)}. Say where they are on this "
                f"machine with the option replacements: {{'{path[:2]}': /path/to/drive}}."
            )
        if is_url(path) or path.startswith("/") or _DRIVE.match(path):
            return path
        return f"{self.root}/{path.removeprefix('./')}"

    def _fill(self, match: re.Match[str]) -> str:
        name = match[match.lastindex or 0]
        if name in self.options.replacements:
            value = self.options.replacements[name]
            return os.fspath(value) if match.start() else absolute(value)
        if match.start():
            return match[0]
        if name in ("data_root", "data_folder"):
            return self.root
        raise CorpusError(
            f"{self.path} has paths that start with the placeholder {shown(match[0])}. Give its "
            f"value with the option replacements: {{{name}: /path}}."
        )
