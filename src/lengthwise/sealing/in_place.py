"""Sealing a module where it stands, so that the code around it stays as it is."""

import inspect
import warnings
from collections.abc import Callable
from functools import cached_property
from types import CodeType
from typing import Any, TypeVar

from torch import nn

from lengthwise.padded import PaddedData
from lengthwise.padded.data import require_padded
from lengthwise.probing.arguments import Accompanied, Arguments
from lengthwise.probing.conventions import Convention, WithCounts, WithRelative
from lengthwise.probing.reachable import is_sealed
from lengthwise.probing.threads import in_sandbox, in_seal, inside_seal
from lengthwise.sealing.known_lengths import KnownLengths
from lengthwise.sealing.reading import Reader, looks_padded
from lengthwise.sealing.results import Result
from lengthwise.sealing.sealed import CHECK_EVERY, Sealed, require_interval

Module = TypeVar("Module", bound=nn.Module)

_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning")


class _StandIn(Sealed):
    """Runs one method of the original, for which it gets all arguments as one `PaddedData`."""

    known: KnownLengths | None = None

    def _answer(self, result: Result) -> Any:
        if self.known:
            self.known.add(result.main)
        return result.whole


class Method:
    """Takes the place of one method on one module. Its other methods share the `options`."""

    def __init__(self, module: nn.Module, name: str, options: dict[str, Any]) -> None:
        self.module, self.__name__, self.options = module, name, options
        # What another library had put there.
        self.replaced = vars(module).get(name)
        self.__module__, self.__doc__ = self.unsealed.__module__, self.unsealed.__doc__

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_parts"}

    @property
    def unsealed(self) -> Callable[..., Any]:
        return self.replaced or getattr(type(self.module), self.__name__).__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.unsealed)

    @cached_property
    def _parts(self) -> tuple[Reader, _StandIn]:
        options, stand_in = self.options, _StandIn(self.module, Convention("tensor"))
        stand_in._fallback, stand_in._check_every = options["fallback"], options["check_every"]
        declared = options["declared"] if self.__name__ == "forward" else None
        return Reader(self.module, self.__name__, declared, options["time_dim"]), stand_in

    @property
    def repairs(self) -> dict[str, str]:
        """By dotted name, each submodule's rung, as for `seal`."""
        return self._parts[1].repairs

    def use(self, known: KnownLengths | None) -> None:
        """Look here for the counts of tensors that come without any."""
        self._parts[1].known = known

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if in_seal() and not any(isinstance(v, PaddedData) for v in (*args, *kwargs.values())):
            return self.unsealed(*args, **kwargs)
        (reader, stand_in), is_inner = self._parts, in_seal()
        with inside_seal():
            if getattr(self.module, "ignores_padding", False):
                return stand_in._answer(Result(*[self.unsealed(*args, **kwargs)] * 2))
            call = reader.named(args, kwargs)
            padded = reader.read(call, None if is_inner else stand_in.known)
        if not isinstance(padded, Accompanied):
            self._warn_if_padded(call)
            return self.unsealed(*args, **kwargs)
        if is_inner or (_is_alone(padded) and not stand_in.known):
            # A mask of unknown meaning is left out, as the caller left it out.
            ways = padded.arguments.ways
            bare = {n: way.without_lengths() for n, way in ways.items() if way.kind == "mask"}
            args, kwargs = padded.arguments.handed(bare)
            with inside_seal():
                return self.unsealed(*args, **kwargs)
        stand_in.training = self.module.training
        return stand_in.forward(padded)

    def _warn_if_padded(self, call: Arguments) -> None:
        if not self.options.get("has_warned") and not in_sandbox() and looks_padded(call):
            self.options["has_warned"] = True
            warnings.warn(
                f"Sealed {self._parts[0].title} got a batch that looks padded, with no lengths, "
                "so it cannot be repaired. Pass its mask or lengths, or a PaddedData in place of "
                "the tensor.",
                stacklevel=3,
            )


def _is_alone(padded: Accompanied) -> bool:
    values = padded.arguments.values
    return all(values[n].host_counts.tolist() == [values[n].width] for n in padded.arguments.ways)


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return set(code.co_names).union(*inner)


def _entries(module: nn.Module) -> list[str]:
    """`forward`, `generate`, and the public methods that take an input and name a submodule."""
    classes = type(module).__mro__
    given = {n for c in classes if c.__module__.split(".")[0] in _FRAMEWORKS for n in vars(c)}
    functions = {n: f for c in classes[::-1] for n, f in vars(c).items() if inspect.isfunction(f)}
    codes = {n: inspect.unwrap(f).__code__ for n, f in functions.items() if n not in given}
    uses, reaching = {name: _names_in(code) for name, code in codes.items()}, set(module._modules)
    while more := {name for name in uses.keys() - reaching if uses[name] & reaching}:
        reaching |= more
    return ["forward"] + [
        name
        for name, code in codes.items()
        if name == "generate" or (name in reaching and name[0] != "_" and code.co_argcount > 1)
    ]


def methods_of(module: nn.Module) -> list[Method]:
    return [each for each in vars(_target(module)).values() if isinstance(each, Method)]


def _target(module: nn.Module) -> nn.Module:
    """Behind the wrappers that pass every argument on: those of torch.compile, DDP and PEFT."""
    if isinstance(module, nn.parallel.DistributedDataParallel | WithCounts | WithRelative):
        return _target(module.module)  # type: ignore[arg-type]
    if "_orig_mod" in module._modules:
        return _target(module.get_submodule("_orig_mod"))
    is_adapted = hasattr(type(module), "get_base_model")
    return module.get_base_model() if is_adapted else module  # type: ignore[operator]


def seal_(
    module: Module,
    example: PaddedData | None = None,
    *,
    fallback: bool = True,
    check_every: int | None = CHECK_EVERY,
    time_dim: int | None = None,
) -> Module:
    """Make a module exact where it stands. It keeps its class, arguments, outputs and methods.

    The lengths come from its own mask or lengths argument, be they relative or counts, or from
    arguments that are given as `PaddedData`. The padding of its main output holds zeros.

    >>> import torch
    >>> norm = seal_(nn.GroupNorm(1, 1))
    >>> norm(PaddedData.from_counts(torch.tensor([[[1.0, 3, 0]]]), [2], time_dim=2)).data.round()
    tensor([[[-1.,  1.,  0.]]])

    Args:
        module: What to seal, and what is returned. `unseal_` undoes it.
        example: A batch on which to verify `forward` now.
        fallback: If False, raise `SealError` where a submodule would run alone.
        check_every: Compare an utterance with running alone every so many batches; 0 for never.
        time_dim: The time axis of its first argument, where the lengths leave that open.
    """
    if not isinstance(module, nn.Module) or hasattr(type(module), "original_name"):
        raise TypeError(
            f"seal_ takes a torch.nn.Module that is not scripted, but got {type(module).__name__}. "
            "Use seal, which returns a new module."
        )
    require_interval(check_every)
    declared = None
    if isinstance(module, WithCounts | WithRelative):
        declared = Convention(module.kind, module.argument)
    if is_sealed(target := _target(unseal_(module))):
        return module
    options = {
        "fallback": fallback,
        "check_every": check_every,
        "time_dim": time_dim,
        "declared": declared,
    }
    for name in _entries(target):
        vars(target)[name] = Method(target, name, options)
    if example is not None:
        reader, stand_in = vars(target)["forward"]._parts
        stand_in._verify(reader.read(reader.named([require_padded(example, "seal_")], {}), None))
    return module


def unseal_(module: Module) -> Module:
    """Undo `seal_`, and return the module. One that is not sealed stays as it is."""
    for method in methods_of(module):
        del vars(method.module)[method.__name__]
        if method.replaced is not None:
            vars(method.module)[method.__name__] = method.replaced
    return module
