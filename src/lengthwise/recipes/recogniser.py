"""What the recognisers share: ids to text, and word and character error rates."""

from collections.abc import Sequence
from typing import Any

import torch

from lengthwise.data.tokenizers import Tokenizer, restore_tokenizer
from lengthwise.errors import ConfigError, import_torchaudio
from lengthwise.lightning_private import datamodule_of
from lengthwise.padded import PaddedBatch, PaddedData
from lengthwise.recipes.base import Recipe, field
from lengthwise.recipes.tallies import ErrorCounts

_NEEDS_TEXT = "Give the corpus a text column; for audio without transcripts, use predict."


class Recogniser(Recipe):
    """Base of the reference recognisers. A subclass gives `loss_of` and `decode`.

    It logs `val_wer`, `val_cer`, `test_wer` and `test_cer` as fractions of the whole corpus; with
    several sets, also `val_wer/NAME` and so on.
    """

    metrics = ("wer", "cer")
    _stored_tokenizer: Tokenizer | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        """The data module's tokenizer or, without one, the checkpoint's."""
        tokenizer = self._known_tokenizer()
        if tokenizer is None:
            raise ConfigError(
                "The model has no tokenizer to write text with. Run it with a SpeechDataModule "
                "that has a training split, or load it from a checkpoint."
            )
        return tokenizer

    def _known_tokenizer(self) -> Tokenizer | None:
        data = datamodule_of(self)
        return getattr(data, "tokenizer", None) or self._stored_tokenizer

    def decode(self, wav: PaddedData) -> list[list[int]]:
        """Greedy decoding of a batch. Each utterance stops by its own count of frames."""
        raise NotImplementedError

    @torch.no_grad()
    def transcribe(self, wav: PaddedData) -> list[str]:
        """Decode a batch greedily. Call `eval()` first.

        Args:
            wav: The waveforms, or the features if the model reads those, with their counts.

        Returns:
            The text of each utterance.

        Raises:
            ConfigError: If the model has no tokenizer.
        """
        return [" ".join(self.tokenizer.decode(ids).split()) for ids in self.decode(wav)]

    def predict_step(
        self, batch: PaddedBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> list[str]:
        return self.transcribe(self.signal(batch))

    def errors_of(self, batch: PaddedBatch) -> tuple[dict[str, Any], Sequence[tuple[int, int]]]:
        texts = field(batch, "text", _NEEDS_TEXT)
        if None in texts:
            raise ConfigError(
                f"Utterance {batch.id[texts.index(None)]!r} has no text. {_NEEDS_TEXT}"
            )
        references = [" ".join(self.tokenizer.normalize(text).split()) for text in texts]
        hypotheses = self.transcribe(self.signal(batch))
        words = [[text.split() for text in each] for each in (hypotheses, references)]
        counts = [_edits(*words), _edits(hypotheses, references)]
        return {"hypothesis": hypotheses, "reference": references}, counts

    def training_step(self, batch: PaddedBatch) -> torch.Tensor:
        field(batch, "tokens", _NEEDS_TEXT)
        return super().training_step(batch)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._known_tokenizer():
            checkpoint["tokenizer"] = self.tokenizer.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if "tokenizer" in checkpoint:
            self._stored_tokenizer = restore_tokenizer(checkpoint["tokenizer"])


def _edits(hypotheses: Sequence[Sequence], references: Sequence[Sequence]) -> ErrorCounts:
    edit_distance = import_torchaudio().functional.edit_distance
    pairs = zip(hypotheses, references, strict=True)
    errors = (0 if ours == theirs else edit_distance(ours, theirs) for ours, theirs in pairs)
    return ErrorCounts(errors, map(len, references))
