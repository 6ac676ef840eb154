"""M4A and the other formats that libsndfile lacks, through PyAV."""

from typing import Any

import numpy as np

from lengthwise.data.audio.recording import ArrayRecording, Recording
from lengthwise.data.audio.source import Fault, damaged, truncated
from lengthwise.data.audio.storage import Blob, require_small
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
    """Decode the first audio stream, all of it: these containers state no exact length."""
    av = import_extra("av", "av", f"Decoding {container} audio")
    size = _stated_size(blob, container)
    if size > blob.size:
        raise truncated(f"it states {size} bytes and {blob.size} are there")
    blob.seek(0)
    try:
        with av.open(blob, "r", format=container, metadata_errors="ignore") as file:
            if not file.streams.audio or file.streams.audio[0].codec_context is None:
                raise Fault("has no audio stream that FFmpeg decodes. Convert it to FLAC.")
            stream = file.streams.audio[0]
            samples, rate = _decode(av, file, stream)
            stated = _stated_seconds(file, stream, container)
    except (av.FFmpegError, ValueError, EOFError) as error:
        raise damaged(f"it is truncated or corrupt (FFmpeg: {error})") from None
    if stated and len(samples) / rate < stated - _SLACK_SECONDS:
        raise truncated(f"it states {stated:.2f} s and {len(samples) / rate:.2f} s decode")
    if stated and container == "mp4" and len(samples) / rate < stated + _SLACK_SECONDS:
        samples = samples[: round(stated * rate)]  # The rest pads the last frame.
    return ArrayRecording(samples, rate)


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


def _decode(av: Any, file: Any, stream: Any) -> tuple[np.ndarray, int]:
    to_float = av.AudioResampler(format="fltp")
    blocks, rate, size = [], 0, 0
    for packet in file.demux(stream):
        if packet.is_corrupt:
            raise truncated("it ends inside a packet")
        for frame in packet.decode():
            rate = frame.sample_rate
            for converted in to_float.resample(frame):
                blocks.append(converted.to_ndarray().T)
                size += blocks[-1].nbytes
                require_small(size)
    if not blocks:
        raise truncated("no samples decode")
    return np.concatenate(blocks), rate


def _stated_seconds(file: Any, stream: Any, container: str) -> float | None:
    if container in ("mp4", "wv") and stream.duration:
        return float(stream.duration * stream.time_base)
    if container == "matroska" and file.duration and len(file.streams) == 1:
        return file.duration / 1e6
    return None  # The others only estimate from the bitrate.
