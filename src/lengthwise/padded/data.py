"""A padded tensor that knows its exact counts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import InitVar, dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lengthwise.errors import LengthError
from lengthwise.padded.clock import NO_CLOCK, Clock, Grid, StageGrid, as_seconds
from lengthwise.padded.conversions import Lengths, checked_counts, to_counts, to_relative
from lengthwise.torch_private import is_exporting, parse_to, pytree

_MOST_NAMED = 5


class _Identity:
    """Whose data it is. One object, or `torch.compile` would compile again for each new id."""

    def __init__(self, ids: Iterable[object] | None, is_filler: bool = False) -> None:
        if isinstance(ids, Tensor):
            ids = ids.tolist()
        self.ids = None if ids is None else [str(each) for each in ids]
        self.is_filler = is_filler

    # Ids are no part of a pytree's structure, or an exported program would take only one batch.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.is_filler == other.is_filler

    def __hash__(self) -> int:
        return hash(self.is_filler)


# Lightning's precision plugins cast the fields of a dataclass. `data` is the only field, so
# they reach the signal and nothing can reach the lengths.
@dataclass(init=False, repr=False, eq=False)
class PaddedData:
    """A batch-first tensor, padded on the right along `time_dim`, with its lengths.

    The constructor takes relative lengths; `from_counts` takes counts. It unpacks as
    `data, lengths`, the lengths being relative.

    >>> padded = PaddedData(torch.ones(2, 10), [1.0, 0.6])
    >>> padded.counts.tolist()
    [10, 6]

    Args:
        data: The tensor, with the batch on axis 0.
        lengths: Relative lengths: for each utterance, the share of the time axis that is real.
        time_dim: The time axis.
        ids: The utterances' ids, by which errors and reports name them.

    Attributes:
        data: The tensor, padding included.

    Raises:
        LengthError: If `lengths` are integers, lie outside 0 to 1, or are not one for each
            utterance.
    """

    data: Tensor
    if not TYPE_CHECKING:
        # Not fields, but `dataclasses.replace` hands these properties to the constructor.
        time_dim: InitVar[int]
        _replaced: InitVar[PaddedData]
    _clock = NO_CLOCK  # for pickles that are older than clocks

    def __init__(
        self,
        data: Tensor,
        lengths: Lengths | None = None,
        time_dim: int = 1,
        ids: Sequence[object] | None = None,
        *,
        _replaced: PaddedData | None = None,
    ) -> None:
        if _replaced is not None:
            if lengths is not None or ids is not None:
                raise TypeError("dataclasses.replace cannot change lengths or ids. Use with_data.")
            vars(self).update(vars(_replaced.with_data(data, time_dim=time_dim)))
            return
        if lengths is None:
            raise TypeError("PaddedData needs relative lengths; from_counts takes counts.")
        time_dim = _time_axis(data, time_dim)
        counts = to_counts(lengths, data.shape[time_dim]).cpu()
        self._fill(data, counts, time_dim, _Identity(ids), "relative lengths")

    @classmethod
    def from_counts(
        cls,
        data: Tensor,
        counts: Lengths,
        time_dim: int = 1,
        ids: Sequence[object] | None = None,
    ) -> PaddedData:
        """Build from counts.

        Args:
            data: The tensor, with the batch on axis 0.
            counts: The number of real steps of each utterance, as integers.
            time_dim: The time axis.
            ids: The utterances' ids.

        Returns:
            The padded data. It shares `data` and has a copy of the counts.

        Raises:
            LengthError: If `counts` are floats, exceed the time axis, or are not one for each
                utterance.
        """
        time_dim = _time_axis(data, time_dim)
        # A copy, so that a caller who goes on to update its counts in place spoils nothing.
        host = checked_counts(counts, data.shape[time_dim]).clone()
        padded = object.__new__(cls)
        padded._fill(data, host, time_dim, _Identity(ids), "counts")
        return padded

    def _fill(self, data: Tensor, counts: Tensor, time_dim: int, who: _Identity, kind: str) -> None:
        if counts.shape[0] != data.shape[0]:
            raise LengthError(
                f"Expected {kind} for {data.shape[0]} utterances, the first axis of data with "
                f"shape {tuple(data.shape)}, but got {counts.shape[0]}. The batch axis goes first."
            )
        if not torch.compiler.is_compiling() and who.ids and len(who.ids) != len(counts):
            raise LengthError(f"Expected {len(counts)} ids but got {len(who.ids)}.")
        self.data = data
        self._counts = counts
        self._time_dim = time_dim
        self._identity = who
        self._clock = NO_CLOCK

    @property
    def _replaced(self) -> PaddedData:
        return self

    @property
    def host_counts(self) -> Tensor:
        """A copy of the counts on the CPU: reading them never waits for an accelerator."""
        return self._counts.clone()

    @property
    def counts(self) -> Tensor:
        """A copy of the counts, as int64 on the device of `data`."""
        return self._counts.to(self.data.device, non_blocking=self.data.is_cuda, copy=True)

    @property
    def lengths(self) -> Tensor:
        """Relative lengths on the device of `data`: float32, or float64 above 2^23 steps."""
        relative = to_relative(self._counts, self.width)
        return relative.to(self.data.device, non_blocking=self.data.is_cuda)

    @property
    def time_dim(self) -> int:
        """The axis of `data` that is time, as a positive number."""
        return self._time_dim

    @property
    def width(self) -> int:
        """The padded size of the time axis."""
        return self.data.shape[self._time_dim]

    @property
    def ids(self) -> list[str] | None:
        """The utterances' ids, where they are known."""
        return self._identity.ids

    @property
    def is_filler(self) -> bool:
        """Whether this comes from a stand-in batch, which must weigh nothing in any result."""
        return self._identity.is_filler

    def _as_filler(self, is_filler: bool) -> PaddedData:
        if is_filler == self.is_filler:
            return self
        padded = self.with_data(self.data)
        padded._identity = _Identity(self.ids, is_filler)
        return padded

    def mask(self, broadcast: bool = False) -> Tensor:
        """Say which steps are real.

        Args:
            broadcast: Give the mask as many axes as `data`, so that the two line up.

        Returns:
            A boolean tensor, batch × time, that is true where a step is real.
        """
        mask = torch.arange(self.width, device=self.data.device) < self.counts[:, None]
        if not broadcast:
            return mask
        shape = [1] * self.data.ndim
        shape[0], shape[self._time_dim] = mask.shape
        return mask.view(shape)

    def times(self) -> Tensor:
        """Batch × time, float64: the centre of each step, in seconds of its recording.

        Sample `i` of a file is at `i / rate`. The padding continues each row's even steps. The
        result is on the device of `data`, or on the CPU where that has no float64.

        >>> PaddedData(torch.ones(1, 3), [1.0]).with_clock(100, start=2).times().tolist()
        [[2.0, 2.01, 2.02]]

        Raises:
            LengthError: If the data has no clock, or a stage moved its steps in an unknown way.
        """
        start, step = self._grid()
        times = start[:, None] + step[:, None] * torch.arange(self.width, device="cpu")
        return times if self.data.is_mps else times.to(self.data.device)

    def _grid(self) -> tuple[Tensor, Tensor]:
        """Each utterance's start and step in seconds, on the CPU."""
        read = self._clock.read  # It may run probes, which the compiler cannot follow.
        return (torch.compiler.disable(read) if torch.compiler.is_compiling() else read)(
            self._counts
        )

    def with_clock(
        self, rate: float | Sequence[float] | Tensor, start: float | Sequence[float] | Tensor = 0.0
    ) -> PaddedData:
        """Say where the steps lie in time. A `SpeechDataModule` does that for its batches.

        Args:
            rate: Steps a second: a number, or one for each utterance.
            start: The second of the first step, likewise.

        Returns:
            The same utterances, with `times()`.

        Raises:
            LengthError: If a rate is not above 0, or a value is not finite.
        """
        rates, starts = as_seconds(rate).clone(), as_seconds(start).clone()
        if not {rates.shape, starts.shape} <= {(), self._counts.shape} or not (
            torch.compiler.is_compiling()
            or ((rates > 0).all() and (rates + starts).isfinite().all())
        ):
            raise LengthError(
                f"with_clock takes a rate above 0 and a start, each a number or one for each of "
                f"{len(self._counts)} utterances, but got {rate!r:.80} and {start!r:.80}."
            )
        padded = self.with_data(self.data)
        padded._clock = Clock(self._counts, (starts, 1 / rates))
        return padded

    def _with_grid(
        self, given: PaddedData, move: Grid | StageGrid | str, own: bool = False
    ) -> PaddedData:
        """Note where a stage put this, its fresh result, in steps of what it was `given`."""
        if torch.compiler.is_compiling() or given._clock is not NO_CLOCK:
            earlier = given._clock, given._counts
            self._clock = Clock(self._counts, move, earlier, self._clock if own else None)
        return self

    def unpad(self) -> list[Tensor]:
        """Each utterance without its padding or the batch axis, as a view of `data`."""
        return [
            row.narrow(self._time_dim - 1, 0, count)
            for row, count in zip(self.data, self._counts.tolist(), strict=True)
        ]

    def cleared(self, value: float = 0) -> PaddedData:
        """Overwrite the padding, whatever it held: NaN too.

        Args:
            value: What the padding holds afterwards.

        Returns:
            The same utterances. The original is not changed.
        """
        if not torch.compiler.is_compiling() and all(
            count == self.width for count in self._counts.tolist()
        ):
            return self
        filler = torch.full((), value, dtype=self.data.dtype, device=self.data.device)
        return self.with_data(torch.where(self.mask(broadcast=True), self.data, filler))

    def with_data(
        self, data: Tensor, *, counts: Lengths | None = None, time_dim: int | None = None
    ) -> PaddedData:
        """The same utterances with other values, as after a layer.

        Args:
            data: The new tensor.
            counts: New counts, if the time axis changed its size.
            time_dim: The new time axis, if it moved.

        Returns:
            A `PaddedData` with the same ids.

        Raises:
            LengthError: If the time axis changed its size and no `counts` are given.
        """
        time_dim = _time_axis(data, self._time_dim if time_dim is None else time_dim)
        if counts is not None:
            host = checked_counts(counts, data.shape[time_dim]).clone()
        elif data.shape[time_dim] == self.width:
            host = self._counts
        else:
            raise LengthError(
                f"with_data keeps the counts, but axis {time_dim} went from {self.width} to "
                f"{data.shape[time_dim]} steps. Pass time_dim= if time moved; if it was resized, "
                "pass counts= or run the layer in a Chain, which finds them."
            )
        padded = object.__new__(PaddedData)
        padded._fill(data, host, time_dim, self._identity, "counts")
        padded._clock = self._clock
        return padded

    def to(self, *args: Any, **kwargs: Any) -> PaddedData:
        """Move or cast `data` as `Tensor.to` does. Token ids and lengths are never cast."""
        return self.with_data(move(self.data, *args, **kwargs))

    def pin_memory(self) -> PaddedData:
        """The same utterances in pinned memory."""
        return self.with_data(self.data.pin_memory())

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.data, self.lengths))

    def __getitem__(self, position: int) -> Tensor:
        return (self.data, self.lengths)[position]

    def __repr__(self) -> str:
        return (
            f"PaddedData(shape={tuple(self.data.shape)}, dtype={self.data.dtype}, "
            f"counts={self._counts.tolist()}, time_dim={self._time_dim})"
        )


def _flatten(padded: PaddedData) -> tuple[list[Any], tuple[int, _Identity, Clock]]:
    who, clock = padded._identity, padded._clock
    if is_exporting():  # The program would give every result the example's ids.
        who, clock = _Identity(None, who.is_filler), NO_CLOCK
    return [padded.data, padded._counts], (padded._time_dim, who, clock)


def _flatten_with_keys(padded: PaddedData) -> tuple[list[tuple[Any, Any]], Any]:
    leaves, context = _flatten(padded)
    return list(zip(map(pytree.GetAttrKey, ("data", "_counts")), leaves, strict=True)), context


def _unflatten(leaves: Iterable[Any], context: tuple[int, _Identity, Clock]) -> PaddedData:
    (data, counts), (time_dim, who, clock) = leaves, context
    padded = object.__new__(PaddedData)
    # torch also fills trees with shapes, None and traced tensors, which have no values to check.
    is_real = isinstance(data, Tensor) and type(counts) is Tensor and not counts.is_meta
    if is_real and not torch.compiler.is_compiling():
        if counts.is_floating_point():
            raise LengthError(
                f"A map over a PaddedData cast its counts to {counts.dtype}. Use its `to`, or "
                "leave integer tensors as they are."
            )
        counts = checked_counts(counts, data.shape[_time_axis(data, time_dim)])
        padded._fill(data, counts, time_dim, who, "counts")
    else:
        vars(padded).update(data=data, _counts=counts, _time_dim=time_dim, _identity=who)
    padded._clock = clock
    return padded


# The counts are a leaf, so that `torch.export` takes them as an input and not as a constant.
pytree.register_pytree_node(
    PaddedData,
    _flatten,
    _unflatten,
    flatten_with_keys_fn=_flatten_with_keys,
    serialized_type_name="lengthwise.PaddedData",
    to_dumpable_context=lambda context: [context[0], context[1].is_filler],
    from_dumpable_context=lambda stored: (stored[0], _Identity(None, stored[1]), NO_CLOCK),
)
# A saved program holds its example, and is loaded with `weights_only`.
torch.serialization.add_safe_globals([PaddedData, _Identity, Clock])


def move(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`Tensor.to`, except that only a cast between floating-point types is carried out."""
    copy = kwargs.pop("copy", False)
    device, dtype, non_blocking, layout = parse_to(*args, **kwargs)
    if dtype is not None and not (tensor.is_floating_point() and dtype.is_floating_point):
        dtype = tensor.dtype
    if device is not None and device.type == "cuda":
        # Lightning asks this of plain tensors only, and pinning gains nothing without it.
        non_blocking = non_blocking or (not torch.compiler.is_compiling() and tensor.is_pinned())
    elif device is not None and device.type == "mps":
        # There such a copy may read freed memory (pytorch#139550), and float64 is refused.
        non_blocking = False
        dtype = torch.float32 if (dtype or tensor.dtype) == torch.float64 else dtype
    return tensor.to(device, dtype, non_blocking, copy, memory_format=layout)


def name_utterances(positions: Iterable[int], ids: Sequence[str] | None = None) -> str:
    """Word a few batch positions for a message: `utterances 0 ('a') and 3 ('b')`."""
    names = [f"{item} ({ids[item]!r})" if ids else str(item) for item in positions]
    if len(names) == 1:
        return f"utterance {names[0]}"
    if len(names) > _MOST_NAMED:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED} more"]
    return f"utterances {', '.join(names[:-1])} and {names[-1]}"


def is_speechbrain_pair(value: object) -> bool:
    """Whether this is SpeechBrain's own `PaddedData`: a named tuple with relative lengths."""
    return isinstance(value, tuple) and getattr(value, "_fields", None) == ("data", "lengths")


def require_padded(value: Any, receiver: str) -> PaddedData:
    """Return `value` as a `PaddedData`, taking SpeechBrain's pair (relative lengths) too."""
    if isinstance(value, PaddedData):
        return value
    if is_speechbrain_pair(value):
        return PaddedData(*value)
    raise LengthError(
        f"{receiver} takes a PaddedData, but got {type(value).__name__}. Pass a padded field such "
        "as batch.wav, PaddedData(data, lengths) for relative lengths, or "
        "PaddedData.from_counts(data, counts) for counts."
    )


def _time_axis(data: Tensor, time_dim: int) -> int:
    if not isinstance(data, Tensor):
        raise LengthError(f"PaddedData holds a tensor, but got {type(data).__name__}.")
    axis = time_dim + data.ndim if time_dim < 0 else time_dim
    if not 1 <= axis < data.ndim:
        raise LengthError(
            f"time_dim={time_dim} is not a time axis of data with shape {tuple(data.shape)}: "
            "axis 0 is the batch, and time is one of the others."
        )
    return axis
