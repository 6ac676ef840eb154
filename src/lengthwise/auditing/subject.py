"""What is audited: something to call, and its arguments for any subset of a batch."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.auditing.ports import join
from lengthwise.padded import PaddedData
from lengthwise.tracking.calling import Stage, unwrap
from lengthwise.tracking.isolation import modules_within

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Subject:
    """A module or function with a batch.

    Attributes:
        stage: What is called.
        arguments: Given batch positions and a width, makes fresh arguments for those utterances.
        counts: The true count of each utterance that may be asked for, by batch position.
        width: The padded size of the batch's time axis.
        device: Where the batch is.
        autocast: The type that autocast lowers to, if it is on.
        ids: The utterances' ids, by batch position.
        name: The dotted name of `stage` in a larger model.
    """

    stage: Stage
    arguments: Callable[[Sequence[int], int], Arguments]
    counts: dict[int, int]
    width: int
    device: torch.device
    autocast: torch.dtype | None = None
    ids: Sequence[str] | None = None
    name: str = ""

    @classmethod
    def of(cls, module: Stage, padded: PaddedData, name: str = "") -> "Subject":
        """`module` on `padded`, with relative lengths, counts or a mask if it takes them."""
        stage, convention = unwrap(module)
        counts, ids = padded.host_counts.tolist(), padded.ids

        def arguments(rows: Sequence[int], width: int) -> Arguments:
            part = PaddedData.from_counts(
                take(padded.data, 0, rows, {padded.time_dim: width}),
                [counts[row] for row in rows],
                padded.time_dim,
                ids and [ids[row] for row in rows],
            )
            return convention.arguments(part)

        device = padded.data.device
        by_item = dict(enumerate(counts))
        return cls(
            stage, arguments, by_item, padded.width, device, autocast_type(device), ids, name
        )


def autocast_type(device: torch.device) -> torch.dtype | None:
    """The type that autocast is lowering to on this device, or None."""
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
        device.type
    )
    return torch.get_autocast_dtype(device.type) if enabled else None


def take(tensor: Tensor, axis: int, rows: Sequence[int], sizes: dict[int, int]) -> Tensor:
    """A copy of some rows, with other axes cut, or extended with zeros, to the given sizes."""
    tensor = tensor.detach()
    for at, size in sizes.items():
        tensor = tensor.narrow(at, 0, min(size, tensor.shape[at]))
    tensor = tensor.index_select(axis, torch.tensor(rows, device=tensor.device))
    for at, size in sizes.items():
        if size > tensor.shape[at]:
            extra = (*tensor.shape[:at], size - tensor.shape[at], *tensor.shape[at + 1 :])
            tensor = torch.cat([tensor, tensor.new_zeros(extra)], at)
    return tensor


def named_within(stage: Stage) -> dict[str, nn.Module]:
    """The modules inside a module, or those that a function refers to, by dotted name."""
    if isinstance(stage, nn.Module):
        tops = {"": stage}
    else:
        found = modules_within(stage)
        held = {id(child) for module in found for child in module.children()}
        outermost = [module for module in found if id(module) not in held]
        labels = _variable_names(stage)
        tops = {
            labels.get(id(top), f"{type(top).__name__}{at}") if len(outermost) > 1 else "": top
            for at, top in enumerate(outermost)
        }
    return {
        join(label, name): module
        for label, top in tops.items()
        for name, module in top.named_modules()
        if module is not stage
    }


def shown_name(name: str) -> str:
    """A dotted name without the level that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part not in ("", "_orig_mod"))


def _variable_names(function: Stage) -> dict[int, str]:
    if not inspect.isfunction(function):
        return {}
    variables = inspect.getclosurevars(function)
    return {id(value): name for name, value in {**variables.globals, **variables.nonlocals}.items()}
