"""Subwords by SentencePiece, trained on the corpus or loaded."""

from __future__ import annotations

import base64
import hashlib
import heapq
import io
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from lengthwise.data.io.caches import cache_path, caching
from lengthwise.data.tokenizers.base import BLANK, Tokenizer
from lengthwise.errors import ConfigError, CorpusError, import_extra

_DEFAULT_SIZE = 1000
_MOST_SENTENCES = 500_000
_TRAINING = {
    "pad_id": 0,
    "pad_piece": BLANK,
    "bos_id": 1,
    "eos_id": 2,
    "unk_id": 3,
    "max_sentence_length": 1 << 20,
    "normalization_rule_name": "identity",
    # The result depends on the number of threads, and every node must get the same one.
    "num_threads": 4,
    "minloglevel": 2,
}


class SentencePieceTokenizer(Tokenizer):
    """Subwords. Without `model` it is trained on the training transcripts, once, and cached.

    A loaded model keeps its ids, with one exception that reserves id 0 for the blank: a piece
    there, usually `<unk>`, moves to a new id at the end. A missing bos or eos is added there too.

    Args:
        model: The path of a `.model` file, or its bytes.
        vocab_size: The number of ids to train. By default as many as the text gives, up to 1000.
        model_type: unigram, bpe, char or word.
        character_coverage: The share of the text's characters that get a piece.
        blank_id: For a loaded model, the blank that a network was trained with: a control or
            unknown piece, or the first id after the pieces. No piece then moves.
        special_tokens: Further tokens to train, for `prefix`. `decode` leaves them out.
        normalize: Normalisation steps; see `Tokenizer`.
        prefix: The tokens that open a decoder's input; see `Tokenizer`.
    """

    short_name = "sentencepiece"

    def __init__(
        self,
        model: str | Path | bytes | None = None,
        *,
        vocab_size: int | None = None,
        model_type: str = "unigram",
        character_coverage: float = 1.0,
        blank_id: int | None = None,
        special_tokens: Sequence[str] = (),
        normalize: str | Sequence[str] = (),
        prefix: Sequence[str] = (),
    ) -> None:
        super().__init__(normalize=normalize, prefix=prefix)
        if model is None and blank_id:
            raise ConfigError("blank_id is for a loaded model: a trained one has its blank at 0.")
        if model is not None and (vocab_size or special_tokens):
            raise ConfigError("vocab_size and special_tokens are for training: drop them or model.")
        self._chosen_blank = blank_id
        self._training: dict[str, Any] = {
            "vocab_size": vocab_size,
            "model_type": model_type,
            "character_coverage": character_coverage,
            "special_tokens": list(special_tokens),
        }
        self._model: bytes | None = None
        if isinstance(model, bytes):
            self._load(model, "the given bytes")
        elif model is not None:
            try:
                self._load(Path(model).read_bytes(), str(model))
            except OSError as error:
                raise ConfigError(f"Cannot read the SentencePiece model: {error}.") from None

    def _load(self, model: bytes, origin: str) -> None:
        pieces = _library().SentencePieceProcessor()
        try:
            pieces.LoadFromSerializedProto(model)
        except (RuntimeError, ValueError, OSError):
            raise CorpusError(
                f"Cannot load a SentencePiece model from {origin}. Give the .model file, not the "
                ".vocab file, and check that it is complete."
            ) from None
        self._pieces, self._model = pieces, model
        self._size = pieces.get_piece_size()
        self._moved: dict[int, int] = {}
        if self._chosen_blank is not None:
            self._check_blank(self._chosen_blank)
            self._size = max(self._size, self._chosen_blank + 1)
        elif not pieces.is_control(0) or 0 in (pieces.bos_id(), pieces.eos_id()):
            self._moved[0] = self._new_id()
        self.blank_id = self._chosen_blank or 0
        self.unk_id = self._moved.get(pieces.unk_id(), pieces.unk_id())
        self.bos_id, self.eos_id = (
            self._moved.get(found, found) if found >= 0 else self._new_id()
            for found in (pieces.bos_id(), pieces.eos_id())
        )
        self.pad_id = pieces.pad_id() if pieces.pad_id() >= 0 else self.blank_id

    def _new_id(self) -> int:
        self._size += 1
        return self._size - 1

    def _check_blank(self, blank: int) -> None:
        if not 0 <= blank <= self._size:
            raise ConfigError(f"blank_id={blank} is outside a model of {self._size} pieces.")
        pieces = self._pieces
        if blank < self._size and not (pieces.is_control(blank) or pieces.is_unknown(blank)):
            raise ConfigError(
                f"blank_id={blank} is the real symbol {pieces.id_to_piece(blank)!r}, so it cannot "
                f"be the blank. Leave blank_id out, or give {self._size} for a new id."
            )

    @property
    def is_fitted(self) -> bool:
        return self._model is not None

    @property
    def vocab_size(self) -> int:
        self._require_fitted()
        return self._size

    def learn(self, groups: Iterator[list[str]]) -> None:
        lines = _sample(groups)
        if not lines:
            raise CorpusError("The training transcripts are empty. Check the corpus's text column.")
        recipe = json.dumps([_library().__version__, _TRAINING, self._training, lines])
        name = f"{hashlib.sha256(recipe.encode()).hexdigest()}.model"
        try:
            path = self._cached(name, lines)
        except OSError:
            self._load(self._train(lines), "The trained model")
        else:
            self._load(path.read_bytes(), f"{path} (a cache: delete it)")

    def _cached(self, name: str, lines: list[str]) -> Path:
        path = cache_path("sentencepiece", name)
        if not path.exists():
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    with caching(path) as file:
                        file.write(self._train(lines))
        return path

    def _train(self, lines: list[str]) -> bytes:
        options = dict(self._training)
        size, model = options.pop("vocab_size"), io.BytesIO()
        try:
            _library().SentencePieceTrainer.train(
                sentence_iterator=iter(lines),
                model_writer=model,
                vocab_size=size or _DEFAULT_SIZE,
                hard_vocab_limit=size is not None,
                control_symbols=options.pop("special_tokens"),
                **options,
                **_TRAINING,
            )
        except (RuntimeError, ValueError, OSError) as error:
            raise ConfigError(
                f"SentencePiece cannot train with vocab_size={size}, "
                f"model_type={options['model_type']!r}: {str(error).rpartition('] ')[2]}"
            ) from None
        return model.getvalue()

    def split(self, text: str) -> list[int]:
        self._require_fitted()
        ids = self._pieces.encode(text)
        return [self._moved.get(each, each) for each in ids] if self._moved else ids

    def join(self, ids: list[int]) -> str:
        original = {new: old for old, new in self._moved.items()}
        text = self._pieces.decode([original.get(each, each) for each in ids])
        return text.replace(" ⁇ ", "<unk>")

    def token_id(self, token: str) -> int | None:
        self._require_fitted()
        found = self._pieces.piece_to_id(token)
        return self._moved.get(found, found) if self._pieces.id_to_piece(found) == token else None

    def options(self) -> dict[str, Any]:
        if self._model is None:
            return dict(self._training)
        return {"model": base64.b64encode(self._model).decode(), "blank_id": self._chosen_blank}

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Tokenizer:
        stored = {"model": base64.b64decode(options["model"])} if "model" in options else {}
        return cls(**{**options, **stored})


def _sample(groups: Iterator[list[str]]) -> list[str]:
    """Transcripts chosen by hash, so that their order is of no account, with every character."""
    characters: set[str] = set()

    def hashed() -> Iterator[tuple[int, str]]:
        for group in groups:
            characters.update("".join(group))
            yield from ((zlib.crc32(text.encode()), text) for text in group if text.strip())

    lines = [text for _, text in heapq.nsmallest(_MOST_SENTENCES, hashed())]
    return lines and lines + sorted(characters.difference(*lines))


def _library() -> Any:
    return import_extra("sentencepiece", "sentencepiece", "SentencePieceTokenizer")
