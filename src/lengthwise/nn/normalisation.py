"""Normalisation whose statistics come from real frames only."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lengthwise.errors import ConfigError
from lengthwise.nn import functional, inputs
from lengthwise.nn.functional import Moments
from lengthwise.nn.precision import Layer
from lengthwise.padded.data import PaddedData
from lengthwise.padded.tensors import at_least_float32


class UtteranceNorm(Layer):
    """Give each feature of each utterance, or each waveform, mean 0 and variance 1 over time.

    Silence and a single frame give zeros.

    Args:
        variance: Divide by the deviation too; otherwise only subtract the mean.
        eps: Added to the variance, which is the biased one.
    """

    def __init__(self, *, variance: bool = True, eps: float = 1e-5) -> None:
        super().__init__()
        inputs.check_positive(self, eps=eps)
        self.variance, self.eps = variance, eps

    def forward(self, features: PaddedData) -> PaddedData:
        """Normalise each utterance.

        Args:
            features: Floating-point data in any layout, with its counts.

        Returns:
            The same shape and counts, with zeros in the padding.

        Raises:
            LengthError: If the input is not a floating-point `PaddedData`.
        """
        padded = inputs.any_layout(self, features)
        x, mask, time = padded.data, padded.mask(broadcast=True), [padded.time_dim]
        if self.variance:
            return _with_values(padded, functional.standardise(x, mask, time, eps=self.eps))
        return _with_values(padded, x - functional.moments(x, mask, time).mean)

    def extra_repr(self) -> str:
        return f"variance={self.variance}, eps={self.eps}"


class GlobalNorm(Layer):
    """Normalise each feature by the mean and variance of the training corpus.

    In training mode each batch's real frames, on all ranks, join the statistics before they are
    applied. They are saved in checkpoints, take no gradient, and are fixed in eval mode.

    Args:
        input_size: Number of features.
        variance: Divide by the deviation too; otherwise only subtract the mean.
        max_frames: Stop learning once this many frames have been seen; by default never.
        mean: Known means, one for each feature; given with `std`, nothing is learnt.
        std: Known deviations.
        eps: Added to the variance.
    """

    frames: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self,
        input_size: int,
        *,
        variance: bool = True,
        max_frames: int | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        inputs.check_positive(self, input_size=input_size, eps=eps)
        inputs.check_range(self, 0, float("inf"), max_frames=max_frames or 0)
        if (mean is None) != (std is None):
            raise ConfigError("GlobalNorm takes both mean and std, or neither to learn them.")
        self.input_size, self.variance, self.eps = input_size, variance, eps
        self.max_frames = max_frames if mean is None else 0
        self.register_buffer("frames", torch.zeros((), dtype=torch.int64))
        self.register_buffer("running_mean", self._vector("mean", mean, 0))
        self.register_buffer("running_var", self._vector("std", std, 1).square())

    def _vector(self, name: str, given: Sequence[float] | None, default: float) -> Tensor:
        if given is None:
            return torch.full((self.input_size,), default, dtype=torch.float32)
        values = torch.as_tensor(given, dtype=torch.float32).clone()
        if values.shape != (self.input_size,) or not values.isfinite().all():
            raise ConfigError(
                f"GlobalNorm needs {self.input_size} finite numbers as {name}, one for each "
                f"feature, but got shape {tuple(values.shape)} with "
                f"{int((~values.isfinite()).sum())} that are not finite."
            )
        return values

    def forward(self, features: PaddedData) -> PaddedData:
        """Normalise, and in training mode first update the statistics.

        Args:
            features: Floating-point data in any layout, with its counts.

        Returns:
            The same shape and counts, with zeros in the padding.

        Raises:
            LengthError: If the input does not have `input_size` features.
        """
        padded = inputs.any_layout(self, features)
        x, mask, axis = _channels_first(self, padded, self.input_size)
        if self.training and self.max_frames != 0 and not functional.is_recomputing():
            self._learn(x.detach(), mask & (not padded.is_filler))
        shape = (-1, *[1] * (x.ndim - 2))
        y = at_least_float32(x) - self.running_mean.view(shape)
        if self.variance:
            y = y * (self.running_var + self.eps).rsqrt().view(shape)
        return _with_values(padded, y.movedim(1, axis))

    def _learn(self, x: Tensor, mask: Tensor) -> None:
        batch = functional.moments(x, mask, [0, *range(2, x.ndim)])
        if functional.is_distributed():
            batch = functional.across_ranks(batch)
        count, mean, variance = (part.flatten() for part in batch)
        # One batch with a NaN or inf in real frames must not spoil the statistics for good.
        usable = (mean + variance).isfinite().all()
        if self.max_frames is not None:
            usable = usable & (self.frames < self.max_frames)
        added = count[0] * usable
        merged = functional.merge(
            Moments(
                torch.stack([self.frames.to(added.dtype), added])[:, None],
                torch.stack([self.running_mean, mean]),
                torch.stack([self.running_var, variance]),
            )
        )
        self.running_mean.copy_(torch.where(added > 0, merged.mean, self.running_mean))
        self.running_var.copy_(torch.where(added > 0, merged.variance, self.running_var))
        self.frames.add_(added.long())

    def extra_repr(self) -> str:
        return f"{self.input_size}, variance={self.variance}, max_frames={self.max_frames}"


class BatchNorm(Layer):
    """Batch normalisation over real frames only.

    Its state is that of the `torch.nn.BatchNorm1d` in `.norm`. `Trainer(sync_batchnorm=True)`
    swaps that for a `SyncBatchNorm`, and the statistics then cover the real frames of all ranks.

    Args:
        input_size: Number of features: on axis 1, or on the last axis if time is axis 1.
        eps: Added to the variance.
        momentum: Weight of a batch in the running statistics; None for their plain average.
        affine: Learn a scale and a shift for each feature.
    """

    def __init__(
        self,
        input_size: int,
        *,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
    ) -> None:
        super().__init__()
        inputs.check_positive(self, input_size=input_size, eps=eps)
        inputs.check_range(self, 0, 1, momentum=momentum or 0)
        self.norm = nn.BatchNorm1d(input_size, eps, momentum, affine)
        # Under a half default dtype, this brings the running statistics back to float32.
        self.to()

    def forward(self, features: PaddedData) -> PaddedData:
        """Normalise, and in training mode update the running statistics.

        Args:
            features: Floating-point data in any layout, with its counts.

        Returns:
            The same shape and counts, with zeros in the padding.

        Raises:
            LengthError: If the input does not have `input_size` features.
        """
        padded, norm = inputs.any_layout(self, features), self.norm
        x, mask, axis = _channels_first(self, padded, norm.num_features)
        batches = norm.get_buffer("num_batches_tracked")
        sync = isinstance(norm, nn.SyncBatchNorm) and functional.is_distributed()
        if norm.training and padded.is_filler:
            mask = torch.zeros_like(mask)
        if norm.training and (sync or not padded.is_filler) and not functional.is_recomputing():
            batches.add_(1)
        y = functional.batch_norm(
            x,
            norm.running_mean,
            norm.running_var,
            norm.weight,
            norm.bias,
            norm.training,
            1 / batches.clamp(min=1).float() if norm.momentum is None else norm.momentum,
            norm.eps,
            mask=mask,
            sync=sync,
            group=getattr(norm, "process_group", None),
        )
        return _with_values(padded, y.movedim(1, axis))


class GroupNorm(Layer):
    """Group normalisation over each utterance's real frames, with the state of torch's.

    Args:
        num_groups: Number of groups of features that share their statistics.
        input_size: Number of features: on axis 1, or on the last axis if time is axis 1.
        eps: Added to the variance.
        affine: Learn a scale and a shift for each feature.
    """

    def __init__(
        self, num_groups: int, input_size: int, *, eps: float = 1e-5, affine: bool = True
    ) -> None:
        super().__init__()
        inputs.check_positive(self, input_size=input_size, num_groups=num_groups, eps=eps)
        if input_size % num_groups:
            raise ConfigError(
                f"GroupNorm cannot split {input_size} features into {num_groups} equal groups. "
                "The number of groups comes first, and must divide the features."
            )
        self.num_groups, self.input_size, self.eps = num_groups, input_size, eps
        self.weight = nn.Parameter(torch.ones(input_size)) if affine else None
        self.bias = nn.Parameter(torch.zeros(input_size)) if affine else None

    def forward(self, features: PaddedData) -> PaddedData:
        """Normalise each group of each utterance.

        Args:
            features: Floating-point data in any layout, with its counts.

        Returns:
            The same shape and counts, with zeros in the padding.

        Raises:
            LengthError: If the input does not have `input_size` features.
        """
        padded = inputs.any_layout(self, features)
        x, mask, axis = _channels_first(self, padded, self.input_size)
        y = functional.group_norm(x, self.num_groups, self.weight, self.bias, self.eps, mask=mask)
        return _with_values(padded, y.movedim(1, axis))

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.input_size}, affine={self.weight is not None}"


class InstanceNorm(GroupNorm):
    """Instance normalisation over each utterance's real frames: one group for each feature.

    Args:
        input_size: Number of features: on axis 1, or on the last axis if time is axis 1.
        eps: Added to the variance.
        affine: Learn a scale and a shift for each feature.
    """

    def __init__(self, input_size: int, *, eps: float = 1e-5, affine: bool = False) -> None:
        super().__init__(input_size, input_size, eps=eps, affine=affine)


def _channels_first(layer: Layer, padded: PaddedData, size: int) -> tuple[Tensor, Tensor, int]:
    """The data and its mask with the features on axis 1, and the axis they came from."""
    inputs.require_features(layer, padded, size)
    axis = inputs.feature_axis(padded)
    return padded.data.movedim(axis, 1), padded.mask(broadcast=True).movedim(axis, 1), axis


def _with_values(padded: PaddedData, values: Tensor) -> PaddedData:
    return padded.with_data(values.to(padded.data.dtype)).cleared()
