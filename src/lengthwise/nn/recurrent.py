"""Recurrent layers whose backward direction starts at each utterance's own end."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lengthwise.nn import inputs
from lengthwise.nn.functional import reverse
from lengthwise.nn.precision import Layer, without_autocast
from lengthwise.nn.recurrence_op import one_direction
from lengthwise.padded.data import PaddedData
from lengthwise.padded.tensors import resized
from lengthwise.torch_private import parameter_table


class _Recurrent(Layer):
    _torch_class: type[nn.LSTM] | type[nn.GRU]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = True,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        inputs.check_positive(
            self, input_size=input_size, hidden_size=hidden_size, num_layers=num_layers
        )
        inputs.check_range(self, 0, 1, dropout=dropout)
        self.input_size, self.output_size = input_size, hidden_size * (1 + bidirectional)
        self.rnn = self._torch_class(
            input_size,
            hidden_size,
            num_layers,
            batch_first=True,
            dropout=dropout if num_layers > 1 else 0.0,
            bidirectional=bidirectional,
        )
        self._hold_weights()
        self._num_layers, self._bidirectional, self._dropout = num_layers, bidirectional, dropout

    def _hold_weights(self) -> None:
        # The compiler breaks its graph on touching a torch.nn.LSTM, even to read an attribute.
        # Not a bare dictionary, which torch.export would replace by a copy.
        self._held = SimpleNamespace(weights=parameter_table(self.rnn))

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("_weights", None)  # where the first release held them
        super().__setstate__(state)
        self._hold_weights()

    def forward(self, features: PaddedData) -> PaddedData:
        """Run over each utterance's real frames, from a state of zeros.

        Args:
            features: Batch × time × features, with their counts.

        Returns:
            Batch × time × `output_size`, with the same counts.

        Raises:
            LengthError: If the input does not have `input_size` features, or an utterance has no
                frame.
        """
        padded = inputs.frames(self, features, self.input_size)
        inputs.require_steps(self, padded, 1, "frame")
        short = inputs.trimmed(padded).cleared()
        # cuDNN is built for packed input. On a CPU, packing loses the fused kernel, and its
        # backward pass takes time that grows with the square of the length.
        packs = short.data.is_cuda and not torch.compiler.is_compiling()
        states = self._packed(short) if packs else self._reversing(short)
        return padded.with_data(resized(states, padded.width)).cleared()

    def _packed(self, padded: PaddedData) -> Tensor:
        packed = pack_padded_sequence(padded.data, padded.host_counts, True, enforce_sorted=False)
        return pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]

    def _reversing(self, padded: PaddedData) -> Tensor:
        x, counts = padded.data, padded.counts
        for layer in range(self._num_layers):
            if layer:
                x = nn.functional.dropout(x, self._dropout, self.training)
            states = self._one_direction(x, f"l{layer}")
            if self._bidirectional:
                backward = self._one_direction(reverse(x, counts), f"l{layer}_reverse")
                states = torch.cat([states, reverse(backward, counts)], -1)
            x = states
        return x

    def _one_direction(self, x: Tensor, suffix: str) -> Tensor:
        names = [f"{name}_{suffix}" for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
        compiling = torch.compiler.is_dynamo_compiling()
        weights = [
            self._held.weights[name] if compiling else getattr(self.rnn, name) for name in names
        ]
        # Under autocast, torch asks for half-precision kernels that many CPUs do not have.
        with without_autocast(x):
            return one_direction(x.to(weights[0].dtype), weights, self.training)


class LSTM(_Recurrent):
    """An LSTM, bidirectional by default. Gives every state: batch × time × `output_size`.

    The parameters are those of the `torch.nn.LSTM` in `.rnn`.

    Args:
        input_size: Number of features.
        hidden_size: Size of the state in each direction.
        num_layers: Number of stacked layers.
        bidirectional: Also run from each utterance's end to its start, which doubles the output.
        dropout: Probability of dropping a value between layers.
    """

    _torch_class = nn.LSTM


class GRU(_Recurrent):
    """A GRU, with the arguments and the output of `LSTM`.

    The parameters are those of the `torch.nn.GRU` in `.rnn`.
    """

    _torch_class = nn.GRU
