"""The record of utterances that `on_error="skip"` passed over, and the limit on them."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from lengthwise.errors import CorpusError

_DEFAULT_SHARE = 0.05
# By default a small corpus may lose this many, up to half of it.
_ALWAYS_ALLOWED = 10
_MOST_WARNINGS = 5
# A rank judges the corpus by its own part once it has seen this many failures.
_ENOUGH_TO_JUDGE = 20


class Skipped(NamedTuple):
    """An utterance that was passed over: its split, its id, and why."""

    split: str
    id: str
    reason: str


class SkipRecord:
    """Collects one set's failures in the main process, each once.

    Args:
        split: The split that the set belongs to.
        total: Its utterances, those that failed when it was read included.
        max_share: The share that may fail. None allows 5%, or 10 utterances if that is more,
            but never over half.
    """

    def __init__(self, split: str, total: int, max_share: float | None) -> None:
        self._split, self._total = split, total
        self._allowed = (
            max(_DEFAULT_SHARE * total, min(_ALWAYS_ALLOWED, total / 2))
            if max_share is None
            else max_share * total + 1e-9
        )
        self._this_pass = 0
        self.entries: dict[tuple[str, str], Skipped] = {}
        self.file: Path | None = None

    def start_pass(self) -> None:
        self._this_pass = 0

    def add(
        self, failures: Iterable[tuple[str, str]], world_size: int = 1, reports: bool = True
    ) -> None:
        """Record ids and reasons, and stop if there are too many."""
        for name, reason in failures:
            self._this_pass += 1
            if (name, reason) not in self.entries:
                self.entries[name, reason] = Skipped(self._split, name, reason)
                if reports:
                    self._report(self.entries[name, reason])
        # Ranks do not confer, since that could hang one. Twice its due is beyond chance.
        own_limit = max(2 * self._allowed / world_size, _ENOUGH_TO_JUDGE)
        if len(self.entries) > self._allowed or (world_size > 1 and self._this_pass > own_limit):
            where = "" if world_size == 1 else " on this rank alone"
            raise CorpusError(
                f"{len(self.entries)} of the {self._total} utterances of the {self._split} split "
                f"failed{where}, and max_skipped allows {self._allowed / self._total:.1%}. Run "
                "`lengthwise inspect --check` on the corpus to list every problem, or raise "
                f"max_skipped. The first: {next(iter(self.entries.values())).reason}"
            )

    def _report(self, skipped: Skipped) -> None:
        if self.file is not None:
            try:
                self.file.parent.mkdir(parents=True, exist_ok=True)
                with self.file.open("a", encoding="utf-8") as stream:
                    stream.write(json.dumps(skipped._asdict()) + "\n")
            except OSError as error:
                warnings.warn(f"Cannot list skipped utterances in a file: {error}", stacklevel=2)
                self.file = None
        if len(self.entries) <= _MOST_WARNINGS:
            more = ""
            if len(self.entries) == _MOST_WARNINGS:
                more = f" Further ones are only listed, in {self.file or 'datamodule.skipped'}."
            warnings.warn(f"Skipping {skipped.reason}{more}", stacklevel=2)
