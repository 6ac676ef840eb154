"""Asking a module what it returns for an utterance of a given length."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData
from lengthwise.tracking.calling import Convention, Stage, main_output
from lengthwise.tracking.isolation import modules_within, untraced
from lengthwise.tracking.recording import Recorder, Trace
from lengthwise.tracking.sites import aside

# Two rows, so that `squeeze()` and batch statistics behave as they do in a real batch.
ROWS = 2
# Elements of the largest tensor in a probe: up to the first, real tensors are cheap; up to the
# second they are the last resort, for a module that cannot run on fake ones.
_CHEAP = 2**23
_BEARABLE = 2**27
_SEED_STEPS = 2**14


class Refusal(Exception):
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
        self.hollow = True
        self._modes = [
            (module, module.training and not in_eval_mode) for module in modules_within(stage)
        ]
        seed = example.detach().narrow(time_dim, 0, min(self.example_length, _SEED_STEPS))
        seed = seed if batch_dim is None else seed.narrow(batch_dim, 0, 1)
        shape = [1 if axis == time_dim else size for axis, size in enumerate(seed.shape)]
        self.step_size = max(math.prod(shape), 1)
        self._seed = seed.clone() if self.example_length else seed.new_zeros(shape)
        self._smallest: tuple[int, Trace] | None = None
        self._largest: tuple[int, Trace] | None = None

    @contextmanager
    def session(self) -> Iterator[None]:
        """The block in which to probe. The stage is in the mode that it had with the example."""
        with aside(), untraced(self.stage, self._seed.device):
            for module, training in self._modes:
                # In training, batch norm refuses one frame and may wait for other ranks.
                is_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
                module.training = training and not is_norm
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
        except Refusal as refusal:
            if self._peak(length) > _BEARABLE and length > self.example_length:
                raise Refusal(f"too long to probe but on fake tensors: {refusal}") from refusal
        return self._trace(self._utterances(length, rows, content), True)

    def is_cheap(self, length: int) -> bool:
        """Whether a probe of this count is small enough for real tensors."""
        return self._peak(length) <= _CHEAP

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

    def _utterances(self, length: int, rows: int, content: Tensor | None) -> Any:
        steps = torch.arange(length, device=self._seed.device) % self._seed.shape[self.time_dim]
        data = self._seed.index_select(self.time_dim, steps)
        if content is not None and data.is_floating_point():
            gains = content.view([-1 if axis == self.time_dim else 1 for axis in range(data.ndim)])
            data = torch.randn_like(data) * gains.to(data)
        return self._as_input(data.expand(self.shape(length, rows)).contiguous())

    def _trace_fake(self, length: int, rows: int) -> Trace:
        from torch._subclasses.fake_tensor import FakeTensorMode

        outline = self._seed.new_zeros(()).expand(self.shape(length, rows))
        given = self._as_input(outline)
        # A fresh scratch state, lest the module keep a fake tensor for the next probe.
        with untraced(self.stage), FakeTensorMode(allow_non_fake_inputs=True):
            fake = torch.zeros(given.data.shape, dtype=outline.dtype, device=outline.device)
            return self._trace(fake if given is outline else given.with_data(fake), True)

    def _trace(self, given: Any, hollow: bool) -> Trace:
        recorder = Recorder(hollow and self.hollow)
        try:
            returned = recorder.run(self._call, given)
        except Exception as error:
            raise Refusal(f"{type(error).__name__}: {error}") from error
        output = main_output(returned)
        if output is None:
            raise LengthError(f"it returns {type(returned).__name__}, with no tensor to measure")
        shape = list(output.data.shape)
        if isinstance(output, PaddedData):
            shape[output.time_dim] = int(output.host_counts[0])
        recorder.trace.output = tuple(shape)
        return recorder.trace

    def _as_input(self, data: Tensor) -> Any:
        """The tensor itself, or with full counts for a stage that wants lengths."""
        if self.convention.kind == "tensor":
            return data
        batch_dim = self.batch_dim or 0
        counts = [data.shape[self.time_dim]] * data.shape[batch_dim]
        time_dim = self.time_dim + (self.time_dim < batch_dim)
        return PaddedData.from_counts(data.movedim(batch_dim, 0), counts, time_dim)

    def _call(self, given: Any) -> Any:
        if isinstance(given, Tensor):
            return self.stage(given)
        return self.convention.call(self.stage, given, self.batch_dim or 0)
