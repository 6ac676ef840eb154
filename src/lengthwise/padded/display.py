"""A batch in a notebook: each utterance drawn up to its end, with its text and a player."""

import base64
import io
import math
import struct
import wave
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lengthwise.errors import LengthwiseError
from lengthwise.markup import MOST_COLUMNS, MOST_ROWS, as_text, counted, note, table
from lengthwise.padded.data import PaddedData

_WIDTH, _HEIGHT = 300, 48  # of a drawing, in pixels
_MOST_DRAWN_FIELDS = 4
_MOST_CHANNELS = 4  # with more values than this at each step, a field is drawn as an image
_MOST_LISTED = 6
# The sound is stored in the notebook, so all players together get this many samples: 2 MB.
_MOST_SAMPLES = 750_000
# Browsers play these rates. Anything slower is a series of frames, such as a pitch track.
_LOWEST_RATE, _HIGHEST_RATE = 3000, 384_000


def batch_html(fields: Mapping[str, Any], size: int, is_filler: bool) -> str:
    """A table of the first examples, with the id, the drawings and the text at its left."""
    shown = min(size, MOST_ROWS)
    drawn = [name for name, value in fields.items() if _is_signal(value)][:_MOST_DRAWN_FIELDS]
    names = [name for name in dict.fromkeys(["id", *drawn, "text", *fields]) if name in fields]
    rates = {name: _sample_rates(fields[name], shown) for name in drawn}
    players = sum(rate is not None for each in rates.values() for rate in each)
    samples_each = _MOST_SAMPLES // max(players, 1)

    def cell(name: str, row: int) -> str:
        if name in drawn:
            return _signal(fields[name], row, rates[name][row], samples_each)
        return _value(fields[name], row)

    rows = [[cell(name, row) for name in names[:MOST_COLUMNS]] for row in range(shown)]
    heading = f"<b>PaddedBatch</b> of {counted(size, 'example')}"
    if is_filler:
        heading += ": a filler, which must get weight zero"
    return table(heading, names, rows, size)


def _is_signal(value: Any) -> bool:
    if not isinstance(value, PaddedData) or value.data.is_meta:
        return False
    # Other integers are token ids or labels.
    data = value.data
    return data.is_floating_point() or data.is_complex() or data.dtype == torch.int16


def _steps(padded: PaddedData, row: int) -> Tensor:
    """One utterance without its padding, as time × everything else."""
    count = int(padded.host_counts[row])
    return padded.data[row].detach().movedim(padded.time_dim - 1, 0)[:count]


def _sample_rates(padded: PaddedData, rows: int) -> list[float | None]:
    """The sample rate of each of the first rows, or None where it is not known to be audio."""
    channels = math.prod(padded.data.shape[1:]) // max(padded.width, 1)
    if padded.data.is_complex() or not 0 < channels <= _MOST_CHANNELS:
        return [None] * rows
    # A clock counts in the recording's time, so playing by it would undo a change of speed.
    clock = padded._clock
    stated = getattr(clock.move, "sample_rate", None)
    if stated and clock.counts is not None and torch.equal(clock.counts, padded.host_counts):
        rates = [stated] * rows
    else:
        try:
            rates = (1 / padded._grid()[1][:rows]).tolist()
        except LengthwiseError:
            return [None] * rows
    return [rate if _LOWEST_RATE <= rate <= _HIGHEST_RATE else None for rate in rates]


def _value(field: Any, row: int) -> str:
    """What a field that is not drawn holds for one example."""
    if isinstance(field, PaddedData):
        count = f"{int(field.host_counts[row]):,} of {counted(field.width, 'step')}"
        return _listed(_steps(field, row)) + note(count)
    has_rows = isinstance(field, Sequence) and not isinstance(field, str)
    has_rows |= isinstance(field, Tensor | np.ndarray) and field.ndim > 0
    value = field[row] if has_rows and row < len(field) else field
    if isinstance(value, Tensor):
        return _listed(value)
    return as_text(value.item() if isinstance(value, np.generic) else value)


def _listed(tensor: Tensor) -> str:
    if tensor.ndim > 1 or tensor.is_meta:
        return as_text(f"{tensor.dtype} {tuple(tensor.shape)}")
    first = tensor.reshape(-1)[:_MOST_LISTED].tolist()
    words = [f"{each:.6g}" if isinstance(each, float) else str(each) for each in first]
    return as_text(" ".join(words) + " …" * (tensor.numel() > _MOST_LISTED))


def _signal(padded: PaddedData, row: int, rate: float | None, most_samples: int) -> str:
    """The drawing of one utterance, its count, and a player if the rate is known."""
    steps = _steps(padded, row).cpu()
    steps = steps.reshape(len(steps), math.prod(steps.shape[1:]))
    count, channels = steps.shape
    end = _WIDTH * count / max(padded.width, 1)
    facts, picture = [f"{count:,} of {counted(padded.width, 'step')}"], ""
    if channels != 1:
        facts[0] += f" × {channels:,}"
    if steps.numel():
        low, high, not_finite = _extremes(steps, min(math.ceil(end), count))
        picture = _outline(low, high, end) if channels <= _MOST_CHANNELS else _image(high, end)
        if not_finite:
            facts.append(f"<b>{not_finite:,} not finite</b>")
    player = ""
    if rate is not None and count:
        facts.append(f"{count / rate:.2f} s at {rate:,.0f} Hz")
        if count > most_samples:
            facts.append(f"plays the first {most_samples / rate:.1f} s")
        player = _player(steps[:most_samples], rate)
    return (
        f'<svg width="{_WIDTH + 2}" height="{_HEIGHT}" style="display:block;max-width:none">'
        f'<rect x="{end:.1f}" width="{_WIDTH - end:.1f}" height="{_HEIGHT}" fill="#8884">'
        f"<title>padding</title></rect>{picture}"
        f'<path d="M{end + 1:.1f} 0v{_HEIGHT}" stroke="#d55e00" stroke-width="2"/></svg>'
        f"{note(', '.join(facts))}{player}"
    )


def _as_floats(steps: Tensor) -> np.ndarray:
    floats = (steps.abs() if steps.is_complex() else steps).float().numpy()
    return floats / 32768 if steps.dtype == torch.int16 else floats


def _extremes(steps: Tensor, columns: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The lowest and highest values under each column of pixels, and how many are not finite."""
    low, high = np.empty((2, columns, steps.shape[1]))
    not_finite = 0
    # A piece at a time, so that an hour of audio is never copied whole.
    for column, piece in enumerate(map(_as_floats, steps.tensor_split(columns))):
        is_finite = np.isfinite(piece)
        not_finite += piece.size - int(is_finite.sum())
        low[column] = piece.min(0, initial=np.inf, where=is_finite)
        high[column] = piece.max(0, initial=-np.inf, where=is_finite)
    low[np.isinf(low)] = high[np.isinf(high)] = np.nan
    return low, high, not_finite


def _outline(low: np.ndarray, high: np.ndarray, end: float) -> str:
    """A waveform for each channel, one below the other, scaled to the utterance's peak."""
    low, high = np.nan_to_num(low), np.nan_to_num(high)
    half = _HEIGHT / low.shape[1] / 2
    scale = (half - 1) / (max(-low.min(), high.max()) or 1)
    places = (np.arange(len(low)) + 0.5) * end / len(low)
    shapes = []
    for channel in range(low.shape[1]):
        heights = (2 * channel + 1) * half - scale * np.r_[high[:, channel], low[::-1, channel]]
        pairs = zip(np.r_[places, places[::-1]], heights, strict=True)
        points = " ".join(f"{x:.0f},{y:.0f}" for x, y in pairs)
        shapes.append(f'<polygon points="{points}" fill="#3b8bc4" stroke="#3b8bc4"/>')
    return "".join(shapes)


def _image(values: np.ndarray, end: float) -> str:
    """Features in grey, with the first at the bottom and the largest value darkest."""
    bands = np.linspace(0, values.shape[1], min(values.shape[1], _HEIGHT), endpoint=False)
    values = np.fmax.reduceat(values, bands.astype(int), axis=1).T[::-1]
    values = np.nan_to_num(values - np.fmin.reduce(values, axis=None))
    pixels = (255 - 255 * values / (values.max() or 1)).astype(np.uint8)
    return (
        f'<image width="{end:.1f}" height="{_HEIGHT}" preserveAspectRatio="none" '
        f'href="{_data_url("image/png", _png(pixels))}"/>'
    )


def _png(pixels: np.ndarray) -> bytes:
    """An 8-bit grey image. Each line starts with a zero, which says that it has no filter."""
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 8, 0, 0, 0, 0)
    lines = zlib.compress(np.pad(pixels, ((0, 0), (1, 0))).tobytes())
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + lines, b"IEND")
    )


def _player(steps: Tensor, rate: float) -> str:
    """The mean of the channels at its own level, turned down only if it would clip."""
    samples = np.nan_to_num(_as_floats(steps), posinf=0, neginf=0).mean(1, dtype=np.float64)
    samples = samples / max(np.abs(samples).max(), 1)
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, round(rate), len(samples), "NONE", ""))
        file.writeframes((samples * 32768).round().clip(max=32767).astype(np.int16).tobytes())
    source = _data_url("audio/wav", content.getvalue())
    return f'<audio controls src="{source}" style="width:{_WIDTH}px;height:28px"></audio>'


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
