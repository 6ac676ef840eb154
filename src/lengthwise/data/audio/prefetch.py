"""Fetch the remote files of a batch side by side, neighbours in an archive in one request."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from lengthwise.data.audio.blobs import Fetched, is_gzipped
from lengthwise.data.audio.source import Crop, Source
from lengthwise.data.io import remote

# Reading through a gap this small costs less than another request.
_MAX_GAP = 64 << 10
# A dropped connection loses no more than this.
_MAX_REQUEST = 16 << 20
# Seeking takes several requests, so a file this short is fetched whole even for a crop.
_SHORT_SECONDS = 60


@dataclass
class _RangeRequest:
    storage: remote.Storage
    url: str
    start: int
    stop: int | None
    positions: list[int]


def prefetch(sources: Sequence[Source], crops: Sequence[Crop | None] = ()) -> list[Source]:
    """The sources, those that are remote with their bytes attached, or the error that came."""
    fetched = list(sources)
    requests = _plan(sources, crops or [None] * len(sources))
    if not requests:
        return fetched
    with ThreadPoolExecutor(min(remote.CONNECTIONS, len(requests))) as pool:
        for request, data in zip(requests, pool.map(_send, requests), strict=True):
            for position in request.positions:
                source = sources[position]
                part = data
                if isinstance(data, memoryview) and source.byte_size is not None:
                    part = data[source.byte_offset - request.start :][: source.byte_size]
                fetched[position] = source._replace(data=Fetched(part))  # type: ignore[arg-type]
    return fetched


def _is_wanted_whole(source: Source, crop: Crop | None) -> bool:
    if not remote.is_url(source.path) or source.is_command or is_gzipped(source.path):
        return False
    if source.data is not None or source.cell is not None or source.byte_offset < 0:
        return False
    if source.byte_size is None:
        return source.stop is None and (
            crop is None or (source.duration or math.inf) < _SHORT_SECONDS
        )
    return 0 < source.byte_size <= _MAX_REQUEST


def _plan(sources: Sequence[Source], crops: Sequence[Crop | None]) -> list[_RangeRequest]:
    wanted = [
        (s.path, s.byte_offset, i) for i, s in enumerate(sources) if _is_wanted_whole(s, crops[i])
    ]
    requests: list[_RangeRequest] = []
    for url, start, position in sorted(wanted):
        size, storage = sources[position].byte_size, sources[position].storage
        last = requests[-1] if requests else None
        if (
            size is not None
            and last is not None
            and (last.storage, last.url) == (storage, url)
            and last.stop is not None
            and start - last.stop <= _MAX_GAP
            and start + size - last.start <= _MAX_REQUEST
        ):
            last.stop = max(last.stop, start + size)
            last.positions.append(position)
        else:
            requests.append(_RangeRequest(storage, url, start, size and start + size, [position]))
    return requests


def _send(request: _RangeRequest) -> memoryview | OSError:
    try:
        if request.stop is None:
            return memoryview(request.storage.fetch(request.url))
        size = request.stop - request.start
        return memoryview(request.storage.fetch_range(request.url, request.start, size))
    except OSError as error:
        return error
