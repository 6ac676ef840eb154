"""Speed of index coding, and of reading archives beside kaldi-native-io.

    python benchmarks/kaldi_io.py

Each figure is the least CPU time of several interleaved runs, on files in the page cache.
kaldi-native-io lends a view that its next step overwrites, so it is timed twice: as it is, and
with the copy that gives the caller an array to keep, as lengthwise does.
"""

import io
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import kaldi_native_io
import numpy as np

from lengthwise import kaldi

REPEATS = 5
# Name, utterances, least and most frames, and frame size.
CORPORA = [
    ("words", 6000, 20, 100, 23),
    ("sentences", 600, 100, 700, 40),
    ("read speech", 150, 500, 1600, 80),
]


def fastest(*jobs: Callable[[], object]) -> list[float]:
    """The least CPU time of each job, in milliseconds."""
    times = np.empty((REPEATS, len(jobs)))
    for repeat in range(REPEATS):
        for column, job in enumerate(jobs):
            start = time.process_time()
            job()
            times[repeat, column] = time.process_time() - start
    return list(1000 * times.min(axis=0))


def batch_indexes() -> kaldi.IndexVector:
    """A million indexes: 1000 utterances of different lengths, with left context."""
    counts = 1000 + np.outer(np.arange(500), [1, -1]).ravel()
    t = np.concatenate([np.arange(count) - 10 for count in counts])
    return kaldi.IndexVector(np.c_[np.repeat(np.arange(1000), counts), t, np.zeros_like(t)])


def time_indexes(name: str, vector: object, write: Callable, read: Callable) -> None:
    write(stream := io.BytesIO(), vector, True)
    data = stream.getvalue()
    if read(io.BytesIO(data), True) != vector:
        raise SystemExit(f"{name}: the vector does not read back")
    times = fastest(lambda: write(io.BytesIO(), vector, True), lambda: read(io.BytesIO(data), True))
    print(f"{name:<28}{len(data) / 1e6:>6.1f}{times[0]:>11.1f}{times[1]:>11.1f}")


def ours(specifier: str):
    is_scp = specifier.startswith("scp")
    return kaldi.read_scp(specifier).items() if is_scp else kaldi.read_ark(specifier)


def theirs(specifier: str):
    with kaldi_native_io.SequentialFloatMatrixReader(specifier) as reader:
        yield from reader


def theirs_to_keep(specifier: str):
    return ((key, matrix.copy()) for key, matrix in theirs(specifier))


def count_frames(read: Callable, specifier: str) -> int:
    return sum(len(matrix) for _, matrix in read(specifier))


def time_table(name: str, specifier: str) -> None:
    for (key, mine), (other_key, other) in zip(ours(specifier), theirs(specifier), strict=True):
        if key != other_key or not np.allclose(mine, other, atol=1e-5):
            raise SystemExit(f"{name}: the two readers differ at {key}")
    readers = (ours, theirs, theirs_to_keep)
    mine, lent, kept = fastest(*(partial(count_frames, read, specifier) for read in readers))
    print(f"{name:<30}{mine:>14.1f}{lent / mine:>18.2f}{kept / mine:>18.2f}")


def main() -> None:
    indexes = batch_indexes()
    print(f"{f'{len(indexes)} indexes':<28}{'MB':>6}{'encode ms':>11}{'decode ms':>11}")
    for order, vector in [("utterance", indexes), ("time", indexes[indexes.argsort()])]:
        time_indexes(
            f"index, {order}-major", vector, kaldi.write_index_vector, kaldi.read_index_vector
        )
        nodes = kaldi.CindexVector(np.c_[np.arange(len(vector)) // 250_000, vector.array])
        time_indexes(
            f"cindex, {order}-major", nodes, kaldi.write_cindex_vector, kaldi.read_cindex_vector
        )

    print(f"\n{'table':<30}{'lengthwise ms':>14}{'speed vs views':>18}{'speed vs copies':>18}")
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        ark, scp = Path(folder, "feats.ark"), Path(folder, "feats.scp")
        for name, count, least, most, size in CORPORA:
            shapes = [(frames, size) for frames in rng.integers(least, most, count)]
            values = {
                f"utt{i:05}": rng.standard_normal(s, np.float32) for i, s in enumerate(shapes)
            }
            for kind in ("float", "compressed"):
                kaldi.write_ark(ark, values, scp=scp, compress=kind == "compressed")
                time_table(f"{name}, {kind} ark", f"ark:{ark}")
                time_table(f"{name}, {kind} scp", f"scp:{scp}")


if __name__ == "__main__":
    main()
