"""Comparing the parameters' gradients from a batch with the sum of those from its utterances."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lengthwise.auditing.layout import Layout, crop
from lengthwise.auditing.paired_runs import RESULT, PairedRuns
from lengthwise.auditing.runner import ROOT, Stack
from lengthwise.probing.call import HALVES, Call, cast, in_float32
from lengthwise.probing.determinism import FixedDraws
from lengthwise.probing.nested import Flat
from lengthwise.probing.sandbox import Sandbox

# Gradients are sums over all frames, so they round more than values do.
_LOOSER = 10
# A gradient that is zero but for rounding, as a key's bias has, is judged on the others' scale.
_LEAST_SCALE = 1e-2


def gradient_errors(runs: PairedRuns) -> dict[Stack, float] | None:
    """By call in execution order, how far its own parameters' gradients are off, if they are.

    None if there is no gradient to compare. The loss is a fixed weighting of the real frames.
    """
    errors = _errors(runs, None)
    if errors and max(errors.values()) < torch.inf:
        # Rounding can tip a ReLU or a maximum the other way, which in float64 is as good as never.
        with suppress(RuntimeError, TypeError):  # the module or the device has no float64
            return _errors(runs, torch.float64)
    return errors


def _errors(runs: PairedRuns, dtype: torch.dtype | None) -> dict[Stack, float] | None:
    def widen(value: Any) -> Any:
        return cast(value, dtype, (*HALVES, torch.float32)) if dtype else value

    with Sandbox(runs.runner.sandbox.stage, runs.runner.sandbox.device) as box:
        # New parameters in any case, so that the hooks on the user's own stay quiet.
        box.convert(lambda value: widen(value.detach()))
        return _compare(runs, box, widen)


def _compare(
    runs: PairedRuns, box: Sandbox, widen: Callable[..., Any]
) -> dict[Stack, float] | None:
    runner, results = runs.runner, runs.batch.result.tensors
    path = next((path for path in runs.layouts(RESULT) if results[path].is_floating_point()), None)
    stacks = {runner.module(at.call): at.call for at in runs.batch.views if at.out}
    owners = {w: stacks.get(m, ROOT) for m in box.modules for w in m.parameters(False)}
    weights = [weight for weight in owners if weight.requires_grad]
    if path is None or not weights:
        return None
    layout = runs.layouts(RESULT)[path][0]
    # cuDNN's recurrent layers have a backward pass only in training mode.
    recurrent = {each for each in box.modules if isinstance(each, nn.RNNBase)}

    def gradients(rows: list[int], width: int) -> Sequence[Tensor]:
        call = runner.call.select(rows, width)
        call.values = widen(in_float32(call.values) if call.autocast else call.values)
        differentiate = partial(_differentiate, call, rows, path, layout, weights)
        with torch.autocast(box.device.type, enabled=False):
            return box.run(differentiate, FixedDraws(rows=len(rows)), training=recurrent)

    found = gradients(runs.rows, runner.call.width)
    alone = [gradients([item] * runs.copies, runs.width_alone(item)) for item in layout.real]
    expected = [torch.stack(parts).sum(0) for parts in zip(*alone, strict=True)]
    scales = [float(each.abs().nan_to_num(0, 0).max()) if each.numel() else 0 for each in expected]
    if not any(scales):
        return None
    errors = dict.fromkeys(stacks.values(), 0.0)
    for weight, mine, true, scale in zip(weights, found, expected, scales, strict=True):
        gaps = (mine - true).abs().nan_to_num(torch.inf, torch.inf)[true.isfinite()]
        error = float(gaps.max()) / max(scale, _LEAST_SCALE * max(scales)) if gaps.numel() else 0
        if error > _LOOSER * max(runs.tolerance(weight.dtype), runs.tolerance(results[path].dtype)):
            errors[owners[weight]] = max(errors[owners[weight]], error)
    return {stack: error for stack, error in errors.items() if error}


def _differentiate(
    call: Call, rows: list[int], path: str, layout: Layout, weights: list[nn.Parameter]
) -> Sequence[Tensor]:
    # A checkpoint recomputes in the backward pass, which has to stay in the sandbox's thread.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        result = layout.rows(Flat.of(call()).tensors[path], len(rows))
        parts = [crop(result[rows.index(i)], layout.real[i]) for i in layout.real if i in rows]
        loss = sum(each.flatten() @ torch.arange(each.numel()).cos().to(each) for each in parts)
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            return [torch.zeros_like(weight) for weight in weights]
        found = torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True)
        return [each.to_dense() for each in found]
