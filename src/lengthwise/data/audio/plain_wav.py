"""The shortest way from 16-bit mono WAV files to a batch: one read each, and no decoder.

The files of a corpus mostly come from one tool, so their headers differ only in two sizes.
One header is parsed, and the others are compared with it all at once.
"""

import contextlib
import os
from typing import NamedTuple

import numpy as np

from lengthwise.data.audio.blobs import READ_FLAGS, FileBlob
from lengthwise.data.audio.source import Fault, Source
from lengthwise.data.audio.wav import parse_wav

_MAX_HEADER = 4096
_MAX_SECONDS = 120
# Stated durations are often rounded to 10 ms.
_SLACK_SECONDS = 0.011


class PlainWavs(NamedTuple):
    """int16 rows, zero after their counts. A count of 0 leaves a source to the general decoder."""

    samples: np.ndarray
    counts: np.ndarray


def read_plain_wavs(sources: list[Source], rate: int) -> PlainWavs | None:
    """Read the whole local files that are like the first. Faults are not explained here."""
    if not sources or not hasattr(os, "preadv") or not _is_whole_wav(sources[0]):
        return None
    header = _plain_header(sources[0], rate)
    if header is None:
        return None
    seconds = np.array([each.duration if _is_whole_wav(each) else 0 for each in sources])
    budgeted, slack = np.rint(seconds * rate).astype(np.int64), round(_SLACK_SECONDS * rate)
    files = np.empty((len(sources), len(header) + 2 * (int(budgeted.max()) + slack)), np.uint8)
    sizes = _read_files(sources, budgeted.tolist(), files)

    counts = files[:, len(header) - 4 : len(header)].copy().view("<u4")[:, 0].astype(np.int64) // 2
    differs = files[:, : len(header) - 4] != np.frombuffer(header[:-4], np.uint8)
    differs[:, 4:8] = False
    allowed = np.array([0 if each.stamp else slack for each in sources])
    ends = len(header) + 2 * counts
    counts *= ~differs.any(1) & (ends <= sizes) & (np.abs(counts - budgeted) <= allowed)
    for row, end in zip(files, ends.tolist(), strict=True):
        row[end:] = 0
    return PlainWavs(files[:, len(header) :].view("<i2"), counts)


def _is_whole_wav(source: Source) -> bool:
    path, duration, _, start, stop, _, channel, _, size, cell, data, _, is_command = source[:13]
    if start or channel or is_command or (size and size < 0) or not (stop is cell is data is None):
        return False
    is_short = duration is not None and 0 < duration < _MAX_SECONDS
    return is_short and path.endswith((".wav", ".WAV", ".tar"))


def _plain_header(source: Source, rate: int) -> bytes | None:
    try:
        with contextlib.closing(
            FileBlob(source.path, source.byte_offset, source.byte_size)
        ) as blob:
            head = bytes(blob.at(0, _MAX_HEADER))
            if head[:4] != b"RIFF" or head[8:12] != b"WAVE":
                return None
            layout = parse_wav(blob, head)
    except (Fault, OSError, ValueError):
        return None
    is_plain = layout[:2] == (rate, 1) and str(layout.sample_type) == "int16"
    return head[: layout.data_offset] if is_plain and layout.data_offset <= len(head) else None


def _read_files(sources: list[Source], wanted: list[int], files: np.ndarray) -> np.ndarray:
    """Read each into its row, and return how many bytes came."""
    memory, width, sizes = files.data.cast("B"), files.shape[1], [0] * len(sources)
    for position, source in enumerate(sources):
        if not wanted[position]:
            continue
        row = memory[position * width : (position + 1) * width][: source.byte_size]
        try:
            descriptor = os.open(source.path, READ_FLAGS)
            try:
                sizes[position] = os.preadv(descriptor, (row,), source.byte_offset)
            finally:
                os.close(descriptor)
        except (OSError, ValueError, OverflowError):
            continue
    return np.array(sizes)
