"""Transcripts to ids and back. Imports no torch."""

from lengthwise.data.tokenizers.base import Targets, Tokenizer
from lengthwise.data.tokenizers.building import make_tokenizer, restore_tokenizer
from lengthwise.data.tokenizers.huggingface import HuggingFaceTokenizer
from lengthwise.data.tokenizers.sentencepiece import SentencePieceTokenizer
from lengthwise.data.tokenizers.symbols import CharTokenizer, WordTokenizer

__all__ = [
    "CharTokenizer",
    "HuggingFaceTokenizer",
    "SentencePieceTokenizer",
    "Targets",
    "Tokenizer",
    "WordTokenizer",
    "make_tokenizer",
    "restore_tokenizer",
]
