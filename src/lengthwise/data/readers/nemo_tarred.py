"""A tarred NeMo data set: a manifest whose rows name members of audio_0.tar, audio_1.tar, ..."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lengthwise.data.audio import Source
from lengthwise.data.readers import json_rows, json_values, tars
from lengthwise.data.readers.manifest import FILE, LINE, STEM, Manifest
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

MANIFEST = "tarred_audio_manifest.json"
# Further segments of one member are listed as NAME-sub1.wav and so on.
_FURTHER = re.compile(r"-sub\d+(?=(\.\w+)?$)")


def detect(manifest: Manifest) -> bool:
    if manifest.is_folder:
        return bool(_manifests(manifest))
    if not json_rows.detect(manifest) or '"shard_id"' not in manifest.head_text:
        return False
    with suppress(CorpusError, StopIteration):
        _, _, row = next(json_values.records(manifest.quiet()))
        if "shard_id" in row and isinstance(path := row.get("audio_filepath"), str):
            # If the tars were unpacked, it is a manifest like any other.
            return not manifest.files.exists(manifest.resolve(path))
    return False


def read(manifest: Manifest) -> Iterator[dict[str, Any]]:
    for path in _manifests(manifest) if manifest.is_folder else [manifest.path]:
        file, shards = manifest.at(path), dict[str, dict[str, Source]]()
        for row in json_rows.read(file):
            name, shard = (
                str(row.get("audio_filepath")),
                str(row.get("shard_id")).removesuffix(".0"),
            )
            try:
                if shard not in shards:
                    members = tars.members(file, _tar(file, shard))
                    shards[shard] = {member: source for member, source, _ in members}
                source = shards[shard].get(name) or shards[shard].get(_FURTHER.sub("", name))
                if source is None:
                    raise ValueError(f"audio_{shard}.tar has no member {shown(name)}")
                if (offset := row.pop("offset", None)) is not None:
                    start, duration = float(offset), row.get("duration")
                    stop = None if duration is None else start + float(duration)
                    source = source._replace(start=start, stop=stop, in_seconds=True)
            except CorpusError:
                raise
            except (ValueError, TypeError, OverflowError) as error:
                file.reject(row[LINE], f"{error}. Use the manifest that was written with the tars.")
            else:
                yield row | {"audio_filepath": source, STEM: name, FILE: path}


def _manifests(manifest: Manifest) -> list[str]:
    """One, or one for each bucket."""
    if not any(path.endswith(".tar") for path in manifest.listing):
        return []
    return [path for path in manifest.listing if posixpath.basename(path) == MANIFEST]


def _tar(file: Manifest, shard: str) -> str:
    if not shard.isdecimal() or len(shard) > 9:
        raise ValueError(f"{shown(shard)} is no shard_id")
    # The manifests of single shards lie in a folder beside the tars.
    places = (f"{folder}/audio_{shard}.tar" for folder in (file.root, posixpath.dirname(file.root)))
    if (found := next(filter(file.files.exists, places), None)) is None:
        raise CorpusError(
            f"{file.path} is the manifest of a tarred NeMo data set, but audio_{shard}.tar is not "
            f"in {file.root}. Set `root` to the folder of the tars."
        )
    return found
