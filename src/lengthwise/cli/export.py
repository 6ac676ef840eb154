"""`lengthwise export`: a checkpoint's model as a file that runs without this package."""

import argparse
import sys
from contextlib import redirect_stdout

import torch

from lengthwise.auditing.steps.batches import Fields
from lengthwise.auditing.steps.check import NO_INPUTS
from lengthwise.cli.audit import first_batch
from lengthwise.cli.train import SpeechCLI, build
from lengthwise.errors import ConfigError
from lengthwise.exporting import export
from lengthwise.padded import PaddedData
from lengthwise.probing.reachable import named_submodule
from lengthwise.recipes.base import Recipe
from lengthwise.tracking.exported import LONGEST

_SECONDS, _FRAMES = 3, 300


def run(argv: list[str]) -> int:
    """Export the model's `forward`, or one of its submodules."""
    parser = argparse.ArgumentParser(
        prog="lengthwise export",
        description="Write a model as .pt2 or .onnx, from data and counts to data and counts. "
        "Other options are those of `lengthwise validate`.",
        allow_abbrev=False,
    )
    parser.add_argument("--ckpt_path", required=True, help="the checkpoint")
    parser.add_argument("--output", required=True, help="the file to write: X.pt2 or X.onnx")
    parser.add_argument("--module", default="", help="a submodule that takes the batch's input")
    arguments, options = parser.parse_known_args(argv)
    with redirect_stdout(sys.stderr):
        cli = build(["--ckpt_path", arguments.ckpt_path, *options])
        module = named_submodule(cli.model, arguments.module, "--module")
        example = _example(cli)
        counts = export(module, example, arguments.output)
    shape = ["batch", *map(str, example.data.shape[1:])]
    shape[example.time_dim] = "time"
    span = f"to {counts[-1]}" if counts[-1] < LONGEST else "up"
    takes = f"data ({', '.join(shape)}), with counts from {counts[0]} {span}"
    print(f"Wrote {arguments.output}: it takes {takes}.")
    return 0


def _example(cli: SpeechCLI) -> PaddedData:
    """A reference model says what it takes, so its corpus need not be at hand."""
    if isinstance(cli.model, Recipe):
        given = cli.model.hparams
        size, rate = given.get("feature_size"), given.get("sample_rate") or 16000
        shape = (1, _FRAMES, size) if size else (1, _SECONDS * rate)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        return PaddedData(noise if size else 0.1 * noise, [1.0])
    if (padded := Fields().read(first_batch(cli))) is None:
        raise ConfigError(
            f"{NO_INPUTS.partition('. ')[0]}. Call lengthwise.export with an example."
        )
    return padded
