"""Finding out what true means in an argument called `mask` or `padding_mask`."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lengthwise.errors import LengthError
from lengthwise.padded import PaddedData
from lengthwise.probing.arguments import callee
from lengthwise.probing.call import some_of
from lengthwise.probing.conventions import Convention, Stage, describe, is_optional, main_output
from lengthwise.probing.determinism import FixedDraws
from lengthwise.probing.sandbox import Sandbox

MASK_REMEDY = "Wrap it in a function that takes a PaddedData and makes the mask that it needs."


def resolved(
    stage: Stage, convention: Convention, padded: PaddedData, batch_dim: int = 0
) -> Convention:
    """The convention, with the meaning of true in its mask found by trying both.

    Libraries differ on that. The wrong meaning hides the real steps, which changes the result.
    """
    if convention.kind != "mask":
        return convention
    count, name = int(padded.host_counts.max()), str(convention.argument)
    longest = int(padded.host_counts.argmax())
    short = max(count * 3 // 4, 1)
    alone = some_of(padded, [longest] * 2, [short] * 2, short)
    batch = some_of(padded, [longest] * 2, [short, count], count).cleared()
    # The name says which to prefer where the trial does not.
    kinds = ["true_for_real", "true_for_padding"][:: -1 if "pad" in name else 1]
    errors, bare = {}, convention.without_lengths()
    is_spare = is_optional(callee(stage, padded), name)
    with Sandbox(stage, padded.data.device) as box:

        def first_row(candidate: Convention, given: PaddedData) -> Tensor | None:
            call = partial(candidate.call, stage, given.with_data(given.data.clone()), batch_dim)
            box.judge_hooks(call)
            try:
                output = main_output(box.run(call, FixedDraws()))
            except Exception:  # a mask of another shape or type is wanted
                return None
            return None if output is None else torch.atleast_1d(output.data)[0].double()

        unmasked = first_row(bare, alone) if is_spare else None
        for candidate in (replace(convention, kind=kind) for kind in kinds):  # type: ignore[arg-type]
            expected, found = first_row(candidate, alone), first_row(candidate, batch)
            if expected is not None and found is not None and _gap(expected, unmasked) < 1e-2:
                is_blank = expected.isnan().all() or (expected == expected.flatten()[0]).all()
                errors[candidate] = (bool(is_blank), round(_gap(found, expected), 4))
    if not errors and not is_spare:
        raise LengthError(f"{describe(stage)} fails on a batch × time `{name}`. {MASK_REMEDY}")
    return min(errors, key=errors.__getitem__, default=bare)


def _gap(found: Tensor, expected: Tensor | None) -> float:
    """The largest difference over the largest magnitude, where the two overlap."""
    if expected is None:
        return 0
    overlap = tuple(map(slice, map(min, found.shape, expected.shape)))
    gaps = (found[overlap] - expected[overlap]).abs() / expected.abs().max().clamp(min=1e-30)
    return float(gaps.nan_to_num(torch.inf).max())
