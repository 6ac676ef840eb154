"""Writing and loading ONNX, through torch's exporter and onnxruntime."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lengthwise.errors import import_extra
from lengthwise.exporting.checking import GraphFunction
from lengthwise.exporting.graph import Graph, causes, innermost
from lengthwise.torch_private import real_fft_operator

_OPSET = 18
_SCOPES = "pkg.torch.onnx.name_scopes"
# Where ONNX's gates are among torch's.
_GATES = {4: (0, 3, 1, 2), 3: (1, 0, 2)}


def require_packages() -> Any:
    import_extra("onnxscript", "onnx", "Export to ONNX")
    return import_extra("onnxruntime", "onnx", "Export to ONNX")


def write(graph: Graph, path: Path) -> GraphFunction:
    """Save the graph, and return what runs the saved file."""
    runtime, aten = require_packages(), torch.ops.aten
    table = {
        torch.ops.lengthwise.recur.default: _recurrence,
        real_fft_operator(): _real_fft,
        aten.squeeze.dim: _squeeze,
    }
    outputs = ["output", "output_counts"][: len(graph.program.graph_signature.user_outputs)]
    try:
        exported = torch.onnx.export(
            graph.program,
            input_names=["data", "counts"],
            output_names=outputs,
            opset_version=_OPSET,
            custom_translation_table=table,  # type: ignore[arg-type]
            verbose=False,
        )
    except Exception as error:
        raise _refusal(graph, error) from error
    assert exported is not None
    exported.save(path)
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    try:
        session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:
        named = [n for n in exported.model.graph if re.search(rf"\b{n.name}\b", str(error))]
        paths = re.findall(r"'([^']*)'", named[0].metadata_props.get(_SCOPES, "")) if named else []
        raise graph.refusal_in(paths, f"onnxruntime does not load it ({error})") from error

    def run(data: torch.Tensor, counts: torch.Tensor) -> list[torch.Tensor]:
        found = session.run(None, {"data": data.numpy(), "counts": counts.numpy()})
        return [torch.from_numpy(each) for each in found]

    return run


def _refusal(graph: Graph, error: BaseException) -> Exception:
    names = re.findall(r"aten[.:]+(\w+)", " ".join(map(str, causes(error))))
    cause = f"it does not reach ONNX ({innermost(error)})"
    for name in names:
        for node in graph.nodes():
            if str(node.target).startswith(f"aten.{name}."):
                return graph.refusal_at(node, cause)
    return graph.refusal("", cause)


def _recurrence(x: Any, start: Any, weights: list[Any], training: bool) -> Any:
    from onnxscript import opset18 as op

    rows, size = weights[1].shape
    order = np.arange(rows).reshape(-1, size)[list(_GATES[rows // size])].flatten().tolist()
    w, r, *biases = [
        op.Unsqueeze(op.Gather(each, op.Constant(value_ints=order)), [0]) for each in weights
    ]
    given = op.Transpose(x, perm=[1, 0, 2]), w, r, op.Concat(*biases, axis=1), None
    if rows == 4 * size:
        first = op.Slice(start, [0], [1]), op.Slice(start, [1], [2])
        states = op.LSTM(*given, *first, hidden_size=size)[0]
    else:
        states = op.GRU(*given, start, hidden_size=size, linear_before_reset=1)[0]
    return op.Transpose(op.Squeeze(states, [1]), perm=[1, 0, 2])


def _squeeze(x: Any, dim: int) -> Any:
    """torch leaves an axis alone unless its size is 1, where ONNX's Squeeze fails."""
    from onnxscript import opset18 as op

    size = x.shape[dim] if len(x.shape) else 0
    return op.Identity(x) if isinstance(size, int) and size != 1 else op.Squeeze(x, [dim])


def _real_fft(x: Any, dim: list[int], normalization: int, onesided: bool) -> Any:
    """As a product, since onnxruntime's DFT is slow and inexact unless the size is a power of 2."""
    from onnxscript import ir
    from onnxscript import opset18 as op
    from onnxscript.function_libs.torch_lib.ops.fft import aten__fft_r2c

    if list(dim) != [len(x.shape) - 1] or not isinstance(size := x.shape[-1], int) or not onesided:
        return aten__fft_r2c(x, dim, normalization, onesided)
    basis = np.fft.rfft(np.eye(size)) / size ** (normalization / 2)
    tables = [
        op.Constant(value=ir.tensor(part.astype(x.dtype.numpy())))
        for part in (basis.real, basis.imag)
    ]
    return op.Concat(*[op.Unsqueeze(op.MatMul(x, each), [-1]) for each in tables], axis=-1)
