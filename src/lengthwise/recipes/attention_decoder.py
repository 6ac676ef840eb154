"""A recurrent decoder with location-aware attention."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lengthwise.padded import PaddedData

_LOCATION_KERNEL = 15
# Sharp attention from the start finds the alignment in fewer steps.
_SHARPNESS = 3.0


class Memory(NamedTuple):
    """What the decoder attends to: frames, their keys, and a mask that is true where real."""

    frames: Tensor
    keys: Tensor
    real: Tensor


class State(NamedTuple):
    """What one step hands to the next. Every field has the batch first."""

    hidden: Tensor
    context: Tensor
    weights: Tensor


class AttentionDecoder(nn.Module):
    """A GRU that attends by content, and by where it attended one step before.

    Args:
        vocab_size: The number of ids.
        frame_size: The size of the encoder's frames.
        size: Of the embeddings, the state and the keys.
    """

    def __init__(self, vocab_size: int, frame_size: int, size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, size)
        self.cell = nn.GRUCell(size + frame_size, size)
        self.key = nn.Linear(frame_size, size)
        self.query = nn.Linear(size, size)
        self.location = nn.Conv1d(2, size, _LOCATION_KERNEL, padding="same", bias=False)
        self.energy = nn.Linear(size, 1, bias=False)
        self.output = nn.Linear(size + frame_size, vocab_size)

    def start(self, frames: PaddedData) -> tuple[Memory, State]:
        """The memory, and a state that attends to the first frame."""
        data = frames.cleared().data
        weights = data.new_zeros(data.shape[:2])
        weights[:, 0] = 1
        hidden = data.new_zeros(len(data), self.cell.hidden_size)
        state = State(hidden, torch.zeros_like(data[:, 0]), weights)
        return Memory(data, self.key(data), frames.mask()), state

    def step(self, tokens: Tensor, memory: Memory, state: State) -> tuple[Tensor, State]:
        """From each utterance's last token to the logits of its next."""
        hidden = self.cell(torch.cat([self.embedding(tokens), state.context], -1), state.hidden)
        # Both are zero in the padding, so the convolution sees what it would see alone.
        where = torch.stack([state.weights, state.weights.cumsum(1) * memory.real], 1)
        clues = memory.keys + self.query(hidden)[:, None] + self.location(where).mT
        energies = _SHARPNESS * self.energy(clues.tanh())[..., 0]
        weights = energies.masked_fill(~memory.real, -torch.inf).softmax(1)
        context = (weights[:, None] @ memory.frames)[:, 0]
        return self.output(torch.cat([hidden, context], -1)), State(hidden, context, weights)

    def forward(self, frames: PaddedData, tokens_bos: PaddedData) -> PaddedData:
        """Teacher-forced logits (batch, tokens, classes), with the counts of `tokens_bos`."""
        memory, state = self.start(frames)
        steps = []
        for tokens in tokens_bos.cleared().data.unbind(1):
            logits, state = self.step(tokens, memory, state)
            steps.append(logits)
        return tokens_bos.with_data(torch.stack(steps, 1))

    def greedy(self, frames: PaddedData, bos: int, eos: int) -> list[list[int]]:
        """Each utterance's ids before its eos: at most one for each of its own frames."""
        memory, state = self.start(frames)
        limits = frames.counts
        tokens = torch.full_like(limits, bos)
        running = limits > 0
        steps = []
        for step in range(frames.width):
            logits, state = self.step(tokens, memory, state)
            tokens = logits.argmax(-1)
            running = running & (tokens != eos) & (step < limits)
            steps.append(torch.where(running, tokens, eos))
            if not running.any():
                break
        return [[each for each in row if each != eos] for row in torch.stack(steps, 1).tolist()]
