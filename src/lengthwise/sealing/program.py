"""One way to run a module for one layout of input: its plan, its lengths and its rungs."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.errors import SealError
from lengthwise.nn.functional import is_distributed
from lengthwise.padded import PaddedData
from lengthwise.probing.conventions import Convention, describe, main_output
from lengthwise.probing.reachable import submodules
from lengthwise.probing.threads import uncompiled
from lengthwise.sealing import alone
from lengthwise.sealing.plan import Plan
from lengthwise.sealing.repairing import ALONE, MASKED, UNTOUCHED, Calls, Repairing
from lengthwise.tracking.stage_map import StageMap

# The modules that are in training mode.
Mode = frozenset[nn.Module]
EVAL: Mode = frozenset()


@dataclass
class Program:
    """Runs a module with each submodule on its rung.

    Attributes:
        convention: How an utterance alone is given its lengths.
        output: The map of the main output.
        plan: None if nothing but running the whole module alone will do.
        true_lengths: False if the module is told that every step is real, as it is alone.
        rungs: By path, those of the submodules that are not simply masked. Never changed in place.
        reasons: By path, why a submodule left the masked rung.
        masked: The paths of those in which a pass has repaired something.
        spanning: The paths of those that reduce a whole tensor.
    """

    module: nn.Module
    convention: Convention
    output: StageMap
    plan: Plan | None = None
    true_lengths: bool = True
    rungs: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    masked: set[str] = field(default_factory=set)
    spanning: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.modules = {**submodules(self.module), "": self.module}
        self._everything = [*{inner for each in self.modules.values() for inner in each.modules()}]
        self._own_norms = [
            path
            for path, module in self.modules.items()
            if (isinstance(module, nn.SyncBatchNorm) or alone.is_scripted_norm(module))
            and not any(getattr(self.modules.get(p), "ignores_padding", 0) for p in lineage(path))
        ]

    @property
    def mode(self) -> Mode:
        return frozenset([module for module in self._everything if module.training])

    def holder(self, path: str) -> str | None:
        """The outermost submodule, this or one around it, that runs alone."""
        return next((each for each in lineage(path) if self.rungs.get(each) == ALONE), None)

    def alone_paths(self) -> list[str]:
        return [p for p, rung in self.rungs.items() if rung == ALONE and self.holder(p) == p]

    def rung(self, path: str) -> str:
        """What a submodule's own code gets: "untouched", "masked" or "alone"."""
        if self.holder(path) is not None:
            return ALONE
        return MASKED if path in self.masked else UNTOUCHED

    def title(self, path: str) -> str:
        kind = describe(self.modules[path])
        return f"layer {path!r} ({kind})" if path else kind

    def refusal(self, path: str, cause: str) -> SealError:
        """The error for a submodule that can be neither masked nor run alone."""
        unmasked = f" It cannot be masked: {self.reasons[path]}." if path in self.reasons else ""
        return SealError(
            f"Cannot seal {self.title(path)} by running each utterance alone: {cause}.{unmasked} "
            "Have it take a PaddedData, or build it from the layers of lengthwise.nn."
        )

    def require_meaning(self) -> None:
        """Raise if, in the module's present mode, some submodule has no exact rung."""
        for path in self.alone_paths():
            if cause := alone.obstacle(self.modules[path]):
                raise self.refusal(path, cause)
        for path in self._own_norms:
            norm = self.modules[path]
            if norm.training and (alone.is_scripted_norm(norm) or is_distributed()):
                raise SealError(
                    f"Cannot seal {self.title(path)} in training: its batch statistics count "
                    "padding in a kernel of its own. Use lengthwise.nn.BatchNorm, or eval mode."
                )

    def alone(self, padded: PaddedData) -> Tensor | PaddedData:
        """What the untouched module gives each utterance alone: the truth."""
        found = self.output
        axes = found.time_dim, found.batch_dim, found.rank
        if found.search.prober.batch_dim is None:  # it was probed with one utterance at a time
            shape = found.search.traces[max(found.search.traces)].output
            ones = [axis for axis, size in enumerate(shape) if size == 1 and axis != found.time_dim]
            later = None if found.time_dim is None else found.time_dim + 1
            axes = (found.time_dim, ones[0], found.rank) if ones else (later, 0, found.rank + 1)
        return alone.whole_alone(self.module, self.convention, padded, axes)

    def __call__(self, padded: PaddedData) -> Any:
        return self.run(padded)[0]

    def run(self, padded: PaddedData) -> tuple[Any, Calls]:
        """The main output with exact counts, and the calls that the pass made."""
        plan, rungs, training = self.plan, self.rungs, bool(self.mode)
        if plan is None or rungs.get("") == ALONE:
            with alone.guarded(training, partial(self.refusal, "")):
                return self.alone(padded), set()
        # Always a copy: a pass may be made again, and the module may write to its input.
        if (given := padded.cleared()) is padded:
            given = padded.with_data(padded.data.clone())
        if not self.true_lengths:
            given = given.with_data(given.data, counts=[given.width] * len(given.data))
        repairing = Repairing(plan, padded, rungs, training, self.refusal)
        try:
            with uncompiled(), repairing.checkpoints_replayed(), repairing.watching():
                output = main_output(plan.convention.call(self.module, given))
        finally:
            self.spanning |= repairing.spanning
        self.masked |= repairing.masked
        if isinstance(output, Tensor):
            output = self._with_counts(output, padded, training)
        return output.cleared() if isinstance(output, PaddedData) else output, repairing.calls()

    def _with_counts(self, output: Tensor, padded: PaddedData, training: bool) -> Any:
        found, counts = self.output, padded.host_counts.numpy()
        if found.time_dim is None:
            # The plan is of eval mode, and a classifier may return other things in training.
            if not training:
                found.require_pooled(output)
            return output
        if output.ndim != found.rank:
            output = found.unsqueezed(output, counts, padded.ids)
        counts = found.follow(counts, padded.width, output.shape[found.time_dim], padded.ids)
        return padded.with_data(
            output.movedim(found.batch_dim, 0),
            counts=torch.from_numpy(counts),
            time_dim=found.time_dim + (found.time_dim < found.batch_dim),
        )


def lineage(path: str) -> list[str]:
    """The paths from the whole module, which is empty, down to this one."""
    parts = path.split(".") if path else []
    return [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
