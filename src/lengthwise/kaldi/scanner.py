"""Reading Kaldi's building blocks from a byte stream, with errors that say where."""

import io
import os
import re
import stat
import struct
import zlib
from collections.abc import Iterator
from math import prod
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from lengthwise.errors import ConfigError, CorpusError

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
_SIZED_INT = struct.Struct("<bi")
_WORD = re.compile(rb"\s*(\S+)\s")
_NOT_SPACE = re.compile(rb"\S")
_INTEGER = re.compile(rb"[-+]?[0-9]{1,10}")
_LONGEST_WORD = 4096
# Where the stream's size is unknown, memory grows with the bytes that really arrive.
_MOST_ON_TRUST = 1 << 20
_LARGE = 1 << 14
_HEADER = 128
_AFTER_SEEK = 4096
_DAMAGED = "The data is damaged or of another kind: write or copy it again."
STREAM_ERRORS = (OSError, EOFError, zlib.error)


class KaldiFormatError(CorpusError):
    """Bytes that are not what Kaldi writes. The message gives the file, key and byte offset."""


def sized_int(value: int) -> bytes:
    """An int32 as Kaldi writes it in binary."""
    return _SIZED_INT.pack(4, value)


def require_bytes(stream: object) -> None:
    """Refuse a text stream, as even Kaldi's text form is handled as bytes."""
    if isinstance(stream, io.TextIOBase):
        raise ConfigError(
            "Kaldi data needs a byte stream, in text form too: open the file with 'rb' or 'wb', "
            "or use io.BytesIO."
        )


class Scanner:
    """A cursor on a byte stream.

    With `ahead=0` it takes no byte beyond what it parses, so the caller can go on with the stream.
    """

    def __init__(self, stream: IO[bytes], name: str | None = None, ahead: int = 0) -> None:
        require_bytes(stream)
        self.name = name or str(getattr(stream, "name", "") or "the stream")
        self.key: str | None = None
        self.buffer = b""
        self.at = 0
        self._stream = stream
        self._ahead = ahead
        self._size = _size_of(stream)
        self._taken = _position_of(stream)

    @property
    def offset(self) -> int:
        """The position in the stream of the next byte."""
        return self._taken - len(self.buffer) + self.at

    def error(
        self, problem: str, offset: int | None = None, remedy: str = _DAMAGED
    ) -> KaldiFormatError:
        """An error about the bytes at `offset`, by default the next ones."""
        key = "" if self.key is None else f", key {self.key!r}"
        place = self.offset if offset is None else offset
        return KaldiFormatError(f"{self.name}{key}, byte offset {place}: {problem}. {remedy}")

    def truncated(self, what: str) -> KaldiFormatError:
        """An error about data that ends too early."""
        return self.error(
            f"the data ends inside {what}", remedy="It is truncated: write or copy it again."
        )

    def seek(self, offset: int) -> None:
        """Go to a position in a seekable stream."""
        if 0 <= (place := offset - self._taken + len(self.buffer)) <= len(self.buffer):
            self.at = place
            return
        if self._size is not None and offset > self._size:
            self._size = _size_of(self._stream)
            if offset > (self._size or 0):
                raise self.error(f"the file has only {self._size} bytes", offset)
        try:
            self._stream.seek(offset)
        except (*STREAM_ERRORS, OverflowError, ValueError) as error:
            raise self.error(f"cannot go to this offset ({error})", offset) from None
        self.buffer, self.at, self._taken = b"", 0, offset
        self.buffer = self._read(_AFTER_SEEK, 0)
        self._taken += len(self.buffer)

    def skip(self, count: int) -> None:
        """Pass over bytes that `require` has vouched for."""
        if self._size is None or count <= len(self.buffer) - self.at:
            self.take(count, "a matrix")
        else:
            self.seek(self.offset + count)

    def fill(self, count: int) -> int:
        """Try to hold `count` unread bytes in the buffer. Returns how many it holds."""
        held = len(self.buffer) - self.at
        if held >= count:
            return held
        parts = [self.buffer[self.at :]] if held else []
        while held < count and (part := self._read(count - held, self._ahead)):
            parts.append(part)
            held += len(part)
        self._taken += held - (len(self.buffer) - self.at)
        self.buffer, self.at = b"".join(parts), 0
        return held

    def _read(self, missing: int, ahead: int) -> bytes:
        try:
            return self._stream.read(min(max(missing, ahead), _MOST_ON_TRUST))
        except STREAM_ERRORS as error:
            raise self.error(f"reading failed ({error})") from None

    def peek(self, count: int) -> bytes:
        """Up to `count` bytes, which stay unread."""
        self.fill(count)
        return self.buffer[self.at : self.at + count]

    def take(self, count: int, what: str) -> bytes:
        """Exactly `count` bytes."""
        if self.fill(count) < count:
            raise self.truncated(what)
        self.at += count
        return self.buffer[self.at - count : self.at]

    def require(self, count: int, what: str) -> None:
        """Check, before anything is allocated, that `count` more bytes can be there."""
        if self._size is not None and count > self._size - self.offset:
            raise self.error(
                f"{what} needs {count} bytes, but only {self._size - self.offset} are left",
                remedy="The data is truncated or the size is damaged: write or copy it again.",
            )

    def array(self, dtype: np.dtype[Any], shape: tuple[int, ...], what: str) -> NDArray[Any]:
        """A new, writable array of the next bytes."""
        count = dtype.itemsize * prod(shape)
        held = len(self.buffer) - self.at
        if count > held:
            if self._size is not None:
                if count > self._size - self._taken + held:
                    self.require(count, f"{what} of shape {shape}")
                if self._ahead and count > _LARGE:
                    return np.ndarray(shape, dtype, self._read_directly(count, held, what))
            if self.fill(count) < count:
                raise self.truncated(f"{what} of shape {shape}")
        self.at += count
        return np.ndarray(shape, dtype, self.buffer, self.at - count).copy()

    def _read_directly(self, count: int, held: int, what: str) -> NDArray[np.uint8]:
        """Fill new memory with no copy between. The same call fetches the next header."""
        block = np.empty(count + _HEADER, np.uint8)
        target = block.data
        target[:held] = self.buffer[self.at :]
        self.buffer, self.at = b"", 0
        while held < count:
            arrived = self._stream.readinto(target[held:])  # type: ignore[attr-defined]
            if not arrived:
                raise self.truncated(what)
            held += arrived
            self._taken += arrived
        self.buffer = target[count:held].tobytes()
        return block

    def skip_space(self) -> bool:
        """Move to the next byte that is not white space. Returns whether there is one."""
        while not (found := _NOT_SPACE.search(self.buffer, self.at)):
            self.at = len(self.buffer)
            if not self.fill(1):
                return False
        self.at = found.start()
        return True

    def word(self, what: str) -> bytes:
        """The next run of bytes between white space, and the one space after it."""
        while not (found := _WORD.match(self.buffer, self.at, self.at + _LONGEST_WORD)):
            if not self.skip_space():
                raise self.truncated(what)
            if found := _WORD.match(self.buffer, self.at, self.at + _LONGEST_WORD):
                break
            held = len(self.buffer) - self.at
            if held >= _LONGEST_WORD:
                raise self.error(f"expected {what} but found {shown(self.peek(held))}")
            if self.fill(held + 1) == held:
                raise self.truncated(what)
        self.at = found.end()
        return found[1]

    def until(self, end: bytes, what: str) -> bytes:
        """The bytes before the next `end`, a single byte, which is passed too."""
        parts = []
        while (stop := self.buffer.find(end, self.at)) < 0:
            parts.append(self.buffer[self.at :])
            self.at = len(self.buffer)
            if not self.fill(1):
                raise self.truncated(what)
        parts.append(self.buffer[self.at : stop])
        self.at = stop + 1
        return b"".join(parts)

    def lines(self) -> Iterator[bytes]:
        """The remaining lines. The last one need not end in a newline."""
        while self.fill(1):
            whole, newline, _ = self.buffer[self.at :].rpartition(b"\n")
            held = len(self.buffer) - self.at
            if newline:
                self.at += len(whole) + 1
                yield from whole.split(b"\n")
            elif self.fill(2 * held) == held:
                yield self.take(held, "a line")

    def expect(self, token: bytes) -> None:
        """Read a token that must be this one."""
        start = self.offset
        if (found := self.word(f"the token {token.decode()}")) != token:
            raise self.error(f"expected the token {token.decode()} but found {shown(found)}", start)

    def integer(self, binary: bool, what: str) -> int:
        """An int32."""
        if not binary:
            start = self.offset
            return self.parsed_integer(self.word(what), what, start)
        width, value = _SIZED_INT.unpack(self.take(_SIZED_INT.size, what))
        if width != 4:
            raise self.error(
                f"expected the byte 4 before {what} but found the byte {width & 255}",
                self.offset - _SIZED_INT.size,
            )
        return value

    def parsed_integer(self, word: bytes, what: str, start: int) -> int:
        """The int32 that a word spells."""
        if not (_INTEGER.fullmatch(word) and INT32_MIN <= int(word) <= INT32_MAX):
            raise self.error(f"expected {what}, a 32-bit integer, but found {shown(word)}", start)
        return int(word)

    def size(self, binary: bool, what: str) -> int:
        """An int32 that cannot be negative."""
        start = self.offset
        if (value := self.integer(binary, what)) < 0:
            raise self.error(f"{what} is negative ({value})", start)
        return value


def shown(found: bytes) -> str:
    """A few bytes, fit for a message."""
    return repr(found[:24])[1:] + ("..." if len(found) > 24 else "")


def _position_of(stream: IO[bytes]) -> int:
    try:
        return stream.tell()
    except (OSError, AttributeError):
        return 0


def _size_of(stream: IO[bytes]) -> int | None:
    if isinstance(stream, io.BytesIO):
        position = stream.tell()
        size = stream.seek(0, os.SEEK_END)
        stream.seek(position)
        return size
    if isinstance(getattr(stream, "raw", stream), io.FileIO):
        status = os.fstat(stream.fileno())
        return status.st_size if stat.S_ISREG(status.st_mode) else None
    return None
