"""What the arguments of one operation say about where its first output step lies."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from lengthwise.probing.nested import is_dense
from lengthwise.torch_private import is_view

JOINS = ("cat", "concat", "concatenate")
_CUTS = ("__getitem__", "narrow", "split", "split_with_sizes", "chunk", "tensor_split")


class Geometry(NamedTuple):
    """One result of an operation, or one of the pieces that it joins.

    Attributes:
        starts: For each axis of the input, the place there of the output's first step. A flip has
            1 for the axes that it turns round.
        strides: Those that its arguments state, on any axis.
    """

    kind: Literal["window", "pad", "cut", "flip"]
    before: tuple[int, ...]
    after: tuple[int, ...]
    starts: tuple[float, ...]
    strides: tuple[int, ...] = ()


def geometries(name: str, args: Any, kwargs: Any, result: Any) -> Iterator[Geometry]:
    """Those of a convolution, pool, transform, pad, concatenation, slice or flip."""
    if args and name in JOINS:
        yield from _pieces(args[0], tuple(result.shape))
    if not args or not is_dense(data := args[0]):
        return
    results = result if isinstance(result, tuple | list) else [result]
    if name in _CUTS:
        index = args[1] if name == "__getitem__" else ()
        slices = index if isinstance(index, tuple) else [index]
        steps = tuple(int(each.step or 1) for each in slices if isinstance(each, slice))
        for each in results:
            if is_view(each):
                yield Geometry("cut", tuple(data.shape), tuple(each.shape), _cut(data, each), steps)
    elif name in ("pad", "constant_pad_nd"):
        lefts = [-int(each) for each in (args[1] if len(args) > 1 else kwargs["pad"])[::2]]
        padded = (*[0] * (data.ndim - len(lefts)), *reversed(lefts))
        yield Geometry("pad", tuple(data.shape), tuple(result.shape), padded)
    elif name == "flip":
        given = [*args[1:], *kwargs.values()]
        axes = {axis % data.ndim for axis in (given if isinstance(given[0], int) else given[0])}
        flags = tuple(axis in axes for axis in range(data.ndim))
        yield Geometry("flip", tuple(data.shape), tuple(data.shape), flags)
    elif window := _window(name, args, kwargs):
        starts = (*[0.0] * (data.ndim - len(window[0])), *window[0])
        strides = tuple(map(int, window[1]))
        yield Geometry("window", tuple(data.shape), tuple(results[0].shape), starts, strides)


def _pieces(pieces: Sequence[Tensor], whole: tuple[int, ...]) -> Iterator[Geometry]:
    """To each piece, the others are padding."""
    starts = [0] * len(whole)
    for shape in (tuple(piece.shape) for piece in pieces):
        yield Geometry("pad", shape, whole, tuple(starts))
        if len(shape) == len(whole):
            starts = [at - n * (n < all_) for at, n, all_ in zip(starts, shape, whole, strict=True)]


def _cut(whole: Tensor, part: Tensor) -> tuple[float, ...]:
    left, starts = int(part.storage_offset() - whole.storage_offset()), [0] * whole.ndim
    for axis in sorted(range(whole.ndim), key=whole.stride, reverse=True):
        if whole.shape[axis] > 1 and whole.stride(axis):
            starts[axis], left = divmod(left, whole.stride(axis))
    return tuple(starts)


def _window(name: str, args: Any, kwargs: Any) -> tuple[list[float], Sequence[int]] | None:
    """The centre of the first window on each of the last axes, and the strides."""

    def given(position: int, key: str, default: Any) -> Any:
        return args[position] if len(args) > position else kwargs.get(key, default)

    def each(position: int, key: str, default: int) -> Sequence[int]:
        value = given(position, key, default)
        values = [default] if isinstance(value, str) else value
        values = list(values) if isinstance(values, tuple | list) else [values]
        return values * (rank // len(values))

    if name == "stft":
        size = given(1, "n_fft", 0)
        centre = 0 if given(5, "center", True) else size // 2
        return [centre], [given(2, "hop_length", None) or size // 4]
    family, _, suffix = name.removesuffix("_with_indices").rpartition("d")
    family, digit = family[:-1], family[-1:]
    if suffix or not digit.isdigit():
        return None
    rank, ones = int(digit), [1] * int(digit)
    if family in ("conv", "conv_transpose"):
        kernel, padding = given(1, "weight", None).shape[2:], each(4, "padding", 0)
        dilation = each(5 if family == "conv" else 7, "dilation", 1)
    elif family in ("max_pool", "avg_pool"):
        kernel, padding = each(1, "kernel_size", 1), each(3, "padding", 0)
        dilation = each(4, "dilation", 1) if family == "max_pool" else ones
    elif family == "lp_pool":
        kernel, padding, dilation = each(2, "kernel_size", 1), [0] * rank, ones
    else:
        return None
    centres = [d * (k - 1) / 2 - p for k, p, d in zip(kernel, padding, dilation, strict=True)]
    if family == "conv_transpose":
        strides = each(3, "stride", 1)
        return [-centre / stride for centre, stride in zip(centres, strides, strict=True)], ones
    position = 2 if family in ("max_pool", "avg_pool") else 3
    if given(position, "stride", None):
        return centres, each(position, "stride", 1)
    return centres, ones if family == "conv" else kernel
