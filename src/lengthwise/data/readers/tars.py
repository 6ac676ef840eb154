"""Walking a tar archive's headers. Nothing is extracted: audio is later read in place."""

import tarfile
from collections.abc import Callable, Iterator

from lengthwise.data.audio import Source
from lengthwise.data.io.limits import MAX_LINE_BYTES
from lengthwise.data.io.streams import is_unzipped
from lengthwise.data.readers.manifest import Manifest
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError


def members(
    manifest: Manifest, path: str, wants_content: Callable[[str], bool] = lambda name: False
) -> Iterator[tuple[str, Source, bytes]]:
    """Each file's name, where its bytes lie, and those bytes if they are wanted."""
    with manifest.open(path) as stream:
        if is_unzipped(stream) and not path.endswith((".gz", ".tgz")):
            raise CorpusError(f"{path} is compressed with gzip. Rename it to end in .tar.gz.")
        try:
            archive = tarfile.TarFile(fileobj=stream)
            for member in archive:
                name = member.name.removeprefix("./")
                if member.isdir() or name.rpartition("/")[2].startswith("."):
                    continue
                _check(path, member, wants_content(name))
                content = b""
                if wants_content(name):
                    stream.seek(member.offset_data)
                    content = stream.read(member.size)
                source = Source(path, byte_offset=member.offset_data, byte_size=member.size)
                yield name, source, content
            # tarfile takes a damaged or missing header for the end, whose real mark is zeros.
            stream.seek(archive.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"no header or end mark at byte {archive.offset}")
        except CorpusError:
            raise
        except (tarfile.TarError, ValueError, OverflowError, MemoryError, RecursionError) as error:
            raise CorpusError(
                f"{path} is cut short, damaged or no tar archive ({error}). Copy it again."
            ) from error


def _check(path: str, member: tarfile.TarInfo, is_read: bool) -> None:
    if not member.isreg() or member.issparse():
        raise CorpusError(
            f"{path}: {shown(member.name)} is a link or a special file, which is not followed. "
            "Pack the archive with tar --dereference --hard-dereference."
        )
    if member.size < 0 or (is_read and member.size > MAX_LINE_BYTES):
        raise CorpusError(
            f"{path}: {shown(member.name)} is outside the limit of {MAX_LINE_BYTES >> 20} MiB for "
            "one utterance's text. Check that this is the right archive."
        )
