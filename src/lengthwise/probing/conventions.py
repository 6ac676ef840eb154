"""How to hand a stage its lengths, and how to read what it returns."""

import inspect
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData
from lengthwise.torch_private import unwrap_compiled

Stage = Callable[..., Any]
# "mask" is a batch × time mask whose meaning is still to be found, as one of the two after it.
LengthsKind = Literal[
    "tensor",
    "padded",
    "relative",
    "counts",
    "attention_mask",
    "mask",
    "true_for_real",
    "true_for_padding",
]

_LENGTHS_NAME = re.compile(r"(^|_)([a-z]?lens|len|lengths?|counts)$")
_SETTING_NAME = re.compile(r"^(max|min|hop|win|window|frame|chunk|context|target)_(len|length)$")
_MASK_NAME = re.compile(r"(x_|xs_|.*pad_|.*padding_)?masks?")
_KIND_BY_PACKAGE: dict[str, LengthsKind] = {"speechbrain": "relative", "torchaudio": "counts"}
_MAIN_OUTPUTS = ("last_hidden_state", "logits")


@dataclass(frozen=True)
class Convention:
    """What a stage wants beside its data, and the argument (None: the second) that takes it.

    `form` is how the stage's caller gives its lengths: their type, their sizes after the batch
    axis, with -1 for time, and whether they are on the CPU.
    """

    kind: LengthsKind
    argument: str | None = None
    form: tuple[torch.dtype, tuple[int, ...], bool] | None = None

    def without_lengths(self) -> "Convention":
        return replace(self, kind="tensor", argument=None, form=None)

    def lengths(self, padded: PaddedData) -> Tensor:
        """The relative lengths, counts or mask that the stage wants."""
        if self.kind in ("relative", "counts"):
            lengths = padded.lengths if self.kind == "relative" else padded.counts
        elif self.kind == "attention_mask":
            lengths = padded.mask().long()
        else:
            lengths = padded.mask() if self.kind == "true_for_real" else ~padded.mask()
        if self.form is None:
            return lengths
        dtype, sizes, on_cpu = self.form
        if sizes:
            lengths = lengths[(slice(None), *[slice(None) if n < 0 else None for n in sizes])]
        return lengths.expand(-1, *sizes).to("cpu" if on_cpu else lengths.device, dtype)

    def with_other_arguments(self, padded: PaddedData) -> PaddedData:
        """A probe, bound to the call's other arguments if it has any."""
        return padded

    def call(self, stage: Stage, padded: PaddedData, batch_dim: int = 0) -> Any:
        """Call `stage` on `padded`, with the batch moved to `batch_dim`."""
        if self.kind == "tensor" and not batch_dim and is_sealed_in_place(stage):
            return stage(padded)
        args, kwargs = self.arguments(padded, batch_dim)
        return stage(*args, **kwargs)

    def arguments(
        self, padded: PaddedData, batch_dim: int = 0
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments of that call."""
        if self.kind == "padded":
            return (padded,), {}
        data = padded.data.movedim(0, batch_dim) if batch_dim else padded.data
        if self.kind == "tensor":
            return (data,), {}
        if self.argument is None:
            return (data, self.lengths(padded)), {}
        return (data,), {self.argument: self.lengths(padded)}


class Function(nn.Module):
    """A plain function as a stage."""

    def __init__(self, function: Stage) -> None:
        super().__init__()
        self.func = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)

    def extra_repr(self) -> str:
        return describe(self.func)


class _WithLengths(nn.Module):
    kind: ClassVar[LengthsKind]

    def __init__(self, module: nn.Module | Stage, argument: str | None = None) -> None:
        super().__init__()
        if not callable(module):
            raise TypeError(f"{type(self).__name__} takes a module or function, got {module!r}.")
        self.module = module
        self.argument = argument or lengths_argument(module)

    def forward(self, data: Tensor, lengths: Tensor) -> Any:
        """Call the module on a tensor and its lengths: relative or counts, as the wrapper says."""
        if self.argument is None:
            return self.module(data, lengths)
        return self.module(data, **{self.argument: lengths})


class WithRelative(_WithLengths):
    """Says that the lengths argument of `module` takes relative lengths.

    In a `Chain`, the wrapper adds nothing to the `state_dict` keys.

    Args:
        module: A module or function.
        argument: The argument's name. By default it is the one named like lengths, or else the
            second.

    Attributes:
        kind: Always "relative".
    """

    kind = "relative"


class WithCounts(_WithLengths):
    """Says that the lengths argument of `module` takes counts.

    In a `Chain`, the wrapper adds nothing to the `state_dict` keys.

    Args:
        module: A module or function.
        argument: The argument's name. By default it is the one named like lengths, or else the
            second.

    Attributes:
        kind: Always "counts".
    """

    kind = "counts"


def unwrap(stage: Stage) -> tuple[Stage, Convention]:
    """The callable inside `WithRelative` or `WithCounts`, if any, and how it is called."""
    if isinstance(stage, _WithLengths):
        return stage.module, Convention(stage.kind, stage.argument)
    return stage, convention_of(stage)


def convention_of(stage: Stage) -> Convention:
    """How `stage` is called. Raises if it takes lengths and does not show of which kind."""
    if isinstance(stage, _WithLengths):
        return Convention(stage.kind)
    parameters = parameters_of(stage)
    if parameters and "PaddedData" in str(parameters[0].annotation):
        return Convention("padded")
    package = str(getattr(_forward(stage), "__module__", "")).partition(".")[0]
    if argument := lengths_argument(stage):
        if package in _KIND_BY_PACKAGE:
            return Convention(_KIND_BY_PACKAGE[package], argument)
        raise LengthError(
            f"{describe(stage)} takes `{argument}`, which could be relative lengths or counts. Say "
            "which: wrap it in lengthwise.WithRelative(...) or lengthwise.WithCounts(...), or in "
            "torch.nn.Sequential(...) to pass none."
        )
    for parameter in parameters[1:]:
        if parameter.name.endswith("key_padding_mask"):
            return Convention("true_for_padding", parameter.name)
        # The inner layers of these packages use the name for an additive, square mask.
        is_model = hasattr(getattr(stage, "module", stage), "main_input_name")
        inner = package in ("transformers", "torchaudio") and not is_model
        if parameter.name == "attention_mask" and not inner:
            return Convention("attention_mask", parameter.name)
    for parameter in parameters[1:]:
        if _MASK_NAME.fullmatch(parameter.name) and parameter.default in (None, parameter.empty):
            return Convention("mask", parameter.name)
    return Convention("tensor")


def is_sealed_in_place(stage: object) -> bool:
    """Whether `seal_` has changed this module or method, which then takes a `PaddedData` too."""
    method = vars(stage).get("forward") if isinstance(stage, nn.Module) else stage
    if method is None:  # torch 2.11 cannot compile the next line for None
        return False
    return hasattr(type(getattr(method, "__wrapped__", method)), "unsealed")


def is_optional(stage: Stage, argument: str | None) -> bool:
    """Whether this argument of `stage` is None by default."""
    return any(each.name == argument and each.default is None for each in parameters_of(stage))


def lengths_argument(stage: Stage) -> str | None:
    """The name of the argument of `stage` that takes lengths, relative or counts, if one does."""
    for parameter in parameters_of(stage)[1:]:
        annotation = str(parameter.annotation)
        is_setting = (
            _SETTING_NAME.match(parameter.name)
            or parameter.default not in (None, parameter.empty)
            or (re.search(r"\bint\b", annotation) and not re.search(r"Tensor|\[int", annotation))
            or "Optional[int]" in annotation
        )
        if _LENGTHS_NAME.search(parameter.name) and not is_setting:
            return parameter.name
    return None


def main_output(output: Any) -> Tensor | PaddedData | None:
    """The signal in what a stage returned: the leading tensor that is not a loss."""
    if isinstance(output, Tensor | PaddedData):
        return output
    output = output._asdict() if hasattr(output, "_asdict") else output
    if isinstance(output, Mapping):
        named = [output[key] for key in _MAIN_OUTPUTS if key in output]
        output = named or [output[key] for key in output if "loss" not in str(key)]
    if not isinstance(output, tuple | list) or not output:
        return None
    is_loss = isinstance(output[0], Tensor) and not output[0].ndim and len(output) > 1
    return main_output(output[1:] if is_loss else output[0])


def returned_lengths(output: Any, batch_size: int) -> Tensor | None:
    """The lengths, relative or counts, of a stage that returns `(data, lengths, ...)`."""
    lengths = output[1] if isinstance(output, tuple | list) and len(output) > 1 else None
    return lengths if isinstance(lengths, Tensor) and lengths.shape == (batch_size,) else None


def signature_of(padded: PaddedData) -> tuple[Hashable, ...]:
    """All that probing depends on: everything about a batch but its size, counts and values."""
    data = padded.data
    others = tuple(int(n) for axis, n in enumerate(data.shape) if 0 < axis != padded.time_dim)
    return others, padded.time_dim, data.dtype, data.device.type


def batch_first_axis(axis: int, batch_dim: int) -> int:
    """Where an axis of a tensor is once its batch axis has been moved to the front."""
    return axis + (axis < batch_dim)


def describe(stage: object) -> str:
    """A stage's class or function name, for messages."""
    if isinstance(stage, _WithLengths):
        return describe(stage.module)
    function = getattr(stage, "func", stage)
    return getattr(function, "__name__", type(function).__name__)


def _forward(stage: Stage) -> Stage:
    stage = unwrap_compiled(stage)  # torch.compile's wrapper hides the signature
    stage = stage.func if isinstance(stage, Function) else stage
    return stage.forward if isinstance(stage, nn.Module) else stage


def parameters_of(stage: Stage) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(_forward(stage)).parameters.values())
    except (TypeError, ValueError):  # built-in functions have no signature
        return []
