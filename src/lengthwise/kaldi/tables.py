"""Reading and writing Kaldi's tables: archives (ark) and their lists of locations (scp)."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from lengthwise.errors import ConfigError
from lengthwise.kaldi.arrays import (
    BINARY_MARK,
    Array,
    as_array,
    encode_array,
    scan_array,
)
from lengthwise.kaldi.compressed import CompressedMatrix
from lengthwise.kaldi.files import File, PathLike, scanning, split_specifier, writing
from lengthwise.kaldi.locations import Archives, Location, scp_entries
from lengthwise.kaldi.scanner import Scanner, shown
from lengthwise.kaldi.short_matrices import ShortMatrices

Value = TypeVar("Value")
Items = Mapping[str, Value] | Iterable[tuple[str, Value]]

_KEY = re.compile(r"[^\x00-\x20\x7f]+")
_PLAIN_KEY = re.compile(rb"([!-~]+) ")


def read_ark(
    source: File, *, allow_commands: bool = False, text_dtype: DTypeLike = np.float32
) -> Iterator[tuple[str, Array]]:
    """Each key of an archive with its matrix, vector or int32 vector, in order.

    Binary or text, compressed and gzipped are all detected. Compressed matrices become float32.

    Args:
        source: A path, a byte stream, or a command that ends in `|`. `ark:` may precede it.
        allow_commands: Whether a command may run.
        text_dtype: The type of floats in text, which does not say.

    Yields:
        Pairs of a key and its array.

    Raises:
        KaldiFormatError: For damaged data. The message gives the key and the byte offset.
        CorpusError: If the source cannot be opened, or is a command that fails or is not allowed.
    """
    if is_scp(source):
        raise ConfigError(f"{source} is a list of locations, not an archive: use read_scp.")
    with scanning(without_specifier(source), allow_commands) as scanner:
        short = ShortMatrices(scanner)
        while (key := scan_key(scanner)) is not None:
            is_compressed = scanner.buffer.startswith(b"\0BCM ", scanner.at)
            yield key, scan_array(scanner, text_dtype)
            while is_compressed and (run := short.next()):
                yield from run


def read_scp(
    path: PathLike,
    *,
    root: PathLike | None = None,
    allow_commands: bool = False,
    text_dtype: DTypeLike = np.float32,
) -> Mapping[str, Array]:
    """The values that an scp file lists, as an ordered mapping that reads each on demand.

    Args:
        path: The scp file. `scp:` may precede it.
        root: Where relative paths start and commands run. By default paths are looked for from
            the file's folder, the working folder and the folders above the file.
        allow_commands: Whether entries that end in `|` may run.
        text_dtype: The type of floats in text, which does not say.

    Returns:
        A mapping from key to array, in the order of the file.

    Raises:
        CorpusError: For a bad line, which it names. A bad value raises when it is looked up.
    """
    name = split_specifier(path)[1]
    locations = {key: place for key, place, _ in scp_entries(name, root, allow_commands)}
    return _Table(name, locations, archives_for(name, root, allow_commands), text_dtype)


def read_array(
    location: PathLike, *, allow_commands: bool = False, text_dtype: DTypeLike = np.float32
) -> Array:
    """Read one value that has no key.

    Args:
        location: A file such as `cmvn.mat`, or a place in an archive such as `feats.ark:17[0:9]`.
        allow_commands: Whether a command may run.
        text_dtype: The type of floats in text, which does not say.

    Returns:
        The matrix, vector or int32 vector.

    Raises:
        KaldiFormatError: For damaged data, or a range that does not fit it.
    """
    return Archives(allow_commands).array(Location.parse(os.fspath(location)), None, text_dtype)


def write_array(target: File, value: Any, binary: bool = True) -> None:
    """Write one value with no key, as for `cmvn.mat` or a transform.

    Args:
        target: A path, gzipped if it ends in `.gz`, or a byte stream.
        value: A float matrix or vector, or an integer vector.
        binary: False for Kaldi's text form.

    Raises:
        ConfigError: If Kaldi cannot store a value of this type or shape.
    """
    with writing(target) as stream:
        stream.write(BINARY_MARK * binary + encode_array(as_array(value, "The value"), binary))


def write_ark(
    target: File,
    items: Items[Any],
    binary: bool = True,
    *,
    scp: PathLike | None = None,
    compress: bool = False,
) -> None:
    """Write an archive, one item at a time. Its files appear only once they are complete.

    Args:
        target: A path, gzipped if it ends in `.gz`, or a byte stream.
        items: A mapping or pairs, from keys to arrays or tensors: float matrices and vectors,
            double if they are float64, or integer vectors.
        binary: False for Kaldi's text form, which keeps seven digits.
        scp: Also write this scp file, with the archive's absolute path.
        compress: Whether matrices are compressed, lossily, as by `copy-feats --compress`.

    Raises:
        ConfigError: If a key has a space or, with `scp`, comes twice; or Kaldi cannot store a
            value.
    """

    def encode(key: str, value: Any) -> bytes:
        return encode_matrix(value, f"The value of {key!r}", binary, compress)

    write_table(target, items, binary, scp, encode)


def encode_matrix(value: Any, what: str, binary: bool, compress: bool) -> bytes:
    """A dense or compressed value. Text has no compressed form, so there it is expanded."""
    if not isinstance(value, CompressedMatrix):
        value = as_array(value, what)
        if not (compress and value.ndim == 2 and value.size):
            return encode_array(value, binary)
        try:
            value = CompressedMatrix.from_dense(value)
        except ConfigError as error:
            raise ConfigError(f"{what}: {error}") from None
    return value.to_bytes() if binary else encode_array(value.dense(), False)


def write_table(
    target: File,
    items: Items[Value],
    binary: bool,
    scp: PathLike | None,
    encode: Callable[[str, Value], bytes],
) -> None:
    """Write keys and encoded values, and where each starts."""
    archive = b"" if scp is None else _listed_name(target)
    seen: set[str] = set()
    with ExitStack() as stack:
        # The list is opened first, so that it appears after the archive it points into.
        listing = None if scp is None else stack.enter_context(writing(scp))
        stream, offset = stack.enter_context(writing(target)), 0
        for key, value in items.items() if isinstance(items, Mapping) else items:
            head, body = checked_token(key), BINARY_MARK * binary + encode(key, value)
            if listing is not None:
                if key in seen:
                    raise ConfigError(f"The key {key!r} comes twice, but an scp needs unique keys.")
                seen.add(key)
                listing.write(b"%b%b:%d\n" % (head, archive, offset + len(head)))
            stream.write(head + body)
            offset += len(head) + len(body)


def checked_token(name: str) -> bytes:
    """A key or a name, and the space after it."""
    if not isinstance(name, str) or not _KEY.fullmatch(name):
        raise ConfigError(f"{name!r} cannot be a key or name in Kaldi: use text with no spaces.")
    return name.encode() + b" "


def _listed_name(target: File) -> bytes:
    if not isinstance(target, str | os.PathLike) or os.fspath(target).endswith(".gz"):
        raise ConfigError(
            "An scp file points into a plain archive: give a path that does not end in .gz, "
            "and use compress=True to save space."
        )
    return os.fsencode(os.path.abspath(target))


def scan_key(scanner: Scanner) -> str | None:
    """Read the next key of an archive, or None at its end."""
    if plain := _PLAIN_KEY.match(scanner.buffer, scanner.at):
        scanner.at, scanner.key = plain.end(), plain[1].decode()
        return scanner.key
    previous, scanner.key = scanner.key, None
    if not scanner.skip_space():
        return None
    start = scanner.offset
    what = "a key" if previous is None else f"the key after {previous!r}"
    found = scanner.word(what)
    key = found.decode(errors="replace")
    if not _KEY.fullmatch(key) or "\ufffd" in key:
        if previous is None and found.startswith(BINARY_MARK):
            raise scanner.error("there is no key", start, "For a single value, use read_array.")
        raise scanner.error(f"expected {what} but found {shown(found)}", start)
    if scanner.buffer[scanner.at - 1] in b"\r\n":  # An empty list of integers ends with its key.
        scanner.at -= 1
    scanner.key = key
    return key


def is_scp(source: File) -> bool:
    """Whether `source` names an scp file."""
    if not isinstance(source, str | os.PathLike):
        return False
    kind, name = split_specifier(source)
    return kind == "scp" if kind else name.endswith((".scp", ".scp.gz"))


def without_specifier(source: Any) -> Any:
    """A name without its `ark:` or `scp:`, or a stream as it is."""
    return split_specifier(source)[1] if isinstance(source, str | os.PathLike) else source


def archives_for(scp: PathLike, root: PathLike | None, allow_commands: bool) -> Archives:
    """A reader for the entries of an scp file, whose commands run in `root` or beside it."""
    return Archives(allow_commands, Path(root or Path(scp).parent).absolute())


class _Table(Mapping[str, Array]):
    def __init__(
        self, name: str, locations: dict[str, Location], archives: Archives, text_dtype: DTypeLike
    ) -> None:
        self._name = name
        self._locations = locations
        self._archives = archives
        self._text_dtype = text_dtype

    def __getitem__(self, key: str) -> Array:
        return self._archives.array(self._locations[key], key, self._text_dtype)

    def __contains__(self, key: object) -> bool:
        return key in self._locations

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)

    def __repr__(self) -> str:
        return f"<{len(self)} values listed in {self._name}>"
