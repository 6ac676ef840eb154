"""Tokenizers whose vocabulary is a plain list: characters, words or phones."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lengthwise.data.tokenizers.base import BLANK, Tokenizer, count_words
from lengthwise.errors import ConfigError, CorpusError

RESERVED = (BLANK, "<s>", "</s>", "<unk>")


class _SymbolTokenizer(Tokenizer):
    """Ids are the reserved tokens, then the special tokens, then the symbols."""

    _separator: str

    def __init__(
        self,
        symbols: str | Sequence[str] | None = None,
        *,
        min_count: int = 1,
        special_tokens: Sequence[str] = (),
        normalize: str | Sequence[str] = (),
        prefix: Sequence[str] = (),
    ) -> None:
        super().__init__(normalize=normalize, prefix=prefix)
        self._min_count = min_count
        self._controls = [*RESERVED, *special_tokens]
        self._tokens: list[str] = []
        self._ids: dict[str, int] = {}
        if symbols is not None:
            self._adopt(self._listed(symbols) if isinstance(symbols, str) else list(symbols))

    @abstractmethod
    def _listed(self, symbols: str) -> list[str]: ...

    @abstractmethod
    def _pieces(self, text: str) -> Iterable[str]: ...

    @abstractmethod
    def _count(self, groups: Iterator[list[str]]) -> Counter[str]: ...

    def _adopt(self, symbols: list[str]) -> None:
        for symbol in symbols:
            if symbol == BLANK:
                raise ConfigError(
                    f"{BLANK} is the blank, id 0, and cannot also be a real symbol. "
                    "Remove it from the symbols and the transcripts."
                )
            if not isinstance(symbol, str) or list(self._pieces(symbol)) != [symbol]:
                raise ConfigError(
                    f"{symbol!r} is not one symbol of a {type(self).__name__}. In YAML, quote "
                    "symbols that read as numbers or booleans."
                )
        tokens = self._controls + [symbol for symbol in symbols if symbol not in self._controls]
        if repeated := [token for token, count in Counter(tokens).items() if count > 1]:
            raise ConfigError(f"The vocabulary lists {repeated[0]!r} more than once.")
        self._tokens = tokens
        self._ids = {token: number for number, token in enumerate(tokens)}

    @property
    def tokens(self) -> list[str]:
        """Every token, in the order of the ids."""
        self._require_fitted()
        return list(self._tokens)

    @property
    def is_fitted(self) -> bool:
        return bool(self._tokens)

    @property
    def vocab_size(self) -> int:
        self._require_fitted()
        return len(self._tokens)

    def learn(self, groups: Iterator[list[str]]) -> None:
        symbols = [each for each, count in self._count(groups).items() if count >= self._min_count]
        if not symbols:
            raise CorpusError(
                f"No symbol occurs {self._min_count} or more times in the training transcripts, "
                "so there is no vocabulary. Check the corpus's text column."
            )
        self._adopt(sorted(symbols))

    def split(self, text: str) -> list[int]:
        self._require_fitted()
        find, unknown = self._ids.get, RESERVED.index("<unk>")
        return [find(piece, unknown) for piece in self._pieces(text)]

    def join(self, ids: list[int]) -> str:
        tokens, first = self._tokens, len(self._controls)
        return self._separator.join(tokens[i] for i in ids if i >= first or i == self.unk_id)

    def token_id(self, token: str) -> int | None:
        self._require_fitted()
        return self._ids.get(token)

    def _unknown(self, groups: Iterator[list[str]]) -> Counter[str]:
        return Counter({s: n for s, n in self._count(groups).items() if s not in self._ids})

    def options(self) -> dict[str, Any]:
        return {
            "symbols": self._tokens[len(self._controls) :] if self._tokens else None,
            "min_count": self._min_count,
            "special_tokens": self._controls[len(RESERVED) :],
        }


class CharTokenizer(_SymbolTokenizer):
    """One id for each character, the space included.

    >>> tokenizer = CharTokenizer().fit(["a b", "ba"])
    >>> tokenizer.encode("ab"), tokenizer.decode([6, 4, 5])
    ([5, 6], 'b a')

    Args:
        symbols: The characters, as one string or a list. By default, those of the training
            transcripts in code point order.
        min_count: Characters rarer than this in the training transcripts become unknown.
        special_tokens: Further tokens for `prefix`, such as languages. `decode` leaves them out.
        normalize: Normalisation steps; see `Tokenizer`.
        prefix: The tokens that open a decoder's input; see `Tokenizer`.
    """

    short_name = "char"
    _separator = ""

    def _listed(self, symbols: str) -> list[str]:
        return list(symbols)

    def _pieces(self, text: str) -> Iterable[str]:
        return text

    def _count(self, groups: Iterator[list[str]]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for group in groups:
            codes = np.frombuffer("".join(group).encode("utf-32-le", "surrogatepass"), "<i4")
            found = np.bincount(codes)
            counts.update({chr(code): int(found[code]) for code in np.flatnonzero(found)})
        return counts


class WordTokenizer(_SymbolTokenizer):
    """One id for each word, or phone, between spaces.

    Args:
        symbols: The words, or the path of a file with one at the start of each line. By default,
            those of the training transcripts in code point order.
        min_count: Words rarer than this in the training transcripts become unknown.
        special_tokens: Further tokens for `prefix`, such as languages. `decode` leaves them out.
        normalize: Normalisation steps; see `Tokenizer`.
        prefix: The tokens that open a decoder's input; see `Tokenizer`.
    """

    short_name = "word"
    _separator = " "

    def _listed(self, symbols: str) -> list[str]:
        try:
            lines = Path(symbols).read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigError(
                f"Cannot read the symbols in {symbols!r}: {error}. Give a list of symbols, or a "
                "UTF-8 file with one on each line."
            ) from None
        # A lexicon repeats a word for each of its pronunciations.
        return list(dict.fromkeys(line.split()[0] for line in lines if line.strip()))

    def _pieces(self, text: str) -> Iterable[str]:
        return text.split()

    def _count(self, groups: Iterator[list[str]]) -> Counter[str]:
        return count_words(groups)
