"""Other libraries' errors in a few words, with the remedy."""

import difflib
import inspect
import pkgutil
import re
import sys
import textwrap
import traceback
from collections.abc import Iterable
from contextlib import suppress

from lengthwise.errors import LengthwiseError

_MOST_CHARACTERS = 400
# What jsonargparse says of each member of a union, around the one line that matters.
_NOISE = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value|.*'NoneType'>|Expected a path but"
    r"|Not a valid subclass|Subclass types expect|a class path \(str|a dict with|$"
)
_UNKNOWN_KEY = re.compile(
    r"(?:accept (?:nested key|option)|[Uu]nrecognized arguments:|[Kk]ey|Option) '?-*([\w.]+)'?"
    r"(?: is not (?:expected|accepted))?"
)
_UNKNOWN_CLASS = re.compile(r"module '([\w.]+)' has no attribute '(\w+)'")
_UNKNOWN_MODULE = re.compile(r"class_path '([\w.]+)':\s+No module named '([\w.]+)'")
# How torch's linear, convolutional, recurrent and normalising layers refuse a feature axis.
_WRONG_AXIS = re.compile(
    r"mat1 and mat2 shapes cannot be multiplied|to have \d+ channels, but got"
    r"|expecting embedding dim|must be equal to input_size"
    r"|running_mean should contain|Given normalized_shape"
)
_LIBRARIES = ("torch", "torchaudio", "lightning", "lengthwise", "speechbrain", "transformers")


def in_short(error: Exception) -> str | None:
    """The message for an error that is the caller's mistake; None for any other."""
    text = str(error)
    if isinstance(error, LengthwiseError | OSError):
        # A loader's worker wraps its traceback around the error's own words.
        is_wrapped = text.startswith("Caught ") and "Original Traceback" in text
        return text.rpartition(f"{type(error).__name__}: ")[2].strip() if is_wrapped else text
    if text.startswith("Early stopping conditioned on"):
        return text
    if text.startswith("Error(s) in loading state_dict"):
        return (
            f"The checkpoint does not fit the model. {textwrap.shorten(text, _MOST_CHARACTERS)} "
            "Use the config.yaml that fit saved."
        )
    if _WRONG_AXIS.search(text):
        return (
            f"A layer got an input of the wrong shape{_users_line(error)}: "
            f"{textwrap.shorten(text, _MOST_CHARACTERS).rstrip('.')}. Check its input size, and "
            "where time is: last for torchaudio's features and for convolutions, before the "
            "features for most other layers. `x.mT` swaps the two. LENGTHWISE_TRACEBACK=1 shows "
            "the traceback."
        )
    return None


def _users_line(error: Exception) -> str:
    places = [
        f" at {frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    return places[-1] if places else ""


def explain(message: str, known: Iterable[str]) -> str:
    """jsonargparse's message, cut to its point, with the nearest of the `known` options."""
    if re.search(r"required: \w+\.model$", message):
        return "There is no model. Pass --config with a YAML file or a packaged name, such as ctc."
    if missing := _missing_class(message):
        return missing
    names = {*known, *_arguments_of_classes_in(message)}
    for key in reversed(_UNKNOWN_KEY.findall(message)):
        for word in [word for word in key.split(".") if word not in names]:
            if close := difflib.get_close_matches(word, names, n=1, cutoff=0.75):
                return f"There is no option {key!r}. Did you mean {close[0]!r}?"
    lines = dict.fromkeys(line.strip(" -") for line in message.splitlines())
    short = " ".join(line for line in lines if not _NOISE.match(line)) or message
    return f"{textwrap.shorten(short, _MOST_CHARACTERS).rstrip('.!')}. See --help for the options."


def _missing_class(message: str) -> str | None:
    if "class_path 'lightning.LightningModule'" in message:
        return "The model's class is not named. Give model a class_path, or pass --model first."
    if found := _UNKNOWN_MODULE.search(message):
        return (
            f"{found[1]} cannot be imported: there is no module {found[2]!r}. Correct the "
            "class_path, install the module, or run the command in its folder."
        )
    if (found := _UNKNOWN_CLASS.search(message)) and "class_path" in message:
        close = difflib.get_close_matches(found[2], dir(sys.modules.get(found[1])), n=1)
        remedy = f"Did you mean {close[0]!r}?" if close else "Correct the class_path."
        return f"There is no {found[2]!r} in {found[1]}. {remedy}"
    return None


def _arguments_of_classes_in(message: str) -> set[str]:
    names: set[str] = set()
    for path in re.findall(r"class_path '([\w.]+)'", message):
        with suppress(ImportError, AttributeError, ValueError, TypeError):
            names.update(inspect.signature(pkgutil.resolve_name(path)).parameters)
    return names
