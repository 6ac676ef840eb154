"""The true length of an MP3, which libsndfile guesses from one frame if no header states it."""

import functools
import struct
from typing import NamedTuple

from lengthwise.data.audio.recording import Recording
from lengthwise.data.audio.sndfile import SndfileRecording
from lengthwise.data.audio.source import damaged, truncated
from lengthwise.data.audio.storage import Blob, MemoryBlob, require_small

# By version bits: MPEG 2.5, 2 and 1.
_RATES = {0: (11025, 12000, 8000), 2: (22050, 24000, 16000), 3: (44100, 48000, 32000)}
_MPEG1_KILOBITS = {
    2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_MPEG2_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
# A frame may borrow bits from earlier ones: over twenty of them at the lowest bitrate.
_RUN_UP_FRAMES = 32
_MAX_JUNK = 1 << 16
_END_TAGS = (b"TAG", b"APETAGEX", b"LYRICSBEGIN")


class Frame(NamedTuple):
    size: int
    samples: int
    rate: int
    is_mono: bool

    @property
    def stream(self) -> tuple[int, int, bool]:
        return self.samples, self.rate, self.is_mono


@functools.lru_cache(maxsize=1024)
def parse_frame(header: bytes) -> Frame | None:
    """The layer II or III frame that four bytes start, if they start one."""
    if len(header) < 4 or header[0] != 0xFF or header[1] < 0xE0:
        return None
    version, layer = header[1] >> 3 & 3, 4 - (header[1] >> 1 & 3)
    bitrate_index, rate_index, padding = header[2] >> 4, header[2] >> 2 & 3, header[2] >> 1 & 1
    if version == 1 or layer not in (2, 3) or bitrate_index in (0, 15) or rate_index == 3:
        return None
    kilobits = (_MPEG1_KILOBITS[layer] if version == 3 else _MPEG2_KILOBITS)[bitrate_index - 1]
    samples = 1152 if version == 3 or layer == 2 else 576
    rate = _RATES[version][rate_index]
    return Frame(samples * kilobits * 125 // rate + padding, samples, rate, header[3] >> 6 == 3)


def id3_size(header: bytes) -> int:
    """The size of the ID3v2 tag that ten bytes start, or 0."""
    if len(header) < 10 or not header.startswith(b"ID3"):
        return 0
    size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(header[9:5:-1]))
    return size + (20 if header[5] & 0x10 else 10)


def find_frame(data: bytes, offset: int = 0) -> int | None:
    """The next offset with three frames in a row, or with frames up to the end of `data`."""
    limit = offset + _MAX_JUNK
    while (offset := data.find(b"\xff", offset, limit)) >= 0:
        position, streams = offset, []
        while len(streams) < 3 and (frame := parse_frame(data[position : position + 4])):
            position += frame.size
            streams.append(frame.stream)
        if len(set(streams)) == 1 and (len(streams) == 3 or position == len(data)):
            return offset
        offset += 1
    return None


def open_mp3(blob: Blob, offset: int) -> Recording:
    """Open the MP3 whose first frame is at `offset`."""
    head = bytes(blob.at(offset, 64))
    frame = parse_frame(head[:4])
    assert frame is not None
    run_up = _RUN_UP_FRAMES * frame.samples
    stated_frames, stated_bytes = _length_header(head, frame)
    present = blob.size - offset
    if stated_frames and stated_bytes and 0 <= present - stated_bytes <= 128:
        return SndfileRecording(blob, run_up=run_up)

    require_small(present)
    frames = _split_frames(bytes(blob.at(offset, present)), frame)
    if stated_frames is not None:
        del frames[0]
    if stated_frames and len(frames) < stated_frames - 1:
        raise truncated(f"its header states {stated_frames} frames and {len(frames)} are there")
    if stated_frames and len(frames) <= stated_frames:
        return SndfileRecording(blob, run_up=run_up)
    # With the smallest possible frame in front, the guess is never short of the truth.
    return SndfileRecording(
        MemoryBlob(b"".join([_silent_frame(head), *frames])),
        lead_in=frame.samples,
        frames=len(frames) * frame.samples,
        run_up=run_up,
    )


def _length_header(head: bytes, frame: Frame) -> tuple[int | None, int]:
    """The frames and bytes that a Xing header states: 0 if left out, None frames if no header."""
    side_info = ((17, 9), (32, 17))[frame.rate >= 32000][frame.is_mono]
    fields = head[4 + side_info :].ljust(16, b"\0")
    if not fields.startswith((b"Xing", b"Info")):
        return None, 0
    flags, frames, size = struct.unpack_from(">III", fields, 4)
    return frames if flags & 1 else 0, size if flags & 3 == 3 else 0


def _split_frames(data: bytes, first: Frame) -> list[memoryview]:
    view, frames, offset = memoryview(data), [], 0
    while offset < len(data):
        frame = parse_frame(data[offset : offset + 4])
        if frame is None:
            if (resumed := _after_tag(data, offset)) is None:
                break
            offset = resumed
        elif frame.stream != first.stream:
            raise damaged("its sample rate or channels change part of the way through")
        elif offset + frame.size > len(data):
            raise truncated("it ends inside a frame")
        else:
            frames.append(view[offset : offset + frame.size])
            offset += frame.size
    return frames


def _after_tag(data: bytes, offset: int) -> int | None:
    """Where frames go on after a tag or zeros, or None at the end. Other bytes are lost audio."""
    tag_size = id3_size(data[offset : offset + 10])
    resumed = find_frame(data, offset + tag_size)
    if tag_size or data.startswith(_END_TAGS, offset) or not data[offset:resumed].strip(b"\0"):
        return resumed
    if resumed is None and b"APETAGEX" in data[-160:]:
        return None
    raise damaged(f"it is truncated or corrupt {offset} bytes into its frames")


def _silent_frame(like: bytes) -> bytes:
    """A frame of the same stream at the lowest bitrate, with no checksum and no padding."""
    header = bytes([0xFF, like[1] | 1, 0x10 | like[2] & 0x0C, like[3]])
    frame = parse_frame(header)
    assert frame is not None
    return header.ljust(frame.size, b"\0")
