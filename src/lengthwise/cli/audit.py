"""`lengthwise audit`: the checks on a configured model and its data, with no training."""

import argparse
import inspect
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import islice, product
from typing import Any

import lightning as L
from lightning.pytorch.utilities.model_helpers import is_overridden

from lengthwise.auditing import Report
from lengthwise.auditing.findings import without_ignored, without_repeats
from lengthwise.auditing.steps.check import NO_INPUTS, Scope, StepCheck
from lengthwise.callbacks.checks import Check, checks_of
from lengthwise.cli.messages import in_short
from lengthwise.cli.train import SpeechCLI, build
from lengthwise.errors import ConfigError

# By split: the stage to set up, and the step to run.
_SPLITS = {
    "train": ("fit", "training_step"),
    "val": ("validate", "validation_step"),
    "test": ("test", "test_step"),
    "predict": ("predict", "predict_step"),
}


def run(argv: list[str]) -> int:
    """Audit the step of the first split that has data. Returns 0, or 1 if there are faults."""
    parser = _parser()
    arguments, options = parser.parse_known_args(argv)
    if not options:
        parser.error("give --config X.yaml, or --ckpt_path and the data")
    if arguments.batches < 1:
        parser.error("--batches must be at least 1")
    with redirect_stdout(sys.stderr):  # whatever the model prints must not spoil the JSON
        cli = build(options)
        report = _audit(cli.trainer, cli.model, *_first_split(cli), arguments.batches)
    if not report.utterances:
        raise ConfigError(f"Nothing was checked. {' '.join(report.notes)}")
    print(report.to_json() if arguments.json else report)
    if arguments.plot:
        report.plot(arguments.plot)
    return 0 if report.ok else 1


def first_batch(cli: SpeechCLI) -> Any:
    """That of the first split that has data."""
    given = cli.trainer, cli.model, *_first_split(cli)
    _prepare(*given)
    return next(iter(_batches(*given)))


def _first_split(cli: SpeechCLI) -> tuple[Any, str]:
    """What gives the batches, a data module or the model itself, and its first split."""
    if cli.splits:
        return cli.datamodule, cli.splits[0]
    holders = [cli.model] if cli.data_options else [cli.datamodule, cli.model]
    for split, holder in product(_SPLITS, holders):
        if is_overridden(f"{split}_dataloader", holder):
            return holder, split
    raise ConfigError(
        "There is no data. Pass --data.train PATH, or name your data module in data.class_path."
    )


def _audit(
    trainer: L.Trainer, model: L.LightningModule, data: Any, split: str, batches: int
) -> Report:
    checks = checks_of(trainer)
    scope = Scope(checks[0]._scope.stages, checks[0]._scope.fields) if checks else Scope()
    _prepare(trainer, model, data, split)
    scope.validate(model)
    step = getattr(model, _SPLITS[split][1])
    takes_index = len(inspect.signature(step).parameters) > 1
    allowed = min((each.lookahead for each in checks if each.lookahead is not None), default=None)
    reports: list[Report] = []
    for index, batch in enumerate(islice(_batches(trainer, model, data, split), batches)):
        padded = scope.fields.read(batch)
        if padded is None:
            raise ConfigError(NO_INPUTS)
        check = StepCheck(model, padded, scope)
        with trainer.precision_plugin.forward_context():
            check.rehearse(step, *(batch, index)[: 1 + takes_index])
            report = check.report(lookahead=None if reports else allowed)
            kinds = {each.kind for seen in (*reports, report) for each in seen.findings}
            if check.failure and kinds <= {"rounding"}:
                cause = in_short(check.failure) or repr(check.failure)
                raise ConfigError(
                    f"The step failed, so there is no verdict. {cause}"
                ) from check.failure
            if split == "train" and not index and (warning := check.ctc_warning(data)):
                report.notes.append(warning)
        check.check_loader(batch, getattr(data, "sample_rate", None), report)
        reports.append(report)
    return _combined(reports, checks)


def _prepare(trainer: L.Trainer, model: L.LightningModule, data: Any, split: str) -> None:
    """Do what a Trainer does before its first batch."""
    model.trainer = trainer
    if data is not model:
        trainer.datamodule = data  # type: ignore[attr-defined]
        data.prepare_data()
        data.setup(_SPLITS[split][0])
    model.prepare_data()
    model.setup(_SPLITS[split][0])
    model.configure_model()
    trainer.precision_plugin.convert_module(model).to(trainer.strategy.root_device)
    if split != "train":
        model.eval()


def _batches(trainer: L.Trainer, model: L.LightningModule, data: Any, split: str) -> Iterator[Any]:
    def hook(name: str) -> Any:
        return getattr(data if is_overridden(name, data) else model, name)

    loaders = getattr(data, f"{split}_dataloader")()
    if isinstance(loaders, dict | list):  # several sets: the first is enough
        loaders = next(iter(loaders.values() if isinstance(loaders, dict) else loaders))
    for batch in loaders:
        batch = hook("on_before_batch_transfer")(trainer.precision_plugin.convert_input(batch), 0)
        batch = hook("transfer_batch_to_device")(batch, model.device, 0)
        yield hook("on_after_batch_transfer")(batch, 0)


def _combined(reports: list[Report], checks: list[Check]) -> Report:
    """Each finding from the first batch that shows it, since positions are those of one batch."""
    first = {
        (f.kind, f.stage): f for report in reversed(reports) for f in reversed(report.findings)
    }
    findings = [first[f.kind, f.stage] for report in reports for f in report.findings]
    findings = without_repeats(findings)
    for check in checks:
        kept = without_ignored(findings, check.ignore)
        findings = [each for each in findings if each in kept or each.kind not in check._kinds]
    richest = max(reports, key=lambda report: len(report.findings), default=Report())
    total = richest.with_findings(findings)
    total.utterances = sum(report.utterances for report in reports)
    total.lookahead = reports[0].lookahead if reports else {}
    total.notes = list(dict.fromkeys(note for report in reports for note in report.notes))
    return total


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lengthwise audit",
        usage="%(prog)s --config X.yaml [--ckpt_path Y] [--json] [--plot PATH] [--batches N]",
        description="Compare a configured model in batches with each utterance alone. Nothing is "
        "trained. Exit status: 0 if it is sound, 1 for a fault, 2 for a wrong call.",
        epilog="Other options are those of `lengthwise fit`, such as --data.train train.csv. A "
        "LengthCheck or LeakCheck in the config lends its stages, paths, ignore and lookahead.",
        allow_abbrev=False,
    )
    parser.add_argument("--batches", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--plot", metavar="PATH", help="save the report's plot as an image")
    return parser
