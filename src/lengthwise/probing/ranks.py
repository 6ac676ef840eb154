"""Running a module without the other ranks: local collectives and whole weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from lengthwise.probing.nested import is_dense, leaves, map_leaves
from lengthwise.probing.threads import in_sandbox
from lengthwise.torch_private import (
    DispatchMode,
    finished_work,
    fsdp_child,
    gather_flat_weights,
    parameter_table,
    schema_of,
)


class Collectives(DispatchMode):
    """Hands every collective of this thread to `replace`, whatever code asked for it."""

    def __init__(self, replace: Callable[..., Any]) -> None:
        super().__init__()
        self._replace = replace

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            return self._replace(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def has_process_group() -> bool:
    """Whether there is one, even where `hidden_peers` says that there is none."""
    return dist.is_available() and dist.distributed_c10d.is_initialized()


@contextmanager
def without_ranks() -> Iterator[None]:
    """Here no collective leaves the process."""
    if not has_process_group():
        yield
        return
    broadcast = dist.broadcast_object_list
    # A rank that is not the source would unpickle memory that nobody wrote.
    dist.broadcast_object_list = lambda *a, **k: None if in_sandbox() else broadcast(*a, **k)
    try:
        with Collectives(_locally):
            yield
    finally:
        dist.broadcast_object_list = broadcast


@contextmanager
def hidden_peers() -> Iterator[None]:
    """Here this thread is told that it has no peers."""
    if not has_process_group():
        yield
        return
    is_initialized = dist.is_initialized
    # Asked this, SyncBatchNorm and most hand-written reductions take their single-process path.
    dist.is_initialized = lambda: is_initialized() and not in_sandbox()
    try:
        yield
    finally:
        dist.is_initialized = is_initialized


def _locally(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Act as if every rank held what this one holds, and a sum had a single term."""
    if op.namespace != "c10d":  # a functional collective returns its result
        if "wait" in op.__name__ or "wrap" in op.__name__ or schema_of(op).is_mutable:
            return args[0]
        on_meta = map_leaves(lambda _, each: each.to("meta") if is_dense(each) else each, args)
        given = iter(_tensors(args[0]))
        return map_leaves(lambda _, like: _tiled(next(given), like), op(*on_meta, **kwargs))
    if sources := _tensors(args[1:2]):
        for target in _tensors(args[0]):
            target.copy_(_tiled(sources[0], target))
    done = finished_work()
    results = [done if "Work" in str(each.type) else args[0] for each in schema_of(op).returns]
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(value) if is_dense(leaf)]


def _tiled(source: Tensor, like: Tensor) -> Tensor:
    repeats = -(-like.numel() // max(source.numel(), 1))
    return source.flatten().repeat(repeats)[: like.numel()].view(like.shape)


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP or tensor parallelism spreads this module's own weights over ranks."""
    weights = parameter_table(module).values()
    return is_shard_unit(module) or any(hasattr(each, "full_tensor") for each in weights)


def is_shard_unit(module: nn.Module) -> bool:
    """Whether FSDP gathers weights each time that this module is called."""
    return fsdp_child(module) is not None or hasattr(type(module), "unshard")


def gather_weights(modules: list[nn.Module]) -> None:
    """Put whole, plain weights in place of sharded ones. Every rank has to call this."""
    for module in filter(is_sharded, modules if has_process_group() else ()):
        for name, weight in parameter_table(module).items():
            if weight is not None and hasattr(weight, "full_tensor"):
                whole = weight.full_tensor().detach().clone()
                parameter_table(module)[name] = nn.Parameter(whole, weight.requires_grad)
        if (child := fsdp_child(module)) is not None:
            vars(module)["forward"] = child
            gather_flat_weights(module)
