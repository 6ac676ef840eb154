"""The models' encoder: a default that trains on a laptop's CPU in minutes, or the user's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lengthwise.errors import ConfigError
from lengthwise.nn import LSTM, Fbank, GlobalNorm, SpecAugment
from lengthwise.padded import PaddedData
from lengthwise.tracking import Chain

Encoder = nn.Module | list[nn.Module]

_MELS = 32
_CHANNELS = 96
_RESIDUAL_BLOCKS = 3
_STRETCH = (0.7, 1.2)
# Squeezing stops here, so that a short word keeps a frame for each of its letters.
_FEWEST_FRAMES = 16


class ConvBlock(nn.Module):
    """Convolution, layer norm and ReLU on (batch, time, features); residual if shapes allow.

    It knows nothing of lengths: `Chain` finds its counts and clears the padding before it.
    """

    def __init__(self, input_size: int, output_size: int, stride: int = 1) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(input_size, output_size, 2 * stride + 1, stride, stride)
        self.norm = nn.LayerNorm(output_size)
        self.residual = stride == 1 and input_size == output_size

    def forward(self, frames: Tensor) -> Tensor:
        change = self.norm(self.convolution(frames.mT).mT).relu()
        return frames + change if self.residual else change


class RandomTempo(nn.Module):
    """In training, repeats or drops frames to give each utterance a random tempo.

    It chooses the new counts, so it takes and returns `PaddedData`.
    """

    def forward(self, frames: PaddedData) -> PaddedData:
        if not self.training:
            return frames
        old = frames.host_counts
        factors = torch.empty(len(old), dtype=torch.float32).uniform_(*_STRETCH)
        new = torch.maximum((old * factors).long(), old.clamp(max=_FEWEST_FRAMES))
        # A compiled graph has one width for all counts.
        most = int(frames.width * _STRETCH[1]) + 1
        steps = torch.arange(most if torch.compiler.is_compiling() else int(new.max()))
        sources = steps * old[:, None] // new[:, None]
        rows = torch.arange(len(old))[:, None]
        data = frames.data[rows, sources.clamp(max=frames.width - 1)]
        return frames.with_data(data, counts=new)._with_grid(frames, (0, old.double() / new))


def small_encoder(
    sample_rate: int, feature_size: int | None, strides: Sequence[int], recurrent: bool = True
) -> Chain:
    """A filterbank unless there are features, convolutions and, if `recurrent`, an LSTM."""
    sizes = [feature_size or _MELS] + [_CHANNELS] * len(strides)
    return Chain(
        *([] if feature_size else [Fbank(sample_rate, n_mels=_MELS)]),
        # An utterance's own mean would take away the vowel of a one-word utterance.
        GlobalNorm(sizes[0]),
        RandomTempo(),
        SpecAugment(freq_masks=1, freq_width=6, time_masks=1, time_width=8, time_ratio=0.15),
        *map(ConvBlock, sizes, sizes[1:], strides),
        *(ConvBlock(sizes[-1], _CHANNELS) for _ in range(_RESIDUAL_BLOCKS)),
        *([nn.Dropout(0.1), LSTM(_CHANNELS, _CHANNELS)] if recurrent else []),
    )


def chained(encoder: Encoder, sample_rate: int, feature_size: int | None) -> tuple[Chain, int]:
    """The encoder as a `Chain`, and the size of its frames, found by running two seconds."""
    if not isinstance(encoder, Chain):
        encoder = Chain(*encoder) if isinstance(encoder, list | nn.Sequential) else Chain(encoder)
    modes = {module: module.training for module in encoder.modules()}
    shape = (1, 200, feature_size) if feature_size else (1, 2 * sample_rate)
    like = next(encoder.parameters(), torch.empty(0))
    try:
        with torch.no_grad():
            frames = encoder.eval()(PaddedData(like.new_zeros(shape), [1.0]))
    except RuntimeError as error:
        raise ConfigError(
            f"The encoder fails on an input of shape {shape}: {error}. Check that "
            "each stage's input size is the output size of the one before, and where time is: "
            "last for torchaudio's features and for convolutions, second for most other layers."
        ) from error
    finally:
        for module, training in modes.items():
            module.training = training
    if not isinstance(frames, PaddedData) or frames.data.ndim != 3 or frames.time_dim != 1:
        found = frames if isinstance(frames, PaddedData) else "no time axis"
        raise ConfigError(
            f"The encoder must give (batch, time, features), but gives {found}. If time is last, "
            "end with a stage that transposes."
        )
    return encoder, frames.data.shape[-1]
