"""One audio field as the file that goes into a shard."""

import io
from typing import NamedTuple

import numpy as np
import soundfile

from lengthwise.data.audio import AudioError, Source, probe
from lengthwise.data.audio.blobs import is_segment
from lengthwise.data.audio.decoding import decode, load_bytes
from lengthwise.data.audio.formats import suffix_of

AUDIO_FORMATS = ("keep", "flac", "wav")
_FLAC_MAX_RATE = 65535


class Encoded(NamedTuple):
    content: bytes
    suffix: str
    seconds: float


def encode(source: Source, audio_format: str, sample_rate: int | None) -> Encoded:
    """Every source is decoded, so that no bad audio is packed and durations are true."""
    source = source.loaded()
    is_whole = not is_segment(source)
    content = None
    if not isinstance(source.data, np.ndarray) and is_whole:
        source, content = load_bytes(source)
    elif isinstance(source.data, np.ndarray) and source.rate is None:
        source = source._replace(rate=sample_rate)
    info = probe(source)
    rate = sample_rate or info.rate
    samples = decode(source, rate)
    seconds = len(samples) / rate
    is_unchanged = is_whole and rate == info.rate and (source.channel is None or info.channels == 1)
    if audio_format == "keep" and content is not None and is_unchanged:
        return Encoded(content, suffix_of(content), seconds)
    suffix, subtype = _choose(samples, rate, audio_format)
    file = io.BytesIO()
    try:
        soundfile.write(file, _as_pcm(samples, subtype), rate, subtype, format=suffix)
    except soundfile.LibsndfileError as error:
        raise AudioError(
            f"{source.describe()} cannot be written as {suffix} ({error.error_string}). "
            "Choose another audio format."
        ) from None
    return Encoded(file.getvalue(), suffix, seconds)


def _choose(samples: np.ndarray, rate: int, audio_format: str) -> tuple[str, str]:
    """The suffix and libsndfile subtype. Samples beyond ±1 stay floats, to be kept unclipped."""
    if samples.dtype != np.int16 and np.abs(samples).max() > 1:
        return "wav", "FLOAT"
    fits_flac = rate <= _FLAC_MAX_RATE or (rate % 10 == 0 and rate <= 10 * _FLAC_MAX_RATE)
    suffix = "flac" if audio_format != "wav" and fits_flac else "wav"
    return suffix, "PCM_16" if samples.dtype == np.int16 or audio_format != "keep" else "PCM_24"


def _as_pcm(samples: np.ndarray, subtype: str) -> np.ndarray:
    """Round here, with the scale that reading uses: libsndfile's differs between formats."""
    if samples.dtype == np.int16 or subtype == "FLOAT":
        return samples
    bits = int(subtype.removeprefix("PCM_"))
    full = 1 << bits - 1
    return np.rint(samples * np.float32(full)).clip(-full, full - 1).astype(np.int32) << 32 - bits
