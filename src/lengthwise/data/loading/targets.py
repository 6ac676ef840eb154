"""The token fields of a batch."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from lengthwise.data.corpus import Corpus
from lengthwise.data.loading.worker_batch import PaddedArray
from lengthwise.data.tokenizers import Targets, Tokenizer
from lengthwise.errors import CorpusError


def has_plain_targets(tokenizer: Tokenizer) -> bool:
    """Whether every row's targets are just its tokens between bos and eos."""
    kind = type(tokenizer)
    is_inherited = kind.targets is Tokenizer.targets and kind.prefix is Tokenizer.prefix
    return is_inherited and not tokenizer._prefix


def plain_fields(rows: Sequence[list[int]], tokenizer: Tokenizer, width: int) -> dict[str, Any]:
    """All three fields from the tokens alone, with no further work for each row."""
    tokens = _pad(rows, tokenizer.pad_id, width)
    longest = int(tokens.counts.max())
    opened, closed = np.full((2, len(rows), max(longest + 1, width)), tokenizer.pad_id, np.int64)
    opened[:, 1 : longest + 1] = closed[:, :longest] = tokens.data[:, :longest]
    opened[:, 0] = tokenizer.bos_id
    closed[np.arange(len(rows)), tokens.counts] = tokenizer.eos_id
    counts = tokens.counts + 1
    return {
        "tokens": tokens,
        "tokens_bos": PaddedArray(opened, counts),
        "tokens_eos": PaddedArray(closed, counts),
    }


def prefixed_fields(rows: Sequence[Targets], tokenizer: Tokenizer, width: int) -> dict[str, Any]:
    *sequences, skips = zip(*rows, strict=True)
    fields: dict[str, Any] = {
        name: _pad(sequence, tokenizer.pad_id, width)
        for name, sequence in zip(Targets._fields, sequences, strict=False)
    }
    if any(skips):
        fields["tokens_skip"] = np.array(skips, np.int64)
    return fields


def made_unknown(
    tokenizer: Tokenizer, before: Sequence[str | None] | None, fields: dict[str, Any]
) -> Counter[str]:
    """The symbols outside the vocabulary that a batch's text has, and had not in the corpus."""
    if tokenizer.unk_id is None or not (fields["tokens"].data == tokenizer.unk_id).any():
        return Counter()
    return tokenizer.count_unknown(fields["text"]) - tokenizer.count_unknown(before or [])


def doubtful_prefixes(tokenizer: Tokenizer, corpus: Corpus) -> dict[int, CorpusError]:
    """For each value of the prefix's columns that gives no token, its first row and the error."""
    names = tokenizer._prefix_columns()
    present = [name for name in names if name in ("id", *corpus.columns)]
    first_rows: dict[tuple[Any, ...], int] = {} if present else {(): 0}
    for row, values in enumerate(zip(*map(corpus.values, present), strict=True)):
        first_rows.setdefault(tuple(v if v is None else str(v) for v in values), row)
    errors = {}
    for row in first_rows.values():
        try:
            tokenizer.prefix(corpus[row])
        except CorpusError as error:
            errors[row] = error
    return errors


def _pad(rows: Sequence[list[int]], pad_id: int, width: int) -> PaddedArray:
    counts = np.fromiter(map(len, rows), np.int64, len(rows))
    data = np.full((len(rows), max(int(counts.max()), width)), pad_id, np.int64)
    data[np.arange(data.shape[1]) < counts[:, None]] = list(chain.from_iterable(rows))
    return PaddedArray(data, counts)
