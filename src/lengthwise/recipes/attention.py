"""The reference attention recogniser."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lengthwise.errors import ConfigError
from lengthwise.losses import AttentionLoss
from lengthwise.padded import PaddedBatch, PaddedData
from lengthwise.recipes.attention_decoder import AttentionDecoder
from lengthwise.recipes.encoder import Encoder, chained, small_encoder
from lengthwise.recipes.recogniser import Recogniser


class AttentionModel(Recogniser):
    """An encoder and a recurrent attention decoder, decoded greedily.

    Args:
        vocab_size: The number of ids.
        bos_id: The id that decoding starts from.
        eos_id: The id that ends it.
        sample_rate: Of the waveforms.
        feature_size: Of a frame of `batch.feats`, to read those in place of waveforms.
        encoder: As for `CTCModel`.
        strides: As for `CTCModel`.
        decoder_size: Of the decoder's embeddings, state and keys.
        label_smoothing: As for `AttentionLoss`.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        bos_id: int = 1,
        eos_id: int = 2,
        sample_rate: int = 16000,
        feature_size: int | None = None,
        encoder: Encoder | None = None,
        strides: Sequence[int] = (3,),
        decoder_size: int = 64,
        label_smoothing: float = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.bos_id, self.eos_id = bos_id, eos_id
        encoder = encoder or small_encoder(sample_rate, feature_size, strides)
        self.encoder, size = chained(encoder, sample_rate, feature_size)
        self.decoder = AttentionDecoder(vocab_size, size, decoder_size)
        self.loss = AttentionLoss(label_smoothing, across_ranks=True)

    def forward(self, wav: PaddedData) -> PaddedData:
        """The encoder's frames, with exact counts."""
        return self.encoder(wav)

    def loss_of(self, batch: PaddedBatch) -> Tensor:
        return self.loss(self.teacher_forced(self(self.signal(batch)), batch), batch.tokens_eos)

    def teacher_forced(self, frames: PaddedData, batch: PaddedBatch) -> PaddedData:
        """The decoder's logits for the batch's transcripts."""
        if "tokens_skip" in batch:
            raise ConfigError(
                f"{type(self).__name__} decodes from bos alone, but the tokenizer has a longer "
                "prefix. Remove the prefix, or write a model that decodes from it."
            )
        return self.decoder(frames, batch.tokens_bos)

    def decode(self, wav: PaddedData) -> list[list[int]]:
        return self.decoder.greedy(self(wav), self.bos_id, self.eos_id)
