"""A sequence of stages that carries exact counts."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData, to_counts
from lengthwise.padded.data import require_padded
from lengthwise.tracking.calling import (
    Convention,
    Stage,
    describe,
    main_output,
    returned_lengths,
    unwrap,
)
from lengthwise.tracking.follower import Follower, follow_compiled

_MOST_LAYOUTS = 16


class Function(nn.Module):
    """A plain function as a stage."""

    def __init__(self, function: Stage) -> None:
        super().__init__()
        self.func = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)

    def extra_repr(self) -> str:
        return describe(self.func)


class Link:
    """One stage of a chain: how it is called, and what is known of its lengths."""

    def __init__(self, module: nn.Module, convention: Convention) -> None:
        self.module = module
        self.convention = convention
        self.followers: dict[Hashable, Follower] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # What probing found refers to the original module; a copy finds its own.
        return Link, (self.module, self.convention)

    def run(self, padded: PaddedData, batch_dim: int, name: str) -> tuple[Any, int]:
        """The stage's result and its batch axis. A `PaddedData` always has the batch first."""
        module = self.module
        if not getattr(module, "ignores_padding", False):
            padded = padded.cleared()
        if self.convention.kind == "padded":
            return self._run_on_padded(padded, name), 0
        if isinstance(module, nn.RNNBase) and module.batch_first != (batch_dim == 0):
            raise LengthError(
                f"{self._title(name)} has batch_first={module.batch_first}, but the batch is on "
                f"axis {batch_dim}, so it would run across utterances. Change batch_first."
            )
        try:
            returned = self.convention.call(module, padded, batch_dim)
        except Exception:
            self._explain_failure(padded, batch_dim, name)
            raise
        output = main_output(returned)
        if output is None or isinstance(output, PaddedData):
            return (returned if output is None else output), 0
        follower = self._follower(padded, batch_dim, name)
        if follower.time_dim is None:
            return output, 0
        counts = self._stated_counts(returned, output, follower, len(padded.data))
        if counts is None:
            counts = self._counts(follower, padded, output.shape[follower.time_dim])
        time_dim = follower.time_dim + (follower.time_dim < follower.batch_dim)
        data = output.movedim(follower.batch_dim, 0) if follower.batch_dim else output
        try:
            return padded.with_data(data, counts=counts, time_dim=time_dim), follower.batch_dim
        except LengthError as error:
            raise LengthError(f"{self._title(name)} gave counts that do not fit. {error}") from None

    def _run_on_padded(self, padded: PaddedData, name: str) -> Any:
        try:
            return self.module(padded)
        except LengthError as error:
            raise type(error)(f"{self._title(name)}: {error}") from error.__cause__

    def _title(self, name: str) -> str:
        return f"Stage {name} ({describe(self.module)})"

    def _counts(self, follower: Follower, padded: PaddedData, size: int) -> Tensor:
        if torch.compiler.is_compiling():
            return follow_compiled(padded.host_counts, padded.width, size, follower.handle)
        return follower.follow(padded.host_counts, padded.width, size, padded.ids)

    def _stated_counts(
        self, returned: Any, output: Tensor, follower: Follower, batch_size: int
    ) -> Tensor | None:
        """Counts that the stage returns are its word. Relative lengths are only a last resort."""
        lengths = returned_lengths(returned, batch_size)
        if lengths is None or self.convention.kind not in ("counts", "relative"):
            return None
        if not lengths.is_floating_point():
            return lengths
        if self.convention.kind == "relative" and follower.current_map().undetermined:
            return to_counts(lengths, output.shape[follower.time_dim or 0])
        return None

    def _follower(self, padded: PaddedData, batch_dim: int, name: str) -> Follower:
        data = padded.data
        others = tuple(size for axis, size in enumerate(data.shape) if 0 < axis != padded.time_dim)
        key = (others, padded.time_dim, batch_dim, data.device.type, data.dtype)
        key += (torch.get_default_dtype(),)  # type: ignore[assignment]
        if key not in self.followers:
            add = torch.compiler.disable(self._add) if torch.compiler.is_compiling() else self._add
            add(key, padded, batch_dim, name)
        return self.followers[key]

    def _add(self, key: Hashable, padded: PaddedData, batch_dim: int, name: str) -> None:
        if len(self.followers) >= _MOST_LAYOUTS:
            del self.followers[next(iter(self.followers))]
        longest = int(padded.host_counts.argmax())
        example = padded.data[longest : longest + 1].detach().clone().movedim(0, batch_dim)
        time_dim = padded.time_dim - (padded.time_dim <= batch_dim)
        target = self.module.func if isinstance(self.module, Function) else self.module
        self.followers[key] = Follower(
            self.module, target, self.convention, self._title(name), example, time_dim, batch_dim
        )

    def _explain_failure(self, padded: PaddedData, batch_dim: int, name: str) -> None:
        """If the stage failed because the whole batch is too short, say so."""
        if torch.compiler.is_compiling():
            return
        try:
            found = self._follower(padded, batch_dim, name).current_map()
        except Exception:  # the stage's own error is the one to show
            return
        if padded.width < found.min_length:
            found.check_minimum(padded.host_counts.numpy(), padded.ids)


class Chain(nn.Sequential):
    """An `nn.Sequential` from `PaddedData` to `PaddedData`, with the same `state_dict` keys.

    After every stage the counts are those of each utterance run alone, the time axis is followed
    wherever it moved, and the padding is zero. After a stage that pools time away, the chain
    carries a plain tensor.

    >>> chain = Chain(lambda wav: wav[:, None], nn.Conv1d(1, 8, 400, stride=160))
    >>> chain(PaddedData(torch.ones(2, 16000), [1.0, 0.6])).counts.tolist()
    [98, 58]

    Args:
        stages: Modules or functions, or one dictionary of them by name. A stage gets a tensor,
            or the `PaddedData` if its first argument is annotated so. One that takes lengths gets
            relative lengths or counts, as `WithRelative` or `WithCounts` says; SpeechBrain's and
            torchaudio's modules need neither.
    """

    def __init__(self, *stages: nn.Module | Stage | Mapping[str, nn.Module | Stage]) -> None:
        super().__init__()
        self._links: dict[str, Link] = {}
        by_name = stages[0] if len(stages) == 1 and isinstance(stages[0], Mapping) else None
        for name, stage in enumerate(stages) if by_name is None else by_name.items():
            self.add_module(str(name), stage)

    def add_module(self, name: str, module: Any) -> None:
        """Add a stage under a name."""
        if not callable(module) or isinstance(module, type):
            raise TypeError(f"Stage {name} must be a module or a function, but is {module!r}.")
        stage, convention = unwrap(module)
        stage = stage if isinstance(stage, nn.Module) else Function(stage)
        super().add_module(name, stage)
        self._links[name] = Link(stage, convention)

    def __getitem__(self, index: slice | int) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        part = Chain()
        names = list(self._modules)[index]
        part._modules = OrderedDict((name, self._modules[name]) for name in names)
        part._links = {name: self._link(name) for name in names}
        return part

    def _link(self, name: str) -> Link:
        module = self._modules[name]
        if name in self._links and self._links[name].module is module:
            return self._links[name]
        # Stages were replaced or renumbered by one of nn.Sequential's methods.
        known = {id(link.module): link for link in self._links.values()}
        for other, stage in list(self._modules.items()):
            if id(stage) in known:
                self._links[other] = known[id(stage)]
            else:
                self.add_module(other, stage)
        return self._links[name]

    def forward(self, padded: PaddedData) -> Any:
        """Run the stages. The result has exact counts, and relative lengths derived from them."""
        value: Any = require_padded(padded, "Chain")
        batch_dim = 0
        for name in list(self._modules):
            link = self._link(name)
            if isinstance(value, PaddedData):
                value, batch_dim = link.run(value, batch_dim, name)
            else:
                value = link.module(value)
        if batch_dim:
            raise LengthError(
                f"The chain ends with the batch on axis {batch_dim}, and a PaddedData has it "
                f"first. Add a last stage that moves it back: lambda x: x.movedim({batch_dim}, 0)."
            )
        return value.cleared() if isinstance(value, PaddedData) else value
