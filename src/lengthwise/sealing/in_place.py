"""Sealing a module where it stands, so that the code around it stays as it is."""

import dis
import inspect
import re
import warnings
from collections.abc import Callable
from itertools import pairwise
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import nn

from lengthwise.errors import SealError
from lengthwise.padded import PaddedData
from lengthwise.padded.data import require_padded
from lengthwise.probing.arguments import BoundSequence, sequences
from lengthwise.probing.conventions import Convention, WithCounts, WithRelative
from lengthwise.probing.observers import observed_call
from lengthwise.probing.reachable import is_sealed
from lengthwise.probing.threads import in_sandbox, in_seal, inside_seal
from lengthwise.sealing.call_reader import CallReader
from lengthwise.sealing.known_lengths import KnownLengths
from lengthwise.sealing.results import Result
from lengthwise.sealing.sealed import CHECK_EVERY, Sealed, require_interval
from lengthwise.torch_private import COMPILED_CHILD, child_table

Module = TypeVar("Module", bound=nn.Module)

_FRAMEWORKS = re.compile(r"(torch|(pytorch_)?lightning|huggingface_hub)\.|transformers\.(?!models)")


class _StandIn(Sealed):
    """Runs one method of the original. To observers, a call's arguments are one `PaddedData`."""

    def __init__(self, method: "Method") -> None:
        module, name, options = method.module, method.__name__, method.options
        super().__init__(module, Convention("tensor"))
        self._fallback, self._check_every = options["fallback"], options["check_every"]
        declared = options["declared"] if name == "forward" else None
        self.reader = CallReader(module, name, declared, options["time_dim"])
        self.known: KnownLengths | None = None

    def forward(self, padded: PaddedData) -> Any:  # type: ignore[override]
        return observed_call(self, self._run, (padded,), {})

    def _answer(self, result: Result) -> Any:
        if self.known and not torch.compiler.is_compiling():
            self.known.add(result.main)
        return result.whole

    def _input(self, args: Any, kwargs: Any) -> PaddedData:
        if args and isinstance(args[0], BoundSequence):
            return self._tied(args[0])
        if (padded := self.reader.read(self.reader.named(args, kwargs), self.known)) is None:
            raise SealError(
                f"Sealed {self.reader.title} got no lengths that it has read before. "
                "Run it on one batch first, with its lengths."
            )
        return self._tied(padded)

    def _eagerly(self, /, *args: Any, **kwargs: Any) -> Any:
        method = inspect.unwrap(vars(self.original)[self.reader.method])
        with inside_seal():
            if getattr(self.original, "ignores_padding", False):
                return self._answer(Result(*[method.unsealed(*args, **kwargs)] * 2))
            padded = self.reader.read(call := self.reader.named(args, kwargs), self.known)
        if padded is None:
            is_due = not (method.options.get("has_warned") or in_sandbox())
            if is_due and self.reader.may_be_padded(call, self.known):
                method.options["has_warned"] = True
                warnings.warn(
                    f"Sealed {self.reader.title} got a batch that looks padded, with no lengths "
                    "that it can read, so it cannot be repaired. Pass its counts or its mask of "
                    "zeros and ones, or a PaddedData in place of the tensor.",
                    stacklevel=4,
                )
            return method.unsealed(*args, **kwargs)
        if not self.known and all(s.host_counts.tolist() == [s.width] for s in sequences(padded)):
            return method.unrepaired(padded)  # one utterance alone is the truth
        return self.forward(padded)


class Method:
    """A sealed method, such as `module.forward` after `seal_`. It is called like the original."""

    def __init__(self, module: nn.Module, name: str, options: dict[str, Any]) -> None:
        # All the sealed methods of a module hold the same `options`.
        self.module, self.__name__, self.options = module, name, options
        # What another library had put there.
        self.replaced = vars(module).get(name)
        self.__module__, self.__doc__ = self.unsealed.__module__, self.unsealed.__doc__
        self._made: list[_StandIn] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_made": []}

    @property
    def unsealed(self) -> Callable[..., Any]:
        return self.replaced or getattr(type(self.module), self.__name__).__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.unsealed)

    @property
    def __code__(self) -> CodeType:  # torch.export reads it
        return inspect.unwrap(self.unsealed).__code__

    @property
    def stand_in(self) -> _StandIn:
        # In a list, so that it is not taken for a part of the module.
        if not self._made:
            self._made.append(_StandIn(self))
        return self._made[0]

    @property
    def repairs(self) -> dict[str, str]:
        """By dotted name, each submodule's rung, as for `seal`."""
        return self.stand_in.repairs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not self._made:
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling() or not in_seal():
            return self.stand_in._dispatch(args, kwargs)
        if not any(isinstance(each, PaddedData) for each in (*args, *kwargs.values())):
            return self.unsealed(*args, **kwargs)
        reader = self.stand_in.reader
        return self.unrepaired(reader.read(reader.named(args, kwargs), None))

    def unrepaired(self, padded: Any) -> Any:
        """Make the call with plain tensors. A mask of unknown meaning is left out."""
        conventions = padded.arguments.conventions
        bare = {
            name: convention.without_lengths()
            for name, convention in conventions.items()
            if convention.kind == "mask"
        }
        args, kwargs = padded.arguments.handed(bare)
        with inside_seal():
            return self.unsealed(*args, **kwargs)


def _names_in(code: CodeType, own: str) -> set[str]:
    inner = [_names_in(each, own) for each in code.co_consts if isinstance(each, CodeType)]
    steps = list(dis.get_instructions(code))
    # Where `self` is used whole, it may be called.
    calls = any(
        a.argval == own
        and a.opname.startswith("LOAD")
        and not b.opname.endswith(("_ATTR", "_METHOD"))
        for a, b in pairwise(steps)
    )
    return set(code.co_names).union(*inner, ["forward"] * calls)


def _entries(module: nn.Module) -> list[str]:
    """`forward`, `generate`, and the public methods that run it or a submodule on an input."""
    classes = type(module).__mro__
    given = {n for c in classes if _FRAMEWORKS.match(c.__module__) for n in vars(c)} - {"generate"}
    functions = {n: f for c in classes[::-1] for n, f in vars(c).items() if inspect.isfunction(f)}
    codes = {n: inspect.unwrap(f).__code__ for n, f in functions.items() if n not in given}
    uses = {name: _names_in(code, (*code.co_varnames, "")[0]) for name, code in codes.items()}
    reaching = {"forward", *child_table(module)}
    while more := {name for name in uses.keys() - reaching if uses[name] & reaching}:
        reaching |= more
    return ["forward"] + [
        name
        for name, code in codes.items()
        if name == "generate" or (name in reaching and name[0] != "_" and code.co_argcount > 1)
    ]


def methods_of(module: nn.Module) -> list[Method]:
    return [each for each in vars(_target(module)).values() if isinstance(each, Method)]


def declared_lengths(module: Any) -> Any:
    """A module that was sealed in place, with what is known of its lengths: relative or counts."""
    for method in methods_of(module) if isinstance(module, nn.Module) else ():
        convention = method.options["declared"] or method.stand_in.reader.latest_convention
        if (
            method.__name__ == "forward"
            and convention
            and convention.kind in ("relative", "counts")
        ):
            return (WithCounts if convention.kind == "counts" else WithRelative)(
                method.module, convention.argument
            )
    return _target(module) if isinstance(module, nn.Module) and methods_of(module) else module


def _target(module: nn.Module) -> nn.Module:
    """Behind the wrappers that pass every argument on: those of torch.compile, DDP and PEFT."""
    if isinstance(module, nn.parallel.DistributedDataParallel | WithCounts | WithRelative):
        return _target(module.module)  # type: ignore[arg-type]
    if COMPILED_CHILD in child_table(module):
        return _target(module.get_submodule(COMPILED_CHILD))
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

    >>> norm = seal_(nn.GroupNorm(1, 1))
    >>> norm(PaddedData.from_counts(torch.tensor([[[1.0, 3, 0]]]), [2], time_dim=2)).data.round()
    tensor([[[-1.,  1.,  0.]]])

    Args:
        module: What to seal, and what is returned. `unseal_` undoes it.
        example: A batch on which to verify `forward` now.
        fallback: If False, raise `SealError` where a submodule would run alone.
        check_every: Compare an utterance with running alone every so many batches; 0 for never.
        time_dim: The time axis of its first argument, where the lengths leave that open.

    Returns:
        `module` itself.

    Raises:
        SealError: Now if there is an `example`, or else on a batch: if a submodule can be neither
            masked nor run alone.
        TypeError: If `module` is scripted or is no module. Use `seal` for those.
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
        vars(target)["forward"].stand_in._verify(require_padded(example, "seal_"))
    return module


def unseal_(module: Module) -> Module:
    """Undo `seal_`.

    Args:
        module: The sealed module. One that is not sealed stays as it is.

    Returns:
        `module` itself.
    """
    for method in methods_of(module):
        del vars(method.module)[method.__name__]
        if method.replaced is not None:
            vars(method.module)[method.__name__] = method.replaced
    return module
