"""M4A and the other formats that libsndfile lacks, through PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np

from lengthwise.data.audio.aac import AacRecording, scan_packets
from lengthwise.data.audio.blobs import Blob, require_small
from lengthwise.data.audio.recording import ArrayRecording, Recording
from lengthwise.data.audio.source import Fault, damaged, truncated
from lengthwise.data.audio.spooling import seek_table, spooled
from lengthwise.errors import import_extra

# A stated length may differ from the decoded one by the codec's priming and last frame.
_SLACK_SECONDS = 0.15
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


def container_of(head: bytes) -> str | None:
    """FFmpeg's name for a container. It is never left to guess: a playlist would open URLs."""
    if head[4:8] == b"ftyp":
        return "mp4"
    if len(head) > 1 and head[0] == 0xFF and head[1] & 0xF6 == 0xF0:
        return "aac"
    signatures = {b"\x1aE\xdf\xa3": "matroska", b"0&\xb2u": "asf", b"#!AM": "amr", b"wvpk": "wv"}
    return signatures.get(head[:4])


def open_with_ffmpeg(blob: Blob, container: str) -> Recording:
    """The first audio stream. Long AAC is decoded as it is asked for, and the rest at once."""
    av = import_extra("av", "av", f"Decoding {container} audio")
    if blob.key and container in ("mp4", "aac"):
        table = seek_table(blob.key, lambda: _scan(av, blob, container))
        if table[0]:
            return AacRecording(av, blob, table)
    data, (rate, channels, count) = spooled(blob.key, partial(_decode, av, blob, container))
    return ArrayRecording(np.frombuffer(data, np.float32).reshape(-1, channels)[:count], rate)


@contextmanager
def _opened(av: Any, blob: Blob, container: str) -> Iterator[tuple[Any, Any]]:
    size = _stated_size(blob, container)
    if size > blob.size:
        raise truncated(f"it states {size} bytes and {blob.size} are there")
    blob.seek(0)
    # Before PyAV 19, a tag that is not UTF-8 is an error without this option. Later it is gone.
    tags = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with av.open(blob, "r", format=container, **tags) as file:
            if not file.streams.audio or file.streams.audio[0].codec_context is None:
                raise Fault("has no audio stream that FFmpeg decodes. Convert it to FLAC.")
            yield file, file.streams.audio[0]
    except (av.FFmpegError, ValueError, EOFError) as error:
        raise damaged(f"it is truncated or corrupt (FFmpeg: {error})") from None
    if blob.failure:  # FFmpeg took the failed read for the end of the file.
        raise blob.failure


def _true_count(decoded: int, rate: int, stated: float | None, container: str) -> int:
    if stated and decoded / rate < stated - _SLACK_SECONDS:
        raise truncated(f"it states {stated:.2f} s and {decoded / rate:.2f} s decode")
    if stated and container == "mp4" and decoded / rate < stated + _SLACK_SECONDS:
        return min(round(stated * rate), decoded)  # The rest pads the last frame.
    return decoded


def _scan(av: Any, blob: Blob, container: str) -> np.ndarray:
    """The table of an `AacRecording`, or a single zero if there can be none."""
    with _opened(av, blob, container) as (file, stream):
        found = scan_packets(blob, file, stream)
        stated = _stated_seconds(file, stream, container)
    if found is None:
        return np.zeros(1, np.int64)
    return found.table(_true_count(found.count, found.rate, stated, container))


def _stated_size(blob: Blob, container: str) -> int:
    """Where the outermost boxes say that the file ends, or 0 if they do not say."""
    if container == "matroska":
        before, _, segment = bytes(blob.at(0, 128)).partition(_MATROSKA_SEGMENT)
        if len(segment) < 8:
            return 0
        width = 9 - segment[0].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(segment[:width], "big") & unknown
        return 0 if size == unknown else len(before) + len(_MATROSKA_SEGMENT) + width + size
    end = 0
    while container == "mp4" and len(box := bytes(blob.at(end, 16))) >= 8 and box[4:8].isalpha():
        size = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4], "big")
        if size < 8 or box.startswith(b"TAG"):
            break
        end += size
    return end


def _decode(av: Any, blob: Blob, container: str, output: IO[bytes]) -> tuple[int, int, int]:
    """Write float32 frames, and return their rate, channels and true count."""
    to_float = av.AudioResampler(format="fltp")
    rate = channels = count = 0
    with _opened(av, blob, container) as (file, stream):
        for packet in file.demux(stream):
            if packet.is_corrupt:
                raise truncated("it ends inside a packet")
            for frame in (each for one in packet.decode() for each in to_float.resample(one)):
                samples = frame.to_ndarray()
                rate, channels, count = frame.sample_rate, len(samples), count + frame.samples
                require_small(output.tell() + samples.nbytes)
                output.write(samples.T.tobytes())
        stated = _stated_seconds(file, stream, container)
    if not count:
        raise truncated("no samples decode")
    return rate, channels, _true_count(count, rate, stated, container)


def _stated_seconds(file: Any, stream: Any, container: str) -> float | None:
    if container in ("mp4", "wv") and stream.duration:
        return float(stream.duration * stream.time_base)
    if container == "matroska" and file.duration and len(file.streams) == 1:
        return file.duration / 1e6
    return None  # The others only estimate from the bitrate.
