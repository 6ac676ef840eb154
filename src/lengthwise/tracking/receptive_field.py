"""Which input steps each frame depends on, from probes long enough to show the pattern."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from torch import Tensor

from lengthwise.tracking.dependence import Dependence

FEWEST_FRAMES = 48
# The shortest probes: longer than an STFT's window in samples, or a local attention's in frames.
_FEWEST_SAMPLES, _FEWEST_STEPS = 4096, 128
_MOST_ELEMENTS = 2**21
_MOST_OPERATORS = 5000
_MOST_PERIODS = 2**13
# A probe has to be this many times as long as another to confirm that time was joined.
_CONFIRMING = 4


@dataclass(frozen=True)
class Edge:
    """One end of the span of every frame: as probed at first, and then repeating.

    Attributes:
        steps: For the frames up to the middle of a probe, the input step; NaN if there is none.
        frames: The number of frames after which the pattern repeats.
        period: The input steps that it moves on by then.
    """

    steps: np.ndarray
    frames: int
    period: int

    @classmethod
    def of(cls, numbers: Tensor, length: int, backwards: bool = False) -> "Edge | None":
        """From `Dependence.along`. None if the probe's middle shows no pattern that moves on."""
        found = np.where(numbers.numpy() > 0, numbers.numpy(), np.nan)
        steps = length - found if backwards else found - 1
        middle = steps[len(steps) // 4 : len(steps) * 3 // 4]
        # A period has to lead from the first frame that has a step to another such frame.
        if not len(known := np.flatnonzero(np.isfinite(middle))):
            return None
        for frames in (known[1:_MOST_PERIODS] - known[0]).tolist():
            if frames > len(middle) // 3:
                break
            if np.array_equal(np.isnan(middle[frames:]), np.isnan(middle[:-frames])):
                moves = middle[frames:] - middle[:-frames]
                if np.isfinite(moves).any() and 0 < np.nanmin(moves) == np.nanmax(moves):
                    head = steps[: len(steps) // 2].copy()
                    # Circular padding gives the first frames the input's other end.
                    early = head[: len(head) // 2]
                    early[(early >= length * 7 / 8) & (not backwards)] = math.inf
                    return cls(head, frames, int(np.nanmax(moves)))
        return None

    @property
    def hop(self) -> Fraction:
        return Fraction(self.period, self.frames)

    def at(self, frame: int) -> float:
        repeats = max(math.ceil((frame + 1 - len(self.steps)) / self.frames), 0)
        return self.steps[frame - repeats * self.frames] + repeats * self.period

    def _past(self, offset: int, first: int) -> np.ndarray:
        frames = np.arange(first, len(self.steps))
        return self.steps[frames] - (-(-(frames + offset) * self.period // self.frames) - offset)

    @property
    def ahead(self) -> int:
        """How far a last step lies past its frame's own hop at most, away from the start."""
        return int(np.nanmax(self._past(1, len(self.steps) - self.frames)))

    @property
    def ahead_at_start(self) -> float:
        """The same with the first frames, which reflected padding lets see further."""
        return float(np.nanmax(self._past(1, 0)))

    @property
    def behind(self) -> int:
        """How far a first step lies before its frame's own hop at most."""
        return -int(np.nanmin(self._past(0, len(self.steps) - self.frames)))


class ProbeLengths:
    """Ever longer counts, until the passes that the caller adds show that no longer one would help.

    They are multiples of `unit`, and at least `least` if the module takes that many.
    """

    def __init__(
        self,
        least: int,
        unit: int,
        step_size: int,
        is_signal: bool,
        is_bearable: Callable[[int], bool],
    ) -> None:
        usual = _FEWEST_SAMPLES if is_signal and step_size <= 2 else _FEWEST_STEPS
        self._units = math.ceil(max(least, usual) / unit)
        self._unit, self._step_size, self._is_bearable = unit, step_size, is_bearable
        self.passes: list[Dependence] = []
        self.failure: Exception | None = None

    @contextmanager
    def trying(self, refusal: type[Exception]) -> Iterator[None]:
        """A module may take no more steps than it has positions for, or fail on too few."""
        try:
            yield
        except refusal as error:
            self.failure = error

    def __iter__(self) -> Iterator[int]:
        units, passes = self._units, self.passes
        while units:
            yield (length := units * self._unit)
            if not passes:
                units //= _CONFIRMING
                continue
            latest, first = passes[-1], next((each for each in passes if each.joiner), None)
            is_confirmed = first and latest.joiner and length >= _CONFIRMING * first.length
            if is_confirmed or latest.length != length:
                return
            units *= _CONFIRMING if latest is first and self.failure is None else 2
            longer = units * self._unit
            is_large = longer * self._step_size > _MOST_ELEMENTS or not self._is_bearable(longer)
            is_loop = latest.operators > max(_MOST_OPERATORS, 1.5 * passes[0].operators)
            if len(passes) > 1 and (is_large or is_loop):
                return


@dataclass(frozen=True)
class ReceptiveField:
    """Both ends of the spans. An end is None where it is unbounded, for the reason in `cause`."""

    first: Edge | None
    last: Edge | None
    cause: str

    def span(self, frame: int) -> tuple[float, float]:
        first = self.first.at(frame) if self.first else -math.inf
        last = self.last.at(frame) if self.last else math.inf
        if math.isnan(first) or math.isnan(last):
            return 0, -1
        return tuple(end if math.isinf(end) else int(end) for end in (first, last))  # type: ignore[return-value]
