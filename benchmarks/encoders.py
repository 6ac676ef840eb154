"""What the audit finds in published architectures, what seals them, and what that costs.

Each sealed model is compared with the plain one on each utterance alone, on batches of very
unequal, nearly equal, longer and random lengths. So are its exported files.
With --write, the table in
docs/architectures.md is replaced. Names on the command line pick the rows that contain them.
"""

import argparse
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import lengthwise as lw  # noqa: E402
from benchmarks.architectures import ARCHITECTURES, architecture  # noqa: E402
from benchmarks.exported import loaded  # noqa: E402
from benchmarks.timing import median_seconds  # noqa: E402
from lengthwise.errors import ExportError, LengthwiseError  # noqa: E402
from lengthwise.probing.conventions import main_output, unwrap  # noqa: E402
from lengthwise.probing.masks import resolved  # noqa: E402

PAGE = ROOT / "docs" / "architectures.md"


def batches(given):
    width, rng = max(given.counts), random.Random(0)
    yield given.batch()
    yield given.batch([width, width - 1, width - 2, width - max(width // 30, 3)])
    yield given.batch([2 * width + 3, width, width * 3 // 2])
    for _ in range(3):
        yield given.batch([rng.randint(min(given.counts), width) for _ in range(5)])


def plain_call(module, padded):
    stage, convention = unwrap(module)
    convention = resolved(stage, convention, padded)
    return lambda batch: main_output(convention.call(stage, batch))


@torch.no_grad()
def error(sealed, module, padded):
    """The largest difference from running alone, over the largest magnitude."""
    output, plain, worst = sealed(padded), plain_call(module, padded), 0.0
    found = output.unpad() if isinstance(output, lw.PaddedData) else output
    for row, utterance in zip(found, padded.unpad(), strict=True):
        alone = plain(lw.PaddedData(utterance[None], [1.0], padded.time_dim))[0]
        if row.shape != alone.shape or not alone.isfinite().all() or not row.isfinite().all():
            return float("inf")
        worst = max(worst, float((row - alone).abs().max() / alone.abs().max()))
    return worst


def listed(names):
    first = f"`{names[0]}`" if names[0] else "the whole"
    return first + f" and {len(names) - 1} more" * (len(names) > 1)


def findings(report):
    kinds = {}
    for finding in report.findings:
        kinds.setdefault(finding.kind, []).append(finding.stage)
    found = "; ".join(f"{kind} in {listed(stages)}" for kind, stages in kinds.items())
    return found or ("nothing" if report.ok else "not checked")


def rung(repairs):
    alone = [name for name, each in repairs.items() if each == "alone"]
    outermost = [name for name in alone if not any(name.startswith(f"{o}.") for o in alone)]
    if alone:
        return f"alone: {listed([''] if '' in alone else outermost)}"
    return "masked" if "masked" in repairs.values() else "untouched"


def exported(module, sealed, given, suffix):
    """Whether the file is right on batches that `export` did not choose, or who was refused."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model{suffix}")
        try:
            taken = lw.export(sealed, given.batch(), path)
        except ExportError as refusal:
            print(f"    {refusal}"[:300], file=sys.stderr)
            layer = re.match(r"Cannot export layer '(.*?)'", str(refusal))
            return f"refused: {listed([layer[1] if layer else ''])}"
        run = loaded(path)

        def from_file(padded):
            data, *counts = run(padded.data, padded.counts)
            like = sealed(padded)
            return like.with_data(data, counts=counts[0]) if counts else data

        usable = [b for b in batches(given) if b.counts.min() >= taken[0] and b.width <= taken[-1]]
        worst = max(error(from_file, module, each) for each in usable)
    return "right" if worst <= 1e-3 else f"WRONG by {worst:.1g}"


def export_column(module, sealed, given):
    pt2, onnx = (exported(module, sealed, given, suffix) for suffix in (".pt2", ".onnx"))
    return onnx if pt2 == onnx else f".pt2 {pt2}; .onnx {onnx}"


@torch.no_grad()
def measure(name):
    """The verdict, and the row of the table."""
    module, given = architecture(name)
    padded, sealed = given.batch(), lw.seal(module, check_every=0)
    found = findings(lw.audit(module, padded))
    try:
        worst = max(error(sealed, module, each) for each in batches(given))
    except LengthwiseError as refusal:
        return "refused", f"| {name} | {found} | refused: {refusal} | | |"
    if worst > 1e-4:
        return "wrong", f"| {name} | {found} | WRONG by {worst:.1g} | | |"
    plain = plain_call(module, padded)
    seconds = median_seconds({"plain": lambda: plain(padded), "sealed": lambda: sealed(padded)}, 7)
    ratio = seconds["sealed"] / seconds["plain"]
    export = export_column(module, sealed, given)
    row = f"| {name} | {found} | {rung(sealed.repairs)} | {ratio:.1f} | {export} |"
    return "exact, with a fallback" if "alone" in sealed.repairs.values() else "exact", row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    lines = ["| architecture | the audit finds | rung | time | export |", "|---|---|---|---|---|"]
    verdicts = Counter()
    for name in ARCHITECTURES:
        if not options.names or any(part in name for part in options.names):
            verdict, row = measure(name)
            verdicts[verdict] += 1
            lines.append(row)
            print(row, flush=True)
    print(f"Of {verdicts.total()}: {dict(verdicts)}")
    if options.write:
        table = "\n".join(lines) + "\n"
        PAGE.write_text(
            re.sub(r"\| architecture \|.*\n(\|.*\n)+", lambda _: table, PAGE.read_text())
        )


if __name__ == "__main__":
    main()
