"""Noting which submodules a step calls, and with what, without changing what it computes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lengthwise.auditing.layout import Shape
from lengthwise.auditing.paired_runs import BoundaryView
from lengthwise.losses.ctc import frames_needed
from lengthwise.probing.call import Call
from lengthwise.probing.conventions import is_sealed_in_place
from lengthwise.probing.nested import Flat
from lengthwise.probing.observers import Observer, is_compiled
from lengthwise.probing.reachable import is_sealed, shown_name

# A decoder's cell is called once for each token; its first calls show all there is to see.
_MOST_CALLS = 2


@dataclass
class StageCall:
    """One call made by the step itself.

    Attributes:
        name: The submodule's dotted name, or the name of a function.
        call: The call. That of a loss has no stage, and is not made again.
        is_audited: False for a call that only leads to the named stages: just its time is followed.
        result: The shapes and lengths that it returned, for the whole batch.
    """

    name: str
    call: Call
    is_audited: bool = True
    result: BoundaryView = field(default_factory=BoundaryView)


class Capture(Observer):
    """Collects the outermost calls that take a signal of the batch and hold no named stage.

    Args:
        model: Whose submodules to watch.
        size: The batch size.
        rows: The batch positions to keep.
        stages: Dotted names, or None to find the stages.
    """

    # A function mode would switch off the fast path of torch's transformer layers.
    sees_functions = False
    sees_forward_calls = True

    def __init__(
        self, model: nn.Module, size: int, rows: Sequence[int], stages: Collection[str] | None
    ) -> None:
        super().__init__()
        self.model, self.size, self.rows, self.stages = model, size, rows, stages
        self.calls: list[StageCall] = []
        # Sizes of the scores that CTC was given, among them the number of frames.
        self.ctc_shape: Shape = ()
        # By batch position, the frames that CTC needs for the target.
        self.ctc_needs: dict[int, int] = {}
        self._times: Counter[str] = Counter()
        self._inside = False

    @contextmanager
    def watching(self, is_eager: bool = False) -> Iterator[None]:
        """Unless compilation is off, nothing inside a compiled module is touched."""
        hidden = set() if is_eager else inside_compiled(self.model)
        self.modules = {
            name: module
            for name, module in self.model.named_modules()
            if id(module) not in hidden and not self._holds_a_stage(shown_name(name))
        }
        self.paths = {id(module): shown_name(name) for name, module in self.modules.items()}
        with mock.patch.object(torch, "ctc_loss", self._ctc(torch.ctc_loss)), super().watching():
            yield

    def _holds_a_stage(self, name: str) -> bool:
        stages = self.stages or ()
        holds = any(not name or stage.startswith(f"{name}.") for stage in stages)
        return holds and name not in stages

    def path_of(self, module: nn.Module) -> str | None:
        """A seal need not be a submodule, and its layers are sound only when run through it."""
        if is_sealed_in_place(module):  # its stand-in follows, with the lengths that were found
            return None
        if id(module) not in self.paths and is_sealed(module):
            return self.paths.get(id(module.original), "")
        return super().path_of(module)

    def on_module(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = self.path
        if self._inside or self._times[name] >= _MOST_CALLS:
            return run(*args, **kwargs)
        if args and isinstance(args[0], PackedSequence):
            data, counts = pad_packed_sequence(args[0], batch_first=True)
            if packed := self._keep(None, (), {"input": data, "lengths": counts}):
                self.calls.append(StageCall(name, packed))
        if (call := self._keep(module, args, kwargs)) is None:
            return run(*args, **kwargs)
        self._times[name] += 1
        self.calls.append(seen := StageCall(name, call))
        if is_loss(module):
            call.stage = None
            if "CTC" in type(module).__name__:
                self.ctc_shape = tuple(call.signal.shape)
            return run(*args, **kwargs)
        seen.is_audited = self.stages is None or name in self.stages
        self._inside = True
        try:
            output = run(*args, **kwargs)
        finally:
            self._inside = False
        seen.result = BoundaryView.of(Flat.of(output), self.size)
        return output

    def _keep(self, module: nn.Module | None, args: Any, kwargs: Any) -> Call | None:
        try:
            call = Call(module, args, kwargs, self.size, self.rows)
        except Exception:  # a container that cannot be rebuilt: the module's children may do
            return None
        return None if call.main is None else call

    def _ctc(self, ctc_loss: Callable[..., Any]) -> Callable[..., Any]:
        def watched(
            log_probs: Tensor, targets: Tensor, frames: Any, sizes: Any, *rest: Any, **kwargs: Any
        ) -> Any:
            if not torch.compiler.is_compiling() and log_probs.shape[1:-1] == (self.size,):
                self._see_ctc(log_probs, targets, torch.as_tensor(frames), torch.as_tensor(sizes))
            return ctc_loss(log_probs, targets, frames, sizes, *rest, **kwargs)

        return watched

    def _see_ctc(self, log_probs: Tensor, targets: Tensor, frames: Tensor, sizes: Tensor) -> None:
        self.ctc_shape = tuple(log_probs.shape[:1])
        lengths = sizes.tolist()
        tokens = targets[: sum(lengths)].split(lengths) if targets.ndim == 1 else targets
        for row in self.rows:
            self.ctc_needs[row] = frames_needed(tokens[row][: lengths[row]].tolist())
        # A loss may hide an utterance by giving it no tokens, and then any count will do.
        rows = [row for row in self.rows if lengths[row]]
        if rows and not self._inside:
            values = {"log_probs": log_probs.transpose(0, 1), "input_lengths": frames}
            self.calls.append(StageCall("ctc_loss", Call(None, (), values, self.size, rows)))


def inside_compiled(model: nn.Module) -> set[int]:
    """The `id` of each module that runs as part of a compiled or scripted one."""
    compiled = filter(is_compiled, model.modules())
    return {id(inner) for module in compiled for inner in module.modules() if inner is not module}


def is_loss(module: nn.Module) -> bool:
    is_metric = hasattr(type(module), "compute") and hasattr(type(module), "update")
    named = type(module).__name__.endswith("Loss") and next(module.parameters(), None) is None
    return is_metric or named
