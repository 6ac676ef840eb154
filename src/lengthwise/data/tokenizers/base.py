"""What every tokenizer offers."""

from __future__ import annotations

import re
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from lengthwise.data.tokenizers.normalization import STEPS, checked_steps
from lengthwise.errors import ConfigError, CorpusError

STATE_VERSION = 1
BLANK = "<blank>"
_TEXTS_AT_ONCE = 20_000
_MOST_REPORTED = 8
_COLUMN = re.compile(r"\{([^{}]+)\}")


class Targets(NamedTuple):
    """One transcript as the fields of a batch.

    Attributes:
        tokens: The transcript alone, for CTC and transducers.
        tokens_bos: A decoder's input: the prefix, then the transcript.
        tokens_eos: A decoder's target: `tokens_bos` moved left by one, ending in eos.
        tokens_skip: The count of leading entries of `tokens_eos` that belong to the prefix.
    """

    tokens: list[int]
    tokens_bos: list[int]
    tokens_eos: list[int]
    tokens_skip: int


class Tokenizer(ABC):
    """Turns transcripts into ids and back.

    A subclass implements `vocab_size`, `split`, `join` and `options`, and may set other
    special ids.

    Args:
        normalize: Steps applied, in order, before splitting: nfc, nfkc, lower, upper,
            strip_accents, strip_punctuation, collapse_spaces.
        prefix: The tokens that open a decoder's input, in place of bos. `{column}` in one of
            them stands for that column of the utterance's row.

    Attributes:
        blank_id: The blank of CTC and transducers. No transcript may contain it.
        pad_id: What fills the padding. It may equal another id, as masks come from counts.
        bos_id: Opens a decoder's input.
        eos_id: Closes a decoder's target.
        unk_id: Stands for a symbol outside the vocabulary. None if there is no such id.
    """

    short_name: ClassVar[str | None] = None

    blank_id: int = 0
    pad_id: int = 0
    bos_id: int = 1
    eos_id: int = 2
    unk_id: int | None = 3

    _steps: Sequence[str] = ()
    _prefix: Sequence[str] = ()

    def __init__(self, *, normalize: str | Sequence[str] = (), prefix: Sequence[str] = ()) -> None:
        if isinstance(prefix, str):
            raise ConfigError(
                f"prefix is a list with one entry for each token: write [{prefix!r}]."
            )
        self._steps = checked_steps(normalize)
        self._prefix = list(prefix)

    @property
    @abstractmethod
    def vocab_size(self) -> int:
        """The number of ids, special ones included."""

    @abstractmethod
    def split(self, text: str) -> list[int]:
        """The ids of a transcript that is normalised already."""

    @abstractmethod
    def join(self, ids: list[int]) -> str:
        """The text of ids among which there is no blank, pad, bos or eos."""

    @abstractmethod
    def options(self) -> dict[str, Any]:
        """The constructor's arguments, as builtin types, that give this tokenizer again."""

    @property
    def is_fitted(self) -> bool:
        """Whether there is a vocabulary."""
        return True

    def fit(self, texts: Iterable[str | None]) -> Tokenizer:
        """Build the vocabulary, unless there is one.

        Args:
            texts: The transcripts. None and empty ones are passed over.

        Returns:
            This tokenizer.

        Raises:
            CorpusError: If the transcripts hold no symbol.
        """
        if not self.is_fitted:
            self.learn(self._normalized(texts))
        return self

    def learn(self, groups: Iterator[list[str]]) -> None:
        """Build the vocabulary from groups of normalised transcripts. Called by `fit`."""
        raise ConfigError(f"{type(self).__name__} has no vocabulary and does not implement learn.")

    def normalize(self, text: str) -> str:
        """The transcript as the model sees it: the reference for error rates."""
        for step in self._steps:
            text = STEPS[step](text)
        return text

    def encode(self, text: str) -> list[int]:
        """Normalise a transcript and split it into ids.

        Args:
            text: The transcript.

        Returns:
            The ids, with no prefix and no eos.

        Raises:
            CorpusError: If the text encodes to the blank.
            ConfigError: If there is no vocabulary yet.
        """
        ids = self.split(self.normalize(text))
        if self.blank_id in ids:
            raise CorpusError(
                f"The transcript {text!r} encodes to id {self.blank_id}, which is the blank. "
                "A blank cannot also be a real symbol: change the transcript or the blank."
            )
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Turn ids into text. Repeats are kept, and special ids are left out.

        Args:
            ids: A list, array or tensor of ids.

        Returns:
            The text.

        Raises:
            ConfigError: If an id is outside the vocabulary.
        """
        values = ids.tolist() if hasattr(ids, "tolist") else [int(each) for each in ids]
        if values and not 0 <= min(values) <= max(values) < self.vocab_size:
            raise ConfigError(
                f"Cannot decode ids from {min(values)} to {max(values)} with a vocabulary of "
                f"{self.vocab_size}. Use the tokenizer that the model was trained with."
            )
        silent = {self.blank_id, self.pad_id, self.bos_id, self.eos_id}
        return self.join([each for each in values if each not in silent])

    def token_id(self, token: str) -> int | None:
        """The id of one token, or None if the vocabulary lacks it."""
        return None

    def prefix(self, row: Mapping[str, Any] | None = None) -> list[int]:
        """The ids that open the decoder's input for this row of the corpus: at least one."""
        return [self._prefix_id(template, row or {}) for template in self._prefix] or [self.bos_id]

    def _prefix_columns(self) -> list[str]:
        return list(dict.fromkeys(_COLUMN.findall(" ".join(self._prefix))))

    def _prefix_id(self, template: str, row: Mapping[str, Any]) -> int:
        whose = f" of utterance {row['id']!r}" if "id" in row else ""
        for column in _COLUMN.findall(template):
            if row.get(column) in (None, ""):
                raise CorpusError(
                    f"The prefix token {template!r}{whose} needs a value in the column {column!r}. "
                    "Add it to the corpus, or change the prefix."
                )
        token = _COLUMN.sub(lambda column: str(row[column[1]]), template)
        found = self.token_id(token)
        if found is None:
            raise CorpusError(
                f"The prefix token {token!r}{whose}, from {template!r}, is not in the vocabulary. "
                "Correct the column, or list the token in the tokenizer's special_tokens."
            )
        return found

    def targets(self, text: str, row: Mapping[str, Any] | None = None) -> Targets:
        """A transcript as the token fields of a batch. `row` holds the utterance's columns."""
        tokens, prefix = self.encode(text), self.prefix(row)
        return Targets(
            tokens, prefix + tokens, [*prefix[1:], *tokens, self.eos_id], len(prefix) - 1
        )

    def count_unknown(self, texts: Iterable[str | None]) -> Counter[str]:
        """How often each symbol outside the vocabulary occurs in these transcripts."""
        self._require_fitted()
        if self.unk_id is None:
            return Counter()
        return self._unknown(self._normalized(texts))

    def _unknown(self, groups: Iterator[list[str]]) -> Counter[str]:
        unknown: Counter[str] = Counter()
        for word, count in count_words(groups).items():
            if self.unk_id in self.split(word):
                for symbol in [c for c in word if self.unk_id in self.split(c)] or [word]:
                    unknown[symbol] += count
        return unknown

    def report_unknown(self, texts: Iterable[str | None], where: str) -> Counter[str]:
        """As `count_unknown`, with a warning that names `where` if there are any."""
        unknown = self.count_unknown(texts)
        if unknown:
            common = ", ".join(f"{s!r} ({n})" for s, n in unknown.most_common(_MOST_REPORTED))
            warnings.warn(
                f"In {where}, {unknown.total()} symbols ({len(unknown)} different) are outside "
                f"the vocabulary and become the unknown id: {common}"
                f"{', ...' if len(unknown) > _MOST_REPORTED else ''}. If they are a matter of "
                "case or punctuation, train with the tokenizer's normalize option, or change the "
                "text in a transform.",
                stacklevel=2,
            )
        return unknown

    def state_dict(self) -> dict[str, Any]:
        """The whole tokenizer in builtin types, for `restore_tokenizer`."""
        shared = {"normalize": list(self._steps), "prefix": list(self._prefix)}
        options = {name: value for name, value in shared.items() if value} | self.options()
        return {"version": STATE_VERSION, "kind": self.kind(), "options": options}

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Tokenizer:
        """The inverse of `options`. Override it if they are not the constructor's arguments."""
        return cls(**options)

    @classmethod
    def kind(cls) -> str:
        """The name under which the class is stored."""
        return cls.__dict__.get("short_name") or f"{cls.__module__}.{cls.__qualname__}"

    def _normalized(self, texts: Iterable[str | None]) -> Iterator[list[str]]:
        for group in _groups(texts):
            present = [text for text in group if text]
            for step in self._steps:
                present = list(map(STEPS[step], present))
            yield present

    def _require_fitted(self) -> None:
        if not self.is_fitted:
            raise ConfigError(
                f"This {type(self).__name__} has no vocabulary yet. Give the data module a "
                "training split with text, load a checkpoint, or call fit(texts)."
            )

    def __repr__(self) -> str:
        size = f"vocab_size={self.vocab_size}" if self.is_fitted else "not fitted"
        return f"{type(self).__name__}({size})"


def is_built_in(tokenizer: Tokenizer | type[Tokenizer]) -> bool:
    """Whether it is one of ours, whose state is all that it depends on, and no user's subclass."""
    return tokenizer.kind() == tokenizer.short_name


def count_words(groups: Iterable[list[str]]) -> Counter[str]:
    """How often each run of characters between spaces occurs."""
    counts: Counter[str] = Counter()
    for group in groups:
        counts.update(" ".join(group).split())
    return counts


def _groups(texts: Any) -> Iterator[list[str | None]]:
    if isinstance(texts, str):
        raise ConfigError("Expected a list of transcripts, but got one string: wrap it in a list.")
    if hasattr(texts, "to_pylist"):  # Iterating over an Arrow column is many times slower.
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            yield texts.slice(start, _TEXTS_AT_ONCE).to_pylist()
        return
    remaining = iter(texts)
    while group := list(islice(remaining, _TEXTS_AT_ONCE)):
        yield group
