"""Filterbanks and cepstra as Kaldi computes them."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from lengthwise.errors import ConfigError, import_torchaudio
from lengthwise.nn import inputs
from lengthwise.nn.features import check_band, filtered_power, in_blocks
from lengthwise.nn.functional import clear_, pad_edges
from lengthwise.nn.precision import (
    Layer,
    building_tables,
    exact_product,
    without_autocast,
)
from lengthwise.nn.stft import check_frame
from lengthwise.padded.data import PaddedData
from lengthwise.padded.tensors import at_least_float32, resized

KaldiWindow = Literal["povey", "hann", "hamming", "blackman", "rectangular"]

_WINDOWS = {
    "povey": lambda size: torch.hann_window(size, periodic=False) ** 0.85,
    "hann": lambda size: torch.hann_window(size, periodic=False),
    "hamming": lambda size: torch.hamming_window(size, periodic=False),
    "blackman": lambda size: torch.blackman_window(size, periodic=False),
    "rectangular": torch.ones,
}
# Kaldi works on the values of 16-bit samples.
_FULL_SCALE = 32768.0
_LEAST_ENERGY = torch.finfo(torch.float32).eps


class KaldiFbank(Layer):
    """Waveforms from -1 to 1 to the output of `compute-fbank-feats`, batch × time × features.

    The defaults are Kaldi's, except that there is no dither.

    Args:
        sample_rate: Samples a second.
        n_mels: Number of filters (`--num-mel-bins`).
        win_ms: Length of the window in milliseconds (`--frame-length`).
        hop_ms: Step between frames in milliseconds (`--frame-shift`).
        f_min: Lower edge of the first filter in hertz (`--low-freq`).
        f_max: Upper edge of the last; 0 or less counts from half the sample rate (`--high-freq`).
        window: The window's shape (`--window-type`).
        snip_edges: Keep only whole windows; otherwise mirror each utterance at its own ends.
        preemphasis: `--preemphasis-coefficient`.
        remove_dc_offset: Subtract each frame's mean.
        dither: Deviation of the noise added in training mode, in steps of a 16-bit sample.
        use_energy: Put the log energy of the frame, before pre-emphasis, in front of the filters.
    """

    window: Tensor
    filters: Tensor

    def __init__(
        self,
        sample_rate: int,
        *,
        n_mels: int = 23,
        win_ms: float = 25.0,
        hop_ms: float = 10.0,
        f_min: float = 20.0,
        f_max: float = 0.0,
        window: KaldiWindow = "povey",
        snip_edges: bool = True,
        preemphasis: float = 0.97,
        remove_dc_offset: bool = True,
        dither: float = 0.0,
        use_energy: bool = False,
    ) -> None:
        super().__init__()
        inputs.check_choice(self, "window", window, _WINDOWS)
        inputs.check_range(self, 4, math.inf, n_mels=n_mels)
        inputs.check_range(self, 0, 1, preemphasis=preemphasis)
        inputs.check_range(self, 0, math.inf, dither=dither)
        self.size, self.hop = (int(sample_rate * 0.001 * ms) for ms in (win_ms, hop_ms))
        check_frame(self, sample_rate, self.size, self.hop)
        f_max = f_max if f_max > 0 else sample_rate / 2 + f_max
        check_band(self, sample_rate, f_min, f_max)
        self.sample_rate, self.n_fft = sample_rate, 1 << (self.size - 1).bit_length()
        self.snip_edges, self.remove_dc_offset = snip_edges, remove_dc_offset
        self.preemphasis, self.dither, self.use_energy = preemphasis, dither, use_energy
        self.n_mels, self.output_size = n_mels, n_mels + use_energy
        with building_tables():
            self._register_constant("window", _WINDOWS[window](self.size))  # type: ignore[operator]
            kaldi = import_torchaudio().compliance.kaldi
            bank, _ = kaldi.get_mel_banks(n_mels, self.n_fft, sample_rate, f_min, f_max, 0, 0, 1.0)
        if not bank.any(1).all():
            raise ConfigError(
                f"With n_mels={n_mels}, a filter falls between the bins of a {self.n_fft}-point "
                "transform, which Kaldi refuses too. Use fewer filters or a longer window."
            )
        # Kaldi leaves out the bin at half the sample rate.
        self._register_constant("filters", resized(bank.T, self.n_fft // 2 + 1, 0))

    def forward(self, wav: PaddedData) -> PaddedData:
        """Compute the features.

        Args:
            wav: Mono waveforms, batch × samples, with their counts.

        Returns:
            Batch × time × `output_size`, with the counts of frames that Kaldi gives.

        Raises:
            LengthError: If the input is not mono audio, or an utterance is too short for one frame.
        """
        wav = inputs.waveforms(self, wav)
        shortest = self.size if self.snip_edges else self.hop - self.hop // 2
        inputs.require_steps(self, wav, shortest, "sample")
        with without_autocast(wav.data):
            features = in_blocks(self._analyse, self._frames(inputs.trimmed(wav)))
        counts = self._frame_counts(wav.host_counts)
        features = resized(features.to(wav.data.dtype), self._frame_counts(wav.width))
        grid = self._first_sample + (self.size - 1) / 2, self.hop
        return wav.with_data(clear_(features, counts, 1), counts=counts)._with_grid(wav, grid)

    def _frame_counts(self, counts: inputs.Count) -> inputs.Count:
        if self.snip_edges:
            return (counts - self.size) // self.hop + 1
        return (counts + self.hop // 2) // self.hop

    @property
    def _first_sample(self) -> int:
        # Without snipping, frame t is centred on sample t * hop + hop // 2.
        return 0 if self.snip_edges else self.hop // 2 - self.size // 2

    def _frames(self, wav: PaddedData) -> Tensor:
        start, right = self._first_sample, 0 if self.snip_edges else self.size
        samples = at_least_float32(wav.data) * _FULL_SCALE
        samples = pad_edges(samples, wav.host_counts, max(-start, 0), right, "symmetric")
        frames = samples[:, max(start, 0) :].unfold(-1, self.size, self.hop)
        return frames[:, : self._frame_counts(wav.width)]

    def _analyse(self, frames: Tensor) -> Tensor:
        if self.training and self.dither:
            frames = frames + self.dither * torch.randn_like(frames)
        if self.remove_dc_offset:
            frames = frames - frames.mean(-1, keepdim=True)
        energy = _log(frames.square().sum(-1, keepdim=True)) if self.use_energy else None
        before = torch.cat([frames[..., :1], frames[..., :-1]], -1)
        windowed = frames.sub(before, alpha=self.preemphasis) * self.window.to(frames.dtype)
        power = filtered_power(resized(windowed, self.n_fft, -1), self.filters)
        return self._features(_log(power), energy)

    def _features(self, log_mel: Tensor, energy: Tensor | None) -> Tensor:
        return log_mel if energy is None else torch.cat([energy, log_mel], -1)

    def extra_repr(self) -> str:
        return f"sample_rate={self.sample_rate}, n_mels={self.n_mels}, snip_edges={self.snip_edges}"


class KaldiMFCC(KaldiFbank):
    """Waveforms from -1 to 1 to the output of `compute-mfcc-feats`, batch × time × `n_mfcc`.

    Args:
        sample_rate: Samples a second.
        n_mfcc: Number of coefficients, the zeroth included (`--num-ceps`).
        lifter: `--cepstral-lifter`; 0 for none.
        use_energy: Put the log energy of the frame in place of the zeroth coefficient.
        **options: The others of `KaldiFbank`.
    """

    dct: Tensor

    def __init__(
        self,
        sample_rate: int,
        *,
        n_mfcc: int = 13,
        lifter: float = 22.0,
        use_energy: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(sample_rate, use_energy=use_energy, **options)
        inputs.check_range(self, 1, self.n_mels, n_mfcc=n_mfcc)
        self.output_size = n_mfcc
        with building_tables():
            dct = import_torchaudio().functional.create_dct(n_mfcc, self.n_mels, "ortho")
            if lifter:
                dct = dct * (1 + lifter / 2 * (torch.arange(n_mfcc) * math.pi / lifter).sin())
        self._register_constant("dct", dct)

    def _features(self, log_mel: Tensor, energy: Tensor | None) -> Tensor:
        cepstra = exact_product(log_mel, self.dct)
        return cepstra if energy is None else torch.cat([energy, cepstra[..., 1:]], -1)


def _log(energy: Tensor) -> Tensor:
    return energy.clamp(min=_LEAST_ENERGY).log()
