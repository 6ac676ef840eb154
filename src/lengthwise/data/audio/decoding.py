"""One source, from its description to mono samples at the wanted rate."""

import contextlib
import math
import os

import numpy as np
import soxr

from lengthwise.data.audio import checks
from lengthwise.data.audio.blobs import Blob, is_segment, open_blob, require_small
from lengthwise.data.audio.formats import open_recording
from lengthwise.data.audio.recording import ArrayRecording, Recording
from lengthwise.data.audio.sndfile import SndfileRecording
from lengthwise.data.audio.source import AudioInfo, Crop, Fault, Source, locate_segment

# Samples, and the factor that brings them to ±1.
ScaledSamples = tuple[np.ndarray, float]

INT16_SCALE = 2.0**-15
# As float32, this many fit in the processor's cache.
BLOCK_SAMPLES = 1 << 16
# Threads for jobs that decode a whole corpus.
THREADS = min(os.cpu_count() or 1, 16)
# More than the resampling filter reaches, so that a crop equals that part of the whole.
_FILTER_REACH = 256


def probe(source: Source) -> AudioInfo:
    """Describe the whole recording, decoding it only where no header gives its length."""
    blob, recording = _open(source, None, whole=False)
    recording.close()
    blob.close()
    return AudioInfo(recording.rate, recording.channels, recording.frames, blob.stamp)


def decode(source: Source, rate: int | None, crop: Crop | None = None) -> np.ndarray:
    """Mono samples. They stay int16 where that loses nothing, and are float32 otherwise."""
    samples, scale = Clip(source, rate, crop).load()
    return samples if samples.dtype == np.int16 or scale == 1 else samples * np.float32(scale)


def load_bytes(source: Source) -> tuple[Source, bytes]:
    """The encoded file, and the source with it attached, so that it is fetched only once."""
    try:
        with contextlib.closing(open_blob(source, whole=True)) as blob:
            require_small(blob.size)
            content = bytes(blob.at(0, blob.size))
    except (Fault, OSError) as fault:
        raise checks.named(source, fault) from None
    is_unchanged = source.stamp == blob.stamp
    return source._replace(data=content, stamp=0 if is_unchanged else source.stamp), content


def resample(samples: np.ndarray, rate: float, target: float) -> np.ndarray:
    return soxr.resample(samples, rate, target)


class Clip:
    """An open source, whose `count` of samples is known before they are decoded.

    `load` and `write` decode it, once, and close it. Bad audio raises `AudioError`.
    """

    def __init__(self, source: Source, rate: int | None, crop: Crop | None) -> None:
        self._source, self._is_open = source, True
        is_whole = crop is None and not is_segment(source)
        self._blob, self._recording = _open(source, rate, whole=is_whole)
        self._rate = rate or self._recording.rate
        try:
            self._locate(crop)
        except Fault as fault:
            self.close()
            raise checks.named(source, fault) from None

    def _locate(self, crop: Crop | None) -> None:
        source, recording, rate = self._source, self._recording, self._recording.rate
        first, last = locate_segment(source, rate, recording.frames)
        checks.check_duration(source, (last - first) / rate, rate, self._blob.stamp)
        checks.check_channel(source.channel, recording.channels)
        self.count, self._lead_in = (2 * (last - first) * self._rate + rate) // (2 * rate), 0
        if not self.count:
            raise Fault(f"is shorter than a sample at {self._rate} Hz. Remove it from the corpus.")
        if crop is not None and (window := crop.window(self.count))[1] < self.count:
            offset, self.count = window
            start, stop, self._lead_in = _window(offset, self.count, rate, self._rate)
            first, last = first + start, min(first + stop, last)
        checks.check_size(last - first, recording)
        self._first, self._last = first, last

    def load(self) -> ScaledSamples:
        try:
            samples = _to_mono(self._recording.read(self._first, self._last), self._source.channel)
            if samples.dtype != np.int16:
                checks.check_finite(samples, self._first)
        except (Fault, OSError) as fault:
            raise checks.named(self._source, self._blob.failure or fault) from None
        finally:
            self.close()
        # The scale is a power of two, so applying it after resampling gives the same bits.
        scale = INT16_SCALE if samples.dtype == np.int16 else 1.0
        if self._recording.rate == self._rate:
            return samples, scale
        samples = resample(samples.astype(np.float32, copy=False), self._recording.rate, self._rate)
        samples = samples[self._lead_in : self._lead_in + self.count]
        if len(samples) < self.count:  # soxr rounds a length in floating point.
            samples = np.pad(samples, (0, self.count - len(samples)), "edge")
        return samples, scale

    def write(self, out: np.ndarray) -> None:
        """Decode into a float32 row, and clear the rest of it."""
        recording, wanted = self._recording, out[: self.count]
        out[self.count :] = 0
        is_direct = recording.rate == self._rate and recording.channels == 1
        if is_direct and isinstance(recording, SndfileRecording) and out.flags.c_contiguous:
            try:
                recording.read_into(self._first, wanted)
                if not recording.is_integer:
                    checks.check_finite(wanted, self._first)
            except (Fault, OSError) as fault:
                raise checks.named(self._source, self._blob.failure or fault) from None
            finally:
                self.close()
        else:
            fill_row(wanted, self.load())

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._recording.close()
            self._blob.close()


def fill_row(out: np.ndarray, row: ScaledSamples) -> None:
    """Write scaled samples into a float32 row, and clear the rest of it."""
    samples, scale = row
    wanted, factor = out[: len(samples)], np.float32(scale)
    # NumPy is faster in two steps, on blocks that stay in cache, than casting as it multiplies.
    for start in range(0, len(samples), BLOCK_SAMPLES):
        block = wanted[start : start + BLOCK_SAMPLES]
        block[:] = samples[start : start + BLOCK_SAMPLES]
        block *= factor
    out[len(samples) :] = 0


def _open(source: Source, rate: int | None, *, whole: bool) -> tuple[Blob, Recording]:
    blob, recording, source = Blob(), Recording(), source.loaded()
    try:
        if not isinstance(source.data, np.ndarray):
            blob = open_blob(source, whole=whole)
            recording = open_recording(blob, whole=whole)
        elif rate := source.rate or rate:
            recording = ArrayRecording(source.data, rate)
        else:
            raise Fault("has no sample rate. Give one with the samples.")
        checks.check_header(recording)
    except BaseException as error:
        recording.close()
        blob.close()
        if isinstance(error, (Fault, OSError)):
            raise checks.named(source, blob.failure or error) from None
        raise
    return blob, recording


def _window(offset: int, count: int, rate: int, target: int) -> tuple[int, int, int]:
    """The frames that give `count` samples from `offset` at `target`, and the samples before."""
    if rate == target:
        return offset, offset + count, 0
    # Start where a sample of both rates falls, so that the crop has the phase of the whole.
    common = math.gcd(rate, target)
    reach = math.ceil(_FILTER_REACH * max(1, target / rate))
    periods = max(0, offset - reach) // (target // common)
    stop = (offset + count + reach) * rate // target
    return periods * (rate // common), stop, offset - periods * (target // common)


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
    return np.ascontiguousarray(samples[:, channel or 0])
