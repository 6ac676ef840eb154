"""Keeping sizes symbolic through the built-ins that would make constants of them."""

import builtins
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

_len = len


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else _len(value)


class _AsInt(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_symbol = args and isinstance(args[0], torch.SymInt | torch.SymFloat)
        return torch.sym_int(*args) if is_symbol else int(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, int)


class _Int(metaclass=_AsInt):
    pass


@contextmanager
def sizes_kept_symbolic(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Here `len` of a tensor, and `int` in the files of these modules, pass a symbol on."""
    names = {base.__module__ for module in modules for base in type(module).__mro__}
    names = {
        name for name in names if name.partition(".")[0] not in ("torch", "lengthwise", "builtins")
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(builtins, "len", _length))
        for file in filter(None, map(sys.modules.get, names)):
            if "int" not in vars(file):
                stack.enter_context(mock.patch.object(file, "int", _Int, create=True))
        yield
