"""NeMo's JSON Lines, SpeechBrain's JSON object keyed by id, and a plain JSON array of rows."""

from collections.abc import Iterator
from typing import Any

from lengthwise.data.readers import json_values
from lengthwise.data.readers.manifest import FEATURES, LINE, Manifest
from lengthwise.errors import CorpusError


def detect(manifest: Manifest) -> bool:
    start = json_values.opening(manifest)
    # A table's title may be in square brackets too.
    return start.startswith("{") or (start.startswith("[") and start[1:].lstrip()[:1] in '[]{"')


def read(manifest: Manifest) -> Iterator[dict[str, Any]]:
    for index, (line, key, row) in enumerate(json_values.records(manifest)):
        if index == 0:
            _refuse_tarred(manifest, row)
        if key is not None:
            row["id"] = key
        row.pop(FEATURES, None)
        row[LINE] = line
        yield row


def _refuse_tarred(manifest: Manifest, row: dict[str, Any]) -> None:
    path = row.get("audio_filepath")
    if "shard_id" not in row or not isinstance(path, str):
        return
    if not manifest.files.exists(manifest.resolve(path)):
        raise CorpusError(
            f"{manifest.path} is the manifest of a tarred NeMo data set, which is not read. Use "
            "the manifest that it was made from, or unpack the tars and set `root`."
        )
