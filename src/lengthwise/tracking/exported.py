"""Counts in an exported program, which has to work where this package is not installed."""

from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData
from lengthwise.probing.conventions import describe
from lengthwise.torch_private import assert_in_graph, is_exporting
from lengthwise.tracking.formula import Counts
from lengthwise.tracking.stage_map import StageMap

_DENSE, LONGEST = 20_000, 2**28
# `export` sets this, to collect the counts at which it has to check each stage's formula.
doubted: ContextVar[list[tuple[StageMap, Counts]] | None] = ContextVar("doubted", default=None)


def refuse_tracing(module: object) -> None:
    """The old tracer would record one batch's counts as constants."""
    if torch.jit.is_tracing():
        raise LengthError(
            f"{describe(module)} cannot be traced by torch.jit.trace or by the legacy ONNX "
            "exporter, which would keep this batch's counts for good. Use lengthwise.export."
        )


def refuse_strict_export(module: object) -> None:
    """Strict export only reads the code, and a length map has to run it."""
    if is_exporting() and torch.compiler.is_dynamo_compiling():
        raise LengthError(f"Export {describe(module)} with strict=False, or lengthwise.export.")


def assert_counts(counts: Tensor, least: int, name: str) -> None:
    """Have the exported program refuse utterances whose counts are under `least`."""
    if least > 1:
        assert_in_graph((counts >= least).all(), f"{name} needs at least {least} steps.")


def counts_to_try(least: int) -> Counts:
    """Every count for a while, and then ever fewer, up to hours of audio."""
    sparse = np.geomspace(least, LONGEST, 4000).astype(np.int64)
    return np.union1d(np.arange(least, least + _DENSE), sparse[sparse >= least])


def exported_counts(found: StageMap, given: PaddedData, size: int) -> Tensor:
    """The counts of a stage's output, by its formula."""
    formula, counts, least = found.exact_formula(), given.host_counts, found.min_length
    doubts, example = found.doubts(counts_to_try(least)), found.search.prober.example_length
    if (noted := doubted.get()) is not None:
        noted.append((found, doubts))
    elif len(doubts):
        least = int(doubts[doubts <= example].max(initial=least - 1)) + 1
        most = int(doubts[doubts > example].min(initial=LONGEST)) - 1
        if least > example / 2 or most < 2 * example:
            raise LengthError(
                f"{found.name} works out its sizes by hand, and may round some in another way "
                "than its formula does. Use lengthwise.export, which tries those."
            )
        assert_in_graph((counts <= most).all(), f"{found.name} takes at most {most} steps.")
    assert_counts(counts, least, found.name)
    return formula(counts).clamp(min=0)
