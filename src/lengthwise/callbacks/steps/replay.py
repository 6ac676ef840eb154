"""Auditing each captured call on its real arguments, in the order of the step."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from lengthwise.auditing.claims import Claim
from lengthwise.auditing.examination import Examination
from lengthwise.auditing.findings import without_repeats
from lengthwise.auditing.panels import MOST_PANELS, Panel
from lengthwise.auditing.ports import Port
from lengthwise.auditing.report import Report
from lengthwise.auditing.sandbox import sandboxed
from lengthwise.auditing.subject import Arguments, Subject
from lengthwise.auditing.survey import RESULT
from lengthwise.callbacks.steps.arguments import Time, as_call
from lengthwise.callbacks.steps.capture import StageCall
from lengthwise.callbacks.steps.timeline import SLACK, Axis, Timeline, scaled
from lengthwise.tracking.calling import describe


def replay(calls: list[StageCall], timeline: Timeline, **options: Any) -> Report:
    """One report for all the calls, examined with `options`. `timeline` gains their time axes."""
    total = Report()
    audited = [at for at, call in enumerate(calls) if call.module is not None and call.is_audited]
    for at, call in enumerate(calls):
        try:
            if call.is_audited:
                _replay_call(total, call, timeline, options)
            elif at < max(audited, default=0):
                _pass_through(call, timeline)
        except Exception as error:  # a check must not end a run that would have gone on
            cause = f"{type(error).__name__}: {error}"
            total.notes.append(f"{call.name or 'forward'} could not be run again. {cause}")
    total.findings = without_repeats(total.findings + timeline.rounding())
    total._panels = _most_telling(total._panels)
    return total


def _replay_call(
    total: Report, call: StageCall, timeline: Timeline, options: dict[str, Any]
) -> None:
    axis, time = timeline.locate(call.arguments) or (None, None)
    if axis and time:
        total.findings += timeline.judge(call, axis, time)
    if call.module is not None:
        sizes = {size for shape in call.shapes.values() for size in shape}
        examination = Examination(_subject(call, time, timeline.ids), sizes=sizes, **options)
        report = examination.run()
        _add(total, report, call)
        shape = call.arguments.signal.shape
        if (
            not time
            and len(shape) > 2
            and not set(shape) <= {1, len(call.arguments.rows), *timeline.sizes}
        ):
            total.notes.append(
                f"{call.name or 'forward'}: No time axis was found in its input, so only leaks "
                "between utterances can show."
            )
        timeline.sizes |= sizes
        if axis and time and report.utterances:
            _follow(timeline, axis, time, call, examination, report)


def _pass_through(call: StageCall, timeline: Timeline) -> None:
    """Follow time through a call that is not audited, so that later stages have true counts."""
    if located := timeline.locate(call.arguments):
        axis, time = located
        sizes = {size for shape in call.shapes.values() for size in shape}
        subject = _subject(call, time, timeline.ids)
        examination = Examination(subject, leaks=False, pictures=False, sizes=sizes)
        if (report := examination.run()).utterances:
            _follow(timeline, axis, time, call, examination, report)


def _subject(call: StageCall, time: Time | None, ids: Sequence[str] | None) -> Subject:
    kept = call.arguments
    assert call.module is not None

    def arguments(rows: Sequence[int], width: int) -> Arguments:
        return as_call(kept.cut(rows, width, time), call.positional)

    counts = {item: time.counts[item] if time else 0 for item in kept.rows}
    width = kept.signal.shape[time.axis] if time else 0
    device = kept.signal.device
    return Subject(call.module, arguments, counts, width, device, call.autocast, ids, call.name)


def _add(total: Report, report: Report, call: StageCall) -> None:
    # Whether rounding matters depends on what the rest of the step does.
    total.findings += [finding for finding in report.findings if finding.kind != "rounding"]
    total.notes += [f"{call.name or 'forward'}: {note}" for note in report.notes]
    total.utterances = max(total.utterances, report.utterances)
    total.stages += report.stages
    total._panels += report._panels[bool(total._panels) :]


def _follow(
    timeline: Timeline,
    axis: Axis,
    time: Time,
    call: StageCall,
    examination: Examination,
    report: Report,
) -> None:
    """Note the time axis of the call's result, if it is a new one."""
    survey = examination.survey
    timed = survey.timed(RESULT)
    drifts = [finding for finding in report.findings if finding.kind == "drift"]
    timeline.drifting.update(item for finding in drifts for item in finding.items)
    if not timed or timed[0] not in call.shapes or timed[1].time in (None, timed[1].axis):
        return
    path, layout = timed
    width = call.shapes[path][layout.time or 0]
    advice = next((each for each in report.findings if each.kind == "rounding"), None)
    blamed = (advice.stage, advice.module) if advice else (call.name, describe(call.module))
    # An utterance too short to run alone has no true count.
    timeline.drifting |= survey.refused.keys()
    counts = {**scaled(axis, width), **layout.counts}
    new = Axis(width, counts, blamed, axis.slack)
    returned = [each for each in examination.sightings if each.boundary == RESULT]
    new.has_lengths = any(each.width == layout.width for each in examination.sightings)
    new.before = axis
    new.count_for = partial(_count_alone, call, time, path, layout.time or 0)
    # Unless the stage chose one rate for all, and the same again, the step's draw was another.
    if survey.conditions.training and (returned or layout.width != width):
        _follow_random(new, axis, call, call.claims.get(returned[0].path) if returned else None)
    if (new.width, new.counts) != (axis.width, axis.counts) or new.other_draw:
        timeline.axes.append(new)


def _count_alone(call: StageCall, time: Time, path: str, axis: int, count: int) -> int:
    """The count that a call gives in eval mode for an input of any count; 0 if it is too short."""
    assert call.module is not None
    kept, item = call.arguments, call.arguments.rows[0]
    values = kept.cut([item], count, replace(time, counts={item: count}))
    args, kwargs = as_call(values, call.positional)
    device = kept.signal.device
    with sandboxed(call.module, device) as sandbox:
        sandbox.reset(training=False, seed=0)
        try:
            with torch.autocast(device.type, call.autocast, bool(call.autocast)):
                result = Port.of(call.module(*args, **kwargs))
        except (RuntimeError, ValueError):
            if count >= min(time.counts.values()):
                raise
            return 0
    stated = [result.tensors[name] for name, (data, _) in result.stated.items() if data == path]
    return int(stated[0]) if stated else result.tensors[path].shape[axis]


def _follow_random(new: Axis, old: Axis, call: StageCall, returned: Claim | None) -> None:
    drawn = new.counts
    if returned:
        said = returned.counts(new.width)
        new.counts = {item: min(said[item], new.width) for item in drawn}
    elif new.width == old.width:
        new.counts, new.other_draw = old.counts, drawn
    else:
        new.counts, new.slack = scaled(old, new.width), max(old.slack, SLACK)


def _most_telling(panels: list[Panel]) -> list[Panel]:
    keep = sorted(
        range(len(panels)), key=lambda at: (0 < at < len(panels) - 1, not panels[at].is_faulty)
    )
    return [panels[at] for at in sorted(keep[:MOST_PANELS])]
