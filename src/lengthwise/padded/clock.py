"""Where the steps of a batch lie in their recordings, worked out only when someone asks."""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor

from lengthwise.errors import LengthError

SET_A_CLOCK = (
    "To give a clock yourself, call with_clock(rate, start): the steps a second, and the second "
    "of the first step."
)
# The place of the first step, and the distance between steps: a number, or one for each utterance.
Grid = tuple[Any, Any]


class StageGrid(Protocol):
    """Something that can find out where a stage puts its output, in steps of its input."""

    def grid(self, given: Tensor, counts: Tensor) -> Grid: ...


class LoaderGrid(Protocol):
    """Something that can find out where a loader's batch lies, in seconds."""

    sample_rate: int | None

    def grid(self) -> Grid: ...


class Clock:
    """A start and a step for each utterance, which hold only for `counts`.

    Args:
        counts: Those of the data that it was made for.
        move: The grid, in steps of the `earlier` clock or else in seconds; or what can find it;
            or the reason why there is none.
        earlier: The clock and the counts of a stage's input.
        own: What the stage itself put on its output. It is used if it holds.
    """

    def __init__(
        self,
        counts: Tensor | None,
        move: Grid | StageGrid | LoaderGrid | str,
        earlier: tuple[Clock, Tensor] | None = None,
        own: Clock | None = None,
    ) -> None:
        self.counts, self.move, self.earlier, self.own = counts, move, earlier, own
        self._first: Clock | None = None

    def read(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """For data with these counts, each utterance's start and step in seconds."""
        if self.counts is not None and not torch.equal(self.counts, counts):
            raise LengthError(
                "The times are not known: with_data was given other counts, and cannot tell where "
                "the new steps lie. Run that layer in a Chain or seal it, which finds out. "
                f"{SET_A_CLOCK}"
            )
        # In a loop, since a sampler may have passed its data through thousands of stages.
        line = [self]
        while line[-1].earlier is not None:
            line.append(line[-1].earlier[0])
        for clock in reversed(line):
            clock._resolve()
        start, step = self._grid()
        return start.expand(len(counts)), step.expand(len(counts))

    def _resolve(self) -> None:
        """Turn a move from an earlier clock, which is in seconds already, into seconds."""
        if self.earlier is not None:
            start, step = self.earlier[0].read(self.earlier[1])
            offset, hop = self._own_grid(start, step) or self._grid()
            self._first = self.earlier[0]._first or self.earlier[0]
            self.move, self.earlier, self.own = (start + offset * step, hop * step), None, None

    def extent(self) -> tuple[Tensor, Tensor]:
        """After `read`: the seconds at which the first data in this line began and ended."""
        first = self._first or self
        assert first.counts is not None
        start, step = first.read(first.counts)
        return start, start + step * first.counts

    def _own_grid(self, start: Tensor, step: Tensor) -> tuple[Tensor, Tensor] | None:
        if self.own is None or self.counts is None:
            return None
        try:
            own_start, own_step = self.own.read(self.counts)
        except NoTimes:
            raise
        except LengthError:
            return None
        return (own_start - start) / step, own_step / step

    def _grid(self) -> tuple[Tensor, Tensor]:
        if isinstance(self.move, str):
            raise (LengthError if self.counts is None else NoTimes)(self.move)
        if isinstance(self.move, tuple):
            offset, hop = self.move
        else:
            call: Any = (self.earlier[1], self.counts) if self.earlier else ()
            offset, hop = self.move.grid(*call)
        return as_seconds(offset), as_seconds(hop)

    # A clock is no part of a pytree's structure, or a traced program would take only one batch.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Clock)

    def __hash__(self) -> int:
        return 0

    # Copying or pickling data must not take along the modules that made it.
    def __deepcopy__(self, memo: dict[int, Any]) -> Clock:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return Clock, (
                self.counts,
                self.move if self.counts is None else self.read(self.counts),
            )
        except LengthError as error:
            return Clock, (self.counts, str(error))


class NoTimes(LengthError):
    """A stage has said that its steps lie on no even grid."""


def as_seconds(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64, device="cpu")


NO_CLOCK = Clock(
    None,
    "The times are not known, since this data has no clock. The batches of a SpeechDataModule "
    f"have one. {SET_A_CLOCK}",
)
