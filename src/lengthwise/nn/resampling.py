"""Resampling with exact counts."""

import math

import torch
from torch import Tensor

from lengthwise.errors import ConfigError, import_torchaudio
from lengthwise.nn import inputs
from lengthwise.nn.precision import (
    Layer,
    building_tables,
    exact_product,
    without_autocast,
)
from lengthwise.padded.data import PaddedData
from lengthwise.padded.tensors import at_least_float32

# The filter table holds about (rate in) × (rate out) values, once the ratio is reduced.
_LARGEST_TABLE = 2**24
_LEAST_HOP = 32


class Resample(Layer):
    """Change the sample rate with torchaudio's windowed-sinc filter, on any layout.

    Counts become `ceil(count * new_rate / orig_rate)`, in integers. torchaudio takes that ceiling
    in the default floating-point type, and can be a sample short, or far off in half precision.

    Args:
        orig_rate: Samples a second coming in.
        new_rate: Samples a second going out.
        lowpass_filter_width: Zero crossings on each side of the filter; more is sharper and slower.
        rolloff: The cut-off, as a share of half the lower rate.
    """

    kernel: Tensor

    def __init__(
        self, orig_rate: int, new_rate: int, *, lowpass_filter_width: int = 6, rolloff: float = 0.99
    ) -> None:
        super().__init__()
        inputs.check_positive(self, orig_rate=orig_rate, new_rate=new_rate, rolloff=rolloff)
        inputs.check_positive(self, lowpass_filter_width=lowpass_filter_width)
        if orig_rate % 1 or new_rate % 1:
            raise ConfigError(f"Resample takes whole rates, but got {orig_rate} and {new_rate}.")
        self.orig_rate, self.new_rate = int(orig_rate), int(new_rate)
        common = math.gcd(self.orig_rate, self.new_rate)
        self.down, self.up = self.orig_rate // common, self.new_rate // common
        if self.down * self.up > _LARGEST_TABLE:
            raise ConfigError(
                f"Resampling {orig_rate} to {new_rate} Hz needs a table of {self.down} × {self.up} "
                "values. Choose rates with a larger common divisor, or resample in the loader."
            )
        if self.down != self.up:
            with building_tables():
                design = import_torchaudio().transforms.Resample(
                    self.down, self.up, lowpass_filter_width=lowpass_filter_width, rolloff=rolloff
                )
            self.reach = design.width
            self._register_constant("kernel", _side_by_side(design.kernel[:, 0].T, self.down))

    def forward(self, wav: PaddedData) -> PaddedData:
        """Resample along the time axis.

        Args:
            wav: Floating-point data in any layout, with its counts.

        Returns:
            The same layout, with counts of samples at `new_rate`.

        Raises:
            LengthError: If the input is not a floating-point `PaddedData`.
        """
        wav = inputs.any_layout(self, wav).cleared()
        if self.down == self.up:
            return wav
        samples = self._convolve(wav.data, wav.time_dim)
        resampled = wav.with_data(samples, counts=self._resampled(wav.host_counts))
        return resampled._with_grid(wav, (0, self.down / self.up)).cleared()

    def _resampled(self, counts: inputs.Count) -> inputs.Count:
        """Counts after resampling for these counts before it."""
        return (counts * self.up + self.down - 1) // self.down

    def _convolve(self, x: Tensor, dim: int) -> Tensor:
        """Resample a tensor whose padding is zero."""
        samples = at_least_float32(x).movedim(dim, -1)
        span = self.kernel.shape[0]
        hop = span - 2 * self.reach
        samples = torch.nn.functional.pad(samples, (self.reach, self.reach + hop))
        # A matrix product, as a convolution with one channel is slower, and rounds differently
        # for small inputs: a logarithm in an empty band would magnify that.
        with without_autocast(x):
            blocks = exact_product(samples.unfold(-1, span, hop).contiguous(), self.kernel)
        return self._cut_to_resampled(blocks.flatten(-2), x.shape[dim]).movedim(-1, dim).to(x.dtype)

    def _cut_to_resampled(self, samples: Tensor, width: int) -> Tensor:
        # `tracking.recorder` knows this method by name, since no single stride gives the size.
        return samples[..., : self._resampled(width)]

    def extra_repr(self) -> str:
        return f"{self.orig_rate}, {self.new_rate}"


def _side_by_side(phases: Tensor, down: int) -> Tensor:
    """Join shifted copies of a taps × phases matrix, so that one product covers several periods."""
    last = (_LEAST_HOP - 1) // down * down
    shifts = range(0, last + 1, down)
    return torch.cat([torch.nn.functional.pad(phases, (0, 0, n, last - n)) for n in shifts], 1)
