"""Every use of a private name of Lightning, and of its loops' layout.

Any release of theirs may move one. `tests/test_private_names.py` notices, and says what to do.
Classes are told by name, since `pytorch_lightning` has a copy of each. Nothing here imports
Lightning until it is called.
"""

import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from types import FrameType
from typing import Any

# Strategies under which no rank holds the whole model.
SHARDING_STRATEGIES = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")


def is_a(value: object, *names: str) -> bool:
    """`isinstance`, by the names of classes."""
    return any(base.__name__ in names for base in type(value).__mro__)


def _calls_of(function: str) -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == function)


# What the trainer is doing


def datamodule_of(model: Any) -> Any:
    """The data module of the model's trainer. None without either, where `model.trainer` raises."""
    return getattr(model._trainer, "datamodule", None)


def running_hook(model: Any) -> str | None:
    """The name of the model's hook that the trainer is calling."""
    return model._current_fx_name


def is_trainer_asking_for_loader() -> bool:
    """Whether the trainer itself, and not a user's code, has called a `*_dataloader` hook."""
    return any(_calls_of("_request_dataloader"))


def is_logging_step(trainer: Any) -> bool:
    """Whether the loggers are written to in this step."""
    return trainer._logger_connector.should_update_logs


def batches_taken(trainer: Any) -> int:
    """How many batches of this epoch the training loop has fetched."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def is_restarting(trainer: Any) -> bool:
    """Whether the training loop has loaded a checkpoint and not yet gone on from it."""
    return trainer.fit_loop.epoch_loop.restarting


# The checkpoint that is being loaded


def loaded_checkpoint(trainer: Any) -> dict[str, Any]:
    """The checkpoint from which the trainer is restoring itself; empty at any other time."""
    return trainer._checkpoint_connector._loaded_checkpoint


def stored_batch_counter(trainer: Any) -> dict[str, int] | None:
    """That checkpoint's counts of the epoch's batches. The loop will load a change made here."""
    loops = loaded_checkpoint(trainer).get("loops")
    return loops and loops["fit_loop"]["epoch_loop.batch_progress"]["current"]


def stored_loader_state(loader: object) -> Mapping[str, int] | None:
    """The state that a training loop, which is now setting up its data, has for this loader."""
    callers = (frame.f_locals.get("self") for frame in _calls_of("setup_data"))
    loop: Any = next((each for each in callers if is_a(each, "_FitLoop")), None)
    if loop is None or loop._combined_loader is None:
        return None
    # The loop has no state yet if `configure_optimizers` is asking.
    loops = loaded_checkpoint(loop.trainer).get("loops", {})
    waiting = loops.get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])
    states = loop._combined_loader_states_to_load or waiting
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
    return dict(zip(map(id, stateful), states, strict=False)).get(id(loader))


# Running a training step outside the loop


def call_hook(trainer: Any, hook: str, *args: Any) -> None:
    """Call a hook of the callbacks and then of the model, as the loop does."""
    from lightning.pytorch.trainer import call

    call._call_callback_hooks(trainer, hook, *args)
    call._call_lightning_module_hook(trainer, hook, *args)


def configure_optimizers(model: Any) -> tuple[list[Any], list[Any]]:
    """The optimisers and the schedulers' configs, whichever form the model's hook returns."""
    from lightning.pytorch.core.optimizer import _init_optimizers_and_lr_schedulers

    return _init_optimizers_and_lr_schedulers(model)


def request_train_loaders(trainer: Any) -> Any:
    """What the `train_dataloader` hook of the data module or the model returns."""
    return trainer.fit_loop._data_source.dataloader()


def set_train_loaders(trainer: Any, loaders: Any, batches: int) -> None:
    """Make a `CombinedLoader` of this length the one that `trainer.train_dataloader` shows."""
    trainer.fit_loop._combined_loader = loaders
    trainer.fit_loop.max_batches = batches


def use_scratch_records(stack: ExitStack, trainer: Any) -> None:
    """Until `stack` closes, logged metrics and optimiser wrappers go where they are thrown away."""
    connector, strategy = trainer._logger_connector, trainer.strategy
    for owner, name, scratch in (
        (connector, "_callback_metrics", dict(trainer.callback_metrics)),
        # Setting `optimizers` replaces these wrappers, which the model may have kept.
        (strategy, "_lightning_optimizers", list(strategy._lightning_optimizers)),
    ):
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, scratch)


def prepare_batch(trainer: Any, batch: Any) -> Any:
    """A loader's batch as `training_step` gets it: cast, and on the device."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def run_optimization(trainer: Any, batch: Any, index: int) -> Any:
    """Run `training_step` and the optimiser in a new loop, since the trainer's own counts steps."""
    loop = trainer.fit_loop.epoch_loop
    arguments = loop._build_kwargs(OrderedDict(), batch, index)
    if not trainer.lightning_module.automatic_optimization:
        return type(loop.manual_optimization)(trainer).run(arguments)
    return type(loop.automatic_optimization)(trainer).run(trainer.optimizers[0], index, arguments)


# LightningCLI


def stored_class_path(hyperparameters: Mapping[str, Any]) -> str | None:
    """The class that `LightningCLI` built from these hyperparameters."""
    return hyperparameters.get("_class_path")


def is_built_by_cli(model: Any) -> bool:
    return "_instantiator" in model.hparams


def forget_hyperparameter(model: Any, name: str) -> None:
    """Keep it out of checkpoints and logs."""
    model.hparams.pop(name, None)
    getattr(model, "_hparams_initial", {}).pop(name, None)


class CheckpointOptionsControl:
    """For a `LightningCLI` that acts around the step in which a checkpoint replaces options."""

    def _take_checkpoint_options(self, take: Callable[[], None]) -> None:
        take()

    def _parse_ckpt_path(self) -> None:
        self._take_checkpoint_options(super()._parse_ckpt_path)  # type: ignore[misc]
