"""Corpora, tokenizers and augmentation in the loader.

Names load on first use, so that reading a corpus imports neither torch nor Lightning.
"""

from typing import TYPE_CHECKING, Any

from lengthwise.lazy import load_export

if TYPE_CHECKING:
    from lengthwise.data import augment
    from lengthwise.data.corpus import Corpus
    from lengthwise.data.demo import demo_manifest
    from lengthwise.data.readers import register_reader
    from lengthwise.data.shards import pack
    from lengthwise.data.tokenizers import (
        CharTokenizer,
        HuggingFaceTokenizer,
        SentencePieceTokenizer,
        Tokenizer,
        WordTokenizer,
    )

__all__ = [
    "CharTokenizer",
    "Corpus",
    "HuggingFaceTokenizer",
    "SentencePieceTokenizer",
    "Tokenizer",
    "WordTokenizer",
    "augment",
    "demo_manifest",
    "pack",
    "register_reader",
]

# The other names in `__all__` are submodules.
_HOMES = {
    "CharTokenizer": "tokenizers",
    "Corpus": "corpus",
    "HuggingFaceTokenizer": "tokenizers",
    "SentencePieceTokenizer": "tokenizers",
    "Tokenizer": "tokenizers",
    "WordTokenizer": "tokenizers",
    "demo_manifest": "demo",
    "pack": "shards",
    "register_reader": "readers",
}


def __getattr__(name: str) -> Any:
    return load_export(__name__, name, _HOMES)


def __dir__() -> list[str]:
    return __all__
