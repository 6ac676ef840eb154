"""Fine-tune Whisper for a few steps. Needs the `huggingface` extra.

python examples/whisper.py [--train CORPUS --val CORPUS] [--steps 8]
"""

import argparse
from collections.abc import Sequence

import lightning as L
import torch
from torchmetrics.text import WordErrorRate
from transformers import WhisperForConditionalGeneration

import lengthwise as lw

RATE, HOP = 16000, 160


class WhisperFeatures(torch.nn.Module):
    """Whisper's input, batch × bins × frames, at its fixed size and with the real counts."""

    def __init__(self, n_mels: int = 80, frames: int = 3000) -> None:
        super().__init__()
        self.frames = frames
        self.pad = lw.nn.PadTo(frames * HOP)
        self.fbank = lw.nn.Fbank(RATE, n_mels=n_mels, filters="slaney")

    def forward(self, wav: lw.PaddedData) -> lw.PaddedData:
        fixed = self.pad(wav)
        # Whisper learnt to hear the silence after the speech, so the filterbank gets all of it.
        whole = lw.PaddedData(fixed.data, [1.0] * len(fixed.data))
        decibels = self.fbank(whole).data[:, : self.frames].transpose(1, 2)
        counts = (fixed.host_counts + HOP - 1) // HOP
        return wav.with_data(decibels / 40 + 1, counts=counts, time_dim=2)


class Whisper(L.LightningModule):
    def __init__(self, name: str, tokenizer: lw.data.Tokenizer, language: str) -> None:
        super().__init__()
        self.whisper = WhisperForConditionalGeneration.from_pretrained(name).train()
        config = self.whisper.config
        self.features = WhisperFeatures(config.num_mel_bins, 2 * config.max_source_positions)
        self.loss = lw.losses.AttentionLoss()
        self.wer = WordErrorRate()
        self.tokenizer, self.language = tokenizer, language

    def training_step(self, batch: lw.PaddedBatch) -> torch.Tensor:
        features = self.features(batch.wav)
        logits = self.whisper(
            features.data, attention_mask=features.mask(), decoder_input_ids=batch.tokens_bos.data
        ).logits
        # The language and task tokens are given to the decoder, not predicted by it.
        loss = self.loss(logits, batch.tokens_eos, skip=batch.tokens_skip)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: lw.PaddedBatch) -> None:
        if not batch.is_filler:
            features = self.features(batch.wav)
            tokens = self.whisper.generate(
                features.data,
                attention_mask=features.mask(),
                language=self.language,
                max_length=int(features.host_counts.max()) // 10 + 10,  # 10 tokens a second
            )
            heard = [self.tokenizer.normalize(self.tokenizer.decode(row)) for row in tokens]
            self.wer.update(heard, [self.tokenizer.normalize(text) for text in batch.text])
        self.log("val_wer", self.wer, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-5)


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", default="en")
    parser.add_argument("--train", default="demo:train")
    parser.add_argument("--val", default="demo:valid")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--val-batches", type=int, default=8)
    options = parser.parse_args(argv)

    L.seed_everything(0)
    tokenizer = lw.data.HuggingFaceTokenizer(
        options.model,
        load_options={"language": options.language, "task": "transcribe"},
        normalize=["lower", "strip_punctuation"],
    )
    # Every utterance costs 30 seconds, so batches are counted in utterances.
    data = lw.SpeechDataModule(
        options.train, options.val, batch_size=2, max_duration=30, tokenizer=tokenizer
    )
    model = Whisper(options.model, tokenizer, options.language)
    trainer = L.Trainer(
        max_steps=options.steps,
        limit_val_batches=options.val_batches,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
    )
    before = trainer.validate(model, data, verbose=False)[0]["val_wer"]
    trainer.fit(model, data)
    after = trainer.validate(model, data, verbose=False)[0]["val_wer"]
    print(f"WER {before:.1%} before and {after:.1%} after {trainer.global_step} steps")
    return before, after


if __name__ == "__main__":
    main()
