"""A batch as a worker sends it: NumPy arrays, which the main process turns into a `PaddedBatch`."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from lengthwise.compat import to_fairseq
from lengthwise.data.loading.buffers import allocate
from lengthwise.data.loading.timing import Timing
from lengthwise.errors import ConfigError, LengthwiseError
from lengthwise.padded import PaddedBatch, PaddedData
from lengthwise.padded.clock import Clock
from lengthwise.torch_private import pinned

_NUMBERS = (int, float, np.number, np.bool_)


class PaddedArray(NamedTuple):
    """A padded field and its counts."""

    data: Any
    counts: np.ndarray


@dataclass(eq=False)
class WorkerBatch:
    """Collated fields, or the error that stood in their way.

    An error travels as a value, as the loader would bury its message in a worker's traceback.
    """

    fields: dict[str, Any] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)
    resized: Collection[int] = ()
    recordings: list[str] = field(default_factory=list)
    channels: list[int | None] = field(default_factory=list)
    timings: dict[str, Timing] = field(default_factory=dict)
    skipped: list[tuple[str, str]] = field(default_factory=list)
    # Symbols outside the vocabulary that transforms brought into the text.
    unknown: Counter[str] = field(default_factory=Counter)
    is_filler: bool = False
    is_over_budget: bool = False
    fairseq_ids: dict[str, int] | None = None
    error: LengthwiseError | None = None

    @cached_property
    def batch(self) -> Any:
        ids = self.fields["id"]
        # Lightning calls the batch size ambiguous if a list follows a tensor.
        fields: dict[str, Any] = {
            key: value for key, value in self.fields.items() if isinstance(value, list)
        }
        for key, value in self.fields.items():
            if isinstance(value, PaddedArray):
                data, counts = (
                    torch.from_numpy(np.asarray(value.data)),
                    torch.from_numpy(value.counts),
                )
                fields[key] = PaddedData.from_counts(data, counts, ids=ids)
                if key in self.timings:
                    fields[key]._clock = Clock(fields[key]._counts, self.timings[key])
            elif key not in fields:
                fields[key] = torch.as_tensor(value)
        batch = PaddedBatch.from_fields(fields, self.is_filler)
        if "recording" not in batch:  # No field, or code that unpacks a batch would break.
            batch.recording = self.recordings
        batch._recordings, batch._channels = self.recordings, self.channels
        if self.fairseq_ids is None:
            return batch
        return to_fairseq(batch, ids=self.rows, **self.fairseq_ids)

    def pin_memory(self) -> "WorkerBatch":
        if self.error is None:
            self.batch = pinned(self.batch)
        return self


def pad_arrays(key: str, arrays: Sequence[np.ndarray], width: int) -> PaddedArray:
    """Pad arrays with zeros on their first axis, to at least `width`."""
    if others := {array.shape for array in arrays if array.shape[1:] != arrays[0].shape[1:]}:
        raise ConfigError(
            f"The field {key!r} is padded on its first axis only, but has the shapes "
            f"{arrays[0].shape} and {others.pop()} in one batch. Put time first."
        )
    counts = np.fromiter(map(len, arrays), np.int64, len(arrays))
    # np.array([]) is float, and must not promote the others.
    dtype = np.result_type(*({array.dtype for array in arrays if len(array)} or {arrays[0].dtype}))
    data = allocate((len(arrays), max(int(counts.max()), width), *arrays[0].shape[1:]), dtype)
    for row, array in zip(np.asarray(data), arrays, strict=True):
        row[: len(array)] = array
        row[len(array) :] = 0
    return PaddedArray(data, counts)


def stack_numbers(values: list[Any]) -> Any:
    """An array if every value is a number, else the list as it is."""
    if not isinstance(values[0], _NUMBERS) or not all(isinstance(x, _NUMBERS) for x in values):
        return values
    array = np.array(values)
    if array.dtype.kind not in "bif":
        return values
    # Apple's GPUs refuse float64, and a batch is moved to the device whole.
    if array.dtype == np.float64 and torch.backends.mps.is_built():
        return array.astype(np.float32)
    return array
