"""Tokenizers from configuration and from stored state."""

import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

from lengthwise.data.tokenizers.base import STATE_VERSION, Tokenizer, is_built_in
from lengthwise.errors import ConfigError, CorpusError

_ALIASES = {"phone": "word"}


def make_tokenizer(spec: Tokenizer | str | Mapping[str, Any]) -> Tokenizer:
    """A tokenizer from a short name, a mapping with `kind` and options, or `class_path`.

    >>> make_tokenizer({"kind": "char", "symbols": "ab"})
    CharTokenizer(vocab_size=6)
    """
    if isinstance(spec, Tokenizer):
        return spec
    options: dict[str, Any] = dict(spec) if isinstance(spec, Mapping) else {"kind": spec}
    if "class_path" in options:
        name, arguments = options.pop("class_path"), options.pop("init_args", None) or {}
        options |= dict(arguments)
    else:
        name = options.pop("kind", None)
    cls = _configured_class(name)
    try:
        inspect.signature(cls).bind(**options)
    except TypeError as error:
        known = ", ".join(inspect.signature(cls).parameters)
        raise ConfigError(f"{cls.__name__}: {error}. Its options are {known}.") from None
    return cls(**options)


def restore_tokenizer(state: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer whose `state_dict()` this is. It reads no file and imports no stored name."""
    if not isinstance(state, Mapping) or not {"version", "kind", "options"} <= set(state):
        raise CorpusError("This is not a tokenizer's state: it needs version, kind and options.")
    if state["version"] != STATE_VERSION:
        raise CorpusError(
            f"The tokenizer was stored in format {state['version']}, but this lengthwise reads "
            f"format {STATE_VERSION}. Upgrade lengthwise."
        )
    cls = {each.kind(): each for each in _imported_kinds()}.get(state["kind"])
    if cls is None:
        raise ConfigError(
            f"The stored tokenizer is a {state['kind']}, which is not imported. Import its module "
            "first, or name it as the tokenizer's class_path."
        )
    return cls.from_options(state["options"])


def _configured_class(name: object) -> type[Tokenizer]:
    built_in = list(filter(is_built_in, _imported_kinds()))
    if isinstance(name, str):
        for cls in built_in:
            if _ALIASES.get(name, name) in (cls.short_name, cls.__name__):
                return cls
        if "." in name:
            return _imported_class(name)
    names = ", ".join(sorted([*(cls.kind() for cls in built_in), *_ALIASES]))
    raise ConfigError(
        f"Unknown tokenizer {name!r}. Give one of {names}; a mapping with such a kind and its "
        "options; or the class_path of a Tokenizer subclass."
    )


def _imported_class(path: str) -> type[Tokenizer]:
    try:
        cls = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Cannot import the tokenizer {path!r}: {error}. For a stored model, write "
            "{kind: sentencepiece, model: PATH} or {kind: huggingface, name: NAME}."
        ) from None
    if not (isinstance(cls, type) and issubclass(cls, Tokenizer)):
        raise ConfigError(f"{path} is not a subclass of lengthwise.data.tokenizers.Tokenizer.")
    return cls


def _imported_kinds() -> list[type[Tokenizer]]:
    classes = Tokenizer.__subclasses__()
    for cls in classes:
        classes += cls.__subclasses__()
    return classes
