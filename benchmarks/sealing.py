"""Sealed batches beside unsealed ones, and what sealing does for wav2vec 2.0's transcripts.

With --recordings MANIFEST, 300 of its recordings are transcribed alone and in batches of 16.
"""

import argparse
import copy
import random
import statistics
from functools import partial

import torch
import torchaudio
from timing import clock, median_seconds
from transformers import AutoTokenizer, Wav2Vec2Config, Wav2Vec2ForCTC

import lengthwise as lw

MODEL = "facebook/wav2vec2-base-960h"
RECORDINGS, BATCH_SIZE = 300, 16


def compare(name, module, plain, padded, repeats, training=False):
    sealed = lw.seal(module.train(training))
    start = clock()
    lw.seal(sealed, padded)
    setup = clock() - start

    def step(forward):
        with torch.set_grad_enabled(training):
            output = forward()
            if training:
                output.square().mean().backward()

    steps = {
        "plain": lambda: step(lambda: plain(padded)),
        "sealed": lambda: step(lambda: sealed(padded).data),
    }
    seconds = median_seconds(steps, repeats)
    print(
        f"{name:34} unsealed {seconds['plain']:.3f} s, sealed "
        f"{seconds['sealed'] / seconds['plain']:.2f} times that; first batch {setup:.1f} s more"
    )


def speed(model, device):
    counts = [32000, 31000, 29500, 27000]
    wav = lw.PaddedData.from_counts(torch.randn(4, max(counts)), counts).cleared().to(device)
    compare("wav2vec 2.0 base", model, lambda x: model(x.data, x.mask().long()).logits, wav, 5)
    encoder = model.wav2vec2.feature_extractor
    compare("its feature encoder", encoder, lambda x: encoder(x.data), wav, 7)
    counts = list(range(200, 160, -5))
    frames = lw.PaddedData.from_counts(torch.randn(8, 200, 144), counts).cleared().to(device)
    conformer = torchaudio.models.Conformer(144, 4, 576, 4, 31).to(device)
    for name, training in (("torchaudio's Conformer", False), ("the same, training step", True)):
        compare(name, conformer, lambda x: conformer(x.data, x.counts)[0], frames, 9, training)


def tiny_wav2vec2():
    """Twelve layers that do almost no arithmetic, and two utterances."""
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = Wav2Vec2Config(**sizes, conv_dim=[16] * 7, num_conv_pos_embedding_groups=2)
    wav = lw.PaddedData.from_counts(torch.randn(2, 16000), [16000, 12000]).cleared()
    return Wav2Vec2ForCTC(config), wav


@torch.no_grad()
def overhead():
    model, wav = tiny_wav2vec2()
    sealed, in_place = lw.seal(model.eval()), lw.seal_(copy.deepcopy(model))

    def given_a_mask(module):
        return lambda: module(wav.data, wav.mask().long())

    for name, wrap in (
        ("eager", lambda m: m),
        ("compiled", partial(torch.compile, fullgraph=True)),
    ):
        steps = {
            "unsealed": given_a_mask(wrap(model)),
            "seal": partial(wrap(sealed), wav),
            "seal_": given_a_mask(wrap(in_place)),
        }
        seconds = median_seconds(steps, 301)
        plain = seconds.pop("unsealed")
        ratios = ", ".join(f"{key} {value / plain:.2f}" for key, value in seconds.items())
        print(f"a tiny wav2vec 2.0, {name:14} unsealed {plain * 1e3:.1f} ms; times that: {ratios}")


def periodic_check(name, module, padded, steps=300):
    """Two runs differ by more than the checks cost, so one run's steps are timed one by one."""
    sealed = lw.seal(module.train(), padded)
    optimizer, seconds = torch.optim.Adam(sealed.parameters(), 1e-5), []
    for _ in range(steps):
        start = clock()
        optimizer.zero_grad()
        sealed(padded).data.square().mean().backward()
        optimizer.step()
        seconds.append(clock() - start)
    costs = [each - statistics.median(seconds) for each in seconds[99::100]]
    share = sum(costs) / (sum(seconds) - sum(costs))
    print(f"{name:34} the periodic check adds {share:.2%} to {steps} steps of {sum(seconds):.0f} s")


def periodic_checks():
    counts = list(range(200, 160, -5))
    frames = lw.PaddedData.from_counts(torch.randn(8, 200, 144), counts).cleared()
    periodic_check(
        "torchaudio's Conformer", torchaudio.models.Conformer(144, 4, 576, 4, 31), frames
    )
    periodic_check("a tiny wav2vec 2.0, 2 utterances", *tiny_wav2vec2())


@torch.no_grad()
def transcripts(model, manifest):
    data = lw.SpeechDataModule(predict=manifest, batch_size=64, num_workers=0)
    data.prepare_data()
    data.setup("predict")
    by_id = {}
    for batch in data.predict_dataloader():
        by_id.update(zip(batch.id, batch.wav.unpad(), strict=True))
    chosen = [by_id[name] for name in random.Random(0).sample(sorted(by_id), RECORDINGS)]
    wavs = [(wav - wav.mean()) / (wav.var(correction=0) + 1e-7).sqrt() for wav in chosen]
    tokenizer, encoder = AutoTokenizer.from_pretrained(MODEL), model.wav2vec2.feature_extractor
    sealed, sealed_encoder = lw.seal(model), lw.seal(encoder)
    differing, error, logit_errors = {"unsealed": 0, "sealed": 0}, 0.0, []
    precise, rounding = copy.deepcopy(model).double(), 0.0
    for start in range(0, RECORDINGS, BATCH_SIZE):
        group = wavs[start : start + BATCH_SIZE]
        padded = lw.PaddedData(*lw.batch_pad_right(group))
        truth = [model(wav[None]).logits[0] for wav in group]
        alone = [tokenizer.decode(each.argmax(1)) for each in truth]
        exact = sealed(padded)
        for mine, true in zip(exact.unpad(), truth, strict=True):
            logit_errors.append(float((mine - true).abs().max() / true.abs().max()))
        for wav, true in zip(group, truth, strict=True):
            apart = precise(wav[None].double()).logits[0] - true
            rounding = max(rounding, float(apart.abs().max() / true.abs().max()))
        leaky = exact.with_data(model(padded.data, padded.mask().long()).logits)
        for name, logits in (("unsealed", leaky), ("sealed", exact)):
            texts = [tokenizer.decode(each.argmax(1)) for each in logits.unpad()]
            differing[name] += sum(a != b for a, b in zip(texts, alone, strict=True))
        for features, wav in zip(sealed_encoder(padded).unpad(), group, strict=True):
            error = max(error, (features - encoder(wav[None])[0]).abs().max().item())
    print(f"Of {RECORDINGS} transcripts, these differ from running alone: {differing}")
    above = sum(each > 1e-4 for each in logit_errors)
    print(f"Sealed logits are within {max(logit_errors):.1e} of their scale; {above} exceed 1e-4.")
    print(f"Alone, float32 is within {rounding:.1e} of float64.")
    print(f"The sealed feature encoder is within {error:.1e} of running alone.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recordings", metavar="MANIFEST")
    parser.add_argument("--device", default="cpu", help="for the comparison of speed")
    arguments = parser.parse_args()
    manifest, device = arguments.recordings, arguments.device
    model = Wav2Vec2ForCTC.from_pretrained(MODEL).eval()
    if manifest:
        transcripts(model, manifest)
    else:
        speed(model.to(device), device)
        if device == "cpu":
            overhead()
            periodic_checks()


if __name__ == "__main__":
    main()
