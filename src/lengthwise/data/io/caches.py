"""Where results that can be made again are kept, and for how long."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from lengthwise.errors import ConfigError
from lengthwise.writing import replacing

_KEEP_UNUSED_SECONDS = 30 * 24 * 3600
# Every name of ours holds a hash. Other files stay, in case the folder is not ours alone.
_OUR_NAME = re.compile(r"\.?(rows-|text-)?[0-9a-f]{32}[0-9a-f-]*\.[a-z]+(\.\w+)?")


class NoCacheError(ConfigError, OSError):
    """There is no folder to keep results in."""


def cache_path(kind: str, name: str) -> Path:
    """Where a cached file belongs. Asking for it counts as using it."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lengthwise"
    folder = Path(os.environ.get("LENGTHWISE_CACHE") or base).absolute() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise NoCacheError(
            f"Cannot create the cache ({error}). Set LENGTHWISE_CACHE to a writable folder."
        ) from None
    with contextlib.suppress(OSError):
        os.utime(folder / name)
    return folder / name


@contextlib.contextmanager
def caching(path: Path) -> Iterator[BinaryIO]:
    """Write a file of the cache, then remove those beside it that went unused for 30 days."""
    with replacing(path) as file:
        yield file
    for other in filter(_OUR_NAME.fullmatch, os.listdir(path.parent)):
        with contextlib.suppress(OSError):
            if time.time() - (path.parent / other).stat().st_mtime > _KEEP_UNUSED_SECONDS:
                (path.parent / other).unlink()
