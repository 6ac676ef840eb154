"""Time `Fbank` beside SpeechBrain's and torchaudio's on the same padded batches.

    python benchmarks/fbank.py

All compute 16 kHz log-mel features with a 25 ms window, a 10 ms hop and an 80 dB floor. The peers
are given the bare tensor, so they do no work to keep padding out. Runs are interleaved, and the
median CPU time on one thread is reported.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torchaudio.transforms as T
from speechbrain.lobes.features import Fbank as SpeechBrainFbank

import lengthwise as lw

RATE = 16000
# Utterances, shortest and longest in seconds, and filters.
BATCHES = {
    "1 × 1 s": (1, 1.0, 1.0, 40),
    "2 × 0.6-1 s": (2, 0.6, 1.0, 40),
    "32 × 0.3-1 s": (32, 0.3, 1.0, 40),
    "16 × 9.5-10 s": (16, 9.5, 10.0, 80),
    "16 × 2-20 s": (16, 2.0, 20.0, 80),
    "1 × 300 s": (1, 300.0, 300.0, 80),
}


def contenders(wav: lw.PaddedData, n_mels: int) -> dict[str, Callable[[], object]]:
    ours = lw.nn.Fbank(RATE, n_mels=n_mels)
    speechbrain = SpeechBrainFbank(sample_rate=RATE, n_mels=n_mels)
    torchaudio = torch.nn.Sequential(
        T.MelSpectrogram(RATE, n_fft=400, hop_length=160, n_mels=n_mels), T.AmplitudeToDB(top_db=80)
    )
    return {
        "lengthwise": lambda: ours(wav),
        "SpeechBrain": lambda: speechbrain(wav.data),
        # With a channel axis, torchaudio takes the floor from each utterance and not the batch.
        "torchaudio": lambda: torchaudio(wav.data[:, None]),
    }


def median_seconds(runs: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats + 1):
        for name, run in runs.items():
            start = time.process_time()
            run()
            times[name].append(time.process_time() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=21)
    repeats = parser.parse_args().repeats
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| batch | filters | lengthwise | SpeechBrain | torchaudio |\n|---|---|---|---|---|")
    for label, (size, shortest, longest, n_mels) in BATCHES.items():
        counts = (torch.linspace(longest, shortest, size) * RATE).long()
        wav = lw.PaddedData.from_counts(torch.randn(size, int(counts[0])) / 10, counts).cleared()
        ours, *peers = median_seconds(contenders(wav, n_mels), repeats).values()
        cells = " | ".join(f"{peer * 1000:.2f} ms ({peer / ours:.2f} × ours)" for peer in peers)
        print(f"| {label} | {n_mels} | {ours * 1000:.2f} ms | {cells} |")


if __name__ == "__main__":
    main()
