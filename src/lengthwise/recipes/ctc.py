"""The reference CTC recogniser."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lengthwise import ctc
from lengthwise.chunking import chunked
from lengthwise.losses import CTCLoss
from lengthwise.losses.ctc import OnInfeasible
from lengthwise.padded import PaddedBatch, PaddedData
from lengthwise.recipes.encoder import Encoder, chained, small_encoder
from lengthwise.recipes.recogniser import Recogniser


class CTCRecogniser(Recogniser):
    """Base of the recognisers whose `forward` gives CTC's logits.

    Attributes:
        word_times: Whether `predict_step` also returns each utterance's words with their times.
    """

    loss: CTCLoss
    word_times = False

    def _decode_in_chunks(self, size: int, overlap: int) -> None:
        """From now on, decode in chunks, as `chunked` does with these counts of input steps."""
        # Not as a submodule, since it holds this one.
        vars(self)["_chunked"] = chunked(self, size, overlap)

    def _logits(self, wav: PaddedData) -> PaddedData:
        return vars(self).get("_chunked", self)(wav)

    def loss_of(self, batch: PaddedBatch) -> Tensor:
        return self.loss(self(self.signal(batch)), batch.tokens)

    def decode(self, wav: PaddedData) -> list[list[int]]:
        return best_path(self._logits(wav), self.loss.blank)

    def predict_step(self, batch: PaddedBatch, batch_idx: int, dataloader_idx: int = 0) -> Any:
        if not self.word_times:
            return super().predict_step(batch, batch_idx, dataloader_idx)
        words = ctc.words(self._logits(self.signal(batch)), self.tokenizer)
        texts = [" ".join(word.text for word in each) for each in words]
        return {"hypothesis": texts, "words": words}


class CTCModel(CTCRecogniser):
    """An encoder and a linear layer, trained with CTC and decoded greedily.

    Args:
        vocab_size: The number of ids, the blank included.
        blank_id: The blank's id.
        sample_rate: Of the waveforms.
        feature_size: Of a frame of `batch.feats`, to read those in place of waveforms.
        encoder: A module, or a list of `Chain` stages, from waveforms to (batch, time,
            features). By default a small one: filterbank, convolutions and an LSTM.
        strides: Of the default encoder's convolutions, which start from 100 frames a second.
        on_infeasible: "raise" or "skip", for an utterance with too few frames for its tokens.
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
        on_infeasible: OnInfeasible = "raise",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        encoder = encoder or small_encoder(sample_rate, feature_size, strides)
        self.encoder, size = chained(encoder, sample_rate, feature_size)
        self.output = nn.Linear(size, vocab_size)
        self.loss = CTCLoss(blank_id, on_infeasible=on_infeasible, across_ranks=True)

    def forward(self, wav: PaddedData) -> PaddedData:
        """Logits (batch, frames, classes), with exact counts."""
        frames = self.encoder(wav)
        return frames.with_data(self.output(frames.data))


def best_path(logits: PaddedData, blank: int) -> list[list[int]]:
    """Each real frame's likeliest id, with repeats merged and then blanks dropped."""
    paths = logits.with_data(logits.data.argmax(-1).cpu()).unpad()
    return [
        [each for each in path.unique_consecutive().tolist() if each != blank] for path in paths
    ]
