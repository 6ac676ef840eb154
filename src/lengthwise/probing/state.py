"""Saving all that a forward pass may change, lending it scratch copies, and putting it back."""

import inspect
import random
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lengthwise.torch_private import MODULE_TABLES, buffer_table, parameter_table

_MODULE_OWN = frozenset(vars(nn.Module()))
_CONTAINERS = (dict, OrderedDict, list, set, deque)
GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Snapshot:
    """The attributes, buffers, weights and hooks of some modules and callable objects."""

    def __init__(self, owners: list[Any]) -> None:
        self._scripts = [each for each in owners if isinstance(each, torch.jit.ScriptModule)]
        self._scripted = [(m, m.training, dict(buffer_table(m).items())) for m in self._scripts]
        plain = [each for each in owners if _has_state(each)]
        modules = [each for each in plain if isinstance(each, nn.Module)]
        tables = [vars(each) for each in plain]
        tables += [vars(m)[name] for m in modules for name in MODULE_TABLES]
        self._tables = [(table, table.copy()) for table in tables]
        self._buffer_tables = {id(buffer_table(m)) for m in modules}
        weights = {id(parameter_table(m)) for m in modules}
        self._mutable = [
            (table, name, value)
            for table, saved in self._tables
            if id(table) not in weights
            for name, value in saved.items()
            if name not in _MODULE_OWN and _is_mutable(value)
        ]

    def restore(self) -> None:
        for table, saved in self._tables:
            # Never emptied, since another thread may be reading it.
            if table or saved:
                table.update(saved)
                for name in table.keys() - saved.keys() if len(table) > len(saved) else ():
                    del table[name]
        for module, training, buffers in self._scripted:
            for name, value in {**buffers, "training": training}.items():
                setattr(module, name, value)

    def is_outdated(self) -> bool:
        """Whether, since `lend`, a number, a buffer or the size of a container has changed."""
        buffers = self._buffer_tables
        return any(
            table.get(name) is not old
            and (
                id(table) in buffers or (type(old) in (int, float, bool) and table.get(name) != old)
            )
            for table, saved in self._tables
            for name, old in saved.items()
        ) or any(type(old) is list and len(t[name]) != len(old) for t, name, old in self._mutable)

    def lend(self, tensors: bool = True) -> None:
        """Restore, with copies of what can change in place: autograd may hold the originals."""
        self.restore()
        for table, name, value in self._mutable:
            if tensors or not isinstance(value, Tensor):
                table[name] = value.clone() if isinstance(value, Tensor) else value.copy()
        for module, _, buffers in self._scripted if tensors else ():
            for name, value in buffers.items():
                setattr(module, name, None if value is None else value.clone())


def _has_state(value: object) -> bool:
    """True for a module, and for a transform written as a plain class with `__call__`."""
    if isinstance(value, nn.Module):
        return not isinstance(value, torch.jit.ScriptModule)
    if not callable(value) or inspect.isclass(value) or not hasattr(value, "__dict__"):
        return False
    own_call = inspect.isfunction(type(value).__call__)
    return own_call and not type(value).__module__.startswith(("torch.", "lengthwise."))


def _is_mutable(value: object) -> bool:
    if isinstance(value, Tensor):
        return not (value.requires_grad or is_lazy(value))
    return type(value) in _CONTAINERS


def own_generators(owners: list[Any]) -> list[Any]:
    """The random generators among these objects and their attributes."""
    held = [value for each in owners if _has_state(each) for value in vars(each).values()]
    return [each for each in [*owners, *held] if type(each) in GENERATORS]


def borrow_generator(stack: ExitStack, source: Any) -> Callable[[int], object]:
    """Have `stack` restore a generator, or a device's own. Returns the function that seeds it."""
    if isinstance(source, torch.device) and source.type == "cuda":
        # Seeding it would also reset the dropout of cuDNN's recurrent layers, so swap its state.
        own = torch.cuda.default_generators[source.index]
        stack.callback(own.graphsafe_set_state, own.graphsafe_get_state())
        return lambda seed: own.graphsafe_set_state(torch.Generator(source).manual_seed(seed))
    if isinstance(source, torch.device):
        backend = torch.get_device_module(source)
        stack.callback(backend.set_rng_state, backend.get_rng_state(source), source)
        return lambda seed: backend.set_rng_state(
            torch.Generator(source).manual_seed(seed).get_state(), source
        )
    if isinstance(source, np.random.Generator):
        bits = source.bit_generator
        stack.callback(setattr, bits, "state", bits.state)
        return lambda seed: setattr(bits, "state", type(bits)(seed).state)
    if hasattr(source, "getstate"):
        stack.callback(source.setstate, source.getstate())
    else:
        stack.callback(source.set_state, source.get_state())
    return source.manual_seed if isinstance(source, torch.Generator) else source.seed
