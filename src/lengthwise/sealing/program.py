"""One way to run a module for one kind of input: its plan, its lengths and its rungs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.errors import SealError
from lengthwise.nn.functional import is_distributed
from lengthwise.padded import PaddedData
from lengthwise.probing.arguments import (
    map_sequences,
    method_of,
    sequences,
    unbound,
    values_of,
)
from lengthwise.probing.call import autocast_type
from lengthwise.probing.conventions import Convention, batch_first_axis, describe, main_output
from lengthwise.probing.nested import lineage
from lengthwise.probing.reachable import submodules
from lengthwise.probing.threads import in_sandbox, inside_seal, uncompiled
from lengthwise.sealing import alone
from lengthwise.sealing.extents import Extents
from lengthwise.sealing.plan import AxisPlan
from lengthwise.sealing.repairing import ALONE, MASKED, UNTOUCHED, Calls, Repairing
from lengthwise.sealing.results import Result, joined_results, with_main
from lengthwise.sealing.watchlist import FullPass, LightPass, Watchlist
from lengthwise.tracking.stage_map import StageMap

# The modules that are in training mode.
Mode = frozenset[nn.Module]
EVAL: Mode = frozenset()
_is_training = attrgetter("training")


@dataclass
class Program:
    """Runs a module with each submodule on its rung.

    Attributes:
        convention: How an utterance alone is given its lengths.
        outputs: For each sequence of the input, the map from its counts to the main output's.
            There are none for a method whose result has no such output.
        plans: One for each sequence; none if nothing but running the whole module alone will do.
        true_lengths: False if the module is told that every step is real, as it is alone.
        rungs: By path, those of the submodules that are not simply masked. Never changed in place.
        reasons: By path, why a submodule left the masked rung.
        masked: The paths of those in which a pass has repaired something.
        spanning: The paths of those that reduce a whole tensor.
        doubled: The whole results for an utterance and for two copies of it, once it runs alone.
    """

    module: nn.Module
    convention: Convention
    outputs: list[StageMap]
    plans: Sequence[AxisPlan] = ()
    true_lengths: bool = True
    rungs: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    masked: set[str] = field(default_factory=set)
    spanning: set[str] = field(default_factory=set)
    doubled: tuple[Any, Any] | None = None

    def __post_init__(self) -> None:
        # The sequence whose time axis the main output has.
        self.source = next((at for at, each in enumerate(self.outputs) if each.grows), 0)
        self.modules = {**submodules(self.module), "": self.module}
        self._everything = [*{inner for each in self.modules.values() for inner in each.modules()}]
        self._watchlist: tuple[object, Watchlist] | None = None
        self._own_norms = [
            path
            for path, module in self.modules.items()
            if (isinstance(module, nn.SyncBatchNorm) or alone.is_scripted_norm(module))
            and not any(getattr(self.modules.get(p), "ignores_padding", 0) for p in lineage(path))
        ]

    @property
    def output(self) -> StageMap:
        return self.outputs[self.source]

    @property
    def mode(self) -> Mode:
        return frozenset(compress(self._everything, map(_is_training, self._everything)))

    @property
    def watchlist(self) -> Watchlist:
        """What the passes have shown since the rungs last changed."""
        if self._watchlist is None or self._watchlist[0] is not self.rungs:
            self._watchlist = self.rungs, Watchlist(self.plans[0])
        return self._watchlist[1]

    def may_be_light(self, padded: PaddedData, mode: Mode) -> bool:
        """Whether a full pass has been made in such a situation, and not too long ago."""
        is_real = bool(self.plans) and not in_sandbox()
        return is_real and self.watchlist.suffices(_situation(padded, mode))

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

    def require_exact_rungs(self) -> None:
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

    def alone(self, padded: PaddedData) -> Result:
        """What the untouched module gives each utterance alone: the truth."""
        alone.require_no_lists(padded, partial(self.refusal, ""))
        results = [self.convention.call(self.module, each) for each in alone.utterances(padded)]
        if not self.outputs:
            return Result(None, joined_results(results, self.doubled, self._filler(padded)))
        found = self.output
        axes = found.time_dim, found.batch_dim, found.rank
        if found.search.prober.batch_dim is None:  # it was probed with one utterance at a time
            shape = found.search.traces[max(found.search.traces)].output
            ones = [axis for axis, size in enumerate(shape) if size == 1 and axis != found.time_dim]
            later = None if found.time_dim is None else found.time_dim + 1
            axes = (found.time_dim, ones[0], found.rank) if ones else (later, 0, found.rank + 1)
        main = self._with_grid(alone.main_of(results, padded, axes), padded, own=False)
        if not method_of(padded):
            return Result(main)
        whole = joined_results(results, self.doubled)
        return Result(main, with_main(whole, main, axes[1], self.is_relative))

    def _filler(self, padded: PaddedData) -> int:
        """The token with which Hugging Face's `generate` pads what it returns."""
        given = values_of(padded)
        configs = given.get("generation_config"), getattr(self.module, "generation_config", None)
        tokens = [given.get("pad_token_id"), *[getattr(c, "pad_token_id", None) for c in configs]]
        return next((token for token in tokens if token is not None), 0)

    @property
    def is_relative(self) -> bool:
        return self.convention.kind == "relative"

    def __call__(self, padded: PaddedData) -> Any:
        result = self.run(padded)[0]
        return result.whole if method_of(padded) else result.main

    def run(
        self, padded: PaddedData, is_light: bool = False, mode: Mode | None = None
    ) -> tuple[Result, Calls]:
        """The result with exact counts, and the calls that the pass made."""
        mode = self.mode if mode is None else mode
        rungs, training = self.rungs, bool(mode)
        if not self.plans or rungs.get("") == ALONE:
            with inside_seal(), alone.guarded(training, partial(self.refusal, "")):
                return self.alone(padded), set()
        pairs = zip(self.plans, sequences(padded), strict=True)
        extents = [Extents(plan, each, training) for plan, each in pairs]
        given = self.watchlist, extents, rungs, training, self.refusal
        repairing = LightPass(*given) if is_light else FullPass(*given, self.plans[0].watched())
        try:
            with uncompiled(), repairing.checkpoints_replayed():
                returned = self.repaired(padded, repairing)
        finally:
            self.spanning |= repairing.spanning
        self.masked |= repairing.masked
        calls = repairing.calls()
        if isinstance(repairing, FullPass):
            repairing.note_draws("")
            self.watchlist.add(calls, None if in_sandbox() else _situation(padded, mode))
        return self.result(returned, padded, partial(self._counts, training)), calls

    def repaired(self, padded: PaddedData, repairing: Repairing) -> Any:
        """What the module returns with these repairs."""
        given = map_sequences(_cleared_copy, padded)
        if not self.true_lengths:
            given = given.with_data(given.data, counts=torch.full_like(given._counts, given.width))
        repairing.begin(given)
        with inside_seal(), repairing.watching():
            return self.plans[0].convention.call(self.module, given)

    def result(self, returned: Any, padded: PaddedData, counts_of: Any) -> Result:
        """Give the main output its counts, which `counts_of` finds, and clear its padding."""
        main, given, inner = main_output(returned), sequences(padded), {}
        found, source = self.output, unbound(given[self.source])
        if isinstance(main, Tensor) and found.time_dim is not None and main.ndim != found.rank:
            main = found.unsqueezed(main, source.host_counts.numpy(), padded.ids)
        if isinstance(main, Tensor) and (counts := counts_of(found, source, main)) is not None:
            data = main.movedim(found.batch_dim, 0)
            for other, each in zip(self.outputs, given, strict=True):
                if other is not found and other.grows:
                    inner[axis := _axis_after_batch(other)] = counts_of(other, each, main)
                    data = source.with_data(data, counts=inner[axis], time_dim=axis).cleared().data
            main = source.with_data(data, counts=counts, time_dim=_axis_after_batch(found))
        main = unbound(main).cleared() if isinstance(main, PaddedData) else main
        main = self._with_grid(main, padded, own=self.convention.kind == "padded")
        if not method_of(padded):
            return Result(main, None, inner)
        return Result(main, with_main(returned, main, found.batch_dim, self.is_relative), inner)

    def _with_grid(self, main: Any, padded: PaddedData, own: bool) -> Any:
        if not isinstance(main, PaddedData):
            return main
        source = sequences(padded)[self.source]
        return main.with_data(main.data)._with_grid(source, self.output.placement, own)

    @staticmethod
    def _counts(training: bool, found: StageMap, given: PaddedData, output: Tensor) -> Any:
        if found.time_dim is None:
            # The plan is of eval mode, and a classifier may return other things in training.
            if not training:
                found.require_pooled(output)
            return None
        counts, size = given.host_counts.numpy(), output.shape[found.time_dim]
        return torch.from_numpy(found.follow(counts, given.width, size, given.ids))


def _situation(padded: PaddedData, mode: Mode) -> Hashable:
    given = [(each._counts.tolist(), each.width) for each in sequences(padded)]
    sizes = [(len(counts), width.bit_length(), min(counts) < width) for counts, width in given]
    return mode, torch.is_grad_enabled(), autocast_type(padded.data.device), *sizes


def _cleared_copy(padded: PaddedData) -> PaddedData:
    # Always a copy: a pass may be made again, and the module may write to its input.
    cleared = padded.cleared()
    return padded.with_data(padded.data.clone()) if cleared is padded else cleared


def _axis_after_batch(found: StageMap) -> int:
    assert found.time_dim is not None
    return batch_first_axis(found.time_dim, found.batch_dim)
