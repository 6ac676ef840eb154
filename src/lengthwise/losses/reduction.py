"""From a loss for each utterance to one number: the only place where a divisor is chosen."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lengthwise.errors import ConfigError

Reduction = Literal["mean", "token_mean", "batchmean", "sum", "batch", "none"]
_AVERAGES = ("mean", "token_mean", "batchmean")


@dataclass(frozen=True)
class Totals:
    """A loss before reduction.

    Attributes:
        sums: Each utterance's summed loss; zero for one that is left out.
        sizes: The number of terms in each sum (tokens, or frames times features).
        counted: Which utterances count. By default, all.
    """

    sums: Tensor
    sizes: Tensor
    counted: Tensor | None = None

    @classmethod
    def of_terms(cls, terms: Tensor, real: Tensor) -> "Totals":
        """Sum terms of shape (batch, time, ...) that are zero wherever `real` is false."""
        return cls(terms.flatten(1).sum(1), real.sum(1) * math.prod(terms.shape[2:]))

    def as_filler(self) -> "Totals":
        """The same batch with weight zero. It keeps its graph, so that DDP sees gradients."""
        nothing = torch.zeros_like(self.sums, dtype=torch.bool)
        counted = torch.zeros_like(self.sizes, dtype=torch.bool)
        return Totals(torch.where(nothing, self.sums, 0), self.sizes, counted)


def check_reduction(reduction: str) -> None:
    """Refuse a name that is not a reduction."""
    if reduction not in get_args(Reduction):
        raise ConfigError(
            f"Unknown reduction {reduction!r}; choose from {', '.join(get_args(Reduction))}."
        )


def reduce_totals(
    totals: Totals, reduction: str, mean: str = "token_mean", across_ranks: bool = False
) -> Tensor:
    """Apply a reduction. `mean` says what "mean" is for this loss, as losses differ in that.

    It is "token_mean", "batchmean", or "ratios": the average of each sum over its own size.
    """
    check_reduction(reduction)
    kind = mean if reduction == "mean" else reduction
    values = totals.sums
    if kind in ("batch", "ratios"):
        values = values / totals.sizes.clamp(min=1).to(values.device, non_blocking=values.is_cuda)
    if kind in ("batch", "none"):
        return values
    if kind == "sum":
        return values.sum()
    weights = totals.sizes if kind == "token_mean" else torch.ones_like(totals.sizes)
    divisor = (weights if totals.counted is None else weights * totals.counted).sum()
    if across_ranks and dist.is_available() and dist.is_initialized():
        divisor = divisor.to(values.device)
        dist.all_reduce(divisor)
        # DDP goes on to divide the summed gradients by the number of ranks.
        return values.sum() * dist.get_world_size() / divisor.clamp(min=1)
    return values.sum() / divisor.clamp(min=1)


class ReducedLoss(nn.Module):
    """Base of the loss modules: holds the reduction, and gives filler batches weight zero."""

    _mean = "token_mean"

    def __init__(self, reduction: Reduction, across_ranks: bool) -> None:
        super().__init__()
        check_reduction(reduction)
        if across_ranks and reduction not in _AVERAGES:
            raise ConfigError(
                f"across_ranks shares an average's divisor, but reduction={reduction!r} has none "
                f"to share. Use one of {', '.join(_AVERAGES)}."
            )
        self.reduction = reduction
        self.across_ranks = across_ranks

    def _reduce(self, totals: Totals, is_filler: bool = False) -> Tensor:
        # In evaluation, ranks may hold different numbers of batches: a collective would hang.
        shared = self.across_ranks and self.training and torch.is_grad_enabled()
        totals = totals.as_filler() if is_filler else totals
        return reduce_totals(totals, self.reduction, self._mean, shared)

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}, across_ranks={self.across_ranks}"
