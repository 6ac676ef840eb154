"""The short-time Fourier transform and its inverse."""

from typing import Literal

import torch
from torch import Tensor

from lengthwise.errors import ConfigError, LengthError
from lengthwise.nn import inputs
from lengthwise.nn.functional import clear_, pad_edges
from lengthwise.nn.precision import Layer, building_tables, without_autocast
from lengthwise.padded.data import PaddedData, name_utterances, require_padded
from lengthwise.padded.tensors import at_least_float32, resized, time_at

Window = Literal["hann", "hamming", "blackman", "rectangular"]
PadMode = Literal["reflect", "constant", "replicate"]

_WINDOWS = {
    "hann": torch.hann_window,
    "hamming": torch.hamming_window,
    "blackman": torch.blackman_window,
    "rectangular": torch.ones,
}
# A sample whose squared windows add up to less than this is in no frame.
_LEAST_COVER = 1e-11


class Framing(Layer):
    """A window, a hop and the rule for the edges, shared by the layers that work on spectra."""

    window: Tensor

    def __init__(
        self,
        sample_rate: int,
        *,
        win_ms: float = 25.0,
        hop_ms: float = 10.0,
        n_fft: int | None = None,
        window: Window = "hann",
        center: bool = True,
        pad_mode: PadMode = "reflect",
    ) -> None:
        super().__init__()
        inputs.check_choice(self, "window", window, _WINDOWS)
        inputs.check_choice(self, "pad_mode", pad_mode, ("reflect", "constant", "replicate"))
        inputs.check_positive(self, sample_rate=sample_rate, win_ms=win_ms, hop_ms=hop_ms)
        size, self.hop = round(sample_rate * win_ms / 1000), round(sample_rate * hop_ms / 1000)
        check_frame(self, sample_rate, size, self.hop)
        self.n_fft = size if n_fft is None else n_fft
        if self.n_fft < size:
            raise ConfigError(
                f"n_fft={n_fft} is shorter than the window of {size} samples. Raise n_fft, or "
                "lower win_ms."
            )
        self.sample_rate, self.pad_mode = sample_rate, pad_mode
        self.n_bins = self.n_fft // 2 + 1
        self.margin = self.n_fft // 2 if center else 0
        spare = self.n_fft - size
        with building_tables():
            taper = _WINDOWS[window](size)  # type: ignore[operator]
        sides = (spare // 2, spare - spare // 2)
        self._register_constant("window", torch.nn.functional.pad(taper, sides))

    def _frame_counts(self, counts: Tensor) -> Tensor:
        """Counts of frames for these counts of samples."""
        return (counts + 2 * self.margin - self.n_fft) // self.hop + 1

    @property
    def _grid(self) -> tuple[int, int]:
        """The first frame's centre, where its window peaks, and the hop."""
        return self.n_fft // 2 - self.margin, self.hop

    def _cut(self, wav: PaddedData) -> Tensor:
        """A view of the frames, batch × … × frames × n_fft, of audio that has time last."""
        inputs.require_steps(self, wav, max(self.n_fft - 2 * self.margin, 1), "sample")
        samples = at_least_float32(wav.data)
        # No real frame reaches the padding, but NaN in a padded frame would spoil gradients.
        edges = (self.margin, self.margin, self.pad_mode)
        samples = pad_edges(samples, wav.host_counts, *edges, clear=samples.requires_grad)
        return samples.unfold(-1, self.n_fft, self.hop)

    def extra_repr(self) -> str:
        return f"sample_rate={self.sample_rate}, n_fft={self.n_fft}, hop={self.hop}"


class STFT(Framing):
    """Waveforms to complex spectra, batch × time × bins, as `torch.stft` gives each alone.

    Audio with channels gives batch × time × channels × bins. Half-precision audio gives complex64.

    Args:
        sample_rate: Samples a second.
        win_ms: Length of the window in milliseconds.
        hop_ms: Step between frames in milliseconds.
        n_fft: Size of the transform; by default the window's. There are `n_fft // 2 + 1` bins.
        window: The window's shape.
        center: Centre frame t on sample `t * hop`, padding each utterance at its own ends.
        pad_mode: What those ends are padded with; "constant" is zeros.
    """

    def forward(self, wav: PaddedData) -> PaddedData:
        """Compute the spectra.

        Args:
            wav: Floating-point data in any layout, with its counts.

        Returns:
            Complex spectra, with counts of frames.

        Raises:
            LengthError: If an utterance is too short for one frame.
        """
        wav = inputs.any_layout(self, wav)
        frames = self._cut(time_at(wav, wav.data.ndim - 1))
        spectra = torch.fft.rfft(frames * self.window.to(frames.dtype)).movedim(-2, 1)
        counts = self._frame_counts(wav.host_counts)
        return (
            wav.with_data(spectra, counts=counts, time_dim=1)._with_grid(wav, self._grid).cleared()
        )


class ISTFT(Framing):
    """Complex spectra back to waveforms, as `torch.istft` gives each alone.

    It takes the arguments of the `STFT` that made the spectra. Up to a hop of samples shares one
    frame count, so pass that layer's input as `like` to get its exact counts, layout and dtype.
    """

    def forward(self, spectra: PaddedData, like: PaddedData | None = None) -> PaddedData:
        """Compute the waveforms.

        Args:
            spectra: Complex spectra, batch × time × bins, with counts of frames.
            like: The audio that the spectra came from.

        Returns:
            Waveforms with counts of samples: those of `like`, or else the fewest that give these
            frames.

        Raises:
            LengthError: If the spectra are not complex or have other bins, or `like` would not give
                their counts.
        """
        spectra = self._checked(spectra)
        with without_autocast(spectra.data):
            samples = self._overlap_add(spectra)
        if like is None:
            extra = self.n_fft - self.hop - 2 * self.margin
            counts = (spectra.host_counts * self.hop + extra).clamp(min=0)
            width, time_dim = max(spectra.width * self.hop + extra, 0), 1
        else:
            like = self._matching(like, spectra)
            counts, width, time_dim = like.host_counts, like.width, like.time_dim
            samples = samples.to(like.data.dtype)
        samples = clear_(resized(samples, width, -1), counts, -1).movedim(-1, time_dim)
        wav = spectra.with_data(samples, counts=counts, time_dim=time_dim)
        return wav._with_grid(spectra, (-self._grid[0] / self.hop, 1 / self.hop))

    def _checked(self, spectra: PaddedData) -> PaddedData:
        given = require_padded(spectra, "ISTFT")
        spectra = time_at(given, 1)
        data = spectra.data
        if not data.is_complex() or data.ndim < 3 or data.shape[-1] != self.n_bins:
            raise LengthError(
                f"ISTFT takes complex spectra, batch × time × {self.n_bins} bins, but got "
                f"{data.dtype} of {inputs.describe(given)}. Give it the STFT's options, and a "
                "phase if these are magnitudes."
            )
        inputs.require_steps(self, spectra, 1, "frame")
        return spectra

    def _matching(self, like: PaddedData, spectra: PaddedData) -> PaddedData:
        like = require_padded(like, "ISTFT's like=")
        if torch.compiler.is_compiling():
            return like
        expected, found = self._frame_counts(like.host_counts), spectra.host_counts
        if len(expected) != len(found):
            problem = f"it holds {len(expected)} utterances and the spectra {len(found)}"
        elif wrong := (expected != found).nonzero().flatten().tolist():
            problem = (
                f"it would give {name_utterances(wrong[:1], spectra.ids)} "
                f"{int(expected[wrong[0]])} frames, not {int(found[wrong[0]])}"
            )
        else:
            return like
        raise LengthError(
            f"like= is not the audio that these spectra came from: {problem}. Pass the STFT's "
            "input, and give both layers the same options."
        )

    def _overlap_add(self, spectra: PaddedData) -> Tensor:
        """Batch × … × samples. Each utterance is divided by the cover of its own frames."""
        frames = torch.fft.irfft(spectra.cleared().data.movedim(1, -2), self.n_fft)
        window = self.window.to(frames.dtype)
        cover = self._add_up(spectra.mask()[..., None] * window.square())
        cover = cover.view(cover.shape[0], *[1] * (frames.ndim - 3), -1)
        gain = torch.where(cover > _LEAST_COVER, cover.reciprocal(), 0)
        return self._add_up(frames * window) * gain

    def _add_up(self, frames: Tensor) -> Tensor:
        # Cut into hops, the frames add up as a few shifted copies: far faster than `fold`.
        hops = -(-self.n_fft // self.hop)
        pieces = resized(frames, hops * self.hop, -1).unflatten(-1, (hops, self.hop))
        shifted = [
            torch.nn.functional.pad(piece, (0, 0, shift, hops - 1 - shift))
            for shift, piece in enumerate(pieces.unbind(-2))
        ]
        return sum(shifted[1:], shifted[0]).flatten(-2)[..., self.margin :]


def check_frame(layer: Layer, sample_rate: int, size: int, hop: int) -> None:
    if size < 2 or hop < 1:
        raise ConfigError(
            f"{type(layer).__name__} got a window of {size} samples and a hop of {hop} at "
            f"sample_rate={sample_rate}. The sample rate comes first, in hertz; win_ms and hop_ms "
            "are in milliseconds."
        )
