"""The places that an scp file names, and reading from them."""

from __future__ import annotations

import os
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from lengthwise.errors import CorpusError
from lengthwise.kaldi.arrays import Array, scan_array, scan_rows, scan_shape
from lengthwise.kaldi.files import PathLike, is_command, refuse_command, scanning
from lengthwise.kaldi.scanner import Scanner

_LOCATION = re.compile(r"(.*?)(?::([0-9]{1,20}))?(?:\[([^\[\]]*)\])?", re.DOTALL)
_RANGE = re.compile(r"([0-9]{1,10}):([0-9]{1,10})")
# Kaldi lets a range of rows run this far past the end, for times rounded to frames.
_ROWS_OF_SLACK = 3
_MOST_OPEN = 32


class Location(NamedTuple):
    """`file:offset[rows,columns]`, where the offset and the range are optional."""

    source: str
    offset: int = 0
    part: str | None = None

    @classmethod
    def parse(cls, text: str) -> Location:
        source, offset, part = _LOCATION.fullmatch(text).groups()  # type: ignore[union-attr]
        return cls(source, int(offset or 0), part)

    def __str__(self) -> str:
        return f"{self.source}:{self.offset}" + ("" if self.part is None else f"[{self.part}]")


class Entry(NamedTuple):
    """One line of an scp file."""

    key: str
    location: Location
    line: int


def keyed_lines(path: PathLike) -> Iterator[tuple[str, str, int]]:
    """The key, the rest and the number of each line of a file such as feats.scp or utt2spk."""
    seen: dict[str, int] = {}
    with scanning(path) as scanner:
        number = 0
        while scanner.fill(1):
            number += 1
            where = f"{path}, line {number}"
            try:
                fields = scanner.line().decode("utf-8").removeprefix("\ufeff").split(None, 1)
            except UnicodeDecodeError:
                fields = ["\0", ""]
            if not fields:
                continue
            if "\0" in "".join(fields):
                raise CorpusError(f"{where} is not UTF-8 text. For an archive, use read_ark.")
            if len(fields) == 1:
                raise CorpusError(f"{where}: nothing follows the key {fields[0]!r}. Complete it.")
            if (first := seen.setdefault(fields[0], number)) != number:
                raise CorpusError(
                    f"{where}: the key {fields[0]!r} is also on line {first}. Keys must be unique."
                )
            yield fields[0], fields[1].strip(), number


def scp_entries(path: PathLike, root: PathLike | None, allow_commands: bool) -> Iterator[Entry]:
    """The lines of an scp file, with absolute paths.

    Without `root`, a relative path is looked for from the file's folder, the working folder
    (as in Kaldi) and the folders above the file (for a recipe's `data/train`).
    """
    folder = Path(os.path.abspath(path)).parent
    bases = [Path(root).absolute()] if root else [folder, Path.cwd(), *folder.parents]

    @cache
    def found(name: str) -> str:
        return str(
            next((base / name for base in bases if os.path.exists(base / name)), bases[0] / name)
        )

    for key, text, line in keyed_lines(path):
        source, offset, part = Location.parse(text)
        if not is_command(source):
            source = found(source)
        elif not allow_commands:
            raise refuse_command(source, f"{path}, line {line}, key {key!r},")
        yield Entry(key, Location(source, offset, part), line)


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

    @contextmanager
    def at(self, location: Location, key: str | None) -> Iterator[Scanner]:
        """A scanner at the start of a value."""
        if self._process != os.getpid():  # A forked worker must not move its parent's position.
            self.close()
            self._start()
        with self._lock, ExitStack() as stack:
            try:
                scanner = stack.enter_context(self._scanner(location.source))
            except CorpusError as error:
                raise CorpusError(f"Key {key!r}: {error}" if key else str(error)) from None
            scanner.key = key
            scanner.seek(location.offset)
            yield scanner

    def _scanner(self, source: str) -> AbstractContextManager[Scanner]:
        if is_command(source):
            return scanning(source, *self._options)
        if source not in self._open:
            stack = ExitStack()
            self._open[source] = stack.enter_context(scanning(source)), stack
            if len(self._open) > _MOST_OPEN:
                self._open.popitem(last=False)[1][1].close()
        self._open.move_to_end(source)
        return nullcontext(self._open[source][0])

    def array(
        self, location: Location, key: str | None, text_dtype: DTypeLike = np.float32
    ) -> Array:
        """The value at a location, cut to its range."""
        with self.at(location, key) as scanner:
            if location.part is None:
                return scan_array(scanner, text_dtype)
            rows, *columns = _slices(scanner, location, scan_shape(scanner))
            scanner.seek(location.offset)
            return scan_rows(scanner, rows, text_dtype)[(slice(None), *columns)].copy()

    def shape(self, location: Location, key: str | None) -> tuple[int, ...]:
        """The shape that `array` gives, from the header where there is one."""
        with self.at(location, key) as scanner:
            shape = scan_shape(scanner)
            parts = _slices(scanner, location, shape)
        return tuple(part.stop - part.start for part in parts)


def _slices(scanner: Scanner, location: Location, shape: tuple[int, ...]) -> list[slice]:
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
