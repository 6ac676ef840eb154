"""What a segment costs from longer files and from more files, and the memory that it takes.

    python benchmarks/segments.py [--formats m4a mp3] [--minutes 6] [--files 30]

The base is 30 files of 6 minutes. Beside it stand 30 files of an hour, and 300 of 6 minutes. The
three take turns, each reading 300 random segments of 5 s in a turn, and the median CPU time
counts. A file's first segment may scan it: that is timed apart. The files are hard links to one,
which lengthwise cannot tell. Each format is measured in a new process, whose peak memory is shown,
with the part of it that importing torch and Lightning took.
"""

import argparse
import io
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import av
import numpy as np

RATE, SECONDS, SEGMENTS, TURNS = 16000, 5, 300, 5
# The container, the codec and its bits per second.
FORMATS = {
    "m4a": ("ipod", "aac", 32000),
    "mp3": ("mp3", "libmp3lame", 32000),
    "opus": ("ogg", "libopus", 24000),
    "flac": ("flac", "flac", 0),
}


def write(path: Path, minutes: int) -> None:
    container, codec, bit_rate = FORMATS[path.suffix[1:]]
    noise = np.convolve(np.random.default_rng(0).standard_normal(60 * RATE), np.hanning(12), "same")
    minute = (noise * 600 * (1.05 + np.sin(np.arange(len(noise)) / 600))).astype(np.int16)
    quick = {"aac_coder": "fast"} if codec == "aac" else {"compression_level": "0"}
    with av.open(content := io.BytesIO(), "w", format=container) as output:
        options = {} if codec in ("flac", "libmp3lame") else quick
        stream = output.add_stream(codec, rate=RATE, layout="mono", options=options)
        stream.bit_rate = bit_rate
        for number in range(minutes):
            frame = av.AudioFrame.from_ndarray(minute[None], format="s16", layout="mono")
            frame.sample_rate, frame.pts = RATE, number * len(minute)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    path.write_bytes(content.getvalue())


def cpu_seconds(action: Callable[[], object]) -> float:
    started = time.process_time()
    action()
    return time.process_time() - started


def peak_gigabytes() -> float:
    """Linux's count for this process; `getrusage` would include its parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def measure(short: Path, long: Path, minutes: int, files: int) -> str:
    from lengthwise import Corpus, SpeechDataModule

    rng, imports = np.random.default_rng(0), peak_gigabytes()

    def epoch(original: Path, count: int, seconds: int, numbers: np.ndarray) -> Callable[[], int]:
        rows = []
        for row, number in enumerate(numbers):
            path = original.with_stem(f"{original.stem}-{number}-of-{count}")
            if not path.exists():
                os.link(original, path)
            # Past the start, where an MP3 is read without its table.
            start = int(rng.integers(5 * RATE, (seconds - SECONDS) * RATE))
            span = {"file": str(path), "start": start, "stop": start + SECONDS * RATE}
            rows.append({"id": str(row), "wav": span, "duration": SECONDS})
        data = SpeechDataModule(Corpus.from_rows(rows), tokenizer="none", batch_size=20)
        loader = data.train_dataloader()
        return lambda: sum(map(len, loader))

    cases = {
        "base": (short, files, 60 * minutes),
        "longer": (long, files, 600 * minutes),
        "more": (short, 10 * files, 60 * minutes),
    }
    first = {
        name: cpu_seconds(lambda case=case: epoch(*case, np.arange(case[1]))()) / case[1]
        for name, case in cases.items()
    }
    turns: dict[str, list[float]] = {name: [] for name in cases}
    for turn in range(TURNS):
        for name in list(cases)[:: 1 if turn % 2 else -1]:
            numbers = rng.integers(cases[name][1], size=SEGMENTS)
            turns[name].append(cpu_seconds(epoch(*cases[name], numbers)) / SEGMENTS)
    base, longer, more = (statistics.median(each) for each in turns.values())
    return (
        f"{base * 1000:>9.2f} ms{longer / base:>12.2f}{more / base:>12.2f}"
        f"{first['longer'] * 1000:>15.0f} ms{peak_gigabytes():>9.2f} GB{imports:>9.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--minutes", type=int, default=6)
    parser.add_argument("--files", type=int, default=30)
    arguments = parser.parse_args()
    print("         a segment 10 × longer   10 × more     first, longer      memory     imports")
    for name in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(LENGTHWISE_CACHE=f"{folder}/cache", OMP_NUM_THREADS="1")
            short, long = Path(folder, f"short.{name}"), Path(folder, f"long.{name}")
            write(short, arguments.minutes)
            write(long, 10 * arguments.minutes)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                figures = pool.submit(measure, short, long, arguments.minutes, arguments.files)
                print(f"{name:6}{figures.result()}", flush=True)


if __name__ == "__main__":
    main()
