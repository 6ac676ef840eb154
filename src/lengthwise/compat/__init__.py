"""Batches in fairseq's layout. Its lengths are counts."""

from lengthwise.compat.collater import Seq2SeqCollater
from lengthwise.compat.fairseq import from_fairseq, to_fairseq

__all__ = ["Seq2SeqCollater", "from_fairseq", "to_fairseq"]
