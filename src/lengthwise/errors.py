"""The errors that lengthwise raises for bad input.

Each takes one message and nothing else, so that it survives the trip out of a loader's worker.
"""

import importlib
from types import ModuleType

__all__ = [
    "ConfigError",
    "CorpusError",
    "ExportError",
    "LengthError",
    "LengthwiseError",
    "MissingExtraError",
    "SealError",
]


class LengthwiseError(Exception):
    """Base of every error below. The message gives the cause and the remedy."""


class LengthError(LengthwiseError, ValueError):
    """Lengths of the wrong kind (relative or counts), or that do not fit the data or a stage."""


class CorpusError(LengthwiseError, ValueError):
    """A manifest, recording, archive or stored file that cannot be read as it is."""


class ConfigError(LengthwiseError, ValueError):
    """An option with a wrong value, or options that contradict each other."""


class SealError(LengthwiseError):
    """A layer that `seal` cannot make independent of padding."""


class ExportError(LengthwiseError):
    """A layer that cannot be exported, or a file that would differ from running alone."""


class MissingExtraError(LengthwiseError, ImportError):
    """A package that is needed is not installed, or does not load."""


def first_line(error: BaseException) -> str:
    """What another library's error says, short enough to quote in one of ours."""
    return str(error).strip().partition("\n")[0]


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module.partition('.')[0]}, which does not import ({error}). "
            f"Install lengthwise with its '{extra}' extra: pip install '.[{extra}]' in a clone, "
            f"or the wheel with [{extra}] after its name."
        ) from error


def import_torchaudio() -> ModuleType:
    """Imported on first use, since it fails to load beside another kind of build of torch."""
    try:
        return importlib.import_module("torchaudio")
    except (OSError, RuntimeError) as error:
        raise MissingExtraError(
            f"torchaudio does not load ({first_line(error)}). It has to be the same kind of build "
            "as torch, such as both for the CPU, and beside torch 2.11 or 2.12 it has to be "
            "version 2.11.0. Reinstall it from where torch came, or get a matching pair: "
            "pip install --force-reinstall torch torchaudio."
        ) from error
