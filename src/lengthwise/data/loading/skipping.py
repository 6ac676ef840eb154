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
# A rank stops on its own share of the limit only after this many failures.
_ENOUGH_TO_JUDGE = 20

# An utterance's id and its place in a manifest. The rest of a reason may differ with the crop.
SkipKey = tuple[str, str]


class Skipped(NamedTuple):
    """An utterance that was passed over: its split, its id, and why."""

    split: str
    id: str
    reason: str


class SkipRecord:
    """Collects one set's failures in the main process, each utterance once.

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
        self._unread: set[SkipKey] = set()
        self.entries: dict[SkipKey, Skipped] = {}
        self.file: Path | None = None

    def add_unread(self, failures: Iterable[tuple[str, str]], reports: bool) -> None:
        """Record the ids and reasons of rows that no pass will see, and stop if too many."""
        self._unread |= self._note(failures, reports)
        if len(self._unread) > self._allowed:
            raise self._too_many(self._unread, "")

    def add(
        self, failures: Iterable[tuple[str, str]], in_pass: set[SkipKey], world_size: int = 1
    ) -> None:
        """Record ids and reasons, and stop if too many have failed `in_pass`, which gains them."""
        in_pass |= self._note(failures, reports=True)
        # Syncing could hang, so each rank stops at twice its share of the limit.
        own_limit = max(2 * self._allowed / world_size, _ENOUGH_TO_JUDGE)
        is_over = len(self._unread) + len(in_pass) > self._allowed
        if is_over or (world_size > 1 and len(in_pass) > own_limit):
            where = "" if world_size == 1 else " on this rank alone"
            raise self._too_many(self._unread | in_pass, where)

    def _note(self, failures: Iterable[tuple[str, str]], reports: bool) -> set[SkipKey]:
        keys = set()
        for name, reason in failures:
            keys.add(key := (name, reason.partition(": ")[0]))
            if key not in self.entries:
                self.entries[key] = Skipped(self._split, name, reason)
                if reports:
                    self._report(self.entries[key])
        return keys

    def _too_many(self, failed: set[SkipKey], where: str) -> CorpusError:
        first = next(entry for key, entry in self.entries.items() if key in failed)
        return CorpusError(
            f"{len(failed)} of the {self._total} utterances of the {self._split} split "
            f"failed{where}, and max_skipped allows {self._allowed / self._total:.1%}. Run "
            "`lengthwise inspect --check` on the corpus to list every problem, or raise "
            f"max_skipped. The first: {first.reason}"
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
