"""How reading a corpus grows, what `where` costs, and a data set's memory. Linux only.

    python benchmarks/corpora.py [growth] [where] [dataset]

Growth is the CPU time of a first reading of ten times the files or lines, over that of the smaller
corpus, each a mean over three turns. `where` and `dataset` need about 2 GB in the temporary folder.
"""

import argparse
import io
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

FILES, LINES = 2_000, 10_000
LINES_A_RECORDING = 100
ROWS = 10_000_000
TEXT = "seven wizards quietly vex their judge"
CONDITIONS = {
    "language": ["en", "de"],
    "snr": {"min": 10},
    "chars_per_second": {"max": 25},
}


def wav(seconds, rate=16000, seed=0):
    stream = io.BytesIO()
    noise = np.random.default_rng(seed).integers(-9000, 9000, round(seconds * rate), np.int16)
    soundfile.write(stream, noise, rate, format="WAV")
    return stream.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def clips(folder, count, name):
    """Short files of a hundred speakers. Returns each one's speaker and number."""
    content, keys = wav(0.1), [(n % 100, n // 100) for n in range(count)]
    for key in keys:
        write(folder / name.format(*key), content)
    return keys


def parallel_tree(folder, count):
    for speaker, number in clips(folder, count, "wav/p{0}/{1}.wav"):
        write(folder / f"txt/p{speaker}/{number}.txt", TEXT)
    return folder


def one_table(folder, count):
    keys = clips(folder, count, "audio/{0}/1/{0}_1_{1}.wav")
    write(folder / "transcripts.txt", "".join(f"{s}_1_{n}\t{TEXT}\n" for s, n in keys))
    return folder


def tables_of_one_name(folder, count):
    """A table for every ten files, whose names repeat in each folder."""
    for speaker in range(count // 10):
        clips(folder / str(speaker), 10, "wav/a{0}.wav")
        write(folder / f"{speaker}/etc/prompts.txt", "".join(f"a{n} {TEXT}\n" for n in range(10)))
    return folder


def list_of_ids(folder, count):
    keys = clips(folder, count, "wavs/{0}-{1}.wav")
    return write(folder / "metadata.csv", "".join(f"{s}-{n}|{TEXT}|{TEXT}\n" for s, n in keys))


def recordings(folder, lines):
    content = wav(LINES_A_RECORDING, rate=100)
    names = [f"r{number}" for number in range(lines // LINES_A_RECORDING)]
    for name in names:
        write(folder / f"audio/{name}.wav", content)
    return names


def one_file(ending, line):
    def layout(folder, count):
        names, starts = recordings(folder, count), range(LINES_A_RECORDING)
        rows = (line.format(name=name, start=n, stop=n + 0.5) for name in names for n in starts)
        return write(folder / f"all.{ending}", "\n".join(rows))

    return layout


def subtitles(folder, count):
    times = (f"00:{n // 60:02}:{n % 60:02}" for n in range(LINES_A_RECORDING))
    content = "\n".join(f"{n}\n{at},000 --> {at},500\n{TEXT}\n" for n, at in enumerate(times, 1))
    for name in recordings(folder, count):
        write(folder / f"subtitles/{name}.srt", content)
    return folder


def textgrids(folder, count):
    start = f'"ooTextFile"\n"TextGrid"\n0\n100\n1\n"IntervalTier"\n"a"\n0\n100\n{LINES_A_RECORDING}'
    content = "".join(f'\n{n}\n{n + 1}\n"{TEXT}"' for n in range(LINES_A_RECORDING))
    for name in recordings(folder, count):
        write(folder / f"grids/{name}/{name}.TextGrid", start + content)
    return folder / "grids/*/*.TextGrid"


def nested_json(folder, count):
    segments = [{"start": n, "end": n + 0.5, "text": TEXT} for n in range(LINES_A_RECORDING)]
    audios = [{"path": f"audio/{n}.wav", "segments": segments} for n in recordings(folder, count)]
    return write(folder / "all.json", json.dumps({"audios": audios}, indent=1))


LAYOUTS = {
    "texts in a parallel tree": (parallel_tree, FILES),
    "one table of transcripts": (one_table, FILES),
    "a table in each folder": (tables_of_one_name, FILES),
    "a list of ids": (list_of_ids, FILES),
    "STM": (one_file("stm", "{name} 1 a {start} {stop} <o> " + TEXT), LINES),
    "RTTM": (one_file("rttm", "SPEAKER {name} 1 {start} 0.5 <NA> <NA> a <NA> <NA>"), LINES),
    "CTM": (one_file("ctm", "{name} 1 {start} 0.5 word 0.9"), LINES),
    "a folder with SRT files": (subtitles, LINES),
    "a glob of TextGrids in folders": (textgrids, LINES),
    "JSON with segments": (nested_json, LINES),
}


def cpu_seconds(function):
    before = time.process_time()
    result = function()
    return time.process_time() - before, result


def first_reading(path, count):
    from lengthwise import Corpus

    with tempfile.TemporaryDirectory() as cache:
        os.environ["LENGTHWISE_CACHE"] = cache
        seconds, corpus = cpu_seconds(lambda: Corpus.read(path))
        assert len(corpus) == count
        return seconds


def growth():
    print(f"{'':32}{'count':>8}{'CPU s':>8}{'× 10':>8}{'ratio':>7}")
    for name, (layout, count) in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder:
            paths = {n: layout(Path(folder, str(n), "corpus"), n) for n in (count, 10 * count)}
            # Both sizes get equal time, on either side of each other, so noise hits them alike.
            turn = [count] * 5 + [10 * count] + [count] * 5
            times = np.array([[first_reading(paths[n], n) for n in turn] for _ in range(3)])
        small, large = np.delete(times, 5, axis=1).mean(), times[:, 5].mean()
        print(f"{name:32}{count:8,}{small:8.2f}{large:8.2f}{large / small:7.1f}")


def where():
    from lengthwise import Corpus

    rng, step = np.random.default_rng(0), 100_000
    languages, seconds = rng.choice(["en", "de", "fr"], step), rng.uniform(1, 9, step).round(2)
    # Nearly every SNR differs, and some are missing: the slowest case for a column of text.
    snrs = [f"{snr:.2f}@" if n % 50 else "NA" for n, snr in enumerate(rng.uniform(0, 40, step))]
    rows = zip(range(step), seconds, languages, snrs, strict=True)
    block = "".join(
        f"@-{n}.wav,{s},{language},{snr},{TEXT} @ {n}\n" for n, s, language, snr in rows
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LENGTHWISE_CACHE"] = folder
        with open(f"{folder}/train.csv", "w") as stream:
            stream.write("wav,duration,language,snr,text\n")
            stream.writelines(block.replace("@", f"{n:03}") for n in range(ROWS // step))
        reading, corpus = cpu_seconds(lambda: Corpus.read(f"{folder}/train.csv"))
        choosing, kept = cpu_seconds(lambda: corpus.filter(where=CONDITIONS))
    print(f"where keeps {len(kept):,} of {len(corpus):,} rows in {choosing:.2f} CPU s,", end=" ")
    print(f"{choosing / reading:.3f} of the {reading:.1f} s that reading them takes")


def private_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def epoch_of(folder):
    """Runs in a process of its own, after a tiny epoch has loaded all the code."""
    import datasets

    from lengthwise import SpeechDataModule

    dataset = datasets.load_from_disk(folder).shuffle(seed=0)
    list(SpeechDataModule(dataset.select(range(2))).train_dataloader())
    before, peak, seconds = private_megabytes(), 0.0, 0.0
    for batch in SpeechDataModule(dataset).train_dataloader():
        peak, seconds = max(peak, private_megabytes()), seconds + batch.wav.counts.sum() / 16000
    size = dataset.data.nbytes / 1e9
    print(f"an epoch of a {size:.2f} GB Dataset ({seconds / 3600:.1f} h)", end=" ")
    print(f"adds {peak - before:.0f} MB of private memory")


def dataset():
    import datasets

    def rows():
        for n in range(3200):
            yield {"audio": {"bytes": wav(5 + n % 11, seed=n), "path": f"{n}.wav"}, "text": TEXT}

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LENGTHWISE_CACHE"] = folder
        made = datasets.Dataset.from_generator(rows, cache_dir=f"{folder}/made")
        made.cast_column("audio", datasets.Audio()).save_to_disk(f"{folder}/saved")
        subprocess.run([sys.executable, __file__, "--epoch-of", f"{folder}/saved"], check=True)


def main():
    parts = {"growth": growth, "where": where, "dataset": dataset}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--epoch-of", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    logging.getLogger("lengthwise").setLevel(logging.ERROR)
    if arguments.epoch_of:
        return epoch_of(arguments.epoch_of)
    for name in arguments.parts:
        parts[name]()
    return None


if __name__ == "__main__":
    main()
