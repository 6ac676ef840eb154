"""WAV headers, and plain PCM read without a decoder."""

import struct
from typing import NamedTuple

import numpy as np

from lengthwise.data.audio.blobs import Blob
from lengthwise.data.audio.recording import Recording, normalize
from lengthwise.data.audio.source import damaged, truncated

_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_SAMPLE_TYPES = {
    (_PCM, 8): "u1",
    (_PCM, 16): "<i2",
    (_PCM, 24): "V3",
    (_PCM, 32): "<i4",
    (_FLOAT, 32): "<f4",
    (_FLOAT, 64): "<f8",
}
_MAX_CHUNKS = 1000


class WavLayout(NamedTuple):
    """`sample_type` is None for an encoding that needs a decoder."""

    rate: int
    channels: int
    sample_type: np.dtype | None
    data_offset: int
    data_size: int


def parse_wav(blob: Blob, head: bytes) -> WavLayout:
    """Find the samples of a RIFF, RIFX or RF64 file, and check that they are all there."""
    order = ">" if head.startswith(b"RIFX") else "<"

    def at(offset: int, size: int) -> bytes:
        data = head[offset : offset + size] if offset + size <= len(head) else blob.at(offset, size)
        if len(data) < size:
            raise truncated("it ends before its samples start")
        return bytes(data)

    offset, encoding, long_size = 12, None, None
    for _ in range(_MAX_CHUNKS):
        name, size = struct.unpack(order + "4sI", at(offset, 8))
        offset += 8
        if name == b"fmt " and size >= 16:
            encoding = _parse_encoding(at(offset, min(size, 26)), order)
        elif name == b"ds64":
            long_size = struct.unpack("<Q", at(offset + 8, 8))[0]
        elif name == b"data":
            if encoding is None:
                break
            stated = size if long_size is None or size != 0xFFFFFFFF else long_size
            riff_end = 8 + struct.unpack_from(order + "I", head, 4)[0]
            return WavLayout(*encoding, offset, _data_size(blob, offset, stated, riff_end))
        offset += size + size % 2
    raise damaged("its WAV header lacks a format chunk followed by a data chunk")


def _parse_encoding(chunk: bytes, order: str) -> tuple[int, int, np.dtype | None]:
    tag, channels, rate, _, frame_size, bits = struct.unpack_from(order + "HHIIHH", chunk)
    if tag == _EXTENSIBLE and len(chunk) == 26:
        tag = struct.unpack_from(order + "H", chunk, 24)[0]
    if channels == 0:
        raise damaged("its header states no channels")
    is_plain = order == "<" and frame_size * 8 == channels * bits and (tag, bits) in _SAMPLE_TYPES
    return rate, channels, np.dtype(_SAMPLE_TYPES[tag, bits]) if is_plain else None


def _data_size(blob: Blob, offset: int, stated: int, riff_end: int) -> int:
    present = blob.size - offset
    if stated == 0 and (riff_end != blob.size or riff_end <= offset):
        return present
    if stated <= present:
        if present - stated >= 1 << 32:
            raise damaged("it is larger than the 4 GiB that a WAV header can state")
        return stated
    # A writer that cannot seek back leaves a size near 2^31 or 2^32: sox, ffmpeg and arecord do.
    if 0x7FFF0000 <= stated <= 0x80000000 or 0xFFFF0000 <= stated < 1 << 32:
        return present
    raise truncated(f"its header states {stated} bytes of samples and {present} are there")


class PcmRecording(Recording):
    def __init__(self, blob: Blob, layout: WavLayout) -> None:
        assert layout.sample_type is not None
        self._blob, self._offset, self._type = blob, layout.data_offset, layout.sample_type
        self._frame_size = layout.channels * self._type.itemsize
        self.rate, self.channels = layout.rate, layout.channels
        self.frames = layout.data_size // self._frame_size

    def read(self, first: int, last: int) -> np.ndarray:
        size = (last - first) * self._frame_size
        data = self._blob.at(self._offset + first * self._frame_size, size)
        if len(data) < size:
            raise truncated("it ended while it was being read")
        if self._type.itemsize == 3:
            widened = np.zeros((size // 3, 4), np.uint8)
            widened[:, 1:] = np.frombuffer(data, np.uint8).reshape(-1, 3)
            samples = widened.view("<i4")
        else:
            samples = np.frombuffer(data, self._type)
        return normalize(samples).reshape(-1, self.channels)
