"""Running a module on the side, so that the user's program cannot tell."""

import copy
import functools
import inspect
import logging
import random
import sys
import warnings
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.parameter import is_lazy

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_CLOSURE_DEPTH = 3
# Codebooks and running statistics are sometimes frozen parameters that `forward` updates.
_LARGEST_FROZEN_STATE = 2**18


@contextmanager
def untraced(stage: object, device: torch.device | None = None) -> Iterator[None]:
    """Here `stage` runs without gradients, users' hooks, compilation, logging or other ranks.

    Afterwards its buffers, attributes, modes and hooks, and the random state (that of `device`
    too), are as before. Hooks registered inside the block fire there and are then gone.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Autocast would hand the real pass the weights that it cast here, which have no gradient.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        # SyncBatchNorm and most hand-written reductions ask this before they communicate.
        if dist.is_available() and dist.is_initialized():
            stack.callback(setattr, dist, "is_initialized", dist.is_initialized)
            dist.is_initialized = lambda: False
        reachable = _reachable(stage)
        modules = [each for each in reachable if isinstance(each, nn.Module)]
        devices = {p.device for module in modules for p in module.parameters(recurse=False)}
        _keep_random_state(stack, devices | {device or torch.device("cpu")})
        for table in _HOOK_TABLES:
            hooks = getattr(torch_module, f"_global{table}")
            stack.callback(_refill, hooks, dict(hooks))
            hooks.clear()
        for each in reachable:
            _protect(stack, each)
        yield


def modules_within(stage: object) -> list[nn.Module]:
    """Every module that a module holds, or that a function refers to."""
    return [each for each in _reachable(stage) if isinstance(each, nn.Module)]


def _reachable(stage: object) -> list[Any]:
    found: dict[int, Any] = {}

    def visit(value: object, depth: int) -> None:
        if isinstance(value, nn.Module):
            fresh = [module for module in value.modules() if id(module) not in found]
            found.update((id(module), module) for module in fresh)
            referred = [
                held for module in fresh for held in vars(module).values() if callable(held)
            ]
        else:
            found[id(value)] = value
            referred = _referred_to(value)
        for held in referred if depth else ():
            visit(held, depth - 1)

    visit(stage, _CLOSURE_DEPTH)
    return list(found.values())


def _referred_to(function: object) -> list[Any]:
    if isinstance(function, functools.partial):
        return [function.func, *function.args, *function.keywords.values()]
    if inspect.ismethod(function) or inspect.isbuiltin(function):
        return [function.__self__]
    if inspect.isfunction(function):
        try:
            names = inspect.getclosurevars(function)
        except ValueError:  # a cell that is not filled yet
            return []
        return [*names.nonlocals.values(), *names.globals.values(), *(function.__defaults__ or ())]
    if callable(function) and not inspect.isclass(function):
        return list(getattr(function, "__dict__", {}).values())
    return []


def _keep_random_state(stack: ExitStack, devices: set[torch.device]) -> None:
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    for device in devices:
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)


def _protect(stack: ExitStack, value: Any) -> None:
    if isinstance(value, nn.Module):
        _lend_scratch_state(stack, value)
    elif isinstance(value, torch.Generator | np.random.RandomState):
        stack.callback(value.set_state, value.get_state())  # type: ignore[arg-type]
    elif isinstance(value, np.random.Generator):
        stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif type(value) is random.Random:
        stack.callback(value.setstate, value.getstate())
    elif _is_users_callable(value):
        _lend_scratch_attributes(stack, value)


def _is_users_callable(value: object) -> bool:
    """A transform written as a plain class with `__call__`."""
    if not callable(value) or inspect.isclass(value) or not hasattr(value, "__dict__"):
        return False
    own_call = inspect.isfunction(type(value).__call__)
    return own_call and not type(value).__module__.startswith(("torch.", "lengthwise."))


def _lend_scratch_attributes(stack: ExitStack, owner: object) -> None:
    state = vars(owner)
    stack.callback(_refill, state, dict(state))
    state.update({name: _scratch(value) for name, value in state.items()})


def _lend_scratch_state(stack: ExitStack, module: nn.Module) -> None:
    # Swapping in copies, where writing back would do, spares the tensors that autograd has saved.
    if isinstance(module, torch.jit.ScriptModule):
        stack.callback(setattr, module, "training", module.training)
        for name, buffer in list(module.named_buffers(recurse=False)):
            stack.callback(setattr, module, name, buffer)
            setattr(module, name, _scratch(buffer))
        return
    _lend_scratch_attributes(stack, module)
    state = vars(module)
    module._buffers.update({name: _scratch(value) for name, value in module._buffers.items()})
    if hasattr(type(module), "log_dict"):  # a LightningModule
        state.update(log=_do_nothing, log_dict=_do_nothing, print=_do_nothing)
    for weight in module._parameters.values():
        if weight is None or weight.requires_grad or is_lazy(weight):
            continue
        if weight.numel() <= _LARGEST_FROZEN_STATE:
            stack.callback(setattr, weight, "data", weight.data)
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.clone()
    for table in _HOOK_TABLES:
        _refill(state[table], {key: hook for key, hook in state[table].items() if _is_torchs(hook)})


def _scratch(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if value.requires_grad or is_lazy(value) else value.clone()
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if isinstance(value, _GENERATORS):
        return copy.deepcopy(value)
    return value.copy() if type(value) in (dict, OrderedDict, list, set, deque) else value


def _is_torchs(hook: object) -> bool:
    """Weight norm, spectral norm and pruning compute a layer's weight in a hook."""
    return type(hook).__module__.startswith("torch.nn.utils")


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _refill(table: dict[Any, Any], content: dict[Any, Any]) -> None:
    table.clear()
    table.update(content)
