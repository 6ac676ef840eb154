"""MP3 at its true length, with exact seeking.

Without a length header, libsndfile guesses the length from the first frame and stops there. Its
seeks scan the file each time, and print errors. So it is handed just the frames to decode.
"""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np

from lengthwise.data.audio.blobs import Blob, MemoryBlob, require_small
from lengthwise.data.audio.mp3_frames import (
    Mp3Frame,
    frame_starts,
    parse_frame,
    parse_length_header,
)
from lengthwise.data.audio.recording import Recording
from lengthwise.data.audio.sndfile import SndfileRecording
from lengthwise.data.audio.source import damaged, truncated
from lengthwise.data.audio.spooling import seek_table

# A frame may borrow bytes from earlier ones: over twenty of them at the lowest bitrate.
_RUN_UP_FRAMES = 32
_LARGEST_FRAME = 1729
_ID3V1_SIZE = 128


class Mp3Recording(Recording):
    """The MP3 whose first frame is at `offset`."""

    def __init__(self, blob: Blob, offset: int) -> None:
        head = bytes(blob.at(offset, 256))
        frame = parse_frame(head[:4])
        assert frame is not None
        self._blob, self._offset, self._frame = blob, offset, frame
        self._header = parse_length_header(head, frame)
        self.rate, self.channels = frame.rate, 1 if frame.is_mono else 2
        self._whole: Recording | None = None
        if self._header_fits():
            self._whole = SndfileRecording(blob, run_up=None)
        self.frames = self._whole.frames if self._whole else len(self._starts) * frame.samples

    def _header_fits(self) -> bool:
        """False also for files that were joined, whose header covers only the first."""
        if self._header is None or not self._header.frames:
            return False
        if 0 <= self._blob.size - self._offset - self._header.size <= _ID3V1_SIZE:
            return True
        stated, present = self._header.frames, len(self._starts)
        # Encoders differ on whether the header counts itself.
        if present < stated - 1:
            raise truncated(f"its header states {stated} frames and {present} are there")
        return present <= stated

    @functools.cached_property
    def _starts(self) -> Sequence[int]:
        starts = seek_table(self._blob.key, self._scan).data
        return starts[1:] if self._header else starts

    def _scan(self) -> np.ndarray:
        require_small(self._blob.size)
        content = bytes(self._blob.at(self._offset, self._blob.size))
        return np.array(frame_starts(content, self._frame), np.uint32)

    def read(self, first: int, last: int) -> np.ndarray:
        step = self._frame.samples
        delay = self._header.delay if self._whole and self._header else 0
        begin = max((first + delay) // step - _RUN_UP_FRAMES, 0)
        if self._whole and begin == 0:
            return self._whole.read(first, last)
        starts = self._starts[begin : (last + delay) // step + 2]
        if not len(starts):
            raise truncated(f"sample {first} of {self.frames} is not there")
        excerpt = SndfileRecording(
            MemoryBlob(self._excerpt(starts)),
            lead_in=step + delay - begin * step,
            frames=self.frames,
            run_up=None,
        )
        with contextlib.closing(excerpt):
            return excerpt.read(first, last)

    def _excerpt(self, starts: Sequence[int]) -> bytes:
        """Those frames, after one so small that libsndfile's guess is never short."""
        size = starts[-1] - starts[0] + _LARGEST_FRAME
        data = bytes(self._blob.at(self._offset + starts[0], size))
        frames, available = [_silent_frame(data[:4])], 0
        for start in starts:
            start -= starts[0]
            frame = parse_frame(data[start : start + 4])
            if frame is None:
                raise damaged("it changed while it was being read")
            content = data[start : start + frame.size]
            if available < 512 and content[1] & 6 == 2:
                content, available = _within_reservoir(content, frame, available)
            frames.append(content)
        return b"".join(frames)

    def close(self) -> None:
        if self._whole:
            self._whole.close()


def _silent_frame(like: bytes) -> bytes:
    """A frame of the same stream at the lowest bitrate, with no checksum and no padding."""
    header = bytes([0xFF, like[1] | 1, 0x10 | like[2] & 0x0C, like[3]])
    frame = parse_frame(header)
    assert frame is not None
    return header.ljust(frame.size, b"\0")


def _within_reservoir(content: bytes, frame: Mp3Frame, available: int) -> tuple[bytes, int]:
    """Silence a layer III frame that borrows more bytes than came before, but keep its own.

    Returns the frame, and how many bytes the next may borrow.
    """
    start = 4 if content[1] & 1 else 6
    stop, shift = start + frame.side_info_size, 7 if frame.rate >= 32000 else 8
    if int.from_bytes(content[start : start + 2], "big") >> shift > available:
        side_info = (available << shift).to_bytes(2, "big").ljust(stop - start, b"\0")
        content = content[:start] + side_info + content[stop:]
    return content, available + max(len(content) - stop, 0)
