"""A Hugging Face audio folder: the files, and a metadata file that lists them by `file_name`."""

import posixpath
import re

from lengthwise.data.readers import delimited, json_rows, parquet
from lengthwise.data.readers.manifest import Manifest, Table
from lengthwise.errors import CorpusError

_METADATA = re.compile(r"metadata\.(csv|jsonl|parquet)", re.IGNORECASE)


def detect(manifest: Manifest) -> bool:
    return manifest.is_folder and bool(_metadata(manifest))


def read(manifest: Manifest) -> Table:
    found = _metadata(manifest) if manifest.is_folder else [manifest.path]
    if len(found) != 1:
        names = [path.removeprefix(f"{manifest.path}/") for path in found[:5]]
        raise CorpusError(
            f"{manifest.path} has {len(found)} metadata files {names}. Give the one of the split "
            "that you want, or a pattern such as **/metadata.csv for several."
        )
    table = manifest.at(found[0])
    if parquet.detect(table):
        return Table(table, parquet.read(table))
    return Table(table, json_rows.read(table)) if json_rows.detect(table) else delimited.read(table)


def _metadata(manifest: Manifest) -> list[str]:
    found = [path for path in manifest.listing if _METADATA.fullmatch(posixpath.basename(path))]
    return [path for path in found if posixpath.dirname(path) == manifest.path] or found
