"""Columns from an audio file's path, by a pattern such as `{speaker}/{video}/{id}.wav`."""

import re
from functools import lru_cache

from lengthwise.errors import ConfigError

_PIECE = re.compile(r"\{([^{}]*)\}|\*\*/|\*|[^{}*]+|.")
# Corpora whose file names are too particular to be anything else.
_KNOWN = {
    "VoxCeleb": r"(?P<speaker>id\d{5})/(?P<video>[\w-]{11})/\d{5}",
    "LibriTTS, MLS": r"(?P<speaker>\d+)/(?P<chapter>\d+)/(?P=speaker)[_-](?P=chapter)[_-][\d_]+",
    "VCTK": r"(?P<speaker>[ps]\d+)/(?P=speaker)_\d{3}(_(?P<mic>mic\d))?",
    "TIMIT": r"(?i:(?P<dialect>dr\d)/(?P<speaker>[fm][a-z]{3}\d)/s[aix]\d+(\.wav)?)",
    "Speech Commands": r"(?P<label>[^/]+)/(?P<speaker>[0-9a-f]{8})_nohash_\d+",
    "AISHELL-1": r"(?P<speaker>S\d{4})/BAC009(?P=speaker)W\d{4}",
    "CMU ARCTIC": r"cmu_us_(?P<speaker>[a-z]+)_arctic/wav/arctic_[ab]\d+",
}
KNOWN = {name: re.compile(rf"/{body}\.\w+$") for name, body in _KNOWN.items()}


@lru_cache
def compile_pattern(pattern: str) -> re.Pattern[str]:
    """What matches the end of a path. A name that is used twice must stand for the same text."""
    pieces, seen = ["/"], set[str]()
    for piece in _PIECE.finditer(pattern.replace("\\", "/").removeprefix("./").lstrip("/")):
        name = piece[1]
        if piece[0] in "{}" or (name is not None and not name.isidentifier()):
            raise ConfigError(
                f"The pattern {pattern!r} has {piece[0]!r}. Write a column's name in braces, as "
                "in '{speaker}/{id}.wav', and * for a part that does not matter."
            )
        if name is None:
            pieces.append({"*": "[^/]*", "**/": "(?:[^/]+/)*"}.get(piece[0], re.escape(piece[0])))
        else:
            pieces.append(f"(?P={name})" if name in seen else f"(?P<{name}>[^/]+?)")
            seen.add(name)
    return re.compile("".join(pieces) + "$")


def known_pattern(path: str) -> re.Pattern[str] | None:
    """The pattern of the well-known corpus that a file seems to be from."""
    return next((pattern for pattern in KNOWN.values() if pattern.search(path)), None)
