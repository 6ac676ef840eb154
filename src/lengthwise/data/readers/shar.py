"""Lhotse Shar: cuts.000000.jsonl.gz with the cuts' audio in recording.000000.tar, and so on."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from lengthwise.data.readers import lhotse, tars
from lengthwise.data.readers.manifest import FILE, Manifest
from lengthwise.errors import CorpusError

_CUTS = re.compile(r"cuts\.(\d+)\.jsonl(\.gz)?")
_FIELD = re.compile(r"(.+)\.\d+\.(tar|jsonl|jsonl\.gz)")


def detect(manifest: Manifest) -> bool:
    if manifest.is_folder:
        return bool(_shards(manifest))
    return _CUTS.fullmatch(manifest.name) is not None and _audio_tar(manifest) is not None


def read(manifest: Manifest) -> Iterator[dict[str, Any]]:
    shards = _shards(manifest)
    if not shards:
        raise CorpusError(f"{manifest.path} has no Shar files such as cuts.000000.jsonl.gz.")
    matches = (_FIELD.fullmatch(posixpath.basename(path)) for path in manifest.listing)
    if ignored := sorted({match[1] for match in matches if match} - {"cuts", "recording"}):
        manifest.report.warn(f"{manifest.path}: the Shar fields {ignored} are not read.")
    for path in shards:
        shard = manifest.at(path).rooted(manifest.root)
        yield from (row | {FILE: path} for row in _read_shard(shard))


def _shards(manifest: Manifest) -> list[str]:
    return [
        path
        for path in manifest.listing
        if _CUTS.fullmatch(path.removeprefix(f"{manifest.folder}/"))
    ]


def _audio_tar(shard: Manifest) -> str | None:
    return shard.beside(f"recording.{shard.name.split('.')[1]}.tar")


def _read_shard(shard: Manifest) -> Iterator[dict[str, Any]]:
    archive = _audio_tar(shard)
    if archive is None:
        return lhotse.read(shard)
    stored = {
        name.rpartition(".")[0]: source
        for name, source, _ in tars.members(shard, archive)
        if not name.endswith((".json", ".nodata", ".nometa"))
    }

    def convert(cut: dict[str, Any]) -> list[dict[str, Any]]:
        if cut["id"] not in stored:
            raise lhotse.Unsupported(f"{archive} has no audio for it. Export the shard again.")
        return lhotse.cut_rows(shard, cut, stored[cut["id"]])

    return lhotse.converted(shard, convert)
