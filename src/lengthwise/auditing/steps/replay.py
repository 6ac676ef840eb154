"""Auditing each captured call on its real arguments, in the order of the step."""

import copy
from functools import partial
from typing import Any

import torch

from lengthwise.auditing.drift import SLACK, assumed, is_doubtful, miscounts
from lengthwise.auditing.examination import Examination
from lengthwise.auditing.findings import without_repeats
from lengthwise.auditing.lookahead import Lookahead, Reach
from lengthwise.auditing.paired_runs import RESULT
from lengthwise.auditing.panels import MOST_PANELS, Panel
from lengthwise.auditing.report import Report
from lengthwise.auditing.steps.capture import StageCall
from lengthwise.auditing.steps.timeline import StepAxis, Timeline, scaled
from lengthwise.probing.call import Call
from lengthwise.probing.conventions import describe
from lengthwise.probing.nested import Flat
from lengthwise.probing.sandbox import Sandbox

# Counts this many times the width may be those of the samples, for the stage to convert.
_FAR_BEYOND = 8


def replay(
    calls: list[StageCall], timeline: Timeline, lookahead: int | None = None, **options: Any
) -> Report:
    """One report for all the calls, examined with `options`. `timeline` gains their time axes."""
    total = Report()
    reaches: list[tuple[StageCall, Reach]] = []
    audited = [at for at, s in enumerate(calls) if s.call.stage is not None and s.is_audited]
    for at, seen in enumerate(calls):
        try:
            if seen.is_audited:
                _replay_call(total, seen, timeline, options)
            elif at < max(audited, default=0):  # later stages need its true counts
                _replay_call(Report(), seen, timeline, {"leaks": False, "pictures": False})
            if lookahead is not None and seen.call.stage is not None:
                reach = _look_ahead(
                    total if seen.is_audited else Report(), seen, reaches, lookahead
                )
                reaches += [(seen, reach)] if reach else []
        except Exception as error:  # a check must not end a run that would have gone on
            cause = f"{type(error).__name__}: {error}"
            total.notes.append(f"{seen.name or 'forward'} could not be run again. {cause}")
    total.findings = without_repeats(total.findings + timeline.rounding())
    total._panels = _most_telling(total._panels)
    return total


def _replay_call(total: Report, seen: StageCall, timeline: Timeline, options: Any) -> None:
    call, name = seen.call, seen.name or "forward"
    call.ids, sizes = (
        timeline.ids,
        {size for shape in seen.result.shapes.values() for size in shape},
    )
    if located := timeline.locate(call):
        axis, time_dim, paths = located
        paths -= _meant_otherwise(call, axis, time_dim, paths, sizes)
        call.set_time(time_dim, axis.counts, paths)
        total.findings += timeline.judge(seen, axis, paths) if seen.is_audited else []
    if call.stage is None:
        return
    examination = Examination(call, name=seen.name, sizes=sizes, **options)
    report = examination.run()
    # Whether rounding matters depends on what the rest of the step does.
    total.findings += [finding for finding in report.findings if finding.kind != "rounding"]
    total.notes += [f"{name}: {note}" for note in report.notes]
    total.utterances = max(total.utterances, report.utterances)
    total.stages += report.stages
    total._panels += report._panels[bool(total._panels) :]
    shape = call.signal.shape
    if not located and len(shape) > 2 and not set(shape) <= {1, len(call.rows), *timeline.sizes}:
        total.notes.append(
            f"{name}: No time axis was found in its input, so only leaks between utterances can "
            "show."
        )
    timeline.sizes |= sizes
    if located and report.utterances:
        _follow(timeline, located[0], seen, examination, report)


def _look_ahead(
    total: Report, seen: StageCall, reaches: list[tuple[StageCall, Reach]], allowed: int
) -> Reach | None:
    """A call's look-ahead adds to that of the latest earlier call whose result it may have got."""
    call = seen.call
    if call.time_dim is None:
        return None
    fitting = (reach for earlier, reach in reversed(reaches) if _feeds(earlier, call))
    before, report = next(fitting, Reach()), Report(lookahead=total.lookahead)
    reach = Lookahead(call, allowed, name=seen.name, before=before).add_to(report)
    total.findings += report.findings
    total.notes += [f"{seen.name or 'forward'}: {note}" for note in report.notes]
    return reach


def _feeds(earlier: StageCall, call: Call) -> bool:
    return any(call.width in shape for shape in earlier.result.shapes.values())


def _meant_otherwise(
    call: Call, axis: StepAxis, time_dim: int, paths: set[str], sizes: set[int]
) -> set[str]:
    """Lengths that are far off for the input, but that the stage converts or has in its result."""
    said = {path: assumed(call.lengths[path], call.rows, axis.width) for path in paths}
    far = {path for path in paths if miscounts(said[path], axis.counts, SLACK)}
    doubtful = {path for path in far if is_doubtful(call.lengths[path], axis.width, _FAR_BEYOND)}
    fitting = {path for path in far if max(said[path].values()) in sizes - {axis.width}}
    if call.stage is None or not doubtful | fitting:
        return set()
    call.set_time(time_dim, axis.counts, paths - doubtful - fitting)
    examination = Examination(call, pictures=False)
    is_ok, result = examination.run().ok, examination.runs.timed(RESULT)
    of_result = {path for path in fitting if result and said[path] == result[1].counts}
    return of_result | (doubtful if is_ok else set())


def _follow(
    timeline: Timeline, axis: StepAxis, seen: StageCall, examination: Examination, report: Report
) -> None:
    """Note the time axis of the call's result, if it is a new one."""
    runs = examination.runs
    timed = runs.timed(RESULT)
    drifts = [finding for finding in report.findings if finding.kind == "drift"]
    timeline.drifting.update(item for finding in drifts for item in finding.items)
    if not timed or timed[0] not in seen.result.shapes or timed[1].time in (None, timed[1].axis):
        return
    path, layout = timed
    width = seen.result.shapes[path][layout.time or 0]
    advice = next((each for each in report.findings if each.kind == "rounding"), None)
    blamed = (advice.stage, advice.module) if advice else (seen.name, describe(seen.call.stage))
    # An utterance too short to run alone has no true count.
    timeline.drifting |= runs.refused.keys()
    new = StepAxis(width, {**scaled(axis, width), **layout.counts}, blamed, axis.slack)
    returned = [each.path for each in examination.in_use if each.boundary == RESULT]
    new.has_lengths = any(each.width == layout.width for each in examination.in_use)
    new.before, new.in_training = axis, runs.conditions.training
    new.count_for = partial(_count_alone, seen.call, path, layout.time or 0)
    # A random stage may have drawn another rate in the real step than in the audit.
    if runs.conditions.training and (returned or layout.width != width):
        if lengths := seen.result.lengths.get(next(iter(returned), "")):
            said = assumed(lengths, range(len(lengths.values)), width)
            new.counts = {item: min(said[item], width) for item in new.counts}
        elif width == axis.width:
            new.counts, new.other_draw = axis.counts, new.counts
        else:
            new.counts, new.slack = scaled(axis, width), max(axis.slack, SLACK)
    if (new.width, new.counts) != (axis.width, axis.counts) or new.other_draw:
        timeline.axes.append(new)


def _count_alone(call: Call, path: str, axis: int, count: int) -> int:
    """The count that a call gives in eval mode for an input of any count; 0 if it is too short."""
    other, device = copy.copy(call), call.signal.device
    other.counts = dict.fromkeys(call.rows, count)
    with Sandbox(call.stage, device) as sandbox:
        try:
            with torch.autocast(device.type, call.autocast, bool(call.autocast)):
                result = Flat.of(sandbox.run(other.select(call.rows[:1])))
        except (RuntimeError, ValueError):
            if count >= min(call.counts.values()):
                raise
            return 0
    stated = [result.tensors[name] for name, (data, _) in result.stated.items() if data == path]
    return int(stated[0]) if stated else result.tensors[path].shape[axis]


def _most_telling(panels: list[Panel]) -> list[Panel]:
    keep = sorted(
        range(len(panels)), key=lambda at: (0 < at < len(panels) - 1, not panels[at].is_faulty)
    )
    return [panels[at] for at in sorted(keep[:MOST_PANELS])]
