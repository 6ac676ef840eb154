"""One source, from its description to mono samples at the wanted rate."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import soxr

from lengthwise.data.audio.formats import open_recording
from lengthwise.data.audio.recording import ArrayRecording, Recording
from lengthwise.data.audio.source import (
    DURATION_SLACK_SECONDS,
    DURATION_SLACK_SHARE,
    MAX_RATE,
    MAX_SECONDS,
    MIN_RATE,
    AudioError,
    AudioInfo,
    ChangedAudioError,
    Crop,
    Fault,
    Source,
    damaged,
    locate_segment,
)
from lengthwise.data.audio.storage import Blob, open_blob, require_small

# Samples, and the factor that brings them to ±1.
Row = tuple[np.ndarray, float]

INT16_SCALE = np.float32(2.0**-15)
# More than the resampling filter reaches, so that a crop equals that part of the whole.
_FILTER_REACH = 256


def probe(source: Source) -> AudioInfo:
    """Describe the whole recording, decoding it only where no header gives its length."""
    with _opened(source, None, whole=False) as (recording, stamp):
        return AudioInfo(recording.rate, recording.channels, recording.frames, stamp)


def decode(source: Source, rate: int | None, crop: Crop | None = None) -> np.ndarray:
    """Mono samples. They stay int16 where that loses nothing, and are float32 otherwise."""
    whole = crop is None and source.stop is None
    with _opened(source, rate, whole=whole) as (recording, stamp):
        first, last = locate_segment(source, recording.rate, recording.frames)
        _check_duration(source, (last - first) / recording.rate, recording.rate, stamp)
        rate = rate or recording.rate
        keep = slice(None)
        if crop is not None:
            start, stop, keep = _crop_window(crop, last - first, recording.rate, rate)
            first, last = first + start, first + stop
        _check_size(last - first, recording)
        samples = _to_mono(recording.read(first, last), source.channel)
        if samples.dtype != np.int16:
            _require_finite(samples, first)
        if recording.rate != rate:
            samples = resample(to_float(samples), recording.rate, rate)
            if not len(samples):
                raise Fault(f"is shorter than one sample at {rate} Hz. Remove it from the corpus.")
        return samples[keep]


def load_bytes(source: Source) -> tuple[Source, bytes]:
    """The encoded file, and the source with it attached, so that it is fetched only once."""
    try:
        with contextlib.closing(open_blob(source, whole=True)) as blob:
            require_small(blob.size)
            content = bytes(blob.at(0, blob.size))
    except (Fault, OSError) as fault:
        raise AudioError(f"{source.describe()} {_explain(fault)}") from None
    is_unchanged = source.stamp == blob.stamp
    return source._replace(data=content, stamp=0 if is_unchanged else source.stamp), content


def resample(samples: np.ndarray, rate: float, target: float) -> np.ndarray:
    return soxr.resample(samples, rate, target)


def to_float(samples: np.ndarray) -> np.ndarray:
    if samples.dtype != np.int16:
        return samples
    floats = samples.astype(np.float32)
    floats *= INT16_SCALE
    return floats


@contextlib.contextmanager
def _opened(source: Source, rate: int | None, *, whole: bool) -> Iterator[tuple[Recording, int]]:
    """The open recording and its stamp. Any fault within becomes an AudioError with its name."""
    blob, recording = Blob(), None
    try:
        if isinstance(source.data, np.ndarray):
            if not (rate := source.rate or rate):
                raise Fault("has no sample rate. Give one with the samples.")
            recording = ArrayRecording(source.data, rate)
        else:
            blob = open_blob(source, whole=whole)
            recording = open_recording(blob)
        if not MIN_RATE <= recording.rate <= MAX_RATE:
            raise damaged(f"it states a sample rate of {recording.rate} Hz")
        if recording.frames <= 0:
            raise Fault("holds no samples. Restore it, or remove it from the corpus.")
        yield recording, blob.stamp
    except _Changed as fault:
        raise ChangedAudioError(f"{source.describe()} {fault}") from None
    except (Fault, OSError) as fault:
        raise AudioError(f"{source.describe()} {_explain(blob.failure or fault)}") from None
    finally:
        if recording is not None:
            recording.close()
        blob.close()


def _explain(fault: Exception) -> str:
    if isinstance(fault, FileNotFoundError):
        return "does not exist. Correct the path, or set `root` to the folder it is relative to."
    if isinstance(fault, OSError):
        return f"cannot be read ({fault.strerror or fault}). Check the path and access to it."
    return str(fault)


class _Changed(Fault):
    pass


def _check_duration(source: Source, seconds: float, rate: int, stamp: int) -> None:
    if source.duration is None or source.stop is not None:
        return
    # The corpus may keep durations as float32.
    is_same = abs(seconds - source.duration) <= 1 / rate + 1e-6 * seconds
    if source.stamp and source.stamp != stamp and not is_same:
        raise _Changed(
            f"has changed since it was scanned: it lasted {source.duration:.3f} s and now lasts "
            f"{seconds:.3f} s. Start again, so that it is scanned anew."
        )
    if not is_near(seconds, source.duration):
        raise Fault(
            f"lasts {seconds:.3f} s, but its duration is given as {source.duration:.3f} s, by "
            "which batches are budgeted. Correct the duration, or leave it out to have it scanned."
        )


def is_near(seconds: float, stated: float) -> bool:
    return abs(seconds - stated) <= max(DURATION_SLACK_SECONDS, DURATION_SLACK_SHARE * stated)


def _check_size(frames: int, recording: Recording) -> None:
    if frames > MAX_SECONDS * recording.rate:
        raise Fault(
            f"lasts {frames / recording.rate / 3600:.1f} hours, and one utterance may last "
            f"{MAX_SECONDS // 3600}. List segments of it instead."
        )
    require_small(frames * recording.channels * 2)


def _crop_window(crop: Crop, frames: int, rate: int, target: int) -> tuple[int, int, slice]:
    """The frames to decode, and the part of them to keep after resampling."""
    offset = crop.offset((2 * frames * target + rate) // (2 * rate))
    if rate == target:
        return offset, min(offset + crop.length, frames), slice(None)
    # Start where a sample of both rates falls, so that the crop has the phase of the whole.
    common = math.gcd(rate, target)
    reach = math.ceil(_FILTER_REACH * max(1, target / rate))
    periods = max(0, offset - reach) // (target // common)
    stop = min(frames, (offset + crop.length + reach) * rate // target)
    offset -= periods * (target // common)
    return periods * (rate // common), stop, slice(offset, offset + crop.length)


def _to_mono(samples: np.ndarray, channel: int | None) -> np.ndarray:
    channels = samples.shape[1]
    if channel is None and channels > 1:
        # Adding columns is many times faster than a mean over a short last axis.
        mixed = samples[:, 0].astype(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            for other in range(1, channels):
                mixed += samples[:, other]
            mixed /= np.float32(channels / INT16_SCALE if samples.dtype == np.int16 else channels)
        return mixed
    if not 0 <= (channel or 0) < channels:
        raise Fault(
            f"has {channels} channel(s), numbered from 0, and so no channel {channel}. "
            "Choose one that exists, or none to mix them down."
        )
    return np.ascontiguousarray(samples[:, channel or 0])


def _require_finite(samples: np.ndarray, first: int) -> None:
    finite = np.isfinite(samples)
    if not finite.all():
        raise Fault(
            f"holds {np.count_nonzero(~finite)} NaN or infinite samples, the first at sample "
            f"{first + int(finite.argmin())}. Repair it, or remove it from the corpus."
        )
