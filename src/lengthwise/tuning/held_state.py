"""Putting back the state that a model and those around it keep where a `Sandbox` does not reach.

Hand-written schedules, averages of the weights and `hparams` are plain objects that a step changes.
"""

import copy
import warnings
from collections import deque
from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lengthwise.probing.state import GENERATORS, borrow_generator

_CONTAINERS = (dict, list, set, deque)
_ALWAYS_ENTERED = (*_CONTAINERS, nn.Module, torch.optim.lr_scheduler.LRScheduler)
# Objects of these packages are not searched: they lead to the trainer, the data or the process.
_NOT_ENTERED = {"lightning", "pytorch_lightning", "lengthwise", "torch", "logging"}
# An object that holds a file, lock or socket is left alone, since restoring it could break it.
_OUTSIDE = {"_io", "_thread", "_socket", "multiprocessing", "sqlite3"}
_ATOMS = {str, int, float, bool, type(None)}


def keep_attributes(stack: ExitStack, owner: object) -> None:
    """Have `stack` give `owner` the attributes that it has now, and no others."""
    table, saved = vars(owner), dict(vars(owner))

    def restore() -> None:
        table.update(saved)
        for name in table.keys() - saved.keys():
            del table[name]

    stack.callback(restore)


def keep_held_state(stack: ExitStack, model: nn.Module, others: Iterable[object]) -> None:
    """Have `stack` restore, in place, all that the attributes of the modules and others lead to."""
    owners: list[Any] = [*model.modules(), *others]
    known = {id(each): each for each in chain(owners, model.parameters(), model.buffers())}
    seen: dict[int, Any] = dict(known)
    for owner in owners:
        keep_attributes(stack, owner)
        for attribute in list(vars(owner).values()):
            # The sandbox lends the model copies of its tensors.
            if not (isinstance(owner, nn.Module) and issubclass(type(attribute), Tensor)):
                seen |= (found := _within(attribute, seen))
                for each in found.values():
                    _keep(stack, each)
    # An iterator cannot be set back, so the trials get another in its place.
    spares = {key: _spare(stack, each, known) for key, each in seen.items() if _is_iterator(each)}
    holders: list[Any] = [*map(vars, owners), *seen.values()] if spares else []
    for holder in holders:
        if type(holder) in (dict, list):
            for key, value in list(holder.items() if type(holder) is dict else enumerate(holder)):
                holder[key] = spares.get(id(value), value)


def _is_iterator(value: object) -> bool:
    """Whether it is an iterator whose position cannot be restored through its attributes."""
    package = str(type(value).__module__).partition(".")[0]
    return issubclass(type(value), Iterator) and package in ("builtins", "itertools", "torch")


def _spare(stack: ExitStack, iterator: Iterator[Any], known: dict[int, Any]) -> Iterator[Any]:
    """A copy of the iterator; failing that, its own items, and a warning if any is taken."""
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return copy.deepcopy(iterator, dict(known))
    taken = 0

    def count(item: Any) -> Any:
        nonlocal taken
        taken += 1
        return item

    @stack.callback
    def warn() -> None:
        if taken:
            warnings.warn(
                f'The trials of batch_seconds="auto" took {taken} items from {iterator!r}, which '
                "cannot be set back, so the run goes on from there. Make it in on_train_start, "
                "or write a number for auto.",
                stacklevel=1,
            )

    return map(count, iterator)


def _within(root: Any, seen: Container[int]) -> dict[int, Any]:
    """What is new among the objects that `root` leads to; nothing, if one is a file or a lock."""
    found: dict[int, Any] = {}
    waiting = [root]
    while waiting:
        kind = type(value := waiting.pop())
        if kind in _ATOMS or id(value) in found or id(value) in seen:
            continue
        packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
        if packages & _OUTSIDE:
            return {}
        found[id(value)] = value
        if issubclass(kind, (*_CONTAINERS, tuple)):
            waiting += _members(value)
        is_open = issubclass(kind, _ALWAYS_ENTERED) or not packages & _NOT_ENTERED
        is_code = issubclass(kind, type | ModuleType | FunctionType)
        if is_open and kind.__dictoffset__ and not is_code:
            waiting.append(vars(value))
    return found


def _members(container: Iterable[Any]) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _keep(stack: ExitStack, value: Any) -> None:
    kind = type(value)
    if kind in GENERATORS:
        borrow_generator(stack, value)
    elif issubclass(kind, _CONTAINERS):
        stack.callback(_refill, value, _members(value))
    elif kind is np.ndarray and value.flags.writeable:
        stack.callback(np.copyto, value, value.copy())
    elif kind in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta:
        stack.callback(_rewrite, value, value.detach().to("cpu", copy=True))
        if value.is_leaf:
            stack.callback(setattr, value, "grad", value.grad)
            value.grad = None


def _refill(container: Any, members: list[Any]) -> None:
    # Some containers are read-only, so an unchanged one is not touched.
    if list(map(id, _members(container))) == list(map(id, members)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(members, members[len(members) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(members)


def _rewrite(tensor: Tensor, values: Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
        tensor.data = values.to(tensor.device)
    elif not torch.allclose(tensor.cpu(), values, 0, 0, equal_nan=True):
        tensor.data.copy_(values)
