"""The Conformer encoder of Gulati et al. (2020), with rotary positions."""

from typing import Literal

import torch
from torch import Tensor, nn

from lengthwise.errors import ConfigError
from lengthwise.nn import inputs
from lengthwise.nn.normalisation import BatchNorm
from lengthwise.nn.precision import Layer
from lengthwise.padded.data import PaddedData
from lengthwise.padded.tensors import at_least_float32, resized

_LONGEST_PERIOD = 10000.0


class Conformer(Layer):
    """A stack of Conformer blocks. Keeps the counts and the size: batch × time × `input_size`.

    Args:
        input_size: Number of features, which is the model's width.
        num_layers: Number of blocks.
        num_heads: Attention heads; they must divide `input_size`.
        ffn_size: Inner width of the feed-forward modules; by default 4 times `input_size`.
        kernel_size: An odd size for the depthwise convolution.
        dropout: Probability of dropping a value inside the feed-forward modules and after each
            module.
        conv_norm: The norm after the depthwise convolution. "layer" keeps utterances apart in
            training too; "batch" is the paper's, over real frames.
        rotary: Tell attention how far apart frames are, by rotating queries and keys.
    """

    def __init__(
        self,
        input_size: int,
        *,
        num_layers: int = 4,
        num_heads: int = 4,
        ffn_size: int | None = None,
        kernel_size: int = 31,
        dropout: float = 0.1,
        conv_norm: Literal["layer", "batch"] = "layer",
        rotary: bool = True,
    ) -> None:
        super().__init__()
        ffn_size = 4 * input_size if ffn_size is None else ffn_size
        inputs.check_positive(self, input_size=input_size, num_layers=num_layers)
        inputs.check_positive(self, num_heads=num_heads, ffn_size=ffn_size, kernel_size=kernel_size)
        inputs.check_range(self, 0, 1, dropout=dropout)
        inputs.check_choice(self, "conv_norm", conv_norm, ("layer", "batch"))
        if kernel_size % 2 == 0:
            raise ConfigError(f"Conformer needs an odd kernel_size, but got {kernel_size}.")
        if input_size % (num_heads * (1 + rotary)):
            raise ConfigError(
                f"Conformer cannot split input_size={input_size} into {num_heads} heads"
                f"{' of an even size' * rotary}. Use a multiple of {num_heads * (1 + rotary)}."
            )
        self.input_size = self.output_size = input_size
        self.blocks = nn.ModuleList(
            _Block(
                _SelfAttention(input_size, num_heads, rotary),
                _Convolution(input_size, kernel_size, conv_norm),
                input_size,
                ffn_size,
                dropout,
            )
            for _ in range(num_layers)
        )

    def forward(self, features: PaddedData) -> PaddedData:
        """Encode the frames.

        Args:
            features: Batch × time × features, with their counts.

        Returns:
            The same shape and counts, with zeros in the padding.

        Raises:
            LengthError: If the input does not have `input_size` features, or an utterance has no
                frame.
        """
        padded = inputs.frames(self, features, self.input_size)
        inputs.require_steps(self, padded, 1, "frame")
        # Once cleared, the padding stays finite, and only attention and convolution must avoid it.
        hidden = inputs.trimmed(padded).cleared()
        for block in self.blocks:
            hidden = block(hidden)
        return padded.with_data(resized(hidden.cleared().data, padded.width))


class _Block(nn.Module):
    def __init__(
        self, attention: nn.Module, convolution: nn.Module, size: int, ffn_size: int, dropout: float
    ) -> None:
        super().__init__()
        self.first_half = _feed_forward(size, ffn_size, dropout)
        self.attention = attention
        self.convolution = convolution
        self.second_half = _feed_forward(size, ffn_size, dropout)
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(size)

    def forward(self, padded: PaddedData) -> PaddedData:
        x = padded.data
        x = x.add(self.dropout(self.first_half(x)), alpha=0.5)
        x = x + self.dropout(self.attention(padded.with_data(x)).data)
        x = x + self.dropout(self.convolution(padded.with_data(x)).data)
        x = x.add(self.dropout(self.second_half(x)), alpha=0.5)
        return padded.with_data(self.norm(x))


class _SelfAttention(nn.Module):
    def __init__(self, size: int, num_heads: int, rotary: bool) -> None:
        super().__init__()
        self.num_heads, self.rotary = num_heads, rotary
        self.norm = nn.LayerNorm(size)
        self.inward = nn.Linear(size, 3 * size)
        self.outward = nn.Linear(size, size)

    def forward(self, padded: PaddedData) -> PaddedData:
        projected = self.inward(self.norm(padded.data)).unflatten(-1, (3, self.num_heads, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4).unbind()
        if self.rotary:
            queries, keys = _rotated(queries, keys)
        real_keys = padded.mask()[:, None, None]
        mixed = nn.functional.scaled_dot_product_attention(queries, keys, values, real_keys)
        return padded.with_data(self.outward(mixed.transpose(1, 2).flatten(2)))


class _Convolution(nn.Module):
    def __init__(self, size: int, kernel_size: int, conv_norm: str) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(size)
        self.inward = nn.Linear(size, 2 * size)
        # As an image one row high, batch × time × features is torch's fast channels-last layout.
        # A bias before a batch norm would have no effect.
        self.depthwise = nn.Conv2d(
            size,
            size,
            (1, kernel_size),
            padding=(0, kernel_size // 2),
            groups=size,
            bias=conv_norm == "layer",
        )
        self.conv_norm = nn.LayerNorm(size) if conv_norm == "layer" else BatchNorm(size)
        self.outward = nn.Linear(size, size)

    def forward(self, padded: PaddedData) -> PaddedData:
        gated = nn.functional.glu(self.inward(self.norm(padded.data)))
        image = padded.with_data(gated).cleared().data[:, None].permute(0, 3, 1, 2)
        x = self.depthwise(image).permute(0, 2, 3, 1)[:, 0]
        if isinstance(self.conv_norm, BatchNorm):
            x = self.conv_norm(padded.with_data(x)).data
        else:
            x = self.conv_norm(x)
        return padded.with_data(self.outward(nn.functional.silu(x)))


def _feed_forward(size: int, inner_size: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(size),
        nn.Linear(size, inner_size),
        nn.SiLU(),
        nn.Dropout(dropout),
        nn.Linear(inner_size, size),
    )


def _rotated(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Turn feature i and feature i + half of each head by an angle proportional to the frame."""
    steps, half = queries.shape[-2], queries.shape[-1] // 2
    # Half precision cannot hold frame numbers exactly beyond a few hundred.
    exact = at_least_float32(queries.new_zeros(()))
    times = torch.arange(steps, device=exact.device, dtype=exact.dtype)
    exponents = torch.arange(half, device=exact.device, dtype=exact.dtype) / half
    angles = times[:, None] * _LONGEST_PERIOD**-exponents
    cos, sin = angles.cos(), angles.sin()
    cos, sin = (torch.cat(pair, -1).to(queries.dtype) for pair in ((cos, cos), (-sin, sin)))
    return queries * cos + queries.roll(half, -1) * sin, keys * cos + keys.roll(half, -1) * sin
