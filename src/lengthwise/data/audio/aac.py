"""Parts of a long AAC stream, found by counting its packets.

FFmpeg's own seeking reads the file's whole index at each opening, and goes by timestamps, which
may be rounded. AAC's packets all hold the same count of samples, so a packet's number is exact.
"""

import array
from typing import Any, NamedTuple

import numpy as np

from lengthwise.data.audio.blobs import Blob, require_small
from lengthwise.data.audio.recording import Recording
from lengthwise.data.audio.source import damaged

# A packet's place is its offset, followed by this many bits of its size.
_SIZE_BITS = 20
# Packets overlap by one, and HE-AAC repeats the settings of its upper band about once a second.
_RUN_UP_SECONDS = 1
_HEADER = 6


class Packets(NamedTuple):
    """A stream's layout. `step`, `delay` and `count` are counts of frames of samples."""

    rate: int
    channels: int
    step: int
    delay: int
    count: int  # type: ignore[assignment]
    settings: bytes
    places: "array.array[int]"

    def table(self, count: int) -> np.ndarray:
        """As one array: `_HEADER` numbers, the decoder's settings, and each packet's place."""
        head = [*self[:4], count, len(self.settings), *self.settings]
        return np.concatenate([head, self.places]).astype(np.int64)


def scan_packets(blob: Blob, file: Any, stream: Any) -> Packets | None:
    """Decode the ends and count the rest. None if the stream is no plain run of AAC packets."""
    if stream.codec_context.name != "aac":
        return None
    places, last = array.array("q"), None
    opening: list[Any] = []
    for packet in file.demux(stream):
        if not packet.size:
            continue
        if packet.is_corrupt or packet.pos is None or packet.size >> _SIZE_BITS:
            return None
        # The first frame may be cut by the encoder's delay. The second is whole.
        if len(opening) < 2:
            opening += packet.decode()
            delayed_packets = len(places) + 1
        elif packet.is_discard:
            return None
        else:
            last = packet
        places.append(packet.pos << _SIZE_BITS | packet.size)
    # Where FFmpeg has skipped damaged bytes, or the container adds its own, the places are off.
    if last is None or blob.at(last.pos, last.size) != bytes(last):
        return None
    frame, ending = opening[-1], sum(each.samples for each in last.decode())
    delay = delayed_packets * frame.samples - sum(each.samples for each in opening)
    if delay < 0 or ending > frame.samples:
        return None
    count = (len(places) - 1) * frame.samples + ending - delay
    layout = frame.sample_rate, len(frame.layout.channels), frame.samples
    return Packets(*layout, delay, count, stream.codec_context.extradata or b"", places)


class AacRecording(Recording):
    def __init__(self, av: Any, blob: Blob, table: np.ndarray) -> None:
        self._av, self._blob = av, blob
        header = table[:_HEADER].tolist()
        self.rate, self.channels, self._step, self._delay, self.frames, size = header
        self._settings = bytes(table[_HEADER : _HEADER + size].tolist())
        self._places = table[_HEADER + size :]

    def read(self, first: int, last: int) -> np.ndarray:
        step, first, last = self._step, first + self._delay, last + self._delay
        wanted = range(first // step, -(-last // step))
        begin = max(wanted.start - _RUN_UP_SECONDS * self.rate // step - 1, 0)
        offsets, sizes = np.divmod(self._places[begin : wanted.stop], 1 << _SIZE_BITS)
        start, size = int(offsets.min()), int((offsets + sizes).max() - offsets.min())
        require_small(size)
        content = memoryview(self._blob.at(start, size))
        codec = self._av.CodecContext.create("aac", "r")
        codec.thread_count, codec.extradata = 1, self._settings or None
        out = np.empty((len(wanted), step, self.channels), np.float32)
        spans = zip((offsets - start).tolist(), sizes.tolist(), strict=True)
        for row, (offset, size) in enumerate(spans, begin - wanted.start):
            try:
                frames = codec.decode(self._av.Packet(bytes(content[offset : offset + size])))
            except self._av.FFmpegError as error:
                raise damaged(f"it is truncated or corrupt (FFmpeg: {error})") from None
            if row >= 0:
                out[row] = self._samples(frames)
        return out.reshape(-1, self.channels)[first % step :][: last - first]

    def _samples(self, frames: list[Any]) -> np.ndarray:
        if len(frames) == 1 and frames[0].sample_rate == self.rate:
            samples = frames[0].to_ndarray().T
            if samples.shape == (self._step, self.channels):
                return samples
        raise damaged("its sample rate or channels change part of the way through")
