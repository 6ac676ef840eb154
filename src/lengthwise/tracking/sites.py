"""Naming the tensor operations of a forward pass, so that two passes can be compared."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_TORCH_FOLDER = str(Path(torch.__file__).parent / "_")[:-1]
_MODULE_CALL = nn.Module._call_impl.__code__
_SHAPE = torch.Tensor.shape


class Site(NamedTuple):
    """One call of a torch function: in which module, from which line, and for which time."""

    module: nn.Module | None
    function: str
    line: tuple[int, int] | None
    repeat: int


class _Nesting(threading.local):
    depth = 0


_nesting = _Nesting()


@contextmanager
def aside() -> Iterator[None]:
    """Hide the operations in this block from the `SiteMode`s that are already watching."""
    _nesting.depth += 1
    try:
        yield
    finally:
        _nesting.depth -= 1


class SiteMode(TorchFunctionMode):
    """Hands each torch function called in its block to `visit`, along with its site."""

    def __init__(self) -> None:
        super().__init__()
        self._depth = _nesting.depth
        self._seen: Counter[Hashable] = Counter()
        self._entry: FrameType | None = None
        self.caller: FrameType | None = None

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` under this mode."""
        self._entry = sys._getframe()
        try:
            with self:
                return function(*args)
        finally:
            self._entry = self.caller = None

    def calls(self) -> set[Hashable]:
        """The places that were visited, each with whether that was more than once."""
        return {(place, times > 1) for place, times in self._seen.items()}

    def watches(self, name: str) -> bool:
        """Whether to visit the functions of this name."""
        return name != "__get__"

    def visit(self, site: Site, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Stand in for `function(*args, **kwargs)`."""
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ is _SHAPE:
            name = "size"
        if self._depth != _nesting.depth or not self.watches(name):
            return func(*args, **(kwargs or {}))
        return self.visit(self._locate(name), func, args, kwargs or {})

    def _locate(self, name: str) -> Site:
        frame: FrameType | None = sys._getframe(1)
        self.caller = module = None
        while frame is not None and frame is not self._entry and module is None:
            code = frame.f_code
            if code is _MODULE_CALL:
                module = frame.f_locals["self"]
            elif self.caller is None and not code.co_filename.startswith(_TORCH_FOLDER):
                # Another mode may sit between this one and the code that made the call.
                self.caller = None if code.co_name == "__torch_function__" else frame
            frame = frame.f_back
        place = (module, name, self.caller and (id(self.caller.f_code), self.caller.f_lineno))
        self._seen[place] += 1
        return Site(*place, self._seen[place])
