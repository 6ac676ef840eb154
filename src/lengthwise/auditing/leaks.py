"""Finding the calls whose own code lets padding or other utterances into real frames.

The search starts from the result and opens only calls whose results are wrong. In the run alone,
whatever crosses a watched boundary is compared with the batch's values and then replaced by them.
Every stage therefore gets the same input in both runs: one downstream of a fault is not blamed,
a second fault still shows, and rounding errors do not add up.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lengthwise.auditing.layout import Difference, Layout, crop, difference, overwrite
from lengthwise.auditing.paired_runs import RESULT, PairedRuns
from lengthwise.auditing.runner import ROOT, Boundary, Stack
from lengthwise.probing.nested import Flat


@dataclass
class Leak:
    """A call that is at fault.

    Attributes:
        seen: By batch position, the first difference that its own code makes, and where.
        results: By batch position, how its result differs, if no child is at fault too.
    """

    call: Stack
    seen: dict[int, tuple[Boundary, Difference]] = field(default_factory=dict)
    results: dict[int, Difference] = field(default_factory=dict)

    @property
    def witness(self) -> int:
        """The utterance that shows it most clearly."""
        return max(self.seen, key=lambda item: self.seen[item][1].relative)


@dataclass
class ExplainedDifferences:
    """The utterances for which a call, or one of its boundaries, is wrong through another fault."""

    calls: dict[Stack, set[int]] = field(default_factory=lambda: defaultdict(set))
    boundaries: dict[Boundary, set[int]] = field(default_factory=lambda: defaultdict(set))


@dataclass
class Search:
    """What a search found, and what it looked at.

    Attributes:
        leaks: In no particular order.
        wrong: The calls whose results are wrong for some utterance, whether blamed or excused.
        right: Those that were compared, and had no wrong result in them for any utterance.
        error: The largest difference in the result, over the largest magnitude.
        recorded: The batch's values at every watched boundary.
    """

    leaks: list[Leak]
    wrong: set[Stack]
    right: set[Stack]
    error: float
    recorded: dict[Boundary, Flat]


class _Comparison:
    """Visits a run alone: compares each tensor with the batch's, then overwrites it."""

    def __init__(self, runs: PairedRuns, recorded: dict[Boundary, Flat], item: int) -> None:
        self.runs, self.recorded, self.item = runs, recorded, item
        self.differences: dict[Boundary, Difference] = {}
        self.compared: set[Boundary] = set()
        # Calls whose input could not be made the same, and which cannot be judged.
        self.unequal: set[Stack] = set()
        self._side_results: list[tuple[Boundary, Difference, Tensor]] = []

    def __call__(self, boundary: Boundary, flat: Flat) -> None:
        if boundary.call in self.unequal or boundary not in self.recorded:
            return
        layouts = list(self.runs.layouts(boundary).items())
        if boundary == RESULT and self._is_recurrent(ROOT):
            layouts = layouts[:1]
        for path, options in layouts:
            if path in flat.tensors and self.item in options[0].real:
                self._compare(boundary, flat, path, options)
        if boundary == RESULT:
            self._keep_those_used(list(flat.tensors.values()))

    def _keep_those_used(self, results: list[Tensor]) -> None:
        """One of several results is a fault only if used. An LSTM's last state often is not."""
        for boundary, found, tensor in self._side_results:
            returned = results[:1] if self._is_recurrent(boundary.call) else results
            if id(tensor) not in self.runs.runner.unused or any(tensor is t for t in returned):
                self.differences.setdefault(boundary, found)

    def _is_recurrent(self, call: Stack) -> bool:
        module = self.runs.runner.module(call)
        return isinstance(module, nn.RNNBase) or type(module).__module__ == "speechbrain.nnet.RNN"

    def _compare(self, boundary: Boundary, flat: Flat, path: str, layouts: list[Layout]) -> None:
        alone, batch = flat.tensors[path], self.recorded[boundary].tensors[path]
        if not alone.numel() or 0 in layouts[0].real[self.item]:
            return
        if alone.shape != self.runs.alone[self.item].views[boundary].shapes[path]:
            return  # its size depends on values, and those have been replaced
        self.compared.add(boundary)
        tolerance = self.runs.tolerance(alone.dtype)
        tried = []
        for layout in layouts:
            seen, reference = self._in_batch(batch, layout), self._alone(alone, layout)[0]
            if torch.equal(seen, reference):
                self._prefer(layouts, layout)
                return
            tried.append((difference(seen, reference, tolerance, layout.time), layout))
        found, layout = min(tried, key=lambda each: each[0].share if each[0] else 0)
        self._prefer(layouts, layout)
        if found and not boundary.out and len(layouts) > 1:
            self.runs.unlocated.add(boundary.call)
        if found and not boundary.out and _is_rearranged(found, alone, batch):
            self.unequal.add(boundary.call)
            return
        if found and boundary.out and len(flat.tensors) > 1 and path not in flat.copies:
            self.runs.runner.unused[id(alone)] = alone
            self._side_results.append((boundary, found, alone))
        elif found:
            self.differences.setdefault(boundary, found)
        if path not in flat.copies:
            overwrite(alone, alone)
            self._alone(alone, layout).copy_(self._in_batch(batch, layout))
        elif found and not boundary.out:
            self.unequal.add(boundary.call)

    @staticmethod
    def _prefer(layouts: list[Layout], best: Layout) -> None:
        """Shapes leave the order in a merged axis open. Later readers take the first layout."""
        layouts.sort(key=lambda layout: layout is not best)

    def _in_batch(self, tensor: Tensor, layout: Layout) -> Tensor:
        return real_part(self.runs, tensor, layout, self.item)

    def _alone(self, tensor: Tensor, layout: Layout) -> Tensor:
        copies = self.runs.copies
        return crop(layout.rows(tensor, copies), (copies, *layout.real[self.item]))


def real_part(runs: PairedRuns, tensor: Tensor, layout: Layout, item: int) -> Tensor:
    """One utterance's real frames in a tensor of the batch, as a view."""
    row = layout.rows(tensor, len(runs.rows))[runs.rows.index(item)]
    return crop(row, layout.real[item])


def _is_rearranged(found: Difference, alone: Tensor, batch: Tensor) -> bool:
    """Whether the batch holds the same values elsewhere: reversed, sorted or left-padded."""
    if found.share < 0.5 or alone.dtype not in (torch.float32, torch.float64):
        return False
    flat = alone.flatten()
    sample = flat[flat != 0][:: max(1, len(flat) // 8)][:8]
    return all(bool((batch == value).any()) for value in sample)


def _compare_results(
    runs: PairedRuns, items: list[int]
) -> tuple[dict[Boundary, Flat], dict[int, _Comparison]]:
    recorded = runs.record({ROOT}) if runs.healed else {RESULT: runs.batch.result}
    comparisons = {item: _Comparison(runs, recorded, item) for item in items}
    for item, comparison in comparisons.items():
        result = runs.alone[item].result.tensors
        comparison(RESULT, Flat(result, copies=set(result)))
    return recorded, comparisons


def wrong_results(runs: PairedRuns, items: list[int]) -> list[int]:
    """Those whose result differs from alone or cannot be compared, the worst first."""
    errors = {
        item: each.differences[RESULT].relative if each.differences else 0
        for item, each in _compare_results(runs, items)[1].items()
        if each.differences or not each.compared
    }
    return sorted(errors, key=lambda item: (-errors[item], runs.runner.call.counts[item]))


def find_leaks(runs: PairedRuns, items: list[int], explained: ExplainedDifferences) -> Search:
    """Search for leaks into these utterances."""
    recorded, latest = _compare_results(runs, items)
    watched = {item: {ROOT} for item in items}
    unopened: dict[int, dict[Boundary, Difference]] = {
        item: dict(latest[item].differences) for item in items
    }
    pending = items
    while pending := [i for i in pending if _open(runs, latest[i], watched[i], explained)]:
        recorded.clear()
        recorded.update(runs.record(set().union(*watched.values())))
        for item in pending:
            unopened[item] = {**latest[item].differences, **unopened[item]}
            latest[item] = _Comparison(runs, recorded, item)
            with suppress(Exception):  # it may fail on the batch's values; what was seen stands
                runs.run_alone(item, latest[item], watched[item])
    leaks, wrong = _blame(runs, latest, unopened, explained)
    right = {at.call for each in latest.values() for at in each.compared if at.out}
    right -= {at.call for each in unopened.values() for at in each if at.out}
    right -= {call[:depth] for call in wrong for depth in range(len(call) + 1)}
    error = max((each[RESULT].relative for each in unopened.values() if RESULT in each), default=0)
    return Search(leaks, wrong, right, error, recorded)


def _blame(
    runs: PairedRuns,
    latest: dict[int, _Comparison],
    unopened: dict[int, dict[Boundary, Difference]],
    explained: ExplainedDifferences,
) -> tuple[list[Leak], set[Stack]]:
    leaks: dict[Stack, Leak] = {}
    wrong = set()
    for item, comparison in latest.items():
        weighted = set()
        for boundary, found in comparison.differences.items():
            wrong.add(boundary.sender)
            # Weights that a softmax gave to the padding make the sum that follows wrong as well.
            if boundary.out and isinstance(runs.runner.module(boundary.call), nn.Softmax):
                weighted.add(boundary.receiver)
            elif boundary.sender in weighted:
                continue
            if item not in explained.calls[boundary.sender] | explained.boundaries[boundary]:
                leak = leaks.setdefault(boundary.sender, Leak(boundary.sender))
                leak.seen.setdefault(item, (boundary, found))
                if result := unopened[item].get(Boundary(leak.call, True)):
                    leak.results[item] = result
    for call in wrong:
        for depth in range(len(call)):
            leaks.get(call[:depth], Leak(ROOT)).results.clear()
    return list(leaks.values()), wrong


def _open(
    runs: PairedRuns, comparison: _Comparison, watched: set[Stack], explained: ExplainedDifferences
) -> bool:
    """Also watch the children of each call whose result is wrong or unreadable; True if any."""
    before = len(watched)
    for call in list(watched):
        result = Boundary(call, True)
        unreadable = result not in comparison.compared and call not in comparison.unequal
        is_wrong = unreadable or result in comparison.differences
        if is_wrong and comparison.item not in explained.calls[call]:
            watched.update(runs.children[call])
    return len(watched) > before
