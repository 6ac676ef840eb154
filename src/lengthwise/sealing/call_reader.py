"""Finding the sequences and their counts in a call that was not written for lengthwise."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData
from lengthwise.probing import binding
from lengthwise.probing.arguments import Arguments
from lengthwise.probing.call import some_of
from lengthwise.probing.conventions import Convention, convention_of, describe, parameters_of
from lengthwise.probing.length_detection import is_of_audio
from lengthwise.probing.nested import is_dense, is_number_list
from lengthwise.sealing.known_lengths import KnownLengths, looks_padded

# By name, how a sequence is handed its lengths, and its time axis.
Reading = dict[str, tuple[Convention, int]]


class CallReader:
    """Reads the calls of one method.

    Args:
        module: Whose method it is.
        method: Its name.
        declared: What `WithRelative` or `WithCounts` said of its lengths, if anything.
        time_dim: The time axis of its first argument, if the user said.
    """

    def __init__(
        self, module: nn.Module, method: str, declared: Convention | None, time_dim: int | None
    ) -> None:
        self._module, self.method, self._declared = module, method, declared
        self._function = module if method == "forward" else getattr(module, method)
        self._signature = {each.name: each for each in parameters_of(self._function)}
        self._time_dim, self.title = time_dim, f"{describe(module)}.{method}"
        self._axes: dict[tuple[str, int], int] = {}
        self._other_masks: set[str] = set()
        self._readings: dict[Hashable, Reading] = {}
        self._partners: dict[Hashable, dict[str, str]] = {}

    @property
    def latest_convention(self) -> Convention | None:
        """How the leading sequence has been handed its lengths, if it has been."""
        conventions = [next(iter(each.values()))[0] for each in self._readings.values() if each]
        return conventions[-1] if conventions else None

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """The call's arguments as they are, the main input first."""
        order = binding.positional_names(self._signature.values(), len(args))[: len(args)]
        values = {**dict(zip(order, args, strict=True)), **kwargs}
        first = *[*order, *self._signature][:1], getattr(self._module, "main_input_name", "")
        values = {name: values[name] for name in first if values.get(name) is not None} | values
        return Arguments(values, tuple(order), {}, method=self.method)

    def read(self, call: Arguments, known: KnownLengths | None) -> PaddedData | None:
        """The leading sequence, bound to the other arguments; None if no lengths are found."""
        if torch.compiler.is_compiling():
            return None if known else self._read_as_before(call)
        values, conventions = dict(call.values), {}
        for name, argument in self._lengths_names(call.values).items():
            value = call.values[name]
            found = value if isinstance(value, PaddedData) else None
            own, convention = self._stated(call, name, argument, found and found.time_dim) or (
                None,
                None,
            )
            # Trust counts. Relative lengths are wrong after a stride, so prefer known counts.
            if known and not found and (convention is None or convention.kind == "relative"):
                relative = torch.as_tensor(call.values[argument]) if convention else None
                axis = own.time_dim if own else self._axes.get((name, value.ndim))
                found = known.find(value, axis, relative)
            found = found or own
            if found:
                values[name], self._axes[name, found.data.ndim] = found, found.time_dim
                conventions[name] = convention or self._unsaid(
                    name, call, values.get(argument) is not None
                )
        self._readings[_form_of(call)] = {
            n: (w, values[n].time_dim) for n, w in conventions.items()
        }
        return self.assembled(call, values, conventions) if conventions else None

    def may_be_padded(self, call: Arguments, known: KnownLengths | None) -> bool:
        """Whether there is a sign of padding in a call in which `read` found no lengths."""
        name, data = next(iter(call.values.items()), ("", None))
        if not isinstance(data, Tensor) or not _is_batch(data) or len(data) < 2:
            return False
        given = call.values.get(self._lengths_names(call.values).get(name, ""))
        if (
            isinstance(given, Tensor)
            and given.shape[:1] == (len(data),)
            and (given != given[0]).any()
        ):
            return True
        alike = known.as_wide(data, self._axes.get((name, data.ndim))) if known else []
        return any(each.host_counts.min() < each.width for each in alike) or _ends_flat(data)

    def _stated(
        self, call: Arguments, name: str, argument: str, axis: Any
    ) -> tuple[PaddedData, Convention] | None:
        """A sequence with the counts that `argument` gives it, and the kind of those lengths."""
        value, given = call.values[name], call.values.get(argument)
        given = torch.tensor(given) if is_number_list(given) else given
        if not isinstance(given, Tensor) or not (
            convention := self._convention_of(value.data, argument, given)
        ):
            return None
        axis = axis or self._axis(call, name, convention, given)
        own = axis and self._counted(name, value, convention, given, axis)
        return (own, convention) if own else None

    def _read_as_before(self, call: Arguments) -> PaddedData | None:
        """Traced tensors have no values, so go by the latest real call of the same form."""
        values, conventions = dict(call.values), {}
        for name, (convention, axis) in self._readings.get(_form_of(call), {}).items():
            value, given, conventions[name] = (
                values[name],
                values.get(convention.argument or ""),
                convention,
            )
            if isinstance(value, PaddedData):
                continue
            if not isinstance(given, Tensor):
                return None
            if convention.kind == "relative":
                values[name] = PaddedData(value, given.flatten(), axis)
            else:
                values[name] = PaddedData.from_counts(value, counts_in(convention, given), axis)
        return self.assembled(call, values, conventions) if conventions else None

    def assembled(
        self, call: Arguments, values: dict[str, Any], conventions: dict[str, Convention]
    ) -> PaddedData:
        for convention in conventions.values():  # they are made anew from the counts
            values.pop(convention.argument or "", None)
        arguments = replace(call, values=values, conventions=conventions)
        binding.require_rows(arguments, self.title, scalars=True)
        return arguments.of()

    def _lengths_names(self, values: dict[str, Any]) -> dict[str, str]:
        """For each argument that may be a sequence, the one that would hold its lengths."""
        given = tuple([name for name, value in values.items() if value is not None])
        signals = tuple([name for name in given if _is_batch(values[name])])
        if (given, signals) not in self._partners:
            names = [n for n in signals if n == given[0] or not binding.is_lengths_name(n)]
            free, partners = [name for name in given if name not in names], {}
            for name in names:
                partners[name] = (binding.partner(name, free) or ("",))[0]
                free = [each for each in free if each != partners[name]]
            if given and partners.get(given[0]) == "":
                general = [n for n in free if binding.is_lengths_name(n) and is_of_audio(n)]
                said = self._declared and (self._declared.argument or [*given, ""][1])
                partners[given[0]] = said or min(general, key=len, default="")
            self._partners[given, signals] = partners
        return self._partners[given, signals]

    def _convention_of(self, data: Tensor, argument: str, given: Tensor) -> Convention | None:
        """What kind of lengths these are, going by their values; None if they are none."""
        if not given.ndim or given.is_complex():
            return None
        if len(given) != len(data):
            if given.ndim > 1:  # a causal mask, say
                return None
            raise LengthError(
                f"{self.title} got {len(given)} lengths as `{argument}` for shape "
                f"{tuple(data.shape)}. A sealed module needs the batch on the first axis."
            )
        sizes, kind = list(given.shape[1:]), "counts"
        if given.numel() == len(given) and "mask" not in argument:
            kind = "relative" if given.is_floating_point() and given.max() <= 1 + 1e-6 else kind
        elif (
            sizes
            and sizes[at := _mask_axis(given) - 1] in data.shape[1:]
            and given.ndim <= data.ndim
        ):
            is_real = "attention_mask" in argument or bool(given.flatten()[0])
            sizes[at], kind = -1, "true_for_real" if is_real else "true_for_padding"
        else:
            return None
        return Convention(kind, argument, (given.dtype, tuple(sizes), given.is_cpu))  # type: ignore[arg-type]

    def _counted(
        self,
        name: str,
        value: Tensor | PaddedData,
        convention: Convention,
        given: Tensor,
        axis: int,
    ) -> PaddedData | None:
        """The sequence with the counts that `given` holds, if they can be its counts."""
        data = value.data if isinstance(value, PaddedData) else value
        if convention.kind == "relative":
            return PaddedData(data, given.flatten(), axis)
        if convention.kind == "counts" and isinstance(
            value, PaddedData
        ):  # are they this sequence's?
            return value if (given.flatten().cpu() - value.host_counts).abs().max() <= 1 else None
        counts = counts_in(convention, given).cpu()
        if counts.max() > data.shape[axis] or (
            convention.kind != "counts" and given.shape[_mask_axis(given)] != data.shape[axis]
        ):
            return None
        padded = PaddedData.from_counts(data, counts, axis)
        argument, longest = str(convention.argument), int(counts.max())
        if convention.kind == "counts":
            if 3 * longest <= 2 * padded.width and not looks_padded(padded):
                raise LengthError(
                    f"{self.title} got `{argument}` of at most {longest} for `{name}`, whose "
                    f"{padded.width} steps do not look padded from there on. If those are counts "
                    "of something else, pass a PaddedData in place of the tensor."
                )
            return padded
        is_prefix = convention.lengths(padded).equal(given)
        if "attention_mask" not in argument and "pad" not in argument:
            # It may be for something else, and hide the ends of the rows by chance.
            keeps_longest = longest == padded.width and (
                convention.kind == "true_for_real" or not given.any()
            )
            if not is_prefix or not (keeps_longest or looks_padded(padded)):
                self._other_masks.add(argument)
            return None if argument in self._other_masks else padded
        if is_prefix:
            return padded
        raise LengthError(
            f"{self.title} got an `{convention.argument}` that does not keep the first steps "
            f"of each row of `{name}` and hide the rest. A sealed module needs padding on the "
            "right, and a mask of zeros and ones."
        )

    def _axis(
        self, call: Arguments, name: str, convention: Convention, given: Tensor
    ) -> int | None:
        """The time axis of a plain tensor: the only one that fits, or that may be of any size."""
        data: Tensor = call.values[name]
        if self._time_dim is not None and name == next(iter(call.values)):
            return self._time_dim % data.ndim
        if (name, data.ndim) in self._axes or data.ndim == 2:
            return self._axes.get((name, data.ndim), 1)
        stated = {"relative": 2, "counts": int(given.max())}.get(convention.kind)
        longest = stated or given.shape[_mask_axis(given)]
        axes = [axis for axis in range(1, data.ndim) if data.shape[axis] >= longest]
        if convention.kind.startswith("true"):
            axes = [axis for axis in axes if data.shape[axis] == longest]
        if len(axes) > 1:
            axes = [
                axis for axis in axes if self._takes_fewer(call, name, convention, axis)
            ] or axes
        if len(axes) > 1:
            axes = [axis for axis in axes if data.shape[axis] == longest] or axes
        if len(axes) > 1:
            raise LengthError(
                f"{self.title} got `{name}` of shape {tuple(data.shape)}, and time could be on "
                f"axis {' or '.join(map(str, axes))}. Give seal_ a time_dim, or pass a PaddedData."
            )
        return axes[0] if axes else None

    def _takes_fewer(self, call: Arguments, name: str, convention: Convention, axis: int) -> bool:
        data = call.values[name]
        whole = PaddedData.from_counts(data, [data.shape[axis]] * len(data), axis)
        whole = self.assembled(call, {**call.values, name: whole}, {name: convention})
        whole = binding.with_ties(whole, binding.find_ties(self._module, whole))
        rows, count = range(len(data)), whole.width * 3 // 4
        return binding.runs(self._module, some_of(whole, rows, [count] * len(data), count))

    def _unsaid(self, name: str, call: Arguments, is_taken: bool) -> Convention:
        """How to hand over lengths where the caller gave none."""
        if binding.takes_padded(self._signature.get(name)):
            return Convention("padded")
        if is_taken:
            return Convention("tensor")
        if name != next(iter(call.values)):
            first = self._declared or Convention("tensor")
            return binding.argument_convention(self._function, name, self._signature, first)
        try:
            convention = self._declared or convention_of(self._function)
        except LengthError:  # the caller does without them, and so can the repairs
            return Convention("tensor")
        if convention.argument is None and convention.kind != "tensor":
            convention = replace(convention, argument=list(self._signature)[1])
        return (
            convention
            if call.values.get(convention.argument or "") is None
            else Convention("tensor")
        )


def counts_in(convention: Convention, given: Tensor) -> Tensor:
    """The counts that a vector of counts or a mask holds."""
    if convention.kind == "counts":
        return (
            given.flatten().round().long() if given.is_floating_point() else given.flatten().long()
        )
    rows = given.movedim(_mask_axis(given), -1)
    rows = rows.flatten(1, -2)[:, 0] if given.ndim > 2 else rows
    return (rows != 0 if convention.kind == "true_for_real" else rows == 0).sum(1)


def _mask_axis(mask: Tensor) -> int:
    """Time is last, but for an axis of size 1 that lines the mask up with the features."""
    return mask.ndim - 1 - (mask.ndim > 2 and mask.shape[-1] == 1)


def _ends_flat(data: Tensor) -> bool:
    """Whether on some axis some row ends by repeating a step."""
    if not data.is_floating_point():
        return False
    ends = [data.movedim(axis, 1) for axis in range(1, data.ndim) if data.shape[axis] > 2]
    flat = [(each[:, -1] == each[:, -2]).reshape(len(data), -1).all(1) for each in ends]
    return any(each.any() for each in flat)


def _form_of(call: Arguments) -> tuple[Any, ...]:
    forms = [
        (n, v.ndim, v.dtype) if isinstance(v, Tensor) else (n, type(v))
        for n, v in call.values.items()
    ]
    return tuple(forms)


def _is_batch(value: object) -> bool:
    return isinstance(value, PaddedData) or (is_dense(value) and value.ndim > 1)  # type: ignore[attr-defined]
