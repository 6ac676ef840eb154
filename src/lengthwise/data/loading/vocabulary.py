"""The tokenizer and the class labels: learnt from the training split, or restored."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from lengthwise.data.corpus import Corpus
from lengthwise.data.loading.feature_sizes import count_classes, feature_size
from lengthwise.data.loading.memo import Memo
from lengthwise.data.loading.splits import Splits
from lengthwise.data.readers.names import SPEAKER, canonical
from lengthwise.data.readers.report import shown
from lengthwise.data.tokenizers import Tokenizer, make_tokenizer, restore_tokenizer
from lengthwise.data.tokenizers.base import is_built_in
from lengthwise.errors import ConfigError

NO_TOKENIZER = "none"
_NOT_TEXT = (*SPEAKER, "label", "split")
_FROM_WHERE = "Give a training split, or a checkpoint as ckpt_path or vocabulary_from."


class Vocabulary:
    """Works everything out on demand, as a checkpoint may still arrive and make that needless.

    Args:
        splits: Where the training split comes from.
        tokenizer: What the user asked for.
        label: The column that holds the classes.
        stored: Returns the state to start from.
    """

    def __init__(
        self,
        splits: Splits,
        tokenizer: Tokenizer | str | Mapping[str, Any] | None,
        label: str | None,
        stored: Callable[[], Mapping[str, Any]] | None,
    ) -> None:
        self._splits, self._label, self._stored = splits, label, stored
        self._is_off = isinstance(tokenizer, str) and tokenizer == NO_TOKENIZER
        self._given = None if tokenizer is None or self._is_off else make_tokenizer(tokenizer)
        self._spec = tokenizer

    @cached_property
    def _state(self) -> Mapping[str, Any] | None:
        return None if self._stored is None else self._stored()

    @property
    def _training(self) -> Corpus | None:
        return next((each.corpus for each in self._splits.get("train").values()), None)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self._is_off:
            return None
        if self._state is not None and self._state["tokenizer"] is not None:
            return self._restored(self._state["tokenizer"])
        if self._given is not None and self._given.is_fitted:
            return self._given
        if self._state is not None and self._given is None:
            return None
        training = self._training
        if training is not None and training.has_text:
            return self._fitted(self._given or make_tokenizer("char"), training)
        if self._given is not None:
            raise ConfigError(f"The tokenizer has no transcripts to learn from. {self.remedy()}")
        return None

    def _restored(self, state: Mapping[str, Any]) -> Tokenizer:
        stored = restore_tokenizer(state)
        has, asked = (_described(each) for each in (stored, self._given or stored))
        if has != asked:
            warnings.warn(
                f"The checkpoint's tokenizer ({has}) is used, and not the one in the options "
                f"({asked}), since the model was trained with it. To change the text of new data, "
                "use a transform.",
                stacklevel=2,
            )
        return stored

    def early_tokenizer(self, is_training: bool) -> Tokenizer | None:
        """The tokenizer, if the user gave it a prefix and it needs no checkpoint to be ready."""
        if self._given is None or not self._given._prefix:
            return None
        return self.tokenizer if is_training or self._given.is_fitted else None

    def remedy(self) -> str:
        """What to do about having no transcripts to learn from."""
        training = None if self._is_off or self._state is not None else self._training
        if training is None or training.has_text:
            return (
                "Give a training split with text, a fitted tokenizer, or a checkpoint as ckpt_path "
                "or vocabulary_from."
            )
        has = (
            f"the columns {shown(list(training.columns))}"
            if training.columns
            else "no other column"
        )
        return (
            f"The training split {training.name} has no text, and {has}. If a column holds the "
            "transcripts, name it with the option columns: {text: NAME}."
        )

    def report_no_text(self) -> None:
        """Say that training has no text, unless it is evidently meant to have none."""
        training = self._training
        if training is None or training.has_text or self._is_off or self._label is not None:
            return
        message = f"{self.remedy()} If the model needs none, set tokenizer=none."
        others = [name for name in training.columns if canonical(name) not in _NOT_TEXT]
        if not training.has_features and any(isinstance(training[0][n], str) for n in others):
            warnings.warn(message, stacklevel=2)
        elif not training.has_features:
            logging.getLogger("lengthwise").warning(message)

    def _fitted(self, tokenizer: Tokenizer, training: Corpus) -> Tokenizer:
        # The user's own instance must itself be fitted, and their own class may have changed.
        if tokenizer is self._spec or not is_built_in(tokenizer):
            return tokenizer.fit(training.values("text"))
        memo = Memo(training, "tokenizer", self._spec)
        if (state := memo.get()) is not None:
            return restore_tokenizer(state)
        memo.put(tokenizer.fit(training.values("text")).state_dict())
        return tokenizer

    @cached_property
    def classes(self) -> list[Any] | None:
        if self._label is None:
            return None
        if self._state is not None and self._state["label"] == self._label:
            return list(self._state["classes"])
        if (training := self._training) is None:
            raise ConfigError(f"The classes of label={self._label!r} are unknown. {_FROM_WHERE}")
        if missing := sum(value is None or value == "" for value in training.values(self._label)):
            warnings.warn(
                f"{missing} of {len(training)} training utterances have no {self._label}, and get "
                "the label -1. If one corpus calls the column otherwise, rename it with its "
                "`columns` option.",
                stacklevel=2,
            )
        # By text, as one manifest's speaker 19 is another's "19".
        found: dict[str, Any] = {}
        for value in training.distinct(self._label):
            found.setdefault(str(value), value)
        return [value for text, value in found.items() if text]

    @cached_property
    def feature_sizes(self) -> dict[str, int | None]:
        """For Kaldi features, their `size` and the number of `classes` in their alignments."""
        if self._state is not None:
            return dict(self._state["features"])
        if (training := self._training) is None or not training.has_features:
            return {"size": None, "classes": None}
        return {"size": feature_size(training), "classes": count_classes(training)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "tokenizer": None if self.tokenizer is None else self.tokenizer.state_dict(),
            "label": self._label,
            "classes": self.classes,
            "features": self.feature_sizes,
        }

    def adopt(self, state: Mapping[str, Any]) -> None:
        """Take another rank's `state_dict`, unless a model may have been built for other sizes."""
        current = self.__dict__.get("tokenizer")
        if self.__dict__.get("classes", state["classes"]) != state["classes"]:
            return
        if current is not None and state["tokenizer"] is not None:
            theirs = restore_tokenizer(state["tokenizer"])
            if type(theirs) is not type(current) or theirs.vocab_size != current.vocab_size:
                return
            current.__dict__ = theirs.__dict__  # In place, as a model may hold it.
        self.load_state_dict(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # A model may hold the tokenizer in use already, so an equal one stays.
        current = self.__dict__.get("tokenizer")
        if current is None or current.state_dict() != state["tokenizer"]:
            self.__dict__.pop("tokenizer", None)
        self.__dict__.pop("classes", None)
        self.__dict__.pop("feature_sizes", None)
        self._state = state


def _described(tokenizer: Tokenizer) -> str:
    return f"{tokenizer.kind()}, normalize: [{', '.join(tokenizer._steps)}]"


def report_unknown(tokenizer: Tokenizer, corpus: Corpus, where: str) -> Counter[str]:
    """Count the symbols outside the vocabulary and warn of them, unless none were found before."""
    if not is_built_in(tokenizer):
        return tokenizer.report_unknown(corpus.values("text"), where)
    memo = Memo(corpus, "all known", tokenizer.state_dict())
    if memo.get():
        return Counter()
    if not (unknown := tokenizer.report_unknown(corpus.values("text"), where)):
        memo.put(True)
    return unknown
