"""Arrow files in the cache: versioned, written atomically, and opened by memory map."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

import pyarrow as pa

from lengthwise.data.io.caches import cache_path, caching
from lengthwise.errors import ConfigError, CorpusError

VERSION = 1
_FACTS = b"lengthwise"

log = logging.getLogger("lengthwise")


def cached_path(name: str) -> Path | None:
    """Where a file of this name belongs, or None if there is no cache to write to."""
    try:
        return cache_path("corpora", name)
    except ConfigError as error:
        log.warning("Corpora are read and scanned again at each start. %s", error)
        return None


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:32]


def save(path: Path | None, batch: pa.RecordBatch, facts: dict[str, Any]) -> bool:
    """Whether it worked: a full or read-only cache only costs time."""
    if path is None:
        return False
    batch = batch.replace_schema_metadata({_FACTS: json.dumps({"version": VERSION, **facts})})
    try:
        with caching(path) as file, pa.ipc.new_file(file, batch.schema) as writer:
            writer.write_batch(batch)
    except OSError as error:
        log.warning("%s could not be cached (%s); it will be made again next time.", path, error)
        return False
    return True


def load(path: Path | None) -> tuple[pa.RecordBatch, dict[str, Any]] | None:
    """The table, mapped and not copied, and its facts; None if it is missing or damaged."""
    try:
        batch = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
        facts = json.loads(batch.schema.metadata[_FACTS])
        batch.validate()
        version = int(facts["version"])
    except (OSError, ValueError, TypeError, KeyError, pa.ArrowException):
        return None
    if version > VERSION:
        raise CorpusError(
            f"{path} has version {version}, and this lengthwise reads up to {VERSION}. Upgrade "
            "lengthwise, or delete the file: it is only a cache."
        )
    return (batch, facts) if version == VERSION else None


def reopen(path: Path) -> tuple[pa.RecordBatch, dict[str, Any]]:
    """`load` for a table that another process handed over by name."""
    stored = load(path)
    if stored is None:
        raise CorpusError(
            f"The corpus index {path} is gone or damaged. Leave the cache alone while a job runs, "
            "and read the corpus again."
        )
    return stored
