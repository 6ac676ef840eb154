"""Start-up time, planning time and memory for 1 and 10 million utterances. Linux only.

    python benchmarks/scale.py [--millions 1 10]

The corpus is a CSV with a path of its own for each row. The paths lead, through linked folders, to
1,000 silent WAV files of 1 to 30 s, which take no disk. 10 million rows need about 3 GB in the
temporary folder.
"""

import argparse
import json
import multiprocessing
import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

RATE = 16000
CLIPS = 1000
WARM_BATCHES, LATER_BATCHES = 1500, 1500
WORDS = "the quick brown fox jumps over a lazy dog while seven wizards quietly vex their judge"
ROWS = {
    "first_start": "first start, to the first batch (s)",
    "second_start": "second start, to the first batch (s)",
    "imports": "  of which importing (s)",
    "second_cpu": "second start, the main process's CPU time (s)",
    "sorting": "sorting into buckets, once (s)",
    "plan": "an epoch's plan (s)",
    "plan_1024": "an epoch's plan for 1,024 ranks (s)",
    "table": "table beyond its text (bytes an utterance)",
    "first_peak": "peak memory, first start (MB)",
    "second_peak": "peak memory, second start (MB)",
    "worker_warm": f"a worker's private memory after {WARM_BATCHES:,} batches (MB)",
    "worker_later": f"  and after {LATER_BATCHES:,} more (MB)",
}


def write_corpus(folder, utterances):
    """Returns the bytes that the transcripts take."""
    import numpy as np

    rng = np.random.default_rng(0)
    (folder / "clips").mkdir()
    lines, text_bytes = [], 0
    for clip, frames in enumerate(rng.integers(RATE, 30 * RATE, CLIPS).tolist()):
        fields = (b"RIFF", 36 + 2 * frames, b"WAVEfmt ", 16, 1, 1, RATE, 2 * RATE, 2, 16, b"data")
        with open(folder / f"clips/recording-{clip:04}.wav", "wb") as stream:
            stream.write(struct.pack("<4sI8sIHHIIHH4sI", *fields, 2 * frames))
            stream.truncate(44 + 2 * frames)
        text = " ".join([*rng.choice(WORDS.split(), 7), "@"])
        text_bytes += len(text.replace("@", "speaker00000"))
        lines.append(f"@-{clip:04},{frames / RATE},@/recording-{clip:04}.wav,@,{text}\n")
    block = "".join(lines)
    with open(folder / "train.csv", "w") as stream:
        stream.write("ID,duration,wav,spk_id,wrd\n")
        for number in range(utterances // CLIPS):
            speaker = f"speaker{number:05}"
            (folder / speaker).symlink_to("clips")
            stream.write(block.replace("@", speaker))
    return text_bytes * (utterances // CLIPS)


def private_megabytes(pid):
    """What the process has written to memory of its own, copies on write included."""
    total, is_file = 0, False
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        words = line.split()
        if not words[0].endswith(":"):
            is_file = words[4] != "0"
        elif words[0] == "Private_Dirty:" and not is_file:
            total += int(words[1])
    return total / 1024


def start(folder, began, is_second):
    """Runs in a process of its own, as a user's script would."""
    from lengthwise import SpeechDataModule
    from lengthwise.data.planning import Budget, Planner

    figures = {"imports": time.time() - began}
    data = SpeechDataModule(folder / "train.csv", batch_seconds=200, num_workers=2)
    data.prepare_data()
    data.setup("fit")
    batches = iter(data.train_dataloader())
    next(batches)
    name = "second" if is_second else "first"
    figures[f"{name}_start"] = time.time() - began
    figures[f"{name}_cpu"] = time.process_time()
    figures[f"{name}_peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    if not is_second:
        return figures
    corpus = data.corpora("train")["train"]
    figures["table"] = corpus.nbytes

    for key, count in {"worker_warm": WARM_BATCHES, "worker_later": LATER_BATCHES}.items():
        for _ in islice(batches, count):
            pass
        figures[key] = max(
            private_megabytes(each.pid) for each in multiprocessing.active_children()
        )

    def timed(key, function, *arguments):
        before = time.perf_counter()
        result = function(*arguments)
        figures[key] = time.perf_counter() - before
        return result

    planner = timed("sorting", Planner, corpus.durations, Budget(size=200))
    timed("plan", planner.plan, 1)
    timed("plan_1024", planner.plan, 1, 1024)
    return figures


def measure(utterances):
    with tempfile.TemporaryDirectory() as name:
        folder, figures = Path(name), {}
        text_bytes = write_corpus(folder, utterances)
        environment = os.environ | {"LENGTHWISE_CACHE": str(folder / "cache")}
        for run in ("first", "second"):
            command = [sys.executable, __file__, "--start", name, run, str(time.time())]
            output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
            figures |= json.loads(output.stdout.splitlines()[-1])
        return figures | {"table": (figures["table"] - text_bytes) / utterances}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 10])
    parser.add_argument("--start", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.start:
        folder, run, began = arguments.start
        print(json.dumps(start(Path(folder), float(began), run == "second")))
        return
    results = [measure(round(millions * 1e6)) for millions in arguments.millions]
    sizes = "".join(f"{millions:>9g} M" for millions in arguments.millions)
    print(f"{'':54}{sizes}{'ratio':>9}")
    for key, label in ROWS.items():
        values = "".join(f"{result[key]:11.2f}" for result in results)
        print(f"{label:54}{values}{results[-1][key] / results[0][key]:9.1f}")


if __name__ == "__main__":
    main()
