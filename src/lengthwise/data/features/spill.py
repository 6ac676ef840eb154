"""Copies of values that cannot be read at an offset: from commands and gzipped archives."""

import hashlib
import uuid
from collections.abc import Iterable
from itertools import chain

from lengthwise.data.io.caches import cache_path, caching
from lengthwise.errors import ConfigError
from lengthwise.kaldi.arrays import BINARY_MARK, Array, encode_array
from lengthwise.kaldi.locations import Location
from lengthwise.kaldi.tables import checked_token


def spill(items: Iterable[tuple[str, Array]]) -> dict[str, Location]:
    """Write values to a plain archive in the cache, named by its content, and locate them."""
    items = iter(items)
    if (first := next(items, None)) is None:
        return {}
    unnamed = cache_path("kaldi", f"{uuid.uuid4().hex}.ark")
    digest, offsets = hashlib.sha256(), {}
    try:
        with caching(unnamed) as stream:
            for key, value in chain([first], items):
                head, body = checked_token(key), BINARY_MARK + encode_array(value, True)
                offsets[key] = stream.tell() + len(head)
                stream.write(head + body)
                digest.update(head + body)
        path = unnamed.replace(unnamed.with_name(f"{digest.hexdigest()}.ark"))
    except OSError as error:
        raise ConfigError(
            f"Cannot copy Kaldi data to the cache ({error}). Set LENGTHWISE_CACHE to a writable "
            "folder with room."
        ) from None
    return {key: Location(str(path), offset) for key, offset in offsets.items()}
