"""Globs and ranges of numbers in a corpus's path."""

import glob
import os
import posixpath
import re

from lengthwise.data.io import limits
from lengthwise.data.io.files import absolute, reported
from lengthwise.data.io.remote import DEFAULT_STORAGE, Storage, is_url
from lengthwise.data.io.retries import retry
from lengthwise.errors import CorpusError

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def expand(pattern: str, storage: Storage = DEFAULT_STORAGE) -> list[str]:
    """The paths that a glob or a range such as `shard-{000..009}.tar` stands for."""
    if not is_url(pattern) and os.path.lexists(pattern):
        return [pattern]
    if span := _RANGE.search(pattern):
        numbers = range(int(span[1]), int(span[2]) + 1)
        if not 0 < len(numbers) <= limits.MAX_FILES_IN_PATTERN:
            raise CorpusError(
                f"{pattern}: a range names from 1 to {limits.MAX_FILES_IN_PATTERN:,} files."
            )
        before, after = pattern[: span.start()], pattern[span.end() :]
        names = (f"{before}{number:0{len(span[1])}d}{after}" for number in numbers)
        return [path for name in names for path in expand(name, storage)]
    if is_url(pattern) and "*" in pattern:
        with reported(pattern):
            found = _remote_matches(pattern, storage)
    elif not is_url(pattern) and re.search(r"[*?\[]", pattern):
        found = [absolute(path) for path in glob.glob(_escape_folders(pattern), recursive=True)]
    else:
        return [pattern]
    if not found:
        raise CorpusError(f"{pattern} does not exist and matches no file. Check the path.")
    return sorted(found)


def _remote_matches(pattern: str, storage: Storage) -> list[str]:
    system, inner = storage.filesystem(pattern)
    system.invalidate_cache()
    names = retry(pattern, lambda: system.glob(inner))
    if "::" not in pattern:
        return list(map(system.unstrip_protocol, names))
    # In a chain such as `zip://*.wav::s3://bucket/a.zip`, the other links stay as they are.
    link = next(link for link in pattern.split("::") if "*" in link)
    start = f"{link.partition('://')[0]}://"
    return [pattern.replace(link, start + name.removeprefix(start), 1) for name in names]


def _escape_folders(pattern: str) -> str:
    """Keep the brackets of a real folder, such as `takes [2]`, from acting as a pattern."""
    folder = posixpath.dirname(pattern)
    while folder.strip("/") and not os.path.isdir(folder):
        folder = posixpath.dirname(folder)
    return glob.escape(folder) + pattern[len(folder) :]
