"""What a reader is given, and what it gives back."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import IO, Any, Literal, NamedTuple, TypeVar

import numpy as np

from lengthwise.data.io.files import Files, absolute, is_url
from lengthwise.data.io.text import TextReader
from lengthwise.data.readers.options import ReadOptions
from lengthwise.data.readers.report import ReadReport, shown
from lengthwise.errors import CorpusError
from lengthwise.kaldi.keyed import keyed_lines

_HEAD_BYTES = 512
# Keys that a reader may add to a row: the file and line that it came from, and a name from which
# an id can be made.
FILE, LINE, STEM = "/file", "/line", "/stem"
# The key that marks rows which point at features, and so need no audio.
FEATURES = "/features"
# The id of a row's recording, where the format has one; and the second of its first feature frame,
# NaN if that is not known.
RECORDING, FIRST_FRAME = "/recording", "/first_frame"
# Its channel in the recording, from 0. A recording may have a file for each, or only features.
CHANNEL = "/recording_channel"
# The end of the last stretch marked to be ignored that begins before the row ends, in seconds.
IGNORED_UNTIL = "/ignored_until"
HIDDEN = frozenset((FILE, STEM, FEATURES, RECORDING, FIRST_FRAME, CHANNEL, IGNORED_UNTIL))
# The ending of a column whose values are of mixed or nested types, each stored as JSON text.
JSON = "/json"

_PLACEHOLDER = re.compile(r"\$\{(\w+)\}|\$(\w+)|\{(\w+)\}")
_DRIVE = re.compile(r"[A-Za-z]:/")
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    b"BZh9": "compressed with bzip2. Decompress it; only gzip is read in place",
    b"\xfd7zXZ": "compressed with xz. Decompress it; only gzip is read in place",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Decompress it; only gzip is read in place",
    b"ARROW1": "an Arrow file. Write it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow stream. Give the folder that save_to_disk wrote, or the Dataset",
    b"\x80": "a pickle, which is never loaded. Export it as CSV or JSON Lines",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with git lfs pull",
}

T = TypeVar("T")


class Block(NamedTuple):
    """Many rows at once, by column: quicker than a dict for each.

    A column is a sequence or an Arrow array. The parts of an audio field's `Source` may be given
    as columns of their own: `wav/path`, `wav/byte_offset` and so on.
    """

    lines: Sequence[int] | np.ndarray
    columns: Mapping[str, Any]


Channels = Literal["exact", "loose"] | None
Items = Iterable[Mapping[str, Any] | Block]


class Table(NamedTuple):
    """A reader's rows, where it has more to say than the rows alone.

    Attributes:
        manifest: The file that they are from, with the root and options that apply to them.
        decimal_comma: Whether a comma in a number marks decimals, where the numbers do not tell.
        is_bare: Whether the rows are little more than file names, so that more is worth learning
            from those.
        measures: Whether segments are checked against their recordings now, not when decoded.
        channels: Set if the column `channel` is NIST's: A and B, or numbers from 1 unless there is
            a 0. Where it is "loose", a 1 in every row stands for the whole recording.
    """

    manifest: "Manifest"
    rows: Items
    decimal_comma: bool = False
    is_bare: bool = False
    measures: bool = False
    channels: Channels = None


@dataclass(frozen=True)
class Manifest:
    """A file or folder that holds a corpus, with the options and helpers for reading it."""

    path: str
    options: ReadOptions
    files: Files
    report: ReadReport
    decoder: TextReader
    _memo: dict[Any, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @cached_property
    def is_folder(self) -> bool:
        return self.files.is_folder(self.path)

    @cached_property
    def folder(self) -> str:
        return self.path if self.is_folder else posixpath.dirname(self.path)

    @cached_property
    def root(self) -> str:
        """Where relative audio paths start."""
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
            return stream.read(_HEAD_BYTES)

    @cached_property
    def head_text(self) -> str:
        """The first lines."""
        for magic, what in _NOT_TEXT.items():
            if self.head.startswith(magic):
                raise CorpusError(f"{self.path} is {what}.")
        if re.match(rb"\S+ (\0B|RIFF....WAVE|AUDIO[\1-\7])", self.head, re.DOTALL):
            raise CorpusError(
                f"{self.path} is a Kaldi archive. Give the data directory that lists it."
            )
        pieces = self.decoder.pieces(partial(self.open, self.path), self.path)
        return "" if self.is_folder else next(pieces, "")

    def at(self, path: str) -> "Manifest":
        """Another file that belongs to this corpus."""
        return replace(self, path=path, _memo={})

    def rooted(self, root: str) -> "Manifest":
        """The same file with another root, unless the user gave one."""
        return replace(self, options=replace(self.options, root=self.options.root or root))

    def once(self, function: Callable[["Manifest"], T]) -> T:
        """What `function` finds in this manifest, kept from detection for reading."""
        if function not in self._memo:
            self._memo[function] = function(self)
        return self._memo[function]

    def beside(self, *names: str) -> str | None:
        """The path of the first of `names` that exists in the folder."""
        paths = (f"{self.folder}/{name}" for name in names)
        return next((path for path in paths if self.files.exists(path)), None)

    def open(self, path: str) -> AbstractContextManager[IO[bytes]]:
        return self.files.open(path)

    def lines(self, path: str | None = None) -> Iterator[str]:
        """The lines of a text file, with their ends."""
        path = path or self.path
        return self.decoder.lines(partial(self.files.open, path, copy=True), path)

    def pieces(self) -> Iterator[str]:
        """The file's text a piece at a time, the first of which is `head_text`."""
        return self.decoder.pieces(partial(self.files.open, self.path, copy=True), self.path)

    def text(self, path: str | None = None) -> str:
        path = path or self.path
        return self.decoder.whole(partial(self.files.open, path, copy=True), path)

    def keyed(self, path: str) -> Iterator[tuple[int, str, str]]:
        """The number, key and value of each line of a table such as Kaldi's `text`."""
        return keyed_lines(self.lines(path), partial(self.report.reject, path))

    def quiet(self) -> "Manifest":
        """The same, for a trial reading: any fault is raised, and warnings are only collected."""
        options = replace(self.options, on_error="raise")
        return replace(self, options=options, report=ReadReport(options, is_quiet=True))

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
