"""Finding how each submodule has to be run to be exact.

The choices are the *rungs* of a ladder: untouched, masked, or on each utterance alone. A submodule
starts out masked, and moves down a rung whenever a comparison with running alone blames it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lengthwise.auditing.examination import Examination
from lengthwise.auditing.layout import EXACT, difference, stage_tolerance
from lengthwise.auditing.runner import Boundary
from lengthwise.errors import SealError, first_line
from lengthwise.padded import PaddedData
from lengthwise.probing.call import Call, in_float32, some_of
from lengthwise.probing.conventions import Convention
from lengthwise.probing.determinism import FixedDraws
from lengthwise.probing.nested import lineage
from lengthwise.probing.sandbox import Sandbox
from lengthwise.sealing import samples
from lengthwise.sealing.alone import takes_statistics, utterances
from lengthwise.sealing.operation import Unrepairable
from lengthwise.sealing.program import EVAL, Mode, Program
from lengthwise.sealing.repairing import ALONE, APART, UNTOUCHED, Calls
from lengthwise.sealing.results import Result, compare_the_rest, differ

# By path, why a submodule's present rung will not do.
Faults = dict[str, str]
# By row, what an utterance gives alone.
Truth = dict[int, Result]

_MOST_STEPS = 16
_MOST_ROUNDING = 5
_RESIZED = {"": "the size of its result does not follow from the input's length"}
_CAUSES = {
    "padding": "padding changes its real frames in a way that no mask repairs",
    "other utterances": "it mixes the utterances of a batch",
    "non-finite padding": "it turns padding into NaN or inf",
}


class Ladder:
    """Compares a program with running alone, and moves submodules down until the two agree.

    `half` is the 16-bit type in which it has to be compared, if it cannot run in float32.

    Attributes:
        coverage: By mode, what the program has been checked on since its rungs last changed.
    """

    def __init__(self, program: Program, padded: PaddedData, half: torch.dtype | None) -> None:
        self.program, self._plan, self._half = program, program.plans[0], half
        self.coverage: dict[Mode, samples.Coverage] = defaultdict(
            partial(samples.Coverage, program.plans)
        )
        # Modes in which chance or batch statistics make a batch differ from alone, with no fault.
        self._incomparable: set[Mode] = set()
        self._sample = samples.first_sample(padded, program.plans)
        self._tried: set[tuple[str, str]] = set()
        self._spared: set[str] = set()
        self._calls: Calls = set()

    def start(self, box: Sandbox, padded: PaddedData) -> None:
        """Verify the program for the first time."""
        truth = self._truth(box, self._sample)
        if len(truth) < len(self._sample.data):  # perhaps it takes no input longer than this batch
            self._sample = samples.first_sample(padded, self.program.plans, may_grow=False)
            truth = self._truth(box, self._sample)
        if len(truth) < 2:
            self.demote({"": "no sample gave a result with which to check it"}, to_the_end=True)
        self.verify(box, self._sample, truth)
        if self.program.rungs.get("") == ALONE:
            return
        self._spare_the_exact(box, truth)
        if any(map(_is_zero, self.program.module.parameters())):
            # Biases and gates that start at zero hide leaks that training will bring out.
            with Sandbox(self.program.module, padded.data.device) as trained:
                trained.swap_weights(_noise_if_zero)
                self.check(trained, [self._few()])
        # The shortest inputs often take another path. That matters only once such a one comes.
        least, width = self._plan.output.min_length, self._sample.width
        shortest = samples.sample(padded, [width, max(width // 4, least), least])
        if not any(self._compare(box, shortest, self._truth(box, shortest))):
            self.coverage[EVAL].counts[0].shortest = least

    def start_training(self, box: Sandbox, mode: Mode) -> None:
        """Verify a training mode, where statistics may span the batch but not count its padding."""
        rungs = self.program.rungs
        self._descend(lambda: self._blame(box, self._few(), mode))
        if not self._agrees_in_training(box, self._sample, mode):
            unpadded = samples.sample(self._sample, [self._sample.width] * 3)
            if self._agrees_in_training(box, unpadded, mode):  # so the padding is the cause
                self._descend(lambda: self._blame(box, self._sample, mode, repeats=True))
            if self.program.rungs is rungs or not self._agrees_in_training(box, self._sample, mode):
                self._incomparable.add(mode)
        if self.program.rungs is not rungs:
            self.verify(box, self._sample)
        self.coverage[mode].add(self._sample, self._calls)

    def _few(self) -> PaddedData:
        counts = sorted(self._sample.host_counts.tolist())
        return samples.sample(self._sample, [counts[-1], counts[len(counts) // 2], counts[0]])

    def check(
        self, box: Sandbox, batches: Sequence[PaddedData], mode: Mode = EVAL, quick: bool = False
    ) -> bool:
        """Verify the program on these batches. True if a submodule had to move.

        A training mode that cannot be compared with alone is audited instead, unless `quick`.
        """
        rungs, comparable = self.program.rungs, bool(mode) and mode not in self._incomparable
        for batch in batches:
            if not (comparable and self._agrees_in_training(box, batch, mode)):
                verified = self.verify(box, batch)
                if verified is not None and mode and (comparable or not quick):
                    self._descend(partial(self._blame, box, verified, mode, repeats=comparable))
            self.coverage[mode].add(batch, self._calls)
        if self.program.rungs is not rungs:
            self.verify(box, self._sample)
        return self.program.rungs is not rungs

    def verify(
        self, box: Sandbox, batch: PaddedData, known: Truth | None = None
    ) -> PaddedData | None:
        """Move submodules down until eval mode is exact. Returns the part that was compared."""
        truth = known or self._truth(box, batch)
        if 0 < len(truth) < len(batch.data):  # what fails alone says nothing about the program
            counts = batch.host_counts[list(truth)].tolist()
            batch = some_of(batch, list(truth), counts, max(counts))
            truth = self._truth(box, batch)
        if not truth:
            return None
        self._descend(lambda: self._faults(box, batch, truth))
        self.coverage[EVAL].add(batch, self._calls)
        return batch

    def _agrees_in_training(self, box: Sandbox, batch: PaddedData, mode: Mode) -> bool:
        """Whether the batch equals alone, batch statistics apart. Wrong sizes are faults."""
        mode = frozenset(each for each in mode if not takes_statistics(each))
        if len(truth := self._truth(box, batch, mode)) < len(batch.data):
            return False
        faults, error = self._compare(box, batch, truth, mode)
        # A module that states its own counts may draw them by chance.
        if faults and not (faults is _RESIZED and self.program.convention.kind == "padded"):
            self._descend(lambda: self._compare(box, batch, truth, mode)[0])
            faults, error = self._compare(box, batch, truth, mode)
        return not (faults or error)

    def _descend(self, find_faults: Callable[[], Faults]) -> None:
        for _ in range(_MOST_STEPS):
            if self.program.rungs.get("") == ALONE or not (faults := find_faults()):
                return
            self.demote(faults)
        self.demote({"": next(iter(faults.values()))}, to_the_end=True)

    def demote(self, faults: Faults, to_the_end: bool = False) -> None:
        """Give each of these submodules, or the one around it that runs alone, its next rung."""
        program, rungs = self.program, dict(self.program.rungs)
        holders = {p if (h := program.holder(p)) is None else h: why for p, why in faults.items()}
        for path, reason in holders.items():
            if path in self._spared and not to_the_end:
                self._spared.remove(path)
                del rungs[path]
                continue
            # Running alone did not help, so its arguments are at fault, or its caller's use of it.
            if rungs.get(path) == ALONE:
                reason = f"{program.reasons[path]}, in {program.title(path)}"
                path = next((p for p in lineage(path)[-2::-1] if p in self._plan.called), "")
            path, rung = next(
                each for each in self._options(path, to_the_end) if each not in self._tried
            )
            self._tried |= {(path, rung)} if rung != ALONE else set()
            rungs[path] = rung
            program.reasons[path] = reason
        program.rungs, program.masked = rungs, set()
        self.coverage.clear()

    def _options(self, path: str, to_the_end: bool) -> Iterator[tuple[str, str]]:
        if not to_the_end and path in self.program.spanning:
            yield path, APART
        elif not to_the_end and not self._exact.isdisjoint(lineage(path)):
            yield path, UNTOUCHED  # perhaps it is the repairs that break it
        yield path, ALONE

    @cached_property
    def _exact(self) -> set[str]:
        """The submodules that are given lengths, and are exact with no repair."""
        program = self.program
        if self._plan.convention.kind == "tensor" or not program.true_lengths:
            return set()
        with Sandbox(program.module, self._sample.data.device) as box:
            box.swap_weights(_noise_if_zero)
            call = Call.on(program.module, self._plan.convention, self._given(self._few()))
            examination = Examination(call, pictures=False)
            try:
                box.run(examination.run)
            except Exception:  # it does not run on a padded batch at all
                return set()
        views = examination.runs.batch.views
        told = {at.call for at in views if views[Boundary(at.call, False)].lengths}
        others = {at.call for at in views} - (examination.right & told)
        return set(map(examination.runner.name, told)) - set(map(examination.runner.name, others))

    def _spare_the_exact(self, box: Sandbox, truth: Truth) -> None:
        """Take the repairs off the submodules that are given lengths and mask themselves."""
        program = self.program
        # Behind a stride, a mask can be right for the sample's counts and wrong for others.
        candidates = program.masked - self._plan.strided - program.spanning - program.rungs.keys()
        if not (spared := {path for path in candidates if self._exact.intersection(lineage(path))}):
            return
        before = program.rungs, program.masked
        program.rungs, program.masked = {**dict.fromkeys(spared, UNTOUCHED), **before[0]}, set()
        is_wrong = any(self._compare(box, self._sample, truth))
        if is_wrong or self._blame(box, self._few(), gradients=True):
            program.rungs, program.masked = before
        else:
            self._spared = spared

    def _result(self, box: Sandbox, run: Any, batch: PaddedData, mode: Mode) -> Result:
        draws = FixedDraws(rows=len(batch.data))
        return box.run(partial(run, self._given(batch)), draws, training=mode)

    def _given(self, batch: PaddedData) -> PaddedData:
        return batch if self._half else in_float32(batch)

    def _run(self, batch: PaddedData) -> Any:
        output, calls = self.program.run(batch)
        self._calls = calls
        return output

    def _truth(self, box: Sandbox, batch: PaddedData, mode: Mode = EVAL) -> Truth:
        """The results of those utterances that run alone and give some finite value."""
        truth = {}
        for row, utterance in enumerate(utterances(batch)):
            try:
                result = self._result(box, self.program.alone, utterance, mode)
                (values,) = result.rows()
            except Exception:  # most often it is shorter than a kernel
                continue
            if values.isfinite().any():
                truth[row] = result
        return truth

    def _tolerance(self, truth: Truth) -> float:
        types = {each.main.data.dtype for each in truth.values()} | {self._half or torch.float32}
        return 2 * max(map(stage_tolerance, types))

    def _compare(
        self, box: Sandbox, batch: PaddedData, truth: Truth, mode: Mode = EVAL
    ) -> tuple[Faults, float]:
        """Why the pass fails or has wrong sizes, and else its error if above the tolerance."""
        try:
            result = self._result(box, self._run, batch, mode)
            found, tolerance = result.rows(), self._tolerance(truth)
            rest, shared = compare_the_rest(result, truth, tolerance, self.program.is_relative)
            if shared and self._count_padding(box, batch, result, shared, tolerance, mode):
                return {"": "a loss that it returns counts the padding"}, 0
        except SealError:
            raise
        except (Exception, Unrepairable) as error:
            return failure(error), 0
        true = {row: each.rows()[0] for row, each in truth.items()}
        if any(row >= len(found) or found[row].shape != true[row].shape for row in true):
            return _RESIZED, 0
        gaps = [difference(found[row], true[row], tolerance, None) for row in true]
        return {}, max([rest, *(gap.relative for gap in gaps if gap)])

    def _count_padding(
        self,
        box: Sandbox,
        batch: PaddedData,
        result: Result,
        paths: list[str],
        tolerance: float,
        mode: Mode,
    ) -> bool:
        """A loss has no row to compare with running alone, but more padding must not change it."""
        counts = batch.host_counts.tolist()
        wider = some_of(batch, range(len(counts)), counts, batch.width * 9 // 8 + 8)
        again = self._result(box, lambda given: self.program.run(given)[0], wider, mode)
        # What it draws in training may depend on the width, and then nothing can be told.
        if mode and any(map(partial(differ, tolerance=tolerance), again.rows(), result.rows())):
            return False
        before, after = result.tensors(), again.tensors()
        return any(differ(after[path], before[path], tolerance) for path in paths)

    def _faults(self, box: Sandbox, batch: PaddedData, truth: Truth) -> Faults:
        faults, error = self._compare(box, batch, truth)
        if not error or (faults := self._blame(box, batch)):
            return faults
        # Rounding adds up from stage to stage. In 16 bits, or on an unlucky utterance of a model
        # that has been shown exact, that is no fault if the audit blames no stage.
        tolerance = self._tolerance(truth)
        if (tolerance > EXACT or batch is not self._sample) and error <= _MOST_ROUNDING * tolerance:
            return {}
        return {"": f"its result differs by {error:.1g} of its scale"}

    def _blame(
        self,
        box: Sandbox,
        batch: PaddedData,
        mode: Mode = EVAL,
        gradients: bool = False,
        repeats: bool = False,
    ) -> Faults:
        call = Call.on(self.program, Convention("padded"), self._given(batch))
        # A model's own wrong lengths are no fault while its values are exact.
        examination = Examination(
            call, self.program.module, drift=False, gradients=gradients, pictures=False
        )
        examination.repeats_in_training = repeats
        try:
            findings = box.run(examination.run, training=mode).findings
        except SealError:
            raise
        except (Exception, Unrepairable) as error:
            return failure(error)
        in_mode = [each for each in findings if each.training == bool(mode)]
        return {each.stage: _CAUSES[each.source] for each in in_mode if each.source}


def failure(error: BaseException) -> Faults:
    """The fault that an error of a repaired pass shows."""
    cause = f"it fails on a padded batch ({type(error).__name__}: {first_line(error).rstrip('.')})"
    return {
        vars(error).get("failed_in", ""): str(error) if isinstance(error, Unrepairable) else cause
    }


def _is_zero(weight: Tensor) -> bool:
    return weight.is_floating_point() and not weight.any()


def _noise_if_zero(weight: Tensor) -> Tensor:
    if not _is_zero(weight):
        return weight
    generator = torch.Generator().manual_seed(0)
    return 0.1 * torch.randn(weight.shape, generator=generator, device="cpu").to(weight)
