"""Join recordings of the Free Spoken Digit Dataset into strings of connected digits.

    python benchmarks/connected_digits.py FSDD_FOLDER OUTPUT_FOLDER

FSDD_FOLDER holds train.csv and valid.csv in SpeechBrain's layout (ID, duration, wav, spk_id, wrd).
A string is 1 to 7 recordings of one speaker, all from the manifest of its own split.
"""

import argparse
import csv
import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import numpy as np
import soundfile

STRINGS = {"train": 1500, "valid": 240}
MOST_DIGITS = 7


def endless(rows: list[dict[str, str]], rng: random.Random) -> Iterator[dict[str, str]]:
    """The rows in ever new orders, so that all are used about equally often."""
    while True:
        yield from rng.sample(rows, len(rows))


def join_split(manifest: Path, output: Path, strings: int, seed: int = 0) -> Path:
    """Write strings made of one manifest's recordings. Returns the new manifest."""
    rng = random.Random(f"{manifest.stem} {seed}")
    by_speaker = defaultdict(list)
    with manifest.open(newline="", encoding="utf-8") as lines:
        for row in csv.DictReader(lines):
            by_speaker[row["spk_id"]].append(row)
    speakers = cycle([(name, endless(rows, rng)) for name, rows in by_speaker.items()])

    (output / manifest.stem).mkdir(parents=True, exist_ok=True)
    with (output / manifest.name).open("w", newline="", encoding="utf-8") as lines:
        writer = csv.writer(lines)
        writer.writerow(["ID", "duration", "wav", "spk_id", "wrd", "parts"])
        for number, (speaker, rows) in zip(range(strings), speakers, strict=False):
            parts = [next(rows) for _ in range(rng.randint(1, MOST_DIGITS))]
            read = [soundfile.read(manifest.parent / part["wav"], dtype="int16") for part in parts]
            samples, rate = np.concatenate([each for each, _ in read]), read[0][1]
            name = f"{manifest.stem}_{number:05d}"
            path = f"{manifest.stem}/{name}.wav"
            soundfile.write(output / path, samples, rate)
            text, sources = (" ".join(part[key] for part in parts) for key in ("wrd", "ID"))
            writer.writerow([name, len(samples) / rate, path, speaker, text, sources])
    return output / manifest.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fsdd", type=Path, help="the folder with train.csv and valid.csv")
    parser.add_argument("output", type=Path, help="where the new manifests and audio go")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.output.resolve() == options.fsdd.resolve():
        parser.error("the output would overwrite FSDD's own manifests; choose another folder")
    for split, strings in STRINGS.items():
        manifest = options.fsdd / f"{split}.csv"
        if not manifest.is_file():
            parser.error(f"{manifest} does not exist")
        print(join_split(manifest, options.output, strings, options.seed))


if __name__ == "__main__":
    main()
