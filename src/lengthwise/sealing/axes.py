"""Reading off probes where time and the batch are in one tensor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lengthwise.probing.observers import Site
from lengthwise.tracking.fitting import Series
from lengthwise.tracking.formula import Formula
from lengthwise.tracking.geometry import JOINS
from lengthwise.tracking.prober import ROWS, ProbeError, Prober
from lengthwise.tracking.recorder import OUTPUT, Slot, Trace

# These put the whole batch after itself; a reshape keeps an utterance's rows together.
_TILING = (*JOINS, "repeat", "tile")
# How many different sizes a formula has to get right, if it is wrong for shorter probes.
_FEWEST = 6
_FOLDING = ("reshape", "view", "flatten")


@dataclass(frozen=True)
class Axes:
    """The axes of one tensor.

    Attributes:
        batch_dim: The batch axis; None if no row belongs to one utterance.
        rows: How many rows each utterance has there (attention heads, say).
        tiled: Whether those lie a batch apart, and not side by side.
        time: The formula of each time axis's counts.
        lost: The axes that vary in a way that the above do not describe.
        folded: Whether the above describe the tensor before its first two axes were merged.
        least: The input count from which the formulas hold: very short inputs may be padded apart.
    """

    batch_dim: int | None
    rows: int
    tiled: bool
    time: dict[int, Formula]
    lost: frozenset[int] = frozenset()
    folded: bool = False
    least: int = 0


class AxesReader:
    """Finds `Axes` from traces by count and the known formulas. Use it in the prober's session."""

    def __init__(self, traces: dict[int, Trace], prober: Prober, formulas: list[Formula]) -> None:
        self._traces, self._prober, self._formulas = traces, prober, formulas
        self._rows: dict[int, _Rows] = {}
        self._matches: dict[tuple[Series, Series], tuple[Formula, int] | None] = {}

    def read(self, slot: Slot) -> Axes | None:
        """The axes at a slot; None if the probes do not show them."""
        lengths = tuple(length for length, trace in self._traces.items() if slot in trace.shapes)
        shapes = [self._traces[length].shapes[slot] for length in lengths]
        if len(lengths) < 2 or len({len(shape) for shape in shapes}) > 1:
            return None
        known = (n for n in lengths if n in self._rows and slot in self._rows[n])
        rows = self._rows_at(next(known, min(lengths)))
        batch_dim = rows.batch_axis(slot)
        series = dict(enumerate(zip(*shapes, strict=True)))
        varying = {axis: sizes for axis, sizes in series.items() if min(sizes) < max(sizes)}
        if batch_dim in varying:
            return self._unfolded(slot, lengths) or Axes(
                batch_dim, 0, False, {}, frozenset(varying)
            )
        found = {axis: self._formula_of(lengths, sizes) for axis, sizes in varying.items()}
        time = {axis: match[0] for axis, match in found.items() if match}
        return Axes(
            batch_dim,
            0 if batch_dim is None else shapes[0][batch_dim] // ROWS,
            rows.origin(slot, _TILING) is not None,
            time,
            frozenset(varying.keys() - time.keys()),
            least=max((match[1] for match in found.values() if match), default=0),
        )

    def _unfolded(self, slot: Slot, lengths: Series) -> Axes | None:
        """For a batch norm on (batch × time, features), the axes before that reshape."""
        if slot[0].function != "batch_norm":
            return None
        length = sorted(lengths)[len(lengths) // 2]
        shapes, fold = self._traces[length].shapes, self._rows_at(length).origin(slot, _FOLDING)
        axes = fold and self.read((fold, 0))
        if fold is None or axes is None or axes.lost or {axes.batch_dim, *axes.time} != {0, 1}:
            return None
        if shapes[fold, 0][0] * shapes[fold, 0][1] != shapes[slot][0]:
            return None
        return Axes(axes.batch_dim, axes.rows, axes.tiled, axes.time, folded=True, least=axes.least)

    def _rows_at(self, length: int) -> _Rows:
        if length not in self._rows:
            try:
                wide = self._prober.run(length, ROWS + 1)
            except ProbeError:
                wide = Trace()
            self._rows[length] = _Rows(self._traces[length], wide)
        return self._rows[length]

    def _formula_of(self, lengths: Series, sizes: Series) -> tuple[Formula, int] | None:
        """The formula that fits all sizes, or all but the shortest, and from which count on."""
        if (lengths, sizes) not in self._matches:
            counts, starts = np.array(lengths), {}
            for formula in self._formulas:
                beyond = counts[counts > counts[formula(counts) != sizes].max(initial=0)]
                if len(beyond) == len(counts) or len(set(formula(beyond))) >= _FEWEST:
                    starts[formula] = 0 if len(beyond) == len(counts) else int(beyond.min())
            self._matches[lengths, sizes] = min(starts.items(), key=lambda m: m[1], default=None)
        return self._matches[lengths, sizes]


class _Rows:
    """Compares the traces of one count with two batch sizes."""

    def __init__(self, narrow: Trace, wide: Trace) -> None:
        self._axes: dict[Slot, int] = {}
        self._origins: dict[Slot, Site] = {}
        sizes: dict[Slot, int] = {}
        made_by: dict[int, Site] = {}
        for slot, shape in narrow.shapes.items():
            pairs = enumerate(zip(shape, wide.shapes.get(slot, ()), strict=False))
            axes = [axis for axis, (a, b) in pairs if a and a * (ROWS + 1) == b * ROWS]
            if len(axes) != 1:
                continue
            self._axes[slot], sizes[slot] = axes[0], shape[axes[0]]
            site, position = slot
            if position == OUTPUT and sizes.get((site, 0), sizes[slot]) < sizes[slot]:
                made_by[sizes[slot]] = site
            if sizes[slot] in made_by:
                self._origins[slot] = made_by[sizes[slot]]

    def __contains__(self, slot: Slot) -> bool:
        return slot in self._axes

    def batch_axis(self, slot: Slot) -> int | None:
        """The one axis that grows with the batch."""
        return self._axes.get(slot)

    def origin(self, slot: Slot, functions: tuple[str, ...]) -> Site | None:
        """The latest call that widened a batch axis to this one's size, if it is one of these."""
        site = self._origins.get(slot)
        return site if site is not None and site.function in functions else None
