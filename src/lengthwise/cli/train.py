"""`lengthwise fit`, `validate`, `test` and `predict`: Lightning's CLI on a `SpeechDataModule`."""

import argparse
import inspect
import json
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jsonargparse
import lightning as L
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback
from torch import nn

import lengthwise as lw
from lengthwise.cli import configs
from lengthwise.cli.parser import Parser, explain
from lengthwise.datamodule import SpeechDataModule
from lengthwise.errors import ConfigError, LengthwiseError
from lengthwise.recipes.base import Recipe

# A model's argument with one of these names is filled in from the data.
_LINKED = (
    "vocab_size",
    "blank_id",
    "pad_id",
    "bos_id",
    "eos_id",
    "num_classes",
    "feature_size",
    "sample_rate",
)
_LIGHTNINGS_OWN = ("best", "last", "hpc")


def run(argv: list[str]) -> int:
    """Run one of the Trainer's commands, which `argv` starts with."""
    SpeechCLI(argv)
    return 0


def build(argv: list[str]) -> "SpeechCLI":
    """Build `.model`, `.datamodule` and `.trainer` from options, and run nothing.

    With `--ckpt_path`, the model has the checkpoint's weights, and the data its vocabulary.
    """
    return _Builder(["validate", *argv])


class SpeechCLI(LightningCLI):
    """`LightningCLI`, with the data's sizes linked to the model and short messages.

    Args:
        argv: The command (fit, validate, test or predict), then its options.
    """

    def __init__(self, argv: list[str]) -> None:
        self._command = argv[0]
        self._built = False
        with self._short_errors():
            super().__init__(
                datamodule_class=SpeechDataModule,
                args=[self._command, *_with_configs_found(argv[1:])],
                parser_class=Parser,
                parser_kwargs={"prog": "lengthwise", "exit_on_error": False},
                save_config_callback=_SaveConfig if self._command == "fit" else None,
            )

    @property
    def options(self) -> jsonargparse.Namespace:
        """The parsed options of the command."""
        return self.config[self._command]

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        # A parser takes a third of a second to build, so build only the one that is called.
        return {self._command: LightningCLI.subcommands()[self._command]}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name in _LINKED:
            parser.link_arguments(
                "data", f"model.init_args.{name}", self._link(name), "instantiate"
            )
        if self._command in ("test", "predict"):
            where = "Where predictions are written; by default, the run's log folder."
            parser.add_argument("--output_dir", type=str | None, default=None, help=where)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)
        self.checkpoint = None
        path = self.options.get("ckpt_path")
        if path and "://" not in str(path) and path not in _LIGHTNINGS_OWN:
            self.checkpoint = configs.read_checkpoint(str(path))

    def before_instantiate_classes(self) -> None:
        path = self.options.get("ckpt_path")
        stored = self.checkpoint is None or SpeechDataModule.__name__ in self.checkpoint
        if path and path not in _LIGHTNINGS_OWN and stored:
            # The model is built before Lightning loads the data's state, and needs its sizes.
            self.options.data.vocabulary_from = str(path)
        if self._command == "predict" and self.options.return_predictions is None:
            self.options.return_predictions = False

    def after_instantiate_classes(self) -> None:
        for name in _LINKED:
            if name not in self.options.model.get("init_args", ()):
                self.model.hparams.pop(name, None)
                getattr(self.model, "_hparams_initial", {}).pop(name, None)
        # Another model's test_step may return anything at all.
        is_ours = isinstance(self.model, Recipe)
        if self._command == "predict" or (self._command == "test" and is_ours):
            self._add_writer()
        self._built = True

    def _add_writer(self) -> None:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        writers = [each for each in callbacks if isinstance(each, lw.callbacks.PredictionWriter)]
        if not writers:
            callbacks.append(lw.callbacks.PredictionWriter(self.options.output_dir))
        elif self.options.output_dir:
            writers[0].output_dir = self.options.output_dir

    def before_fit(self) -> None:
        train, val = (
            str(self.options.data[split]).startswith("demo:") for split in ("train", "val")
        )
        if val and not train:
            warnings.warn(
                "Validation uses the embedded demo corpus, and training does not. Set --data.val.",
                stacklevel=1,
            )

    def after_fit(self) -> None:
        for callback in self.trainer.checkpoint_callbacks:
            if (path := getattr(callback, "best_model_path", "")) and self.trainer.is_global_zero:
                print(f"Kept {path}")

    def before_test(self) -> None:
        # Both concern the callbacks that keep checkpoints, which only fit uses.
        warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`|The dirpath has")
        if not self.options.ckpt_path:
            warnings.warn("No --ckpt_path: the model has its initial weights.", stacklevel=1)

    before_validate = before_predict = before_test

    def _link(self, name: str) -> Callable[[SpeechDataModule], Any]:
        def from_data(data: SpeechDataModule) -> Any:
            arguments = self.options.model.get("init_args", ())
            if name not in arguments:
                return None
            try:
                value = getattr(data, name)
            except ConfigError:
                # The data has no such size; the model's own value stands, if it has one.
                if arguments[name] is None and _requires(self.options.model.class_path, name):
                    raise
                return arguments[name]
            trained = (self.checkpoint or {}).get("hyper_parameters", {}).get(name)
            if trained not in (None, value):
                raise ConfigError(
                    f"The checkpoint was trained with {name}={trained}, but the data has {value}. "
                    "Use the config.yaml that fit saved, or pass --ckpt_path without --config."
                )
            return value

        from_data.__name__ = name
        return from_data

    @contextmanager
    def _short_errors(self) -> Iterator[None]:
        """Until everything is built, a failure is a wrong call and needs no traceback."""
        try:
            yield
        except LengthwiseError:
            raise
        except (argparse.ArgumentError, MisconfigurationException, ValueError, TypeError) as error:
            if self._built and not isinstance(error, MisconfigurationException):
                raise
            # jsonargparse wraps what a constructor or a link raises.
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, LengthwiseError):
                cause = cause.__cause__
            raise cause or ConfigError(explain(str(error), _option_names())) from error


class _Builder(SpeechCLI):
    def before_validate(self) -> None:
        pass

    def validate(self, **_: Any) -> None:
        if self.checkpoint is not None:
            self.model.on_load_checkpoint(self.checkpoint)
            self.model.load_state_dict(self.checkpoint["state_dict"])
        elif self.options.ckpt_path:
            raise ConfigError(f"--ckpt_path must be a local file, not {self.options.ckpt_path!r}.")


class _SaveConfig(SaveConfigCallback):
    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        try:
            super().setup(trainer, pl_module, stage)
        except RuntimeError as error:
            if "NOT exist" not in str(error):
                raise
            raise ConfigError(
                f"{trainer.log_dir} holds a {self.config_filename} already. Move it, or choose "
                "another --trainer.default_root_dir."
            ) from None


def _with_configs_found(options: list[str]) -> list[str]:
    """The options with packaged configs resolved; with no config, the checkpoint's comes first."""
    found: list[str] = []
    for option in options:
        flag, equals, value = option.partition("=")
        found += [flag, value] if equals and flag in ("-c", "--config", "--ckpt_path") else [option]
    following = list(zip(found, range(1, len(found)), strict=False))
    places = [place for flag, place in following if flag in ("-c", "--config")]
    for place in places:
        found[place] = configs.find_config(found[place])
    checkpoints = [found[place] for flag, place in following if flag == "--ckpt_path"]
    if places or not checkpoints or any(option.split("=")[0] == "--model" for option in found):
        return found
    stored = configs.stored_config(configs.read_checkpoint(checkpoints[-1]), checkpoints[-1])
    return ["--config", json.dumps(stored), *found]


def _requires(class_path: str, name: str) -> bool:
    parameter = inspect.signature(pkgutil.resolve_name(class_path)).parameters.get(name)
    return parameter is not None and parameter.default is parameter.empty


def _option_names() -> set[str]:
    """The words that a config's keys are likely to be."""
    classes = [L.Trainer, SpeechDataModule, *(getattr(lw.nn, name) for name in lw.nn.__all__)]
    models: list[type[nn.Module]] = [Recipe]
    for model in models:
        models += model.__subclasses__()
    names = {name for each in classes + models for name in inspect.signature(each).parameters}
    sections = ("model", "data", "trainer", "optimizer", "lr_scheduler", "class_path", "init_args")
    return names | {*sections, "config", "ckpt_path", "output_dir", "seed_everything"}
