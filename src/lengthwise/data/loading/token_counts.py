"""Each transcript's count of tokens, kept in the cache for the next start."""

from collections.abc import Iterable

import numpy as np

from lengthwise.data.corpus import Corpus
from lengthwise.data.loading.memo import ColumnMemo
from lengthwise.data.tokenizers import Tokenizer
from lengthwise.data.tokenizers.base import is_built_in
from lengthwise.errors import CorpusError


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
    # A user's tokenizer may depend on more than its state, such as a file that it reads.
    if not is_built_in(tokenizer):
        return _count(corpus.values("text"), tokenizer)
    memo = ColumnMemo(corpus, "token counts", tokenizer.state_dict())
    if (counts := memo.get()) is None:
        memo.put(counts := _count(corpus.values("text"), tokenizer))
    return counts


def _count(texts: Iterable[str | None], tokenizer: Tokenizer) -> np.ndarray:
    def count(text: str | None) -> int:
        try:
            return len(tokenizer.split(tokenizer.normalize(text or "")))
        except CorpusError:  # The loader names the utterance, or skips it.
            return 0

    return np.fromiter(map(count, texts), np.int32)
