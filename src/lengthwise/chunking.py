"""`chunked`: any length through a module in bounded memory."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby, islice
from numbers import Integral
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from lengthwise.auditing.layout import EXACT, difference
from lengthwise.errors import ConfigError, LengthError
from lengthwise.padded import PaddedData
from lengthwise.padded.data import require_padded
from lengthwise.probing.conventions import Stage
from lengthwise.probing.determinism import FixedDraws
from lengthwise.probing.reachable import modules_within
from lengthwise.probing.threads import in_sandbox
from lengthwise.tracking import Chain
from lengthwise.tracking.formula import Clamp
from lengthwise.tracking.frames import Frames
from lengthwise.tracking.stage_map import StageMap

# A call takes as many chunks as make this many input values, within these limits.
_VALUES_A_CALL = 2**19
_FEWEST_CHUNKS, _MOST_CHUNKS = 2, 16
_EXAMPLE_STEPS = 2**10
# In input values: two minutes of audio.
_FURTHEST_PROBE = 2**21
# The share of a quantiser's codes that may differ: rounding can move a value across a border.
_MOST_OTHER_CODES = 0.02


class _Chunk(NamedTuple):
    """`width` steps of a row from `start`, whose frames begin at `offset` in the whole.

    It supplies the frames of the whole from `first` up to `end`.
    """

    row: int
    start: int
    width: int
    offset: int
    first: int
    end: int


@dataclass(frozen=True)
class _Tiling:
    """How to cut for one module: each frame has `left` and `right` steps around its own start."""

    frames: Frames
    left: int
    right: int
    doubt: str = ""

    def chunks(self, row: int, count: int, size: int) -> list[_Chunk]:
        """Chunks of equal width, so that none is padded. The last overlaps more."""
        period, hop, formula = self.frames.period, self.frames.hop, self.frames.formula
        width = max(size - period + 1, self.left + self.right + period)
        # Keep the whole's remainder, so that padding up to a multiple adds the same to a chunk.
        width = min(width + (count - width) % period, count)
        stride = max((width - self.left - self.right) // period, 1) * period
        starts = [*range(0, count - width, stride), count - width]
        # torchaudio's resampling rounds the count of a very long input in float32.
        total = min(formula.at(count), int(starts[-1] / hop) + formula.at(width))
        ends = [math.ceil(Fraction(start + stride + self.left) / hop) for start in starts[:-1]]
        edges = [0, *(min(end, total) for end in ends), total]
        return [
            _Chunk(row, start, width, int(start / hop), first, end)
            for start, first, end in zip(starts, edges, edges[1:], strict=False)
        ]


class Chunked(nn.Module):
    """Runs a module on overlapping chunks. See `chunked`."""

    ignores_padding = True

    def __init__(self, module: nn.Module | Stage, size: int, overlap: int | None) -> None:
        super().__init__()
        self.chain, self.size, self.overlap = Chain(module), size, overlap
        self.training = any(each.training for each in modules_within(module))
        self._tilings = _Tilings()

    def forward(self, padded: PaddedData) -> PaddedData:
        """The module's main output for each utterance, with exact counts."""
        padded = require_padded(padded, "A chunked module")
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(padded)
        # The example is copied and probed at its own length, so it has to be short.
        start = padded.data[:1].narrow(padded.time_dim, 0, min(padded.width, _EXAMPLE_STEPS))
        found = self.chain._link("0").length_map(PaddedData(start, [1.0], padded.time_dim))
        found.require_map()
        found.check_minimum(padded.host_counts.numpy(), padded.ids)
        _refuse_truncation(found, padded)
        if found not in self._tilings:
            self._tilings[found] = self._tiling(found, padded)
        tiling, counts = self._tilings[found], padded.host_counts.tolist()
        plan = [tiling.chunks(row, count, self.size) for row, count in enumerate(counts)]
        if tiling.doubt and any(len(row) > 1 for row in plan) and not in_sandbox():
            warnings.warn(
                f"In chunks, the values of {found.name} are approximate: {tiling.doubt}. Counts "
                "and times are exact.",
                stacklevel=2,
            )
        return _run_in_chunks(self.chain, padded, plan)._with_grid(padded, found.placement)

    def _tiling(self, found: StageMap, padded: PaddedData) -> _Tiling:
        frames = found.frames
        # A window may be wider than the steps that it weighs, and a frame needs all of it.
        margin = found.min_length + math.ceil(frames.hop) + frames.period
        field = frames.field
        doubt = field.cause
        if field.first and field.last:
            ahead = field.last.ahead_at_start
            if math.isfinite(ahead):
                left, right = max(field.first.behind, 0), max(int(ahead), 0) + math.ceil(frames.hop)
                tiling = _Tiling(frames, left + margin, right + margin)
                if self._equals_the_whole(found, tiling, padded):
                    return tiling
            doubt = "its values depend on the place in the input, on its length or on its far end"
        if self.overlap is None:
            raise ConfigError(
                f"Chunks of {found.name} cannot equal the whole: {doubt}. For an approximate "
                "result give chunked an overlap, in input steps, such as a fifth of the size."
                + " Or did you mean to call eval() first?"
                * self.chain[0].training
            )
        # A causal module has no use for what follows.
        ahead = self.overlap // 2 if field.last is None or not field.cause else field.last.ahead
        right = min(max(ahead, 0), self.overlap // 2)
        return _Tiling(frames, self.overlap - right, max(right, margin), doubt)

    def _equals_the_whole(self, found: StageMap, tiling: _Tiling, like: PaddedData) -> bool:
        """Try it, since spans do not show a positional encoding or a division by the length."""
        period, reach = tiling.frames.period, tiling.left + tiling.right
        size = -(-2 * reach // period) * period
        # Strides a period apart share no longer period, and the lengths leave other remainders.
        trials = (size, 3 * size + 1), (size + period, 3 * size + 2 * period - 1)
        return all(self._passes_trial(found, tiling, like, *each) for each in trials)

    def _passes_trial(
        self, found: StageMap, tiling: _Tiling, like: PaddedData, size: int, count: int
    ) -> bool:
        prober = found.search.prober
        with found.probing(), torch.autocast(like.data.device.type, enabled=False):
            noise = prober.noise(count)
            data = noise.data if isinstance(noise, PaddedData) else noise
            one = PaddedData(data[:1], [1.0], like.time_dim)
            plan = [tiling.chunks(0, count, size)]
            whole = prober.call(lambda: self.chain(one), FixedDraws())
            parts = prober.call(lambda: _run_in_chunks(self.chain, one, plan), FixedDraws())
        if parts.data.shape != whole.data.shape:
            return False
        tolerance = EXACT if whole.data.element_size() > 2 else 1 / 16
        gap = difference(parts.data, whole.data, tolerance, None)
        is_code = not (whole.data.is_floating_point() or whole.data.is_complex())
        return gap is None or (is_code and gap.share <= _MOST_OTHER_CODES)

    def extra_repr(self) -> str:
        return f"size={self.size}, overlap={self.overlap}"


def _refuse_truncation(found: StageMap, padded: PaddedData) -> None:
    """Refuse a module that cuts long inputs short, which no chunk is long enough to show."""
    count = min(padded.width, _FURTHEST_PROBE // found.search.prober.step_size)
    with suppress(LengthError):  # A module that takes no such length is a reason to chunk.
        found.predict(np.array([max(count, found.min_length)]))
    if any(isinstance(step, Clamp) and step.most for step in found.frames.formula.steps):
        raise LengthError(
            f"{found.name} cuts a long input short ({found}), so chunks cannot make up its result. "
            "Take the truncation out."
        )


class _Tilings(WeakKeyDictionary):  # type: ignore[type-arg]
    """The tiling for each length map. A copy starts empty, as they refer to the original."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Tilings, ()

    def __deepcopy__(self, memo: object) -> "_Tilings":
        return _Tilings()


def _calls(plan: list[list[_Chunk]], step_size: int) -> Iterator[list[_Chunk]]:
    chunks = sorted((chunk for row in plan for chunk in row), key=lambda chunk: chunk.width)
    for width, alike in groupby(chunks, lambda chunk: chunk.width):
        most = min(max(_VALUES_A_CALL // max(width * step_size, 1), _FEWEST_CHUNKS), _MOST_CHUNKS)
        while call := list(islice(alike, most)):
            yield call


def _run_in_chunks(
    run: Callable[[PaddedData], PaddedData], padded: PaddedData, plan: list[list[_Chunk]]
) -> PaddedData:
    rows, axis = padded.unpad(), padded.time_dim - 1
    counts = [row[-1].end for row in plan]
    whole: Tensor | None = None
    for call in _calls(plan, padded.data[0].numel() // padded.width):
        data = torch.stack([rows[each.row].narrow(axis, each.start, each.width) for each in call])
        result = run(PaddedData.from_counts(data, [call[0].width] * len(call), axis + 1))
        time_dim = result.time_dim
        if whole is None:
            shape = [len(rows), *result.data.shape[1:]]
            shape[time_dim] = max(counts)
            whole = result.data.new_zeros(shape)
        for each, frames in zip(call, result.unpad(), strict=True):
            kept = frames.narrow(time_dim - 1, each.first - each.offset, each.end - each.first)
            whole[each.row].narrow(time_dim - 1, each.first, each.end - each.first).copy_(kept)
    assert whole is not None
    return padded.with_data(whole, counts=counts, time_dim=time_dim)


def chunked(module: nn.Module | Stage, size: int, overlap: int | None = None) -> nn.Module:
    """Make a module run on inputs of any length in bounded memory, a few chunks at a time.

    The result takes and returns `PaddedData`, with exact counts and times, and shares the module's
    parameters. Where each frame depends on a bounded span of the input, it equals the module on
    each whole utterance. Memory is bounded only without gradients.

    >>> conv = nn.Conv1d(1, 4, 400, stride=160)
    >>> chunked(conv, 16000)(PaddedData(torch.randn(1, 1, 160000), [1.0], time_dim=2)).counts
    tensor([998])

    Args:
        module: What a `Chain` takes as a stage.
        size: About how many input steps a chunk has, the overlap included.
        overlap: How many input steps neighbouring chunks share. It is used, and needed, only where
            attention, recurrence or a norm over time makes the span unbounded. The values are then
            approximate, and a warning names the layer.

    Returns:
        A module from `PaddedData` to `PaddedData`, with exact counts.

    Raises:
        ConfigError: If `size` or `overlap` is out of range; at the first call, if an overlap is
            needed and none was given.
        LengthError: At a call, if the module has no length map or cuts long inputs short.
    """
    for name, value, least in (("size", size, 1), ("overlap", overlap or 0, 0)):
        if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
            raise ConfigError(
                f"chunked takes {name} as a count of input steps, such as seconds times the sample "
                f"rate, but got {value!r}."
            )
    if overlap is not None and overlap >= size:
        raise ConfigError(f"overlap={overlap} is part of size={size}, so it has to be smaller.")
    return Chunked(module, int(size), None if overlap is None else int(overlap))
