"""Opening what Kaldi names: files, gzipped files and commands."""

import gzip
import io
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

from lengthwise.errors import ConfigError, CorpusError
from lengthwise.kaldi.scanner import Scanner, require_bytes
from lengthwise.writing import replacing

PathLike = str | os.PathLike[str]
File = PathLike | IO[bytes]

_SPECIFIER = re.compile(r"(ark|scp)(,[a-z]{1,3})*:")
_GZIP_MARK = b"\x1f\x8b"
_AHEAD = 1 << 16


def split_specifier(name: PathLike) -> tuple[str | None, str]:
    """`ark,t:x` as `("ark", "x")`; a plain name has no kind."""
    name = os.fspath(name)
    found = _SPECIFIER.match(name)
    return (found[1], name[found.end() :]) if found else (None, name)


def is_command(name: str) -> bool:
    """Whether Kaldi would run `name` and read its output."""
    return name.rstrip().endswith("|")


def refuse_command(command: str, where: str) -> CorpusError:
    """The error for a command that the user has not allowed."""
    return CorpusError(
        f"{where} is a command, {command.strip()!r}, and commands are not run by default. "
        "If you trust it, set allow_commands: true."
    )


@contextmanager
def scanning(
    source: File, allow_commands: bool = False, cwd: PathLike | None = None
) -> Iterator[Scanner]:
    """A scanner on a stream, a file (gzipped or not) or the output of a command."""
    if not isinstance(source, str | os.PathLike):
        yield Scanner(source, ahead=_AHEAD)
        return
    name = os.fspath(source)
    if is_command(name) and not allow_commands:
        raise refuse_command(name, "The source")
    with ExitStack() as stack:
        stream = stack.enter_context(_output_of(name, cwd) if is_command(name) else _open(name))
        if stream.seekable():
            first = stream.read(2)
            stream.seek(0)
        else:
            stream = io.BufferedReader(cast(io.RawIOBase, stream))
            first = stream.peek(2)[:2]
        if first == _GZIP_MARK:
            stream = cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=stream, mode="rb")))
        yield Scanner(stream, name, _AHEAD)


def _open(path: str) -> IO[bytes]:
    try:
        return open(path, "rb", buffering=0)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CorpusError(f"Cannot open {path!r}: {reason}. Check the path.") from None


@contextmanager
def _output_of(command: str, cwd: PathLike | None) -> Iterator[IO[bytes]]:
    """The output is complete before it is read, so a command that fails yields nothing."""
    with tempfile.TemporaryFile() as output:
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command.rstrip()[:-1]],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            cwd=cwd,
        )
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()[-400:]
            raise CorpusError(
                f"The command {command!r}, run in {cwd or Path.cwd()}, failed with status "
                f"{done.returncode}: {said or 'no message'}. Check PATH and the root option."
            )
        output.seek(0)
        yield output


@contextmanager
def writing(target: File) -> Iterator[IO[bytes]]:
    """A stream to write to. A file appears, or is replaced, only once it is complete."""
    if not isinstance(target, str | os.PathLike):
        require_bytes(target)
        yield target
        return
    if os.fspath(target).lstrip().startswith("|") or _SPECIFIER.match(os.fspath(target)):
        raise ConfigError(f"Give a plain path to write to, not {target!r}. A .gz name is gzipped.")
    path = Path(target)
    if path.exists() and not path.is_file():  # A device or a named pipe cannot be replaced.
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as stream:
        if os.fspath(target).endswith(".gz"):
            with gzip.GzipFile("", "wb", 6, stream, mtime=0) as packed:
                yield cast(IO[bytes], packed)
        else:
            yield stream
