"""How long a length map takes to find, and what tracking adds to a training step."""

import argparse
import warnings

import torch
import torchaudio.transforms as T
from speechbrain.lobes.features import Fbank
from timing import clock, median_seconds
from torch import nn
from transformers import Wav2Vec2Config
from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2FeatureEncoder

import lengthwise as lw
from lengthwise.probing.conventions import convention_of
from lengthwise.recipes import CTCModel

RATE, VOCABULARY, REPEATS = 8000, 20, 300


def mel(**options):
    return T.MelSpectrogram(hop_length=160, n_mels=40, **options)


def front_ends():
    def convolutions(count, padding):
        return nn.Sequential(mel(), *(nn.Conv1d(40, 40, 3, 2, padding) for _ in range(count)))

    return {
        "SpeechBrain Fbank": Fbank(),
        "MelSpectrogram": mel(),
        "the same, center=False": mel(center=False),
        "Resample 16 to 22.05 kHz": T.Resample(16000, 22050),
        "mel + 2 convolutions": convolutions(2, 0),
        "mel + 3 padded convolutions": convolutions(3, 1),
        "wav2vec 2.0's convolutions": Wav2Vec2FeatureEncoder(Wav2Vec2Config()),
    }


class ByHand(nn.Module):
    """The reference encoder's stages with a hand-written length formula in place of `Chain`."""

    def __init__(self, chain, clears):
        super().__init__()
        self.stages = [(stage, convention_of(stage).kind == "padded") for stage in flat(chain)]
        self.clears = clears

    def forward(self, padded):
        for stage, takes_padded in self.stages:
            if self.clears and not getattr(stage, "ignores_padding", False):
                padded = padded.cleared()
            if takes_padded:
                padded = stage(padded)
                continue
            stride = stage.convolution.stride[0] if hasattr(stage, "convolution") else 1
            data = stage(padded.data)
            padded = padded.with_data(data, counts=(padded.host_counts - 1) // stride + 1)
        return padded.cleared() if self.clears else padded


def flat(chain):
    return [
        part
        for stage in chain
        for part in (flat(stage) if isinstance(stage, lw.Chain) else [stage])
    ]


def training_step_ratios(device):
    model = CTCModel(VOCABULARY, sample_rate=RATE).to(device)
    examples = [
        {"wav": torch.randn(count), "tokens": torch.randint(1, VOCABULARY, (10,))}
        for count in range(12_700, 11_200, -200)
    ]
    batch = lw.PaddedBatch(examples).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step(encoder):
        torch.manual_seed(0)
        frames = encoder(batch.wav)
        optimizer.zero_grad()
        model.loss(frames.with_data(model.output(frames.data)), batch.tokens).backward()
        optimizer.step()

    encoders = {
        "chain": model.encoder,
        "exact": ByHand(model.encoder, clears=True),
        "leaky": ByHand(model.encoder, clears=False),
    }
    steps = {name: lambda each=each: step(each) for name, each in encoders.items()}
    seconds = median_seconds(steps, REPEATS)
    print(f"Training step of the reference CTC model on 12 s: {seconds['chain'] * 1000:.1f} ms")
    print(f"  over a formula by hand: {seconds['chain'] / seconds['exact'] - 1:+.1%}")
    print(f"  over that with no clearing: {seconds['chain'] / seconds['leaky'] - 1:+.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    warnings.simplefilter("ignore")
    for name, module in front_ends().items():
        start = clock()
        found = lw.length_map(module.to(device), torch.randn(16, 16000, device=device))
        print(f"{name:28} {clock() - start:5.2f} s   {found}")
    training_step_ratios(device)


if __name__ == "__main__":
    main()
