"""`lengthwise fit`, `validate`, `test` and `predict`: Lightning's CLI on a `SpeechDataModule`."""

import argparse
import inspect
import math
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
from lengthwise.callbacks.prediction_writer import checked_formats
from lengthwise.cli import configs
from lengthwise.cli.messages import explain
from lengthwise.cli.parser import Parser
from lengthwise.datamodule import SpeechDataModule
from lengthwise.errors import ConfigError, LengthwiseError
from lengthwise.lightning_private import CheckpointOptionsControl, forget_hyperparameter
from lengthwise.recipes.base import Recipe
from lengthwise.recipes.ctc import CTCRecogniser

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
# Lightning also knows "best", but only in the process that trained.
_LIGHTNINGS_OWN = ("last", "hpc")
_SPLIT_OF = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}
_PREDICT_OPTIONS: list[tuple[str, Any, str]] = [
    ("output_format", str | list[str] | None, "Also write timed words: any of ctm, srt and vtt."),
    ("chunk_seconds", float | None, "Run long recordings in chunks of this length."),
    ("overlap_seconds", float | None, "What neighbouring chunks share; by default a quarter."),
]


def run(argv: list[str]) -> int:
    """Run one of the Trainer's commands, which `argv` starts with."""
    SpeechCLI(argv)
    return 0


def build(argv: list[str]) -> "SpeechCLI":
    """Build `.model`, `.datamodule` and `.trainer` from options, and run nothing.

    With `--ckpt_path`, the model has the checkpoint's weights, and the data its vocabulary.
    """
    return _Builder(["validate", *argv])


class SpeechCLI(CheckpointOptionsControl, LightningCLI):
    """`LightningCLI`, with the data's sizes linked to the model and short messages.

    Args:
        argv: The command (fit, validate, test or predict), then its options.
    """

    def __init__(self, argv: list[str]) -> None:
        self._command = argv[0]
        self._built = False
        options = configs.with_configs_found(self._command, argv[1:])
        by_class = configs.names_data_class(options)
        warnings.filterwarnings("ignore", "No seed found")  # it is then 0
        with self._short_errors():
            super().__init__(
                datamodule_class=L.LightningDataModule if by_class else SpeechDataModule,
                subclass_mode_data=by_class,
                args=[self._command, *options],
                parser_class=Parser,
                parser_kwargs={"prog": "lengthwise", "exit_on_error": False},
                save_config_callback=_SaveConfig if self._command == "fit" else None,
            )

    @property
    def options(self) -> jsonargparse.Namespace:
        """The parsed options of the command."""
        return self.config[self._command]

    @property
    def data_options(self) -> jsonargparse.Namespace:
        """The arguments of the `SpeechDataModule`; none for a data module of another kind."""
        data = self.options.data
        if not self.subclass_mode_data:
            return data
        is_ours = issubclass(pkgutil.resolve_name(data.class_path), SpeechDataModule)
        return data.init_args if is_ours and "init_args" in data else jsonargparse.Namespace()

    @property
    def splits(self) -> list[str]:
        """The splits that the `SpeechDataModule` was given."""
        return [split for split in _SPLIT_OF.values() if self.data_options.get(split)]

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
        if self._command == "predict":
            for name, kind, text in _PREDICT_OPTIONS:
                parser.add_argument(f"--{name}", type=kind, default=None, help=text)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)
        self.checkpoint = None
        path = self.options.get("ckpt_path")
        if path and "://" not in str(path) and path not in _LIGHTNINGS_OWN:
            self.checkpoint = configs.read_checkpoint(str(path))

    def _take_checkpoint_options(self, take: Callable[[], None]) -> None:
        """The model's arguments are the checkpoint's, but `metrics_by` may be changed."""
        key = "model.init_args.metrics_by"
        given = {key: self.options[key]} if key in self.options else {}
        take()
        if given and key in self.options:
            self.options[key] = given[key]

    def before_instantiate_classes(self) -> None:
        self._require_split()
        path = self.options.get("ckpt_path")
        stored = self.checkpoint is None or SpeechDataModule.__name__ in self.checkpoint
        if (
            path
            and path not in _LIGHTNINGS_OWN
            and stored
            and "vocabulary_from" in self.data_options
        ):
            # The model is built before Lightning loads the data's state, and needs its sizes.
            self.data_options.vocabulary_from = str(path)
        if self._command == "predict" and self.options.return_predictions is None:
            self.options.return_predictions = False

    def _require_split(self) -> None:
        split, data = _SPLIT_OF[self._command], self.data_options
        is_held_out = split == "val" and data.get("val_fraction")
        if split in data and not data[split] and not is_held_out:
            raise ConfigError(
                f"There is no {split} split. Pass --data.{split} PATH, or set it in the config."
            )

    def after_instantiate_classes(self) -> None:
        for name in _LINKED:
            if name not in self.options.model.get("init_args", ()):
                forget_hyperparameter(self.model, name)
        # Another model's test_step may return anything at all.
        is_ours = isinstance(self.model, Recipe)
        if self._command == "predict" or (self._command == "test" and is_ours):
            self._add_writer()
        if self.options.get("chunk_seconds") is not None or self.options.get("overlap_seconds"):
            self._use_chunks(self.options.chunk_seconds, self.options.overlap_seconds)
        self._built = True

    def _add_writer(self) -> None:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        writers = [each for each in callbacks if isinstance(each, lw.callbacks.PredictionWriter)]
        if not writers:
            callbacks += (writers := [lw.callbacks.PredictionWriter()])
        writers[0].output_dir = self.options.output_dir or writers[0].output_dir
        writers[0].formats = checked_formats(
            self.options.get("output_format") or writers[0].formats
        )
        if writers[0].formats and isinstance(self.model, CTCRecogniser):
            self.model.word_times = True

    def _use_chunks(self, seconds: float | None, overlap: float | None) -> None:
        if not isinstance(self.model, CTCRecogniser):
            raise ConfigError(
                f"--chunk_seconds is for the CTC recipes, not {type(self.model).__name__}. Give "
                "the split window_seconds, or use lengthwise.chunked in the model's predict_step."
            )
        overlap = (seconds or 0) / 4 if overlap is None else overlap
        if seconds is None or not 0 <= overlap < seconds < math.inf:
            raise ConfigError(
                f"--chunk_seconds has to be above 0 and above --overlap_seconds, but they are "
                f"{seconds} and {overlap}."
            )
        warnings.filterwarnings("ignore", "In the predict split.* do not fit the batch budget")
        # Features are taken to have Kaldi's usual 100 frames a second.
        rate = 100 if self.model.hparams.get("feature_size") else self.datamodule.sample_rate
        self.model._decode_in_chunks(math.ceil(seconds * rate), int(overlap * rate))

    def before_fit(self) -> None:
        train, val = (
            str(self.data_options.get(split)).startswith("demo:") for split in ("train", "val")
        )
        if val and not train:
            warnings.warn(
                "Validation uses the embedded demo corpus, and training does not. Set --data.val.",
                stacklevel=1,
            )

    def after_fit(self) -> None:
        if not self.trainer.is_global_zero or self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        for callback in self.trainer.checkpoint_callbacks:
            if path := getattr(callback, "best_model_path", ""):
                print(f"Kept {path}")
            elif monitor := getattr(callback, "monitor", None):
                print(
                    f"No best checkpoint was kept, as {monitor} was never measured. Validation "
                    "needs --data.val, and runs after an epoch or --trainer.val_check_interval."
                )

    def before_test(self) -> None:
        # Both concern the callbacks that keep checkpoints, which only fit uses.
        warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`|The dirpath has")
        if not self.options.ckpt_path:
            warnings.warn("No --ckpt_path: the model has its initial weights.", stacklevel=1)

    before_validate = before_predict = before_test

    def _link(self, name: str) -> Callable[[L.LightningDataModule], Any]:
        def from_data(data: L.LightningDataModule) -> Any:
            arguments = self.options.model.get("init_args", ())
            if name not in arguments:
                return None
            if not isinstance(data, SpeechDataModule):
                return getattr(data, name, None) if arguments[name] is None else arguments[name]
            if arguments[name] is not None and not self.splits:
                return arguments[name]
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
    def _require_split(self) -> None:
        pass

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
