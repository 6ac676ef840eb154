"""The course of an audit: eval mode, then autocast, then training mode."""

from collections.abc import Iterator, Set
from dataclasses import replace

from lengthwise.auditing import drift, wording
from lengthwise.auditing.experiments import Experiments
from lengthwise.auditing.findings import Finding, without_repeats
from lengthwise.auditing.layout import difference
from lengthwise.auditing.leaks import Excuses, Search, find_leaks, real_part, wrong_results
from lengthwise.auditing.nonfinite import find_births, is_finite_alone
from lengthwise.auditing.panels import take_panels
from lengthwise.auditing.report import Report
from lengthwise.auditing.runner import DRAWS, ROOT, Call, Conditions, Runner
from lengthwise.auditing.sandbox import sandboxed
from lengthwise.auditing.subject import Subject
from lengthwise.auditing.survey import RESULT, Survey
from lengthwise.auditing.wording import Placed
from lengthwise.padded.data import name_utterances

# A search keeps copies of activations. A batch that has more is searched in parts.
_MOST_BYTES = 2**30


class Examination:
    """One audit of a subject.

    Args:
        subject: What to audit.
        leaks: Whether to look for leaks as well as drift.
        pictures: Whether to keep what the report's plot needs.
        most_traced: Of the utterances whose results are wrong, how many to trace; None for all.
        sizes: The axis sizes of a real result. A random draw that gives these again is preferred.

    Attributes:
        survey: After `run`, the batch and its utterances alone: in training mode if that changes
            the time axis, and otherwise in eval mode.
        sightings: The lengths in use in that survey.
    """

    survey: Survey

    def __init__(
        self,
        subject: Subject,
        *,
        leaks: bool = True,
        pictures: bool = True,
        most_traced: int | None = None,
        sizes: Set[int] = frozenset(),
    ) -> None:
        self.subject, self.leaks = subject, leaks
        self.pictures, self.most_traced = pictures, most_traced
        self.sizes = sizes
        self.sightings: list[drift.Sighting] = []
        self.rows = sorted(subject.counts)
        self.placed: list[tuple[int, Placed]] = []
        self.notes: list[str] = []
        self._is_sampled = False

    def run(self) -> Report:
        with sandboxed(self.subject.stage, self.subject.device) as sandbox:
            self.runner = Runner(self.subject, sandbox)
            first = self.survey = self._first_survey()
            first.add_alone(self.rows)
            self._note_gaps(first)
            if not first.alone:
                return Report(notes=self.notes)
            self._examine(first)
            if self.subject.autocast and not first.conditions.autocast and not self._faults():
                self._examine_autocast()
            if sandbox.is_training:
                self._examine_training(first)
            return self._report(first)

    def _first_survey(self) -> Survey:
        """Without autocast if the module allows it: a leak is then far above the rounding."""
        try:
            return Survey(self.runner, self.rows, Conditions())
        except Exception:
            if not (self.subject.autocast or self.runner.sandbox.is_training):
                raise
        lowered = Conditions(autocast=bool(self.subject.autocast))
        if self.runner.sandbox.is_training:  # eval mode may need statistics from one batch
            Survey(self.runner, self.rows, replace(lowered, training=True))
            self.runner.sandbox.keep_state()
        return Survey(self.runner, self.rows, lowered)

    def _note_gaps(self, survey: Survey) -> None:
        if survey.refused:
            who = name_utterances(sorted(survey.refused), self.subject.ids)
            error = next(iter(survey.refused.values()))
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            self.notes.append(f"Not checked, since the module fails on them alone: {who}. {cause}")
        if self.subject.width and set(self.subject.counts.values()) == {self.subject.width}:
            self.notes.append("The batch has no padding: only leaks between utterances can show.")
        if survey.needs_width:
            self.notes.append(
                "The module takes one width only, so utterances kept their padding alone."
            )
        if spoilt := [item for item in survey.alone if not is_finite_alone(survey, item)]:
            who = name_utterances(spoilt, self.subject.ids)
            self.notes.append(
                f"The result holds NaN or inf even alone, which can hide faults: {who}."
            )
        if survey.alone and not survey.layouts(RESULT):
            self.notes.append("The result has no batch axis, so only submodules were compared.")

    def _faults(self) -> list[Finding]:
        return [finding for _, (_, finding) in self.placed if finding.kind != "rounding"]

    def _add(self, survey: Survey, found: list[Placed]) -> None:
        order = {boundary: at for at, boundary in enumerate(survey.batch.sights)} if found else {}
        self.placed += [(order.get(each[0], len(order)), each) for each in found]

    def _examine(self, survey: Survey, values: bool = True) -> None:
        """Judge the lengths in use and, unless they are known to be right, the values."""
        sightings = drift.find_sightings(survey)
        doubtful = [each for each in sightings if each.wrong and each.overshoots]
        if (self.leaks and values) or doubtful:
            excuses = Excuses()
            drift.excuse(survey, sightings, excuses)
            wrong = self._search(survey, list(survey.alone), excuses)
            harmless = [each for each in doubtful if each.boundary.call not in wrong]
            sightings = [each for each in sightings if each not in harmless]
        self._add(
            survey,
            [wording.describe_drift(survey, d) for d in drift.find_drifts(survey, sightings)],
        )
        if survey is self.survey:
            self.sightings = sightings
        if rounding := drift.find_rounding(survey, sightings):
            self._add(survey, [wording.describe_rounding(survey, *rounding)])

    def _search(self, survey: Survey, items: list[int], excuses: Excuses) -> set[Call]:
        """Add the leaks; return the calls whose results are wrong."""
        for call, frames in find_births(survey).items():
            self._add(survey, [wording.describe_birth(survey, call, frames)] * self.leaks)
            excuses.calls[call] |= frames.keys()
        wrong: set[Call] = set()
        for part in self._parts(survey, items):
            if part is survey and wrong:
                break
            search = find_leaks(part, [item for item in items if item in part.alone], excuses)
            wrong |= search.wrong
            if self.leaks and search.leaks:
                self._add(survey, self._explain(part, search))
        return wrong

    def _parts(self, survey: Survey, items: list[int]) -> Iterator[Survey]:
        """Parts of a large batch, and last the whole, for a fault that needs all of it to show."""
        most = self.most_traced or len(survey.rows)
        size = min(max(_MOST_BYTES * len(survey.rows) // max(survey.batch.nbytes, 1), 2), most + 1)
        if size < len(survey.rows):
            longest = max(survey.alone, key=self.subject.counts.__getitem__)
            suspects = [item for item in wrong_results(survey, items) if item != longest]
            self._is_sampled |= len(suspects) > most
            suspects = suspects[:most]
            for start in range(0, len(suspects), size - 1):
                yield survey.part(sorted([longest, *suspects[start : start + size - 1]]))
        yield survey

    def _explain(self, survey: Survey, search: Search) -> list[Placed]:
        """Drop the differences that are no fault, and find the source of the others."""
        experiments, leaks = Experiments(survey, search), search.leaks
        if survey.conditions.training:
            known = {finding.stage for finding in self._faults() if finding.kind == "leak"}
            leaks = [leak for leak in leaks if self.runner.name(leak.call) not in known]
        for is_harmless in (experiments.random, experiments.rounding_noise):
            harmless = is_harmless(leaks)
            leaks = [leak for leak in leaks if leak.call not in harmless]
        mixing = experiments.mix_utterances(leaks)
        if not survey.conditions.training:
            return [
                wording.describe_leak(
                    survey, leak, "other utterances" if leak.call in mixing else "padding"
                )
                for leak in leaks
            ]
        # In training, statistics may span the batch. They may not count its padding.
        padded = experiments.count_padding([leak for leak in leaks if leak.call in mixing])
        return [
            wording.describe_leak(survey, leak, "padding", statistics=leak.call in mixing)
            for leak in leaks
            if leak.call in padded or leak.call not in mixing
        ]

    def _examine_autocast(self) -> None:
        """Look for what only 16 bits do, such as spoil lengths or overflow a mask."""
        try:
            survey = Survey(self.runner, self.rows, Conditions(autocast=True))
        except RuntimeError as error:
            self.notes.append(f"Checked in float32 only, since it fails under autocast: {error}")
            return
        survey.add_alone(self.rows)
        self._examine(survey)

    def _examine_training(self, first: Survey) -> None:
        """Look for what only training does: batch statistics, and changes of speed."""
        try:
            survey = self._training_survey(first)
        except Exception as error:
            self.notes.append(f"Training mode was not checked: {type(error).__name__}: {error}")
            return
        by_length = sorted(first.alone, key=self.subject.counts.__getitem__)
        if _changes_time(survey, first):
            most = 1 if self.most_traced and _returns_lengths(survey) else None
            survey.add_alone([*by_length[:-1][:most], by_length[-1]])
            self.survey = survey
            self._examine(survey, self.leaks and not self._ignores_width(survey, survey))
        elif self.leaks and not (_same_result(survey, first) or self._ignores_width(survey, first)):
            survey.add_alone([by_length[0], by_length[-1]])
            before = len(self.placed)
            self._search(survey, by_length[:1] if by_length[0] in survey.alone else [], Excuses())
            if any(len(finding.items) == 1 for _, (_, finding) in self.placed[before:]):
                del self.placed[before:]  # not a shared statistic: find all whom it affects
                survey = Survey(self.runner, self.rows, survey.conditions)
                survey.add_alone(by_length)
                self._search(survey, list(survey.alone), Excuses())

    def _training_survey(self, first: Survey) -> Survey:
        """The batch in training mode, with a random draw that changes its time axis if one does."""
        surveys: list[Survey] = []
        for draw in range(len(DRAWS)):
            conditions = replace(first.conditions, training=True, draw=draw)
            surveys.append(Survey(self.runner, self.rows, conditions))
            shapes = surveys[-1].batch.sights[RESULT].shapes.values()
            is_alike = not self.sizes or all(max(shape) in self.sizes for shape in shapes)
            if _changes_time(surveys[-1], first) and (is_alike or _returns_lengths(surveys[-1])):
                return surveys[-1]
            if not surveys[0].batch.outcome.is_random:
                break
        return next((each for each in surveys if _changes_time(each, first)), surveys[0])

    def _ignores_width(self, survey: Survey, located: Survey) -> bool:
        """Whether more padding changes nothing. Then statistics may span the batch as they like."""
        trained, layouts = survey.batch.result.tensors, located.layouts(RESULT)
        if not layouts or not trained.keys() >= layouts.keys():
            return False
        if self._faults() or not all(trained[path].isfinite().all() for path in layouts):
            return False
        try:
            wider = survey.record({ROOT}, self.subject.width // 2 + 1)[RESULT].tensors
            return not any(
                difference(
                    real_part(located, wider[path], layout, item),
                    real_part(located, trained[path], layout, item),
                    survey.tolerance(trained[path].dtype),
                    None,
                )
                for path, (layout, *_) in layouts.items()
                for item in layout.real
            )
        except Exception:  # some modules insist that the longest utterance fills the batch
            return False

    def _report(self, survey: Survey) -> Report:
        placed = [each for _, each in sorted(self.placed, key=lambda each: each[0])]
        findings = without_repeats([finding for _, finding in placed])
        if self._is_sampled:
            findings = [wording.of_a_sample(each, len(self.rows)) for each in findings]
        places = {(each.kind, each.stage): boundary for boundary, each in reversed(placed)}
        stages = len({self.runner.name(at.call) for at in survey.batch.sights if at.out})
        report = Report(findings, len(survey.alone), stages, self.notes)
        if self.pictures and self.survey.alone:
            found = [(places[each.kind, each.stage], each) for each in findings]
            report._panels = take_panels(self.survey, found)
        return report


def _returns_lengths(survey: Survey) -> bool:
    return bool(survey.batch.sights[RESULT].claims)


def _same_result(training: Survey, evaluation: Survey) -> bool:
    trained, evaluated = training.batch.result.tensors, evaluation.batch.result.tensors
    paths = evaluation.layouts(RESULT)
    return bool(paths) and all(p in trained and trained[p].equal(evaluated[p]) for p in paths)


def _changes_time(training: Survey, evaluation: Survey) -> bool:
    sights = evaluation.batch.sights
    return any(
        (sight.claims, sight.shapes) != (sights[at].claims, sights[at].shapes)
        for at, sight in training.batch.sights.items()
        if at in sights and sight.shapes.keys() == sights[at].shapes.keys()
    )
