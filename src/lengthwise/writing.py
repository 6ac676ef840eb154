"""Files that appear whole or not at all."""

import contextlib
import glob
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, *, is_locked: bool = False) -> Iterator[BinaryIO]:
    """Write beside `path` and rename at the end.

    A caller that holds a lock gets a fixed name, which overwrites what a killed writer left.
    """
    partial = path.with_name(f".{path.name}.{'partial' if is_locked else uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def clear_partial(path: Path) -> None:
    """Remove what killed processes left of `replacing(path)`."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 32}"):
        partial.unlink(missing_ok=True)
