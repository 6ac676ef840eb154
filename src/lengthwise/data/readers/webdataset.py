"""WebDataset tars: the members KEY.flac, KEY.txt and KEY.json make one utterance."""

import io
import posixpath
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from lengthwise.data.audio import Source
from lengthwise.data.readers import json_values, tars
from lengthwise.data.readers.manifest import FILE, LINE, Manifest
from lengthwise.data.readers.names import names_audio
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_TEXTS = {"txt": "text", "text": "text", "transcript": "text", "lab": "text", "cls": "label"}


def detect(manifest: Manifest) -> bool:
    if manifest.is_folder:
        return bool(_shards(manifest)) and not any(map(names_audio, manifest.listing))
    return manifest.head[257:262] == b"ustar" or manifest.name.lower().endswith(_SUFFIXES)


def read(manifest: Manifest) -> Iterator[dict[str, Any]]:
    for path in _shards(manifest) if manifest.is_folder else [manifest.path]:
        samples: dict[str, list[tuple[str, Source, bytes]]] = {}
        for name, source, content in tars.members(manifest, path, _is_text):
            folder, base = posixpath.split(name)
            stem, _, kind = base.partition(".")
            samples.setdefault(posixpath.join(folder, stem), []).append((kind, source, content))
        for number, (key, parts) in enumerate(samples.items(), 1):
            try:
                row = _row(manifest, f"{path}: {key}", parts)
            except ValueError as error:
                manifest.report.reject(path, -number, key, str(error))
            else:
                # `pack` escapes the characters that a key cannot hold.
                name = row["id"] if row.get("id") == unquote(key) else key
                yield row | {"id": name, FILE: path, LINE: -number}


def _shards(manifest: Manifest) -> list[str]:
    return [path for path in manifest.listing if path.lower().endswith(_SUFFIXES)]


def _is_text(name: str) -> bool:
    return name.rpartition(".")[2].lower() in (*_TEXTS, "json")


def _row(manifest: Manifest, name: str, parts: list[tuple[str, Source, bytes]]) -> dict[str, Any]:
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
