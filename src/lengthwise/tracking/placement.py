"""Where a module's frames lie, from the strides, pads and cuts that its probes showed.

Sizes that are equal in every probe are one time axis, with one place. So whatever keeps the
length, be it attention, a norm or a causal convolution, leaves the frames where they were.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from lengthwise.errors import LengthError
from lengthwise.probing.observers import Site
from lengthwise.tracking.fitting import Derivation, Series, derive
from lengthwise.tracking.prober import ROWS
from lengthwise.tracking.recording import OUTPUT, Trace
from lengthwise.tracking.steps import Clamp, Formula, Interpolate, SincResample, Step, Stride

_FINEST_SCALE = 10_000


class _Place(NamedTuple):
    """An axis's first step in input steps, and how many of its own steps are only padding."""

    start: float
    surplus: float


class _Known(NamedTuple):
    """What an operation's arguments said: its kind, its input's axis, and the probes' starts."""

    kind: str
    parent: Series
    starts: set[float]


def hop_of(formula: Formula) -> Fraction:
    """Input steps for each output step."""
    return math.prod(map(_hop, formula.steps), start=Fraction(1))


def period_of(formulas: Iterable[Formula]) -> int:
    """The least shift of the input that moves every stride in these formulas by whole steps."""
    period = 1
    for formula in formulas:
        hop = Fraction(1)
        for step in formula.steps:
            if not isinstance(step, Stride) or step.factor:
                own = step.stride if isinstance(step, Stride) else _hop(step).numerator
                period, hop = math.lcm(period, (hop * own).numerator), hop * _hop(step)
    return period


def _hop(step: Step) -> Fraction:
    if isinstance(step, Stride) and not step.factor:
        raise LengthError("its output has one size for every input")
    if isinstance(step, Stride):
        return Fraction(step.stride, step.factor)
    if isinstance(step, SincResample):
        return Fraction(step.old_rate, step.new_rate)
    scale = step.scale if isinstance(step, Interpolate) else 1
    return 1 / Fraction(scale).limit_denominator(_FINEST_SCALE)


def start_of(traces: dict[int, Trace], output: Series) -> float:
    """The centre of the output's first step, in input steps."""
    derivations, known = derive(traces, output), _from_arguments(list(traces.values()))
    order = list(derivations)

    def place(series: Series) -> _Place:
        derivation = derivations[series]
        if derivation.parent is None:
            return _Place(0, 0)
        said = known.get(series)
        is_resampled = isinstance(derivation.steps[0], SincResample)
        if said and (is_resampled or said.parent not in order[: order.index(series)]):
            said = None
        parent = said.parent if said else derivation.parent
        above, scale = place(parent), hop_of(derivations[parent].formula)
        hop = float(hop_of(derivation.formula) / scale)
        before, after = _unclamped(parent, series, derivation)
        # Cutting off what a pad or a kernel added only makes that padding lopsided.
        is_trim = hop == 1 and (before - after).max() <= above.surplus
        if said is None or not said.starts or (said.kind == "cut" and is_trim):
            start = _as_if_even(before, after, hop, derivation.steps)
        elif len(said.starts) > 1:
            raise LengthError(
                "it cuts its input at a place that depends on the length or on chance"
            )
        else:
            (start,) = said.starts
        surplus = (after - (before - above.surplus) / hop).min()
        return _Place(above.start + start * float(scale), max(surplus, 0))

    if output not in derivations:
        raise LengthError("no formula gives its counts")
    return place(output).start


def _unclamped(parent: Series, series: Series, derivation: Derivation) -> tuple[np.ndarray, ...]:
    before, after = np.array(parent), np.array(series)
    bounds = [
        n for step in derivation.steps if isinstance(step, Clamp) for n in vars(step).values()
    ]
    free = ~np.isin(after, [bound for bound in bounds if bound is not None])
    return before[free], after[free]


def _as_if_even(
    before: np.ndarray, after: np.ndarray, hop: float, steps: tuple[Step, ...]
) -> float:
    """The start at which both axes have the same middle, for a length that leaves nothing over."""
    if isinstance(steps[0], SincResample):
        return 0
    if isinstance(steps[0], Interpolate):
        return (hop - 1) / 2
    starts = ((before - 1) - hop * (after - 1)) / 2
    # Padding up to a multiple only fills the last block.
    is_padding = hop == 1 and (after >= before).all()
    return float(starts.max() if is_padding else starts.min())


def _from_arguments(traces: list[Trace]) -> dict[Series, _Known]:
    known: dict[Series, _Known] = {}
    flips = 0
    for slot, first in traces[0].geometry.items():
        if not all(slot in trace.geometry for trace in traces):
            continue
        seen = [trace.geometry[slot] for trace in traces]
        before, after = (_growing([each[side] for each in seen]) for side in (1, 2))  # type: ignore[misc]
        if len(before) == len(after) == 1:
            ((axis, parent),), (series,) = before.items(), after.values()
            if first.kind == "flip":
                # A table of positions is flipped too, and has no batch axis.
                flips += (
                    bool(first.starts[axis])
                    and ROWS in first.before[:axis] + first.before[axis + 1 :]
                )
            elif series != parent:
                starts = {each.starts[axis] for each in seen}
                known.setdefault(series, _Known(first.kind, parent, starts))
    if flips % 2:
        raise LengthError("it reverses time")
    # Any earlier axis may fit the sizes, so the operation's own input is preferred.
    inputs: dict[Site, Series] = {}
    for site, position in traces[0].shapes:
        shapes = [trace.shapes.get((site, position), ()) for trace in traces]
        if isinstance(position, int) and len(axes := list(_growing(shapes).values())) == 1:
            if position != OUTPUT:
                inputs.setdefault(site, axes[0])
            elif inputs.get(site, axes[0]) != axes[0]:
                known.setdefault(axes[0], _Known("other", inputs[site], set()))
    return known


def _growing(shapes: list[tuple[int, ...]]) -> dict[int, Series]:
    sizes = enumerate(zip(*shapes, strict=False))
    return {axis: series for axis, series in sizes if min(series) < max(series)}
