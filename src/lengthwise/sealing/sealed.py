"""The module that `seal` returns."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from lengthwise.padded import PaddedData
from lengthwise.padded.data import require_padded
from lengthwise.sealing.attempts import Attempt, find_attempt, share_state
from lengthwise.sealing.verifying import verifying_batch
from lengthwise.tracking.calling import Convention, Function, Stage, describe, layout_of, unwrap


class _Attempts:
    """What is known by layout of input. It refers to the original's submodules, so no copy does."""

    def __init__(self) -> None:
        self.by_layout: dict[Hashable, Attempt] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Attempts, ()


class Sealed(nn.Module):
    """Runs a module with repairs. It has the module's children, parameters and `state_dict`."""

    ignores_padding = True
    original: nn.Module

    def __init__(self, module: nn.Module, convention: Convention) -> None:
        super().__init__()
        share_state(self, module)
        self._convention = convention
        self._attempts = _Attempts()

    def forward(self, padded: PaddedData) -> Any:
        """The module's main output with exact counts; a plain tensor if it pools time away."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run)(padded)
        return self._run(padded)

    def _run(self, padded: PaddedData) -> Any:
        padded = require_padded(padded, "A sealed module")
        return self._attempt(padded)(padded)

    def _attempt(self, padded: PaddedData) -> Attempt:
        known, layout = self._attempts.by_layout, layout_of(padded)
        attempt = known.get(layout)
        if (
            attempt is None
            or list(attempt.names) != list(self.original.modules())
            or (not attempt.verified and verifying_batch(padded, attempt.plan))
        ):
            known[layout] = find_attempt(self.original, self._convention, padded)
        return known[layout]

    def train(self, mode: bool = True) -> "Sealed":
        self.original.train(mode)
        self.training = mode
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> "Sealed":
        self.original._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.original.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.original._load_from_state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return describe(self.original)


def seal(module: nn.Module | Stage, example: PaddedData | None = None) -> nn.Module:
    """Make a module give each utterance the counts and values that it gets alone.

    The result takes and returns `PaddedData` (a tensor, if time is pooled away), shares the
    parameters and has the same `state_dict`. `module` itself is not changed, and stays reachable
    as `.original`. The first batch is audited, later ones of a new kind are spot-checked, and
    `SealError` names a layer that is still wrong.

    >>> conv = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.GroupNorm(2, 4))
    >>> seal(conv)(PaddedData.from_counts(torch.randn(2, 4, 20), [20, 12], time_dim=2)).counts
    tensor([20, 12])

    Args:
        module: A module or function. If it takes lengths, `WithRelative` or `WithCounts` says
            whether they are relative or counts.
        example: A batch on which to do that audit now.
    """
    stage, convention = unwrap(module)
    if not isinstance(stage, Sealed):
        stage = Sealed(stage if isinstance(stage, nn.Module) else Function(stage), convention)
    if example is not None:
        stage._attempt(require_padded(example, "seal"))
    return stage
