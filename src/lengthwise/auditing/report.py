"""The result of an audit, for a terminal, a notebook or a program."""

import html
import json
import math
import textwrap
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lengthwise.auditing.findings import Finding
from lengthwise.auditing.panels import Panel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_JSON_VERSION = 1
_LINE_WIDTH = 100
_COLOURS = {"drift": "#d97706", "leak": "#dc2626", "lookahead": "#7c3aed", "rounding": "#6b7280"}
_FAULTS = {"drift": "drift", "leak": "leak", "lookahead": "look-ahead fault"}


@dataclass(repr=False)
class Report:
    """What an audit found. Print it, show it in a notebook, or call `to_json` or `plot`.

    Attributes:
        findings: The faults and any warning about rounding, in execution order.
        utterances: How many utterances were compared with themselves alone.
        stages: How many modules ran, the audited one included.
        notes: What could not be checked, and why.
        lookahead: If it was asked for: by dotted name, how many of the input's steps each stage's
            frames see past their own hop. Infinite for the whole utterance.
    """

    findings: list[Finding] = field(default_factory=list)
    utterances: int = 0
    stages: int = 0
    notes: list[str] = field(default_factory=list)
    _panels: list[Panel] = field(default_factory=list, compare=False)
    lookahead: dict[str, float] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """True if something was checked, and has no fault. Advisories do not count."""
        return self.utterances > 0 and all(each.kind == "rounding" for each in self.findings)

    @property
    def summary(self) -> str:
        """The verdict in one line."""
        if not self.utterances and not self.findings:
            return "Nothing was checked."
        kinds = [finding.kind for finding in self.findings]
        faults = [_counted(kinds.count(kind), _FAULTS[kind]) for kind in _FAULTS if kind in kinds]
        verdict = " and ".join(faults) or "No fault"
        if "rounding" in kinds:
            verdict += f", with {_counted(kinds.count('rounding'), 'warning')} about rounding,"
        stages, utterances = _counted(self.stages, "stage"), _counted(self.utterances, "utterance")
        return f"{verdict} in {stages}, on {utterances}."

    def with_findings(self, findings: list[Finding]) -> "Report":
        """The same report with only these findings, such as those that you do not accept.

        Args:
            findings: The findings to keep.

        Returns:
            A new report, whose `ok` and `summary` go by those.
        """
        return replace(self, findings=findings, notes=list(self.notes))

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values. An unbounded look-ahead is None."""
        ahead = {name: None if math.isinf(n) else n for name, n in self.lookahead.items()}
        return {
            "version": _JSON_VERSION,
            "ok": self.ok,
            "utterances": self.utterances,
            "stages": self.stages,
            "findings": [finding.to_dict() for finding in self.findings],
            "notes": self.notes,
            **({"lookahead": ahead} if ahead else {}),
        }

    def to_json(self) -> str:
        """The report as JSON text."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def plot(self, path: str | Path | None = None) -> "Figure":
        """Draw, stage by stage, an utterance's features, its true and assumed end, and any leak.

        Args:
            path: Where to save the picture, if anywhere.

        Returns:
            A matplotlib figure.

        Raises:
            MissingExtraError: Without the `plot` extra.
        """
        from lengthwise.auditing.plot import draw

        figure = draw(self._panels, self.summary)
        if path is not None:
            figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        blocks = [self.summary]
        advised: dict[str, int] = {}
        for number, finding in enumerate(self.findings, 1):
            lines = finding._rows()
            if (first := advised.setdefault(finding.remedy, number)) < number:
                lines["remedy"] = f"As for {first}."
            rows = [_hanging(f"   {name:8} ", text) for name, text in lines.items()]
            blocks.append("\n".join([f"{number}. {finding.title}", *rows]))
        if self.lookahead:
            blocks.append(_hanging("Look-ahead: ", self._growth_of_lookahead()))
        if self.notes:
            blocks.append("\n".join(_hanging("Note: ", note) for note in self.notes))
        return "\n\n".join(blocks)

    def _growth_of_lookahead(self) -> str:
        parts, most = [], 0.0
        for name, steps in self.lookahead.items():
            if steps > most:
                most = steps
                amount = "unbounded" if math.isinf(steps) else _counted(int(steps), "step")
                parts.append(f"{amount} after {name or 'the whole'}")
        return f"{'; '.join(parts) or 'none'}."

    def _repr_html_(self) -> str:
        notes = [f"<p><i>Note: {html.escape(note)}</i></p>" for note in self.notes]
        if self.lookahead:
            notes.insert(0, f"<p>Look-ahead: {html.escape(self._growth_of_lookahead())}</p>")
        parts = [f"<p><b>{html.escape(self.summary)}</b></p>", *map(_html, self.findings), *notes]
        return f"<div>{''.join(parts)}</div>"


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _hanging(label: str, text: str) -> str:
    indent = " " * len(label)
    return textwrap.fill(
        text, _LINE_WIDTH, initial_indent=label, subsequent_indent=indent, break_long_words=False
    )


def _html(finding: Finding) -> str:
    cell = 'style="text-align:left;vertical-align:top;padding:1px 8px"'
    rows = "".join(
        f"<tr><th {cell}>{name}</th><td {cell}>{html.escape(text)}</td></tr>"
        for name, text in finding._rows().items()
    )
    style = f"border-left:4px solid {_COLOURS[finding.kind]};padding-left:8px;margin:8px 0"
    return f'<div style="{style}"><b>{html.escape(finding.title)}</b><table>{rows}</table></div>'
