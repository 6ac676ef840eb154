"""Fine-tuning a pretrained wav2vec 2.0 with CTC, sealed against padding."""

from typing import Any

from lengthwise.errors import ConfigError, import_extra
from lengthwise.losses import CTCLoss
from lengthwise.losses.ctc import OnInfeasible
from lengthwise.nn import UtteranceNorm
from lengthwise.padded import PaddedData
from lengthwise.recipes.ctc import CTCRecogniser
from lengthwise.sealing import seal
from lengthwise.tracking import Chain


class Wav2Vec2Model(CTCRecogniser):
    """A Hugging Face CTC model of the wav2vec 2.0 family, sealed so that batching changes nothing.

    Its convolutions are frozen. If the vocabulary's size is not the pretrained one, the output
    layer starts afresh.

    Args:
        vocab_size: The number of ids, the blank included.
        name: The model's name on the Hugging Face Hub, or its folder.
        blank_id: The blank's id.
        sample_rate: Of the waveforms. It must be the model's.
        on_infeasible: As for `CTCModel`.
        learning_rate: AdamW's peak rate.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        name: str = "facebook/wav2vec2-base-960h",
        blank_id: int = 0,
        sample_rate: int = 16000,
        on_infeasible: OnInfeasible = "raise",
        learning_rate: float = 3e-5,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **options)
        transformers = import_extra("transformers", "huggingface", "Wav2Vec2Model")
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        if extractor.sampling_rate != sample_rate:
            raise ConfigError(
                f"{name} takes audio at {extractor.sampling_rate} Hz, but the data has "
                f"{sample_rate}. Set the data's sample_rate to {extractor.sampling_rate}."
            )
        # Its own time masks refuse short utterances, and DDP refuses layers that are dropped.
        network = transformers.AutoModelForCTC.from_pretrained(
            name,
            vocab_size=vocab_size,
            mask_time_prob=0.0,
            layerdrop=0.0,
            ignore_mismatched_sizes=True,
        )
        network.freeze_feature_encoder()
        # The feature extractor's normalisation, which must see real samples only.
        front = [UtteranceNorm(eps=1e-7)] if extractor.do_normalize else []
        self.network = Chain(*front, seal(network)).train()
        self.loss = CTCLoss(blank_id, on_infeasible=on_infeasible, across_ranks=True)

    def forward(self, wav: PaddedData) -> PaddedData:
        """Logits (batch, frames, classes), with exact counts."""
        return self.network(wav)
