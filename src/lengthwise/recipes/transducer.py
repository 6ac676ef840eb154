"""The reference transducer (RNN-T) recogniser."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.losses import CTCLoss, TransducerLoss
from lengthwise.padded import PaddedBatch, PaddedData
from lengthwise.recipes.encoder import Encoder, chained, small_encoder
from lengthwise.recipes.recogniser import Recogniser


class TransducerModel(Recogniser):
    """An encoder, a predictor that sees the last few tokens, and a joiner; decoded greedily.

    Args:
        vocab_size: The number of ids, the blank included.
        blank_id: The blank's id. It also stands for the tokens before the first.
        sample_rate: Of the waveforms.
        feature_size: Of a frame of `batch.feats`, to read those in place of waveforms.
        encoder: As for `CTCModel`.
        strides: As for `CTCModel`.
        joiner_size: Of the embeddings and the joiner.
        context: How many tokens the predictor sees.
        ctc_weight: Of an added CTC loss on the encoder, which finds the alignment much sooner.
        max_tokens_per_frame: Where decoding moves on to the next frame even without a blank.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        blank_id: int = 0,
        sample_rate: int = 16000,
        feature_size: int | None = None,
        encoder: Encoder | None = None,
        strides: Sequence[int] = (3,),
        joiner_size: int = 64,
        context: int = 3,
        ctc_weight: float = 0.5,
        max_tokens_per_frame: int = 5,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.context, self.max_tokens_per_frame = context, max_tokens_per_frame
        encoder = encoder or small_encoder(sample_rate, feature_size, strides)
        self.encoder, size = chained(encoder, sample_rate, feature_size)
        self.projection = nn.Linear(size, joiner_size)
        self.predictor = nn.Sequential(
            nn.Embedding(vocab_size, joiner_size),
            nn.Flatten(-2),
            nn.Linear(context * joiner_size, joiner_size),
        )
        self.joiner = nn.Sequential(nn.Tanh(), nn.Linear(joiner_size, vocab_size))
        self.loss = TransducerLoss(blank_id, reduction="token_mean", across_ranks=True)
        self.ctc_weight = ctc_weight
        self.ctc_output = nn.Linear(size, vocab_size)
        self.ctc_loss = CTCLoss(blank_id, on_infeasible="skip", across_ranks=True)

    def forward(self, wav: PaddedData) -> PaddedData:
        """The encoder's frames, with exact counts."""
        return self.encoder(wav)

    def loss_of(self, batch: PaddedBatch) -> Tensor:
        frames = self(self.signal(batch))
        tokens = nn.functional.pad(batch.tokens.data, (self.context, 0), value=self.loss.blank)
        predicted = self.predictor(tokens.unfold(1, self.context, 1))
        logits = self.joiner(self.projection(frames.data)[:, :, None] + predicted[:, None])
        ctc = self.ctc_loss(frames.with_data(self.ctc_output(frames.data)), batch.tokens)
        return self.loss(frames.with_data(logits), batch.tokens) + self.ctc_weight * ctc

    def decode(self, wav: PaddedData) -> list[list[int]]:
        frames, blank = self(wav), self.loss.blank
        history = torch.full((len(frames.data), self.context), blank, device=frames.data.device)
        steps = [history[:, 0]]
        projected = self.projection(frames.data)
        for frame, emitting in zip(projected.unbind(1), frames.mask().unbind(1), strict=True):
            for _ in range(self.max_tokens_per_frame):
                tokens = self.joiner(frame + self.predictor(history)).argmax(-1)
                emitting = emitting & (tokens != blank)
                if not emitting.any():
                    break
                steps.append(torch.where(emitting, tokens, blank))
                moved_on = torch.cat([history[:, 1:], tokens[:, None]], 1)
                history = torch.where(emitting[:, None], moved_on, history)
        return [[each for each in row if each != blank] for row in torch.stack(steps, 1).tolist()]
