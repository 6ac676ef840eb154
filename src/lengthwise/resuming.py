"""Following a Lightning `Trainer`, and going on from its checkpoints.

The step comes from the trainer's own count. A count kept here would be wrong after an exception
inside a step, and workers run ahead of both.
"""

import math
import traceback
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch.utils._pytree import tree_leaves

from lengthwise.data.loading.schedule import Driver, Progress, Schedule
from lengthwise.data.planning import Planner


class UnattachedDriver(Driver):
    """A plain loop, or a trainer that was handed a loader and not its data module."""

    def stored_state(self, loader: object) -> Mapping[str, int] | None:
        """Lightning hands this over too late for the length, and at an epoch's end not at all."""
        frames = (frame for frame, _ in traceback.walk_stack(None))
        callers = (f.f_locals.get("self") for f in frames if f.f_code.co_name == "setup_data")
        loop: Any = next((each for each in callers if type(each).__name__ == "_FitLoop"), None)
        if loop is None or loop._combined_loader is None:
            return None
        # The loop has no state yet if `configure_optimizers` is asking.
        loops = loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops", {})
        waiting = loops.get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])
        states = loop._combined_loader_states_to_load or waiting
        stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
        return dict(zip(map(id, stateful), states, strict=False)).get(id(loader))


class TrainerDriver(UnattachedDriver):
    """Takes ranks and position from a trainer while it runs, and is a plain loop otherwise."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._progress = Progress()

    @property
    def is_fitting(self) -> bool:
        state = self.trainer.state
        return state.fn == "fit" and state.status == "running"

    def ranks(self) -> tuple[int, int]:
        if self.trainer.state.status != "running":
            return super().ranks()
        # These count replicas, where several devices share one model.
        given = self.trainer.distributed_sampler_kwargs or {}
        return given.get("rank", 0), given.get("num_replicas", 1)

    def position(self, schedule: Schedule) -> tuple[Progress, int] | None:
        trainer = self.trainer
        loaders = tree_leaves(trainer.train_dataloader) if self.is_fitting else []
        if not any(getattr(loader, "sampler", None) is schedule for loader in loaders):
            return None
        if self._progress.epoch != trainer.current_epoch or not self._progress.earlier:
            self._progress = Progress(trainer.current_epoch, self.ranks()[1])
        loop = trainer.fit_loop.epoch_loop
        taken = loop.batch_progress.current.ready
        # With `max_steps`, Lightning resumes inside an epoch that is over and asks for a batch.
        if loop.restarting and taken >= trainer.num_training_batches:
            return self._progress, len(schedule)
        # Beside a longer loader, Lightning starts this one again within the epoch.
        return self._progress, taken % len(schedule)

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
        progress = Progress(**{key: value for key, value in stored.items() if key != "steps"})
        world_size = self.ranks()[1]
        self._progress, self.is_resumed = progress, True
        counter = self._stored_counter()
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
        self._progress = Progress(progress.epoch, world_size)
        if not is_over and not changed and taken > 0:
            earlier = [*progress.earlier, [progress.world_size, taken - progress.first_step]]
            self._progress.earlier = earlier
            due = math.ceil((stored["steps"] - taken) * progress.world_size / world_size)
            self._progress.first_step = steps - min(self._progress.plan(planner).steps, due, steps)
        for name in counter:
            counter[name] += (steps if is_over else self._progress.first_step) - taken

    def stored_option(self, name: str) -> Any:
        """An argument of the data module in the checkpoint that is being loaded, or None."""
        loaded = self.trainer._checkpoint_connector._loaded_checkpoint
        return loaded.get("datamodule_hyper_parameters", {}).get(name)

    def _stored_counter(self) -> dict[str, int] | None:
        loops = self.trainer._checkpoint_connector._loaded_checkpoint.get("loops")
        return loops and loops["fit_loop"]["epoch_loop.batch_progress"]["current"]

    def _limited(self, steps: int) -> int:
        limit = self.trainer.limit_train_batches
        return min(steps, limit) if isinstance(limit, int) else int(steps * limit)
