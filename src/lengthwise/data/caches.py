"""Where results that can be made again are kept."""

import os
from pathlib import Path

from lengthwise.errors import ConfigError


class NoCacheError(ConfigError, OSError):
    """There is no folder to keep results in."""


def cache_folder(name: str) -> Path:
    """The folder for one kind of cache, created if need be."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lengthwise"
    folder = Path(os.environ.get("LENGTHWISE_CACHE") or base).absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise NoCacheError(
            f"Cannot create the cache ({error}). Set LENGTHWISE_CACHE to a writable folder."
        ) from None
    return folder
