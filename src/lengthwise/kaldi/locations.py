"""The places that an scp file names, and reading from them."""

from __future__ import annotations

import os
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from lengthwise.errors import CorpusError
from lengthwise.kaldi.arrays import Array, scan_array, scan_rows, scan_shape
from lengthwise.kaldi.files import PathLike, is_command, refuse_command, scanning
from lengthwise.kaldi.keyed import keyed_lines
from lengthwise.kaldi.scanner import Scanner

_RANGE = re.compile(r"([0-9]{1,10}):([0-9]{1,10})")
# Kaldi lets a range of rows run this far past the end, for times rounded to frames.
_ROWS_OF_SLACK = 3
_MOST_OPEN = 64

T = TypeVar("T")


class Location(NamedTuple):
    """`file:offset[rows,columns]`, where the offset and the range are optional."""

    source: str
    offset: int = 0
    part: str | None = None

    @classmethod
    def parse(cls, text: str) -> Location:
        return cls(*_split(text))

    def __str__(self) -> str:
        return f"{self.source}:{self.offset}" + ("" if self.part is None else f"[{self.part}]")


def _split(text: str) -> tuple[str, int, str | None]:
    part = None
    if text[-1:] == "]" and "[" in text:
        text, _, part = text[:-1].rpartition("[")
    source, colon, offset = text.rpartition(":")
    if colon and offset.isdecimal() and len(offset) <= 20:
        return source, int(offset), part
    return text, 0, part


# One line of an scp file: its key, its location and its number.
Entry = tuple[str, Location, int]


def table_lines(path: PathLike) -> Iterator[tuple[int, str, str]]:
    """The number, key and value of each line of a file such as feats.scp or utt2spk."""

    def refuse(line: int, key: str, why: str) -> None:
        raise CorpusError(f"{path}, line {line}: {why}")

    with scanning(path) as scanner:
        lines = (line.decode(errors="replace") for line in scanner.lines())
        for number, key, value in keyed_lines(lines, refuse):
            if "\0" in key + value or "\ufffd" in key + value:
                refuse(number, key, "it is not UTF-8 text. For an archive, use read_ark.")
            if not value:
                refuse(number, key, f"nothing follows the key {key!r}. Complete it.")
            yield number, key, value


def scp_entries(path: PathLike, root: PathLike | None, allow_commands: bool) -> Iterator[Entry]:
    """The lines of an scp file, with absolute paths.

    Without `root`, a relative path is looked for from the file's folder, the working folder
    (as in Kaldi) and the folders above the file (for a recipe's `data/train`).
    """
    folder = Path(os.path.abspath(path)).parent
    bases = [Path(root).absolute()] if root else [folder, Path.cwd(), *folder.parents]

    @cache
    def found(name: str) -> str:
        if is_command(name):
            return name
        return str(
            next((base / name for base in bases if os.path.exists(base / name)), bases[0] / name)
        )

    for line, key, text in table_lines(path):
        source, offset, part = _split(text)
        if not allow_commands and "|" in source and is_command(source):
            raise refuse_command(source, f"{path}, line {line}, key {key!r},")
        yield key, Location(found(source), offset, part), line


class Archives:
    """Reads from locations, keeping a few files open. Safe under threads, fork and pickle."""

    def __init__(self, allow_commands: bool = False, cwd: PathLike | None = None) -> None:
        self._options = (allow_commands, cwd)
        self._start()

    def _start(self) -> None:
        self._open: OrderedDict[str, tuple[Scanner, ExitStack]] = OrderedDict()
        self._process = os.getpid()
        self._lock = RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._options

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        """Close the files. They open again when they are needed."""
        while self._open:
            self._open.popitem()[1][1].close()

    def read(self, location: Location, key: str | None, scan: Callable[..., T], *args: Any) -> T:
        """Call `scan(scanner, *args)` at the start of a value."""
        if self._process != os.getpid():  # A forked worker must not move its parent's position.
            self.close()
            self._start()
        source = location.source
        with self._lock:
            scanner = (self._open.get(source) or self._opened(source, key))[0]
            try:
                scanner.key = key
                scanner.seek(location.offset)
                return scan(scanner, *args)
            finally:
                if "|" in source and is_command(source):
                    self._open.pop(source)[1].close()

    def _opened(self, source: str, key: str | None) -> tuple[Scanner, ExitStack]:
        if len(self._open) >= _MOST_OPEN:
            self._open.popitem(last=False)[1][1].close()
        stack = ExitStack()
        try:
            self._open[source] = stack.enter_context(scanning(source, *self._options)), stack
        except CorpusError as error:
            raise CorpusError(f"Key {key!r}: {error}" if key else str(error)) from None
        return self._open[source]

    def array(
        self, location: Location, key: str | None, text_dtype: DTypeLike = np.float32
    ) -> Array:
        """The value at a location, cut to its range."""
        if location.part is None:
            return self.read(location, key, scan_array, text_dtype)
        return self.read(location, key, _scan_part, location, text_dtype)

    def shape(self, location: Location, key: str | None) -> tuple[int, ...]:
        """The shape that `array` gives, from the header where there is one."""
        return tuple(part.stop - part.start for part in self.read(location, key, _slices, location))


def _scan_part(scanner: Scanner, location: Location, text_dtype: DTypeLike) -> Array:
    rows, *columns = _slices(scanner, location)
    scanner.seek(location.offset)
    return scan_rows(scanner, rows, text_dtype)[(slice(None), *columns)].copy()


def _slices(scanner: Scanner, location: Location) -> list[slice]:
    shape = scan_shape(scanner)
    texts = [] if location.part is None else location.part.split(",")
    parts = [slice(0, size) for size in shape]
    for axis, text in enumerate(texts):
        if text == ":" and axis < len(shape):
            continue
        ends = _RANGE.fullmatch(text)
        first, last = map(int, ends.groups()) if ends else (1, 0)
        size = shape[axis] if axis < len(shape) else 0
        if not (first <= last < size + _ROWS_OF_SLACK * (axis == 0) and first < size):
            raise scanner.error(
                f"the range [{location.part}] does not fit a value of shape {shape}",
                location.offset,
                "Write [first:last] or [first:last,first:last], counted from 0, ends included.",
            )
        parts[axis] = slice(first, min(last + 1, size))
    return parts
