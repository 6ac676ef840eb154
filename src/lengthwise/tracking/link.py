"""Running one stage of a `Chain` on a padded batch."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData, to_counts
from lengthwise.padded.clock import StageGrid
from lengthwise.probing.conventions import (
    Convention,
    Function,
    batch_first_axis,
    describe,
    main_output,
    returned_lengths,
    signature_of,
)
from lengthwise.probing.masks import resolved
from lengthwise.torch_private import is_exporting
from lengthwise.tracking.exported import exported_counts
from lengthwise.tracking.follower import Follower, follow_compiled, not_run_yet
from lengthwise.tracking.stage_map import StageMap

_MOST_SIGNATURES = 16
# By axis of a batch of frames, the layers of torch that look for features there.
_FEATURES_ON: dict[int, tuple[type[nn.Module], ...]] = {
    1: (nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.GroupNorm),
    2: (nn.Linear, nn.LayerNorm, nn.RNNBase, nn.TransformerEncoderLayer, nn.TransformerEncoder),
}


class Link:
    """One stage of a chain: how it is called, and what is known of its lengths."""

    def __init__(self, module: nn.Module, convention: Convention) -> None:
        self.module = module
        self.convention = convention
        self.followers: dict[Hashable, Follower] = {}
        self._batch_first = _batch_first(module)
        # A stage that returns its own counts is not probed, but a chain within may be.
        self.is_probed = convention.kind != "padded" or isinstance(module, nn.Sequential)
        # The kinds of input on which its chain has run it.
        self.input_kinds: dict[Hashable, None] = {}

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
        if self._batch_first is not None and self._batch_first != (batch_dim == 0):
            raise LengthError(
                f"{self._title(name)} has batch_first={self._batch_first}, but the batch is on "
                f"axis {batch_dim}, so it would run across utterances. Change batch_first."
            )
        if self.convention.kind == "mask":
            self.convention = resolved(module, self.convention, padded, batch_dim)
        try:
            returned = self.convention.call(module, padded, batch_dim)
        except Exception as error:
            self._explain_failure(padded, batch_dim, name, error)
            raise
        output = main_output(returned)
        if output is None or isinstance(output, PaddedData):
            return (returned if output is None else output), 0
        follower = self._follower(padded, batch_dim, name)
        if follower.time_dim is None:
            if not torch.compiler.is_compiling():
                follower.current_map().require_pooled(output)
            return output, 0
        if output.ndim != follower.rank:
            given = padded.host_counts.numpy()
            output = follower.current_map().unsqueezed(output, given, padded.ids)
        counts = self._stated_counts(returned, output, follower, padded.data.shape[0])
        stage: StageGrid = follower
        if counts is None:
            counts = self._counts(follower, padded, output.shape[follower.time_dim])
            stage = follower if torch.compiler.is_compiling() else follower.latest_placement()
        time_dim = batch_first_axis(follower.time_dim, follower.batch_dim)
        data = output.movedim(follower.batch_dim, 0) if follower.batch_dim else output
        try:
            result = padded.with_data(data, counts=counts, time_dim=time_dim)
        except LengthError as error:
            raise LengthError(f"{self._title(name)} gave counts that do not fit. {error}") from None
        return result._with_grid(padded, stage), follower.batch_dim

    def length_map(self, padded: PaddedData) -> StageMap:
        """The stage's map for inputs like this one, without running it on that."""
        if self.convention.kind == "mask":
            self.convention = resolved(self.module, self.convention, padded, 0)
        return self._follower(padded, 0, "").current_map()

    def _run_on_padded(self, padded: PaddedData, name: str) -> Any:
        try:
            result = self.module(padded)
        except LengthError as error:
            raise type(error)(f"{self._title(name)}: {error}") from error.__cause__
        if not isinstance(result, PaddedData) or getattr(self.module, "ignores_padding", False):
            return result
        stage = _Unprobed(self, name, signature_of(padded))
        return result.with_data(result.data)._with_grid(padded, stage, own=True)

    def _title(self, name: str) -> str:
        return f"Stage {name} ({describe(self.module)})" if name else describe(self.module)

    def _counts(self, follower: Follower, padded: PaddedData, size: int) -> Tensor | None:
        """The output's counts; None if they are the input's."""
        if is_exporting():
            return exported_counts(follower.current_map(), padded, size)
        if torch.compiler.is_compiling():
            return follow_compiled(padded.host_counts, padded.width, size, follower.handle)
        if follower.current_map().keeps_counts(padded.width, size):
            return None
        return follower.follow(padded.host_counts, padded.width, size, padded.ids)

    def _stated_counts(
        self, returned: Any, output: Tensor, follower: Follower, batch_size: int
    ) -> Tensor | None:
        """Trust the counts that the stage returns. Relative lengths are only a last resort."""
        lengths = returned_lengths(returned, batch_size)
        if lengths is None or self.convention.kind not in ("counts", "relative"):
            return None
        if not lengths.is_floating_point():
            return lengths
        if self.convention.kind == "relative" and follower.current_map().undetermined:
            return to_counts(lengths, output.shape[follower.time_dim or 0])
        return None

    def _follower(self, padded: PaddedData, batch_dim: int, name: str) -> Follower:
        key = (*signature_of(padded), batch_dim, torch.get_default_dtype())
        if key not in self.followers:
            if is_exporting():
                raise not_run_yet(self._title(name))
            add = torch.compiler.disable(self._add) if torch.compiler.is_compiling() else self._add
            add(key, padded, batch_dim, name)
        return self.followers[key]

    def _add(self, key: Hashable, padded: PaddedData, batch_dim: int, name: str) -> None:
        if len(self.followers) >= _MOST_SIGNATURES:
            del self.followers[next(iter(self.followers))]
        longest = int(padded.host_counts.argmax())
        example = padded.data[longest : longest + 1].detach().clone().movedim(0, batch_dim)
        time_dim = padded.time_dim - (padded.time_dim <= batch_dim)
        target = self.module.func if isinstance(self.module, Function) else self.module
        self.followers[key] = Follower(
            self.module, target, self.convention, self._title(name), example, time_dim, batch_dim
        )

    def _explain_failure(
        self, padded: PaddedData, batch_dim: int, name: str, error: Exception
    ) -> None:
        """If the stage failed because time is on the wrong axis or the batch too short, say so."""
        if torch.compiler.is_compiling():
            return
        if padded.data.ndim == 3 and isinstance(self.module, _FEATURES_ON[padded.time_dim]):
            raise LengthError(
                f"{self._title(name)} takes axis {padded.time_dim} for features, but that is time "
                f"in shape {tuple(padded.data.shape)}. Put a stage before it that swaps the two: "
                "lambda x: x.mT."
            ) from error
        try:
            found = self._follower(padded, batch_dim, name).current_map()
        except Exception:  # the stage's own error is the one to show
            return
        if padded.width < found.min_length:
            found.check_minimum(padded.host_counts.numpy(), padded.ids)


class _Unprobed:
    """A stage that returns its own counts. It is probed only for times that it did not give."""

    def __init__(self, link: Link, name: str, signature: tuple[Any, ...]) -> None:
        self.link, self.name, self.signature = link, name, signature

    def grid(self, given: Tensor, counts: Tensor) -> tuple[float, float]:
        others, time_dim, dtype, device = self.signature
        shape = [1, *others[: time_dim - 1], 1, *others[time_dim - 1 :]]
        example = PaddedData(torch.ones(shape, dtype=dtype, device=device), [1.0], time_dim)
        return self.link._follower(example, 0, self.name).grid(given, counts)


def _batch_first(module: nn.Module) -> bool | None:
    """Where one of torch's sequence layers expects the batch; None for any other module."""
    if isinstance(module, nn.TransformerEncoder):
        module = module.layers[0]
    if isinstance(module, nn.TransformerEncoderLayer):
        return module.self_attn.batch_first
    return module.batch_first if isinstance(module, nn.RNNBase) else None
