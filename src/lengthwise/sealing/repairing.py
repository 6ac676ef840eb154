"""One forward pass, with each submodule on its rung."""

import copy
import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from lengthwise.errors import SealError
from lengthwise.padded import PaddedData
from lengthwise.probing.observers import Observer, Site
from lengthwise.probing.threads import inside_seal
from lengthwise.sealing import alone, sequences, singular, statistics, windows
from lengthwise.sealing.extents import Extents, merged
from lengthwise.sealing.operation import Extent, Operation, Unrepairable

Calls = set[tuple[str, Hashable]]

REPAIRS = windows.REPAIRS | statistics.REPAIRS | sequences.REPAIRS | singular.REPAIRS
# APART is masked too, with every reduction of a whole tensor made one for each utterance.
UNTOUCHED, MASKED, APART, ALONE = "untouched", "masked", "apart", "alone"
# Made even in an untouched submodule: they are for batch statistics and gradients, which a check of
# values in eval mode does not see.
_FOR_TRAINING = frozenset({"batch_norm", *singular.REPAIRS})
# Always taken for each utterance: a floor below the peak may have no effect on any sample.
_EXTREMES = ("max", "min", "amax", "amin")
SCALAR_READS = ("__bool__", "item", "__float__", "__int__")
_HUGGING_FACE_CHECKPOINT = "_gradient_checkpointing_func"


class Repairing(Observer):
    """Replaces each operation that would let padding in by one that sees real steps only.

    Args:
        extents: For each sequence of the input, the real part of every inner tensor.
        rungs: By path, the rung of each submodule that is not simply masked.
        training: Whether the pass is in training mode.
        refuse: Makes the error for a submodule that cannot run alone, from its path and the cause.
        watched: By path, the submodules to tell apart.

    Attributes:
        masked: The paths of the submodules in whose own code something was repaired.
        spanning: Those whose own code reduces a whole tensor, batch and all.
    """

    def __init__(
        self,
        extents: Sequence[Extents],
        rungs: Mapping[str, str],
        training: bool,
        refuse: Callable[[str, str], SealError],
        watched: Mapping[str, nn.Module],
    ) -> None:
        plan, self._extents = extents[0].plan, extents
        super().__init__(watched)
        self._plan, self._rungs, self._training, self._refuse = plan, rungs, training, refuse
        self._counts = extents[0].counts
        self._is_repairing = True
        self._functions: Counter[tuple[str, str]] = Counter()
        self._visited = {""}
        self._entry = sys._getframe(1)
        self._may_recompute = training or torch.is_grad_enabled()
        self.masked: set[str] = set()
        self.spanning: set[str] = set()

    def begin(self, given: PaddedData) -> None:
        """Called with what the module is about to get."""

    def calls(self) -> Calls:
        """What each submodule called, and roughly how often, so that another path or loop shows."""
        own: dict[str, set[Hashable]] = defaultdict(set)
        for (path, name), times in self._functions.items():
            own[path].add((name, times.bit_length()))
        for place, times in self.seen.items():
            own[place[0]].add((place, times > 1))
        return {(path, frozenset(own[path])) for path in self._visited}

    def on_module(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._is_repairing:
            return run(*args, **kwargs)
        self._visited.add(self.path)
        try:
            if self._rungs.get(self.path) == ALONE:
                return self._alone(run, {"args": args, "kwargs": kwargs})
            self._is_repairing = self.path not in self._plan.sound
            return run(*args, **kwargs)
        except (Exception, Unrepairable) as error:
            vars(error).setdefault("failed_in", self.path)
            raise
        finally:
            self._is_repairing = True

    def _alone(self, run: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        self._require_no_checkpoint()
        locate, self._is_repairing = partial(self._extent, self.site("forward")), False
        relative = self._plan.convention.kind == "relative"
        with alone.guarded(self._training, partial(self._refuse, self.path)):
            return alone.part_alone(run, arguments, locate, self._counts.tolist(), relative)

    def on_function(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._is_repairing:
            return function(*args, **kwargs)
        self._functions[self.path, name] += 1
        if name in SCALAR_READS and self.path in self.spanning and self._can_run_alone():
            raise Unrepairable("its Python decides on a value taken from the whole batch")
        if name not in REPAIRS:
            return function(*args, **kwargs)
        site, rung = self.site(name), self._rungs.get(self.path)
        if rung == UNTOUCHED and name not in _FOR_TRAINING:
            return function(*args, **kwargs)
        apart = name in _EXTREMES or rung == APART
        told = self._plan.convention.kind != "tensor"
        locate = partial(self._extent, site)
        operation = Operation(name, function, args, kwargs, locate, self.caller, apart, told)
        return self._repair(operation, site)

    def _repair(self, operation: Operation, site: Site) -> Any:
        result = REPAIRS[operation.name](operation)
        if operation.spans_batch:
            self.spanning.add(self.path)
        if any(extent.was_needed for extent in operation.extents):
            self.masked.add(self.path)
            self._require_no_checkpoint()
        return result

    def _can_run_alone(self) -> bool:
        """False if it has a batch norm, which cannot train alone. The value may only be logged."""
        module = self.modules.get(self.path, self._plan.module)
        return len(self._counts) > 1 and not any(map(alone.takes_statistics, module.modules()))

    def _extent(self, site: Site, position: int | str, tensor: Tensor | None) -> Extent | None:
        extent = reduce(merged, [each.at(site, position, tensor) for each in self._extents])
        if extent and extent.lost and site.function == "batch_norm" and self._training:
            raise self._refuse(
                self.path,
                "in training its statistics would count padding, since no formula says which "
                "steps of its input are real",
            )
        return extent

    def _require_no_checkpoint(self) -> None:
        frame: FrameType | None = sys._getframe() if self._may_recompute else None
        while frame is not None and frame is not self._entry:
            if frame.f_code.co_filename == checkpoint.__file__:
                raise Unrepairable("gradient checkpointing would run it again without the repairs")
            frame = frame.f_back

    @contextmanager
    def checkpoints_replayed(self) -> Iterator[None]:
        """Have Hugging Face's gradient checkpointing repeat the repairs when it recomputes."""
        held = [vars(module) for module in self._plan.modules.values()] if self._training else []
        originals = [(state, state.get(_HUGGING_FACE_CHECKPOINT)) for state in held]
        originals = [(state, original) for state, original in originals if original]
        for state, original in originals:
            state[_HUGGING_FACE_CHECKPOINT] = partial(self._checkpoint, original)
        try:
            yield
        finally:
            for state, original in originals:
                state[_HUGGING_FACE_CHECKPOINT] = original

    def _checkpoint(self, original: Any, block: Any, *args: Any, **kwargs: Any) -> Any:
        before, runs = copy.copy(self), itertools.count()
        before.seen, before._may_recompute = self.seen.copy(), False

        def replay(*args: Any, **kwargs: Any) -> Any:
            if next(runs) == 0:
                return block(*args, **kwargs)
            again = copy.copy(before)
            again.seen = before.seen.copy()
            with inside_seal(), again.watching():
                return block(*args, **kwargs)

        outer, self._may_recompute = self._may_recompute, False
        try:
            return original(replay, *args, **kwargs)
        finally:
            self._may_recompute = outer
