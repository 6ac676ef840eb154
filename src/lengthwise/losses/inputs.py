"""Bringing a loss's inputs into one form: time on axis 1, padding cleared, float32 or wider."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from lengthwise.errors import ConfigError, LengthError
from lengthwise.padded import PaddedData
from lengthwise.padded.data import name_utterances, require_padded
from lengthwise.padded.tensors import at_least_float32, resized, time_at
from lengthwise.torch_private import is_under_functorch

# How far from 0 rounding to 16 bits can take the logarithm of a distribution's sum.
_SUM_SLACK = 0.1
_calls: Counter[tuple[str, int]] = Counter()


def warn_of_logits(log_probs: PaddedData, receiver: str) -> None:
    """Warn if each utterance's first step is not a distribution in logarithms.

    Reading values from an accelerator waits for it, so there only calls 1, 2, 4, 8... are checked.
    """
    if torch.compiler.is_compiling() or log_probs.data.is_meta or not log_probs.data.numel():
        return
    if is_under_functorch():  # `vmap` lets no value be read
        return
    key = receiver, log_probs.data.shape[-1]
    _calls[key] += 1
    if not log_probs.data.is_cpu and _calls[key].bit_count() > 1:
        return
    sums = (
        at_least_float32(log_probs.data[:, 0].detach())
        .logsumexp(-1)
        .cpu()[log_probs.host_counts > 0]
    )
    if (sums.abs() > _SUM_SLACK).any():
        warnings.warn(
            f"{receiver} takes log-probabilities, but these do not sum to 1 over the classes, so "
            "the loss and its gradient are wrong. Apply log_softmax(-1) to the logits first.",
            stacklevel=3,
        )


def outside_graphs(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The loss, kept out of compiled graphs: it reads counts, so each batch would recompile it."""
    return torch.compiler.disable(loss) if torch.compiler.is_compiling() else loss


def time_first(value: object, receiver: str) -> PaddedData:
    """`value` as a `PaddedData` with time on axis 1."""
    return time_at(require_padded(value, receiver), 1)


def real_values(padded: PaddedData) -> Tensor:
    """The data in float32 or wider, with zeros for padding. No gradient reaches the padding."""
    return at_least_float32(padded.cleared().data)


def with_width(padded: PaddedData, width: int) -> PaddedData:
    """The same counts on a time axis (axis 1) cut or extended to `width`."""
    return padded.with_data(resized(padded.data, width), counts=padded.host_counts.clamp(max=width))


def is_filler(*inputs: PaddedData) -> bool:
    """Whether these come from a filler batch."""
    return any(padded.is_filler for padded in inputs)


def check_scores(scores: PaddedData, targets: PaddedData, axes: Sequence[str]) -> None:
    """Refuse scores that lack these `axes`, and targets that are not a row of ids for each."""
    if scores.data.ndim != len(axes) or targets.data.ndim != 2:
        raise LengthError(
            f"Expected scores of shape ({', '.join(axes)}) and targets of shape (batch, tokens), "
            f"but got {tuple(scores.data.shape)} and {tuple(targets.data.shape)}. "
            "The scores come first."
        )
    check_same_utterances(scores, targets)


def check_same_utterances(outputs: PaddedData, targets: PaddedData) -> None:
    """Refuse outputs and targets for different numbers of utterances."""
    if len(outputs.data) != len(targets.data):
        raise LengthError(
            f"The outputs hold {len(outputs.data)} utterances and the targets "
            f"{len(targets.data)}. The batch axis goes first in both."
        )


def matching_counts(outputs: PaddedData, targets: PaddedData, slack: int, remedy: str) -> Tensor:
    """The smaller of each utterance's two counts, which may differ by `slack` at most."""
    mine, theirs = outputs.host_counts, targets.host_counts
    if not torch.compiler.is_compiling() and (apart := positions((mine - theirs).abs() > slack)):
        raise LengthError(
            f"Outputs and targets differ in length for "
            f"{name_utterances(apart, outputs.ids or targets.ids)}: the first has "
            f"{int(mine[apart[0]])} steps against {int(theirs[apart[0]])}. {remedy}"
        )
    return torch.minimum(mine, theirs)


def blank_class(blank: int, classes: int) -> int:
    """The blank's index among `classes`; a negative one counts from the end."""
    if not -classes <= blank < classes:
        raise ConfigError(
            f"The blank is {blank}, but the scores have {classes} classes. Check the blank's id, "
            "the size of the output layer, and that classes are the last axis."
        )
    return blank % classes


def token_faults(
    tokens: Tensor, real: Tensor, classes: int, blank: int | None = None
) -> dict[str, Tensor]:
    """For each fault that a row of tokens can have, its description and the rows that have it."""
    beyond = (
        f"a target holds an id beyond the vocabulary of {classes} classes. Give the output layer "
        "the tokenizer's vocab_size, and put classes on the last axis"
    )
    faults = {beyond: (real & ((tokens < 0) | (tokens >= classes))).any(1)}
    if blank is not None:
        inside = (
            f"a target holds the blank, id {blank}. Give the loss the tokenizer's blank_id, and "
            "targets without padding, bos or eos inside their lengths"
        )
        faults[inside] = (real & (tokens == blank)).any(1)
    return faults


def describe_faults(faults: Mapping[str, Tensor], ids: Sequence[str] | None) -> str:
    """A sentence for each fault that some utterance has; empty if none has any."""
    return " ".join(
        f"In {name_utterances(items, ids)}, {fault}."
        for fault, rows in faults.items()
        if (items := positions(rows))
    )


def positions(flags: Tensor) -> list[int]:
    """Where a vector is true."""
    return [item for item, flag in enumerate(flags.tolist()) if flag]
