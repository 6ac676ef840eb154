"""Train the reference recognisers with the command, and report error rates and times.

    python benchmarks/recognisers.py FSDD_FOLDER [--only fsdd joint] [--seed 1]

The runs are the demo, the CTC config on isolated digits ("fsdd"), and each of the four configs on
connected digits. Each takes minutes. A trained model then decodes the validation split at batch
sizes 1, 7 and 32. The exit status is 1 if a run misses its target or its hypotheses differ.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jiwer
from connected_digits import STRINGS, join_split

from lengthwise.cli import main as lengthwise

TARGETS = {"demo": 0.05, "fsdd": 0.03} | dict.fromkeys(
    ("ctc", "attention", "joint", "transducer"), 0.05
)
BATCH_SIZES = (1, 7, 32)
QUIET = ["--trainer.enable_progress_bar=false"]


def timed(*arguments: object) -> tuple[str, float, float]:
    """Run the command in a process of its own. Returns its output, wall time and CPU time."""
    command = [sys.executable, "-m", "lengthwise", *map(str, arguments)]
    started, used = time.monotonic(), sum(os.times()[2:4])
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{finished.stderr}")
    return finished.stdout, time.monotonic() - started, sum(os.times()[2:4]) - used


def decoded(checkpoint: Path, manifest: Path, batch_size: int) -> list[dict[str, str]]:
    """The lines that `lengthwise test` writes."""
    output = checkpoint.parents[1] / f"batch_size_{batch_size}"
    options = [f"--data.test={manifest}", f"--data.eval_batch_size={batch_size}", *QUIET]
    options += ["--trainer.logger=false", "--verbose=false", f"--output_dir={output}"]
    if lengthwise(["test", f"--ckpt_path={checkpoint}", *options]):
        sys.exit(f"Testing {checkpoint} failed.")
    return [json.loads(line) for line in (output / "test.jsonl").read_text("utf-8").splitlines()]


def train(config: str, corpus: Path, folder: Path, seed: int) -> tuple[float, float, float, bool]:
    """WER, wall time, CPU time, and whether every batch size gives the same hypotheses."""
    _, wall, cpu = timed(
        "fit",
        f"--config={config}",
        f"--data.train={corpus / 'train.csv'}",
        f"--data.val={corpus / 'valid.csv'}",
        f"--seed_everything={seed}",
        f"--data.seed={seed}",
        f"--trainer.default_root_dir={folder}",
        *QUIET,
    )
    # The last checkpoint: the best one was chosen on the very utterances that are scored.
    checkpoint = max(folder.rglob("last.ckpt"), key=os.path.getmtime)
    first, *others = (decoded(checkpoint, corpus / "valid.csv", size) for size in BATCH_SIZES)
    wer = jiwer.wer(*([line[key] for line in first] for key in ("reference", "hypothesis")))
    return wer, wall, cpu, all(other == first for other in others)


def measure(
    name: str, fsdd: Path, folder: Path, seed: int
) -> tuple[float, float, float, bool | None]:
    if name == "demo":
        output, wall, cpu = timed("demo", "--json", f"--seed={seed}")
        return json.loads(output)["test_wer"], wall, cpu, None
    if name == "fsdd":
        return train("ctc", fsdd, folder / name, seed)
    connected = folder / "connected"
    for split, strings in STRINGS.items():
        if not (connected / f"{split}.csv").exists():
            join_split(fsdd / f"{split}.csv", connected, strings)
    return train(name, connected, folder / name, seed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fsdd", type=Path, help="the folder with train.csv and valid.csv")
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep data and checkpoints")
    options = parser.parse_args()
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only:
            wer, wall, cpu, same = measure(
                name, options.fsdd, options.keep or Path(scratch), options.seed
            )
            missed |= wer > TARGETS[name] or same is False
            sizes = "" if same is None else f"  same at batch sizes {BATCH_SIZES}: {same}"
            print(
                f"{name:<11} WER {wer:6.2%} (target {TARGETS[name]:.0%})  "
                f"wall {wall:4.0f} s  CPU {cpu:4.0f} s{sizes}",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
