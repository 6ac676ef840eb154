"""Each transcript's count of tokens, kept in the cache for the next start."""

import inspect
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from lengthwise.data.corpus import Corpus
from lengthwise.data.loading.memo import ColumnMemo
from lengthwise.data.tokenizers import Tokenizer
from lengthwise.errors import CorpusError

_ROWS_CHECKED = 16


def token_widths(corpus: Corpus, tokenizer: Tokenizer) -> np.ndarray:
    """The width of each row's widest token field."""
    first = corpus.take([0])
    row = {"id": first.ids[0]} | {name: values[0] for name, values in first.columns.items()}
    try:
        prefix = len(tokenizer.prefix(row))
    except CorpusError:  # A transform may set the column right; if not, the loader says so.
        prefix = max(len(tokenizer._prefix), 1)
    return _cached_counts(corpus, tokenizer) + prefix


def _cached_counts(corpus: Corpus, tokenizer: Tokenizer) -> np.ndarray:
    is_ours = tokenizer.kind() == tokenizer.short_name
    code = [] if is_ours else _code_of(type(tokenizer))
    memo = ColumnMemo(corpus, "token counts", tokenizer.state_dict(), code)
    counts = memo.get()
    if counts is not None and not is_ours:
        # Another's tokenizer may depend on more than its options and its own code.
        rows = np.unique(np.linspace(0, len(corpus) - 1, _ROWS_CHECKED).astype(int))
        if not np.array_equal(counts[rows], _count(corpus.take(rows).texts or (), tokenizer)):
            counts = None
    if counts is None:
        memo.put(counts := _count(corpus.values("text"), tokenizer))
    return counts


def _count(texts: Iterable[str | None], tokenizer: Tokenizer) -> np.ndarray:
    def count(text: str | None) -> int:
        try:
            return len(tokenizer.split(tokenizer.normalize(text or "")))
        except CorpusError:  # The loader names the utterance, or skips it.
            return 0

    return np.fromiter(map(count, texts), np.int32)


def _code_of(kind: type) -> list[str]:
    sources = []
    for base in kind.__mro__[: kind.__mro__.index(Tokenizer)]:
        with suppress(OSError, TypeError):
            sources.append(inspect.getsource(base))
    return sources
