"""Putting back the state that a model keeps where a `Sandbox` does not reach.

Hand-written schedules, averages of the weights and `hparams` are plain objects that a step changes.
"""

import random
from collections import deque
from collections.abc import Container, Iterable
from contextlib import ExitStack
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lengthwise.probing.state import borrow_generator

_CONTAINERS = (dict, list, set, deque)
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_ALWAYS_ENTERED = (*_CONTAINERS, nn.Module, torch.optim.lr_scheduler.LRScheduler)
# Their objects lead to the trainer, the data or the rest of the process.
_NOT_ENTERED = {"lightning", "pytorch_lightning", "lengthwise", "torch", "logging"}
# What holds one of their objects deals with the outside, and setting it back could break it.
_OUTSIDE = {"_io", "_thread", "_socket", "multiprocessing", "sqlite3"}
_ATOMS = {str, int, float, bool, type(None)}


def keep_held_state(stack: ExitStack, model: nn.Module) -> None:
    """Have `stack` restore, in place, all that the modules' attributes lead to."""
    seen = {id(each): each for each in chain(model.modules(), model.parameters(), model.buffers())}
    for attribute in [value for module in model.modules() for value in vars(module).values()]:
        if not issubclass(type(attribute), Tensor):
            seen |= (found := _within(attribute, seen))
            for each in found.values():
                _keep(stack, each)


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
    if kind in _GENERATORS:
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
    # Untouched if it is as it was, since some refuse changes.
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
