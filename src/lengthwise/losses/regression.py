"""Losses between two signals or two sequences of features."""

from collections.abc import Callable

import torch
from torch import Tensor

from lengthwise.errors import LengthError
from lengthwise.losses import inputs, stepwise
from lengthwise.losses.reduction import ReducedLoss, Reduction, Totals
from lengthwise.padded import PaddedData

# Keeps the ratio finite for silence and for a perfect estimate.
_ENERGY_FLOOR = 1e-8


def l1_loss(
    predictions: Tensor,
    targets: Tensor,
    length: Tensor | None = None,
    allowed_len_diff: int = 3,
    reduction: Reduction = "mean",
) -> Tensor:
    """Absolute error on tensors and relative lengths, with SpeechBrain's signature.

    Args:
        predictions: (batch, time, ...).
        targets: The same shape, but for `allowed_len_diff` steps of time.
        length: Relative lengths. By default, every step is real.
        allowed_len_diff: By how many steps the widths may differ; the wider loses its tail.
        reduction: As for `L1Loss`, except that "none" gives the error of each value.

    Returns:
        The loss: one number, unless `reduction` is "none" or "batch".

    Raises:
        LengthError: If the shapes differ by more than `allowed_len_diff` steps of time, or `length`
            is not relative.
    """
    outputs, wanted = stepwise.common_width(predictions, targets, length, allowed_len_diff)
    return stepwise.reduce_terms(_errors(outputs, wanted).abs(), wanted.mask(), reduction)


def mse_loss(
    predictions: Tensor,
    targets: Tensor,
    length: Tensor | None = None,
    allowed_len_diff: int = 3,
    reduction: Reduction = "mean",
) -> Tensor:
    """Squared error on tensors and relative lengths.

    The arguments, the result and the errors are those of `l1_loss`.
    """
    outputs, wanted = stepwise.common_width(predictions, targets, length, allowed_len_diff)
    return stepwise.reduce_terms(_errors(outputs, wanted).abs().square(), wanted.mask(), reduction)


class _PairedLoss(ReducedLoss):
    _totals: Callable[[PaddedData, PaddedData], Totals]

    def __init__(
        self,
        *,
        reduction: Reduction = "mean",
        allowed_len_diff: int = 0,
        across_ranks: bool = False,
    ) -> None:
        super().__init__(reduction, across_ranks)
        self.allowed_len_diff = allowed_len_diff

    def forward(self, predictions: PaddedData, targets: PaddedData) -> Tensor:
        """The loss.

        Args:
            predictions: The model's output, with its counts.
            targets: The same shape, with its counts.

        Returns:
            The loss, reduced as `reduction` says. It is zero for a filler batch.

        Raises:
            LengthError: If an utterance's two counts differ by more than `allowed_len_diff`, or the
                other axes differ.
        """
        name = type(self).__name__
        predictions, targets = stepwise.pair_up(
            inputs.time_first(predictions, name),
            inputs.time_first(targets, name),
            self.allowed_len_diff,
            "If the model drops or adds steps at the end, raise allowed_len_diff.",
        )
        totals = self._totals(predictions, targets)
        return self._reduce(totals, inputs.is_filler(predictions, targets))


class L1Loss(_PairedLoss):
    """Absolute error between two `PaddedData` of the same shape.

    Args:
        reduction: "mean" (or "token_mean") divides the sum by the number of real values,
            "batchmean" by the utterances; "sum" does not divide. "none" gives each utterance's
            summed error, and "batch" its mean error.
        allowed_len_diff: By how much an utterance's two counts may differ; the smaller is used.
        across_ranks: In training under DDP, share the divisor among ranks, as `CTCLoss` does.
    """

    @staticmethod
    def _totals(predictions: PaddedData, targets: PaddedData) -> Totals:
        return Totals.of_terms(_errors(predictions, targets).abs(), targets.mask())


class MSELoss(_PairedLoss):
    """Squared error between two `PaddedData`. The arguments are those of `L1Loss`."""

    @staticmethod
    def _totals(predictions: PaddedData, targets: PaddedData) -> Totals:
        return Totals.of_terms(_errors(predictions, targets).abs().square(), targets.mask())


class SISNRLoss(_PairedLoss):
    """Minus the scale-invariant signal-to-noise ratio, in dB, between two `PaddedData`.

    Each signal's mean over its real samples is removed first. An utterance's loss is the average
    over its channels, and "mean" averages the utterances that are not empty. The arguments are
    those of `L1Loss`.
    """

    @staticmethod
    def _totals(predictions: PaddedData, targets: PaddedData) -> Totals:
        _check_shapes(predictions, targets)
        estimate, reference = _centred(predictions), _centred(targets)
        scale = (estimate * reference).sum(1, keepdim=True) / _energy(reference)
        signal = scale * reference
        decibels = 10 * torch.log10(_energy(signal) / _energy(estimate - signal))
        heard = targets.host_counts > 0
        return Totals(-decibels.flatten(1).mean(1), heard.long(), heard)


def _check_shapes(predictions: PaddedData, targets: PaddedData) -> None:
    if predictions.data.shape != targets.data.shape:
        raise LengthError(
            f"Predictions and targets need one shape, but with time on axis 1 they have "
            f"{tuple(predictions.data.shape)} and {tuple(targets.data.shape)}."
        )


def _errors(predictions: PaddedData, targets: PaddedData) -> Tensor:
    _check_shapes(predictions, targets)
    return inputs.real_values(predictions) - inputs.real_values(targets)


def _centred(signal: PaddedData) -> Tensor:
    values, real = inputs.real_values(signal), signal.mask(broadcast=True)
    mean = values.sum(1, keepdim=True) / real.sum(1, keepdim=True).clamp(min=1)
    return torch.where(real, values - mean, 0)


def _energy(signal: Tensor) -> Tensor:
    return signal.square().sum(1, keepdim=True) + _ENERGY_FLOOR
