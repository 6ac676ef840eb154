"""Passes that watch only the submodules which need it, as full passes have shown.

Standing in for every torch function costs more than all the repairs together.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from lengthwise.padded import PaddedData
from lengthwise.probing.arguments import sequences
from lengthwise.probing.determinism import host_random_state
from lengthwise.probing.hooks import others_hooks
from lengthwise.probing.nested import leaves, lineage
from lengthwise.probing.observers import Site
from lengthwise.probing.threads import in_sandbox
from lengthwise.sealing.operation import Operation
from lengthwise.sealing.plan import AxisPlan
from lengthwise.sealing.repairing import ALONE, SCALAR_READS, Calls, Repairing
from lengthwise.sealing.sequences import narrowed

# After one of these, a submodule's Python may take a path that no pass has shown.
_READS = {*SCALAR_READS, "__index__", "tolist", "numpy", "numel"}
_READS |= {"equal", "allclose", "is_nonzero", "nonzero", "__contains__"}
_DRAWS = re.compile("rand|normal|uniform|bernoulli|multinomial|poisson|exponential")
# Unwatched, these run one kernel in place of their submodules.
_FUSING = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder
_ATTENTION = "scaled_dot_product_attention"
# So many light passes at most lie between two full ones.
_MOST_LIGHT = 100


class Watchlist:
    """What full passes have shown of each submodule's own code.

    Attributes:
        busy: The paths of those that need repairs, or whose Python decides on values or by chance.
        attending: The paths of those that call `scaled_dot_product_attention`.
        callees: By path, the submodules that each has called.
        masks: For those whose one repair is to an attention mask that they are given, its site,
            the name or position of that argument, and the axes of the keys.
    """

    def __init__(self, plan: AxisPlan) -> None:
        self._plan = plan
        self.busy: set[str] = set()
        self.attending: set[str] = set()
        self.masks: dict[str, tuple[Site, int | str, str]] = {}
        self.callees: dict[str, set[str]] = defaultdict(set)
        self._seen: set[str] = set()
        self._situations: set[Hashable] = set()
        self._passes = 0
        self._chosen: tuple[dict[str, nn.Module], set[str]] | None = None

    def add(self, calls: Calls, situation: Hashable | None) -> None:
        """Note the calls of a full pass and, if it was a real one, in what situation it was."""
        self._seen |= {path for path, _ in calls}
        self._situations.add(situation)
        self._chosen = None

    def suffices(self, situation: Hashable) -> bool:
        """Whether the next pass may be a light one."""
        self._passes += 1
        return situation in self._situations and self._passes % _MOST_LIGHT > 0

    def chosen(self, rungs: dict[str, str]) -> tuple[dict[str, nn.Module], set[str]]:
        """The submodules to tell apart, and those among them whose functions have to be seen."""
        if self._chosen is None:
            modules = self._plan.watched()
            closed = self._plan.sound | {path for path in rungs if rungs[path] == ALONE}
            busy = self.busy | (self.attending - self.masks.keys())
            for path, module in {**modules, "": self._plan.module}.items():
                is_stage = type(module).forward is not nn.Module.forward
                is_unseen = is_stage and path not in self._seen and closed.isdisjoint(lineage(path))
                if is_unseen or isinstance(module, _FUSING) or others_hooks([module]):
                    busy.add(path)
            callees = [self.callees[path] for path in busy | self.attending]
            paths = busy.union(closed, self.attending, *callees)
            self._chosen = {p: each for p, each in modules.items() if p in paths}, busy - closed
        return self._chosen


class FullPass(Repairing):
    """A full pass, which adds to the watchlist."""

    def __init__(self, watchlist: Watchlist, *args: Any) -> None:
        super().__init__(*args)
        self._list, self._callers = watchlist, [""]
        self._given: dict[str, dict[int | str, Any]] = {}
        self._drawn = None if in_sandbox() else host_random_state()
        # By `id`, the tensors that come from the lengths alone. To decide on those is harmless,
        # since a batch with new extremes of them is checked in full anyway.
        self._of_lengths: dict[int, Tensor] = {}

    def begin(self, given: PaddedData) -> None:
        self._of_lengths = {id(each._counts): each._counts for each in sequences(given)}

    def on_module(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.note_draws(self._callers[-1])
        self._list.callees[self._callers[-1]].add(self.path)
        self._given[self.path] = {**dict(enumerate(args)), **kwargs}
        self._callers = [*self._callers, self.path]
        try:
            return super().on_module(module, run, args, kwargs)
        finally:
            self._callers = self._callers[:-1]
            self.note_draws(self.path)
            self._given.pop(self.path, None)

    def note_draws(self, path: str) -> None:
        if self._drawn and self._drawn != (drawn := host_random_state()):
            self._drawn = drawn
            self._list.busy.add(path)

    def on_function(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = super().on_function(name, function, args, kwargs)
        known = self._of_lengths
        is_other = bool(args) and isinstance(args[0], Tensor) and id(args[0]) not in known
        if not is_other:
            is_other = _DRAWS.search(name) is not None or any(
                id(each) not in known for each in _tensors((args, kwargs))
            )
            if not is_other:
                known.update({id(each): each for each in _tensors(result)})
            elif args and (name == "__setitem__" or result is args[0]):  # written to in place
                known.pop(id(args[0]), None)
        if is_other and name in _READS and self._is_repairing:
            self._list.busy.add(self.path)
        return result

    def _repair(self, operation: Operation, site: Site) -> Any:
        given = operation.get(3, "attn_mask") if operation.name == _ATTENTION else None
        result = super()._repair(operation, site)
        if operation.name == _ATTENTION and len(self._extents) == 1 and operation.extents:
            self._note_mask(given, site)
        elif operation.spans_batch or any(each.was_asked for each in operation.extents):
            self._list.busy.add(self.path)
        return result

    def _note_mask(self, mask: Tensor | None, site: Site) -> None:
        self._list.attending.add(self.path)
        if mask is not None:
            names = [name for name, each in self._given.get(self.path, {}).items() if each is mask]
            found = site, (*names, "")[0], repr(self._plan.known((site, 1)))
            if not names or self._list.masks.setdefault(self.path, found)[1:] != found[1:]:
                self._list.busy.add(self.path)


def _tensors(value: object) -> list[Tensor]:
    return [each for _, each in leaves(value) if isinstance(each, Tensor)]


class LightPass(Repairing):
    """A pass that sees functions in busy submodules only, and repairs masks as they go in."""

    def __init__(
        self, watchlist: Watchlist, extents: Any, rungs: Any, training: bool, refuse: Any
    ) -> None:
        watched, self._busy = watchlist.chosen(rungs)
        super().__init__(extents, rungs, training, refuse, watched)
        self.sees_functions = self._is_on = "" in self._busy
        self._masks = watchlist.masks
        self._exact: dict[Hashable, tuple[Any, Any]] = {}

    def calls(self) -> Calls:
        return {each for each in super().calls() if each[0] in self._busy}

    def watching(self) -> Any:
        self._is_on = self.sees_functions  # a checkpoint's replay starts afresh
        return super().watching()

    def on_module(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        is_busy = self.path in self._busy
        if not is_busy and self._is_repairing and self.path in self._masks:
            site, name, axes = self._masks[self.path]
            given = kwargs.get(name) if isinstance(name, str) else (*args[name:], None)[0]
            if (id(given), axes) not in self._exact:
                self._exact[id(given), axes] = given, self._exact_mask(given, site)
            if (exact := self._exact[id(given), axes][1]) is NotImplemented:
                is_busy = True
            elif exact is not given and isinstance(name, str):
                kwargs = {**kwargs, name: exact}
            elif exact is not given and isinstance(name, int):
                args = (*args[:name], exact, *args[name + 1 :])
        was_on, self._is_on = self._is_on, self.switch(self._is_on, is_busy and self._is_repairing)
        try:
            return super().on_module(module, run, args, kwargs)
        finally:
            self._is_on = self.switch(self._is_on, was_on)

    def _exact_mask(self, given: Any, site: Site) -> Any:
        """The mask with no padded key; NotImplemented if it has to be repaired at its use."""
        extent = self._extent(site, 1, None)
        if extent is None or extent.lost or extent.batch_dim != 0 or extent.counts.keys() != {2}:
            return NotImplemented
        if not extent.padded():
            return given
        is_plain = isinstance(given, Tensor) and given.ndim == 4 and not given.requires_grad
        if not is_plain or given.shape[3] != extent.sizes[2]:
            return NotImplemented
        return narrowed(given, extent.mask(given, [2]).mT)
