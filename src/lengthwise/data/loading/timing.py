"""Where a batch's utterances lie in their recordings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lengthwise.data.audio import Source
from lengthwise.data.corpus.recordings import UNPLACED, needs_header, start_seconds
from lengthwise.errors import LengthError
from lengthwise.padded.clock import SET_A_CLOCK


@dataclass
class Timing:
    """The clock of one padded field. A file is opened for it only when someone asks for times.

    Attributes:
        starts: Each utterance's first step in seconds, not counting the segments in `unread`.
            NaN where not known.
        steps: The seconds from step to step: one number, or one for each. NaN where not known.
        unread: By position, the segments whose start is a count of samples at an unknown rate.
        sample_rate: That of the audio, which `steps` does not tell after a change of speed.
    """

    ids: list[str]
    starts: Any
    steps: Any
    unread: dict[int, Source]
    sample_rate: int | None = None

    @classmethod
    def of(cls, ids: list[str], sources: Sequence[Source], rate: int) -> "Timing":
        timing = cls(ids, np.zeros(len(ids)), 1 / rate, {}, rate)
        for at in [at for at, source in enumerate(sources) if source.start]:
            if needs_header(source := sources[at]) and source.data is None:
                timing.unread[at] = source
            else:
                timing.starts[at] = start_seconds(source)
        return timing

    def first_seconds(self) -> np.ndarray:
        while self.unread:
            at, source = next(iter(self.unread.items()))
            self.starts[at] += start_seconds(source)
            del self.unread[at]
        return self.starts

    def grid(self) -> tuple[Any, Any]:
        if lost := np.flatnonzero(np.isnan(self.steps)).tolist():
            raise LengthError(
                f"The times are not known: a transform or crop_short='repeat' changed the length "
                f"of utterance {self.ids[lost[0]]!r}, and did not say where its steps lie now. "
                f"{SET_A_CLOCK}"
            )
        if lost := np.flatnonzero(np.isnan(self.starts)).tolist():
            raise LengthError(
                f"The times of utterance {self.ids[lost[0]]!r} are not known. {UNPLACED} "
                f"{SET_A_CLOCK}"
            )
        return self.first_seconds(), self.steps
