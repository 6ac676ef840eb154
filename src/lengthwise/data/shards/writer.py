"""One shard: a tar whose members share a key for each utterance, shortest utterance first."""

import hashlib
import io
import json
import tarfile
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from lengthwise.data.audio import Source
from lengthwise.data.audio.cache_index import key_of
from lengthwise.data.audio.file_states import states_of
from lengthwise.data.readers.packed import escape
from lengthwise.data.shards.encoding import Encoded


class EncodedUtterance(NamedTuple):
    """`values` holds `id`, `text` and the other columns."""

    values: dict[str, Any]
    audio: dict[str, Encoded]

    @property
    def seconds(self) -> float:
        return next(iter(self.audio.values())).seconds


def write_tar(
    file: BinaryIO, name: str, utterances: Sequence[EncodedUtterance]
) -> list[dict[str, Any]]:
    """Write the shard, and return its rows of the index.

    Utterances of like duration make a batch, so sorting makes a batch one stretch of the file.
    """
    rows = []
    with tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as tar:
        for utterance in sorted(utterances, key=lambda each: each.seconds):
            values: dict[str, Any] = utterance.values | {"duration": utterance.seconds}
            key = escape(values["id"])
            row = dict(values)
            for field, audio in utterance.audio.items():
                stem = key if list(utterance.audio) == ["wav"] else f"{key}.{escape(field)}"
                row[f"{field}/shard"] = name
                row[f"{field}/byte_offset"] = _add(tar, f"{stem}.{audio.suffix}", audio.content)
                row[f"{field}/byte_size"] = len(audio.content)
            if (text := values.pop("text", None)) is not None:
                _add(tar, f"{key}.txt", text.encode())
            _add(tar, f"{key}.json", _as_json(values))
            rows.append(row)
    return rows


def _add(tar: tarfile.TarFile, name: str, content: bytes) -> int:
    """Append a member, and return where its content starts."""
    member = tarfile.TarInfo(name)
    member.size = len(content)
    tar.addfile(member, io.BytesIO(content))
    return tar.offset - -(-len(content) // tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE


def _as_json(value: Any) -> bytes:
    def plain(other: Any) -> Any:
        return other.tolist() if hasattr(other, "tolist") else str(other)

    return json.dumps(value, ensure_ascii=False, default=plain).encode()


def digest_of(settings: Any, values: Any, sources: Sequence[Source]) -> str:
    """Changes with anything that would change the shard, the audio files included."""
    digest = hashlib.blake2b(_as_json([settings, values]), digest_size=16)
    for source, state in zip(map(Source.loaded, sources), states_of(sources), strict=True):
        digest.update(repr((key_of(source), state, source.rate)).encode())
        if isinstance(source.data, np.ndarray):
            digest.update(source.data.tobytes())
        elif source.data is not None:
            digest.update(source.data)
    return digest.hexdigest()
