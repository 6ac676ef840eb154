"""Kaldi's text tables, which many corpora share: a key, white space, and the rest of the line."""

from collections.abc import Callable, Iterable, Iterator

# Given a line's number, its key and what is wrong. It raises, or returns to have the line skipped.
Reject = Callable[[int, str, str], None]


def keyed_lines(lines: Iterable[str], reject: Reject) -> Iterator[tuple[int, str, str]]:
    """The number, key and value of each line that is not blank."""
    seen: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        # Files joined by `cat` keep their byte-order marks.
        if not (parts := line.lstrip("\ufeff").split(maxsplit=1)):
            continue
        key = parts[0]
        if (first := seen.setdefault(key, number)) != number:
            reject(number, key, f"the key {key!r:.80} is also on line {first}. Delete one line.")
        else:
            yield number, key, parts[1].rstrip() if len(parts) > 1 else ""
