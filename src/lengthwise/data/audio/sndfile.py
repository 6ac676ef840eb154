"""Decoding by libsndfile, held to the length that the file states."""

import contextlib
import re
from typing import IO

import numpy as np
import soundfile

from lengthwise.data.audio.blobs import Blob, require_small
from lengthwise.data.audio.recording import ArrayRecording, Recording
from lengthwise.data.audio.source import damaged, truncated
from lengthwise.data.audio.spooling import spooled

_UNKNOWN_LENGTH = 2**63 - 1
_BLOCK = 1 << 16
_SIXTEEN_BITS = frozenset({"PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW"})
# libsndfile shortens AIFF, AU, CAF and Wave64 to what is there, and says so only in its log.
_SHORTENED = re.compile(r"(?:SSND|Data Size|data|riff) *: (\d+) \(should be (\d+)\)")


class _ForwardFile(soundfile.SoundFile):
    """soundfile seeks after each read, which fails on piped FLAC, and syncs the disk on close."""

    def seekable(self) -> bool:
        return False

    def flush(self) -> None:
        pass


class SndfileRecording(Recording):
    """A recording in any format that libsndfile reads.

    Args:
        blob: The file.
        lead_in: The count to add to a frame's number to find it in this file.
        frames: Its true count of frames, where libsndfile would only guess.
        run_up: A count of frames to decode and discard after a seek, for a codec with memory.
            None decodes from the start instead of seeking.
    """

    def __init__(
        self, blob: Blob, *, lead_in: int = 0, frames: int | None = None, run_up: int | None = 0
    ) -> None:
        self._blob, self._lead_in, self._run_up = blob, lead_in, run_up
        self._open()
        self.rate, self.channels = self._file.samplerate, self._file.channels
        subtype = self._file.subtype
        self.sample_type = np.int16 if subtype in _SIXTEEN_BITS else np.float32
        self.is_integer = subtype.startswith("PCM")
        self.frames = self._file.frames if frames is None else frames
        if not soundfile.SoundFile.seekable(self._file):
            self._run_up = None
        if self.frames == _UNKNOWN_LENGTH:
            self.frames, self._run_up = self._skip(_UNKNOWN_LENGTH), None

    def _open(self) -> None:
        self._blob.seek(0)
        self._position = 0
        # By name, soundfile would take a .raw file for headerless and refuse undecodable names.
        path = self._blob.path
        by_name = path is not None and path.isascii() and not path.lower().endswith(".raw")
        try:
            self._file = _ForwardFile(path if by_name else self._blob)
        except soundfile.LibsndfileError as error:
            raise damaged(f"its header cannot be read ({error.error_string.rstrip('.')})") from None
        # Opus that was copied from another container starts late, until something seeks in it.
        if self._file.subtype == "OPUS":
            self._seek(0)

    @property
    def can_seek(self) -> bool:
        return self._run_up is not None

    def _seek(self, frame: int) -> None:
        try:
            self._position = self._file.seek(frame)
        except soundfile.LibsndfileError:
            raise truncated(f"sample {frame} of {self._file.frames} cannot be reached") from None

    def require_unshortened(self) -> None:
        for stated, present in _SHORTENED.findall(self._file.extra_info):
            if int(present) < int(stated) < 0x7F000000:
                raise truncated(f"its header states {stated} bytes and {present} are there")

    def read(self, first: int, last: int) -> np.ndarray:
        return self.read_into(first, np.empty((last - first, self.channels), self.sample_type))

    def read_into(self, first: int, out: np.ndarray) -> np.ndarray:
        self._move_to(first + self._lead_in)
        samples = self._decode(out)
        if len(samples) < len(out):
            decoded = max(self._position - self._lead_in, 0)
            raise truncated(f"it states {self.frames} samples and decoding ended at {decoded}")
        return samples

    def _move_to(self, frame: int) -> None:
        if frame < self._position:
            self.close()
            self._open()
        if self._run_up is not None and frame - self._run_up > self._position:
            self._seek(frame - self._run_up)
        self._skip(frame - self._position)

    def _skip(self, count: int) -> int:
        skipped = 0
        while skipped < count:
            block = np.empty((min(count - skipped, _BLOCK), self.channels), self.sample_type)
            decoded = len(self._decode(block))
            skipped += decoded
            require_small(skipped * self.channels)
            if decoded < len(block):
                break
        return skipped

    def _decode(self, out: np.ndarray) -> np.ndarray:
        try:
            samples = self._file.read(out=out)
        except soundfile.LibsndfileError as error:
            reason = error.error_string.removeprefix("Error : ").rstrip(".")
            raise damaged(f"it is truncated or corrupt ({reason})") from None
        self._position += len(samples)
        return samples

    def close(self) -> None:
        self._file.close()


def decoded_once(blob: Blob) -> Recording:
    """For a long file in which libsndfile cannot seek."""

    def write(file: IO[bytes]) -> tuple[int, int, type]:
        with contextlib.closing(SndfileRecording(blob)) as recording:
            for first in range(0, recording.frames, _BLOCK):
                file.write(recording.read(first, min(first + _BLOCK, recording.frames)).data)
        if blob.failure:  # libsndfile took the failed read for the end of the file.
            raise blob.failure
        return recording.rate, recording.channels, recording.sample_type

    data, (rate, channels, sample_type) = spooled(blob.key, write)
    return ArrayRecording(np.frombuffer(data, sample_type).reshape(-1, channels), rate)
