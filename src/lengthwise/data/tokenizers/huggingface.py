"""A pretrained model's own tokenizer, from Hugging Face."""

from __future__ import annotations

import base64
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lengthwise.data.tokenizers.base import Tokenizer
from lengthwise.errors import ConfigError, first_line, import_extra


class HuggingFaceTokenizer(Tokenizer):
    """A `transformers` tokenizer, with its ids unchanged. Its files go into the checkpoint.

    Args:
        name: A model's name on the Hub, a folder, or a tokenizer that is loaded already.
        blank_id: The blank, by default the pad token, as in wav2vec 2.0. It must be a special
            token, or the first id after the vocabulary.
        load_options: Arguments of `from_pretrained`, such as `revision` or Whisper's `language`.
        normalize: Normalisation steps; see `Tokenizer`.
        prefix: The tokens that open a decoder's input; see `Tokenizer`. By default the
            tokenizer's own `prefix_tokens`, as Whisper has, or else bos.
    """

    short_name = "huggingface"

    def __init__(
        self,
        name: Any,
        *,
        blank_id: int | None = None,
        load_options: Mapping[str, Any] | None = None,
        normalize: str | Sequence[str] = (),
        prefix: Sequence[str] = (),
    ) -> None:
        super().__init__(normalize=normalize, prefix=prefix)
        inner = _load(str(name), load_options or {}) if isinstance(name, str | Path) else name
        self._inner = inner
        self._files: dict[str, str] | None = None
        self._vocabulary: dict[str, int] = inner.get_vocab()
        self._size = max(self._vocabulary.values()) + 1
        # A CTC tokenizer lists its word delimiter as special, but transcripts are full of it.
        self._special = set(inner.all_special_ids) - set(self.split("a a")) - {inner.unk_token_id}
        self._own_prefix = list(getattr(inner, "prefix_tokens", None) or ())
        if not self._prefix:
            self._prefix = inner.convert_ids_to_tokens(self._own_prefix)
        ends = (inner.eos_token_id, inner.sep_token_id, inner.pad_token_id)
        self.eos_id = _first(*ends)
        self.bos_id = _first(*self._own_prefix, inner.bos_token_id, inner.cls_token_id, *ends)
        self.pad_id = _first(inner.pad_token_id, *ends)
        # Byte-level vocabularies know every symbol, and give eos as their unknown token.
        self.unk_id = None if inner.unk_token_id == self.eos_id else inner.unk_token_id
        self.blank_id = self._checked_blank(self.pad_id if blank_id is None else blank_id)
        self._size = max(self._size, self.blank_id + 1)

    def _checked_blank(self, blank: int) -> int:
        if not 0 <= blank <= self._size:
            raise ConfigError(f"blank_id={blank} is outside a vocabulary of {self._size}.")
        if blank not in {*self._special, self._inner.unk_token_id, self._size}:
            raise ConfigError(
                f"Id {blank} is the real symbol {self._inner.convert_ids_to_tokens(blank)!r}, so "
                f"it cannot be the blank. Give a special token's id as blank_id, or {self._size} "
                "for a new id."
            )
        return blank

    @property
    def vocab_size(self) -> int:
        return self._size

    def split(self, text: str) -> list[int]:
        return self._inner.encode(text, add_special_tokens=False, verbose=False)

    def join(self, ids: list[int]) -> str:
        # A CTC tokenizer merges repeats unless told not to, which would spell HELLO as HELO.
        options = {"group_tokens": False} if "CTC" in type(self._inner).__name__ else {}
        spoken = [each for each in ids if each not in self._special]
        return self._inner.decode(spoken, clean_up_tokenization_spaces=False, **options).strip()

    def token_id(self, token: str) -> int | None:
        return self._vocabulary.get(token)

    def options(self) -> dict[str, Any]:
        if self._files is None:
            with tempfile.TemporaryDirectory() as folder:
                self._inner.save_pretrained(folder)
                self._files = {
                    path.name: base64.b64encode(zlib.compress(path.read_bytes())).decode()
                    for path in sorted(Path(folder).iterdir())
                    if path.is_file()
                }
        return {"files": dict(self._files), "blank_id": self.blank_id}

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Tokenizer:
        arguments = dict(options)
        files = arguments.pop("files")
        with tempfile.TemporaryDirectory() as folder:
            for name, packed in files.items():
                Path(folder, Path(name).name).write_bytes(zlib.decompress(base64.b64decode(packed)))
            tokenizer = cls(folder, **arguments)
        tokenizer._files = dict(files)
        return tokenizer


def _load(name: str, options: Mapping[str, Any]) -> Any:
    transformers = import_extra("transformers", "huggingface", "HuggingFaceTokenizer")
    try:
        return transformers.AutoTokenizer.from_pretrained(
            name, **{"trust_remote_code": False, **options}
        )
    except (OSError, ValueError) as error:
        cause = first_line(error)
        raise ConfigError(
            f"Cannot load the Hugging Face tokenizer {name!r}: {cause} "
            "Check the name and the connection, or give a folder."
        ) from None


def _first(*ids: int | None) -> int:
    for each in ids:
        if each is not None:
            return each
    raise ConfigError(
        "The Hugging Face tokenizer has no pad, eos or sep token. Name one, as in "
        "load_options: {pad_token: <pad>}."
    )
