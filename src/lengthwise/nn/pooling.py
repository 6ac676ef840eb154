"""Pooling each utterance's real frames into one vector."""

import torch
from torch import Tensor, nn

from lengthwise.nn import inputs
from lengthwise.nn.functional import moments
from lengthwise.nn.precision import Layer
from lengthwise.padded.data import PaddedData
from lengthwise.padded.tensors import at_least_float32


class MeanPooling(Layer):
    """The mean over real steps: a plain tensor without the time axis."""

    def forward(self, features: PaddedData) -> Tensor:
        """Average over time.

        Args:
            features: Floating-point data in any layout, with its counts.

        Returns:
            A tensor with the input's other axes.

        Raises:
            LengthError: If an utterance has no frame.
        """
        padded = inputs.any_layout(self, features)
        inputs.require_steps(self, padded, 1, "frame")
        total = at_least_float32(padded.cleared().data).sum(padded.time_dim)
        counts = padded.counts.view(-1, *[1] * (total.ndim - 1))
        return (total / counts).to(padded.data.dtype)


class StatisticsPooling(Layer):
    """The mean and then the deviation over real frames: a plain tensor, batch × 2 features.

    Args:
        eps: Added to the biased variance, so that one frame or silence has a finite gradient.
    """

    def __init__(self, *, eps: float = 1e-5) -> None:
        super().__init__()
        inputs.check_positive(self, eps=eps)
        self.eps = eps

    def forward(self, features: PaddedData) -> Tensor:
        """Pool over time.

        Args:
            features: Batch × time × features, with their counts.

        Returns:
            A tensor, batch × twice the features.

        Raises:
            LengthError: If the input does not have three axes, or an utterance has no frame.
        """
        padded = inputs.frames(self, features)
        inputs.require_steps(self, padded, 1, "frame")
        return _statistics(padded, self.eps)[:, 0]


class AttentivePooling(Layer):
    """Attentive statistics: the weighted mean and deviation, a plain tensor, batch × 2 features.

    Each feature has its own weights over the real frames. As in ECAPA-TDNN, they are computed from
    the frame and from the plain statistics of its utterance.

    Args:
        input_size: Number of features.
        hidden_size: Width of the network that scores frames.
        eps: Added to the variance.
    """

    def __init__(self, input_size: int, *, hidden_size: int = 128, eps: float = 1e-5) -> None:
        super().__init__()
        inputs.check_positive(self, input_size=input_size, hidden_size=hidden_size, eps=eps)
        self.input_size, self.output_size, self.eps = input_size, 2 * input_size, eps
        self.frame = nn.Linear(input_size, hidden_size)
        self.context = nn.Linear(2 * input_size, hidden_size, bias=False)
        # A bias would move all of a feature's scores alike, which the softmax ignores.
        self.score = nn.Linear(hidden_size, input_size, bias=False)

    def forward(self, features: PaddedData) -> Tensor:
        """Pool over time.

        Args:
            features: Batch × time × features, with their counts.

        Returns:
            A tensor, batch × `output_size`.

        Raises:
            LengthError: If the input does not have `input_size` features, or an utterance has no
                frame.
        """
        padded = inputs.frames(self, features, self.input_size).cleared()
        inputs.require_steps(self, padded, 1, "frame")
        hidden = self.frame(padded.data) + self.context(_statistics(padded, self.eps))
        scores = at_least_float32(self.score(hidden.tanh()))
        weights = padded.with_data(scores).cleared(-torch.inf).data.softmax(1)
        x = at_least_float32(padded.data)
        mean = (weights * x).sum(1)
        variance = (weights * (x - mean[:, None]).square()).sum(1)
        return torch.cat([mean, (variance + self.eps).sqrt()], -1).to(padded.data.dtype)


def _statistics(padded: PaddedData, eps: float) -> Tensor:
    _, mean, variance = moments(padded.data, padded.mask(broadcast=True), [1])
    return torch.cat([mean, (variance + eps).sqrt()], -1).to(padded.data.dtype)
