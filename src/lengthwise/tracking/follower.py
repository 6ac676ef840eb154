"""Following the counts through one stage of a `Chain`, batch after batch."""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.errors import LengthError
from lengthwise.probing.conventions import Convention, Stage
from lengthwise.probing.settings import Settings
from lengthwise.torch_private import is_exporting
from lengthwise.tracking.placement import Placement
from lengthwise.tracking.probe_search import NotDetermined
from lengthwise.tracking.prober import Prober
from lengthwise.tracking.stage_map import StageMap

_by_handle: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_handles = itertools.count()


@dataclass(eq=False)
class Follower:
    """The length maps of one stage for one kind of input: one in training, one in eval mode."""

    stage: nn.Module
    target: Stage
    convention: Convention
    name: str
    example: Tensor
    example_time_dim: int
    example_batch_dim: int
    _maps: dict[bool, StageMap] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._settings = Settings(self.stage, hooks=True)
        first = self.current_map()
        self.time_dim, self.batch_dim, self.rank = first.time_dim, first.batch_dim, first.rank
        self.handle = new_handle(self)

    def current_map(self) -> StageMap:
        """The map for the mode that the stage is in, and for its present settings."""
        training, outdated = self.stage.training, None
        if self._settings.changed():
            outdated, self._maps = self._maps.get(training), {}
        if (found := self._maps.get(training)) is None:
            if is_exporting():
                raise not_run_yet(self.name)
            axes = self.example_time_dim, self.example_batch_dim
            prober = Prober(self.target, self.convention, self.example, *axes)
            found = self._maps[training] = StageMap(prober, self.name)
            if repr(found) == repr(outdated):
                self._settings.had_no_effect()
        return found

    def latest_placement(self) -> Placement:
        """The placement of the map that has just given counts. It survives changes to the stage."""
        return (self._maps.get(self.stage.training) or self.current_map()).placement

    def grid(self, given: Tensor, counts: Tensor) -> tuple[float, float]:
        return self.current_map().placement.grid(given, counts)

    def follow(self, counts: Tensor, width: int, size: int, ids: Sequence[str] | None) -> Tensor:
        """The output counts, given that the stage turned `width` steps into `size`."""
        found = self.current_map()
        found.require_map()
        try:
            return torch.from_numpy(found.follow(counts.numpy(), width, size, ids))
        except NotDetermined:
            # Old probes disagree with new ones: perhaps a setting that is no attribute changed.
            self._maps = {}
        return torch.from_numpy(self.current_map().follow(counts.numpy(), width, size, ids))


def not_run_yet(name: str) -> LengthError:
    return LengthError(
        f"{name} has not run on such an input in its present mode, so its counts are not known. "
        "Run it on one batch first, or use lengthwise.export."
    )


def new_handle(follower: Any) -> int:
    """The number by which compiled code finds something that has a `follow`, while that lives."""
    _by_handle[handle := next(_handles)] = follower
    return handle


# To the compiler this is one opaque node, so the checks run on every batch with no graph break.
@torch.library.custom_op("lengthwise::follow", mutates_args=())
def follow_compiled(counts: Tensor, width: int, size: int, handle: int) -> Tensor:
    """`Follower.follow` for compiled code: counts in, counts out."""
    return _by_handle[handle].follow(counts, width, size, None).clone()


@follow_compiled.register_fake
def _(counts: Tensor, width: int, size: int, handle: int) -> Tensor:
    return torch.empty_like(counts)
