"""Running a subject on some of its utterances, and showing a visitor what crosses each boundary."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lengthwise.auditing.ports import Port, join, named_arguments
from lengthwise.auditing.sandbox import Sandbox, host_random_state
from lengthwise.auditing.steady import Steady
from lengthwise.auditing.subject import Subject, named_within, shown_name
from lengthwise.padded import PaddedData
from lengthwise.tracking.calling import describe

# The modules that are running, outermost first, each with how often its caller had called it.
Call = tuple[tuple[str, int], ...]
ROOT: Call = ()

# A quantile for torch's draws, with a seed whose first draw in Python and NumPy lies near it, be
# that a float or a choice among three rates. High comes first, so that layer drop keeps every
# layer; low switches on whatever happens only sometimes.
DRAWS = ((0.97, 1470), (0.03, 470), (0.4, 784))


class Boundary(NamedTuple):
    """The way into a call or out of it."""

    call: Call
    out: bool

    @property
    def sender(self) -> Call:
        """The call whose own code produced what crosses here."""
        return self.call if self.out else self.call[:-1]

    @property
    def receiver(self) -> Call:
        """The call whose own code goes on with what crosses here."""
        return self.call[:-1] if self.out else self.call


Visitor = Callable[[Boundary, Port], None]


@dataclass(frozen=True)
class Conditions:
    """Eval mode or the module's own modes; which of `DRAWS`; and whether autocast stays on."""

    training: bool = False
    draw: int = 0
    autocast: bool = False


@dataclass(frozen=True)
class Outcome:
    """What a run showed of itself.

    Attributes:
        is_random: Whether it drew numbers for anything but dropout.
        host_state: Where it left Python's and NumPy's generators.
        halves: The 16-bit types that it computed in.
    """

    is_random: bool
    host_state: object
    halves: set[torch.dtype]


class Runner:
    """Calls a subject inside a sandbox, which also removes the hooks that this adds.

    Attributes:
        unused: A visitor may put tensors here, by `id`. Those left after the run were never used.
    """

    def __init__(self, subject: Subject, sandbox: Sandbox) -> None:
        self.subject, self.sandbox = subject, sandbox
        self.modules = named_within(subject.stage)
        self.unused: dict[int, Tensor] = {}
        self._stack: list[Call] = []
        self._calls: Counter[tuple[Call, str]] = Counter()
        self._visit: Visitor = lambda boundary, port: None
        self._watched: Container[Call] | None = None
        for name, module in self.modules.items():
            # Through the class, since a scripted module refuses hooks, though it runs them.
            nn.Module.register_forward_pre_hook(
                module, partial(self._enter, name), with_kwargs=True
            )
            nn.Module.register_forward_hook(module, self._leave, always_call=True)

    def name(self, call: Call) -> str:
        """The dotted name of the module that a call runs."""
        return shown_name(join(self.subject.name, call[-1][0] if call else ""))

    def module(self, call: Call) -> Any:
        return self.modules.get(call[-1][0]) if call else self.subject.stage

    def type_name(self, call: Call) -> str:
        module = self.module(call)
        return describe(getattr(module, "_orig_mod", module)) if module is not None else call[-1][0]

    def run(
        self,
        rows: Sequence[int],
        width: int,
        conditions: Conditions,
        visit: Visitor,
        watched: Container[Call] | None = None,
        fingerprint: bool = False,
    ) -> Outcome | None:
        """Call the subject on these rows. `visit` sees the `watched` calls, or all of them."""
        subject, (quantile, seed) = self.subject, DRAWS[conditions.draw]
        self.sandbox.reset(conditions.training, seed)
        self.unused.clear()
        before = fingerprint and (host_random_state(), torch.get_rng_state())
        args, kwargs = subject.arguments(rows, width)
        if subject.autocast and not conditions.autocast:
            args = tuple(map(_in_float32, args))
            kwargs = {name: _in_float32(value) for name, value in kwargs.items()}
        self._stack, self._calls, self._visit, self._watched = [ROOT], Counter(), visit, watched
        self._show(ROOT, False, lambda: named_arguments(subject.stage, args, kwargs))
        lowered = subject.autocast if conditions.autocast else None
        autocast = torch.autocast(subject.device.type, lowered, bool(lowered))
        with autocast, Steady(quantile, len(rows), self._see_counts, self.unused) as steady:
            output = subject.stage(*args, **kwargs)
        self._show(ROOT, True, lambda: output)
        if not before:
            return None
        after = host_random_state()
        drew = after != before[0] or not torch.equal(torch.get_rng_state(), before[1])
        halves = steady.halves | ({lowered} if lowered else set())
        return Outcome(drew or steady.draws > 0 or self.sandbox.has_generators, after, halves)

    def _next_call(self, name: str) -> Call:
        caller = self._stack[-1]
        self._calls[caller, name] += 1
        return (*caller, (name, self._calls[caller, name] - 1))

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._stack.append(self._next_call(name))
        self._show(self._stack[-1], False, lambda: named_arguments(module, args, kwargs))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        call = self._stack.pop()
        if output is not None:  # which is also what a call that raised gives
            self._show(call, True, lambda: output)

    def _see_counts(self, function: str, data: Tensor, counts: Any) -> None:
        counts = list(counts) if isinstance(counts, tuple) else counts
        self._show(self._next_call(function), False, lambda: {"input": data, "lengths": counts})

    def _show(self, call: Call, out: bool, value: Callable[[], Any]) -> None:
        if self._watched is None or call in self._watched:
            # A sealed module would otherwise take the visitor's arithmetic for the model's.
            with torch._C.DisableTorchFunction():
                self._visit(Boundary(call, out), Port.of(value()))


def _in_float32(value: Any) -> Any:
    if isinstance(value, PaddedData):
        return value.with_data(_in_float32(value.data))
    is_half = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
    return value.float() if is_half else value
