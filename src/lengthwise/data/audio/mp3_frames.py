"""The frames of an MPEG audio stream."""

import array
import functools
import struct
from typing import NamedTuple

from lengthwise.data.audio.source import damaged, truncated

# By version bits: MPEG 2.5, 2 and 1.
_RATES = {0: (11025, 12000, 8000), 2: (22050, 24000, 16000), 3: (44100, 48000, 32000)}
_MPEG1_KILOBITS = {
    2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_MPEG2_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_DECODER_DELAY = 529
_MAX_JUNK = 1 << 16
_END_TAGS = (b"TAG", b"APETAGEX", b"LYRICSBEGIN")


class Mp3Frame(NamedTuple):
    size: int
    samples: int
    rate: int
    is_mono: bool

    @property
    def stream(self) -> tuple[int, int, bool]:
        return self.samples, self.rate, self.is_mono

    @property
    def side_info_size(self) -> int:
        return ((17, 9), (32, 17))[self.rate >= 32000][self.is_mono]


class LengthHeader(NamedTuple):
    """What a Xing or Info frame states (0 where it does not), and the samples that it trims."""

    frames: int
    size: int
    delay: int


@functools.lru_cache(maxsize=1024)
def parse_frame(header: bytes) -> Mp3Frame | None:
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
    return Mp3Frame(samples * kilobits * 125 // rate + padding, samples, rate, header[3] >> 6 == 3)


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
        position = offset
        streams: list[tuple[int, int, bool]] = []
        while len(streams) < 3 and (frame := parse_frame(data[position : position + 4])):
            position += frame.size
            streams.append(frame.stream)
        if len(set(streams)) == 1 and (len(streams) == 3 or position == len(data)):
            return offset
        offset += 1
    return None


def parse_length_header(head: bytes, frame: Mp3Frame) -> LengthHeader | None:
    fields = head[4 + frame.side_info_size : frame.size].ljust(144, b"\0")
    if not fields.startswith((b"Xing", b"Info")):
        return None
    flags, frames, size = struct.unpack_from(">III", fields, 4)
    encoder = fields[8 + sum(n for bit, n in enumerate((4, 4, 100, 4)) if flags >> bit & 1) :]
    delay = int.from_bytes(encoder[21:23], "big") >> 4 if encoder[0] else 0
    return LengthHeader(frames * (flags & 1), size * (flags & 3 == 3), delay + _DECODER_DELAY)


def frame_starts(data: bytes, first: Mp3Frame) -> "array.array[int]":
    """Where each frame of the stream starts."""
    starts, offset, stream = array.array("q"), 0, first.stream
    while offset < len(data):
        frame = parse_frame(data[offset : offset + 4])
        if frame is None:
            if (resumed := _after_tag(data, offset)) is None:
                break
            offset = resumed
        elif frame.stream != stream:
            raise damaged("its sample rate or channels change part of the way through")
        elif offset + frame.size > len(data):
            raise truncated("it ends inside a frame")
        else:
            starts.append(offset)
            offset += frame.size
    return starts


def _after_tag(data: bytes, offset: int) -> int | None:
    """Where frames go on after a tag or zeros, or None at the end. Other bytes are lost audio."""
    tag_size = id3_size(data[offset : offset + 10])
    resumed = find_frame(data, offset + tag_size)
    if tag_size or data.startswith(_END_TAGS, offset) or not data[offset:resumed].strip(b"\0"):
        return resumed
    if resumed is None and b"APETAGEX" in data[-160:]:
        return None
    raise damaged(f"it is truncated or corrupt {offset} bytes into its frames")
