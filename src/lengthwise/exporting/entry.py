"""`export`, the public way in."""

import copy
import io
import logging
import os
import tempfile
import warnings
from contextlib import ExitStack, redirect_stderr
from pathlib import Path

import torch
from torch import nn

from lengthwise.errors import ConfigError, LengthError
from lengthwise.exporting import onnx, pt2
from lengthwise.exporting.checking import Checker
from lengthwise.exporting.graph import Graph
from lengthwise.padded import PaddedData
from lengthwise.padded.data import require_padded
from lengthwise.probing.conventions import Stage, is_sealed_in_place, unwrap
from lengthwise.probing.reachable import modules_within
from lengthwise.sealing import samples, seal
from lengthwise.sealing.in_place import declared_lengths
from lengthwise.torch_private import unwrap_compiled

_WRITERS = {".pt2": pt2.write, ".onnx": onnx.write}


def export(module: nn.Module | Stage, example: PaddedData, path: str | os.PathLike[str]) -> range:
    """Write a file that maps `(data, counts)` to `(data, counts)`, at any batch size and length.

    If the module pools time away, the file gives one tensor. It is of eval mode, runs on a CPU
    and needs only torch or an ONNX runtime. Before it is put in place, it is loaded and compared
    with running alone at other sizes.

    Args:
        module: A `Chain`, a layer, a sealed module, or any module that takes a `PaddedData`. One
            that takes a tensor is sealed first.
        example: A batch of real input, of a usual length.
        path: Ends in `.pt2` or `.onnx`.

    Returns:
        The counts that the file takes. It raises on others.

    Raises:
        ExportError: If a layer cannot be exported, or the file differs from running alone. The
            message names the layer, and no file is written.
        ConfigError: If the path has another suffix.
        MissingExtraError: For `.onnx`, without the `onnx` extra.
    """
    path, example = Path(path), require_padded(example, "export").to("cpu")
    if (write := _WRITERS.get(path.suffix.lower())) is None:
        raise ConfigError(f"export writes .pt2 or .onnx, but the path is {str(path)!r}.")
    if write is onnx.write:
        onnx.require_packages()
    if not example.host_counts.any():
        raise LengthError("export needs an example with at least one utterance that is not empty.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        module = _ready(module, stack)
        folder = Path(
            stack.enter_context(tempfile.TemporaryDirectory(".partial", ".", path.parent))
        )
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        _silence(stack)
        width = int(example.host_counts.max())
        # Three rows, since torch takes a size of 1 for a constant.
        example = samples.sample(example, [width, width - width // 9, width - width // 4])
        for _ in range(2):  # a first pass may change the module's own settings
            module(example)
        graph = Graph(module, example)
        checker = Checker(graph, example)
        graph.limit(limits := checker.limits(pt2.runner(graph.program)))
        checker.require_right(write(graph, folder / path.name), limits, "the file")
        for written in folder.iterdir():  # a large ONNX model has its weights beside it
            written.replace(path.with_name(written.name))
    return limits


def _silence(stack: ExitStack) -> None:
    """The exporters warn, log and print whole graphs. What matters comes as a refusal."""
    stack.enter_context(warnings.catch_warnings())
    warnings.simplefilter("ignore")
    stack.enter_context(redirect_stderr(io.StringIO()))
    stack.callback(logging.disable, logging.root.manager.disable)
    logging.disable(logging.ERROR)


def _ready(module: nn.Module | Stage, stack: ExitStack) -> nn.Module:
    """The module on the CPU, taking a `PaddedData`, and in eval mode until `stack` closes."""
    module = unwrap_compiled(module)
    if isinstance(module, nn.Module) and not all(
        w.is_cpu for w in (*module.parameters(), *module.buffers())
    ):
        module = copy.deepcopy(module).cpu()
    stage, convention = unwrap(module := declared_lengths(module))
    is_ours = convention.kind == "padded" and isinstance(stage, nn.Module)
    ready = stage if is_ours and not is_sealed_in_place(stage) else seal(module, check_every=0)
    assert isinstance(ready, nn.Module)
    for each in modules_within(ready):
        stack.callback(setattr, each, "training", each.training)
    # Through `train`, which a module may have overridden to do more.
    for each in modules_within(ready):
        if each.training:
            stack.callback(each.train)
            each.eval()
    return ready
