"""Small pictures of one utterance at several stages, kept for the report's plot."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from lengthwise.auditing.drift import TimeAxis
from lengthwise.auditing.findings import Finding
from lengthwise.auditing.lengths_in_use import resizers
from lengthwise.auditing.paired_runs import RESULT, PairedRuns
from lengthwise.auditing.runner import ROOT, Boundary
from lengthwise.probing.nested import Flat

MOST_PANELS = 8
_MOST_FEATURES, _MOST_COLUMNS = 80, 1200


@dataclass(frozen=True)
class Panel:
    """One utterance's row of the batch at one stage.

    Attributes:
        title: The stage, and what was found there.
        utterance: The utterance's id or position.
        values: Features × columns; there may be fewer columns than frames.
        width: The padded number of frames, or None if the stage has no time axis.
        true: The true count.
        assumed: The count in use, or else the one that the input's relative length gives.
        leaks: The first and last frame of each run that a leak changes.
        is_faulty: Whether drift or a leak is blamed on this stage.
    """

    title: str
    utterance: str
    values: Tensor
    width: int | None
    true: int
    assumed: int
    leaks: list[tuple[int, int]]
    is_faulty: bool


def take_panels(runs: PairedRuns, found: list[tuple[Boundary, Finding]]) -> list[Panel]:
    """Picture the input, the result, the first findings, and stages that change the time axis."""
    counts = runs.runner.call.counts
    by_votes = sorted(runs.alone, key=lambda i: (-sum(i in f.items for _, f in found), counts[i]))
    places = [Boundary(ROOT, False), RESULT, *(boundary for boundary, _ in found)]
    places += [Boundary(call, True) for call in resizers(runs, ROOT, set(runs.batch.views))]
    chosen = list(dict.fromkeys(places))[:MOST_PANELS]
    panels: dict[Boundary, Panel] = {}

    def take(boundary: Boundary, flat: Flat) -> None:
        if boundary in chosen and runs.layouts(boundary):
            here = [finding for place, finding in found if place == boundary]
            item = next((i for i in by_votes if not here or i in here[0].items), by_votes[0])
            # A module's result is often its last stage's, which is drawn already.
            panel = _panel(runs, boundary, flat, item, here)
            last = next(reversed(panels.values()), None)
            if here or not last or not torch.equal(last.values, panel.values):
                panels[boundary] = panel

    runs.run_batch(take, {boundary.call for boundary in chosen})
    return list(panels.values())


def _panel(
    runs: PairedRuns, boundary: Boundary, flat: Flat, item: int, here: list[Finding]
) -> Panel:
    runner, call = runs.runner, runs.runner.call
    first, layouts = next(iter(runs.layouts(boundary).items()))
    path, layout = runs.timed(boundary) or (first, layouts[0])
    row = layout.rows(flat.tensors[path], len(runs.rows))[runs.rows.index(item)]
    row = row.abs() if row.is_complex() else row
    grid = row.reshape(1, -1) if layout.time is None else row.movedim(layout.time, -1)
    grid = grid.reshape(-1, grid.shape[-1])
    grid = grid[:: -(-len(grid) // _MOST_FEATURES)].float().cpu()
    if grid.shape[1] > _MOST_COLUMNS:  # averaging would flatten a waveform
        step = -(-grid.shape[1] // _MOST_COLUMNS)
        size = (len(grid), _MOST_COLUMNS)
        grid = grid[:, ::step] if len(grid) == 1 else adaptive_avg_pool2d(grid[None], size)[0]
    true = layout.counts.get(item, 0)
    lengths = list(runs.batch.views[boundary].lengths.values())
    if miscounts := [finding.counts[item] for finding in here if item in finding.counts]:
        assumed = miscounts[0][0] if miscounts[0][1] == true else true
    elif lengths and layout.width:
        assumed = lengths[0].counts(layout.width)[runs.rows.index(item)]
    else:
        assumed = TimeAxis(call.width, call.counts).reused([item]).counts(layout.width or 0)[0]
    leaks = [(a, b) for f in here if f.kind == "leak" for i, a, b in f.ranges if i == item]
    name = runner.name(boundary.call)
    if boundary.call:
        place = f"{name} ({runner.type_name(boundary.call)})"
    else:
        place = f"{'output' if boundary.out else 'input'}{f' of {name}' if name else ''}"
    return Panel(
        title="; ".join(finding.title for finding in here) or place,
        utterance=repr(call.ids[item]) if call.ids else f"utterance {item}",
        values=grid.clone(),
        width=layout.width,
        true=true,
        assumed=assumed,
        leaks=leaks,
        is_faulty=any(finding.kind != "rounding" for finding in here),
    )
