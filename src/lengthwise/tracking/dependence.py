"""Following through a real pass how far each value reaches into the input's past or future.

Gradients cannot show that: they vanish in a ReLU, stop at a codebook, and see a decibel floor only
where it bites. So each storage gets marks beside it, and `influence` says what an operator does to
them. An operator that has no rule is taken to join everything.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lengthwise.probing.determinism import FixedDraws
from lengthwise.probing.nested import is_dense
from lengthwise.probing.observers import is_observing
from lengthwise.torch_private import (
    DispatchMode,
    EagerDispatchMode,
    decomposition_of,
    is_composite,
    pytree,
    schema_of,
    without_modes,
)
from lengthwise.tracking import influence
from lengthwise.tracking.recorder import RECURRENT, is_packed

_LEAVING_TORCH = ("tolist", "numpy", "__array__")


class Dependence(FixedDraws):
    """Watches a pass on an utterance of `length` steps.

    Attributes:
        joiner: The path and the operator at which every step first came to depend on the far end.
        operators: How many it has followed.
    """

    def __init__(self, modules: Mapping[str, nn.Module], length: int) -> None:
        super().__init__(modules=modules)
        self.length, self.operators = length, 0
        self.joiner: tuple[str, str] | None = None
        self._marks: WeakKeyDictionary[Any, Tensor] = WeakKeyDictionary()
        # Once Python has read a value, anything after that may depend on it.
        self._read_by_python = 0.0
        self._is_paused = False

    def mark(self, data: Tensor, time_dim: int, backwards: bool = False) -> None:
        """Number the steps of the input from 1: from its start, or `backwards` from its end."""
        with self.paused():
            steps = torch.arange(1, self.length + 1, device=data.device, dtype=torch.float32)
            shape = [-1 if axis == time_dim else 1 for axis in range(data.ndim)]
            self._write(data, (steps.flip(0) if backwards else steps).view(shape))

    def along(self, value: Tensor, axis: int) -> Tensor:
        """For each step on an axis, the highest number that it depends on; zero for none."""
        with self.paused():
            marks = self._read(value).movedim(axis, 0).reshape(value.shape[axis], -1).amax(1)
            return marks.clamp(min=self._read_by_python).long().cpu()

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            with without_modes():
                yield
        finally:
            self._is_paused = before

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Fused attention is another operator on each device; spelt out, it needs no rule.
        with super().watching(), sdpa_kernel(SDPBackend.MATH), _Operators(self):
            yield

    def _view(self, value: Tensor, marks: Tensor) -> Tensor:
        """The part of a storage's marks that lies under a value, so that views cost nothing."""
        parts = 1 + value.is_complex()
        strides = [stride * parts for stride in value.stride()]
        return marks.as_strided(
            (*value.shape, parts), (*strides, 1), value.storage_offset() * parts
        )

    def _is_marked(self, value: object) -> bool:
        return is_dense(value) and value.untyped_storage() in self._marks  # type: ignore[attr-defined]

    def _read(self, value: Tensor) -> Tensor:
        if not self._is_marked(value):
            return value.new_zeros((), dtype=torch.float32).expand(value.shape)
        return self._view(value, self._marks[value.untyped_storage()])[..., 0]

    def _write(self, value: Tensor, marks: Tensor) -> None:
        storage = value.untyped_storage()
        if storage not in self._marks:
            if not marks.any():
                return
            size = storage.nbytes() // value.element_size() * (1 + value.is_complex())
            self._marks[storage] = value.new_zeros(size, dtype=torch.float32)
        self._view(value, self._marks[storage]).copy_(marks[..., None].clone())

    def _highest(self, values: Any) -> float:
        marked = [
            each for each in pytree.tree_leaves(values) if self._is_marked(each) and each.numel()
        ]
        return max((float(self._read(each).max()) for each in marked), default=0)

    def _note_joining(self, name: str, given: Any, marks: Tensor) -> None:
        def lowest(each: Tensor) -> float:
            return float(each.masked_fill(each == 0, self.length).min()) if each.numel() else 0

        if self.joiner is None and marks.any() and lowest(marks) > self.length * 3 / 4:
            before = [
                lowest(self._read(v)) for v in pytree.tree_leaves(given) if self._is_marked(v)
            ]
            if min(before, default=self.length) < self.length / 4:
                self.joiner = self.path, name

    def _leave_torch(self, name: str, given: Any) -> None:
        self._read_by_python = max(self._read_by_python, self._highest(given))
        if self._read_by_python > self.length * 3 / 4:
            self.joiner = self.joiner or (self.path, name)

    def on_function(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name in _LEAVING_TORCH and not self._is_paused:
            with self.paused():
                self._leave_torch(name, args)
        if name not in RECURRENT or self._is_paused:
            return super().on_function(name, function, args, kwargs)
        # Each device has its own operators for these, and some would go step by step.
        with self.paused():
            states, *last = result = function(*args, **kwargs)
            marks, rows = self._read(args[0]), int(args[1][0]) if is_packed(args) else 0
            if rows:
                marks = influence.recurrent(marks.unflatten(0, (-1, rows)), 0, args[-1])
                marks = marks.expand(len(states) // rows, -1, -1).flatten(0, 1)
            else:
                marks = influence.recurrent(marks, int(args[-1]), args[-2])
            marks = marks.clamp(min=self._highest(args[1:]))
            self._note_joining(name, args[0], marks)
            self._write(states, marks)
            for each in last:
                self._write(each, marks.max())
        return result

    def on_operator(self, mode: DispatchMode, function: Any, args: Any, kwargs: Any) -> Any:
        if self._is_paused or torch.Tag.inplace_view in function.tags or not is_observing(self):
            return function(*args, **kwargs)
        with without_modes():
            if not any(map(self._is_marked, pytree.tree_leaves((args, kwargs)))):
                return function(*args, **kwargs)
            self.operators += 1
            name = function.overloadpacket.__name__.rstrip("_")
            rule = influence.RULES.get(name)
            # `reshape` and `to` may or may not copy, so they are spelt out first.
            if function.is_view and not is_composite(function):
                return function(*args, **kwargs)
            if rule is None and torch.Tag.pointwise in function.tags:
                rule = influence.pointwise
            if rule is None and (parts := _in_parts(function)):
                with mode:
                    if (result := parts(*args, **kwargs)) is not NotImplemented:
                        return result
            result = function(*args, **kwargs)
            self._follow(name, rule, function, args, kwargs, result)
            return result

    def _follow(
        self, name: str, rule: Any, function: Any, args: Any, kwargs: Any, result: Any
    ) -> None:
        names = [each.name for each in schema_of(function).arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        results = [each for each in pytree.tree_leaves(result) if is_dense(each)]
        if not results:
            self._leave_torch(name, given)
            return
        is_fresh = not (self._is_marked(results[0]) and not schema_of(function).is_mutable)
        if not results[0].numel() or not is_fresh:  # a view that its schema does not declare
            return
        if rule is not influence.moved:
            given.pop("out", None)
        marks = rule and rule(influence.OperatorCall(name, function, given, results[0], self._read))
        highest = self._highest(given) if marks is None or len(results) > 1 else 0
        everything = results[0].new_full((), highest, dtype=torch.float32)
        if marks is None or rule in influence.JOINING:
            self._note_joining(name, given, everything if marks is None else marks)
        for each in results[:1] if rule is influence.moved else results:
            is_alike = marks is not None and each.shape == results[0].shape
            self._write(each, marks if is_alike else everything)


class _Operators(EagerDispatchMode):
    def __init__(self, dependence: Dependence) -> None:
        super().__init__()
        self._dependence = dependence

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._dependence.on_operator(self, func, args, kwargs or {})


def _in_parts(function: Any) -> Callable[..., Any] | None:
    """torch's own way to spell an operator in simpler ones."""
    if function.namespace == "prims":
        return getattr(function, "prim_impl", None)
    # In inference mode, even `linear` arrives whole.
    if is_composite(function):
        return function.decompose
    return decomposition_of(function)


def with_trained_weights(weight: Tensor) -> Tensor:
    """A weight that starts at zero will not stay so, and must not hide what lies behind it."""
    if not weight.requires_grad or weight.all():
        return weight
    return weight.masked_fill(weight == 0, 1e-3)
