"""Making a call on some of its utterances, and showing a visitor what crosses each boundary."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lengthwise.probing.call import HALVES, Call, in_float32, named_arguments
from lengthwise.probing.conventions import describe
from lengthwise.probing.determinism import DRAWS, FixedDraws, host_random_state
from lengthwise.probing.nested import Flat, join
from lengthwise.probing.observers import Observer
from lengthwise.probing.reachable import submodules
from lengthwise.probing.sandbox import Sandbox
from lengthwise.torch_private import PACK_FUNCTION, unwrap_compiled, without_modes

# One call of a submodule: those that are running, outermost first, each with how often its caller
# had called it.
Stack = tuple[tuple[str, int], ...]
ROOT: Stack = ()
_ONLY_LOOK = {"size", "dim", "__len__", "tolist"}


class Boundary(NamedTuple):
    """The way into a call or out of it."""

    call: Stack
    out: bool

    @property
    def sender(self) -> Stack:
        """The call whose own code produced what crosses here."""
        return self.call if self.out else self.call[:-1]

    @property
    def receiver(self) -> Stack:
        """The call whose own code goes on with what crosses here."""
        return self.call[:-1] if self.out else self.call


Visitor = Callable[[Boundary, Flat], None]


@dataclass(frozen=True)
class Conditions:
    """Eval mode or the module's own modes; which of `DRAWS`; and whether autocast stays on."""

    training: bool = False
    draw: int = 0
    autocast: bool = False


class Runner:
    """Makes a call in a sandbox. Findings name its submodules after `prefix`.

    Attributes:
        unused: A visitor may put tensors here, by `id`. Those left after the run were never used.
    """

    def __init__(self, call: Call, sandbox: Sandbox, prefix: str) -> None:
        self.call, self.sandbox, self._prefix = call, sandbox, prefix
        self.modules = submodules(sandbox.stage)
        self.unused: dict[int, Tensor] = {}

    def name(self, stack: Stack) -> str:
        """The dotted name of the module that a call runs."""
        return join(self._prefix, stack[-1][0] if stack else "")

    def module(self, stack: Stack) -> Any:
        return self.modules.get(stack[-1][0]) if stack else self.sandbox.stage

    def type_name(self, stack: Stack) -> str:
        module = self.module(stack)
        return stack[-1][0] if module is None else describe(unwrap_compiled(module))

    def run(
        self,
        rows: Sequence[int],
        width: int,
        conditions: Conditions,
        visit: Visitor,
        watched: Container[Stack] | None = None,
        others: Sequence[Observer] = (),
    ) -> "Pass":
        """Make the call on these rows. `visit` sees the `watched` calls, or all of them."""
        call, (quantile, seed) = self.call.select(rows, width), DRAWS[conditions.draw]
        if call.autocast and not conditions.autocast:
            call.values = in_float32(call.values)
        lowered = call.autocast if conditions.autocast else None
        self.unused.clear()
        observer = Pass(self, quantile, len(rows), visit, watched)
        observer.halves |= {lowered} if lowered else set()
        with torch.autocast(self.sandbox.device.type, lowered, bool(lowered)):
            whole = partial(observer.whole, call)
            self.sandbox.run(whole, *others, observer, training=conditions.training, seed=seed)
        return observer


class Pass(FixedDraws):
    """Shows a visitor the boundaries of one run.

    Attributes:
        is_random: Whether it drew numbers for anything but dropout.
        host_state: Where it left Python's and NumPy's generators.
        halves: The 16-bit types that it computed in.
    """

    def __init__(
        self,
        runner: Runner,
        quantile: float,
        rows: int,
        visit: Visitor,
        watched: Container[Stack] | None,
    ) -> None:
        super().__init__(quantile, rows, runner.modules)
        self._runner, self._visit, self._watched = runner, visit, watched
        self._stack = ROOT
        self._calls: Counter[tuple[Stack, str]] = Counter()
        self._sorted: Any = None
        self.halves: set[torch.dtype] = set()

    def whole(self, call: Call) -> None:
        host_state, torch_state = host_random_state(), torch.get_rng_state()
        self._show(ROOT, False, lambda: call.values)
        output = call()
        self._show(ROOT, True, lambda: output)
        self.host_state = host_random_state()
        drew = self.host_state != host_state or not torch.get_rng_state().equal(torch_state)
        self.is_random = drew or self.draws > 0 or self._runner.sandbox.has_generators

    def on_module(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        stack = self._stack = self._next_call(self.path)
        try:
            self._show(stack, False, lambda: named_arguments(module, args, kwargs))
            output = run(*args, **kwargs)
        finally:
            self._stack = stack[:-1]
        self._show(stack, True, lambda: output)
        return output

    def on_function(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if (unused := self._runner.unused) and name not in _ONLY_LOOK:
            for value in (*args, *kwargs.values()):
                for each in value if isinstance(value, tuple | list) else (value,):
                    unused.pop(id(each), None)
        if name == "ctc_loss":
            self._see_counts(name, args[0], args[2])
        elif name == PACK_FUNCTION:
            self._see_packing(*args[:3])
        result = super().on_function(name, function, args, kwargs)
        if name == "sort":
            self._sorted = result
        elif isinstance(result, Tensor) and result.dtype in HALVES:
            self.halves.add(result.dtype)
        return result

    def _see_packing(self, data: Tensor, counts: Tensor, batch_first: bool) -> None:
        if self._sorted is not None and self._sorted[0] is counts:
            order = self._sorted[1].argsort()
            data = data.index_select(int(not batch_first), order.to(data.device))
            counts = counts[order]
        self._see_counts("pack_padded_sequence", data, counts)

    def _see_counts(self, function: str, data: Tensor, counts: Any) -> None:
        counts = list(counts) if isinstance(counts, tuple) else counts
        self._show(self._next_call(function), False, lambda: {"input": data, "lengths": counts})

    def _next_call(self, name: str) -> Stack:
        self._calls[self._stack, name] += 1
        return (*self._stack, (name, self._calls[self._stack, name] - 1))

    def _show(self, stack: Stack, out: bool, value: Callable[[], Any]) -> None:
        if self._watched is None or stack in self._watched:
            with without_modes():
                self._visit(Boundary(stack, out), Flat.of(value()))
