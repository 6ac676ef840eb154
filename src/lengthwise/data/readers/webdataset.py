"""WebDataset tars: the members KEY.flac, KEY.txt and KEY.json make one utterance."""

import io
import posixpath
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from lengthwise.data.audio import Source
from lengthwise.data.readers import json_values, nemo_tarred, tars
from lengthwise.data.readers.manifest import FILE, LINE, Manifest
from lengthwise.data.readers.names import names_audio
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

# What follows a member's key in its name, where its bytes lie, and those bytes if they are text.
Member = tuple[str, Source, bytes]

_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_TEXTS = {"txt": "text", "text": "text", "transcript": "text", "lab": "text", "cls": "label"}


def detect(manifest: Manifest) -> bool:
    if manifest.is_folder:
        return bool(_shards(manifest)) and not any(map(names_audio, manifest.listing))
    is_tar = manifest.head[257:262] == b"ustar" or manifest.name.lower().endswith(_SUFFIXES)
    return is_tar or _is_list(manifest)


def _is_list(manifest: Manifest) -> bool:
    """Whether the file names a tar on each line, as WeNet's list of shards does."""
    if not re.search(rb"\.t(ar|gz)", manifest.head.replace(b"\0", b""), re.IGNORECASE):
        return False
    try:
        first = [line.strip() for line in manifest.head_text.strip().split("\n", 2)[:2]]
    except CorpusError:
        return False
    is_listed = all(line.lower().endswith(_SUFFIXES) for line in first if line)
    return is_listed and manifest.head[257:262] != b"ustar"


def read(manifest: Manifest) -> Iterator[dict[str, Any]]:
    for path in _shards(manifest):
        for number, (key, parts) in enumerate(_samples(manifest, path).items(), 1):
            try:
                row = _row(manifest, f"{path}: {key}", parts)
            except ValueError as error:
                manifest.report.reject(path, -number, key, str(error))
                continue
            if number == 1 and len(row) == 1 and manifest.at(path).beside(nemo_tarred.MANIFEST):
                manifest.report.warn(
                    f"The tars in {posixpath.dirname(path)} hold audio alone. For its transcripts, "
                    f"give the path of {nemo_tarred.MANIFEST} beside them."
                )
            # `pack` escapes the characters that a key cannot hold.
            name = row["id"] if row.get("id") == unquote(key) else key
            yield row | {"id": name, FILE: path, LINE: -number}


def _shards(manifest: Manifest) -> list[str]:
    if manifest.is_folder:
        return [path for path in manifest.listing if path.lower().endswith(_SUFFIXES)]
    if _is_list(manifest):
        return [manifest.resolve(line.strip()) for line in manifest.lines() if line.strip()]
    return [manifest.path]


def _samples(manifest: Manifest, path: str) -> dict[str, list[Member]]:
    """The members by their key, which ends at a name's first dot unless dots are part of it."""
    groups: dict[str, list[Member]] = {}
    for name, source, content in tars.members(manifest, path, _is_text):
        folder, base = posixpath.split(name)
        stem, _, kind = base.partition(".")
        groups.setdefault(posixpath.join(folder, stem), []).append((kind, source, content))
    # Fields, as in KEY.noisy.wav, are words, and the same for every key.
    fields = {frozenset(_middles(parts, audio=True)) for parts in groups.values()}
    are_fields = len(fields) == 1 and all(map(str.isidentifier, min(fields)))
    samples: dict[str, list[Member]] = {}
    for key, parts in groups.items():
        has_own_text = any(k.rpartition(".")[2].lower() in _TEXTS for k, _, _ in parts)
        audio, others = _middles(parts, audio=True), _middles(parts, audio=False)
        is_dotted = others == audio and has_own_text if are_fields else others in (audio, set())
        for kind, source, content in parts:
            middle, _, suffix = kind.rpartition(".") if is_dotted else ("", "", kind)
            whole = f"{key}.{middle}" if middle else key
            samples.setdefault(whole, []).append((suffix, source, content))
    return samples


def _middles(parts: list[Member], *, audio: bool) -> set[str]:
    """What stands between the first and the last dot, in the names of audio or of the rest."""
    return {kind.rpartition(".")[0] for kind, _, _ in parts if names_audio(f"x.{kind}") == audio}


def _is_text(name: str) -> bool:
    return name.rpartition(".")[2].lower() in (*_TEXTS, "json")


def _row(manifest: Manifest, name: str, parts: list[Member]) -> dict[str, Any]:
    if len({kind for kind, _, _ in parts}) < len(parts):
        raise CorpusError("the key is used twice in the archive. Give each utterance its own.")
    described: dict[str, Any] = {}
    given: dict[str, Any] = {}
    for kind, source, content in parts:
        field, _, suffix = kind.lower().rpartition(".")
        if names_audio(f"x.{suffix}"):
            if given.setdefault(field or "wav", source) is not source:
                given[suffix] = source
        elif suffix == "json":
            described |= _fields(_decode(manifest, name, content), field)
        elif suffix in _TEXTS:
            given[field or _TEXTS[suffix]] = _decode(manifest, name, content)
        else:
            manifest.report.warn(
                f"{manifest.path}: members of the kind {shown(suffix)} are ignored."
            )
    if not any(isinstance(value, Source) for value in given.values()):
        raise CorpusError(
            f"no audio among its members ({shown([kind for kind, _, _ in parts])}). WebDataset "
            "names them KEY.flac, KEY.txt and so on; unpack an archive of another layout."
        )
    return described | given


def _decode(manifest: Manifest, name: str, content: bytes) -> str:
    return manifest.decoder.whole(lambda: io.BytesIO(content), name)


def _fields(text: str, field: str) -> dict[str, Any]:
    try:
        value = json_values.parse(text)
    except ValueError as error:
        raise CorpusError(f"its JSON is not valid ({error}). Write the shard again.") from error
    return value if isinstance(value, dict) else {field or "json": value}
