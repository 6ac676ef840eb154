"""Many runs of one module, each from the same state, that leave no trace."""

import random
from collections.abc import Callable, Container
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lengthwise.probing import hooks, ranks
from lengthwise.probing.call import HALVES
from lengthwise.probing.determinism import FixedDraws
from lengthwise.probing.observers import Observer, unobserved
from lengthwise.probing.reachable import reachable
from lengthwise.probing.state import Snapshot, borrow_generator, own_generators
from lengthwise.probing.threads import borrowing, in_sandbox, uncompiled
from lengthwise.torch_private import buffer_table, parameter_table

# Codebooks and running statistics are sometimes frozen parameters that `forward` updates.
_LARGEST_FROZEN_STATE = 2**18


class Sandbox:
    """Here a stage runs without gradients, compilation, TF32, logging, watching hooks or ranks.

    Afterwards its buffers, attributes, modes and hooks, and the random state, are as before.

    Args:
        stage: A module or function.
        device: Where its input is.
        all_ranks: Whether every rank is here, so that sharded weights can be gathered. Otherwise
            they are filled out with copies of this rank's shard.
        sees_peers: Whether the stage takes its path for several ranks. What it gathers is then
            copies of this rank's part.

    Attributes:
        training: The modules that were in training mode.
        has_generators: Whether the stage has random generators of its own.
        is_outermost: False inside another sandbox.
    """

    def __init__(
        self, stage: object, device: torch.device, all_ranks: bool = False, sees_peers: bool = False
    ) -> None:
        self.stage, self.device = stage, device
        self._all_ranks, self._sees_peers = all_ranks, sees_peers

    def __enter__(self) -> "Sandbox":
        with ExitStack() as stack:
            self.is_outermost = not in_sandbox()
            if self.is_outermost:
                stack.enter_context(borrowing(self.stage))
            for context in (unobserved(), torch.inference_mode(False), torch.no_grad()):
                stack.enter_context(context)
            self._owners = reachable(self.stage)
            self.modules = [each for each in self._owners if isinstance(each, nn.Module)]
            self.training = {module for module in self.modules if module.training}
            self._gates = hooks.install_gates(stack, self.modules)
            stack.callback(Snapshot(self._owners).restore)
            if self.is_outermost:
                self._isolate(stack)
            if not self._sees_peers:
                stack.enter_context(ranks.hidden_peers())
            generators = own_generators(self._owners)
            self.has_generators = bool(generators)
            devices = {p.device for m in self.modules for p in m.parameters(recurse=False)}
            generators += [d for d in devices | {self.device} if d.type not in ("cpu", "meta")]
            generators += [random, np.random, torch.default_generator]
            self._seeders = [borrow_generator(stack, each) for each in generators]
            self.keep_state()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.close()

    def _isolate(self, stack: ExitStack) -> None:
        stack.enter_context(uncompiled())
        if self.device.type == "cuda":
            _switch_off_tf32(stack)
        # Autocast would hand the real pass the weights that it cast here, which have no gradient.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if self._all_ranks:
            ranks.gather_weights(self.modules)
        stack.enter_context(ranks.without_ranks())
        if not self._all_ranks:
            ranks.gather_weights(self.modules)
        self._swap_weights(_copy_if_frozen)
        for module in self.modules:
            if isinstance(module, nn.RNNBase):  # cuDNN's dropout has a state that cannot be saved
                module.dropout = 0.0
            if hasattr(type(module), "log_dict"):  # a LightningModule
                vars(module).update(dict.fromkeys(("log", "log_dict", "print"), do_nothing))

    def _swap_weights(self, change: Callable[[Tensor], Tensor]) -> None:
        swapped: dict[int, Any] = {}
        for module in self.modules:
            table = {} if isinstance(module, torch.jit.ScriptModule) else parameter_table(module)
            old = {name: w for name, w in table.items() if w is not None and not is_lazy(w)}
            new = {name: change(weight) for name, weight in old.items()}
            # cuDNN would move a recurrent layer's remaining weights to lie beside the new ones.
            whole = isinstance(module, nn.RNNBase) and any(new[n] is not old[n] for n in old)
            for name, weight in old.items():
                if whole or new[name] is not weight:
                    values = weight.clone() if new[name] is weight else new[name]
                    copy = nn.Parameter(values, weight.requires_grad)
                    table[name] = swapped.setdefault(id(weight), copy)

    def swap_weights(self, change: Callable[[Tensor], Tensor]) -> None:
        """From now on, run with `change(weight)` in place of each weight."""
        self._start.restore()
        self._swap_weights(change)
        self.keep_state()

    def convert(self, change: Callable[[Tensor], Tensor]) -> None:
        """From now on, run with `change` made to the weights and the buffers."""
        self.swap_weights(change)
        for module in self.modules:
            if isinstance(table := buffer_table(module), dict):
                table.update({k: change(each) for k, each in table.items() if each is not None})
        self.keep_state()

    def has_wide_weights(self) -> bool:
        """Whether there are weights, and the first is wider than 16 bits."""
        weights = (w for m in self.modules for w in m.parameters(False) if w.is_floating_point())
        return next((weight.dtype not in HALVES for weight in weights), False)

    def keep_state(self) -> None:
        """Make the present state the one that every run starts from."""
        self._start = Snapshot(self._owners)

    def judge_hooks(self, call: Callable[[], Any], again: bool = False) -> set[int]:
        """The hooks that are part of the model, found by making `call`. The others fall silent."""
        hooks.judge_hooks(self._gates, lambda: self.run(call, FixedDraws(), training=True), again)
        return {gate.key[0] for gate in self._gates if gate.verdict}

    def run(
        self,
        call: Callable[[], Any],
        *observers: Observer,
        training: bool | Container[nn.Module] = False,
        seed: int = 0,
    ) -> Any:
        """Make a call in eval mode, in the owner's modes, or with just these modules training."""
        self._start.lend()
        chosen = (self.training if training else ()) if isinstance(training, bool) else training
        for module in self.modules:
            # Not `train()`: some modules override it to change their weights.
            if module.training != (module in chosen):
                module.training = module in chosen
        for set_seed in self._seeders:
            set_seed(seed)
        with ExitStack() as stack:
            for observer in observers:
                stack.enter_context(observer.watching())
            return call()


def _switch_off_tf32(stack: ExitStack) -> None:
    """TF32 rounds a batch and an utterance differently, by enough to hide a leak."""
    backends: Any = torch.backends
    switches = [
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
    ]
    for switch in switches:
        stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    # torch has an older set of switches too, and raises on reading one that disagrees.
    with suppress(RuntimeError):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        backends.cudnn.allow_tf32 = False
    for switch in switches:
        switch.fp32_precision = "ieee"


def _copy_if_frozen(weight: Tensor) -> Tensor:
    is_state = not weight.requires_grad and weight.numel() <= _LARGEST_FROZEN_STATE
    return weight.clone() if is_state else weight


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None
