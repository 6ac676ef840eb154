"""Layers that move steps about without changing their values."""

import torch

from lengthwise.errors import LengthError
from lengthwise.nn import inputs
from lengthwise.nn.functional import reverse
from lengthwise.nn.precision import Layer
from lengthwise.padded.data import PaddedData, name_utterances, require_padded
from lengthwise.padded.tensors import resized
from lengthwise.torch_private import assert_in_graph


class Reverse(Layer):
    """Reverse each utterance in time; the padding stays on the right. Takes token ids too."""

    def forward(self, padded: PaddedData) -> PaddedData:
        """Reverse the real steps.

        Args:
            padded: Any data, with its counts.

        Returns:
            The same shape and counts, with zeros in the padding.

        Raises:
            LengthError: If the input is not a `PaddedData`.
        """
        padded = require_padded(padded, "Reverse")
        turned = padded.with_data(reverse(padded.cleared().data, padded.counts, padded.time_dim))
        return turned._with_grid(padded, (padded.host_counts - 1, -1))


class PadTo(Layer):
    """Give the time axis a fixed size and keep the real counts, for models such as Whisper.

    Args:
        size: The number of steps.
        value: What the padding holds afterwards.
        truncate: Cut longer utterances to `size`; by default they are an error.
    """

    def __init__(self, size: int, *, value: float = 0.0, truncate: bool = False) -> None:
        super().__init__()
        inputs.check_positive(self, size=size)
        self.size, self.value, self.truncate = size, value, truncate

    def forward(self, padded: PaddedData) -> PaddedData:
        """Pad or cut the time axis to `size`.

        Args:
            padded: Any data, with its counts.

        Returns:
            Data of width `size`. Counts change only where `truncate` cuts an utterance.

        Raises:
            LengthError: If an utterance is longer than `size` and `truncate` is off.
        """
        padded = require_padded(padded, "PadTo")
        if not self.truncate and padded.width > self.size:
            self._refuse_long(padded)
        data = resized(padded.data, self.size, padded.time_dim)
        counts = padded.host_counts.clamp(max=self.size)
        return padded.with_data(data, counts=counts)._with_grid(padded, (0, 1)).cleared(self.value)

    def _refuse_long(self, padded: PaddedData) -> None:
        remedy = "Leave longer utterances out of the corpus, or pass truncate=True to cut them."
        if torch.compiler.is_compiling():
            # Other checks can be skipped in a graph, but this one guards against losing speech.
            fits = (padded.host_counts <= self.size).all()
            assert_in_graph(fits, f"An utterance is too long for PadTo. {remedy}")
            return
        counts = padded.host_counts.tolist()
        long = [item for item, count in enumerate(counts) if count > self.size]
        if long:
            raise LengthError(
                f"PadTo holds {self.size} steps, but {name_utterances(long, padded.ids)} "
                f"{'has' if len(long) == 1 else 'have up to'} {max(counts)}. {remedy}"
            )

    def extra_repr(self) -> str:
        return f"{self.size}, value={self.value}, truncate={self.truncate}"
