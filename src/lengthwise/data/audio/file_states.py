"""A number that changes when a source's file does. Caches store it, so keep its formula."""

import contextlib
import hashlib
import os
import shlex
import struct
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from lengthwise.data.audio.source import Source
from lengthwise.data.io import remote
from lengthwise.data.io.stamps import file_stamp

_TWO_INTEGERS = struct.Struct("<qq")
# A folder is listed once this many of its files are asked about together.
_LISTED_FROM = 4
_OGG = (".opus", ".ogg", ".oga")

# By the hash of the storage and the URL, which takes a fraction of their memory.
_remote_states: dict[int, int] = {}


def digest(text: str) -> tuple[int, int]:
    """128 bits of a text."""
    found = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()
    return _TWO_INTEGERS.unpack(found)


def states_of(sources: Sequence[Source]) -> list[int]:
    """The state of each source; 0 if it cannot be cached. A URL is asked about once."""
    urls = {(s.storage, s.path) for s in sources if _is_remote(s)}
    _ask([url for url in urls if hash(url) not in _remote_states])
    return [_reread(source, _state(source)) for source in sources]


def _reread(source: Source, state: int) -> int:
    """The first release read some Opus late, so what it cached of Ogg files must not match."""
    return digest(f"Ogg {state}")[0] if state and source.path.lower().endswith(_OGG) else state


def forget_remote_states() -> None:
    _remote_states.clear()
    remote.forget_listings()


def _is_remote(source: Source) -> bool:
    return remote.is_url(source.path) and source.data is None and not source.is_command


def _state(source: Source) -> int:
    if source.data is not None:
        return 0
    if source.is_command:
        return _command_state(source.path, source.cwd or "")
    if _is_remote(source):
        return _remote_states.get(hash((source.storage, source.path)), 0)
    return file_stamp(source.path)


def _command_state(command: str, folder: str) -> int:
    try:
        words = shlex.split(command)
    except ValueError:
        return 0
    paths = (os.path.join(folder, word) for word in words)
    return digest(str([file_stamp(path) for path in paths if os.path.isfile(path)]))[0]


def _ask(urls: list[tuple[remote.Storage, str]]) -> None:
    if not urls:
        return
    counts: dict[tuple[remote.Storage, str], int] = defaultdict(int)
    for storage, url in urls:
        if not remote.is_http(url) and "::" not in url:
            counts[storage, url.rpartition("/")[0]] += 1
    with ThreadPoolExecutor(remote.CONNECTIONS) as pool:
        list(pool.map(_ask_folder, [each for each in counts if counts[each] >= _LISTED_FROM]))
        list(pool.map(_ask_file, [url for url in urls if hash(url) not in _remote_states]))


def _ask_folder(place: tuple[remote.Storage, str]) -> None:
    storage, folder = place
    with contextlib.suppress(OSError):  # The right to read need not include that to list.
        for url, description in storage.listing(folder, is_deep=False).items():
            _remote_states[hash((storage, url))] = digest(str(description))[0]


def _ask_file(place: tuple[remote.Storage, str]) -> None:
    try:
        _remote_states[hash(place)] = digest(str(place[0].describe(place[1])))[0]
    except OSError:
        _remote_states[hash(place)] = 0
