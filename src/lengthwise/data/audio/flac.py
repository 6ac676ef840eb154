"""16-bit mono FLAC through FFmpeg's decoder, which is faster than libsndfile's.

FLAC is lossless and checksummed, so the samples are the same. Wherever FFmpeg does not give
exactly what the headers state, libsndfile decodes the file again and says what is wrong.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from lengthwise.data.audio.recording import Recording
from lengthwise.data.audio.sndfile import SndfileRecording
from lengthwise.data.audio.storage import Blob

_STREAM_INFO = slice(8, 42)
_LARGEST_READ = 16 << 20
# Each block costs a few Python calls, which outweigh the gain on smaller blocks.
_SMALLEST_BLOCK = 4096
_MAX_METADATA_BLOCKS = 64
_MAX_PROBES = 48
# The bytes after a block's number, by the codes for its size and for its rate.
_SIZE_BYTES, _RATE_BYTES = {6: 1, 7: 2}, {12: 1, 13: 2, 14: 2}


def open_flac(blob: Blob, head: bytes) -> Recording:
    if head[4:8] in (b"\0\0\0\x22", b"\x80\0\0\x22") and head[8:10] == head[10:12]:
        block, packed = int.from_bytes(head[10:12], "big"), int.from_bytes(head[18:26], "big")
        rate, channels, bits = packed >> 44, (packed >> 41 & 7) + 1, (packed >> 36 & 31) + 1
        frames = packed & (1 << 36) - 1
        if (channels, bits) == (1, 16) and frames > block >= _SMALLEST_BLOCK and _pyav():
            return _FixedBlocks(blob, head, rate, frames, block)
    return SndfileRecording(blob)


@functools.cache
def _pyav() -> Any:
    try:
        import av
    except ImportError:
        return None
    return av


class _FixedBlocks(Recording):
    channels = 1

    def __init__(self, blob: Blob, head: bytes, rate: int, frames: int, block: int) -> None:
        self._blob, self._head, self._block = blob, head, block
        self.rate, self.frames = rate, frames

    def read(self, first: int, last: int) -> np.ndarray:
        begin, end = first // self._block, -(-last // self._block)
        blocks = -(-self.frames // self._block)
        # The last block is short, so its header is unlike the others and is not searched for.
        begin, end = min(begin, blocks - 2), blocks if end == blocks - 1 else end
        known = [(0, self._first_block()), (blocks, self._blob.size)]
        start, stop = self._find(begin, known), self._find(end, known)
        if start and stop and 0 < stop - start <= _LARGEST_READ:
            samples = self._decode(bytes(self._blob.at(start, stop - start)), end - begin)
            before = begin * self._block
            if len(samples) == 2 * (min(end * self._block, self.frames) - before):
                return np.frombuffer(samples, np.int16)[first - before : last - before, None]
        with contextlib.closing(SndfileRecording(self._blob)) as recording:
            return recording.read(first, last)

    def _first_block(self) -> int:
        offset = 4
        for _ in range(_MAX_METADATA_BLOCKS):
            header = self._head[offset : offset + 4]
            header = header if len(header) == 4 else bytes(self._blob.at(offset, 4))
            offset += 4 + int.from_bytes(header[1:], "big")
            if not header or header[0] >= 0x80:
                break
        return offset

    @functools.cached_property
    def _block_prefix(self) -> bytes:
        return bytes(self._blob.at(self._first_block(), 4))

    def _find(self, wanted: int, known: list[tuple[int, int]]) -> int | None:
        """Where a block starts. `known` holds blocks' numbers and offsets, and gains those seen."""
        ceiling = self._blob.size
        for turn in range(_MAX_PROBES):
            low, low_offset = max(each for each in known if each[0] <= wanted)
            if low == wanted:
                return low_offset
            high, high_offset = min(each for each in known if each[0] > wanted)
            # Guess from the mean bitrate; where that is slow to arrive, halve the range.
            share = (wanted - low - 1) / (high - low) if turn < 4 or turn % 2 else 0.5
            offset = low_offset + 1 + int(share * (min(high_offset, ceiling) - low_offset))
            window = bytes(self._blob.at(offset, 5 * self._block))
            near = itertools.islice(_blocks_in(window, self._block_prefix), 4)
            found = [(number, offset + place) for number, place in near if low < number < high]
            known += found
            if not found or found[0][0] > wanted:
                ceiling = offset
        return None

    def _decode(self, audio: bytes, blocks: int) -> bytes:
        # All blocks are decoded in one call, so their number and size are bounded first.
        if len(audio) < 2 or _count_syncs(audio) > blocks + len(audio) // 4096 + 8:
            return b""
        av = _pyav()
        codec = av.CodecContext.create("flac", "r")
        codec.thread_count, codec.extradata = 1, self._head[_STREAM_INFO]
        codec.options = {"err_detect": "crccheck+explode", "max_samples": str(self._block)}
        try:
            decoded = codec.decode(av.Packet(audio))
        except av.FFmpegError:
            return b""
        return b"".join([memoryview(each.planes[0])[: 2 * each.samples] for each in decoded])


def _blocks_in(window: bytes, prefix: bytes) -> Iterator[tuple[int, int]]:
    """The number and place of each block whose header starts with `prefix` and has its checksum."""
    if len(prefix) < 4 or not prefix.startswith(b"\xff\xf8"):
        return
    extra = _SIZE_BYTES.get(prefix[2] >> 4, 0) + _RATE_BYTES.get(prefix[2] & 15, 0)
    place = -1
    while 0 <= (place := window.find(prefix, place + 1)) < len(window) - 4:
        # The number is coded as UTF-8 codes a character.
        ones = 8 - (window[place + 4] ^ 0xFF).bit_length()
        number, stop = window[place + 4] & 0x7F >> ones, place + 4 + max(ones, 1)
        for byte in window[place + 5 : stop]:
            number = number << 6 | byte & 0x3F
        if stop + extra < len(window) and not _crc8(window[place : stop + extra + 1]):
            yield number, place


def _crc8(data: bytes) -> int:
    crc, table = 0, _crc8_table()
    for byte in data:
        crc = table[crc ^ byte]
    return crc


@functools.cache
def _crc8_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [crc << 1 ^ 0x107 if crc & 0x80 else crc << 1 for crc in table]
    return table


def _count_syncs(audio: bytes) -> int:
    """How often the two bytes that start a block occur; by chance, once in 32768 places."""
    pairs = (np.frombuffer(audio, "<u2", (len(audio) - odd) // 2, odd) for odd in (0, 1))
    return sum(int(np.count_nonzero(each & 0xFEFF == 0xF8FF)) for each in pairs)
