"""Tell a recording's format from its bytes, check that it is whole, and pick its decoder."""

import re
import zlib

from lengthwise.data.audio.blobs import Blob
from lengthwise.data.audio.ffmpeg import container_of, open_with_ffmpeg
from lengthwise.data.audio.mp3 import Mp3Recording
from lengthwise.data.audio.mp3_frames import find_frame, id3_size, parse_frame
from lengthwise.data.audio.recording import Recording
from lengthwise.data.audio.sndfile import SndfileRecording, decoded_once
from lengthwise.data.audio.source import Fault, damaged, truncated
from lengthwise.data.audio.wav import PcmRecording, parse_wav

_HEAD = 512
_LARGEST_OGG_PAGE = 27 + 255 + 255 * 255
_OGG_LAST_PAGE = 4
_OGG_RUN_UP = 48000
_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_FLAC_LENGTH_BITS = (1 << 36) - 1
_MP3_SEARCH = 1 << 17
_SUFFIXES: dict[bytes | str, str] = {
    **dict.fromkeys((b"RIFF", b"RIFX", b"RF64"), "wav"),
    b"fLaC": "flac",
    b"OggS": "ogg",
    b"NIST": "sph",
    b"FORM": "aiff",
    b"caff": "caf",
    b".snd": "au",
    b"dns.": "au",
    b"riff": "w64",
    "mp4": "m4a",
    "aac": "aac",
    "matroska": "webm",
    "asf": "wma",
    "amr": "amr",
    "wv": "wv",
}


def open_recording(blob: Blob, *, whole: bool) -> Recording:
    """`whole` says that all of it will be read, so that nothing is worth keeping for later."""
    if whole:
        blob.identity = None
    head = bytes(blob.at(0, _HEAD))
    if not head:
        raise Fault("is empty (0 bytes). Restore it, or remove it from the corpus.")
    if head.startswith((b"RIFF", b"RIFX", b"RF64")) and head[8:12] == b"WAVE":
        return _open_wav(blob, head)
    if head.startswith(b"fLaC"):
        is_piped = not int.from_bytes(head[18:26], "big") & _FLAC_LENGTH_BITS
        return decoded_once(blob) if is_piped and blob.key else SndfileRecording(blob)
    if head.startswith(b"OggS"):
        return _open_ogg(blob, head)
    if head.startswith(b"NIST_1A"):
        return _open_sphere(blob)
    return _open_other(blob, head)


def suffix_of(content: bytes) -> str:
    """The usual file suffix, without its dot, for a recording that is known to decode."""
    head = content[id3_size(content[:10]) :][:_HEAD]
    if head.startswith(b"OggS") and b"OpusHead" in head[:64]:
        return "opus"
    return _SUFFIXES.get(container_of(head) or head[:4], "mp3")


def _open_wav(blob: Blob, head: bytes) -> Recording:
    layout = parse_wav(blob, head)
    if layout.sample_type is not None:
        return PcmRecording(blob, layout)
    recording = SndfileRecording(blob)
    if recording.can_seek or not blob.key:
        return recording
    recording.close()
    return decoded_once(blob)


def _open_ogg(blob: Blob, head: bytes) -> Recording:
    tail = bytes(blob.at(max(0, blob.size - _LARGEST_OGG_PAGE), _LARGEST_OGG_PAGE))
    page = tail[max(tail.rfind(b"OggS\0"), 0) :].ljust(27, b"\xff")
    size = _ogg_page_size(page)
    if not page.startswith(b"OggS") or len(page) < size or not page[5] & _OGG_LAST_PAGE:
        raise truncated("its last Ogg page is missing or incomplete")
    if page[14:18] != head[14:18]:
        raise Fault("holds several Ogg streams, and only one would be read. Convert it to FLAC.")
    if b"\x7fFLAC" in head[:64] or b"Speex" in head[:64]:
        return open_with_ffmpeg(blob, "ogg")
    # These two pages give the length. A decoder skips a damaged one, and the audio is shorter.
    if not _is_intact_ogg_page(_first_ogg_audio_page(blob)) or not _is_intact_ogg_page(page[:size]):
        raise damaged("its first or last Ogg page fails its checksum")
    return SndfileRecording(blob, run_up=_OGG_RUN_UP)


def _ogg_page_size(head: bytes) -> int:
    """The header, its table of segment sizes, and those segments."""
    return 27 + head[26] + sum(head[27 : 27 + head[26]])


def _first_ogg_audio_page(blob: Blob) -> bytes:
    """The first page with a position above 0, or whatever stands where a page should."""
    offset = 0
    while True:
        head = bytes(blob.at(offset, 27 + 255)).ljust(27, b"\0")
        size = _ogg_page_size(head)
        has_audio = int.from_bytes(head[6:14], "little", signed=True) > 0
        if has_audio or head[5] & _OGG_LAST_PAGE or not head.startswith(b"OggS"):
            return bytes(blob.at(offset, size))
        offset += size


def _is_intact_ogg_page(page: bytes) -> bool:
    """Ogg's checksum is zlib's with the bits in reverse order, and without its inversions."""
    blanked = (page[:22] + bytes(4) + page[26:]).translate(_BITS_REVERSED)
    checksum = zlib.crc32(blanked, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4, "big").translate(_BITS_REVERSED) == page[22:26]


def _open_sphere(blob: Blob) -> Recording:
    header = bytes(blob.at(0, 4096)).partition(b"end_head")[0]
    if b"law,embedded-shorten" in header:
        raise Fault("is shorten-compressed µ-law or A-law. Convert it with `sph2pipe -f wav`.")
    if b"embedded-shorten" in header:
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
    while size := id3_size(head[:10]):
        offset += size
        head = bytes(blob.at(offset, _HEAD))
    if container := container_of(head):
        return open_with_ffmpeg(blob, container)
    if parse_frame(head[:4]):
        return Mp3Recording(blob, offset)
    if not head.startswith((b"fLaC", b"FORM", b".snd", b"dns.", b"caff", b"riff")):
        found = find_frame(bytes(blob.at(offset, _MP3_SEARCH)))
        if found is not None:
            return Mp3Recording(blob, offset + found)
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
