"""What the data module stores in a checkpoint."""

import os
import pickle
from collections.abc import Mapping
from typing import Any

import fsspec
import torch

from lengthwise.errors import ConfigError, CorpusError, first_line

STATE_VERSION = 1
VERSION_KEY = "lengthwise_data_version"


def checked_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if VERSION_KEY not in state:
        raise CorpusError(f"This is not a SpeechDataModule's state: it has no {VERSION_KEY}.")
    if state[VERSION_KEY] != STATE_VERSION:
        raise CorpusError(
            f"The checkpoint's data state has format {state[VERSION_KEY]}, but this lengthwise "
            f"reads format {STATE_VERSION}. Upgrade lengthwise."
        )
    return state


def read_state(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    """The data module's state in a checkpoint file, whatever its class was called."""
    try:
        with fsspec.open(os.fspath(path), "rb") as stream:
            checkpoint = torch.load(stream, map_location="meta", weights_only=True)
    except FileNotFoundError:
        raise ConfigError(f"The checkpoint {path} does not exist. Correct the path.") from None
    except (OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
        raise CorpusError(
            f"{path} is not a checkpoint that loads with weights_only=True: {first_line(error)}"
        ) from None
    for value in checkpoint.values() if isinstance(checkpoint, Mapping) else ():
        if isinstance(value, Mapping) and VERSION_KEY in value:
            return checked_state(value)
    raise CorpusError(
        f"{path} holds no tokenizer or classes, as it was not trained with a SpeechDataModule. "
        "Give a training split or a fitted tokenizer instead."
    )


def is_plain(value: object) -> bool:
    """Whether a value loads with `weights_only=True`."""
    if type(value) is dict:
        return all(map(is_plain, [*value, *value.values()]))
    if type(value) is list or type(value) is tuple:
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def without_secrets(value: Any) -> Any:
    """A plain value without any `storage_options`, since checkpoints get passed around."""
    if isinstance(value, dict):
        return {k: without_secrets(v) for k, v in value.items() if k != "storage_options"}
    return type(value)(map(without_secrets, value)) if isinstance(value, list | tuple) else value
