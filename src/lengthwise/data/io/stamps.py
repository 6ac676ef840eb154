"""One number that tells whether a local file has changed. Caches store it, so keep its formula."""

import os


def stamp_of(status: os.stat_result, *, strict: bool = False) -> int:
    """A positive 63-bit number that changes with a file's size or modification time.

    A `strict` stamp also changes when that time is set back, and when the file is copied.
    """
    changed = status.st_ctime_ns << 20 if strict else 0
    return (status.st_mtime_ns + status.st_size * 0x9E3779B97F4A7C15 + changed) % (2**63 - 1) + 1


def file_stamp(path: str, *, strict: bool = False) -> int:
    """The stamp of a file or folder, or 0 if it is not there."""
    try:
        return stamp_of(os.stat(path), strict=strict)
    except (OSError, ValueError):
        return 0
