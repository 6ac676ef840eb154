"""Optional rewriting of transcripts before they are split into symbols."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial

from lengthwise.errors import ConfigError

# An apostrophe that is not inside a word is a quotation mark.
_QUOTATION_MARK = re.compile(r"(?<!\w)'|'(?!\w)")


class _Replacements(dict[int, str]):
    """A table for `str.translate` that fills itself as characters turn up."""

    def __init__(self, category: str, replacement: str, exceptions: dict[str, str]) -> None:
        super().__init__({ord(old): new for old, new in exceptions.items()})
        self._category = category
        self._replacement = replacement

    def __missing__(self, code: int) -> str:
        matches = unicodedata.category(chr(code)).startswith(self._category)
        self[code] = self._replacement if matches else chr(code)
        return self[code]


_PUNCTUATION = _Replacements("P", " ", {"'": "'", "’": "'"})
# Only the block of Latin, Greek and Cyrillic accents: other scripts write vowels with marks.
_ACCENTS = dict.fromkeys(range(0x300, 0x370))


def _collapse_spaces(text: str) -> str:
    return " ".join(text.split())


def _strip_punctuation(text: str) -> str:
    text = text.translate(_PUNCTUATION)
    return _collapse_spaces(_QUOTATION_MARK.sub(" ", text) if "'" in text else text)


def _strip_accents(text: str) -> str:
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).translate(_ACCENTS))


STEPS: dict[str, Callable[[str], str]] = {
    "nfc": partial(unicodedata.normalize, "NFC"),
    "nfkc": partial(unicodedata.normalize, "NFKC"),
    "lower": str.lower,
    "upper": str.upper,
    "strip_accents": _strip_accents,
    "strip_punctuation": _strip_punctuation,
    "collapse_spaces": _collapse_spaces,
}


def checked_steps(steps: str | Sequence[str]) -> list[str]:
    """The names of normalisation steps as a list, if all of them exist."""
    names = [steps] if isinstance(steps, str) else list(steps)
    for name in names:
        if name not in STEPS:
            raise ConfigError(
                f"Unknown step {name!r} in normalize; choose from {', '.join(STEPS)}."
            )
    return names
