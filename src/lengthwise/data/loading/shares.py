"""From the options for mixing to an epoch's shares, and saying what those come to."""

import logging
import warnings

import numpy as np

from lengthwise.data.corpus import summaries
from lengthwise.data.loading.options import LoaderOptions
from lengthwise.data.loading.splits import Selection
from lengthwise.data.planning import Planner, Shares
from lengthwise.errors import ConfigError, CorpusError

_MOST_LISTED = 30

log = logging.getLogger("lengthwise")


def shares_of(selection: Selection, options: LoaderOptions) -> Shares | list[float] | None:
    """What a planner of the training split takes as its `weights`."""
    column, temperature = options.tempering
    is_tempered = temperature != 1 and (column is not None or len(selection.part_sizes) > 1)
    values = None if column is None else column_values(selection, column)[1]
    by_seconds = options.weight_by == "seconds"
    if not is_tempered and not (selection.weights and by_seconds):
        return selection.weights
    return Shares(
        weights=selection.weights,
        temperature=temperature,
        values=values if is_tempered else None,
        amounts=_seconds(selection, options) if by_seconds else None,
    )


def column_values(selection: Selection, column: str) -> tuple[list[str], np.ndarray]:
    """The column's different values as text, and each row's place among them."""
    corpus = selection.corpus
    try:
        corpus.distinct(column)  # It refuses lists and objects.
        return summaries.groups(corpus._view.pieces(corpus.column_named(column)))
    except CorpusError as error:
        raise ConfigError(
            f"temperature over {column!r} does not fit the train split: {error}"
        ) from None


def _seconds(selection: Selection, options: LoaderOptions) -> np.ndarray:
    """Each row's audio that is trained on."""
    durations, crop = selection.corpus.durations, options.crop_seconds
    if crop is None:
        return durations
    return durations.clip(crop if options.crop_short == "repeat" else 0, crop)


def report_shares(planner: Planner, selection: Selection, options: LoaderOptions) -> None:
    """Log the hours that each corpus, and each value of the tempered column, gets in an epoch."""
    column, temperature = options.tempering
    parts = len(selection.part_sizes)
    if column is None and parts == 1 and temperature != 1:
        written = f"{temperature:g}".replace("inf", ".inf")
        warnings.warn(
            "temperature has no effect on a single corpus. To even out the values of a column, "
            f"name it: temperature: {{language: {written}}}.",
            stacklevel=2,
        )
    elif options.weight_by == "seconds" and not selection.weights and options.temperature is None:
        warnings.warn(
            "weight_by has no effect without a temperature, or several corpora with weights.",
            stacklevel=2,
        )
    # Where the user chose the shares, they want to see them.
    is_chosen = selection.weights or options.temperature is not None
    level = logging.WARNING if is_chosen else logging.INFO
    groups = {}
    if parts > 1:
        groups["corpus"] = selection.part_names, np.repeat(np.arange(parts), selection.part_sizes)
    if column is not None:
        groups[column] = column_values(selection, column)
    for kind, (names, of_row) in groups.items() if log.isEnabledFor(level) else ():
        hours, draws = _seconds(selection, options) / 3600, planner.draw_counts()
        has, gets = np.bincount(of_row, hours), np.bincount(of_row, hours * draws)
        listed = [
            f"{names[at] or '(none)'} {_hours(gets[at])} ({gets[at] / gets.sum():.1%}; "
            f"{gets[at] / has[at]:.2f} times its {_hours(has[at])})"
            for at in np.argsort(-gets, kind="stable")[:_MOST_LISTED]
            if has[at]
        ]
        more = f", and {len(gets) - _MOST_LISTED} more" if len(gets) > _MOST_LISTED else ""
        text = f"An epoch has {_hours(gets.sum())}. By {kind}: {', '.join(listed)}{more}."
        log.log(level, "%s", text)


def _hours(hours: float) -> str:
    return f"{hours:,.0f} h" if hours >= 100 else f"{hours:.3g} h"
