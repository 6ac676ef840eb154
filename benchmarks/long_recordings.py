"""`chunked` on long recordings: its cost for an hour, and a real model's words.

python benchmarks/long_recordings.py hour
python benchmarks/long_recordings.py words ljspeech/clips.jsonl
"""

import argparse
import re
import resource
import runpy
import statistics
import tempfile
import warnings
from pathlib import Path

import numpy as np
import soundfile
import torch
from timing import clock

import lengthwise as lw

RATE = 16000
NAME = "facebook/wav2vec2-base-960h"


def noise(seconds: int) -> lw.PaddedData:
    return lw.PaddedData(torch.empty(1, seconds * RATE).normal_(0, 0.1), [1.0]).with_clock(RATE)


def seconds_for(model: torch.nn.Module, wav: lw.PaddedData) -> float:
    start = clock()
    model(wav)
    return (clock() - start) / (wav.width / RATE)


def hour() -> None:
    # By its path, since `lengthwise.recipes` imports Lightning, which is not what is measured.
    source = runpy.run_path(str(Path(lw.__file__).parent / "recipes" / "encoder.py"))
    encoder = source["small_encoder"](RATE, None, (3,)).eval()
    chunks, short, long = lw.chunked(encoder, 30 * RATE, 2 * RATE), noise(30), noise(3600)
    start = clock()
    chunks(noise(200))
    print(f"The first call, on 200 s, takes {clock() - start:.1f} s with its probes.")
    ratios = []
    for _ in range(5):
        usual = statistics.median(seconds_for(encoder, short) for _ in range(60))
        ratios.append(seconds_for(chunks, long) / usual)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"An hour costs {statistics.median(ratios):.2f} times a 30 s file for each second.")
    mapped = int(re.findall(r"RssFile:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    print(
        f"Peak memory: {peak:.2f} GB, of which the audio is {long.data.nbytes / 1e9:.2f}, and "
        f"libraries mapped from disk {mapped * 1024 / 1e9:.2f}."
    )


def words(manifest: str) -> None:
    import jiwer
    import transformers

    network = transformers.AutoModelForCTC.from_pretrained(NAME).eval()
    model = lw.Chain(lw.nn.UtteranceNorm(eps=1e-7), network).eval()
    tokenizer = lw.data.HuggingFaceTokenizer(NAME)

    def spelt(scores: lw.PaddedData) -> str:
        return " ".join(word.text for word in lw.ctc.words(scores, tokenizer)[0])

    clips = list(lw.SpeechDataModule(predict=manifest, batch_size=1).predict_dataloader())
    clips.sort(key=lambda clip: clip.id)
    texts = [" ".join(re.findall("[A-Z']+", clip.text[0].upper())) for clip in clips]
    one_by_one = [spelt(model(clip.wav)) for clip in clips]
    print(f"One by one: WER {jiwer.wer(texts, one_by_one):.2%}")

    rng, pieces, bounds = np.random.default_rng(0), [], []
    for clip in clips:
        pieces += [
            np.zeros(rng.integers(RATE // 4, 2 * RATE), np.float32),
            clip.wav.data[0].numpy(),
        ]
        end = sum(map(len, pieces))
        bounds.append(((end - clip.wav.width) / RATE, end / RATE))
    with tempfile.TemporaryDirectory() as scratch:
        soundfile.write(path := Path(scratch, "joined.wav"), np.concatenate(pieces), RATE, "FLOAT")
        (batch,) = lw.SpeechDataModule(predict=path, batch_size=1).predict_dataloader()
    places = [each for each, text in zip(bounds, texts, strict=True) for _ in text.split()]
    for size, overlap in ((20, 5), (10, 2.5)):
        scores = lw.chunked(model, size * RATE, int(overlap * RATE))(batch.wav)
        aligned = lw.ctc.align(scores, [" ".join(texts)], tokenizer)[0]
        beyond = [max(a - w.start, w.end - b, 0) for w, (a, b) in zip(aligned, places, strict=True)]
        print(
            f"Joined ({bounds[-1][1]:.0f} s), in chunks of {size} s that share {overlap}: WER "
            f"{jiwer.wer(' '.join(texts), spelt(scores)):.2%}; {beyond.count(0)} of "
            f"{len(beyond)} aligned words lie inside their clips, and none more than "
            f"{max(beyond) * 1000:.0f} ms outside"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["hour", "words"])
    parser.add_argument("manifest", nargs="?")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "In chunks")
    with torch.inference_mode():
        hour() if options.part == "hour" else words(options.manifest)
