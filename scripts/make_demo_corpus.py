"""Synthesise the embedded corpus of spoken digit strings with espeak-ng.

    python scripts/make_demo_corpus.py src/lengthwise/data/demo

No string occurs twice, so those of the validation and test splits are held out. The files are
MP3 because it fits ten minutes of speech in about a megabyte and decodes quickly.
"""

import argparse
import csv
import io
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import soxr

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
# Speaker: espeak-ng's voice, and the sample rate of its files.
SPEAKERS = {
    "us_m3": ("en-us+m3", 16000),
    "us_f2": ("en-us+f2", 22050),
    "us_m7": ("en-us+m7", 8000),
    "gb_f4": ("en-gb+f4", 16000),
    "gb_m1": ("en-gb+m1", 11025),
    "rp_f1": ("en-gb-x-rp+f1", 8000),
}
SPLITS = {"train": 300, "valid": 36, "test": 48}
MOST_DIGITS = 7


def speak(text: str, voice: str, rate: int, rng: random.Random) -> np.ndarray:
    """The text at a random speed, pitch and loudness, as samples at `rate`."""
    options = {"-v": voice, "-s": rng.randint(140, 200), "-p": rng.randint(30, 70)}
    flags = [str(part) for option in options.items() for part in option]
    spoken = subprocess.run(
        ["espeak-ng", *flags, "--stdout", text], capture_output=True, check=True
    )
    samples, native_rate = soundfile.read(io.BytesIO(spoken.stdout))
    before, after = (round(rng.uniform(0.03, 0.15) * native_rate) for _ in range(2))
    samples = np.pad(np.trim_zeros(samples), (before, after))
    return soxr.resample(samples, native_rate, rate) * rng.uniform(0.3, 0.8)


def fresh_string(seen: set[str], rng: random.Random) -> str:
    """A digit string that has not been used yet."""
    while True:
        text = " ".join(rng.choices(DIGITS, k=rng.randint(1, MOST_DIGITS)))
        if text not in seen:
            seen.add(text)
            return text


def write_split(folder: Path, split: str, seen: set[str], rng: random.Random) -> None:
    """Write a split's recordings, and its manifest in SpeechBrain's CSV layout."""
    with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as manifest:
        writer = csv.writer(manifest, lineterminator="\n")
        writer.writerow(["ID", "duration", "wav", "spk_id", "wrd"])
        for number in range(SPLITS[split]):
            speaker = list(SPEAKERS)[number % len(SPEAKERS)]
            voice, rate = SPEAKERS[speaker]
            name, text = f"{split}_{number:03d}", fresh_string(seen, rng)
            path = folder / "audio" / f"{name}.mp3"
            samples = speak(text, voice, rate, rng)
            soundfile.write(path, samples, rate, compression_level=0.95, bitrate_mode="AVERAGE")
            seconds = len(soundfile.read(path)[0]) / rate
            writer.writerow([name, f"{seconds:.6f}", f"audio/{path.name}", speaker, text])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the manifests and audio/ go")
    folder = parser.parse_args().folder
    if shutil.which("espeak-ng") is None:
        parser.error("espeak-ng is not on PATH; on Debian, run: apt-get install espeak-ng")
    (folder / "audio").mkdir(parents=True, exist_ok=True)
    rng, seen = random.Random(0), set[str]()
    for split in SPLITS:
        write_split(folder, split, seen, rng)


if __name__ == "__main__":
    main()
