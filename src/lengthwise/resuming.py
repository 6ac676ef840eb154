"""Following a Lightning `Trainer`, and going on from its checkpoints.

The step comes from the trainer's own count. A count kept here would be wrong after an exception
inside a step, and workers run ahead of both.
"""

import logging
import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from lengthwise.data.loading.sampler import Driver, EpochProgress, PlanSampler
from lengthwise.data.planning import Planner
from lengthwise.lightning_private import (
    batches_taken,
    is_restarting,
    loaded_checkpoint,
    stored_batch_counter,
    stored_loader_state,
)
from lengthwise.torch_private import pytree


class UnattachedDriver(Driver):
    """A plain loop, or a trainer that was handed a loader and not its data module."""

    def stored_state(self, loader: object) -> Mapping[str, int] | None:
        """Fetched early, since Lightning asks for the length before it loads this state."""
        return stored_loader_state(loader)


class TrainerDriver(UnattachedDriver):
    """Takes ranks and position from a trainer while it runs, and is a plain loop otherwise."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._progress = EpochProgress()

    @property
    def is_fitting(self) -> bool:
        state = self.trainer.state
        return state.fn == "fit" and state.status == "running"

    def ranks(self) -> tuple[int, int]:
        if self.trainer.state.status != "running":
            return super().ranks()
        # Not `global_rank`: devices that share one copy of a model need the same batches.
        given = self.trainer.distributed_sampler_kwargs or {}
        return given.get("rank", 0), given.get("num_replicas", 1)

    def position(self, sampler: PlanSampler) -> tuple[EpochProgress, int] | None:
        trainer = self.trainer
        loaders = pytree.tree_leaves(trainer.train_dataloader) if self.is_fitting else []
        if not any(getattr(loader, "sampler", None) is sampler for loader in loaders):
            return None
        if self._progress.epoch != trainer.current_epoch or not self._progress.earlier:
            self._progress = EpochProgress(trainer.current_epoch, self.ranks()[1])
        taken = batches_taken(trainer)
        # With `max_steps`, Lightning resumes inside an epoch that is over and asks for a batch.
        if is_restarting(trainer) and taken >= trainer.num_training_batches:
            return self._progress, len(sampler)
        # Beside a longer loader, Lightning starts this one again within the epoch.
        return self._progress, taken % len(sampler)

    def state_dict(self) -> dict[str, Any] | None:
        """The division of the epoch under way, and its length. None outside training."""
        steps = self.trainer.num_training_batches
        if not 0 < steps < math.inf:
            return None
        return asdict(self._progress) | {"steps": int(steps)}

    def resume(self, stored: Mapping[str, Any], changed: list[str], planner: Planner) -> None:
        """Go on from a checkpoint that the trainer has loaded, but whose loops it has not.

        Lightning ends an epoch when its count of batches reaches the loader's length. Where the
        batches left are not those that the count implies, the count is moved to fit them.
        `changed` names what differs in the training data since then.
        """
        progress = EpochProgress(**{key: value for key, value in stored.items() if key != "steps"})
        world_size = self.ranks()[1]
        self._progress, self.is_resumed = progress, True
        counter = stored_batch_counter(self.trainer)
        if counter is None or (not changed and world_size == progress.world_size):
            return
        taken, steps = counter["processed"], self._limited(planner.steps(world_size))
        is_over = taken >= stored["steps"]
        if changed:
            fate = "The next epoch uses" if is_over else "The interrupted epoch starts again with"
            warnings.warn(
                f"The training data changed since the checkpoint was saved, in its "
                f"{' and '.join(changed)}, so the batches cannot be the same. {fate} the new ones.",
                stacklevel=2,
            )
        self._progress = EpochProgress(progress.epoch, world_size)
        if not is_over and not changed and taken > 0:
            earlier = [*progress.earlier, [progress.world_size, taken - progress.first_step]]
            self._progress.earlier = earlier
            due = math.ceil((stored["steps"] - taken) * progress.world_size / world_size)
            self._progress.first_step = steps - min(self._progress.plan(planner).steps, due, steps)
            if self.trainer.is_global_zero:
                logging.getLogger("lengthwise").warning(
                    f"The number of ranks went from {progress.world_size} to {world_size}. What "
                    f"is left of epoch {progress.epoch} is shared out again, from batch "
                    f"{self._progress.first_step} of {steps}."
                )
        for name in counter:
            counter[name] += (steps if is_over else self._progress.first_step) - taken

    def stored_option(self, name: str) -> Any:
        """An argument of the data module in the checkpoint that is being loaded, or None."""
        return loaded_checkpoint(self.trainer).get("datamodule_hyper_parameters", {}).get(name)

    def _limited(self, steps: int) -> int:
        limit = self.trainer.limit_train_batches
        return min(steps, limit) if isinstance(limit, int) else int(steps * limit)
