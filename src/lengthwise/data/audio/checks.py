"""What a recording must satisfy, whatever its format, and the errors that name it."""

import numpy as np

from lengthwise.data.audio.blobs import require_small
from lengthwise.data.audio.recording import Recording
from lengthwise.data.audio.source import (
    DURATION_SLACK_SECONDS,
    DURATION_SLACK_SHARE,
    MAX_RATE,
    MAX_SECONDS,
    MIN_RATE,
    AudioError,
    ChangedAudioError,
    Fault,
    Source,
    damaged,
)
from lengthwise.data.io.retries import Outage


class _Changed(Fault):
    pass


def named(source: Source, fault: Exception) -> AudioError | Outage:
    if isinstance(fault, Outage):
        return fault
    kind = ChangedAudioError if isinstance(fault, _Changed) else AudioError
    return kind(f"{source.describe()} {_explain(fault)}")


def _explain(fault: Exception) -> str:
    if isinstance(fault, FileNotFoundError):
        return "does not exist. Correct the path, or set `root` to the folder it is relative to."
    if isinstance(fault, OSError):
        return f"cannot be read ({fault.strerror or fault}). Check the path and access to it."
    return str(fault)


def check_header(recording: Recording) -> None:
    if not MIN_RATE <= recording.rate <= MAX_RATE:
        raise damaged(f"it states a sample rate of {recording.rate} Hz")
    if recording.frames <= 0:
        raise Fault("holds no samples. Restore it, or remove it from the corpus.")


def check_channel(channel: int | None, channels: int) -> None:
    if not 0 <= (channel or 0) < channels:
        raise Fault(
            f"has {channels} channel(s), numbered from 0, and so no channel {channel}. "
            "Choose one that exists, or none to mix them down."
        )


def check_duration(source: Source, seconds: float, rate: int, stamp: int) -> None:
    if source.duration is None:
        return
    if source.stamp and source.stamp != stamp and not is_same(seconds, source.duration, rate):
        raise _Changed(
            f"has changed since it was scanned: it lasted {source.duration:.3f} s and now lasts "
            f"{seconds:.3f} s. Start again, so that it is scanned anew."
        )
    if source.stop is None and not is_near(seconds, source.duration):
        raise Fault(
            f"lasts {seconds:.3f} s, but its duration is given as {source.duration:.3f} s, by "
            "which batches are budgeted. Correct the duration, or leave it out to have it scanned."
        )


def is_same(seconds: float, scanned: float, rate: int) -> bool:
    """Equal to within a sample, and the rounding of a duration that was kept as float32."""
    return abs(seconds - scanned) <= 1 / rate + 1e-6 * seconds


def is_near(seconds: float, stated: float) -> bool:
    return abs(seconds - stated) <= max(DURATION_SLACK_SECONDS, DURATION_SLACK_SHARE * stated)


def check_size(frames: int, recording: Recording) -> None:
    if frames > MAX_SECONDS * recording.rate:
        raise Fault(
            f"lasts {frames / recording.rate / 3600:.1f} hours, and one utterance may last "
            f"{MAX_SECONDS // 3600}. List segments of it instead."
        )
    require_small(frames * recording.channels * 2)


def check_finite(samples: np.ndarray, first: int) -> None:
    finite = np.isfinite(samples)
    if not finite.all():
        raise Fault(
            f"holds {np.count_nonzero(~finite)} NaN or infinite samples, the first at sample "
            f"{first + int(finite.argmin())}. Repair it, or remove it from the corpus."
        )
