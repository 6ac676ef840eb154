"""A corpus in a notebook: its summary and its first rows. No audio is opened."""

from contextlib import suppress
from typing import Any

import numpy as np

from lengthwise.data.audio import Source
from lengthwise.errors import CorpusError
from lengthwise.markup import MOST_COLUMNS, MOST_ROWS, as_text, counted, note, table


def corpus_html(corpus: Any) -> str:
    """The display of a `Corpus`. That class imports this module, so it cannot be named here."""
    first = list(corpus.take(range(min(len(corpus), MOST_ROWS))).dicts())
    names = list(first[0])
    rows = [[_cell(row[name]) for name in names[:MOST_COLUMNS]] for row in first]
    heading = f"<b>Corpus</b> {as_text(corpus.name)}<div>{_summary(corpus)}</div>"
    if corpus.dropped:
        reasons = (f"{count:,} {reason}" for reason, count in corpus.dropped.items())
        heading += note(f"Left out: {as_text('; '.join(reasons))}")
    return table(heading, names, rows, len(corpus))


def _summary(corpus: Any) -> str:
    durations = corpus.durations
    total = durations.sum()
    in_all = f"{total / 3600:,.2f} h" if total >= 3600 else f"{total:,.1f} s"
    facts = [
        f"{counted(len(corpus), 'utterance')}, {in_all} in all",
        f"{durations.min():.2f} to {durations.max():.2f} s each, "
        f"median {np.median(durations):.2f} s",
    ]
    with suppress(CorpusError):  # It has no column of speakers.
        facts.append(counted(len(corpus.distinct("speaker")), "speaker"))
    return "; ".join([*facts, f"format {as_text(corpus.format)}"])


def _cell(value: Any) -> str:
    if not isinstance(value, Source):
        return as_text(value)
    # A notebook gets shared, and a command or the rest of a URL may hold a password or a token.
    if value.is_command:
        name = "the output of a command"
    elif value.data is not None:
        name = "in memory" if value.item is None else f"item {value.item} of the data set"
    else:
        path = value.path.partition("?")[0] if "://" in value.path else value.path
        name = path.rpartition("/")[2]
    if not value.start and value.stop is None:
        return as_text(name)
    stop = "the end" if value.stop is None else f"{value.stop:.10g}"
    unit = "second" if value.in_seconds else "sample"
    return as_text(name) + note(f"from {unit} {value.start:.10g} to {stop}")
