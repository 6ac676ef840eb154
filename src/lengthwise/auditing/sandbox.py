"""Many runs of one module, each from the same state, that its owner cannot notice."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lengthwise.errors import ConfigError
from lengthwise.tracking.isolation import modules_within, untraced

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_MODULE_OWN = frozenset(vars(nn.Module()))


class Sandbox:
    """Puts modules back as they were before each run."""

    def __init__(self, modules: list[nn.Module], device: torch.device) -> None:
        self.device = device
        self.modes = [(module, module.training) for module in modules]
        self.is_training = any(mode for _, mode in self.modes)
        self.keep_state()

    def keep_state(self) -> None:
        """Make the present state the one that every run starts from."""
        modules = [module for module, _ in self.modes]
        plain = [module for module in modules if not isinstance(module, torch.jit.ScriptModule)]
        tables = [vars(module) for module in plain] + [m._buffers for m in plain if m._buffers]
        self._tables = [(table, dict(table)) for table in tables]
        self._mutable = [
            (table, name, value)
            for table in tables
            for name, value in table.items()
            if name not in _MODULE_OWN and _is_state(value)
        ]
        self.has_generators = any(isinstance(value, _GENERATORS) for *_, value in self._mutable)

    def reset(self, training: bool, seed: int) -> None:
        """Restore the state, seed every generator, and go to eval mode or the owner's modes."""
        for table, saved in self._tables:
            table.clear()
            table.update(saved)
        for table, name, value in self._mutable:
            table[name] = _fresh(value, seed)
        # Not `train()`: some modules override it to change their weights.
        for module, mode in self.modes:
            if module.training != (mode and training):
                module.training = mode and training
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)


@contextmanager
def sandboxed(stage: object, device: torch.device) -> Iterator[Sandbox]:
    """`untraced`, with a way back to the same state between runs."""
    modules = modules_within(stage)
    if any(nn.parameter.is_lazy(weight) for m in modules for weight in m.parameters(recurse=False)):
        raise ConfigError("The module has lazy parameters. Run it once, then audit it.")
    with torch.inference_mode(False), untraced(stage, device):
        yield Sandbox(modules, device)


def host_random_state() -> tuple[Any, ...]:
    """Changes whenever Python's or NumPy's global generator is drawn from."""
    numpy_state: Any = np.random.get_state()
    return random.getstate()[1][-2:], int(numpy_state[1][0]), numpy_state[2]


def _is_state(value: object) -> bool:
    if isinstance(value, Tensor):
        return not value.requires_grad
    return type(value) is list or isinstance(value, _GENERATORS)


def _fresh(value: Any, seed: int) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).manual_seed(seed)
    if isinstance(value, np.random.Generator):
        return np.random.default_rng(seed)
    return list(value) if isinstance(value, list) else type(value)(seed)
