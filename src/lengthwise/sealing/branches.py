"""Pads that depend on the length, so that a batch takes others than an utterance alone."""

from collections.abc import Callable, Iterable

import numpy as np

from lengthwise.errors import SealError
from lengthwise.padded import PaddedData
from lengthwise.padded.data import name_utterances
from lengthwise.tracking.calling import describe
from lengthwise.tracking.recording import OUTPUT, Trace
from lengthwise.tracking.sites import Site
from lengthwise.tracking.steps import Formula, Stride
from lengthwise.tracking.survey import Survey

_MOST_EXTRA_STEPS = 2**14


class SkippedPads:
    """The pads that a survey saw at some lengths only. Build it inside the probing session."""

    def __init__(
        self, survey: Survey, sizes_around: Callable[[Site], list[tuple[Formula, Formula]]]
    ) -> None:
        lengths = sorted(survey.traces)
        seen: dict[Site, list[int]] = {}
        for length in lengths:
            for site, position in survey.traces[length].shapes:
                if site.function == "pad" and position == OUTPUT:
                    seen.setdefault(site, []).append(length)
        partial = {site: at for site, at in seen.items() if at != lengths}
        short_only = {site: at for site, at in partial.items() if at == lengths[: len(at)]}
        self._to_multiples = [
            sizes for site in partial if site not in short_only for sizes in sizes_around(site)
        ]
        self._short: tuple[int, Site] | None = None
        if short_only:
            site = max(short_only, key=lambda site: len(short_only[site]))
            low, high = lengths[len(short_only[site]) - 1 : len(short_only[site]) + 1]
            self._short = _last_with(survey, site, low, high), site

    @property
    def min_length(self) -> int:
        """The smallest count that is padded as long inputs are."""
        return self._short[0] + 1 if self._short else 1

    def width_for(self, padded: PaddedData) -> int:
        """A width at which the batch takes every pad that one of its utterances takes alone."""
        counts = padded.host_counts.numpy()
        if self._short is not None and counts.min() <= self._short[0] < padded.width:
            longest, site = self._short
            raise SealError(
                f"{describe(site.module)} pads inputs of up to {longest} steps in a way of their "
                f"own, which a wider batch cannot give "
                f"{name_utterances(np.flatnonzero(counts <= longest).tolist(), padded.ids)}. "
                "Leave out such short utterances, or pad them before the sealed module."
            )
        needed = [pair for pair in self._to_multiples if (pair[1](counts) > pair[0](counts)).any()]
        if not needed:
            return padded.width
        widths = np.arange(padded.width, padded.width + _MOST_EXTRA_STEPS)
        takes_all = np.all([after(widths) > before(widths) for before, after in needed], axis=0)
        if not takes_all.any():
            raise SealError(
                "The module pads some lengths and not others, and no batch width takes all the "
                "pads that these utterances need. Pad always, by an amount that may be 0."
            )
        return int(widths[takes_all.argmax()])


def left_pads(site: Site, traces: Iterable[Trace], rank: int) -> dict[int, Stride]:
    """By axis, where a pad's left amount varies (TensorFlow's "same"), how its total gives it."""
    amounts = np.array([trace.pads[site] for trace in traces if site in trace.pads])
    found = {}
    for pair in range(amounts.shape[-1] // 2):
        left, right = amounts[:, 2 * pair], amounts[:, 2 * pair + 1]
        if left.min() == left.max():
            continue
        rules = Stride(stride=2), Stride(shift=1, stride=2), Stride(shift=-int(right[0]))
        rule = next((each for each in rules if np.array_equal(each(left + right), left)), None)
        if rule is None:
            raise SealError(
                f"Cannot seal {describe(site.module)}: it pads on the left by an amount that "
                "depends on the length, and is neither half of the padding nor all that varies."
            )
        found[rank - 1 - pair] = rule
    return found


def _last_with(survey: Survey, site: Site, low: int, high: int) -> int:
    while high - low > 1:
        middle = (low + high) // 2
        trace = survey.probe(middle)
        low, high = (middle, high) if trace and (site, OUTPUT) in trace.shapes else (low, middle)
    return low
