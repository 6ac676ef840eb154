"""Searching for the largest `batch_seconds` at which a step survives the worst batches."""

import math
from collections.abc import Callable
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from functools import cache

import numpy as np

from lengthwise.data.loading.sampler import BatchRequest
from lengthwise.errors import ConfigError
from lengthwise.tuning.trials import Trials

# The share of the largest budget that is given up, for memory that only a long run needs.
MARGIN = 0.05
_PRECISION = 1.01
_STEP_DOWN = 0.98
# A budget is lowered to its largest batch if that fills less than this share of it.
_FILLED = 0.8


def _rounded(seconds: float) -> float:
    """Down to three digits, so that a budget can be written into a config."""
    return float(Context(3, ROUND_FLOOR).create_decimal(f"{seconds:.9g}"))


class BudgetSearch:
    """Tries budgets on one rank.

    Args:
        trials: The source of the batches.
        survives: Runs a step on one batch, and tells whether the memory was enough; None if
            the step gave no loss.
    """

    def __init__(self, trials: Trials, survives: Callable[[BatchRequest], bool | None]) -> None:
        self._trials, self._survives, self._worst = trials, survives, cache(trials.worst)
        self._known: dict[tuple[object, ...], bool | None] = {}
        self._tried = BatchRequest()
        # With less, training would leave out its longest utterance.
        self._least = float(trials.costs.max())

    @property
    def gave_no_loss(self) -> bool:
        """Whether a step without a loss was taken for one that ran out of memory."""
        return None in self._known.values()

    def _verdict(self, request: BatchRequest) -> bool | None:
        if (key := (request.shape, *request)) not in self._known:
            self._tried = request
            self._known[key] = self._survives(request)
        return self._known[key]

    def _failure(self, seconds: float) -> BatchRequest | None:
        """The first of a budget's worst batches that runs out of memory."""
        return next((each for each in self._worst(seconds) if not self._verdict(each)), None)

    def _start(self) -> None:
        """Find the least budget that the step takes, which may be one with two in a batch.

        Batch norm after pooling and contrastive losses refuse one utterance, or skip it.
        """
        skipped = None
        for factor in (1, 2, 4):
            try:
                failure = self._failure(self._least * factor)
            except Exception:
                if len(self._tried) > 1 or factor == 4:
                    raise
                continue
            if failure is None:
                self._least *= factor
                self._known = {key: fits for key, fits in self._known.items() if fits}
                return
            is_skipped = self._verdict(failure) is None
            if is_skipped and len(failure) == 1 and factor < 4:
                skipped = skipped or failure
            elif factor == 1 or (skipped and is_skipped):
                raise self._nothing_fits(skipped or failure)
            else:
                raise self._nothing_fits(failure, needs_several=True)

    def largest(self, ceiling: Callable[[], float]) -> tuple[float, bool]:
        """The budget, and whether memory ran out above it. `ceiling` is asked before each rise."""
        self._start()
        low = self._least
        # Stop once the budget is far above its largest batch: something else limits the batches.
        while low < 4 * self._filled(low) and (high := _rounded(min(2 * low, ceiling()))) > low:
            if self._failure(high):
                break
            low = high
        else:
            return self._near_its_batches(low), False
        while high > low * _PRECISION and low < (middle := _rounded(math.sqrt(low * high))):
            low, high = (low, middle) if self._failure(middle) else (middle, high)
        return self._near_its_batches(_rounded(low * (1 - MARGIN))), True

    def _filled(self, seconds: float) -> float:
        """How much of a budget its largest batch takes."""
        costs = self._trials.costs
        return max((len(r) * float(costs[r].max()) for r in self._worst(seconds)), default=0)

    def _near_its_batches(self, seconds: float) -> float:
        """Lower a budget to what was really tried, since other splits may fill all of it."""
        seconds = max(seconds, self._least)
        if (filled := self._filled(seconds)) < seconds * _FILLED:
            seconds = _rounded(filled * _PRECISION)
        return self.at_most(seconds)

    def at_most(self, seconds: float) -> float:
        """This budget if it fits, or else the next that does: a lower one has other batches."""
        while seconds > self._least and self._failure(seconds):
            seconds = _rounded(seconds * _STEP_DOWN)
        return max(seconds, self._least)

    def _nothing_fits(self, failure: BatchRequest, needs_several: bool = False) -> ConfigError:
        corpus, options = self._trials.corpus, self._trials.options
        rows = corpus.take([failure[int(corpus.durations[failure].argmax())]])
        named = f"{rows.where(0)} ({rows.durations[0]:.2f} s)"
        if needs_several:
            cause = f"on a batch of {len(failure)} up to {named}, and takes no smaller one"
            remedies: list[str] = []
        elif len(failure) == 1:
            cause, remedies = f"on one utterance alone: {named}", []
        else:
            cause = (
                f"at {self._least:g} s, the least that holds the longest utterance, on a batch of "
                f"{len(failure)} utterances up to {named}"
            )
            remedies = [f"set batch_size below {len(failure)}"]
        if options.crop_seconds is not None:
            remedies += ["lower crop_seconds"]
        elif needs_several:
            remedies += ["lower max_duration"]
        elif (duration := self._longest_that_fits()) is not None:
            remedies += [f"set max_duration={duration}, which drops {self._longer(duration)}"]
        remedies += ["make the step need less memory"]
        return ConfigError(
            f'With batch_seconds="auto", the step ran out of memory or gave no loss {cause}. '
            f"To go on, {', or '.join(remedies)}."
        )

    def _longer(self, duration: float) -> str:
        durations = self._trials.corpus.durations
        return f"{np.count_nonzero(durations > duration)} of {len(durations)} utterances"

    def _longest_that_fits(self) -> float | None:
        """The `max_duration` with which the least budget fits, if there is one."""
        costs, durations = self._trials.costs, self._trials.corpus.durations
        order = np.flatnonzero(costs)[np.argsort(durations[costs > 0], kind="stable")]
        budgets, durations = np.maximum.accumulate(costs[order]), durations[order]
        low, high = -1, len(order) - 1
        while high > low + 1 and (low < 0 or durations[high] > durations[low] * _PRECISION):
            middle = (low + high) // 2
            low, high = (low, middle) if self._failure(budgets[middle]) else (middle, high)
        if low < 0:
            return None
        # As few digits as keep this utterance and no longer one.
        above = durations[durations > durations[low]].min(initial=math.inf)
        exact = Decimal(float(durations[low]))
        shown = (float(Context(n, ROUND_CEILING).create_decimal(exact)) for n in range(3, 20))
        return next(each for each in shown if each < above)
