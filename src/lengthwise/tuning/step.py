"""Running the real training step on trial, so that the run that follows cannot tell."""

import copy
import gc
import random
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from numbers import Real
from typing import Any

import numpy as np
import torch
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.optim import Optimizer

from lengthwise.data.loading.sampler import BatchRequest
from lengthwise.lightning_private import (
    call_hook,
    configure_optimizers,
    is_a,
    prepare_batch,
    request_train_loaders,
    run_optimization,
    running_hook,
    set_train_loaders,
    use_scratch_records,
)
from lengthwise.probing.determinism import DRAWS, FixedDraws, host_random_state
from lengthwise.probing.sandbox import Sandbox, do_nothing
from lengthwise.tuning.held_state import keep_attributes, keep_held_state
from lengthwise.tuning.memory import is_out_of_memory, reserve
from lengthwise.tuning.trials import TrialSampler

# The only callback that changes what a step computes. By name, as callbacks import this package.
_SEAL = ("lengthwise.callbacks.seal", "Seal")
_CALLBACK_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
# What transformers, torchaudio, fairseq, ESPnet and SpeechBrain call the chance to skip a layer.
_LAYER_DROP = re.compile("layer_?drop|stochastic_depth")


class _ScratchLogger(DummyLogger):
    """Logs nothing, and offers a folder that is thrown away."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    @property
    def save_dir(self) -> str:
        return self._folder

    log_dir = save_dir


class _ExtremeDraws(FixedDraws):
    """Leaves dropout as it is, since its masks take memory."""

    def on_function(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if "dropout" in name or "attention" in name:
            return function(*args, **kwargs)
        return super().on_function(name, function, args, kwargs)


def _swap(stack: ExitStack, owner: Any, **values: Any) -> None:
    """Set attributes until the stack closes."""
    for name, value in values.items():
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


@contextmanager
def trial_step(trainer: Any, sampler: TrialSampler) -> Iterator["TrialStep"]:
    """Here no collective leaves the process, so a rank that runs out of memory hangs no other."""
    with ExitStack() as stack:
        stack.callback(_release, trainer.strategy.root_device)
        yield TrialStep(stack, trainer, sampler)


class TrialStep:
    """Forward, backward and the optimiser's step, by Lightning's own loops and precision plugin.

    The weights are stand-ins on the same memory, so the real ones get no gradient and DDP's hooks
    see nothing. Their values are put back from a copy on the host. `stack` undoes everything.
    """

    def __init__(self, stack: ExitStack, trainer: Any, sampler: TrialSampler) -> None:
        self._trainer, self._sampler, self._stack = trainer, sampler, stack
        self._model, self._has_state = trainer.lightning_module, False
        self._device, self._has_passed = trainer.strategy.root_device, False
        hooks = ["on_train_start", "on_train_epoch_start"]
        if running_hook(self._model) in ("configure_optimizers", "on_fit_start"):
            hooks.insert(0, "on_fit_start")
        # Frees the copies even if the caller keeps this object.
        stack.callback(vars(self).clear)
        real = dict(self._model.named_parameters())
        for weight in real.values():
            _swap(stack, weight, grad=None, requires_grad=weight.requires_grad)
        silent = [callback for callback in trainer.callbacks if not _is_seal(callback)]
        data = [] if trainer.datamodule is None else [trainer.datamodule]
        keep_held_state(stack, self._model, [*data, *silent])
        # Silenced and not removed, since the model may look for them in the trainer.
        for callback in silent:
            vars(callback).update(dict.fromkeys(_CALLBACK_HOOKS, do_nothing))
        box = stack.enter_context(Sandbox(self._model, self._device, sees_peers=True))
        box.swap_weights(lambda w: w.detach() if type(w) is nn.Parameter else w)
        box.run(lambda: None, training=True)
        self._stand_ins = {real[name]: new for name, new in self._model.named_parameters()}
        self._values = {w: w.detach().to("cpu", copy=True) for w in self._stand_ins.values()}
        stack.callback(self._restore_values)
        for old, new in self._stand_ins.items():
            stack.callback(setattr, new, "grad", None)
            vars(new).update(vars(old))
        self._keep_every_layer(box.modules)
        self._isolate_trainer()
        self._make_optimizers(box.modules)

        stack.enter_context(torch.enable_grad())
        for hook in hooks:
            call_hook(self._trainer, hook)
        self._trained = {weight: weight.requires_grad for weight in self._values}
        self._with_state = {optimizer: set(optimizer.state) for optimizer in trainer.optimizers}
        self._reserved = reserve(self._device)

    def _keep_every_layer(self, modules: list[nn.Module]) -> None:
        configs = [vars(module)["config"] for module in modules if "config" in vars(module)]
        for owner in [*modules, *configs]:
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                if type(value) is float and _LAYER_DROP.search(name):
                    self._stack.callback(vars(owner).__setitem__, name, value)
                    vars(owner)[name] = 0.0

    def _isolate_trainer(self) -> None:
        trainer, stack = self._trainer, self._stack
        # The model's hooks may change the accumulation, or the number of epochs or steps.
        for owner in (trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop):
            keep_attributes(stack, owner)
        logger = _ScratchLogger(stack.enter_context(tempfile.TemporaryDirectory()))
        trainer.loggers = [logger] if trainer.loggers else []
        trainer.profiler, trainer.should_stop = PassThroughProfiler(), False
        trainer.save_checkpoint = do_nothing
        use_scratch_records(stack, trainer)
        vars(self._model)["log"] = self._log
        vars(self._model).pop("log_dict", None)  # Lightning's own calls `log`.
        _swap(stack, trainer.state, stage=type(trainer.state.stage).TRAINING)
        _swap(stack, trainer.strategy, model=self._model)
        if getattr(trainer.precision_plugin, "scaler", None) is not None:
            # A real one skips the optimiser while gradients overflow, and so would hide its state.
            _swap(stack, trainer.precision_plugin, scaler=torch.GradScaler(enabled=False))
        # By the user's own hook, which may wrap our loader or put others beside it.
        loaders = request_train_loaders(trainer)
        is_combined = is_a(loaders, "CombinedLoader")
        self._loaders = loaders if is_combined else CombinedLoader(loaders, "max_size_cycle")
        stack.callback(self._loaders.reset)
        set_train_loaders(trainer, self._loaders, len(self._sampler))

    def _log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Keep a value where the model may read it back, and no logger gets it."""
        if isinstance(value, torch.Tensor | Real):
            self._trainer.callback_metrics[name] = torch.as_tensor(value).detach()

    def _make_optimizers(self, modules: list[nn.Module]) -> None:
        """Call `configure_optimizers`, which may hand out objects that the real run gets too."""
        held = [value for module in modules for value in vars(module).values()]
        for each in [*self._trainer.optimizers, *held]:
            if isinstance(each, Optimizer):
                self._borrow(each)
        optimizers, schedules = configure_optimizers(self._model)
        for each in [*optimizers, *(schedule.scheduler for schedule in schedules)]:
            self._borrow(each)
        strategy = self._trainer.strategy
        _swap(self._stack, strategy, optimizers=optimizers, lr_scheduler_configs=schedules)

    def _borrow(self, owner: Any) -> None:
        keep_attributes(self._stack, owner)
        attributes = vars(owner)
        attributes.update({k: copy.copy(v) for k, v in attributes.items() if type(v) is list})
        if isinstance(owner, Optimizer):
            owner.param_groups = [
                {name: v.clone() if torch.is_tensor(v) else v for name, v in group.items()}
                | {"params": [self._stand_ins.get(each, each) for each in group["params"]]}
                for group in owner.param_groups
            ]
            # Some, such as Adagrad, make their state when they are built.
            states = {self._stand_ins.get(w, w): copy.deepcopy(s) for w, s in owner.state.items()}
            owner.state = defaultdict(dict, states)

    @torch.no_grad()
    def _restore_values(self) -> None:
        for weight, values in self._values.items():
            weight.copy_(values)

    def survives(self, request: BatchRequest) -> bool | None:
        """Whether the memory is enough for a step on these rows. None if it gave no loss."""
        self._sampler.requests = [request]
        try:
            if self._run():
                self._run_at_extremes(len(request))
                self._has_passed = True
                return True
            verdict = None
        except Exception as error:
            if not is_out_of_memory(error, self._has_passed):
                raise
            verdict = False
        # Memory may have run out halfway through making a weight's state.
        for optimizer, at_first in () if self._has_state else self._with_state.items():
            for weight in optimizer.state.keys() - at_first:
                del optimizer.state[weight]
        _release(self._device)
        return verdict

    def _run(self) -> bool:
        self._restore_values()
        for weight, is_trained in self._trained.items():  # An error may have cut a toggle short.
            weight.requires_grad = is_trained
        if not self._has_state:
            self._step(0)
            self._complete_state()
            self._has_state = True
        # Manual optimisation often alternates between optimisers, so it gets two batches. Under
        # accumulation, batch 1 needs more than batch 0: the earlier gradients are still there.
        is_accumulating = self._trainer.accumulate_grad_batches > 1
        indices = [int(is_accumulating)] if self._model.automatic_optimization else [0, 1]
        return all(map(self._step, indices))

    def _run_at_extremes(self, rows: int) -> None:
        """Augmentation inside the model, such as a random tempo, may lengthen a batch."""
        for quantile, seed in DRAWS[:2]:
            random.seed(seed)
            np.random.seed(seed)
            before, observer = host_random_state(), _ExtremeDraws(quantile, rows)
            try:
                with observer.watching():
                    self._run()
            except Exception as error:
                # No real step draws like this, so only its need of memory counts.
                if is_out_of_memory(error, smaller_passed=True):
                    raise
            if not observer.draws and before == host_random_state():
                return

    def _step(self, index: int) -> bool:
        """False if there was no loss, which is how a step that catches the error skips a batch."""
        batch = prepare_batch(self._trainer, next(iter(self._loaders))[0])
        call_hook(self._trainer, "on_train_batch_start", batch, index)
        try:
            outputs = run_optimization(self._trainer, batch, index)
        except Exception:
            self._abandon(batch, index)
            raise
        if not outputs and self._model.automatic_optimization:
            self._abandon(batch, index)
            return False
        call_hook(self._trainer, "on_train_batch_end", outputs, batch, index)
        return True

    def _abandon(self, batch: Any, index: int) -> None:
        """Let the model free what a failed step left, which would count against the next."""
        with suppress(Exception):
            call_hook(self._trainer, "on_train_batch_end", {"loss": torch.zeros(())}, batch, index)

    def _complete_state(self) -> None:
        """Give optimiser state to the weights that the first step passed over."""
        for optimizer in self._trainer.optimizers:
            weights = [w for group in optimizer.param_groups for w in group["params"]]
            lacking = [w for w in weights if w.requires_grad and not optimizer.state.get(w)]
            if lacking and not isinstance(optimizer, torch.optim.SparseAdam):
                for weight in (each for each in lacking if each.grad is None):
                    weight.grad = torch.zeros_like(weight)
                optimizer.step(lambda: torch.zeros(()))


def _is_seal(callback: object) -> bool:
    return _SEAL in [(base.__module__, base.__name__) for base in type(callback).__mro__]


def _release(device: torch.device) -> None:
    if device.type != "cpu":
        gc.collect()
        getattr(torch.get_device_module(device), "empty_cache", lambda: None)()
