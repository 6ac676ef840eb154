"""A sequence of stages that carries exact counts."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData
from lengthwise.padded.data import require_padded
from lengthwise.probing.conventions import Function, Stage, signature_of, unwrap
from lengthwise.probing.threads import serving
from lengthwise.torch_private import child_table, is_exporting, unwrap_compiled
from lengthwise.tracking.exported import refuse_strict_export, refuse_tracing
from lengthwise.tracking.link import Link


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
        old = self._links.get(name)
        # torch's converters put each child back; what WithCounts said has to outlast that.
        if old is not None and unwrap_compiled(module) is old.module:
            stage, convention = module, old.convention
        else:
            stage, convention = unwrap(module)
        stage = stage if isinstance(stage, nn.Module) else Function(stage)
        super().add_module(name, stage)
        self._links[name] = Link(stage, convention)

    def __getitem__(self, index: slice | int) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        return self._of({name: self._link(name) for name in list(child_table(self))[index]})

    def __add__(self, other: nn.Sequential) -> Chain:
        both = self, other if isinstance(other, Chain) else Chain(*other)
        links = [chain._link(name) for chain in both for name in child_table(chain)]
        return self._of({str(position): link for position, link in enumerate(links)})

    @staticmethod
    def _of(links: dict[str, Link]) -> Chain:
        chain = Chain()
        child_table(chain).update({name: link.module for name, link in links.items()})
        chain._links = links
        return chain

    def _link(self, name: str) -> Link:
        module = child_table(self)[name]
        if name in self._links and self._links[name].module is module:
            return self._links[name]
        # Stages were replaced or renumbered by one of nn.Sequential's methods.
        known = {id(link.module): link for link in self._links.values()}
        for other, stage in list(child_table(self).items()):
            if id(stage) in known:
                self._links[other] = known[id(stage)]
            else:
                self.add_module(other, stage)
        return self._links[name]

    def forward(self, padded: PaddedData) -> Any:
        """Run the stages.

        Args:
            padded: The input, with its counts.

        Returns:
            A `PaddedData` with exact counts, or a plain tensor if a stage pools time away.

        Raises:
            LengthError: If an utterance is too short for a stage, or a stage's counts cannot be
                found. The message names the stage.
        """
        links = {name: self._link(name) for name in list(child_table(self))}
        padded = require_padded(padded, "Chain")
        input_kind = (
            *signature_of(padded),
            torch.is_autocast_enabled("cpu"),
            torch.is_autocast_enabled(),
        )
        if not torch.compiler.is_compiling():
            refuse_tracing(self)
            with serving(self):
                return self._run(padded, links, input_kind)
        refuse_strict_export(self)
        is_new = any(
            link.is_probed and input_kind not in link.input_kinds for link in links.values()
        )
        if is_new and not is_exporting():
            # Probing in mid-loop would make the compiler give up on this method for good.
            return torch.compiler.disable(self._run)(padded, links, input_kind)
        return self._run(padded, links, input_kind)

    @staticmethod
    def _run(value: Any, links: dict[str, Link], input_kind: Hashable) -> Any:
        batch_dim = 0
        for name, link in links.items():
            if isinstance(value, PaddedData):
                value, batch_dim = link.run(value, batch_dim, name)
            else:
                value = link.module(value)
            if link.is_probed and not torch.compiler.is_compiling():
                link.input_kinds[input_kind] = None
        if batch_dim:
            raise LengthError(
                f"The chain ends with the batch on axis {batch_dim}, and a PaddedData has it "
                f"first. Add a last stage that moves it back: lambda x: x.movedim({batch_dim}, 0)."
            )
        return value.cleared() if isinstance(value, PaddedData) else value
