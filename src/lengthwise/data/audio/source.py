"""Where a recording is, which part of it is meant, and what may be wrong with either."""

import math
from typing import Any, NamedTuple

from lengthwise.data.io.remote import DEFAULT_STORAGE, Storage
from lengthwise.errors import ConfigError, CorpusError

AUDIO_SUFFIXES = frozenset(
    f".{suffix}"
    for family in (
        ("wav", "wave", "w64", "rf64", "aif", "aiff", "au", "caf", "sph", "wv1", "wv2"),
        ("flac", "ogg", "oga", "opus", "mp3", "m4a", "mp4", "aac", "webm", "mka", "wma", "amr"),
    )
    for suffix in family
)

# One utterance; a recording that is only read in segments may be longer.
MAX_SECONDS = 6 * 3600
# What one source may take in memory, as a file or decoded.
MAX_BYTES = 4 << 30
MIN_RATE, MAX_RATE = 100, 1_000_000
# Segment times are usually rounded to 10 ms, and lossy codecs shift the end by a frame.
END_SLACK_SECONDS = 0.05
DURATION_SLACK_SECONDS = 0.25
DURATION_SLACK_SHARE = 0.05


class AudioError(CorpusError):
    """A recording that cannot be decoded as described. The message names the file."""


class ChangedAudioError(AudioError):
    """A file whose length is no longer the one that was scanned."""


class Fault(Exception):
    """What is wrong with a recording. The message follows its name, as in "is truncated: ..."."""


def truncated(evidence: str) -> Fault:
    return Fault(f"is truncated: {evidence}. Copy or download it again.")


def damaged(evidence: str) -> Fault:
    return Fault(f"is damaged: {evidence}. Copy or convert it again.")


class Source(NamedTuple):
    """Where one audio field of one utterance is.

    Attributes:
        path: A local path or fsspec URL. For a pipe it is the command, and for audio in memory a
            label.
        duration: The seconds that were budgeted. Audio far from it is an error, unless `stop`
            is given.
        stamp: `AudioInfo.stamp` if `duration` was scanned, 0 if a manifest stated it.
        start: Where the segment starts, in samples at the file's own rate.
        stop: Where it ends; None is the end of the file.
        in_seconds: `start` and `stop` are seconds, to be rounded to the nearest sample.
        channel: The channel to take, from 0. None takes the mean of all.
        byte_offset: Where the file starts inside the archive `path` (after decompression, if
            that ends in .gz or .tgz).
        byte_size: Its size there. None means that `path` is not an archive.
        cell: The column and row number, if `path` is a Parquet file with embedded audio.
        data: An encoded file, or samples shaped (frames,) or (frames, channels).
        rate: The rate of the samples in `data`. None means the rate that is asked for.
        is_command: `path` is a shell command that writes the file to its standard output.
        cwd: The folder in which the command runs.
        stated_rate: The rate at which `start` and `stop` count samples, if a manifest states one.
            The file's own may differ.
        overshoot: The seconds by which the segment may run past the end, if not the usual few.
        item: The number of the audio in a data set. `data.load(item)` gives it and its rate.
        storage: What reaches `path`, if that is a URL.
    """

    path: str
    duration: float | None = None
    stamp: int = 0
    start: float = 0
    stop: float | None = None
    in_seconds: bool = False
    channel: int | None = None
    byte_offset: int = 0
    byte_size: int | None = None
    cell: tuple[str, int] | None = None
    data: Any = None
    rate: int | None = None
    is_command: bool = False
    cwd: str | None = None
    stated_rate: int | None = None
    overshoot: float | None = None
    item: int | None = None
    storage: Storage = DEFAULT_STORAGE

    def loaded(self) -> "Source":
        """The same source, with the audio of a data set's item in `data`."""
        if self.item is None:
            return self
        try:
            data, rate = self.data.load(self.item)
        except Exception as error:  # The data set is the user's own code.
            raise AudioError(f"{self.describe()} cannot be loaded ({error!r}).") from error
        return self._replace(data=data, rate=rate or self.rate, item=None)

    def describe(self) -> str:
        """The source's name in a message."""
        if self.is_command:
            return f"The output of `{self.path}`"
        if self.item is not None:
            return f"Item {self.item} of the data set"
        if self.cell is not None:
            return f"{self.path} (column {self.cell[0]!r}, row {self.cell[1]})"
        if self.byte_size is not None:
            return f"{self.path} ({self.byte_size} bytes at {self.byte_offset})"
        return self.path or "The audio in memory"


class AudioInfo(NamedTuple):
    """A whole recording. `frames` is a count; `stamp` changes with the file's size or mtime."""

    rate: int
    channels: int
    frames: int
    stamp: int = 0


class Crop(NamedTuple):
    """`length` samples (a count, at the target rate), placed by `position` in [0, 1)."""

    length: int
    position: float

    def offset(self, count: int) -> int:
        """Where the window starts in audio of `count` samples."""
        spare = max(count - self.length, 0)
        return min(int(self.position * (spare + 1)), spare)

    def window(self, count: int) -> tuple[int, int]:
        """Its start, and the count of samples that it holds."""
        offset = self.offset(count)
        return offset, min(self.length, count - offset)


class SharedCrop(Crop):
    """One crop for all audio fields of a row. The first field decides where it starts."""

    @property
    def start(self) -> int:
        """Where it was placed, as a count."""
        return self.__dict__.get("placed", 0)

    def offset(self, count: int) -> int:
        return min(self.__dict__.setdefault("placed", super().offset(count)), count - 1)


def check_rate(rate: float) -> None:
    if not MIN_RATE <= rate <= MAX_RATE or rate != int(rate):
        raise ConfigError(
            f"sample_rate is a whole number of hertz from {MIN_RATE} to {MAX_RATE}, not {rate}."
        )


def segment_frames(source: Source, info: AudioInfo) -> tuple[int, int]:
    """The first frame of the source's segment and the one after its last, as counts."""
    try:
        return locate_segment(source, info.rate, info.frames)
    except Fault as fault:
        raise AudioError(f"{source.describe()} {fault}") from None


def locate_segment(source: Source, rate: int, frames: int) -> tuple[int, int]:
    unit = rate if source.in_seconds else rate / (source.stated_rate or rate)
    start = source.start * unit
    stop = frames if source.stop is None else source.stop * unit
    fits = (
        math.isfinite(start + stop)
        and stop <= frames + (source.overshoot or END_SLACK_SECONDS) * rate
    )
    first, last = (round(start), min(round(stop), frames)) if fits else (0, 0)
    if not 0 <= first < last:
        raise Fault(
            f"lasts {frames / rate:.3f} s ({frames} samples at {rate} Hz) and has no segment from "
            f"{start / rate:.3f} s to {stop / rate:.3f} s. Correct the segment's start and end, "
            "and check whether they are seconds or samples."
        )
    return first, last
