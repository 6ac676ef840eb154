"""Writing and loading torch's own format."""

import operator
from pathlib import Path

import torch

from lengthwise.exporting.checking import GraphFunction
from lengthwise.exporting.graph import Graph, innermost
from lengthwise.nn.recurrence_op import is_lstm


def runner(program: torch.export.ExportedProgram) -> GraphFunction:
    module = program.module()
    return lambda *given: out if isinstance(out := module(*given), tuple | list) else [out]


def write(graph: Graph, path: Path) -> GraphFunction:
    """Save the graph, and return what runs the saved file."""
    for part in graph.parts():
        _use_torchs_recurrence(part)
    try:
        torch.export.save(graph.program, path)
        return runner(torch.export.load(path))
    except OSError:
        raise
    except Exception as error:
        cause = f"torch cannot save and load its graph ({innermost(error)})"
        named = [n for n in graph.nodes() if f"serializing node {n.name} " in str(error)]
        raise (graph.refusal_at(named[0], cause) if named else graph.refusal("", cause)) from error


def _use_torchs_recurrence(part: torch.fx.GraphModule) -> None:
    """Traced, torch's operators would have fixed the width. Put in afterwards, they do not."""
    aten, graph = torch.ops.aten, part.graph
    for node in graph.find_nodes(op="call_function", target=torch.ops.lengthwise.recur.default):
        x, start, weights, _ = node.args
        with graph.inserting_before(node):
            parts = []
            for at in range(1 + is_lstm([each.meta["val"] for each in weights])):
                parts.append(graph.call_function(aten.slice.Tensor, (start, 0, at, at + 1)))
                parts[-1].meta = {**node.meta, "val": start.meta["val"][:1]}
            layer, state = (aten.lstm, parts) if len(parts) == 2 else (aten.gru, parts[0])
            options = True, 1, 0.0, False, False, True
            call = graph.call_function(layer.input, (x, state, weights, *options))
        call.meta = {**node.meta, "val": (node.meta["val"], *[p.meta["val"] for p in parts])}
        node.target, node.args = operator.getitem, (call, 0)
    part.recompile()
