"""Finding each submodule's rung: untouched, masked or alone, the first that is shown exact."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lengthwise.auditing.examination import Examination
from lengthwise.auditing.layout import EXACT, difference, stage_tolerance
from lengthwise.auditing.runner import Boundary
from lengthwise.errors import SealError
from lengthwise.padded import PaddedData
from lengthwise.probing.call import Call, in_float32, some_of
from lengthwise.probing.conventions import Convention
from lengthwise.probing.determinism import FixedDraws
from lengthwise.probing.sandbox import Sandbox
from lengthwise.sealing import samples
from lengthwise.sealing.alone import utterances
from lengthwise.sealing.operation import Unrepairable
from lengthwise.sealing.program import Program, lineage
from lengthwise.sealing.repairing import ALONE, APART, UNTOUCHED, Calls

# By path, why a submodule's present rung will not do.
Faults = dict[str, str]
# By row, what an utterance gives alone.
Truth = dict[int, Tensor]

_MOST_STEPS = 16
_MOST_ROUNDING = 5
_CAUSES = {
    "padding": "padding changes its real frames in a way that no mask repairs",
    "other utterances": "it mixes the utterances of a batch",
    "non-finite padding": "it turns padding into NaN or inf",
}


class Ladder:
    """Compares a program with running alone, and moves submodules down until the two agree.

    `half` is the 16-bit type in which it has to be compared, if it cannot run in float32.

    Attributes:
        coverage: What the program has been checked on since its rungs last changed.
    """

    def __init__(self, program: Program, padded: PaddedData, half: torch.dtype | None) -> None:
        assert program.plan is not None
        self.program, self._plan, self._half = program, program.plan, half
        self.coverage = samples.Coverage(self._plan)
        self._sample = samples.first_sample(padded, self._plan)
        self._tried: set[tuple[str, str]] = set()
        self._spared: set[str] = set()
        self._calls: Calls = set()

    def start(self, box: Sandbox, padded: PaddedData) -> None:
        """Verify the program for the first time."""
        truth = self._truth(box, self._sample)
        if len(truth) < len(self._sample.data):  # perhaps it takes no input longer than this batch
            self._sample = samples.first_sample(padded, self._plan, may_grow=False)
            truth = self._truth(box, self._sample)
        if len(truth) < 2:
            self.demote({"": "no sample gave a result with which to check it"}, to_the_end=True)
        self.verify(box, self._sample, truth)
        if self.program.rungs.get("") == ALONE:
            return
        self._spare_the_exact(box, truth)
        # The shortest inputs often take another path. That matters only once such a one comes.
        least, width = self._plan.output.min_length, self._sample.width
        shortest = samples.sample(padded, [width, max(width // 4, least), least])
        if not self._faults(box, shortest, self._truth(box, shortest), blame=False):
            self.coverage.shortest = least

    def check(self, box: Sandbox, batches: Sequence[PaddedData]) -> bool:
        """Verify the program on these batches. True if a submodule had to move."""
        rungs = self.program.rungs
        for batch in batches:
            self.verify(box, batch)
        if self.program.rungs is not rungs:
            self.verify(box, self._sample)
        return self.program.rungs is not rungs

    def verify(self, box: Sandbox, batch: PaddedData, known: Truth | None = None) -> None:
        """Move submodules down until the batch is exact."""
        truth = known or self._truth(box, batch)
        if len(truth) < len(batch.data):  # what fails alone says nothing about the program
            batch = some_of(batch, sorted({*truth, int(batch.host_counts.argmax())}))
            truth = self._truth(box, batch)
        if truth:
            self._descend(lambda: self._faults(box, batch, truth))
            self.coverage.add(batch)
            self.coverage.calls |= self._calls

    def verify_training(self, box: Sandbox) -> None:
        """Audit training mode, where statistics may span the batch but not count its padding."""
        counts = sorted(self._sample.host_counts.tolist())
        batch = samples.sample(self._sample, [counts[-1], counts[len(counts) // 2], counts[0]])
        rungs = self.program.rungs
        self._descend(lambda: self._blame(box, batch, training=True))
        self.check(box, [self._sample] * (self.program.rungs is not rungs))

    def _descend(self, find_faults: Callable[[], Faults]) -> None:
        for _ in range(_MOST_STEPS):
            if self.program.rungs.get("") == ALONE or not (faults := find_faults()):
                return
            self.demote(faults)
        self.demote({"": next(iter(faults.values()))}, to_the_end=True)

    def demote(self, faults: Faults, to_the_end: bool = False) -> None:
        """Give each of these submodules, or the one that answers for it, its next rung."""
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
        self.coverage = samples.Coverage(self._plan)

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
            # Biases and gates that start at zero hide leaks that training will bring out.
            box.swap_weights(lambda w: w if w.any() or not w.is_floating_point() else _noise(w))
            call = Call.on(program.module, self._plan.convention, self._given(self._sample))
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
        """Leave untouched what masks itself. Behind a stride its mask might be right by luck."""
        program = self.program
        candidates = program.masked - self._plan.strided - program.spanning - program.rungs.keys()
        if not (spared := {path for path in candidates if self._exact.intersection(lineage(path))}):
            return
        before = program.rungs, program.masked
        program.rungs, program.masked = {**dict.fromkeys(spared, UNTOUCHED), **before[0]}, set()
        if self._faults(box, self._sample, truth, False) or self._blame(
            box, self._sample, gradients=True
        ):
            program.rungs, program.masked = before
        else:
            self._spared = spared

    def _rows(self, box: Sandbox, run: Any, batch: PaddedData) -> list[Tensor]:
        output = box.run(partial(run, self._given(batch)), FixedDraws(rows=len(batch.data)))
        return output.unpad() if isinstance(output, PaddedData) else list(output)

    def _given(self, batch: PaddedData) -> PaddedData:
        return batch if self._half else in_float32(batch)

    def _run(self, batch: PaddedData) -> Any:
        output, calls = self.program.run(batch)
        self._calls = calls
        return output

    def _truth(self, box: Sandbox, batch: PaddedData) -> Truth:
        """The results of those utterances that run alone and give some finite value."""
        truth = {}
        for row, utterance in enumerate(utterances(batch)):
            try:
                (result,) = self._rows(box, self.program.alone, utterance)
            except Exception:  # most often it is shorter than a kernel
                continue
            if result.isfinite().any():
                truth[row] = result
        return truth

    def _faults(self, box: Sandbox, batch: PaddedData, truth: Truth, blame: bool = True) -> Faults:
        try:
            found = self._rows(box, self._run, batch)
        except SealError:
            raise
        except (Exception, Unrepairable) as error:
            return failure(error)
        if any(row >= len(found) or found[row].shape != truth[row].shape for row in truth):
            return {"": "the size of its result does not follow from the input's length"}
        types = {each.dtype for each in truth.values()} | {self._half or torch.float32}
        tolerance = 2 * max(map(stage_tolerance, types))
        gaps = [difference(found[row], truth[row], tolerance, None) for row in truth]
        if not (error := max((gap.relative for gap in gaps if gap), default=0)):
            return {}
        faults = self._blame(box, batch) if blame else {}
        # Rounding adds up from stage to stage. In 16 bits, or on an unlucky utterance of a model
        # that has been shown exact, that is no fault if the audit blames no stage.
        forgives = blame and (tolerance > EXACT or batch is not self._sample)
        if not faults and forgives and error <= _MOST_ROUNDING * tolerance:
            return {}
        return faults or {"": f"its result differs by {error:.1g} of its scale"}

    def _blame(
        self, box: Sandbox, batch: PaddedData, training: bool = False, gradients: bool = False
    ) -> Faults:
        call = Call.on(self.program, Convention("padded"), self._given(batch))
        # A model's own wrong lengths are no fault while its values are exact.
        examination = Examination(
            call, self.program.module, drift=False, gradients=gradients, pictures=False
        )
        try:
            findings = box.run(examination.run, training=training).findings
        except SealError:
            raise
        except (Exception, Unrepairable) as error:
            return failure(error)
        return {f.stage: _CAUSES[f.source] for f in findings if f.source and f.training == training}


def failure(error: BaseException) -> Faults:
    """The fault that an error of a repaired pass shows."""
    first_line = str(error).partition("\n")[0].rstrip(".")
    cause = f"it fails on a padded batch ({type(error).__name__}: {first_line})"
    return {
        vars(error).get("failed_in", ""): str(error) if isinstance(error, Unrepairable) else cause
    }


def _noise(like: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return 0.1 * torch.randn(like.shape, generator=generator, device="cpu").to(like)
