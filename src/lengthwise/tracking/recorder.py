"""Recording the shapes inside one forward pass, without paying for its arithmetic."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.padded import PaddedData
from lengthwise.padded.clock import Clock
from lengthwise.probing.nested import is_dense, leaves
from lengthwise.probing.observers import Observer, Site
from lengthwise.torch_private import RESAMPLE_FUNCTION, without_modes
from lengthwise.tracking.arithmetic import Notes, watched
from lengthwise.tracking.formula import Interpolate, SincResample, Step
from lengthwise.tracking.geometry import JOINS, Geometry, geometries

Shape = tuple[int, ...]
# A site, and the position of a function's argument or OUTPUT, or the path of a submodule's tensor.
Slot = tuple[Site, int | str]
OUTPUT = -1

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
CONVOLUTIONS = tuple(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
_RECORDED_ARGUMENTS = 4


@dataclass
class Trace:
    """What one probe showed."""

    shapes: dict[Slot, Shape] = field(default_factory=dict)
    # Sizes that come out of floating-point arithmetic, which no amount of probing pins down.
    rules: dict[Site, list[Step]] = field(default_factory=dict)
    notes: Notes = field(default_factory=dict)
    geometry: dict[tuple[Site, int], Geometry] = field(default_factory=dict)
    output: Shape = ()
    # The clock and counts of a `PaddedData` that came out, the input having had a step a second.
    clock: tuple[Clock, Tensor] | None = None


class Recorder(Observer):
    """Fills a `Trace`. With `shapes_only`, costly operations return zeros of the right shape."""

    def __init__(self, modules: Mapping[str, nn.Module], shapes_only: bool) -> None:
        super().__init__(modules)
        self.trace = Trace()
        self._shapes_only = shapes_only

    def on_module(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        site = self.site("forward")
        self._note_tensors(site, {"args": args, "kwargs": kwargs})
        result = run(*args, **kwargs)
        self._note_tensors(site, {"result": result})
        return result

    def _note_tensors(self, site: Site, value: object) -> None:
        with without_modes():
            for path, leaf in leaves(value):
                data = leaf.data if isinstance(leaf, PaddedData) else leaf
                if is_dense(data):
                    self.trace.shapes[site, path] = tuple(data.shape)

    def on_function(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        site, given = self.site(name), [*args, *kwargs.values()][:_RECORDED_ARGUMENTS]
        if name in JOINS:
            given = list(given[0])
        before = [tuple(value.shape) if is_dense(value) else None for value in given]
        result = _shaped_zeros(name, function, args, kwargs) if self._shapes_only else None
        if result is None:
            result = function(*args, **kwargs)
        for position, shape in enumerate(before):
            if shape is not None:
                self.trace.shapes[site, position] = shape
        first = result[0] if isinstance(result, tuple) and result else result
        if is_dense(first):
            self.trace.shapes[site, OUTPUT] = tuple(first.shape)
            self._note_rule(site, kwargs)
            for number, each in enumerate(geometries(name, args, kwargs, result)):
                self.trace.geometry[site, number] = each
        return self._watched(result) if name == "size" else result

    def _watched(self, sizes: Any) -> Any:
        if isinstance(sizes, torch.Size):
            return torch.Size([self._watched(size) for size in sizes])
        return watched(sizes, sizes, (), self.trace.notes) if type(sizes) is int else sizes

    def _note_rule(self, site: Site, kwargs: Any) -> None:
        if site.function == "interpolate" and (scales := kwargs.get("scale_factor")):
            scales = scales if isinstance(scales, tuple | list) else [scales]
            self.trace.rules[site] = [Interpolate(float(scale)) for scale in scales]
        caller = self.caller
        if (
            caller is not None
            and caller.f_code.co_name == RESAMPLE_FUNCTION
            and "target_length" in (names := caller.f_locals)
        ):
            dtype = str(torch.get_default_dtype()).removeprefix("torch.")
            self.trace.rules[site] = [SincResample(names["orig_freq"], names["new_freq"], dtype)]
        elif caller is not None and caller.f_code.co_name == "_cut_to_resampled":
            layer = caller.f_locals["self"]  # lengthwise.nn.Resample, which rounds exactly
            self.trace.rules[site] = [SincResample(layer.down, layer.up, "float64")]


def _shaped_zeros(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Let the real kernel check a sliver of the input and say the shape; None to run it whole."""
    if len(args) < 2 or not is_dense(data := args[0]):
        return None
    if (name in CONVOLUTIONS and data.ndim == args[1].ndim) or (name == "linear" and data.ndim > 1):
        empty = function(data[:0], *args[1:], **kwargs)
        return empty.new_zeros((len(data), *empty.shape[1:]))
    if name in RECURRENT and isinstance(batch_first := args[-1], bool) and not is_packed(args):
        axis = int(batch_first)
        one_step, *state = function(data.narrow(axis, 0, 1), *args[1:], **kwargs)
        return one_step.new_zeros((*data.shape[:2], one_step.shape[2])), *state
    return None


def is_packed(args: Any) -> bool:
    """Whether a recurrent function is called on a packed sequence, which brings batch sizes."""
    return isinstance(args[1], Tensor) and not args[1].is_floating_point()
