"""Augmentation, drawn for each utterance and placed inside its real steps.

Random numbers come from torch's CPU generator, a fixed number for each utterance, so that they
depend neither on the padded width nor on the device.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import torch
from torch import Tensor, nn

from lengthwise.errors import ConfigError
from lengthwise.nn import inputs
from lengthwise.nn.functional import clear_, expand_over, moments
from lengthwise.nn.precision import Layer
from lengthwise.nn.resampling import Resample
from lengthwise.padded.data import PaddedData
from lengthwise.padded.tensors import at_least_float32, resized, time_at

_SLOWEST, _FASTEST = 0.1, 10.0
_WARPED = (
    "The times are not known, since SpecAugment's time_warp has moved the frames unevenly. Set "
    "time_warp=0 to train with timed labels."
)


class SpecAugment(Layer):
    """Hide random bands and stretches of each utterance's features. Does nothing in eval mode.

    Args:
        freq_masks: Number of bands.
        freq_width: Most bins in a band.
        time_masks: Number of stretches.
        time_width: Most frames in a stretch.
        time_ratio: Most of the utterance's own frames that one stretch may hide.
        time_warp: First move one random frame by up to this many, stretching both sides of it.
        fill: What hidden values become: 0, for normalised features, or the utterance's mean.
        probability: That an utterance is augmented.
    """

    def __init__(
        self,
        *,
        freq_masks: int = 2,
        freq_width: int = 10,
        time_masks: int = 2,
        time_width: int = 40,
        time_ratio: float = 0.2,
        time_warp: int = 0,
        fill: Literal["zero", "mean"] = "zero",
        probability: float = 1.0,
    ) -> None:
        super().__init__()
        inputs.check_range(self, 0, math.inf, freq_masks=freq_masks, freq_width=freq_width)
        inputs.check_range(self, 0, math.inf, time_masks=time_masks, time_width=time_width)
        inputs.check_range(self, 0, math.inf, time_warp=time_warp)
        inputs.check_range(self, 0, 1, time_ratio=time_ratio, probability=probability)
        inputs.check_choice(self, "fill", fill, ("zero", "mean"))
        self.freq_masks, self.freq_width = freq_masks, freq_width
        self.time_masks, self.time_width, self.time_ratio = time_masks, time_width, time_ratio
        self.time_warp, self.fill, self.probability = time_warp, fill, probability

    def forward(self, features: PaddedData) -> PaddedData:
        """Draw the masks and apply them.

        Args:
            features: Batch × time × features, with their counts.

        Returns:
            The same shape and counts.

        Raises:
            LengthError: If the input does not have three axes.
        """
        features = inputs.any_layout(self, features)
        padded = inputs.frames(self, features)
        if not self.training:
            return features
        x, counts = padded.cleared().data, padded.host_counts[:, None]
        chosen = _uniform(counts.shape) < self.probability
        if self.time_warp and padded.width:
            x = self._warp(x, counts, chosen)
        bins = torch.full_like(counts, x.shape[2])
        widest_band = bins.clamp(max=self.freq_width) * chosen
        widest_stretch = (counts.double() * self.time_ratio).long().clamp(max=self.time_width)
        bands = _spans(self.freq_masks, widest_band, bins, x, 2)
        stretches = _spans(self.time_masks, widest_stretch * chosen, counts, x, 1)
        filler = x.new_zeros(())
        if self.fill == "mean":
            filler = moments(x, padded.mask(broadcast=True), [1, 2]).mean.to(x.dtype)
        x = torch.where(bands[:, None, :] | stretches[:, :, None], filler, x)
        hidden = padded.with_data(clear_(x, padded.host_counts, 1))
        if self.time_warp:
            hidden._with_grid(padded, _WARPED)
        return time_at(hidden, features.time_dim)

    def _warp(self, x: Tensor, counts: Tensor, chosen: Tensor) -> Tensor:
        # The anchor stays further from both ends than it can move, so the ends stay in place.
        last = (counts - 1).clamp(min=0)
        reach = ((last - 2) // 2).clamp(0, self.time_warp) * chosen
        anchor = reach + 1 + _up_to((last - 2 * reach - 2).clamp(min=0), 1)
        moved = anchor + _up_to(2 * reach, 1) - reach
        last, anchor, moved = (
            v.to(x.device, non_blocking=x.is_cuda) for v in (last, anchor, moved)
        )
        steps = torch.arange(x.shape[1], device=x.device, dtype=torch.float32)
        pull = torch.where(
            steps < moved, steps / moved, (last - steps) / (last - moved).clamp(min=1)
        )
        sources = torch.minimum(steps + (anchor - moved) * pull.clamp(min=0), last)
        below, precise = sources.long(), at_least_float32(x)
        lower = precise.gather(1, expand_over(below, x, 1))
        upper = precise.gather(1, expand_over(torch.minimum(below + 1, last), x, 1))
        return (lower + (upper - lower) * (sources - below)[..., None]).to(x.dtype)

    def extra_repr(self) -> str:
        return (
            f"freq_masks={self.freq_masks}, freq_width={self.freq_width}, "
            f"time_masks={self.time_masks}, time_width={self.time_width}, "
            f"probability={self.probability}"
        )


class SpeedPerturb(Layer):
    """Play each waveform at a speed of its own, pitch included. Does nothing in eval mode.

    Counts become `ceil(count / speed)`. The padded width is always that for the slowest speed, so
    that one input shape gives one output shape.

    Args:
        factors: Speeds to choose from with equal odds; 1.1 is faster and shorter.
        probability: That a speed is chosen for an utterance, which otherwise stays as it is.
    """

    def __init__(
        self, factors: Sequence[float] = (0.9, 1.0, 1.1), *, probability: float = 1.0
    ) -> None:
        super().__init__()
        inputs.check_range(self, 0, 1, probability=probability)
        if (
            not isinstance(factors, Sequence)
            or not factors
            or not all(_SLOWEST <= speed <= _FASTEST for speed in factors)
        ):
            raise ConfigError(
                f"SpeedPerturb takes a list of factors from {_SLOWEST} to {_FASTEST}, such as "
                f"[0.9, 1.0, 1.1], not percentages or a sample rate, but got {factors!r}."
            )
        self.factors, self.probability = tuple(factors), probability
        ratios = [Fraction(speed).limit_denominator(200) for speed in factors]
        self.resamplers = nn.ModuleList(Resample(*ratio.as_integer_ratio()) for ratio in ratios)

    def forward(self, wav: PaddedData) -> PaddedData:
        """Draw a speed for each utterance and resample it.

        Args:
            wav: Floating-point data in any layout, with its counts.

        Returns:
            The waveforms with their new counts.

        Raises:
            LengthError: If the input is not a floating-point `PaddedData`.
        """
        wav = inputs.any_layout(self, wav)
        if not self.training:
            return wav
        x, counts, dim = wav.cleared().data, wav.host_counts, wav.time_dim
        picks = (_uniform(counts.shape) * len(self.factors)).long()
        picks = torch.where(_uniform(counts.shape) < self.probability, picks, -1)
        resamplers: list[Resample] = list(self.resamplers)  # type: ignore[arg-type]
        width = max([wav.width, *[each._resampled(wav.width) for each in resamplers]])
        out, speeds = resized(x, width, dim), torch.ones_like(counts, dtype=torch.float64)
        for pick, resampler in enumerate(resamplers):
            if resampler.down != resampler.up:
                out = _resample_rows(out, x, picks == pick, resampler, dim)
                counts = torch.where(picks == pick, resampler._resampled(wav.host_counts), counts)
                speeds = speeds.masked_fill(picks == pick, resampler.down / resampler.up)
        return wav.with_data(out, counts=counts)._with_grid(wav, (0, speeds)).cleared()

    def extra_repr(self) -> str:
        return f"factors={self.factors}, probability={self.probability}"


def _resample_rows(out: Tensor, x: Tensor, picked: Tensor, resampler: Resample, dim: int) -> Tensor:
    """`out` with the picked rows replaced by those of `x`, resampled."""
    if torch.compiler.is_compiling():
        # A graph cannot depend on how many rows were picked, so it resamples them all.
        rows = expand_over(picked.to(x.device)[:, None], out, dim)
        return torch.where(rows, resized(resampler._convolve(x, dim), out.shape[dim], dim), out)
    rows = picked.nonzero().flatten().to(x.device, non_blocking=x.is_cuda)
    if len(rows) == 0:
        return out
    changed = resampler._convolve(x.index_select(0, rows), dim)
    return out.index_copy(0, rows, resized(changed, out.shape[dim], dim))


def _uniform(shape: Sequence[int]) -> Tensor:
    return torch.rand(shape, dtype=torch.float64, device="cpu")


def _up_to(highest: Tensor, number: int) -> Tensor:
    """For each row of a column of limits, `number` integers from 0 to its limit inclusive."""
    return (_uniform((highest.shape[0], number)) * (highest + 1)).long()


def _spans(number: int, widest: Tensor, sizes: Tensor, x: Tensor, dim: int) -> Tensor:
    """Batch × steps of `dim`, true inside `number` random spans that end within each row's size."""
    widths = _up_to(widest, number)
    starts = _up_to(sizes - widths, number)
    bounds = torch.stack([starts, starts + widths])[..., None].to(x.device, non_blocking=x.is_cuda)
    steps = torch.arange(x.shape[dim], device=x.device)
    return ((steps >= bounds[0]) & (steps < bounds[1])).any(1)
