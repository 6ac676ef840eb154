"""A sealed pass for the compiler or the exporter: counts are tensors, and nothing is probed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.errors import SealError
from lengthwise.nn.recurrence_op import traced_recurrence
from lengthwise.padded import PaddedData
from lengthwise.probing.arguments import sequences
from lengthwise.probing.determinism import host_random_state
from lengthwise.probing.nested import leaves
from lengthwise.probing.observers import Site
from lengthwise.probing.reachable import reachable
from lengthwise.probing.state import Snapshot, own_generators
from lengthwise.sealing.extents import Extents
from lengthwise.sealing.operation import Extent, Unrepairable
from lengthwise.sealing.plan import AxisPlan
from lengthwise.sealing.program import Program
from lengthwise.sealing.repairing import Repairing
from lengthwise.sealing.results import Result
from lengthwise.torch_private import is_exporting
from lengthwise.tracking.formula import Formula
from lengthwise.tracking.recorder import is_packed
from lengthwise.tracking.stage_map import StageMap

# From an output's map, the input that it follows and the output's size, the output's counts.
Follow = Callable[[StageMap, PaddedData, int], Tensor]
_COPIES = ("to", "clone", "long", "int", "cpu", "expand")


class _TracedExtents(Extents):
    """Takes every time axis for padded. `least` is the count from which its formulas hold."""

    def __init__(self, plan: AxisPlan, padded: PaddedData) -> None:
        self.plan, self.counts, self._width = plan, padded.host_counts, padded.width  # type: ignore[assignment]
        self.least = plan.output.min_length
        self._by_formula: dict[Formula, Tensor] = {}
        self._repeated, self._masks = {}, {}

    def at(self, site: Site, position: int | str, tensor: Tensor | None) -> Extent | None:
        axes = self.plan.known((site, position))
        if axes is None and (site, position) not in self.plan.unplaced and _is_signal(tensor):
            raise Unrepairable(f"it calls {site.function} only while it is traced, or at this size")
        if axes is None or axes.batch_dim is None:
            return None
        self.least = max(self.least, axes.least)
        extent = Extent(axes.batch_dim, {}, {}, axes.lost, axes.tiled, axes.folded, [*axes.time])
        extent.formulas, extent.least = dict(axes.time), self.least
        for axis, formula in axes.time.items():
            if formula not in self._by_formula:
                self._by_formula[formula] = formula(self.counts).clamp(min=0)
            extent.counts[axis] = self._by_row(self._by_formula[formula], axes)
            if axes.folded:
                extent.sizes[axis] = formula.at(int(self._width))
        return extent


def _is_signal(tensor: Tensor | None) -> bool:
    """Libraries build their masks in another way while they are traced."""
    return tensor is None or (
        tensor.ndim > 1 and (tensor.is_floating_point() or tensor.is_complex())
    )


class _TracedRepairing(Repairing):
    def begin(self, given: PaddedData) -> None:
        # By `id`: the counts that the module gets, and their copies and maxima, with their width.
        self._counted = {id(each._counts): (each._counts, each.width) for each in sequences(given)}

    def on_module(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._require_no_checkpoint()
        return super().on_module(module, run, args, kwargs)

    def on_function(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # An exported program keeps a real tensor as a constant.
        is_real = any(type(each) in (Tensor, nn.Parameter) for _, each in leaves((args, kwargs)))
        if is_real and not is_exporting():
            raise Unrepairable("it uses a tensor that none of its submodules holds")
        if args and (counted := self._counted.get(id(args[0]))):
            # A module that asks for the longest count wants the width of its mask.
            if name in ("item", "__int__") and not counted[0].ndim:
                return counted[1]
            if name in _COPIES or (name in ("max", "amax") and len(args) == 1 and not kwargs):
                result = function(*args, **kwargs)
                self._counted[id(result)] = result, counted[1]
                return result
        return super().on_function(name, in_any_width(name, function, args), args, kwargs)

    def _can_run_alone(self) -> bool:
        return False


def in_any_width(name: str, function: Callable[..., Any], args: Any) -> Callable[..., Any]:
    """The function or, if tracing it would take the width for a constant, one that is equal."""
    if name in ("lstm", "gru") and not is_packed(args):
        return lambda *given: traced_recurrence(given, None)
    return _max_pool if name == "max_pool1d" else function


def _max_pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    def planar(size: Any, across: int) -> list[int]:
        return [across, size[0] if isinstance(size, tuple | list) else size]

    sizes = (
        planar(kernel_size, 1),
        planar(stride or kernel_size, 1),
        planar(padding, 0),
        planar(dilation, 1),
    )
    return torch.max_pool2d(input.unsqueeze(-2), *sizes, ceil_mode).squeeze(-2)


def traced_pass(program: Program, padded: PaddedData, follow: Follow) -> tuple[Result, list[int]]:
    """The result, and for each sequence the least count for which it is right."""
    for path in program.alone_paths():
        raise _refusal(program, path, f"it runs on each utterance alone: {program.reasons[path]}")
    extents = [_TracedExtents(*pair) for pair in zip(program.plans, sequences(padded), strict=True)]
    watched = program.plans[0].modules
    repairing = _TracedRepairing(
        extents, program.rungs, bool(program.mode), program.refusal, watched
    )
    owners, drawn = reachable(program.module), host_random_state()
    # What a module caches now is no real tensor.
    (before := Snapshot(owners)).lend(tensors=False)
    try:
        returned = program.repaired(padded, repairing)
        if not is_exporting() and before.is_outdated():
            raise Unrepairable("it changes its own attributes as it runs")
        if program.mode and (drawn != host_random_state() or own_generators(owners)):
            raise Unrepairable("it draws random numbers outside torch's own generator")
    except Unrepairable as error:
        raise _refusal(program, vars(error).get("failed_in", ""), str(error)) from None
    finally:
        before.restore()
    result = program.result(returned, padded, partial(_counts, follow))
    return result, [each.least for each in extents]


def _counts(follow: Follow, found: StageMap, given: PaddedData, output: Tensor) -> Tensor | None:
    return None if found.time_dim is None else follow(found, given, output.shape[found.time_dim])


def _refusal(program: Program, path: str, cause: str) -> SealError:
    error = SealError(f"Sealed {program.title(path)} cannot be made into a graph: {cause}.")
    vars(error).update(cause=cause, within=path)
    return error
