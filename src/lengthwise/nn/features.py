"""Log-mel filterbanks, cepstra and deltas."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from lengthwise.errors import ConfigError, import_torchaudio
from lengthwise.nn import inputs
from lengthwise.nn.functional import clear_, pad_edges
from lengthwise.nn.precision import (
    Layer,
    building_tables,
    exact_product,
    without_autocast,
)
from lengthwise.nn.stft import Framing, PadMode, Window
from lengthwise.padded.data import PaddedData
from lengthwise.padded.tensors import at_least_float32, time_at

Filters = Literal["htk", "slaney", "speechbrain"]

_LEAST_POWER = 1e-10
_BLOCK = 2**19


class Fbank(Framing):
    """Waveforms to log-mel energies in decibels, batch × time × `n_mels`.

    By default, torchaudio's `MelSpectrogram` and `AmplitudeToDB` on each utterance alone. The work
    is done in float32 or better; the result has the dtype of the audio.

    Args:
        sample_rate: Samples a second.
        n_mels: Number of filters.
        win_ms: Length of the window in milliseconds.
        hop_ms: Step between frames in milliseconds.
        n_fft: Size of the transform; by default the window's.
        f_min: Lower edge of the first filter in hertz.
        f_max: Upper edge of the last filter in hertz; by default half the sample rate.
        filters: "htk" is torchaudio's; "slaney" librosa's and Whisper's, with equal areas;
            "speechbrain" has that toolkit's symmetric triangles.
        window: The window's shape.
        center: Centre frame t on sample `t * hop`, padding each utterance at its own ends.
        pad_mode: What those ends are padded with; "constant" is zeros.
        top_db: Raise what lies further than this below the utterance's own peak; None for no floor.
    """

    filters: Tensor

    def __init__(
        self,
        sample_rate: int,
        *,
        n_mels: int = 40,
        win_ms: float = 25.0,
        hop_ms: float = 10.0,
        n_fft: int | None = None,
        f_min: float = 0.0,
        f_max: float | None = None,
        filters: Filters = "htk",
        window: Window = "hann",
        center: bool = True,
        pad_mode: PadMode = "reflect",
        top_db: float | None = 80.0,
    ) -> None:
        super().__init__(
            sample_rate,
            win_ms=win_ms,
            hop_ms=hop_ms,
            n_fft=n_fft,
            window=window,
            center=center,
            pad_mode=pad_mode,
        )
        f_max = sample_rate / 2 if f_max is None else f_max
        inputs.check_choice(self, "filters", filters, ("htk", "slaney", "speechbrain"))
        inputs.check_positive(self, n_mels=n_mels, top_db=math.inf if top_db is None else top_db)
        check_band(self, sample_rate, f_min, f_max)
        self.n_mels, self.output_size, self.top_db = n_mels, n_mels, top_db
        with building_tables():
            bank = _mel_filters(filters, self.n_bins, f_min, f_max, n_mels, sample_rate)
        self._register_constant("filters", bank)

    def forward(self, wav: PaddedData) -> PaddedData:
        """Compute the features.

        Args:
            wav: Mono waveforms, batch × samples, with their counts.

        Returns:
            Batch × time × `output_size`, with counts of frames.

        Raises:
            LengthError: If the input is not mono audio, or an utterance is too short for one frame.
        """
        wav = inputs.waveforms(self, wav)
        counts = self._frame_counts(wav.host_counts)
        with without_autocast(wav.data):
            features = self._features(wav, counts)
        features = clear_(features.to(wav.data.dtype), counts, 1)
        return wav.with_data(features, counts=counts)._with_grid(wav, self._grid)

    def _features(self, wav: PaddedData, counts: Tensor) -> Tensor:
        power = in_blocks(self._mel_power, self._cut(wav))
        floor: Any = _LEAST_POWER
        if self.top_db is not None:
            peak = clear_(power, counts, 1).amax((1, 2), keepdim=True)
            floor = (peak * 10 ** (-self.top_db / 10)).clamp(min=floor)
        floored = power.clamp(min=floor) if power.requires_grad else power.clamp_(min=floor)
        return floored.log_().mul_(10 / math.log(10))

    def _mel_power(self, frames: Tensor) -> Tensor:
        return filtered_power(frames * self.window.to(frames.dtype), self.filters)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, n_mels={self.n_mels}"


class MFCC(Fbank):
    """Waveforms to cepstra, batch × time × `n_mfcc`: the orthonormal DCT of `Fbank`.

    Args:
        sample_rate: Samples a second.
        n_mfcc: Number of coefficients, the zeroth included.
        **options: Those of `Fbank`.
    """

    dct: Tensor

    def __init__(self, sample_rate: int, *, n_mfcc: int = 13, **options: Any) -> None:
        super().__init__(sample_rate, **options)
        inputs.check_range(self, 1, self.n_mels, n_mfcc=n_mfcc)
        self.output_size = n_mfcc
        with building_tables():
            dct = import_torchaudio().functional.create_dct(n_mfcc, self.n_mels, "ortho")
            self._register_constant("dct", dct)

    def _features(self, wav: PaddedData, counts: Tensor) -> Tensor:
        decibels = super()._features(wav, counts)
        return exact_product(decibels, self.dct)


class Deltas(Layer):
    """Append time derivatives: the features grow `order + 1` times as many.

    Each utterance's own first and last frames are repeated at its ends.

    Args:
        order: 1 for deltas, 2 for delta-deltas as well, and so on.
        context: Frames on each side of the regression; 2 is torchaudio's `win_length=5`.
        kaldi: Repeat the ends once for all orders, as `add-deltas` does. torchaudio and
            SpeechBrain repeat them for each order, which changes the higher ones near the ends.
    """

    def __init__(self, order: int = 2, *, context: int = 2, kaldi: bool = False) -> None:
        super().__init__()
        inputs.check_positive(self, order=order, context=context)
        self.order, self.context, self.kaldi = order, context, kaldi

    def forward(self, features: PaddedData) -> PaddedData:
        """Append the derivatives.

        Args:
            features: Batch × time × features, with their counts.

        Returns:
            `order + 1` times as many features, with the same counts.

        Raises:
            LengthError: If the input does not have three axes.
        """
        padded = inputs.frames(self, features)
        counts, x = padded.host_counts, at_least_float32(padded.data)
        orders, margin = [x], 0
        for done in range(self.order):
            if margin == 0:
                margin = self.context * (self.order - done if self.kaldi else 1)
                x = pad_edges(x, counts, margin, margin, "replicate", 1)
            x, margin = self._slope(x), margin - self.context
            orders.append(x.narrow(1, margin, padded.width))
        joined = clear_(torch.cat(orders, -1).to(padded.data.dtype), counts, 1)
        return time_at(padded.with_data(joined), inputs.any_layout(self, features).time_dim)

    def _slope(self, x: Tensor) -> Tensor:
        reach, width = self.context, x.shape[1] - 2 * self.context
        terms = [
            lag * (x.narrow(1, reach + lag, width) - x.narrow(1, reach - lag, width))
            for lag in range(1, reach + 1)
        ]
        return sum(terms[1:], terms[0]) / (reach * (reach + 1) * (2 * reach + 1) / 3)

    def extra_repr(self) -> str:
        return f"order={self.order}, context={self.context}, kaldi={self.kaldi}"


def in_blocks(transform: Callable[[Tensor], Tensor], frames: Tensor) -> Tensor:
    """Transform batch × time × samples by frame: on a CPU, as many at once as its cache holds."""
    step = max(_BLOCK // max(frames.shape[0] * frames.shape[2], 1), 1)
    if not frames.is_cpu or torch.compiler.is_compiling() or frames.shape[1] <= step:
        return transform(frames)
    return torch.cat([transform(block) for block in frames.split(step, 1)], 1)


def filtered_power(frames: Tensor, filters: Tensor) -> Tensor:
    """The power spectrum of each windowed frame, times a bins × filters matrix."""
    parts = torch.view_as_real(torch.fft.rfft(frames))
    squares = parts.square() if parts.requires_grad else parts.square_()
    return exact_product(torch.add(*squares.unbind(-1)), filters)


def check_band(layer: Layer, sample_rate: int, f_min: float, f_max: float) -> None:
    if not 0 <= f_min < f_max <= sample_rate / 2:
        raise ConfigError(
            f"{type(layer).__name__} needs 0 <= f_min < f_max <= {sample_rate / 2:g}, half the "
            f"sample rate, but got f_min={f_min:g} and f_max={f_max:g}."
        )


def _mel_filters(
    kind: str, n_bins: int, f_min: float, f_max: float, n_mels: int, sample_rate: int
) -> Tensor:
    if kind != "speechbrain":
        norm = "slaney" if kind == "slaney" else None
        design = import_torchaudio().functional.melscale_fbanks
        return design(n_bins, f_min, f_max, n_mels, sample_rate, norm, kind)
    # Both sides of a triangle are as wide as the gap to the centre below it.
    mels = torch.linspace(math.log1p(f_min / 700), math.log1p(f_max / 700), n_mels + 2)
    points = 700 * mels.expm1()
    distances = torch.linspace(0, sample_rate // 2, n_bins)[:, None] - points[1:-1]
    return (1 - distances.abs() / points.diff()[:-1]).clamp(min=0)
