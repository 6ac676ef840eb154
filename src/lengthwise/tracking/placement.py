"""Where a module's frames lie, from the strides, pads and cuts that its probes showed.

Sizes that are equal in every probe are one time axis, with one place. So whatever keeps the
length, be it attention, a norm or a causal convolution, leaves the frames where they were.
"""

from collections.abc import Container
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lengthwise.errors import LengthError
from lengthwise.padded.clock import SET_A_CLOCK
from lengthwise.probing.observers import Site
from lengthwise.tracking.fitting import Derivation, Series, derive
from lengthwise.tracking.formula import Clamp, Formula, Interpolate, SincResample
from lengthwise.tracking.hops import hop_of
from lengthwise.tracking.prober import ROWS
from lengthwise.tracking.recorder import OUTPUT, Trace

# These keep the middle of their input in the middle of their output.
_CENTRED = ("unfold", "as_strided", "fold", "istft")
_REPEATING = ("repeat", "tile")
_MOVING_CUT = "it cuts or pads at two places, or at one that depends on the length or on chance"


class Placement:
    """The hop and the start of a stage's frames. Results keep it, so it holds no module."""

    def __init__(
        self, traces: dict[int, Trace], axis: int, rule: Derivation | None, name: str
    ) -> None:
        self._traces, self._axis, self._rule, self._name = traces, axis, rule, name

    @cached_property
    def formula(self) -> Formula:
        """The formula of the counts, if its slope is the hop."""
        if self._rule is None:
            reason = "no formula gives its counts"
        elif not self._rule.is_pinned:
            reason = "several strides fit its counts so far, until it gets a longer input"
        elif any(getattr(step, "factor", 1) == 0 for step in self._rule.formula.steps):
            reason = "its output has one size for every input"
        else:
            return self._rule.formula
        raise LengthError(f"{self._name} has no fixed hop: {reason}.")

    @cached_property
    def hop(self) -> Fraction:
        return hop_of(self.formula)

    @cached_property
    def start(self) -> float:
        """The centre of the first frame, in input steps."""
        traces, starts = self._traces, set()
        # A stage that is built from our layers says where its frames lie.
        with suppress(LengthError):
            clocks = [trace.clock for trace in traces.values() if trace.clock]
            starts = {float(clock.read(counts)[0][0]) for clock, counts in clocks}
        try:
            if len(starts) > 1:
                raise LengthError("they depend on the length or on chance")
            output = tuple(trace.output[self._axis] for trace in traces.values())
            return starts.pop() if starts else _start_of(traces, output)
        except LengthError as reason:
            raise LengthError(
                f"{self._name} has no fixed places for its frames: {reason}."
            ) from None

    def grid(self, given: Tensor, counts: Tensor) -> tuple[float, float]:
        """The start and the hop, for a call that turned the `given` counts into `counts`."""
        try:
            expected, real = self.formula(given.numpy()), counts.numpy()
            # The leeway is for float32 arithmetic, and for counts that the stage gave itself.
            if (abs(expected - real) > 2 + real / 100)[real > 0].any():
                raise LengthError(
                    f"{self._name} gave other counts than its probes do. If it was changed since "
                    "that call, ask for the times before the change."
                )
            return self.start, float(self.hop)
        except LengthError as error:
            raise LengthError(f"The times are not known. {error} {SET_A_CLOCK}") from None


class _Padding(NamedTuple):
    """Padding that no window has used up yet, in input steps.

    Attributes:
        lean: How lopsided it is: half of (left padding - right padding).
        doubt: How far off the place may be while the padding lasts, if its sides are not known.
    """

    left_over: float
    lean: float = 0
    doubt: float = 0


class _Place(NamedTuple):
    """An axis's first step and how far off that may be, in input steps; the latest padding last."""

    start: float = 0
    doubt: float = 0
    cause: str = ""
    paddings: tuple[_Padding, ...] = ()

    def padded(self, added: _Padding, is_window: bool, hop: float) -> "_Place":
        """The place after an operation that adds or removes padding, and has steps of `hop`."""
        start, doubt, paddings = self.start, self.doubt, list(self.paddings)
        if added.left_over > 0:
            paddings.append(added)
        elif is_window:
            wanted = -added.left_over
            for at in reversed(range(len(paddings))):
                used = min(wanted, paddings[at].left_over)
                paddings[at] = paddings[at]._replace(left_over=paddings[at].left_over - used)
                wanted -= used
        elif added.left_over and paddings and paddings[-1].left_over + added.left_over > -hop:
            # Cutting off what a pad or a kernel added only makes that padding lopsided.
            last = paddings.pop()
            paddings.append(_Padding(last.left_over + added.left_over, last.lean + added.lean))
            doubt += last.doubt
        # Left padding that the windows use up makes them causal, which moves no frame.
        while paddings and paddings[-1].left_over < hop * (1 - 1e-9):
            start += max(paddings.pop().lean, 0)
        return self._replace(start=start, doubt=doubt, paddings=tuple(paddings))


class _Stated(NamedTuple):
    """What operations' arguments said: the kind or name, the input's axis, and the starts."""

    kind: str
    parent: Series
    starts: set[float]
    strides: tuple[int, ...] = ()


def _start_of(traces: dict[int, Trace], output: Series) -> float:
    """The centre of the output's first step, in input steps, to within half a frame."""
    derivations = derive(traces, output)
    known, order = _from_arguments(list(traces.values()), derivations), list(derivations)

    def place(series: Series) -> _Place:
        derivation = derivations[series]
        if derivation.parent is None:
            return _Place()
        stated, step = known.get(series), derivation.steps[0]
        is_resampled = isinstance(step, SincResample)
        if stated is None or is_resampled or stated.parent not in order[: order.index(series)]:
            stated = _Stated("an operation", derivation.parent, set())
        above, scale = place(stated.parent), hop_of(derivations[stated.parent].formula)
        hop = float(hop_of(derivation.formula) / scale)
        before, after = _unclamped(stated.parent, series, derivation)
        growth = hop * after - before
        # What rounding up to a multiple adds, or rounding down takes, only fills the last block.
        added = growth.min() if hop != 1 else growth[abs(growth).argmin()]
        if is_resampled or isinstance(step, Interpolate):
            start, doubt, added = (0 if is_resampled else (hop - 1) / 2), 0.0, 0
        else:
            start, doubt = _offset(stated, hop, added if hop == 1 else growth.max())
        is_pad = stated.kind in ("pad", "cut")
        padding = _Padding(added, -start - added / 2 if is_pad else 0)
        if not stated.starts and hop == 1 and added > 0:
            padding, doubt = padding._replace(doubt=doubt), 0
        cause = (
            _MOVING_CUT if stated.starts else f"{stated.kind} changes its length in an unknown way"
        )
        moved = above._replace(
            start=above.start + start * scale,
            doubt=above.doubt + doubt * scale,
            cause=cause if doubt or padding.doubt else above.cause,
        )
        padding = _Padding(*(float(each * scale) for each in padding))
        return moved.padded(padding, not is_pad, hop * scale)

    if output not in derivations:
        raise LengthError("no formula gives its counts")
    found = place(output)
    doubt = found.doubt + sum(each.doubt for each in found.paddings)
    if doubt > hop_of(derivations[output].formula) / 2:
        raise LengthError(found.cause)
    return float(found.start)


def _offset(stated: _Stated, hop: float, added: float) -> tuple[float, float]:
    """Where an operation puts its first step among its input's, and how far off that may be."""
    is_stretched = stated.kind in ("pad", "cut", *_REPEATING) and hop not in (1, *stated.strides)
    if is_stretched:
        raise LengthError("it cuts, pads or repeats its input by a share of its length")
    if stated.starts:
        least, most = min(stated.starts), max(stated.starts)
        return (least + most) / 2, (most - least) / 2
    # What is added or taken may be at either end, or half at each.
    return (hop - 1 - added) / 2, 0 if stated.kind in _CENTRED else abs(added) / 2


def _unclamped(parent: Series, series: Series, derivation: Derivation) -> tuple[np.ndarray, ...]:
    before, after = np.array(parent), np.array(series)
    bounds = [
        n for step in derivation.steps if isinstance(step, Clamp) for n in vars(step).values()
    ]
    free = ~np.isin(after, [bound for bound in bounds if bound is not None])
    return before[free], after[free]


def _from_arguments(traces: list[Trace], derived: Container[Series]) -> dict[Series, _Stated]:
    known: dict[Series, _Stated] = {}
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
            elif series != parent and parent in derived:
                new = _Stated(first.kind, parent, set(), first.strides)
                stated = known.setdefault(series, new)
                # Of two cuts that are equally long, either may be the one that leads on.
                if stated is new or stated[:2] == new[:2] == ("cut", parent):
                    stated.starts.update(each.starts[axis] for each in seen if all(each.after))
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
                known.setdefault(axes[0], _Stated(site.function.strip("_"), inputs[site], set()))
    return known


def _growing(shapes: list[tuple[int, ...]]) -> dict[int, Series]:
    sizes = enumerate(zip(*shapes, strict=False))
    return {axis: series for axis, series in sizes if min(series) < max(series)}
