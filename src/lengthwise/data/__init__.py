"""Corpora, tokenizers and augmentation in the loader.

Names load on first use, so that reading a corpus imports neither torch nor Lightning.
"""

import importlib
from typing import TYPE_CHECKING, Any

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
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__
