"""Lowering the frame rate with strided convolutions."""

from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

from lengthwise.errors import ConfigError
from lengthwise.nn import inputs
from lengthwise.nn.precision import Layer
from lengthwise.padded.data import PaddedData
from lengthwise.padded.tensors import time_at


class ConvSubsampling(Layer):
    """Convolutions of stride 2, each followed by a GELU. Gives batch × time × `output_size`.

    Counts become `ceil(count / factor)`, so no utterance with a frame is left without one.

    Args:
        input_size: Number of features.
        output_size: Number of features going out.
        factor: How many times fewer frames: 2, 4, 8 and so on; 1 is one unstrided convolution.
        kind: "1d" convolves over time, as Whisper does. "2d" convolves over time and features and
            then projects, as the Conformer paper does, at several times the cost.
        channels: Channels between the convolutions; by default `output_size`.
        kernel_size: An odd size for each convolution.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        factor: int = 4,
        kind: Literal["1d", "2d"] = "1d",
        channels: int | None = None,
        kernel_size: int = 3,
    ) -> None:
        super().__init__()
        channels = output_size if channels is None else channels
        inputs.check_choice(self, "kind", kind, ("1d", "2d"))
        inputs.check_positive(self, input_size=input_size, output_size=output_size, factor=factor)
        inputs.check_positive(self, channels=channels, kernel_size=kernel_size)
        if factor.bit_count() != 1 or kernel_size % 2 == 0:
            raise ConfigError(
                "ConvSubsampling needs a factor that is a power of 2 and an odd kernel_size, but "
                f"got factor={factor} and kernel_size={kernel_size}."
            )
        self.input_size, self.output_size, self.stride = input_size, output_size, min(factor, 2)
        inner = [channels] * max(factor.bit_length() - 2, 0)
        sizes = [input_size, *inner, output_size] if kind == "1d" else [1, *inner, channels]
        convolution = nn.Conv1d if kind == "1d" else nn.Conv2d
        self.convolutions = nn.ModuleList(
            convolution(before, after, kernel_size, self.stride, kernel_size // 2)
            for before, after in pairwise(sizes)
        )
        bins = -(-input_size // factor)
        self.projection = nn.Linear(channels * bins, output_size) if kind == "2d" else None

    def forward(self, features: PaddedData) -> PaddedData:
        """Subsample the frames.

        Args:
            features: Batch × time × features, with their counts.

        Returns:
            Batch × time × `output_size`, with the new counts.

        Raises:
            LengthError: If the input does not have `input_size` features, or an utterance has no
                frame.
        """
        padded = inputs.frames(self, features, self.input_size).cleared()
        inputs.require_steps(self, padded, 1, "frame")
        x: Tensor = padded.data.transpose(1, 2) if self.projection is None else padded.data[:, None]
        for convolution in self.convolutions:
            counts = (padded.host_counts + self.stride - 1) // self.stride
            x = nn.functional.gelu(convolution(x))
            strided = padded.with_data(x, counts=counts, time_dim=2)
            padded = strided._with_grid(padded, (0, self.stride)).cleared()
            x = padded.data
        if self.projection is None:
            return time_at(padded, 1)
        projected = self.projection(x.transpose(1, 2).flatten(2))
        return padded.with_data(projected, time_dim=1).cleared()
