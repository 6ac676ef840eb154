"""One fault: where it is, whom it affects, and what to do about it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

import numpy as np
from torch import Tensor

from lengthwise.kaldi import format_indexes
from lengthwise.padded.data import name_utterances

FindingKind = Literal["drift", "leak", "lookahead", "rounding"]
LeakSource = Literal["padding", "other utterances", "non-finite padding"]
Range = tuple[int, int, int]


@dataclass(frozen=True)
class Finding:
    """A fault, blamed on the first submodule that causes it.

    Attributes:
        kind: `"drift"`: lengths in use are wrong. `"leak"`: something else changes real frames.
            `"lookahead"`: frames see further into the future than was allowed.
            `"rounding"`, a warning: reusing the input's relative lengths would be wrong.
        stage: The submodule's dotted name; empty for the audited module's own code.
        items: The batch positions of the utterances affected.
        ids: Their ids, if the batch has any.
        module: The name of the stage's class or function.
        problem: What is wrong, in a sentence.
        remedy: What to do about it.
        source: For a leak, `"padding"`, `"other utterances"` or `"non-finite padding"`.
        training: Whether it happens only in training mode.
        error: For a leak, the largest difference as a fraction of the values' largest magnitude.
        counts: For drift and rounding, by batch position, the assumed count and the true count.
        ranges: The frames affected, as (batch position, first frame, last frame).
    """

    kind: FindingKind
    stage: str
    items: list[int]
    ids: list[str] | None = None
    module: str = ""
    problem: str = ""
    remedy: str = ""
    source: LeakSource | None = None
    training: bool = False
    error: float | None = None
    counts: dict[int, tuple[int, int]] = field(default_factory=dict)
    ranges: list[Range] = field(default_factory=list, repr=False)

    @property
    def frames(self) -> str:
        """The frames affected, such as `[(1,58:60), (3,0:97)]`; empty where there is no time."""
        runs = [
            np.stack(np.broadcast_arrays(item, np.arange(first, last + 1), 0), axis=1)
            for item, first, last in self.ranges
        ]
        return format_indexes(np.concatenate(runs)) if runs else ""

    @property
    def title(self) -> str:
        """The kind and the place, such as `leak in encoder.norm (GroupNorm)`."""
        place = f"{self.stage} ({self.module})" if self.stage else self.module
        word = "after" if self.kind == "rounding" else "in"
        return f"{self.kind} {word} {place}{', in training mode' if self.training else ''}"

    def _affecting(self, items: Iterable[int]) -> "Finding":
        """This finding, which has the ids of the whole batch so far, for just these positions."""
        positions = sorted(items)
        return replace(self, items=positions, ids=self.ids and [self.ids[at] for at in positions])

    def _rows(self) -> dict[str, str]:
        """The lines under the title, by label, for any kind of display."""
        ids: Any = self.ids and dict(zip(self.items, self.ids, strict=True))
        pairs = [
            f"{item}: assumed {assumed}, true {true}"
            for item, (assumed, true) in self.counts.items()
        ]
        rows = {
            "problem": self.problem,
            "affects": name_utterances(self.items, ids),
            "counts": "; ".join([*pairs[:5], "..."] if len(pairs) > 5 else pairs),
            "frames": self.frames,
            "size": f"up to {self.error:.2g} times the values' scale" if self.error else "",
            "remedy": self.remedy,
        }
        return {label: text for label, text in rows.items() if text}

    def to_dict(self) -> dict[str, Any]:
        """The finding as plain values, ready for JSON."""
        counts = [
            {"item": item, "assumed": assumed, "true": true}
            for item, (assumed, true) in self.counts.items()
        ]
        ranges = [list(each) for each in self.ranges]
        return {**vars(self), "counts": counts, "ranges": ranges, "frames": self.frames}

    def __str__(self) -> str:
        return "\n".join(
            [self.title, *(f"  {name:8} {text}" for name, text in self._rows().items())]
        )


def without_repeats(findings: list[Finding]) -> list[Finding]:
    """One finding for each stage and kind, and one advisory in all, in order of appearance."""
    kept: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        key = (finding.kind, "" if finding.kind == "rounding" else finding.stage)
        earlier = kept.get(key)
        if earlier is None or (earlier.training and not finding.training):
            kept[key] = finding
        elif earlier.training == finding.training and finding.kind != "rounding":
            kept[key] = _merged(earlier, finding)
    return list(kept.values())


def without_ignored(findings: list[Finding], ignore: str | Sequence[str]) -> list[Finding]:
    """Those whose stage matches none of the globs, and lies in no stage that does."""
    globs = [ignore] if isinstance(ignore, str) else ignore
    return [
        finding
        for finding in findings
        if not any(fnmatchcase(finding.stage, glob + end) for glob in globs for end in ("", ".*"))
    ]


def _merged(first: Finding, second: Finding) -> Finding:
    """One finding for a stage that is at fault in several calls, or parts of a batch."""
    new = set(second.items) - set(first.items)
    ids = dict(
        zip(first.items + second.items, (first.ids or []) + (second.ids or []), strict=False)
    )
    items = sorted({*first.items, *new})
    return replace(
        first,
        items=items,
        ids=[ids[item] for item in items] if ids else None,
        error=max(first.error or 0, second.error or 0) or None,
        counts=dict(sorted({**second.counts, **first.counts}.items())),
        ranges=sorted(first.ranges + [each for each in second.ranges if each[0] in new]),
    )


def ranges_of(item: int, frames: Tensor | None) -> list[Range]:
    """The runs of nonzero entries among an utterance's frames."""
    if frames is None:
        return []
    edges = np.flatnonzero(np.diff(np.r_[False, (frames != 0).numpy(), False])).reshape(-1, 2)
    return [(item, first, end - 1) for first, end in edges.tolist()]
