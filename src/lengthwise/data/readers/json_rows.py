"""NeMo's JSON Lines, SpeechBrain's JSON object keyed by id, and a plain JSON array of rows."""

from collections.abc import Iterator
from typing import Any

from lengthwise.data.readers import json_values
from lengthwise.data.readers.manifest import FEATURES, LINE, Manifest


def detect(manifest: Manifest) -> bool:
    start = json_values.opening(manifest)
    # A table's title may be in square brackets too.
    return start.startswith("{") or (start.startswith("[") and start[1:].lstrip()[:1] in '[]{"')


def read(manifest: Manifest) -> Iterator[dict[str, Any]]:
    for line, key, row in json_values.records(manifest):
        if key is not None:
            row["id"] = key
        row.pop(FEATURES, None)
        row[LINE] = line
        yield row
