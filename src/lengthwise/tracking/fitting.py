"""Explaining each size inside a module by one step from an earlier size.

A whole module's map can have a period of thousands of samples, and a wrong period passes spot
checks. One operation's map is a single stride, which two of its edges pin down.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lengthwise.tracking.formula import Clamp, Counts, Formula, SincResample, Step, Stride
from lengthwise.tracking.recorder import CONVOLUTIONS, OUTPUT, Trace

# The sizes that one axis of one tensor had, a value for each probe.
Series = tuple[int, ...]

_MOST_STRIDES_TRIED = 4096
_FEWEST_LEVELS = 3
# A shorter stride has too many edges to ask about each; the probe search tests a sample of them.
_LONG_STRIDE = 16
_STRIDED = (*CONVOLUTIONS, "stft", "unfold")


@dataclass(frozen=True)
class Derivation:
    """A formula, and the divisions in it that were the module's own Python arithmetic.

    Those may be floating-point: `int(n / 16000 * 100)` is `n // 160` except at a few edges.
    Each is kept with the formula of its input. `steps` are the last ones, which lead here from the
    sizes in `parent`. Unless it `is_pinned`, another stride on the way may be the true one.
    """

    formula: Formula
    hand_computed: tuple[tuple[Formula, Stride], ...] = ()
    parent: Series | None = None
    steps: tuple[Step, ...] = ()
    is_pinned: bool = True

    def unsure(self, counts: Counts) -> NDArray[np.bool_]:
        """Which counts fall on an edge of a long hand-computed stride, and have to be asked."""
        unsure = np.zeros(len(counts), dtype=bool)
        for inner, step in self.hand_computed:
            if step.stride >= _LONG_STRIDE:
                unsure |= (inner(counts) + step.shift + 1) % step.stride <= 1
        return unsure


@dataclass
class _Origin:
    function: str
    rules: list[Step] = field(default_factory=list)
    strides: list[int] = field(default_factory=list)


class _Fit(NamedTuple):
    steps: tuple[Step, ...]
    is_pinned: bool


def derive(traces: dict[int, Trace], last: Series | None) -> dict[Series, Derivation]:
    """For every series in `traces` (by input count), and `last`, a derivation if there is one."""
    known = {tuple(traces): Derivation(Formula())}
    origins = _origins(list(traces.values()))
    if last is not None:
        origins.setdefault(last, _Origin(""))
    for series, origin in origins.items():
        if series not in known and (derivation := _explain(series, origin, known)):
            known[series] = derivation
    return known


def _origins(traces: list[Trace]) -> dict[Series, _Origin]:
    origins: dict[Series, _Origin] = {}
    seen = set()
    for slot in traces[0].shapes:
        site, position = slot
        shapes = tuple([trace.shapes.get(slot) for trace in traces])
        rules = traces[0].rules.get(site, []) if position == OUTPUT else []
        geometry = traces[0].geometry.get((site, 0)) if position == OUTPUT else None
        strides = [each for each in geometry.strides if each > 1] if geometry else []
        if None in shapes or (shapes in seen and not rules and not strides):
            continue
        seen.add(shapes)
        for series in zip(*shapes, strict=False):  # type: ignore[misc]
            if min(series) < max(series):
                origin = origins.setdefault(series, _Origin(site.function))
                origin.rules += rules
                origin.strides += strides
    return origins


def _explain(series: Series, origin: _Origin, known: dict[Series, Derivation]) -> Derivation | None:
    sizes = np.array(series)
    if min(series) == max(series):
        fixed = (Stride(factor=0, offset=series[0]),)
        return Derivation(Formula(fixed), (), next(iter(known)), fixed)
    parents = [(key, np.array(key), derivation) for key, derivation in reversed(known.items())]
    for rule in origin.rules:
        if isinstance(rule, SincResample) and rule.dtype not in ("float32", "float64"):
            return None
        for key, parent, derivation in parents:
            if np.array_equal(rule(parent), sizes):
                formula = derivation.formula.then(rule)
                return replace(derivation, formula=formula, parent=key, steps=(rule,))
    if any(isinstance(rule, SincResample) for rule in origin.rules):
        return None
    bounds = (None, None), (None, max(series)), (min(series), None), (min(series), max(series))
    for least, most in bounds:
        for key, parent, derivation in parents:
            if fit := _fit_clamped(parent, sizes, least, most, origin.strides):
                steps, by_hand = fit.steps, derivation.hand_computed
                if isinstance(steps[0], Stride) and _may_be_float(steps[0], origin.function):
                    by_hand += ((derivation.formula, steps[0]),)
                is_pinned = derivation.is_pinned and fit.is_pinned
                return Derivation(derivation.formula.then(*steps), by_hand, key, steps, is_pinned)
    return None


def _may_be_float(step: Stride, function: str) -> bool:
    inexact = step.stride.bit_count() > 1  # dividing by a power of two never rounds
    return inexact and function not in _STRIDED and "pool" not in function


def _fit_clamped(
    parent: Counts, sizes: Counts, least: int | None, most: int | None, stated: list[int]
) -> _Fit | None:
    free = (sizes != least) & (sizes != most)
    clamped = least is not None or most is not None
    if clamped and len(set(sizes[free].tolist())) < _FEWEST_LEVELS:
        return None
    fit = _fit_stride(parent[free], sizes[free], stated)
    if fit is None or not clamped:
        return fit
    steps = (*fit.steps, Clamp(least, most))
    return fit._replace(steps=steps) if np.array_equal(Formula(steps)(parent), sizes) else None


def _fit_stride(inputs: Counts, outputs: Counts, stated: list[int]) -> _Fit | None:
    """Of the strides that fit, the middle one: a probe that refutes it rules out about half.

    No probe finds the edges for inputs that come in blocks, as after padding to a multiple. So
    a stride that was stated, that keeps the scale or that takes whole blocks goes first.
    """
    offset = int(outputs.min())
    factor = int(np.gcd.reduce(outputs - offset))
    levels = (outputs - offset) // factor
    span, rise = int(np.ptp(inputs)), int(levels.max())
    lowest, highest = max(span // (rise + 1), 1), span // max(rise - 1, 1) + 1
    strides = np.arange(lowest, highest + 1, (highest - lowest) // _MOST_STRIDES_TRIED + 1)
    block = int(np.gcd.reduce(inputs - inputs.min())) or 1
    likely = [factor * each for each in (*stated, 1)]
    strides = np.union1d(strides, [*likely, block])
    shifts = strides[:, None] * levels - inputs
    least, most = shifts.max(1), shifts.min(1) + strides - 1
    fitting = np.flatnonzero(least <= most)
    if not len(fitting):
        return None
    if len(fitting) > 1:
        choices = [*(strides[fitting] == each for each in likely), strides[fitting] % block == 0]
        fitting = next((fitting[each] for each in choices if each.any()), fitting)
    pick = fitting[len(fitting) // 2]
    stride = Stride(int(least[pick] + most[pick]) // 2, int(strides[pick]), factor, offset)
    return _Fit((stride,), len(fitting) == 1)
