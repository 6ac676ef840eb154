"""The shortest way from a small 16-bit mono WAV file to its samples: one read and no decoder."""

import os
import struct

import numpy as np

from lengthwise.data.audio.decoding import INT16_SCALE, Row, is_near
from lengthwise.data.audio.source import Source
from lengthwise.data.audio.storage import READ_FLAGS

_HEADER = 44
_MAX_SECONDS = 120
_SCALE = float(INT16_SCALE)
_INT16 = np.dtype("<i2")


def read_plain_wavs(sources: list[Source], rate: int) -> list[Row | None]:
    """The samples of each whole file that has the classic 44-byte header, at `rate`.

    Anything else gives None, faults included: the general decoder reads or explains those.
    """
    expected = struct.pack("<8sIHHIIHH4s", b"WAVEfmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data")
    rows: list[Row | None] = [None] * len(sources)
    misses = 0
    for position, source in enumerate(sources):
        path, duration, stamp, start, stop, _, channel, offset, size, cell, data, _, run, _ = source
        if start or channel or offset or run or not (stop is size is cell is data is None):
            continue
        if not (duration and 0 < duration < _MAX_SECONDS and path.endswith((".wav", ".WAV"))):
            continue
        budgeted = round(duration * rate)
        try:
            descriptor = os.open(path, READ_FLAGS)
            try:
                content = os.read(descriptor, _HEADER + 2 * budgeted + rate // 2)
            finally:
                os.close(descriptor)
        except (OSError, ValueError):
            continue
        count = int.from_bytes(content[40:44], "little") // 2
        if (
            content[8:40] == expected
            and content[:4] == b"RIFF"
            and 0 < count <= (len(content) - _HEADER) // 2
            and (count == budgeted or (not stamp and is_near(count / rate, duration)))
        ):
            rows[position] = np.frombuffer(content, _INT16, count, _HEADER), _SCALE
        elif (misses := misses + 1) > 1 + position // 2:
            break  # Another kind of corpus; do not read all of it twice.
    return rows
