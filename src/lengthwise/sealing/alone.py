"""The last rung: running a module on each utterance alone, and padding the results again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.errors import SealError
from lengthwise.nn import GlobalNorm
from lengthwise.padded import PaddedData
from lengthwise.probing import ranks
from lengthwise.probing.arguments import rebind, unbound, values_of
from lengthwise.probing.call import some_of
from lengthwise.probing.conventions import Convention, batch_first_axis, main_output
from lengthwise.probing.determinism import FixedDraws
from lengthwise.probing.nested import is_dense, leaves, map_leaves
from lengthwise.probing.observers import Observer
from lengthwise.probing.sandbox import Sandbox
from lengthwise.sealing.operation import Extent, Unrepairable, pad_and_cat
from lengthwise.torch_private import BatchNormBase

_STATISTICS = "in training it takes statistics over the batch, which one utterance would change"


def obstacle(module: nn.Module) -> str | None:
    """Why running this module alone would have no meaning, if that can be told beforehand."""
    for inner in module.modules():
        if ranks.is_shard_unit(inner):
            return "its weights are sharded, so every rank has to call it equally often"
        if inner.training and takes_statistics(inner):
            return _STATISTICS
    return None


def takes_statistics(module: nn.Module) -> bool:
    """Whether, in training, this is a layer that takes statistics over the batch."""
    if isinstance(module, GlobalNorm):
        return module.max_frames != 0
    return isinstance(module, BatchNormBase) or is_scripted_norm(module)


def is_scripted_norm(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in module.original_name


class _NoBatchNorm(Observer):
    def __init__(self, refuse: Callable[[str], SealError]) -> None:
        super().__init__()
        self._refuse = refuse

    def on_function(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name == "batch_norm" and kwargs.get("training"):
            raise self._refuse(_STATISTICS)
        return function(*args, **kwargs)


@contextmanager
def guarded(training: bool, refuse: Callable[[str], SealError]) -> Iterator[None]:
    """Here the obstacles that show only at run time raise, before they do harm."""

    def collective(*args: Any, **kwargs: Any) -> None:
        raise refuse("it communicates with other ranks, whose batches may be of other sizes")

    with ExitStack() as stack:
        if training:
            stack.enter_context(_NoBatchNorm(refuse).watching())
        if ranks.has_process_group():
            stack.enter_context(ranks.Collectives(collective))
        yield


def require_no_lists(padded: PaddedData, refuse: Callable[[str], SealError]) -> None:
    """What is no tensor is shared, but a list as long as the batch may not be meant so."""
    for path, leaf in leaves(values_of(padded)):
        if isinstance(leaf, list) and len(leaf) == len(padded.data) > 1:
            raise refuse(
                f"`{path}` is a list with an entry for each utterance. Give a tensor or, to share "
                "it, a tuple"
            )


def utterances(padded: PaddedData) -> list[PaddedData]:
    """Each utterance as a batch of one. Gradients flow back to `padded`."""
    rows = [each[None].clone() for each in padded.unpad()]
    ids = [[name] for name in padded.ids] if padded.ids else [None] * len(rows)
    alone = [
        PaddedData(row, [1.0], padded.time_dim, name)._as_filler(padded.is_filler)  # type: ignore[arg-type]
        for row, name in zip(rows, ids, strict=True)
    ]
    return [rebind(each, padded, [row], detach=False) for row, each in enumerate(alone)]


def doubled(box: Sandbox, convention: Convention, padded: PaddedData) -> tuple[Any, Any]:
    """The results for the longest utterance and for two copies of it, if it takes two."""
    row, count = int(padded.host_counts.argmax()), int(padded.host_counts.max())
    batches = [some_of(padded, [row] * copies, [count] * copies, count) for copies in (1, 2)]
    try:
        one, two = (box.run(partial(convention.call, box.stage, b), FixedDraws()) for b in batches)  # type: ignore[arg-type]
    except Exception:
        return {}, {}
    return one, two


def main_of(
    results: list[Any], padded: PaddedData, axes: tuple[int | None, int, int]
) -> Tensor | PaddedData:
    """The main output, given its time axis, batch axis and rank. Counts are the results' own."""
    time_dim, batch_dim, rank = axes
    rows = []
    for each in results:
        output: Any = main_output(each)
        output = output.unpad()[0][None] if isinstance(output, PaddedData) else output
        rows.append(output if output.ndim == rank else output.unsqueeze(batch_dim))
    if time_dim is None:
        return torch.cat(rows, batch_dim)
    return unbound(padded).with_data(
        pad_and_cat(rows, batch_dim, {}).movedim(batch_dim, 0),
        counts=[row.shape[time_dim] for row in rows],
        time_dim=batch_first_axis(time_dim, batch_dim),
    )


def part_alone(
    run: Callable[..., Any],
    arguments: dict[str, Any],
    locate: Callable[[str, Tensor | None], Extent | None],
    counts: Sequence[int],
    relative: bool,
) -> Any:
    """A submodule's result. `relative` says that a vector of floats holds relative lengths."""
    size = len(counts)

    def extent_of(path: str, tensor: Tensor | None) -> Extent | None:
        extent = locate(path, tensor)
        if extent is not None and (extent.lost or extent.tiled):
            raise Unrepairable("its tensors do not keep the utterances apart")
        return extent

    def cut(path: str, leaf: Any) -> list[Any]:
        if isinstance(leaf, PaddedData):
            return utterances(leaf)
        if not is_dense(leaf) or (extent := extent_of(path, leaf)) is None:
            return [leaf] * size
        if relative and leaf.ndim == 1 and leaf.is_floating_point() and not extent.counts:
            leaf = torch.ones_like(leaf)
        return [piece.clone() for piece in extent.pieces(leaf, size)]

    def join(path: str, longest: Any) -> Any:
        parts = [each[path] for each in flat]
        if isinstance(longest, PaddedData):
            extent, own = extent_of(path, None), [int(each.host_counts) for each in parts]
            data = pad_and_cat([each.data for each in parts], 0, extent.sizes if extent else {})
            return PaddedData.from_counts(data, own, longest.time_dim)
        if not is_dense(longest):
            return longest
        if (extent := extent_of(path, None)) is not None and extent.batch_dim is not None:
            return pad_and_cat(parts, extent.batch_dim, extent.sizes)
        is_loss = longest.ndim == 0 and longest.is_floating_point()
        return torch.stack(parts).mean() if is_loss else longest

    pieces = {path: cut(path, leaf) for path, leaf in leaves(arguments)}
    results = []
    for row in range(size):
        given = map_leaves(lambda path, _, row=row: pieces[path][row], arguments)  # type: ignore[misc]
        results.append({"result": run(*given["args"], **given["kwargs"])})
    flat = [dict(leaves(result)) for result in results]
    return map_leaves(join, results[counts.index(max(counts))])["result"]
