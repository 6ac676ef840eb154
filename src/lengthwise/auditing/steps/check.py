"""Checking one step on one batch: what the callbacks and `lengthwise audit` share."""

import copy
import gc
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from lengthwise.auditing.report import Report
from lengthwise.auditing.steps import data_checks
from lengthwise.auditing.steps.batches import Fields
from lengthwise.auditing.steps.capture import Capture, inside_compiled
from lengthwise.auditing.steps.replay import replay
from lengthwise.auditing.steps.timeline import Timeline
from lengthwise.errors import ConfigError
from lengthwise.padded import PaddedData
from lengthwise.probing.reachable import is_sealed, no_such_submodule, shown_name
from lengthwise.probing.sandbox import Sandbox
from lengthwise.torch_private import is_compiled_function

NO_INPUTS = (
    "The batch has no padded input with lengths that could be recognised. Say where they are "
    "with inputs= and lengths=, as dotted paths."
)


@dataclass(frozen=True)
class Scope:
    """Which stages, which fields of the batch, and at most how many of its utterances."""

    stages: tuple[str, ...] | None = None
    fields: Fields = field(default_factory=Fields)
    max_utterances: int | None = None

    def validate(self, model: nn.Module) -> None:
        """Refuse stages that the model does not have, or that cannot be run by themselves."""
        names = {shown_name(name): module for name, module in model.named_modules()}
        seals = [name for name, module in names.items() if is_sealed(module)]
        for stage in self.stages or ():
            if outer := next((name for name in seals if stage.startswith(f"{name}.")), None):
                raise ConfigError(
                    f"stages= names {stage!r}, which is repaired only while the sealed {outer!r} "
                    f"runs it. Name {outer!r}."
                )
            if stage not in names:
                raise no_such_submodule(model, stage, "stages=")


class StepCheck:
    """Watches a step run on `padded`, the input found in its batch, and then audits it."""

    def __init__(self, model: nn.Module, padded: PaddedData, scope: Scope) -> None:
        self.model, self.padded, self.scope = model, padded, scope
        self.rows = _evenly_by_length(padded.host_counts.tolist(), scope.max_utterances)
        self.capture = Capture(model, len(padded.data), self.rows, scope.stages)
        self.timeline = Timeline(padded, self.rows)
        # What a rehearsal raised.
        self.failure: Exception | None = None

    def is_hidden(self, step: Callable[..., Any]) -> bool:
        """Whether compilation hides the stages, so that only a rehearsal can show them."""
        hidden = inside_compiled(self.model) if self.scope.stages else set()
        names = {
            shown_name(name)
            for name, module in self.model.named_modules()
            if id(module) not in hidden
        }
        return is_compiled_function(step) or not names >= set(self.scope.stages or ())

    def rehearse(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Run the step on the side: on a copy of the batch, uncompiled, leaving no trace."""

        def watched() -> None:
            with self.capture.watching(is_eager=True):
                step(*copy.deepcopy(args), **kwargs)

        with Sandbox(self.model, self.padded.data.device) as sandbox:
            try:
                sandbox.run(watched, training=True)
            except Exception as error:  # the calls made so far may well show why
                self.failure = error

    def report(self, **options: Any) -> Report:
        """Audit the calls that were seen, with the options of `Examination`."""
        with ExitStack() as stack:
            # The many short-lived records would set off a full collection, dearer than the audit.
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            report = replay(self.capture.calls, self.timeline, **options)
        called = {seen.name for seen in self.capture.calls if seen.call.stage is not None}
        if missed := [stage for stage in self.scope.stages or () if stage not in called]:
            report.notes.append(f"The step did not call {', '.join(missed)} on a padded tensor.")
        elif not called:
            report.notes.append("The step called no submodule on a tensor of the batch.")
        if self.failure:
            report.notes.append(f"The step failed: {type(self.failure).__name__}: {self.failure}")
        return report

    def check_loader(self, batch: Any, sample_rate: int | None, report: Report) -> None:
        """Add what is wrong with the batch itself, if its loader says where it came from."""
        origins = getattr(batch, "origins", None)
        if origins is not None and sample_rate:
            report.findings[:0] = data_checks.check_loader(
                self.padded, origins, self.rows, sample_rate
            )

    def ctc_warning(self, data: Any = None) -> str | None:
        """Too few frames for CTC: in the training corpus of a `SpeechDataModule`, or the batch."""
        scored = [axis for axis in self.timeline.axes if axis.width in self.capture.ctc_shape]
        if not scored:
            return None
        has_corpus = hasattr(data, "corpora") and self.padded.data.ndim == 2
        if has_corpus and data.tokenizer and scored[-1].is_unbroken:
            # Some stages fail on other lengths; the batch can still be checked.
            with suppress(RuntimeError, ValueError):
                found = (
                    data_checks.ctc_room_in_corpus(
                        scored[-1].frames_for, corpus, data.tokenizer.encode, data.sample_rate
                    )
                    for corpus in data.corpora("train").values()
                    if corpus.has_text
                )
                return " ".join(filter(None, found)) or None
        return data_checks.ctc_room_in_batch(scored[-1], self.capture.ctc_needs, self.padded.ids)


def _evenly_by_length(counts: list[int], most: int | None) -> list[int]:
    """The longest utterance, the shortest, and others evenly between them, in batch order."""
    by_length = sorted(range(len(counts)), key=counts.__getitem__)
    number = min(most or len(counts), len(counts))
    return sorted({by_length[round(at)] for at in np.linspace(len(counts) - 1, 0, number)})
