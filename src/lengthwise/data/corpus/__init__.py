"""The one columnar table that every corpus format becomes."""

from lengthwise.data.corpus.corpus import Corpus
from lengthwise.data.corpus.rows import Rows

__all__ = ["Corpus", "Rows"]
