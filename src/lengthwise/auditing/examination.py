"""The course of an audit: eval mode, then autocast, then training mode."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, replace

from torch.nn.parameter import is_lazy

from lengthwise.auditing import lengths_in_use, wording
from lengthwise.auditing.drift import rounding_finding
from lengthwise.auditing.experiments import Experiments
from lengthwise.auditing.findings import Finding, without_repeats
from lengthwise.auditing.gradients import gradient_errors
from lengthwise.auditing.layout import EXACT, difference
from lengthwise.auditing.leaks import (
    ExplainedDifferences,
    Search,
    find_leaks,
    real_part,
    wrong_results,
)
from lengthwise.auditing.nonfinite import find_nonfinite, is_finite_alone
from lengthwise.auditing.paired_runs import RESULT, PairedRuns
from lengthwise.auditing.panels import take_panels
from lengthwise.auditing.report import Report
from lengthwise.auditing.runner import ROOT, Boundary, Conditions, Runner, Stack
from lengthwise.auditing.wording import Placed
from lengthwise.errors import ConfigError, first_line
from lengthwise.padded.data import name_utterances
from lengthwise.probing.call import Call
from lengthwise.probing.determinism import DRAWS
from lengthwise.probing.sandbox import Sandbox

# A search keeps copies of activations. A batch that has more is searched in parts.
_MOST_BYTES = 2**30
_STRICTER = 10


@dataclass
class Examination:
    """One audit of a call.

    Args:
        call: What to audit.
        owner: The module or function whose submodules are blamed, if not the call's own stage.
        name: Its dotted name in a larger model.
        drift: Whether to judge the lengths in use.
        leaks: Whether to look for leaks.
        gradients: Whether to compare gradients too.
        pictures: Whether to keep what the report's plot needs.
        most_traced: For a quick check, how many of the utterances with wrong results to trace.
        sizes: The axis sizes of a real result. A random draw that gives these again is preferred.
        all_ranks: Whether every rank is doing this, so that sharded weights can be gathered.
        repeats_in_training: Whether training is known to equal alone where there is no padding.

    Attributes:
        runs: After `run`, the batch and its utterances alone: in training mode if that changes
            the time axis, and otherwise in eval mode.
        in_use: The lengths in use in those runs.
        right: The calls whose results were compared in eval mode, and are right.
    """

    call: Call
    owner: object = None
    name: str = ""
    drift: bool = True
    leaks: bool = True
    gradients: bool = False
    pictures: bool = True
    most_traced: int | None = None
    sizes: Set[int] = frozenset()
    all_ranks: bool = False
    repeats_in_training: bool = False

    def run(self) -> Report:
        call, self.rows = self.call, sorted(self.call.counts)
        self.in_use: list[lengths_in_use.SeenLengths] = []
        self.placed: list[tuple[int, Placed]] = []
        self.notes: list[str] = []
        self.right: set[Stack] = set()
        self._is_sampled = False
        self._augmenters: set[str] = set()
        owner = call.stage if self.owner is None else self.owner
        with Sandbox(owner, call.signal.device, self.all_ranks) as sandbox:
            if any(is_lazy(weight) for m in sandbox.modules for weight in m.parameters(False)):
                raise ConfigError("The module has lazy parameters. Run it once, then audit it.")
            # Reversed, so that nothing which a hook kept from a real pass fits this one.
            backward, again = self.rows[::-1], sandbox.is_outermost and not self.most_traced
            sandbox.judge_hooks(lambda: call.select(backward, call.width)(), again)
            self.runner = Runner(call, sandbox, self.name)
            first = self.runs = self._first_runs()
            first.add_alone(self.rows)
            self._note_gaps(first)
            if not first.alone:
                return Report(notes=self.notes)
            if self.leaks and not first.batch.observed.is_random and (cut := first.cut_short()):
                self._add(first, [wording.describe_cut(first, cut)])
            self._examine(first)
            if self.gradients and not self._faults():
                self._examine_gradients(first)
            if call.autocast and not first.conditions.autocast and not self._faults():
                self._examine_autocast()
            if sandbox.training:
                self._examine_training(first)
            return self._report(first)

    def _examine_gradients(self, runs: PairedRuns) -> None:
        if ROOT not in self.right:
            self.notes.append("Gradients were not compared, since the values differ by chance.")
            return
        try:
            errors = gradient_errors(runs)
        except RuntimeError as error:  # a reentrant checkpoint, or a function with no derivative
            self.notes.append(f"Gradients were not compared: {error}")
            return
        if errors:
            self._add(runs, [wording.describe_gradients(runs, errors)])
        elif errors is None:
            self.notes.append("Gradients were not compared: no parameter has one.")

    def _first_runs(self) -> PairedRuns:
        """Without autocast if the module allows it: a leak is then far above the rounding."""
        try:
            return PairedRuns(self.runner, self.rows, Conditions())
        except Exception:
            if not (self.call.autocast or self.runner.sandbox.training):
                raise
        lowered = Conditions(autocast=bool(self.call.autocast))
        if self.runner.sandbox.training:  # eval mode may need statistics from one batch
            PairedRuns(self.runner, self.rows, replace(lowered, training=True))
            self.runner.sandbox.keep_state()
        return PairedRuns(self.runner, self.rows, lowered)

    def _note_gaps(self, runs: PairedRuns) -> None:
        if runs.refused:
            who = name_utterances(sorted(runs.refused), self.call.ids)
            error = next(iter(runs.refused.values()))
            cause = f"{type(error).__name__}: {first_line(error)}"
            self.notes.append(f"Not checked, since the module fails on them alone: {who}. {cause}")
        if self.call.width and not self.call.has_padding():
            self.notes.append("The batch has no padding: only leaks between utterances can show.")
        if runs.needs_width:
            self.notes.append(
                "The module takes one width only, so utterances kept their padding alone."
            )
        if spoilt := [item for item in runs.alone if not is_finite_alone(runs, item)]:
            who = name_utterances(spoilt, self.call.ids)
            self.notes.append(
                f"The result holds NaN or inf even alone, which can hide faults: {who}."
            )
        if runs.alone and not runs.layouts(RESULT):
            self.notes.append("The result has no batch axis, so only submodules can be compared.")

    def _faults(self) -> list[Finding]:
        return [finding for _, (_, finding) in self.placed if finding.kind != "rounding"]

    def _add(self, runs: PairedRuns, found: list[Placed]) -> None:
        order = {boundary: at for at, boundary in enumerate(runs.batch.views)} if found else {}
        self.placed += [(order.get(each[0], len(order)), each) for each in found]

    def _examine(self, runs: PairedRuns, values: bool = True) -> None:
        """Judge the lengths in use and, unless they are known to be right, the values."""
        seen = lengths_in_use.find_lengths_in_use(runs) if self.drift else []
        doubtful = [each for each in seen if each.wrong and each.is_doubtful]
        if (self.leaks and values) or doubtful:
            explained = ExplainedDifferences()
            lengths_in_use.explain_differences(runs, seen, explained)
            wrong = self._search(runs, list(runs.alone), explained)
            harmless = [each for each in doubtful if each.boundary.call not in wrong]
            seen = [each for each in seen if each not in harmless]
        self._add(
            runs, [wording.describe_drift(runs, d) for d in lengths_in_use.find_drifts(runs, seen)]
        )
        if runs is self.runs:
            self.in_use = seen
        if rounding := lengths_in_use.find_rounding(runs, seen):
            finding = rounding_finding(wording.place(runs, rounding[0]), rounding[1])
            self._add(runs, [(Boundary(rounding[0], True), finding)])

    def _search(
        self, runs: PairedRuns, items: list[int], explained: ExplainedDifferences
    ) -> set[Stack]:
        """Add the leaks; return the calls whose results are wrong."""
        for call, frames in find_nonfinite(runs).items():
            self._add(runs, [wording.describe_nonfinite(runs, call, frames)] * self.leaks)
            explained.calls[call] |= frames.keys()
        wrong: set[Stack] = set()
        for part in self._parts(runs, items):
            if part is runs and wrong:
                break
            traced = [item for item in items if item in part.alone]
            search = find_leaks(part, traced, explained)
            if search.error > EXACT and not search.wrong and not part.batch.observed.halves:
                # No stage is off by much, so one that is off by a little is amplified later.
                part.strictness = _STRICTER
                search = find_leaks(part, traced, explained)
                if not search.wrong:
                    self.notes.append(
                        f"The result differs from alone by {search.error:.1g} of its scale, from "
                        "rounding errors that later stages amplify."
                    )
            wrong |= search.wrong
            if runs is self.runs and not runs.conditions.training:
                self.right = search.right
            if self.leaks and search.leaks:
                self._add(runs, self._explain(part, search))
        return wrong

    def _parts(self, runs: PairedRuns, items: list[int]) -> Iterator[PairedRuns]:
        """Parts of a large batch, and last the whole, for a fault that needs all of it to show."""
        most = self.most_traced or len(runs.rows)
        size = min(max(_MOST_BYTES * len(runs.rows) // max(runs.batch.nbytes, 1), 2), most + 1)
        if size < len(runs.rows):
            longest = max(runs.alone, key=self.call.counts.__getitem__)
            suspects = [item for item in wrong_results(runs, items) if item != longest]
            self._is_sampled |= len(suspects) > most
            suspects = suspects[:most]
            for start in range(0, len(suspects), size - 1):
                yield runs.part(sorted([longest, *suspects[start : start + size - 1]]))
        yield runs

    def _explain(self, runs: PairedRuns, search: Search) -> list[Placed]:
        """Drop the differences that are no fault, and find the source of the others."""
        experiments, leaks = Experiments(runs, search), search.leaks
        if runs.conditions.training:
            known = {finding.stage for finding in self._faults() if finding.kind == "leak"}
            leaks = [leak for leak in leaks if self.runner.name(leak.call) not in known]
        augmenters = experiments.random(leaks)
        if runs.draws_alike():  # then randomness cannot explain the difference
            augmenters -= experiments.read_padding([k for k in leaks if k.call in augmenters])
        self._augmenters |= {self.runner.name(call) or "the module" for call in augmenters}
        leaks = [leak for leak in leaks if leak.call not in augmenters]
        noisy = experiments.rounding_noise(leaks)
        leaks = [leak for leak in leaks if leak.call not in noisy]
        mixing = experiments.mix_utterances(leaks)
        if not runs.conditions.training:
            return [
                wording.describe_leak(
                    runs, leak, "other utterances" if leak.call in mixing else "padding"
                )
                for leak in leaks
            ]
        # In training, statistics may span the batch. They may not count its padding.
        padded = experiments.count_padding([leak for leak in leaks if leak.call in mixing])
        return [
            wording.describe_leak(runs, leak, "padding", statistics=leak.call in mixing)
            for leak in leaks
            if leak.call in padded or leak.call not in mixing
        ]

    def _examine_autocast(self) -> None:
        """Look for what only 16 bits do, such as spoil lengths or overflow a mask."""
        try:
            runs = PairedRuns(self.runner, self.rows, Conditions(autocast=True))
        except RuntimeError as error:
            self.notes.append(f"Checked in float32 only, since it fails under autocast: {error}")
            return
        runs.add_alone(self.rows)
        self._examine(runs)

    def _examine_training(self, first: PairedRuns) -> None:
        """Look for what only training does: batch statistics, and changes of speed."""
        try:
            runs = self._training_runs(first)
        except Exception as error:
            self.notes.append(f"Training mode was not checked: {type(error).__name__}: {error}")
            return
        by_length = sorted(first.alone, key=self.call.counts.__getitem__)
        if _changes_time(runs, first):
            most = 1 if self.most_traced and _returns_lengths(runs) else None
            runs.add_alone([*by_length[:-1][:most], by_length[-1]])
            self.runs = runs
            self._examine(runs, self.leaks and not self._ignores_width(runs, runs))
        elif self.leaks and not (_same_result(runs, first) or self._ignores_width(runs, first)):
            runs.add_alone([by_length[0], by_length[-1]])
            before = len(self.placed)
            self._search(
                runs, by_length[:1] if by_length[0] in runs.alone else [], ExplainedDifferences()
            )
            if any(len(finding.items) == 1 for _, (_, finding) in self.placed[before:]):
                del self.placed[before:]  # not a shared statistic: find all whom it affects
                runs = PairedRuns(self.runner, self.rows, runs.conditions)
                runs.add_alone(by_length)
                self._search(runs, list(runs.alone), ExplainedDifferences())

    def _training_runs(self, first: PairedRuns) -> PairedRuns:
        """The batch in training mode, with a random draw that changes its time axis if one does."""
        tried: list[PairedRuns] = []
        for draw in range(len(DRAWS)):
            conditions = replace(first.conditions, training=True, draw=draw)
            tried.append(PairedRuns(self.runner, self.rows, conditions))
            shapes = tried[-1].batch.views[RESULT].shapes.values()
            is_alike = not self.sizes or all(max(shape) in self.sizes for shape in shapes)
            if _changes_time(tried[-1], first) and (is_alike or _returns_lengths(tried[-1])):
                return tried[-1]
            if not tried[0].batch.observed.is_random:
                break
        return next((each for each in tried if _changes_time(each, first)), tried[0])

    def _ignores_width(self, runs: PairedRuns, located: PairedRuns) -> bool:
        """Whether more padding changes nothing. Then utterances may differ from alone by chance."""
        trained, layouts = runs.batch.result.tensors, located.layouts(RESULT)
        if self.repeats_in_training or not layouts or not trained.keys() >= layouts.keys():
            return False
        if self._faults() or not all(trained[path].isfinite().all() for path in layouts):
            return False
        try:
            wider = runs.record({ROOT}, self.call.width // 2 + 1)[RESULT].tensors
            return not any(
                difference(
                    real_part(located, wider[path], layout, item),
                    real_part(located, trained[path], layout, item),
                    runs.tolerance(trained[path].dtype),
                    None,
                )
                for path, (layout, *_) in layouts.items()
                for item in layout.real
            )
        except Exception:  # some modules insist that the longest utterance fills the batch
            return False

    def _report(self, runs: PairedRuns) -> Report:
        placed = [each for _, each in sorted(self.placed, key=lambda each: each[0])]
        findings = without_repeats([finding for _, finding in placed])
        if self._is_sampled:
            findings = [wording.of_a_sample(each, len(self.rows)) for each in findings]
        if self._augmenters and self.leaks and not self.most_traced:
            names = ", ".join(sorted(self._augmenters))
            self.notes.append(f"Values that depend on random draws were not compared: {names}.")
        places = {(each.kind, each.stage): boundary for boundary, each in reversed(placed)}
        stages = len({self.runner.name(at.call) for at in runs.batch.views if at.out})
        report = Report(findings, len(runs.compared()), stages, self.notes)
        if self.pictures and self.runs.alone:
            found = [(places[each.kind, each.stage], each) for each in findings]
            report._panels = take_panels(self.runs, found)
        return report


def _returns_lengths(runs: PairedRuns) -> bool:
    return bool(runs.batch.views[RESULT].lengths)


def _same_result(training: PairedRuns, evaluation: PairedRuns) -> bool:
    trained, evaluated = training.batch.result.tensors, evaluation.batch.result.tensors
    paths = evaluation.layouts(RESULT)
    return bool(paths) and all(p in trained and trained[p].equal(evaluated[p]) for p in paths)


def _changes_time(training: PairedRuns, evaluation: PairedRuns) -> bool:
    views = evaluation.batch.views
    return any(
        (view.lengths, view.shapes) != (views[at].lengths, views[at].shapes)
        for at, view in training.batch.views.items()
        if at in views and view.shapes.keys() == views[at].shapes.keys()
    )
