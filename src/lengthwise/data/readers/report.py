"""What went wrong while a corpus was read, and how messages point at it."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from lengthwise.data.readers.options import ReadOptions
from lengthwise.errors import CorpusError


def shown(value: object) -> str:
    """A value from a manifest, quoted, escaped and short enough for a message."""
    text = repr(value[:200] if isinstance(value, str) else value)
    return text if len(text) <= 120 else f"{text[:117]}..."


def printable(text: str) -> str:
    """The text with its control codes spelled out, so that it cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def locate(manifest: str, line: int | None = None, utterance: str | None = None) -> str:
    """`train.csv, line 7, utterance 'x'`. A negative line is a row's number, and 0 is unknown."""
    parts = [manifest]
    if line:
        parts.append(f"line {line}" if line > 0 else f"row {-line}")
    if utterance:
        parts.append(f"utterance {shown(utterance)}")
    return ", ".join(parts)


@dataclass
class ReadReport:
    """Raises for a bad utterance or, under `on_error="skip"`, records it."""

    options: ReadOptions
    is_quiet: bool = False
    skipped: list[tuple[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # What was left out for being no utterance, by the reason.
    dropped: Counter[str] = field(default_factory=Counter)
    # For a column whose values are seldom wanted together, what to say unless `where` chooses.
    mixed: dict[str, str] = field(default_factory=dict)

    def reject(self, manifest: str, line: int | None, utterance: str | None, why: str) -> None:
        message = printable(f"{locate(manifest, line, utterance)}: {why}")
        if self.options.on_error == "raise":
            raise CorpusError(message)
        self.skipped.append((utterance or locate(manifest, line), message))

    def warn(self, message: str) -> None:
        message = printable(message)
        if message not in self.warnings:
            self.warnings.append(message)
            if not self.is_quiet:
                warnings.warn(message, stacklevel=2)

    def leave_out(self, name: str, kind: str, lack: str, what: Collection[str]) -> None:
        """Count and tell of transcripts or audio that the user may well expect to be read."""
        self.dropped[f"{kind} without {lack}"] += len(what)
        self.warn(
            f"{name}: {len(what)} {kind} have no {lack} and are left out, such as "
            f"{shown(min(what)[-110:])}."
        )

    def mixes(self, name: str, column: str, values: Iterable[str]) -> None:
        """Note that the rows are of several splits or languages, if they are."""
        if len(found := sorted(set(values))) > 1:
            self.mixed[column] = printable(
                f"{name} is read whole, though its {column} may be any of {shown(found)}. Choose "
                f"with the option where: {{{column}: {shown(found[-1])}}}."
            )

    def check_share(self, name: str, kept: int) -> None:
        """Stop if too much was skipped."""
        total = kept + len(self.skipped)
        if len(self.skipped) > self.options.max_skipped * total:
            raise CorpusError(
                f"{name}: {len(self.skipped)} of {total} utterances are bad, more than "
                f"max_skipped={self.options.max_skipped} allows. Run `lengthwise inspect --check` "
                f"to list them, or raise max_skipped. The first: {self.skipped[0][1]}"
            )
