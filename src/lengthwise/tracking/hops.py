"""The hop and the period that a formula of counts implies."""

import math
from collections.abc import Iterable
from fractions import Fraction

from lengthwise.tracking.formula import Formula, Interpolate, SincResample, Step, Stride

_FINEST_SCALE = 10_000


def hop_of(formula: Formula) -> Fraction:
    """Input steps for each output step."""
    return math.prod(map(_hop, formula.steps), start=Fraction(1))


def period_of(formulas: Iterable[Formula]) -> int:
    """The least shift of the input that moves every stride in these formulas by whole steps."""
    period = 1
    for formula in formulas:
        hop = Fraction(1)
        for step in formula.steps:
            own = step.stride if isinstance(step, Stride) else _hop(step).numerator
            period, hop = math.lcm(period, (hop * own).numerator), hop * _hop(step)
    return period


def _hop(step: Step) -> Fraction:
    if isinstance(step, Stride):
        return Fraction(step.stride, step.factor or 1)
    if isinstance(step, SincResample):
        return Fraction(step.old_rate, step.new_rate)
    scale = step.scale if isinstance(step, Interpolate) else 1
    return 1 / Fraction(scale).limit_denominator(_FINEST_SCALE)
