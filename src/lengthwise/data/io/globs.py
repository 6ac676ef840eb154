"""Globs and ranges of numbers in a corpus's path."""

import glob
import os
import posixpath
import re

from lengthwise.data.io import limits, remote
from lengthwise.data.io.files import absolute, reported
from lengthwise.data.io.remote import is_url
from lengthwise.errors import CorpusError

_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def expand(pattern: str) -> list[str]:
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
        return [p for n in numbers for p in expand(f"{before}{n:0{len(span[1])}d}{after}")]
    if is_url(pattern) and "*" in pattern:
        with reported(pattern):
            system, inner = remote.filesystem(pattern)
            found = list(map(system.unstrip_protocol, remote.retry(lambda: system.glob(inner))))
    elif not is_url(pattern) and re.search(r"[*?\[]", pattern):
        found = [absolute(path) for path in glob.glob(_escape_folders(pattern), recursive=True)]
    else:
        return [pattern]
    if not found:
        raise CorpusError(f"{pattern} does not exist and matches no file. Check the path.")
    return sorted(found)


def _escape_folders(pattern: str) -> str:
    """Keep the brackets of a real folder, such as `takes [2]`, from acting as a pattern."""
    folder = posixpath.dirname(pattern)
    while folder.strip("/") and not os.path.isdir(folder):
        folder = posixpath.dirname(folder)
    return glob.escape(folder) + pattern[len(folder) :]
