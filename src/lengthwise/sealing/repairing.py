"""One forward pass with the repairs in place."""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from lengthwise.errors import SealError
from lengthwise.padded import PaddedData
from lengthwise.sealing import sequences, singular, statistics, windows
from lengthwise.sealing.axes import Axes
from lengthwise.sealing.operation import Extent, Operation
from lengthwise.sealing.plan import Plan
from lengthwise.tracking.sites import Site, SiteMode
from lengthwise.tracking.steps import Formula

REPAIRS = windows.REPAIRS | statistics.REPAIRS | sequences.REPAIRS | singular.REPAIRS
_HUGGING_FACE_CHECKPOINT = "_gradient_checkpointing_func"


class Repairing(SiteMode):
    """Replaces each operation that would let padding in by one that sees real steps only.

    Args:
        plan: Where time and the batch are at each site.
        padded: The input of the pass, whose counts give those of every inner tensor.
        names: The dotted name of each submodule that may need repairs.
        training: Whether the pass is in training mode.
        by_utterance: The functions that reduce a whole tensor to one value for each utterance.
    """

    def __init__(
        self,
        plan: Plan,
        padded: PaddedData,
        names: dict[nn.Module | None, str],
        training: bool,
        by_utterance: frozenset[str],
    ) -> None:
        super().__init__()
        self._plan, self._names, self._training = plan, names, training
        self._by_utterance = by_utterance
        self._counts, self._width = padded.host_counts.numpy(), padded.width
        self._mapped: dict[Formula, tuple[Tensor, int]] = {}
        self._replayable = False

    def watches(self, name: str) -> bool:
        return name in REPAIRS

    def visit(self, site: Site, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if site.module in self._names and not self._names[site.module]:
            return function(*args, **kwargs)
        locate = partial(self._extent, site)
        apart = site.function in self._by_utterance
        told = self._plan.convention.kind != "tensor"
        operation = Operation(
            site.function, function, args, kwargs, locate, self.caller, apart, told
        )
        return REPAIRS[site.function](operation)

    def _extent(self, site: Site, position: int, tensor: Tensor | None) -> Extent | None:
        axes = self._plan.axes((site, position), self._width, self._training)
        if axes is not None and axes.folded:
            tensor = None
        if axes is not None and tensor is not None and not self._fits(axes, tensor):
            self._plan.survey(self._width)
            axes = self._plan.axes((site, position), self._width, self._training)
            if axes is not None and not self._fits(axes, tensor):
                raise self._cannot(
                    site,
                    f"its call of {site.function} got shape {tuple(tensor.shape)}, which does not "
                    "follow from the input's length. Move random changes of length out of it",
                )
        if axes is not None and axes.lost and self._counts.min() < self._width:
            self._refuse_lost(site)
        if axes is None or axes.batch_dim is None:
            return None
        counts, sizes = {}, {}
        for axis, formula in axes.time.items():
            counts[axis], sizes[axis] = self._map(formula)
            if axes.tiled:
                counts[axis] = counts[axis].repeat(axes.rows)
            elif axes.rows > 1:
                counts[axis] = counts[axis].repeat_interleave(axes.rows)
            if tensor is not None:
                sizes[axis] = tensor.shape[axis]
        extent = Extent(axes.batch_dim, counts, sizes, axes.left_pads, axes.folded)
        if self._training and not self._replayable and extent.padded():
            self._refuse_checkpointing(site)
        return extent

    def _map(self, formula: Formula) -> tuple[Tensor, int]:
        if formula not in self._mapped:
            counts = formula(self._counts).clip(min=0)
            self._mapped[formula] = torch.from_numpy(counts), formula.at(self._width)
        return self._mapped[formula]

    def _fits(self, axes: Axes, tensor: Tensor) -> bool:
        for axis, formula in axes.time.items():
            counts, size = self._map(formula)
            # A module that knows the lengths may cut a tensor to the longest utterance.
            if axis >= tensor.ndim or tensor.shape[axis] not in (size, int(counts.max())):
                return False
        return True

    def _refuse_lost(self, site: Site) -> None:
        """Elsewhere the audit judges a tensor whose real part is unknown; it cannot in training."""
        if site.function == "batch_norm":
            raise self._cannot(
                site,
                "in training its statistics would count padding, since no formula says which "
                "steps of its input are real. Give it batch × channels × time, use "
                "lengthwise.nn.BatchNorm, or put it in eval mode",
            )

    def _refuse_checkpointing(self, site: Site) -> None:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._entry:
            if frame.f_code.co_filename == checkpoint.__file__:
                raise self._cannot(
                    site,
                    "gradient checkpointing would run it again without the repairs. Seal the "
                    "checkpointed block itself, or put the checkpoint around the sealed module",
                )
            frame = frame.f_back

    def _cannot(self, site: Site, reason: str) -> SealError:
        return SealError(f"Cannot seal {self._names.get(site.module, 'the module')}: {reason}.")

    @contextmanager
    def checkpoints_replayed(self) -> Iterator[None]:
        """Have Hugging Face's gradient checkpointing repeat the repairs when it recomputes."""
        held = [vars(module) for module in self._names if module is not None]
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
        seen, runs = self._seen.copy(), itertools.count()

        def replay(*args: Any, **kwargs: Any) -> Any:
            if next(runs) == 0:
                return block(*args, **kwargs)
            again = copy.copy(self)
            again._seen, again._replayable = seen.copy(), True
            return again.run(partial(block, *args, **kwargs))

        outer, self._replayable = self._replayable, True
        try:
            return original(replay, *args, **kwargs)
        finally:
            self._replayable = outer
