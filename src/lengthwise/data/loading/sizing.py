"""From a corpus and the options to a planner."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lengthwise.data.corpus import Corpus
from lengthwise.data.loading.examples import stretch_of
from lengthwise.data.loading.options import LoaderOptions
from lengthwise.data.loading.shares import shares_of
from lengthwise.data.loading.splits import Selection
from lengthwise.data.planning import Budget, Planner
from lengthwise.errors import ConfigError

_ROWS_SAMPLED = 1000
_MOST_NAMED = 3
_FEW_LENGTHS = 12


def budget_of(options: LoaderOptions, training: bool) -> Budget:
    """The limits on a batch, with its size in counts of samples."""
    (seconds, utterances, tokens), rate = options.limits(training), options.sample_rate
    quadratic = options.quadratic_seconds
    return Budget(
        size=seconds and seconds * rate,
        utterances=utterances,
        tokens=tokens,
        quadratic=quadratic * rate if seconds and quadratic else None,
    )


def make_planner(
    selection: Selection,
    training: bool,
    options: LoaderOptions,
    token_widths: Callable[[], np.ndarray | None],
) -> Planner:
    """The planner of one set. `token_widths` is called only if the plan needs them."""
    budget, by_tokens = budget_of(options, training), training and options.by_tokens
    longest_first = training and options.longest_first
    counts_tokens = budget.tokens or options.shapes or by_tokens or longest_first
    tokens = token_widths() if counts_tokens else None
    if tokens is None and training and (budget.tokens or by_tokens):
        option = "batch_tokens" if budget.tokens else "tokens in bucket_by"
        raise ConfigError(f"{option} needs transcripts and a tokenizer; leave it out.")
    return Planner(
        planned_sizes(selection, training, options),
        replace(budget, tokens=None) if tokens is None else budget,
        seed=options.seed,
        shuffle=training,
        tokens=tokens,
        by_tokens=by_tokens,
        shapes=options.shapes,
        shortest_first=training and options.shortest_first,
        longest_first=longest_first,
        corpus_sizes=selection.part_sizes,
        weights=shares_of(selection, options) if training else None,
        archives=selection.corpus.shards(),
    )


def planned_sizes(selection: Selection, training: bool, options: LoaderOptions) -> np.ndarray:
    """Each row's count of samples at most, after cropping and augmentation."""
    budget = budget_of(options, training)
    corpus, rate, crop = selection.corpus, options.sample_rate, options.crop(training)
    if crop is not None and corpus.has_features:
        raise ConfigError("crop_seconds crops audio, but the training split holds features.")
    # Resampling rounds to the nearest sample; the margin absorbs float32 durations.
    sizes = np.ceil(corpus.durations * rate - 0.25).clip(min=1)
    if crop is not None:
        sizes[:] = crop
    elif budget.size is not None and not corpus.has_features:
        edges = np.cumsum(selection.part_sizes)[:-1]
        for part, stated in zip(
            *(np.split(x, edges) for x in (sizes, corpus.durations)), strict=True
        ):
            if slack := np.ceil(_rounding_of(stated) * rate):
                # The allowance for rounding must not push an utterance over the budget.
                part[part + slack <= budget.size] += slack
    for transform in options.pipeline(training):
        if (stretch := stretch_of(transform)) != 1:
            sizes = np.ceil(sizes * stretch)
    return sizes


def _rounding_of(durations: np.ndarray) -> float:
    """By how much the audio may be longer, if these were written with one to four decimals."""
    sample = durations[:: len(durations) // _ROWS_SAMPLED + 1]

    def are_multiples(unit: float) -> bool:
        return bool(np.allclose(sample, np.rint(sample / unit) * unit, rtol=2e-7, atol=0))

    # A few round lengths, such as 0.25 or 3 s, are exact: the audio was cut to them.
    if are_multiples(0.05) and len(np.unique(sample)) <= _FEW_LENGTHS:
        return 0
    return next((unit for unit in (0.1, 0.01, 0.001, 0.0001) if are_multiples(unit)), 0)


def report_over_budget(planner: Planner, corpus: Corpus, where: str, training: bool) -> None:
    over = planner.over_budget
    if len(over) == 0:
        return
    rows = corpus.take(over[np.argsort(-corpus.durations[over])[:_MOST_NAMED]].tolist())
    named = "; ".join(f"{rows.where(i)} ({rows.durations[i]:.2f} s)" for i in range(len(rows.ids)))
    if training:
        fate = (
            "They are left out. Raise the budget (batch_seconds, batch_tokens), or set "
            "max_duration to drop them on purpose."
        )
    else:
        fate = (
            "Each gets a batch of its own, over the budget. If that is too much for the memory, "
            "put window_seconds or max_duration in the split's mapping."
        )
    warnings.warn(
        f"In {where}, {len(over)} of {len(corpus)} utterances do not fit the batch budget even "
        f"alone: {named}{'; ...' if len(over) > _MOST_NAMED else ''}. {fate}",
        stacklevel=2,
    )
