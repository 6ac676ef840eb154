"""The limits on one batch. An utterance's *load* is the share of a batch that it fills."""

import math
from dataclasses import dataclass, fields

import numpy as np

from lengthwise.errors import ConfigError

# 1 / (1 / 49) is a hair under 49, and must still give room for 49.
_ROUNDING = 1e-9


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The most that a batch may hold, padding included. Every limit that is given applies.

    Args:
        size: Utterances × the longest of them, in the unit of the planner's sizes.
        utterances: The number of utterances.
        tokens: Utterances × the largest token count.
        quadratic: The size at which attention doubles an utterance's cost: one of size `s`
            is charged `s + s² / quadratic`.
    """

    size: float | None = None
    utterances: int | None = None
    tokens: int | None = None
    quadratic: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None and not 0 < value < math.inf:
                raise ConfigError(f"A budget's {field.name} must be above 0, but is {value}.")
        if self.size is None and self.utterances is None and self.tokens is None:
            raise ConfigError("A budget needs a size, a number of utterances or of tokens.")
        if self.quadratic is not None and self.size is None:
            raise ConfigError("A quadratic cost is charged to the budget's size; give one.")

    @property
    def counts_only(self) -> bool:
        """Whether the number of utterances is the only limit."""
        return self.size is None and self.tokens is None

    def costs(self, sizes: np.ndarray) -> np.ndarray:
        """What each utterance is charged to `size`."""
        return sizes if self.quadratic is None else sizes + sizes * sizes / self.quadratic

    def size_loads(self, sizes: np.ndarray) -> np.ndarray:
        """The share of `size` that each utterance takes."""
        if self.size is None:
            # Too small to bind; it only keeps utterances of one size together.
            return sizes * (_ROUNDING / sizes.max())
        return self.costs(sizes) / self.size

    def loads(self, sizes: np.ndarray, tokens: np.ndarray | None) -> np.ndarray:
        """The share of a batch that each utterance takes under the tightest limit."""
        loads = self.size_loads(sizes)
        if self.tokens is None:
            return loads
        if tokens is None:
            raise ConfigError("A budget of tokens needs each utterance's token count.")
        return np.maximum(loads, tokens / self.tokens)

    def capacity(self, load: float) -> int:
        """How many utterances fit beside one of this load, itself included."""
        room = max(int(1 / load + _ROUNDING), 1)
        return room if self.utterances is None else min(room, self.utterances)

    def batches_taken(self, loads: np.ndarray) -> np.ndarray:
        """Roughly the share of a batch that each load fills, the cap on utterances included."""
        return loads if self.utterances is None else np.maximum(loads, 1 / self.utterances)

    @staticmethod
    def exceeded_by(loads: np.ndarray) -> np.ndarray:
        """Where an utterance does not fit even alone."""
        return loads > 1 + _ROUNDING
