"""What the audit finds in ten well-known encoders, and which of them seal.

The encoders are small and have random weights. With --write, the table in docs/sealing.md is
replaced; otherwise it is printed.
"""

import argparse
import re
import warnings
from pathlib import Path

import torch
from torch import nn

import lengthwise as lw
from lengthwise.errors import LengthwiseError

PAGE = Path(__file__).resolve().parents[1] / "docs" / "sealing.md"
SAMPLES = [9000, 7777, 6100, 4803]
FRAMES = [83, 70, 57, 46]
BINS = 24


def batch(counts, *features, time_dim=1):
    data = torch.randn(len(counts), max(counts), *features).movedim(1, time_dim)
    return lw.PaddedData.from_counts(data.contiguous(), counts, time_dim).cleared()


def self_supervised(family, **options):
    import transformers

    config = getattr(transformers, f"{family}Config")(
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        conv_dim=[16] * 7,
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
        **options,
    )
    return getattr(transformers, f"{family}Model")(config), batch(SAMPLES)


class WhisperOnFeatures(nn.Module):
    """Whisper's encoder takes one size only, so every caller pads up to it."""

    def __init__(self, encoder, frames):
        super().__init__()
        self.encoder, self.frames = encoder, frames

    def forward(self, features):
        return self.encoder(nn.functional.pad(features, (0, self.frames - features.shape[2])))


def whisper():
    from transformers import WhisperConfig, WhisperModel

    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "encoder_layers": 2, "decoder_layers": 0}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = WhisperConfig(num_mel_bins=BINS, max_source_positions=100, **sizes, **heads)
    return WhisperOnFeatures(WhisperModel(config).encoder, 200), batch(FRAMES, BINS, time_dim=2)


def speech2text():
    from transformers import Speech2TextConfig, Speech2TextModel

    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "encoder_layers": 2, "decoder_layers": 0}
    config = Speech2TextConfig(input_feat_per_channel=BINS, conv_channels=32, init_std=0.2, **sizes)
    return Speech2TextModel(config).encoder, batch(FRAMES, BINS)


def encodec():
    from transformers import EncodecConfig, EncodecModel

    config = EncodecConfig(hidden_size=16, num_filters=4, codebook_size=16)
    return EncodecModel(config).encoder, batch(SAMPLES, 1, time_dim=2)


def conformer():
    from torchaudio.models import Conformer

    return Conformer(BINS, 2, 32, 2, 15), batch(FRAMES, BINS)


def crdnn():
    from speechbrain.lobes.models.CRDNN import CRDNN

    sizes = {"cnn_channels": (4, 4), "rnn_neurons": 8, "rnn_layers": 2, "dnn_neurons": 16}
    return CRDNN(input_shape=(2, 50, BINS), time_pooling=True, **sizes), batch(FRAMES, BINS)


def xvector():
    from speechbrain.lobes.models.Xvector import Xvector

    return Xvector(in_channels=BINS, tdnn_channels=[16] * 5, lin_neurons=8), batch(FRAMES, BINS)


def ecapa():
    from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN

    sizes = {"channels": [16] * 4 + [48], "attention_channels": 8, "se_channels": 8}
    return ECAPA_TDNN(BINS, lin_neurons=8, **sizes), batch(FRAMES, BINS)


ENCODERS = {
    "wav2vec 2.0": lambda: self_supervised("Wav2Vec2"),
    "HuBERT": lambda: self_supervised("Hubert"),
    "WavLM": lambda: self_supervised("WavLM"),
    "Whisper": whisper,
    "Speech2Text": speech2text,
    "EnCodec": encodec,
    "Conformer (torchaudio)": conformer,
    "CRDNN (SpeechBrain)": crdnn,
    "x-vector (SpeechBrain)": xvector,
    "ECAPA-TDNN (SpeechBrain)": ecapa,
}


def summary(report):
    kinds = {}
    for finding in report.findings:
        kinds.setdefault(finding.kind, []).append(finding.stage)
    parts = []
    for kind, stages in kinds.items():
        first = f"`{stages[0]}`" if stages[0] else "the whole"
        parts.append(f"{kind} in {first}" + (f" and {len(stages) - 1} more" * (len(stages) > 1)))
    return "; ".join(parts) or "nothing"


def table():
    lines = ["| encoder | the audit finds | seals |", "|---|---|---|"]
    for name, build in ENCODERS.items():
        torch.manual_seed(0)
        encoder, padded = build()
        found = summary(lw.audit(encoder.eval(), padded))
        try:
            seals = "yes" if lw.audit(lw.seal(encoder), padded).ok else "no"
        except LengthwiseError as error:
            seals = f"no: {error}"
        lines.append(f"| {name} | {found} | {seals} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    write = parser.parse_args().write
    warnings.simplefilter("ignore")
    text = table()
    print(text)
    if write:
        PAGE.write_text(re.sub(r"\| encoder \|.*\n(\|.*\n)+", text + "\n", PAGE.read_text()))


if __name__ == "__main__":
    main()
