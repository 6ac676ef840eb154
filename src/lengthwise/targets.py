"""`frame_targets`: timed labels on a model's frames."""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lengthwise.errors import ConfigError, LengthError
from lengthwise.padded import PaddedData
from lengthwise.padded.data import name_utterances, require_padded

Classes = Sequence[Hashable] | Mapping[Any, int | None]
# A frame's centre that is this close to a label's edge, in seconds, is on it.
_SAME = 1e-9


def frame_targets(
    annotations: Sequence[Sequence[Sequence[Any]]], like: PaddedData, classes: Classes | None = None
) -> PaddedData:
    """Batch × time × classes: 1 where a label covers a frame's centre, with the counts of `like`.

    Labels may overlap. One holds from its start up to, but not at, its stop; one with no length
    marks the nearest frame. The result is float32, with zeros in the padding, so
    `loss[targets.mask()]` leaves that out.

    >>> frames = PaddedData(torch.zeros(1, 4, 8), [1.0]).with_clock(2)
    >>> frame_targets([[(0.4, 1.2, "ann"), (0.9, 2.0, "bob")]], frames).data[0].T.tolist()
    [[0.0, 1.0, 1.0, 0.0], [0.0, 0.0, 1.0, 1.0]]

    Args:
        annotations: `batch.annotations`, or for each utterance a list of (start, stop, label), in
            seconds of its recording.
        like: Frames that have `times()`.
        classes: The labels in the order of their columns, or a mapping from label to column, with
            None for a label to leave out. By default, those in this batch, sorted: enough for
            `amax(-1)`, or for a loss that tries every order.

    Returns:
        The targets, with the counts of `like`.

    Raises:
        LengthError: If the times of `like` are not known, or it has another number of utterances.
        ConfigError: If an annotation is malformed, or its label is not among `classes`.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(frame_targets)(annotations, like, classes)
    like = require_padded(like, "frame_targets")
    _check(annotations, like)
    if classes is None:
        classes = sorted({each[2] for own in annotations for each in own})
    columns, size = _columns(classes)
    targets = np.zeros((len(annotations), like.width, size), np.float32)
    grid = zip(*(each.tolist() for each in (*like._grid(), like.host_counts)), strict=True)
    for item, (own, (first, step, count)) in enumerate(zip(annotations, grid, strict=True)):
        times = first + step * np.arange(count) + _SAME
        for start, stop, label, *_ in own:
            if label not in columns:
                raise ConfigError(
                    f"In {name_utterances([item], like.ids)}, the label {label!r:.60} is not among "
                    f"the classes {list(columns)!r:.200}. Add it or, to leave it out, give classes "
                    "as a mapping with None for it."
                )
            if columns[label] is not None and count:
                covered = (times >= start) & (times < stop)
                if start == stop and (gaps := np.abs(times - start)).min() <= abs(step):
                    covered[gaps.argmin()] = True
                targets[item, :count, columns[label]][covered] = 1
    return like.with_data(torch.from_numpy(targets).to(like.data.device), time_dim=1)


def _check(annotations: Any, like: PaddedData) -> None:
    if len(annotations) != len(like.data):
        raise LengthError(
            f"frame_targets takes a list of annotations for each of {len(like.data)} utterances, "
            f"such as batch.annotations, but got {len(annotations)}."
        )
    if missing := [item for item, own in enumerate(annotations) if own is None]:
        raise ConfigError(
            f"There are no annotations for {name_utterances(missing, like.ids)}. Give every corpus "
            "of the split the option `annotations`."
        )
    for item, own in enumerate(annotations):
        for each in own if isinstance(own, Collection) else [own]:
            if not _is_annotation(each):
                raise ConfigError(
                    f"In {name_utterances([item], like.ids)}, {each!r:.100} is no annotation. Give "
                    "each utterance a list of (start, stop, label), in seconds and with start <= "
                    "stop."
                )


def _is_annotation(given: Any) -> bool:
    try:
        hash(given[2])
        return bool(-math.inf <= given[0] <= given[1])
    except (TypeError, LookupError, ValueError, RuntimeError):
        return False


def _columns(classes: Classes) -> tuple[Mapping[Any, int | None], int]:
    if isinstance(classes, Mapping):
        numbers = [each for each in classes.values() if each is not None]
        if all(type(each) is int and each >= 0 for each in numbers):
            return classes, max(numbers, default=0) + 1
    elif not isinstance(classes, str | int | set) and len(set(classes)) == len(classes):
        return {label: at for at, label in enumerate(classes)}, max(len(classes), 1)
    raise ConfigError(
        "classes is a list of different labels, or a mapping from label to a column's number, but "
        f"got {classes!r:.200}."
    )
