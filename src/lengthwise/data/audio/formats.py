"""Tell a recording's format from its bytes, check that it is whole, and pick its decoder."""

import re

from lengthwise.data.audio import mp3
from lengthwise.data.audio.ffmpeg import container_of, open_with_ffmpeg
from lengthwise.data.audio.recording import Recording
from lengthwise.data.audio.sndfile import SndfileRecording, Unrecognised
from lengthwise.data.audio.source import Fault, damaged, truncated
from lengthwise.data.audio.storage import Blob
from lengthwise.data.audio.wav import PcmRecording, parse_wav

_HEAD = 512
_LARGEST_OGG_PAGE = 27 + 255 + 255 * 255
_OGG_LAST_PAGE = 4
_OGG_RUN_UP = 48000
_MP3_SEARCH = 1 << 17


def open_recording(blob: Blob) -> Recording:
    head = bytes(blob.at(0, _HEAD))
    if not head:
        raise Fault("is empty (0 bytes). Restore it, or remove it from the corpus.")
    try:
        if head.startswith((b"RIFF", b"RIFX", b"RF64")) and head[8:12] == b"WAVE":
            return _open_wav(blob, head)
        if head.startswith(b"fLaC"):
            return SndfileRecording(blob)
        if head.startswith(b"OggS"):
            return _open_ogg(blob, head)
        if head.startswith(b"NIST_1A"):
            return _open_sphere(blob)
        return _open_other(blob, head)
    except Unrecognised as reason:
        raise damaged(f"its header cannot be read ({reason})") from None


def _open_wav(blob: Blob, head: bytes) -> Recording:
    layout = parse_wav(blob, head)
    return SndfileRecording(blob) if layout.sample_type is None else PcmRecording(blob, layout)


def _open_ogg(blob: Blob, head: bytes) -> Recording:
    tail = bytes(blob.at(max(0, blob.size - _LARGEST_OGG_PAGE), _LARGEST_OGG_PAGE))
    page = tail[max(tail.rfind(b"OggS\0"), 0) :].ljust(27, b"\xff")
    size = 27 + page[26] + sum(page[27 : 27 + page[26]])
    if not page.startswith(b"OggS") or len(page) < size or not page[5] & _OGG_LAST_PAGE:
        raise truncated("its last Ogg page is missing or incomplete")
    if page[14:18] != head[14:18]:
        raise Fault("holds several Ogg streams, and only one would be read. Convert it to FLAC.")
    if b"\x7fFLAC" in head[:64] or b"Speex" in head[:64]:
        return open_with_ffmpeg(blob, "ogg")
    return SndfileRecording(blob, run_up=_OGG_RUN_UP)


def _open_sphere(blob: Blob) -> Recording:
    header = bytes(blob.at(0, 4096)).partition(b"end_head")[0]
    if b"shorten" in header:
        recording = open_with_ffmpeg(blob, "nistsphere")
    else:
        recording = SndfileRecording(blob)
    stated = re.search(rb"sample_count -i (\d{1,18})", header)
    # Some two-channel corpora count the samples of both channels.
    if stated and recording.frames < int(stated[1]) != recording.frames * recording.channels:
        raise truncated(f"it states {int(stated[1])} samples and {recording.frames} are there")
    return recording


def _open_other(blob: Blob, head: bytes) -> Recording:
    offset = 0
    while size := mp3.id3_size(head[:10]):
        offset += size
        head = bytes(blob.at(offset, _HEAD))
    if container := container_of(head):
        return open_with_ffmpeg(blob, container)
    if mp3.parse_frame(head[:4]):
        return mp3.open_mp3(blob, offset)
    if not head.startswith((b"fLaC", b"FORM", b".snd", b"dns.", b"caff", b"riff")):
        found = mp3.find_frame(bytes(blob.at(offset, _MP3_SEARCH)))
        if found is not None:
            return mp3.open_mp3(blob, offset + found)
        raise Fault(_not_audio(head))
    recording = SndfileRecording(blob)
    recording.require_unshortened()
    return recording


def _not_audio(head: bytes) -> str:
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not audio. Run `git lfs pull` in its repository."
    return (
        f"is not audio in a known format: it starts with {head[:16]!r}. "
        "Correct the path, or convert the file to WAV or FLAC."
    )
