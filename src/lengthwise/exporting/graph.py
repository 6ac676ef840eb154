"""Tracing a module into a graph from `(data, counts)`, and noting what each layer assumed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from lengthwise.errors import ExportError, LengthwiseError, SealError, first_line
from lengthwise.padded import PaddedData
from lengthwise.probing.conventions import describe, main_output
from lengthwise.probing.nested import join
from lengthwise.probing.observers import Observer
from lengthwise.probing.reachable import modules_within, submodules
from lengthwise.probing.symbolic import sizes_kept_symbolic
from lengthwise.sealing.traced import in_any_width
from lengthwise.torch_private import as_python, assert_in_graph, drop_size_checks, symbol_of
from lengthwise.tracking.exported import LONGEST, doubted
from lengthwise.tracking.formula import Counts
from lengthwise.tracking.stage_map import StageMap

_OUT_OF_RANGE = "Every count has to be from {} to the padded width, and that width at most {}."


@dataclass(frozen=True)
class Assumption:
    """A condition on the batch size and the width, under which a layer's Python was followed."""

    path: str
    holds: Callable[[int, int], bool]


class _Plain(nn.Module):
    """The module on plain tensors: data and counts in, data and counts out."""

    limits: Tensor

    def __init__(self, module: nn.Module, time_dim: int, observer: "_AssumptionObserver") -> None:
        super().__init__()
        self.module, self._time_dim, self._watch = module, time_dim, observer.call
        self.register_buffer("limits", torch.tensor([1, LONGEST]))

    def forward(self, data: Tensor, counts: Tensor) -> Any:
        width = torch.full_like(counts, data.shape[self._time_dim])
        fits = (counts >= self.limits[0]) & (counts <= width) & (width <= self.limits[1])
        assert_in_graph(fits.all(), _OUT_OF_RANGE)
        # ONNX has no assertions, but its runtimes refuse an index that is out of bounds.
        counts = counts + counts.new_zeros(1).index_select(0, (~fits).long())
        output = main_output(self._watch(self.module, data, counts, self._time_dim))
        return (output.data, output.host_counts) if isinstance(output, PaddedData) else output


class _AssumptionObserver(Observer):
    """Says in which submodule each assumption was made, and in which an error was raised."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(submodules(module))
        self.assumptions: list[Assumption] = []

    def call(self, module: nn.Module, data: Tensor, counts: Tensor, time_dim: int) -> Any:
        sizes: list[Any] = [data.shape[0], data.shape[time_dim]]
        self._guards, self._symbols = sizes[0].node.shape_env.guards, list(map(symbol_of, sizes))
        self._noted = len(self._guards)
        with sizes_kept_symbolic(modules_within(module)), self.watching():
            try:
                return module(PaddedData.from_counts(data, counts, time_dim).cleared())
            finally:
                self._note()

    def on_module(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._note(next((p for p in _parents(self.path) if p in self.modules), ""))
        try:
            return run(*args, **kwargs)
        except Exception as error:
            vars(error).setdefault("layer", join(self.path, vars(error).get("within", "")))
            raise
        finally:
            self._note(self.path)

    def on_function(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return in_any_width(name, function, args)(*args, **kwargs)

    def _note(self, path: str = "") -> None:
        for guard in self._guards[self._noted :]:
            if {str(each) for each in guard.expr.free_symbols} <= set(self._symbols):
                text = f"lambda {', '.join(self._symbols)}: {as_python(guard.expr)}"
                holds = eval(text, {"math": math, "torch": torch})
                self.assumptions.append(Assumption(path, holds))
        self._noted = len(self._guards)


def _parents(path: str) -> list[str]:
    return [path.rsplit(".", cut)[0] for cut in range(1, path.count(".") + 1)]


class Graph:
    """A module that takes a `PaddedData`, as `torch.export` sees it on the example.

    Attributes:
        program: The exported program, without torch's own checks of the input's sizes.
        assumptions: What those checks were.
        doubts: For each stage with a formula, the counts at which that may not hold.
    """

    def __init__(self, module: nn.Module, example: PaddedData) -> None:
        self.module, observer = module, _AssumptionObserver(module)
        self.doubts: list[tuple[StageMap, Counts]] = []
        plain, free = _Plain(module, example.time_dim, observer), torch.export.Dim.AUTO
        shapes = {"data": {0: free, example.time_dim: free}, "counts": {0: free}}
        # The file keeps its example, which must not be anyone's speech.
        given = torch.zeros(example.data.shape, dtype=example.data.dtype), example.host_counts
        token = doubted.set(self.doubts)
        try:
            self.program = torch.export.export(plain, given, dynamic_shapes=shapes, strict=False)
        except Exception as error:
            # A refusal of ours can leave the tracer in a state in which it fails too.
            cause = error.__context__ if isinstance(error.__context__, SealError) else error
            path = vars(cause).get("layer", vars(cause).get("within", ""))
            raise self.refusal(path, _cause(cause)) from error
        finally:
            doubted.reset(token)
        self.assumptions = observer.assumptions
        drop_size_checks(self.program)
        for node in self.nodes():
            is_standard = getattr(node.target, "namespace", "aten") in (
                "aten",
                "higher_order",
                "prims",
            )
            # The writers put a standard operator in the place of ours.
            if not is_standard and node.target is not torch.ops.lengthwise.recur.default:
                raise self.refusal_at(node, f"{node.target} is not a standard operator")

    def parts(self) -> list[GraphModule]:
        """The whole, and the blocks that run without gradients or autocast."""
        return [m for m in self.program.graph_module.modules() if isinstance(m, GraphModule)]

    def nodes(self) -> list[Node]:
        return [node for part in self.parts() for node in part.graph.nodes]

    def limit(self, counts: range) -> None:
        """Have the program refuse counts and widths outside this range."""
        self.program.state_dict["limits"].copy_(torch.tensor([counts[0], counts[-1]]))
        for node in self.program.graph.nodes:
            if node.args[1:] == (_OUT_OF_RANGE,):
                node.update_arg(1, _OUT_OF_RANGE.format(counts[0], counts[-1]))
        self.program.graph_module.recompile()

    def refusal(self, path: str, cause: str) -> ExportError:
        layer = submodules(self.module).get(path)
        whole = describe(getattr(self.module, "original", self.module))
        place = whole if layer is None else f"layer {path!r} ({describe(layer)}) of {whole}"
        return ExportError(f"Cannot export {place}: {cause}. No file was written.")

    def refusal_at(self, node: Node, cause: str) -> ExportError:
        """The refusal of the layer that made this node of the graph."""
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        return self.refusal_in(paths, cause)

    def refusal_in(self, paths: list[str], cause: str) -> ExportError:
        """The refusal of the innermost of these layers, named as the program names them."""
        names = [".".join(p for p in path.split(".")[1:] if p != "original") for path in paths]
        return self.refusal(
            next((n for n in names[::-1] if n in submodules(self.module)), ""), cause
        )


def causes(error: BaseException) -> list[BaseException]:
    """The error and those that caused it, the innermost first."""
    return [error] if error.__cause__ is None else [*causes(error.__cause__), error]


def innermost(error: BaseException) -> str:
    """The first line of the error that began it all."""
    return first_line(causes(error)[0])[:200]


def _cause(error: Exception) -> str:
    first = first_line(error).rstrip(".")
    if isinstance(error, LengthwiseError):
        return vars(error).get("cause", first)
    if "DataDependent" in type(error).__name__ or "data-dependent" in first:
        return "its Python decides on a tensor's values, which a graph does not have"
    return f"it fails while it is traced ({type(error).__name__}: {first})"
