"""Comparing an exported graph with running alone, and finding the counts for which it is right."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lengthwise.auditing import audit
from lengthwise.auditing.layout import difference
from lengthwise.errors import SealError, first_line
from lengthwise.exporting.graph import Assumption, Graph
from lengthwise.padded import PaddedData
from lengthwise.probing.conventions import main_output
from lengthwise.sealing import samples
from lengthwise.sealing.alone import utterances
from lengthwise.tracking.exported import LONGEST, counts_to_try
from lengthwise.tracking.formula import Counts

# From data and counts to the outputs.
GraphFunction = Callable[[Tensor, Tensor], Sequence[Tensor]]

_TOLERANCE = 1e-3
# Rounding tips the choice between two codes now and then.
_MOST_CODES_WRONG = 0.01
# Widths up to this many times the example's are tried.
_REACH = 4
_BATCH_SIZES = (*range(1, 34), 64)
_MOST_DOUBTS = 16


class Checker:
    """Tries a graph on batches that are made from the example's utterances."""

    def __init__(self, graph: Graph, example: PaddedData) -> None:
        self._graph, self._example, self._width = graph, example, example.width
        self._batches: dict[tuple[int, ...], tuple[PaddedData, list[Any] | None]] = {}
        self._passed: list[tuple[int, ...]] = []

    def limits(self, run: GraphFunction) -> range:
        """The counts and widths at which `run` is right. Raises if those are too few."""
        width, graph = self._width, self._graph
        self._require_formulas()
        self._require(run, [tuple(self._example.host_counts.tolist())], "the graph")
        for path, sizes in self._failures(np.array(_BATCH_SIZES), lambda size: (size, width)):
            if any(self._problem(run, (width,) * size) for size in sizes[:2]):
                raise graph.refusal(path, "its Python depends on the batch size")
        least, most = self._least(run), LONGEST
        widths, rows = counts_to_try(least), len(self._example.data)
        for path, failing in self._failures(widths, lambda count: (rows, count)):
            before, below, above = (least, most), failing[failing < width], failing[failing > width]
            if len(below) and not self._is_right(run, below[[-1, len(below) // 2, 0]]):
                least = max(least, int(below[-1]) + 1)
            near = above[above <= _REACH * width]
            if len(above) and not (len(near) and self._is_right(run, near[[0, -1]])):
                most = min(most, int(widths[widths < above[0]][-1]))
            if (least, most) != before and (
                least > max(width // 2, before[0]) or most < width * 3 // 2
            ):
                raise graph.refusal(
                    path,
                    f"its Python takes the width for a constant, or branches on it, so that the "
                    f"graph is right only from {least} to {most} steps",
                )
        return range(least, most + 1)

    def _failures(
        self, tried: Counts, sizes: Callable[[int], tuple[int, int]]
    ) -> list[tuple[str, Counts]]:
        """Each assumption's layer and where it fails: the narrowest first, to take the blame."""
        shapes = list(map(sizes, tried.tolist()))
        found = [
            (each.path, tried[[not _holds(each, *shape) for shape in shapes]])
            for each in self._graph.assumptions
        ]
        return sorted(found, key=lambda each: -len(each[1]))

    def require_right(self, run: GraphFunction, limits: range, subject: str) -> None:
        """Raise unless `run` is right at other batch sizes and widths, and where it has been."""
        width, least = self._width, limits[0]
        batches = [
            [width * 5 // 7],
            [min(width * _REACH + 1, limits[-1]), width // 3],
            [width - 1, width - 2, width * 9 // 10, width // 2, least],
            [least],
        ]
        usual = [tuple([max(count, least) for count in counts]) for counts in batches]
        earlier = [each for each in self._passed if min(each) in limits and max(each) in limits]
        self._require(run, [*usual, *earlier], subject)

    def _require_formulas(self) -> None:
        for found, doubts in self._graph.doubts:
            near = doubts[doubts <= _REACH * found.search.prober.example_length]
            if odd := found.off_formula(near[:: len(near) // _MOST_DOUBTS + 1]):
                cause = f"{found.name} departs from the formula of its counts at {odd[0]} steps"
                raise self._graph.refusal("", cause)

    def _least(self, run: GraphFunction) -> int:
        """The smallest count that the module and the graph both take."""
        low, high = 1, int(self._example.host_counts.min())
        while low < high:
            middle = (low + high) // 2
            batch, truth = self._batch((middle,))
            works = truth is not None and not isinstance(_outputs(run, batch), Exception)
            low, high = (low, middle) if works else (middle + 1, high)
        return low

    def _is_right(self, run: GraphFunction, widths: Counts) -> bool:
        return not any(self._problem(run, (width, width)) for width in widths.tolist())

    def _require(self, run: GraphFunction, batches: list[tuple[int, ...]], subject: str) -> None:
        for counts in dict.fromkeys(batches):
            if not (problem := self._problem(run, counts)):
                continue
            for finding in audit(self._graph.module, self._batch(counts)[0]).findings:
                if finding.kind == "leak":
                    cause = "it lets padding into real frames even before export. Seal it"
                    raise self._graph.refusal(finding.stage, cause)
            raise self._graph.refusal("", f"for counts {list(counts)}, {subject} {problem}")

    def _batch(self, counts: tuple[int, ...]) -> tuple[PaddedData, list[Any] | None]:
        """A batch, and what each of its utterances gives alone; None if one gives nothing."""
        if counts not in self._batches:
            batch = samples.sample(self._example, counts)
            try:
                truth = [main_output(self._graph.module(each)) for each in utterances(batch)]
            except SealError:
                raise
            except Exception:  # too short or too long for the module itself
                self._batches[counts] = batch, None
            else:
                self._batches[counts] = batch, truth
        return self._batches[counts]

    def _problem(self, run: GraphFunction, counts: tuple[int, ...]) -> str | None:
        batch, truth = self._batch(counts)
        if truth is None:
            return None
        if isinstance(outputs := _outputs(run, batch), Exception):
            return f"fails ({first_line(outputs)})"
        for row, alone in enumerate(truth):
            found, true = outputs[0][row], alone.data[0]
            if isinstance(alone, PaddedData):
                count, true = int(outputs[1][row]), alone.unpad()[0]
                found = found[(slice(None),) * (alone.time_dim - 1) + (slice(count),)]
            if found.shape != true.shape:
                return f"gives shape {tuple(found.shape)} where alone it is {tuple(true.shape)}"
            gap = difference(found, true, _TOLERANCE, None) if true.numel() else None
            is_code = not (true.is_floating_point() or true.is_complex())
            if gap and not (is_code and gap.share <= _MOST_CODES_WRONG):
                return f"differs from running alone by {gap.relative:.1g} of the values' scale"
        self._passed.append(counts)
        return None


def _holds(assumption: Assumption, size: int, width: int) -> bool:
    try:
        return bool(assumption.holds(size, width))
    except (ArithmeticError, ValueError):
        return False


def _outputs(run: GraphFunction, batch: PaddedData) -> Any:
    try:
        with torch.no_grad():
            return run(batch.data.clone(), batch.host_counts)
    except Exception as error:
        return error
