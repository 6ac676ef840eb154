"""One stage's map from counts to counts, kept true as longer inputs come."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from torch import Tensor

from lengthwise.errors import LengthError
from lengthwise.padded.data import name_utterances
from lengthwise.tracking.fitting import Derivation
from lengthwise.tracking.formula import Counts, Formula
from lengthwise.tracking.frames import Frames
from lengthwise.tracking.placement import Placement
from lengthwise.tracking.probe_search import NotDetermined, ProbeSearch, not_determined
from lengthwise.tracking.prober import ProbeError, Prober

# A formula that a batch confirms at its full width is tested again once the width has grown so.
_RETEST_GROWTH = 2


class StageMap:
    """A formula where the search finds one, and otherwise the module's answer for each count.

    Attributes:
        time_dim: The output's time axis; None if the module pools time away.
        batch_dim: The output's batch axis.
        rank: The output's number of axes.
        undetermined: Why the output's length does not follow from the input's, if it does not.
        min_length: The smallest count that the module accepts and returns something for.
        placement: Where the output's steps lie.
    """

    def __init__(self, prober: Prober, name: str) -> None:
        self._prober = prober
        self.name = name
        self._answers: dict[int, int] = {}
        self.undetermined: NotDetermined | None = None
        with self.probing():
            self.search = ProbeSearch(prober)
            self.time_dim, self.batch_dim = self.search.output_axes()
            self.min_length = self.search.min_length
            self._first_shape = self.search.traces[self.min_length].output
            self.rank = len(self._first_shape)
            self._adopt(None)
            self._establish(prober.example_length)
        self._confirmed = max(self.search.traces)

    @property
    def _formula(self) -> Formula | None:
        return self._rule.formula if self._rule else None

    @property
    def grows(self) -> bool:
        """Whether the output was seen to be longer for a longer input."""
        return len({trace.output for trace in self.search.traces.values()}) > 1

    @contextmanager
    def probing(self) -> Iterator[None]:
        """The block in which the search may be used. Its errors come out naming the stage."""
        try:
            with self._prober.session():
                yield
        except ProbeError as refusal:
            raise LengthError(
                f"{self.name} does not run on its input, with time on axis "
                f"{self._prober.time_dim}, at any length: {refusal}"
            ) from refusal
        except LengthError as error:
            raise self._no_map(error) from None

    def _no_map(self, reason: LengthError) -> LengthError:
        return type(reason)(f"{self.name} has no exact length map: {reason}.")

    def _establish(self, reach: int) -> None:
        if self.time_dim is None:
            return
        self._adopt(self.search.establish(self.time_dim, reach))
        self._doubtful = self.search.doubtful_counts()
        try:
            self.search.check_determined(thorough=self._formula is None)
        except NotDetermined as error:
            # Kept for later: a stage that returns its own counts needs only the layout.
            self.undetermined = error
            self._adopt(self._rule)

    def _adopt(self, rule: Derivation | None) -> None:
        self._rule, sure = rule, None if self.undetermined else rule
        self.placement = Placement(self.search.traces, self.time_dim or 0, sure, self.name)
        vars(self).pop("frames", None)

    def predict(self, counts: Counts) -> Counts:
        """The output counts, for a caller that has not run the module."""
        self.require_map()
        longest = int(counts.max(initial=0))
        if self._formula is not None and longest > self._confirmed:
            self._learn(longest, self._ask([longest], counts, None)[0])
        return self._map_counts(counts, None)

    def follow(self, counts: Counts, width: int, size: int, ids: Sequence[str] | None) -> Counts:
        """The output counts of a batch that the module has just turned from `width` to `size`."""
        self.require_map()
        # A stage that knows the lengths may cut its output to the longest utterance.
        may_cut = self._prober.convention.kind != "tensor" and max(counts.tolist()) < width
        if may_cut and self._map_counts(counts, ids).max() == size:
            width = int(counts.max())
        if width:
            self._learn(width, size)
        return self._map_counts(counts, ids)

    def keeps_counts(self, width: int, size: int) -> bool:
        """Whether `follow` would return the counts as they are, as it does for most stages."""
        return (
            size == width <= self._confirmed
            and self.min_length == 1
            and self.is_sure
            and self._keeps_length()
            and self.undetermined is None
        )

    def off_formula(self, counts: Counts) -> list[int]:
        """Those of these counts for which the module, when asked, departs from the formula."""
        if self._rule is None or self.is_sure:
            return []
        return counts[self._map_counts(counts, None) != self._rule.formula(counts)].tolist()

    def exact_formula(self) -> Formula:
        """The formula, for a program that cannot ask the module. See `doubts`."""
        self.require_map()
        if self._rule is None:
            raise LengthError(f"{self.name} cannot be exported: no formula gives its counts.")
        return self._rule.formula

    @property
    def is_sure(self) -> bool:
        """Whether the formula holds for every count, with no need to ask the module."""
        return bool(self._rule and not (self._rule.hand_computed or self._doubtful))

    def doubts(self, counts: Counts) -> Counts:
        """Those of these counts for which only the module can say that the formula holds."""
        assert self._rule is not None
        return counts[self._rule.unsure(counts) | self._doubtful.among(counts)]

    @cached_property
    def frames(self) -> Frames:
        """What the output's steps depend on."""
        self.require_map()
        return Frames(self.search, self.time_dim or 0, self.placement, self.name)

    def require_map(self) -> None:
        """Raise unless the output has counts that follow from the input's."""
        if self.undetermined is not None:
            raise self._no_map(self.undetermined)
        if self.time_dim is None:
            raise LengthError(f"{self.name} pools time away, so its output has no counts.")

    def _learn(self, length: int, size: int) -> None:
        """Take in that the module gave `size` for `length`; refit if that is news or far out."""
        if self._formula is not None:
            agrees = self._formula.at(length) == size
            if agrees and length <= self._confirmed:
                return
            if not agrees or length > _RETEST_GROWTH * self.search.reach:
                with self.probing():
                    if not agrees:
                        self.search.probe(length)
                    self._establish(length)
                self.require_map()
            self._confirmed = max(self._confirmed, length)
        if self._formula is None or self._formula.at(length) != size:
            self._adopt(None)
            answer = self._ask([length], np.array([length]), None)[0]
            if answer != size:
                raise self._no_map(not_determined(length, answer, size))

    def _map_counts(self, counts: Counts, ids: Sequence[str] | None) -> Counts:
        if min(counts.tolist(), default=self.min_length) < self.min_length:
            self.check_minimum(counts, ids)
            mapped = np.zeros_like(counts)
            mapped[counts > 0] = self._map_counts(counts[counts > 0], None)
            return mapped
        if self._rule is None:
            return np.array(self._ask(counts.tolist(), counts, ids), dtype=np.int64)
        mapped = self._rule.formula(counts)
        if not self.is_sure:
            unsure = self._rule.unsure(counts) | self._doubtful.among(counts)
            mapped = mapped.copy()  # an empty formula returns the caller's own array
            mapped[unsure] = self._ask(counts[unsure].tolist(), counts, ids)
        return mapped

    def check_minimum(self, counts: Counts, ids: Sequence[str] | None) -> None:
        """Raise, naming the utterances, if a count is too short for the stage."""
        short = counts < self.min_length
        if short.any() and len(self.search.traces) == 1:
            raise LengthError(
                f"{self.name} accepts only {self.min_length} steps on axis "
                f"{self._prober.time_dim}, so it does not take that axis for time. Transpose the "
                "data before it, give the PaddedData the right time_dim, or pad to that size."
            )
        # An empty transcript may pass a stage that keeps every length.
        if short.any() and not (self.min_length == 1 and self._keeps_length()):
            raise LengthError(
                f"{self.name} needs at least {self.min_length} steps, but got "
                f"{', '.join(map(str, counts[short][:5]))} for "
                f"{name_utterances(np.flatnonzero(short).tolist(), ids)}. Leave out such short "
                "utterances (min_duration in the data module), or pad them before this stage."
            )

    def unsqueezed(self, output: Tensor, counts: Counts, ids: Sequence[str] | None) -> Tensor:
        """An output whose rank is not `rank`, with the axis that `squeeze()` took from one row."""
        self.check_minimum(counts, ids)
        if len(counts) == 1 and output.ndim == self.rank - 1:
            return output.unsqueeze(self.batch_dim)
        raise LengthError(
            f"{self.name} gave shape {tuple(output.shape)}, where other inputs give {self.rank} "
            "axes. Have it keep its axes at every length and batch size."
        )

    def require_pooled(self, output: Tensor) -> None:
        """Raise if an output that every probe showed without time has turned out to grow."""
        if output.ndim != self.rank or self._is_first_shape(output):
            return
        # Perhaps a setting of the stage was changed, or its last layer swapped.
        with self.probing():
            self._first_shape = self._prober.run(self.min_length).output
        if not self._is_first_shape(output):
            raise LengthError(
                f"{self.name} gave shape {self._first_shape} for short inputs, as if it pooled "
                f"time away, and now {tuple(output.shape)}. Make the padding to a minimum size a "
                "stage of its own."
            )

    def _is_first_shape(self, output: Tensor) -> bool:
        before, after = slice(self.batch_dim), slice(self.batch_dim + 1, None)
        shape, first = output.shape, self._first_shape
        return shape[before] == first[before] and shape[after] == first[after]

    def _keeps_length(self) -> bool:
        return self._formula is not None and not self._formula.steps

    def _ask(self, lengths: list[int], counts: Counts, ids: Sequence[str] | None) -> list[int]:
        """Run the module for each length that it has not answered yet."""
        assert self.time_dim is not None
        refused = None
        if unknown := sorted(set(lengths) - self._answers.keys()):
            with self.probing():
                for length in unknown:
                    try:
                        self._answers[length] = self._prober.run(length).output[self.time_dim]
                    except ProbeError as refusal:
                        refused = length, refusal
                        break
        if refused is not None:
            position = np.flatnonzero(counts == refused[0])[:1].tolist()
            raise LengthError(
                f"{self.name} does not accept {name_utterances(position, ids)} alone, with its "
                f"{refused[0]} steps on axis {self._prober.time_dim} ({refused[1]}). Check that "
                "the stage expects time on that axis, and make it accept every length."
            )
        return [self._answers[length] for length in lengths]

    def __repr__(self) -> str:
        if self.time_dim is None:
            return "n -> no time axis"
        rule = self._formula or f"what {self.name} returns for n, asked once for each length"
        return f"n -> {rule}, for n >= {self.min_length}"
