"""Noting which submodules a step calls, and with what, without changing what it computes.

`forward` is wrapped for the length of the step. Hooks would miss `self.encoder.forward(x)`, and
would switch off the fast path of torch's transformer layers, whose last bits differ.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lengthwise.auditing.claims import Claim, read_claim
from lengthwise.auditing.layout import Shape
from lengthwise.auditing.ports import Port, named_arguments
from lengthwise.auditing.subject import autocast_type, shown_name
from lengthwise.callbacks.steps.arguments import Kept
from lengthwise.sealing.sealed import Sealed

# A decoder's cell is called once for each token; its first calls show all there is to see.
_MOST_CALLS = 2
_MISSING = object()


@dataclass
class StageCall:
    """One call made by the step itself.

    Attributes:
        name: The submodule's dotted name, or the name of a function.
        module: The submodule; None for a loss, which is not run again.
        positional: How many of the arguments were positional.
        autocast: The type that autocast was lowering to.
        is_audited: False for a call that only leads to the named stages: just its time is followed.
        shapes: Those of the tensors that it returned, for the whole batch.
        claims: The lengths that it returned, for the whole batch.
    """

    name: str
    module: nn.Module | None
    arguments: Kept
    positional: int = 0
    autocast: torch.dtype | None = None
    is_audited: bool = True
    shapes: dict[str, Shape] = field(default_factory=dict)
    claims: dict[str, Claim] = field(default_factory=dict)


class Capture:
    """Collects the outermost calls that take a signal of the batch and hold no named stage.

    Args:
        size: The batch size.
        rows: The batch positions to keep.
        stages: Dotted names, or None to find the stages.
    """

    def __init__(self, size: int, rows: Sequence[int], stages: Collection[str] | None) -> None:
        self.size, self.rows, self.stages = size, rows, stages
        self.calls: list[StageCall] = []
        # Sizes of the scores that CTC was given, among them the number of frames.
        self.ctc_shape: Shape = ()
        # By batch position, the frames that CTC needs for the target.
        self.ctc_needs: dict[int, int] = {}
        self._seen: Counter[str] = Counter()
        self._inside = False

    @contextmanager
    def watching(self, model: nn.Module, is_eager: bool = False) -> Iterator[None]:
        """Watch `model`. Unless compilation is off, nothing inside a compiled module is touched."""
        hidden = set() if is_eager else inside_compiled(model)
        with ExitStack() as stack:
            for name, module in model.named_modules():
                name = shown_name(name)
                if id(module) in hidden or _only_holds(module):
                    continue
                if not self._holds_a_stage(name):
                    entry = "_compiled_call_impl" if module._compiled_call_impl else "forward"
                    wrapper = self._wrapper(name, module, getattr(module, entry))
                    stack.enter_context(replaced(vars(module), entry, wrapper))
            stack.enter_context(replaced(vars(torch), "ctc_loss", self._ctc(torch.ctc_loss)))
            if not hidden:  # compiled code would be compiled again for the changed class
                stack.enter_context(mock.patch.object(Sealed, "forward", self._sealed(model)))
            yield

    def _holds_a_stage(self, name: str) -> bool:
        stages = self.stages or ()
        holds = any(not name or stage.startswith(f"{name}.") for stage in stages)
        return holds and name not in stages

    def _sealed(self, model: nn.Module) -> Callable[..., Any]:
        """A seal need not be a submodule, and its layers are sound only when run through it."""
        names = {id(module): shown_name(name) for name, module in model.named_modules()}
        forward = Sealed.forward

        @functools.wraps(forward)
        def watched(sealed: Sealed, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or id(sealed) in names:
                return forward(sealed, *args, **kwargs)
            name = names.get(id(sealed.original), "")
            return self._wrapper(name, sealed, forward.__get__(sealed))(*args, **kwargs)

        return watched

    def _wrapper(self, name: str, module: nn.Module, forward: Callable[..., Any]) -> Any:
        @functools.wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._inside or self._seen[name] >= _MOST_CALLS:
                return forward(*args, **kwargs)
            if args and isinstance(args[0], PackedSequence):
                data, counts = pad_packed_sequence(args[0], batch_first=True)
                if packed := self._keep({"input": data, "lengths": counts}):
                    self.calls += [StageCall(name, None, packed)] * (packed.main is not None)
            kept = self._keep(named_arguments(module, args, kwargs))
            if kept is None or kept.main is None:
                return forward(*args, **kwargs)
            self._seen[name] += 1
            if _is_loss(module):
                if "CTC" in type(module).__name__:
                    self.ctc_shape = tuple(kept.signal.shape)
                self.calls.append(StageCall(name, None, kept))
                return forward(*args, **kwargs)
            call = StageCall(name, module, kept, len(args), autocast_type(kept.signal.device))
            call.is_audited = self.stages is None or name in self.stages
            self.calls.append(call)
            self._inside = True
            try:
                output = forward(*args, **kwargs)
            finally:
                self._inside = False
            for path, tensor in Port.of(output).tensors.items():
                call.shapes[path] = tuple(tensor.shape)
                if claim := read_claim(path, tensor, self.size):
                    call.claims[path] = claim
            return output

        return watched

    def _keep(self, arguments: dict[str, Any]) -> Kept | None:
        try:
            return Kept(arguments, self.size, self.rows)
        except Exception:  # a container that cannot be rebuilt: the module's children may do
            return None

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
            target = tokens[row][: lengths[row]]
            self.ctc_needs[row] = len(target) + int((target[1:] == target[:-1]).sum())
        # A loss may hide an utterance by giving it no tokens, and then any count will do.
        rows = [row for row in self.rows if lengths[row]]
        if rows and not self._inside:
            values = {"log_probs": log_probs.transpose(0, 1), "input_lengths": frames}
            self.calls.append(StageCall("ctc_loss", None, Kept(values, self.size, rows)))


@contextmanager
def replaced(table: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    """Within this block, an entry of an object's `vars` has another value."""
    before = table.get(name, _MISSING)
    table[name] = value
    try:
        yield
    finally:
        if before is _MISSING:
            table.pop(name, None)
        else:
            table[name] = before


def inside_compiled(model: nn.Module) -> set[int]:
    """The `id` of each module that runs as part of a compiled or scripted one."""
    return {
        id(inner)
        for module in model.modules()
        if "_orig_mod" in module._modules
        or module._compiled_call_impl
        or isinstance(module, torch.jit.ScriptModule)
        for inner in module.modules()
        if inner is not module
    }


def _only_holds(module: nn.Module) -> bool:
    """SpeechBrain's `Sequential` is a `ModuleDict` too, but has a `forward`."""
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return is_container and type(module).forward is nn.Module.forward


def _is_loss(module: nn.Module) -> bool:
    is_metric = hasattr(type(module), "compute") and hasattr(type(module), "update")
    named = type(module).__name__.endswith("Loss") and next(module.parameters(), None) is None
    return is_metric or named
