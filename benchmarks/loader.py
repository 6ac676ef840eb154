"""Audio seconds per second of lengthwise, SpeechBrain, Lhotse and a bare decoding loop.

    python benchmarks/loader.py [--workloads flac segments] [--workers 0] [--repeats 5] [--cpu]

All get the same files (synthetic, in the page cache), 200 s a batch, the same number of
persistent workers and one thread a process. The peers use their bucketing samplers with 30
buckets, and only lengthwise also tokenizes. The bare loop decodes with soundfile and resamples
with soxr, and neither batches nor sends anything back. After an epoch to warm up, the contenders
take turns, and each one's fastest epoch counts. With --cpu (Linux), time is the CPU time of all
processes together, which a busy machine disturbs far less than the clock.
"""

import argparse
import csv
import gc
import logging
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

os.environ["OMP_NUM_THREADS"] = "1"

import lhotse
import numpy as np
import soundfile
import soxr
import torch
import torchaudio
from lhotse.dataset import AudioSamples, DynamicBucketingSampler, K2SpeechRecognitionDataset
from speechbrain.dataio.dataio import read_audio
from speechbrain.dataio.dataloader import make_dataloader
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.dataio.sampler import DynamicBatchSampler

from lengthwise import SpeechDataModule

RATE = 16000
BATCH_SECONDS = 200
BUCKETS = 30
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]

# Runs one epoch and returns the count of samples that it delivered.
Epoch = Callable[[], int]


class Workload(NamedTuple):
    suffix: str
    rate: int
    seconds: tuple[float, float]
    files: int
    segments_per_file: int = 0


WORKLOADS = {
    "short-wav": Workload("wav", RATE, (0.25, 1.0), 2400),
    "flac": Workload("flac", RATE, (2, 20), 400),
    "resampled": Workload("wav", 44100, (2, 20), 200),
    "segments": Workload("flac", RATE, (2, 20), 8, segments_per_file=50),
}


class Utterance(NamedTuple):
    """`start`, `stop` and `frames` (the whole file's) are counts at the file's rate."""

    id: str
    path: str
    start: int
    stop: int
    frames: int
    text: str


def speech_like(count: int, rng: np.random.Generator) -> np.ndarray:
    """Coloured noise in syllables, which FLAC compresses about as well as it does speech."""
    noise = np.convolve(rng.standard_normal(count), np.hanning(12), "same")
    return (noise * 600 * (1.05 + np.sin(np.arange(count) / 600))).astype(np.int16)


def write_audio(folder: Path, workload: Workload) -> list[Utterance]:
    rng = np.random.default_rng(0)
    stock, utterances = speech_like(60 * workload.rate, rng), []
    for number in range(workload.files):
        seconds = rng.uniform(*workload.seconds, max(workload.segments_per_file, 1))
        edges = np.cumsum([0, *(seconds * workload.rate).astype(int)]).tolist()
        path = str(folder / f"{number}.{workload.suffix}")
        samples = np.resize(stock[rng.integers(len(stock) // 2) :][: edges[-1]], edges[-1])
        soundfile.write(path, samples, workload.rate)
        for part, length in enumerate(seconds):
            text = " ".join(rng.choice(WORDS, max(1, round(2.5 * length))))
            span = edges[part], edges[part + 1], edges[-1]
            utterances.append(Utterance(f"u{number}-{part}", path, *span, text))
    return utterances


def write_manifest(path: Path, utterances: list[Utterance], workload: Workload) -> None:
    """SpeechBrain's CSV, which lengthwise reads as well."""
    width = 6 if workload.segments_per_file else 4
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["ID", "duration", "wav", "wrd", "start", "stop"][:width])
        for each in utterances:
            seconds = (each.stop - each.start) / workload.rate
            writer.writerow([each.id, seconds, each.path, each.text, each.start, each.stop][:width])


def epoch_of(loader: Iterable, count: Callable) -> Epoch:
    return lambda: sum(int(count(batch)) for batch in loader)


def ours(manifest: Path, workers: int, cache: Path | None = None) -> Epoch:
    data = SpeechDataModule(
        train=str(manifest),
        sample_rate=RATE,
        batch_seconds=BATCH_SECONDS,
        num_workers=workers,
        decode_threads=1,
        cache_audio=cache,
    )
    data.prepare_data()
    data.setup("fit")
    return epoch_of(data.train_dataloader(), lambda batch: batch.wav.counts.sum())


def with_speechbrain(manifest: Path, workload: Workload, workers: int) -> Epoch:
    resample = torchaudio.transforms.Resample(workload.rate, RATE)
    dataset = DynamicItemDataset.from_csv(str(manifest))
    if workload.segments_per_file:
        dataset.add_dynamic_item(
            lambda wav, start, stop: read_audio(
                {"file": wav, "start": int(start), "stop": int(stop)}
            ),
            takes=["wav", "start", "stop"],
            provides="sig",
        )
    elif workload.rate != RATE:
        dataset.add_dynamic_item(lambda wav: resample(read_audio(wav)), takes="wav", provides="sig")
    else:
        dataset.add_dynamic_item(read_audio, takes="wav", provides="sig")
    dataset.set_output_keys(["id", "sig", "wrd"])
    sampler = DynamicBatchSampler(dataset, BATCH_SECONDS, num_buckets=BUCKETS)
    loader = make_dataloader(
        dataset, batch_sampler=sampler, num_workers=workers, persistent_workers=workers > 0
    )
    return epoch_of(loader, lambda b: (b.sig.lengths * b.sig.data.shape[1]).round().long().sum())


def with_lhotse(utterances: list[Utterance], workload: Workload, workers: int) -> Epoch:
    rate, cuts = workload.rate, []
    for each in utterances:
        source = lhotse.AudioSource("file", [0], each.path)
        recording = lhotse.Recording(each.path, [source], rate, each.frames, each.frames / rate)
        seconds = (each.stop - each.start) / rate
        said = lhotse.SupervisionSegment(each.id, each.path, 0, seconds, text=each.text)
        cuts.append(lhotse.MonoCut(each.id, each.start / rate, seconds, 0, [said], None, recording))
    cut_set = lhotse.CutSet.from_cuts(cuts)
    if rate != RATE:
        cut_set = cut_set.resample(RATE).to_eager()
    loader = torch.utils.data.DataLoader(
        K2SpeechRecognitionDataset(input_strategy=AudioSamples()),
        sampler=DynamicBucketingSampler(
            cut_set, max_duration=BATCH_SECONDS, num_buckets=BUCKETS, shuffle=True
        ),
        batch_size=None,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    return epoch_of(loader, lambda batch: batch["supervisions"]["num_samples"].sum())


def decode_only(utterances: list[Utterance]) -> int:
    count = 0
    for each in utterances:
        samples, rate = soundfile.read(each.path, start=each.start, stop=each.stop, dtype="float32")
        count += len(samples if rate == RATE else soxr.resample(samples, rate, RATE))
    return count


def bare_loop(utterances: list[Utterance], pool: "multiprocessing.pool.Pool | None") -> Epoch:
    if pool is None:
        return lambda: decode_only(utterances)
    shares = [utterances[share::20] for share in range(20)]
    return lambda: sum(pool.imap_unordered(decode_only, shares))


def cpu_time() -> float:
    workers = (Path(f"/proc/{child.pid}/task") for child in multiprocessing.active_children())
    threads = (path for worker in workers for path in worker.glob("*/schedstat"))
    return time.process_time() + sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def race(epochs: dict[str, Epoch], seconds: float, options: argparse.Namespace) -> dict[str, float]:
    """Each contender's audio seconds per second."""
    fastest = dict.fromkeys(epochs, np.inf)
    clock = cpu_time if options.cpu else time.perf_counter
    for turn in range(options.repeats + 1):
        for name, epoch in epochs.items():
            started = clock()
            delivered = epoch() / RATE
            if turn:
                fastest[name] = min(fastest[name], clock() - started)
            if abs(delivered - seconds) > 1e-3 * seconds:
                raise RuntimeError(f"{name} delivered {delivered:.1f} s of {seconds:.1f} s")
    return {name: seconds / taken for name, taken in fastest.items()}


def show(label: str, workers: int, own: float, speeds: dict[str, float]) -> None:
    peers, bare = (speeds["speechbrain"], speeds["lhotse"]), speeds["bare"]
    figures = "".join(f"{speed:>12,.0f}" for speed in (own, *peers, bare))
    print(
        f"{label:<14}{workers:>7}{figures}{own / max(peers):>12.2f}{own / bare:>12.2f}", flush=True
    )


def describe_cache(manifest: Path, cache: Path, seconds: float) -> str:
    started = time.perf_counter()
    ours(manifest, 0, cache)
    taken = time.perf_counter() - started
    size = sum(path.stat().st_size for path in cache.rglob("*"))
    source = sum(path.stat().st_size for path in manifest.parent.glob("*.flac"))
    return (
        f"The cache takes {size / seconds * 3600 / 1e6:.0f} MB an hour, {size / source:.1f} times "
        f"this FLAC, and was built in {taken / seconds * 3600:.1f} s an hour, start-up included."
    )


def measure(name: str, folder: Path, options: argparse.Namespace) -> list[str]:
    workload, manifest, cache = WORKLOADS[name], folder / "train.csv", folder / "decoded"
    utterances = write_audio(folder, workload)
    write_manifest(manifest, utterances, workload)
    seconds = sum(each.stop - each.start for each in utterances) / workload.rate
    notes = [describe_cache(manifest, cache, seconds)] if name == "flac" else []
    for workers in options.workers:
        pool = multiprocessing.Pool(workers) if workers else None
        epochs = {
            "lengthwise": ours(manifest, workers),
            "speechbrain": with_speechbrain(manifest, workload, workers),
            "lhotse": with_lhotse(utterances, workload, workers),
            "bare": bare_loop(utterances, pool),
        }
        if name == "flac":
            epochs["cached"] = ours(manifest, workers, cache)
        speeds = race(epochs, seconds, options)
        show(name, workers, speeds["lengthwise"], speeds)
        if name == "flac":
            show("flac, cached", workers, speeds["cached"], speeds)
        if pool is not None:
            pool.terminate()
        # Their workers must be gone before the next race starts.
        epochs.clear()
        gc.collect()
    return notes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 2])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu", action="store_true", help="count CPU time, not the clock")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # The peers' pipelines above are closures, which only a fork can hand to a worker.
    multiprocessing.set_start_method("fork")
    titles = ("lengthwise", "SpeechBrain", "Lhotse", "bare loop", "/ best peer", "/ bare loop")
    print(f"{'audio s per s':<14}{'workers':>7}" + "".join(f"{title:>12}" for title in titles))
    notes = []
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["LENGTHWISE_CACHE"] = f"{folder}/index"
            notes += measure(name, Path(folder), arguments)
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
