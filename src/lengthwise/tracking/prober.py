"""Asking a module what it returns for an utterance of a given length."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData
from lengthwise.probing.call import in_float32
from lengthwise.probing.conventions import Convention, Stage, batch_first_axis, main_output
from lengthwise.probing.observers import Observer
from lengthwise.probing.reachable import is_sealed, modules_within, submodules
from lengthwise.probing.sandbox import Sandbox
from lengthwise.torch_private import BatchNormBase, fake_tensor_mode
from lengthwise.tracking.dependence import Dependence, with_trained_weights
from lengthwise.tracking.recorder import Recorder, Trace

# Two rows, so that `squeeze()` and batch statistics behave as they do in a real batch.
ROWS = 2
# Limits on a probe's largest tensor, in elements. Above `_CHEAP` it runs on fake tensors. A module
# that cannot run on those gets real ones, up to `_BEARABLE`.
_CHEAP = 2**23
_BEARABLE = 2**27
_SEED_STEPS = 2**14


class ProbeError(Exception):
    """The module raised on a probe. The message is the module's own."""


class Prober:
    """Runs a stage on made-up utterances that look like an example.

    `batch_dim` is None where the example is not known to be a batch; it is then never resized.
    """

    def __init__(
        self,
        stage: Stage,
        convention: Convention,
        example: Tensor,
        time_dim: int,
        batch_dim: int | None,
        in_eval_mode: bool = False,
    ) -> None:
        self.stage = stage
        self.convention = convention
        self.time_dim = time_dim
        self.batch_dim = batch_dim
        self.example_length = example.shape[time_dim]
        self.is_signal = example.is_floating_point() or example.is_complex()
        self.shapes_only = True
        self._training = set() if in_eval_mode else _in_training(stage)
        self._all_training = {m for m in modules_within(stage) if m.training and not in_eval_mode}
        self.modules = submodules(stage)
        self._seeds, self._knows_hooks = itertools.count(), False
        seed = example.detach().narrow(time_dim, 0, min(self.example_length, _SEED_STEPS))
        seed = seed if batch_dim is None else seed.narrow(batch_dim, 0, 1)
        shape = [1 if axis == time_dim else size for axis, size in enumerate(seed.shape)]
        self.step_size = max(math.prod(shape), 1)
        self._seed = seed.clone() if self.example_length else seed.new_zeros(shape)
        self._smallest: tuple[int, Trace] | None = None
        self._largest: tuple[int, Trace] | None = None

    def in_present_mode(self) -> "Prober":
        """The same prober, for the modes that the stage is in now."""
        other = copy.copy(self)
        other._training = _in_training(self.stage)
        return other

    @contextmanager
    def session(self) -> Iterator[None]:
        """The block in which to probe. The stage is in the mode that it had with the example."""
        with Sandbox(self.stage, self._seed.device) as self._box:
            if not self._knows_hooks:
                length, again = self._seed.shape[self.time_dim], self._box.is_outermost
                self._box.judge_hooks(lambda: self._call(self._utterances(length, ROWS)), again)
                self._knows_hooks = True
            yield

    def run(self, length: int, rows: int = ROWS, content: Tensor | None = None) -> Trace:
        """The trace at this count. `content`, one gain a step, swaps the example for noise."""
        if self.is_cheap(length):
            trace = self._trace(self._utterances(length, rows, content), content is None)
            if rows == ROWS and length:
                self._note_size(length, trace)
            return trace
        try:
            return self._trace_fake(length, rows)
        except ProbeError as refusal:
            if self._peak(length) > _BEARABLE and length > self.example_length:
                raise ProbeError(f"too long to probe but on fake tensors: {refusal}") from refusal
        return self._trace(self._utterances(length, rows, content), True)

    def noise(self, length: int) -> Any:
        """A probe of this count as the stage takes it, with noise in place of the example."""
        return self._utterances(length, ROWS, torch.ones(length))

    def call(self, function: Callable[[], Any], *observers: Observer) -> Any:
        """Run a function that calls the stage, in the example's modes, those of batch norms too."""
        return self._box.run(function, *observers, training=self._all_training)

    def follow(self, length: int, axis: int, backwards: bool) -> tuple[Tensor, Dependence]:
        """For each step on this axis of the output, the furthest input step that it depends on."""
        self._box.swap_weights(with_trained_weights)
        given, observer = self.noise(length), Dependence(self.modules, length)

        def marked() -> Tensor:
            is_padded = isinstance(given, PaddedData)
            data, time_dim = (given.data, given.time_dim) if is_padded else (given, self.time_dim)
            observer.mark(data, time_dim, backwards)
            output: Any = main_output(self._call(given))
            return observer.along(output.data if isinstance(output, PaddedData) else output, axis)

        try:
            if any(map(is_sealed, self._box.modules)):  # its checks would read the values
                self.call(partial(self._call, self.noise(length)))
            return self.call(marked, observer), observer
        except Exception as error:
            raise ProbeError(f"{type(error).__name__}: {error}") from error

    def is_cheap(self, length: int) -> bool:
        """Whether a probe of this count is small enough for real tensors."""
        return self._peak(length) <= _CHEAP

    def is_bearable(self, length: int) -> bool:
        """Whether a probe of this count leaves room for marks beside its tensors."""
        return self._peak(length) <= _BEARABLE // 2

    def _peak(self, length: int) -> float:
        peak = float(ROWS * length * self.step_size)
        if self._smallest is None or self._largest is None or length <= self._largest[0]:
            return peak
        growth = length / self._largest[0]
        for slot, shape in self._largest[1].shapes.items():
            small = self._smallest[1].shapes.get(slot, shape)
            if time_axes := sum(old != new for old, new in zip(small, shape, strict=False)):
                peak = max(peak, math.prod(shape) * growth**time_axes)
        return peak

    def _note_size(self, length: int, trace: Trace) -> None:
        if self._smallest is None or length < self._smallest[0]:
            self._smallest = length, trace
        if self._largest is None or length > self._largest[0]:
            self._largest = length, trace

    def shape(self, length: int, rows: int) -> list[int]:
        """The shape of a probe of this count."""
        shape = list(self._seed.shape)
        shape[self.time_dim] = length
        if self.batch_dim is not None:
            shape[self.batch_dim] = rows
        return shape

    def _utterances(self, length: int, rows: int, content: Tensor | None = None) -> Any:
        steps = torch.arange(length, device=self._seed.device) % self._seed.shape[self.time_dim]
        data = self._seed.index_select(self.time_dim, steps)
        data = in_float32(data) if self._box.has_wide_weights() else data
        if content is not None:
            gains = content.view([-1 if axis == self.time_dim else 1 for axis in range(data.ndim)])
            noise = torch.Generator().manual_seed(next(self._seeds))
            if self.is_signal:
                data = torch.randn(data.shape, generator=noise, device="cpu").to(data) * gains.to(
                    data
                )
            else:  # tokens up to the example's largest, which the module is known to accept
                low, high = int(self._seed.min()), int(self._seed.max())
                tokens = torch.randint(
                    min(low, 1), high + 1, data.shape, generator=noise, device="cpu"
                )
                data = torch.where(gains > 0, tokens, high).to(data)
        return self._as_input(data.expand(self.shape(length, rows)).contiguous())

    def _trace_fake(self, length: int, rows: int) -> Trace:
        zero = self._seed.new_zeros(())
        shape_only = (in_float32(zero) if self._box.has_wide_weights() else zero).expand(
            self.shape(length, rows)
        )
        given = self._as_input(shape_only)
        with (mode := fake_tensor_mode()):
            fake = torch.zeros(given.data.shape, dtype=shape_only.dtype, device=shape_only.device)
        return self._trace(fake if given is shape_only else given.with_data(fake), True, mode)

    def _trace(self, given: Any, shapes_only: bool, mode: Any = None) -> Trace:
        recorder = Recorder(self.modules, shapes_only and self.shapes_only)
        call, seed = partial(self._call, given, mode), next(self._seeds)
        try:
            returned = self._box.run(call, recorder, training=self._training, seed=seed)
            output = main_output(returned)
            shape = [] if output is None else list(output.data.shape)
            if isinstance(output, PaddedData):
                shape[output.time_dim] = int(output.host_counts[0])
                recorder.trace.clock = output._clock, output._counts
        except Exception as error:
            raise ProbeError(f"{type(error).__name__}: {error}") from error
        if output is None:
            raise LengthError(f"it returns {type(returned).__name__}, with no tensor to measure")
        recorder.trace.output = tuple(shape)
        return recorder.trace

    def _as_input(self, data: Tensor) -> Any:
        """The tensor itself, or with full counts for a stage that wants lengths."""
        if self.convention == Convention("tensor"):
            return data
        batch_dim = self.batch_dim or 0
        counts = [data.shape[self.time_dim]] * data.shape[batch_dim]
        time_dim = batch_first_axis(self.time_dim, batch_dim)
        padded = PaddedData.from_counts(data.movedim(batch_dim, 0), counts, time_dim)
        padded = self.convention.with_other_arguments(padded.with_clock(1))
        return in_float32(padded) if self._box.has_wide_weights() else padded

    def _call(self, given: Any, mode: Any = None) -> Any:
        with mode or nullcontext():
            if isinstance(given, Tensor):
                return self.stage(given)
            return self.convention.call(self.stage, given, self.batch_dim or 0)


def _in_training(stage: Stage) -> set[nn.Module]:
    """Batch norm is left out, since in training it refuses one frame."""
    return {m for m in modules_within(stage) if m.training and not isinstance(m, BatchNormBase)}
