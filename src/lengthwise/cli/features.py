"""`lengthwise features`: write a front end's or a model's output as a Kaldi data directory."""

import argparse
import inspect
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from lengthwise.cli import configs, train
from lengthwise.cli.messages import explain
from lengthwise.cli.parser import Parser
from lengthwise.data.features import FeatureReader
from lengthwise.data.features.export import FeatureDirectory, FeatureUtterance
from lengthwise.data.readers.names import SPEAKER
from lengthwise.datamodule import SpeechDataModule
from lengthwise.errors import ConfigError, CorpusError, LengthError, LengthwiseError
from lengthwise.kaldi.tables import checked_token
from lengthwise.nn import KaldiFbank
from lengthwise.padded import PaddedData
from lengthwise.probing.reachable import named_submodule
from lengthwise.tracking import Chain

# Six seconds, the difference, is a whole number of frames for every common shift.
_PROBE_SECONDS = (2, 8)
_DESCRIPTION = """\
Write features, without padding, as a Kaldi data directory. They are the output of the model that
--config or --ckpt_path names, or of the layers under `front_end` in a config without a model, or
by default Kaldi's filterbank. Options such as --data.sample_rate are those of predict."""


def run(argv: list[str]) -> int:
    arguments, rest = _parser().parse_known_args(argv)
    directory = FeatureDirectory(Path(arguments.output_dir), arguments.overwrite)
    module, data = _model(rest) if _names_a_model(rest) else _front_end(rest)
    chain = Chain(named_submodule(module, arguments.module, "--module")).eval().to(arguments.device)
    _require_keys(data)
    data.prepare_data()
    data.setup("predict")
    if not isinstance(loaders := data.predict_dataloader(), dict):
        loaders = {"predict": loaders}
    with torch.no_grad():
        shift = _frame_shift(chain, data, arguments.device)
        utterances = _outputs(chain, loaders, shift, arguments.device)
        directory.write(utterances, shift, arguments.compress)
    _report(directory, data, arguments)
    return 0


def _parser() -> argparse.ArgumentParser:
    usage = "%(prog)s --data.predict CORPUS --output_dir DIR [--config X] [--ckpt_path X] [options]"
    parser = argparse.ArgumentParser("lengthwise features", usage, _DESCRIPTION, allow_abbrev=False)
    add = parser.add_argument
    add("--output_dir", required=True, metavar="DIR", help="the data directory to write")
    add("--module", default="", metavar="NAME", help="run only this submodule, such as encoder")
    add("--compress", action="store_true", help="one byte per value, as copy-feats --compress")
    add("--overwrite", action="store_true", help="replace the tables that are in DIR")
    add("--device", default="cpu", type=_device, help="where to compute (default: cpu)")
    add("--json", action="store_true", help="print the summary as JSON")
    return parser


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError):
        raise argparse.ArgumentTypeError(f"there is no device {name!r} here") from None


def _names_a_model(options: list[str]) -> bool:
    parser = argparse.ArgumentParser("lengthwise features", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--ckpt_path", "--model", dest="model")
    found, _ = parser.parse_known_args(options)
    texts = (configs.read_config(configs.find_config(name)) for name in found.config)
    return found.model is not None or any("model" in yaml.safe_load(text) for text in texts)


def _model(options: list[str]) -> tuple[nn.Module, SpeechDataModule]:
    built = train.build(options)
    if built.checkpoint is None:
        print("No --ckpt_path: the model has its initial weights.", file=sys.stderr)
    return built.model, built.datamodule


def _front_end(options: list[str]) -> tuple[nn.Module, SpeechDataModule]:
    parser = Parser(prog="lengthwise features", exit_on_error=False)
    parser.add_argument("-c", "--config", action="config")
    parser.add_argument("--front_end", type=list[nn.Module], default=[])
    parser.add_class_arguments(SpeechDataModule, "data")
    parser.set_defaults({"data.tokenizer": "none"})
    try:
        built = parser.instantiate_classes(parser.parse_args(options))
    except LengthwiseError:
        raise
    except (argparse.ArgumentError, ValueError, TypeError) as error:
        known = ["front_end", *inspect.signature(SpeechDataModule).parameters]
        raise ConfigError(explain(str(error), known)) from error
    rate = built.data.sample_rate
    stages = built.front_end or [KaldiFbank(rate)]
    expected = getattr(stages[0], "sample_rate", getattr(stages[0], "orig_freq", rate))
    if expected != rate:
        raise ConfigError(
            f"The front end expects {expected} Hz, but the data gives {rate} Hz. "
            f"Set data.sample_rate to {expected}."
        )
    return Chain(*stages), built.data


def _require_keys(data: SpeechDataModule) -> None:
    """Before any work: an id that Kaldi cannot take would end the run when its turn came."""
    seen: set[str] = set()
    for corpus in data.corpora("predict").values():
        for row, name in enumerate(corpus.values("id")):
            try:
                checked_token(name)
                if name in seen:
                    raise ConfigError("The id comes twice, but Kaldi's keys are unique.")
            except ConfigError as error:
                raise CorpusError(f"{corpus.take([row]).where(0)}: {error} Rename it.") from None
            seen.add(name)


def _inputs(batch: Any) -> PaddedData:
    for name in ("feats", "wav"):
        if name in batch:
            return batch[name]
    raise ConfigError("features needs batches with wav or feats: remove data.layout or data.audio.")


def _alone(
    chain: Chain, steps: Tensor, name: str, device: torch.device
) -> tuple[Tensor, float, float]:
    """One utterance's frames or vector, and their first place and hop in input steps.

    Alone, no layer can leak padding into them.
    """
    single = PaddedData.from_counts(steps[None].to(device), [len(steps)], ids=[name])
    try:
        output = chain(single.with_clock(1))
    except (RuntimeError, TypeError, NotImplementedError) as error:
        raise ConfigError(
            f"The module fails on {name!r}, of shape {tuple(single.data.shape)}: {error}. With "
            "--module, name a part that takes the batch's audio or features."
        ) from error
    if isinstance(output, PaddedData):
        frames = output.unpad()[0].movedim(output.time_dim - 1, 0)
        return frames.unsqueeze(-1).flatten(1), *_grids(output)[0]
    if not isinstance(output, Tensor):
        raise ConfigError(
            f"The module gives a {type(output).__name__}, not frames or a vector. Choose a part of "
            "it with --module."
        )
    return output.flatten(), math.nan, math.nan


def _grids(data: PaddedData) -> list[tuple[float, float]]:
    """Each utterance's start and step, NaN where its times are not known."""
    try:
        return list(zip(*(each.tolist() for each in data._grid()), strict=True))
    except LengthError:
        return [(math.nan, math.nan)] * len(data.data)


def _outputs(
    chain: Chain, loaders: dict[str, Any], shift: float | None, device: torch.device
) -> Iterator[FeatureUtterance]:
    console = Console(stderr=True)
    for name, loader in loaders.items():
        for batch in track(loader, name, console=console, disable=not console.is_terminal):
            blanks = [None] * len(batch)
            texts = batch.text if "text" in batch else blanks
            speakers = next((batch[column] for column in SPEAKER if column in batch), blanks)
            speakers = speakers.tolist() if isinstance(speakers, Tensor) else speakers
            inputs = _inputs(batch)
            grids = _grids(inputs)
            for at, (key, steps) in enumerate(zip(batch.id, inputs.unpad(), strict=True)):
                values, offset, hop = _alone(chain, steps, key, device)
                if values.is_complex():
                    raise ConfigError(
                        "Kaldi's tables hold real numbers, but the output is complex."
                    )
                start, step = grids[at]
                # The directory has one shift, which a change of speed would not keep to.
                is_even = math.isclose(hop * step, shift or 0, rel_tol=1e-6)
                first = start + offset * step if is_even else math.nan
                place = first, batch._channels[at], batch._recordings[at]
                yield FeatureUtterance(
                    key, values.float().cpu().numpy(), texts[at], speakers[at], *place
                )


def _frame_shift(chain: Chain, data: SpeechDataModule, device: torch.device) -> float | None:
    """The seconds between output frames, by their times or else by how their count grows."""
    corpus = next(iter(data.corpora("predict").values()))
    rate, shape = float(data.sample_rate), ()
    if corpus.has_features:
        first = corpus.take([0])
        frames = FeatureReader().read({"id": first.ids[0], "feats": first.columns["feats"][0]})
        rate, shape = len(frames["feats"]) / first.durations[0], frames["feats"].shape[1:]
    sizes = [round(seconds * rate) for seconds in _PROBE_SECONDS]
    (short, *_), (long, _, hop) = (
        _alone(chain, torch.zeros(n, *shape), "a silent test input", device) for n in sizes
    )
    if hop > 0:
        return hop / rate
    return (
        (sizes[1] - sizes[0]) / rate / (len(long) - len(short)) if len(long) > len(short) else None
    )


def _report(directory: FeatureDirectory, data: SpeechDataModule, arguments: Any) -> None:
    summary = {
        "folder": arguments.output_dir,
        "utterances": len(directory.speakers),
        "frames": sum(directory.frames.values()),
        "skipped": len(data.skipped),
    }
    line = "{folder}: {utterances} utterances, {frames} frames, {skipped} skipped"
    print(json.dumps(summary, indent=2) if arguments.json else line.format(**summary))
