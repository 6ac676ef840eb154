"""Watching a forward pass: each call of a submodule and of a torch function, in this thread."""

import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lengthwise.torch_private import (
    CALL_OVERRIDE,
    COMPILED_CHILD,
    MODULE_CALL,
    child_table,
    innermost_function_mode,
    plain_call,
)

_TORCH_FOLDER = str(Path(torch.__file__).parent / "_")[:-1]
_SHAPE = torch.Tensor.shape


class Site(NamedTuple):
    """One call: the submodule's path, the function, the calling line, and its turn there."""

    module: str
    function: str
    line: tuple[str, int] | None
    ordinal: int


class _Thread(threading.local):
    observers: tuple["Observer", ...] = ()


_thread = _Thread()
_lock = threading.Lock()
# By module and attribute: how many passes need it wrapped, and what was there before.
_wrapped: dict[tuple[int, str], list[Any]] = {}


class Observer(TorchFunctionMode):
    """Stands in for the calls of a pass. Override `on_function`, `on_module` or both.

    Args:
        modules: By path, the submodules whose calls it sees.

    Attributes:
        path: That of the innermost of them that is running.
        caller: The frame that made the latest call for which `site` was asked.
    """

    sees_functions = True
    # Whether `module.forward(x)` counts as a call of the module.
    sees_forward_calls = False

    def __init__(self, modules: Mapping[str, nn.Module] | None = None) -> None:
        super().__init__()
        self.modules = modules or {}
        self.paths = {id(module): path for path, module in self.modules.items()}
        self.path = ""
        self.caller: FrameType | None = None
        self.seen: Counter[tuple[str, str, Any]] = Counter()
        self._running: nn.Module | None = None

    def on_function(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Stand in for a torch function. Reading `.shape` has the name "size"."""
        return function(*args, **kwargs)

    def on_module(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Stand in for the submodule at `path`, hooks included, which `run` calls."""
        return run(*args, **kwargs)

    def path_of(self, module: nn.Module) -> str | None:
        return self.paths.get(id(module))

    def site(self, name: str) -> Site:
        """The site of the present call of a function, or with "forward" of a submodule."""
        frame: FrameType | None = None if name == "forward" else sys._getframe(1)
        while frame is not None and frame.f_code.co_name != "__torch_function__":
            frame = frame.f_back
        self.caller = None
        while frame is not None and frame.f_code is not MODULE_CALL:
            code = frame.f_code
            # Another mode may sit between this one and the code that made the call.
            if code.co_name != "__torch_function__" and not code.co_filename.startswith(
                _TORCH_FOLDER
            ):
                self.caller = frame
                break
            frame = frame.f_back
        line = self.caller and (self.caller.f_code.co_filename, self.caller.f_lineno)
        self.seen[self.path, name, line] += 1
        return Site(self.path, name, line, self.seen[self.path, name, line])

    @contextmanager
    def watching(self) -> Iterator[None]:
        """The block in which it sees the calls of this thread."""
        # Hooks of our own would switch off the fast path of torch's transformer layers.
        places = [(module, CALL_OVERRIDE) for module in self.modules.values()]
        if self.sees_forward_calls:  # but a compiled module would be compiled again
            places += [(each, "forward") for each, _ in places if not is_compiled(each)]
        _wrap(places)
        try:
            with (
                _observed_by((*_thread.observers, self)),
                self if self.sees_functions else nullcontext(),
            ):
                yield
        finally:
            self.caller = None
            _unwrap(places)

    def switch(self, is_on: bool, wanted: bool) -> bool:
        """Start or stop seeing functions, unless another mode is in the way. Returns the state."""
        if wanted and not is_on:
            self.__enter__()
        elif is_on and not wanted:
            if innermost_function_mode() is not self:
                return True
            self.__exit__(None, None, None)
        return wanted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ is _SHAPE:
            name = "size"
        if name == "__get__" or self not in _thread.observers:
            return func(*args, **(kwargs or {}))
        return self.on_function(name, func, args, kwargs or {})


@contextmanager
def _observed_by(observers: tuple[Observer, ...]) -> Iterator[None]:
    before, _thread.observers = _thread.observers, observers
    try:
        yield
    finally:
        _thread.observers = before


def is_observing(observer: Observer) -> bool:
    return observer in _thread.observers


def unobserved() -> Any:
    """A block that the observers which are already watching do not see."""
    return _observed_by(())


def observed_call(
    module: nn.Module,
    run: Callable[..., Any],
    args: Any,
    kwargs: Any,
    observers: Sequence[Observer] | None = None,
) -> Any:
    """Make a module's call through each observer that knows the module, the outermost first."""
    observers = _thread.observers if observers is None else observers
    for at, observer in enumerate(observers):
        if observer._running is module or (path := observer.path_of(module)) is None:
            continue
        inner, outer = observers[at + 1 :], (observer.path, observer._running)
        observer.path, observer._running = path, module
        try:
            rest = lambda *a, **k: observed_call(module, run, a, k, inner)  # noqa: E731, B023
            return observer.on_module(module, rest if inner else run, args, kwargs)
        finally:
            observer.path, observer._running = outer
    return run(*args, **kwargs)


def is_compiled(module: nn.Module) -> bool:
    """Whether a module runs its submodules as part of one compiled or scripted program."""
    entry = _wrapped.get((id(module), CALL_OVERRIDE), [0, vars(module).get(CALL_OVERRIDE)])[1]
    is_wrapper = COMPILED_CHILD in child_table(module)
    return bool(entry) or is_wrapper or isinstance(module, torch.jit.ScriptModule)


def _wrapper(module: nn.Module, entry: str) -> Callable[..., Any]:
    run = module.forward if entry == "forward" else vars(module).get(entry) or plain_call(module)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return run(*args, **kwargs)
        return observed_call(module, run, args, kwargs)

    # Others read the signature of `forward`.
    return functools.wraps(run)(wrapper) if entry == "forward" else wrapper


def _wrap(places: list[tuple[nn.Module, str]]) -> None:
    with _lock:
        for module, entry in places:
            if (id(module), entry) not in _wrapped:
                _wrapped[id(module), entry] = [0, vars(module).get(entry)]
                vars(module)[entry] = _wrapper(module, entry)
            _wrapped[id(module), entry][0] += 1


def _unwrap(places: list[tuple[nn.Module, str]]) -> None:
    with _lock:
        for module, entry in places:
            record = _wrapped[id(module), entry]
            record[0] -= 1
            if not record[0]:
                del _wrapped[id(module), entry]
                if record[1] is None:
                    vars(module).pop(entry, None)
                else:
                    vars(module)[entry] = record[1]
