"""The sampler: which batches this rank asks for, from where in which epoch."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch.distributed
from torch.utils.data import DistributedSampler, SequentialSampler

from lengthwise.data.planning import Plan, Planner


def report_first_version() -> None:
    logging.getLogger("lengthwise").warning(
        "The run keeps the batches that it began with, under an earlier lengthwise. In those, "
        "copies of an utterance may share a batch, and longest_first puts only the longest first."
    )


class BatchRequest(list[int]):
    """The corpus rows of one batch, with what a worker cannot know. Empty asks for a filler."""

    epoch: int = 0
    copies: list[int] | None = None
    shape: tuple[int, int] | None = None


@dataclass
class EpochProgress:
    """How the epoch under way is divided. It is the same on every rank.

    Attributes:
        earlier: For each earlier run in this epoch on another number of ranks, that number and
            the steps it took.
        first_step: The step at which the present ranks took over.
    """

    epoch: int = 0
    world_size: int = 1
    earlier: list[list[int]] = field(default_factory=list)
    first_step: int = 0

    def plan(self, planner: Planner) -> Plan:
        """What the present ranks have to do, from `first_step` on."""
        worlds = [*(world for world, _ in self.earlier), self.world_size]
        plan = planner.plan(self.epoch, worlds[0])
        for (_, steps), world in zip(self.earlier, worlds[1:], strict=True):
            plan = planner.rest(plan, steps, world)
        return plan


class Driver:
    """Tells a sampler its rank and place. This base serves a plain loop; see also `resuming`."""

    given_ranks: tuple[int, int] | None = None
    # Whether the data module has chosen the plan's version, from its own stored state.
    is_resumed = False

    def ranks(self) -> tuple[int, int]:
        """This rank, and the number of ranks."""
        if self.given_ranks is not None:
            return self.given_ranks
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return 0, 1

    def position(self, sampler: "PlanSampler") -> tuple[EpochProgress, int] | None:
        """The epoch and the steps taken in it, if the driver keeps count for this sampler."""
        return None

    def stored_state(self, loader: object) -> Mapping[str, int] | None:
        """The loader's state in a checkpoint, while its run is being set up to go on."""
        return None


# Lightning leaves a DistributedSampler alone, and would wrap or refuse anything else.
class PlanSampler(DistributedSampler):
    """Yields a list of corpus rows for each of this rank's batches."""

    def __init__(self, planner: Planner, driver: Driver) -> None:
        # The parent's constructor would need a process group.
        self.planner = self._newest = planner
        self.driver = driver
        self.is_epoch_set = False
        self.go_to(0, 0)

    def go_to(self, epoch: int, step: int) -> None:
        """Choose where the next pass starts."""
        self.epoch, self.step = epoch, step
        self.reached = epoch, step
        self._chosen: tuple[int, int] | None = epoch, step
        self._shift = 0

    def keep_version(self, version: int) -> None:
        """Plan by the rules under which a stored place was reached."""
        if not self.driver.is_resumed and version != self.planner.version:
            self.planner = self._newest.first_version() if version == 1 else self._newest
            if self.planner is not self._newest and self.driver.ranks()[0] == 0:
                report_first_version()

    def set_epoch(self, epoch: int) -> None:
        if epoch + self._shift != self.epoch:
            self.epoch, self.step = self.reached = epoch + self._shift, 0
        self.is_epoch_set = True

    def start_pass(self) -> tuple[int, int]:
        """The epoch and the step of the pass that begins."""
        # Fabric numbers its passes from 0 in every run, so they count on from the chosen place.
        if self._chosen is not None and self.epoch < self._chosen[0]:
            self._shift = self._chosen[0] - self.epoch
            self.epoch, self.step = self.reached = self._chosen
        self._chosen = None
        return self.epoch, self.step

    def deliver(self, epoch: int, steps: int, is_alone: bool) -> None:
        """Note that a pass has handed out so many of an epoch's batches."""
        place = epoch, steps
        # Now and not when the pass ends: `islice` and `zip` never ask past the last batch.
        if steps >= len(self):
            place = epoch + 1, 0
            if epoch == self.epoch:
                self.epoch, self.step = epoch + (not self.is_epoch_set), 0
        self.reached = place if is_alone else max(place, self.reached)

    def __len__(self) -> int:
        return self.planner.steps(self.driver.ranks()[1])

    def _position(self, world_size: int) -> tuple[EpochProgress, int]:
        return self.driver.position(self) or (EpochProgress(self.epoch, world_size), self.step)

    def __iter__(self) -> Iterator[BatchRequest]:
        rank, world_size = self.driver.ranks()
        progress, taken = self._position(world_size)
        plan = progress.plan(self.planner)
        for step in range(max(taken - progress.first_step, 0), plan.steps):
            request = BatchRequest(plan.rows(step, rank).tolist())
            request.epoch, request.shape = plan.epoch, plan.shape(step, rank)
            if (copies := plan.copies(step, rank)).any():
                request.copies = copies.tolist()
            yield request


# For `overfit_batches`, Lightning swaps out every sampler but a SequentialSampler.
class FrozenPlanSampler(PlanSampler, SequentialSampler):  # type: ignore[misc]
    """Gives every epoch the batches and the random draws of the first."""

    def _position(self, world_size: int) -> tuple[EpochProgress, int]:
        return EpochProgress(0, world_size), super()._position(world_size)[1]
