"""The Lightning plug-in. The work is done in `data.planning` and `data.loading`."""

import inspect
import logging
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule

from lengthwise.data.corpus import Corpus
from lengthwise.data.io.remote import is_url
from lengthwise.data.loading import BatchLoader, Skipped
from lengthwise.data.loading.agreement import agree
from lengthwise.data.loading.options import AUTO, DEFAULT_BATCH_SECONDS, LoaderOptions
from lengthwise.data.loading.pipeline import Pipeline
from lengthwise.data.loading.sampler import Driver
from lengthwise.data.loading.splits import SPLITS
from lengthwise.data.loading.state import (
    STATE_VERSION,
    VERSION_KEY,
    checked_state,
    is_plain,
    without_secrets,
)
from lengthwise.data.tokenizers import Tokenizer
from lengthwise.errors import ConfigError
from lengthwise.resuming import TrainerDriver, UnattachedDriver
from lengthwise.tuning.budget import find_budget, require_searchable
from lengthwise.tuning.trials import Trials

__all__ = ["SpeechDataModule"]

# Path goes last and os.PathLike not at all: the CLI would turn a list into a string for either.
# Corpus goes before the list, which the CLI would make of anything that can be iterated.
Split = str | dict[str, Any] | Corpus | list[str | dict[str, Any] | Corpus | Path] | Path | None
Loaders = BatchLoader | dict[str, BatchLoader]

_SPLITS_OF_STAGE = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}
_SETTABLE = ("batch_size", "batch_seconds")


def _no_split(split: str) -> ConfigError:
    return ConfigError(f"There is no {split} split. Give the data module {split}=PATH.")


class _NoValidation:
    """A hook that Lightning takes for absent; it would warn of an empty list of loaders."""

    def __init__(self, lightnings_own: Any) -> None:
        self.__wrapped__ = lightnings_own
        self.driver: TrainerDriver | None = None

    def __call__(self) -> list[Any]:
        # Lightning's Tuner calls the hook even so.
        if self.driver is not None and self.driver.is_fitting:
            return []
        raise _no_split("val")


class SpeechDataModule(LightningDataModule):
    """Batches of speech with exact lengths, from any corpus, on any number of processes.

    A batch has `id`, `wav`, `text`, `tokens`, `tokens_bos`, `tokens_eos` and the corpus's other
    columns. Padded fields are `PaddedData`, which unpack as data and relative lengths.

    `batch_size` and `batch_seconds` can also be set later, as Lightning's `Tuner` does. Once
    `"auto"` has found a number, `batch_seconds` is that number.

    Args:
        train: A path or URL; a mapping with `path` and options such as `root`, `name` and
            `weight`; a `Corpus`; a Hugging Face or map-style torch `Dataset`; or a list of those,
            which are mixed. In a mapping, `annotations` adds timed labels, and `window_seconds`
            cuts long recordings into windows.
        val: As `train`, but each entry of a list is a set of its own.
        test: As `val`.
        predict: As `val`.
        sample_rate: All audio is brought to this rate, in Hz.
        batch_seconds: A batch's padded seconds at most; 100 unless `batch_size` is given.
            `"auto"` finds the most that the training step has memory for, when a fit starts.
        batch_size: A batch's utterances: exactly if given alone, at most with `batch_seconds`.
        tokenizer: `"char"` (the default where there is training text), `"word"`, `"phone"`,
            `"sentencepiece"`, `"none"`, a mapping with `kind` and options, or a `Tokenizer`.
        num_workers: Loader processes for each rank.
        seed: With the epoch, decides batches, crops, augmentation, `val_fraction` and `hours`.
        on_error: For an utterance that cannot be read, `"raise"` stops the run, and `"skip"`
            records it in `skipped`.
        eval_batch_seconds: The budget outside training. By default, the training budget.
        eval_batch_size: The batch size outside training.
        batch_tokens: A batch's padded tokens at most.
        quadratic_seconds: Charge an utterance of d seconds d + d² / this, for attention.
        bucket_by: [duration], or [duration, tokens] to keep the padding of tokens low too.
        temperature: Raise the training corpora's shares to the power of 1 / this, which evens
            them out. A mapping such as {language: 3} does that to the values of a column.
        weight_by: Whether weights and `temperature` share out utterances or seconds.
        shapes: Pad to at most this many widths, so that `torch.compile` sees few shapes.
        shortest_first: Go through the first epoch from short utterances to long ones.
        longest_first: Start each epoch with its worst batches, so that memory runs out at once
            or never.
        min_duration: Drop shorter training utterances, in seconds.
        max_duration: Drop longer training utterances, in seconds.
        val_fraction: Hold out this share of `train`, in place of `val`.
        val_by: A column, such as speaker, whose values `val_fraction` keeps on one side.
        crop_seconds: Train on random crops of this length.
        crop_short: For an utterance that is shorter than the crop: `"pad"`, `"repeat"` or `"drop"`.
        transforms: Called as `transform(example, rng)` on every split. Arrays that they add
            become padded fields.
        augment: As `transforms`, but before them and in training only.
        label: A column of classes, encoded as `batch.label`; -1 stands for an unseen one.
        channel: The channel to read, from 0. By default all are mixed down.
        max_skipped: The share of a split that may be skipped. By default 5%, or in a small
            split 10 utterances, up to half of it.
        cache_audio: A folder in which to keep decoded audio.
        layout: `"fairseq"` gives that toolkit's dictionary in place of a `PaddedBatch`.
        decode_threads: Threads that decode one batch.
        pin_memory: By default, on when training on CUDA.
        prefetch_factor: Batches that each worker keeps ready; 2 by default.
        vocabulary_from: A checkpoint whose tokenizer and classes to use, in place of `tokenizer`.

    Raises:
        ConfigError: If an argument is out of range or contradicts another.
        CorpusError: When a split is first read, if it is faulty. The message names file and line.
            Also when a batch is loaded, if a recording cannot be read and is not to be skipped.
    """

    def __init__(
        self,
        train: Split = None,
        val: Split = None,
        test: Split = None,
        predict: Split = None,
        sample_rate: int = 16000,
        batch_seconds: float | Literal["auto"] | None = None,
        batch_size: int | None = None,
        tokenizer: str | dict[str, Any] | Tokenizer | None = None,
        num_workers: int = 0,
        seed: int = 0,
        on_error: Literal["raise", "skip"] = "raise",
        *,
        eval_batch_seconds: float | None = None,
        eval_batch_size: int | None = None,
        batch_tokens: int | None = None,
        quadratic_seconds: float | None = None,
        bucket_by: list[Literal["duration", "tokens"]] | None = None,
        temperature: float | dict[str, float] | None = None,
        weight_by: Literal["utterances", "seconds"] = "utterances",
        shapes: int | None = None,
        shortest_first: bool = False,
        longest_first: bool = False,
        min_duration: float | None = None,
        max_duration: float | None = None,
        val_fraction: float | None = None,
        val_by: str | None = None,
        crop_seconds: float | None = None,
        crop_short: Literal["pad", "repeat", "drop"] = "pad",
        transforms: list[Callable] | None = None,
        augment: list[Callable] | None = None,
        label: str | None = None,
        channel: int | None = None,
        max_skipped: float | None = None,
        cache_audio: str | Path | None = None,
        layout: Literal["padded", "fairseq"] = "padded",
        decode_threads: int = 1,
        pin_memory: bool | None = None,
        prefetch_factor: int | None = None,
        vocabulary_from: str | Path | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        super().__init__()
        options = LoaderOptions(
            **{field.name: given[field.name] for field in fields(LoaderOptions)}
        )
        self._pipeline = Pipeline(given, options, tokenizer, vocabulary_from)
        self._driver: TrainerDriver | None = None
        self._plain_driver = UnattachedDriver()
        self._log_dir = ""
        self._is_auto = options.is_auto
        self._trials: Trials | None = None
        self._agreed: set[str | None] = set()
        for name in _SETTABLE:
            vars(self).setdefault(name, given[name])
        is_inherited = type(self).val_dataloader is SpeechDataModule.val_dataloader
        if is_inherited and not self._pipeline.splits.has("val"):
            self.__dict__["val_dataloader"] = _NoValidation(super().val_dataloader.__func__)  # type: ignore[attr-defined]
        # Anything but builtins would stop the checkpoint from loading with weights_only. Left to
        # find the frame itself, Lightning keeps the caller's variables alive in a cycle.
        objects = [name for name, value in given.items() if not is_plain(value)]
        # Not through `self`: `pytorch_lightning`'s method would find no arguments in this frame.
        LightningDataModule.save_hyperparameters(
            self, ignore=objects, logger=False, frame=inspect.currentframe()
        )
        for name in [name for name, value in self.hparams.items() if not is_plain(value)]:
            del self.hparams[name]
        self.hparams.update(without_secrets(dict(self.hparams)))

    # Not properties, since a subclass may set these attributes before it calls the constructor.
    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTABLE and "_pipeline" in vars(self):
            self._pipeline.set_budget(name, value)
            if name == "batch_seconds":
                self._is_auto = self._pipeline.options.is_auto
            self.hparams.pop(name, None)
            if is_plain(value):
                self.hparams[name] = value
        super().__setattr__(name, value)

    def _use_found_budget(self, seconds: float | str | None) -> None:
        """Use this `batch_seconds` for auto, which stays among the hyperparameters."""
        self._pipeline.set_budget("batch_seconds", seconds)
        vars(self)["batch_seconds"] = seconds

    def set_ranks(self, rank: int, world_size: int) -> None:
        """Give the data-parallel rank and size, where no `Trainer` does.

        By default they are those of `torch.distributed`, which is wrong where several processes
        share one copy of the model.

        Args:
            rank: This process's place among those that get different batches, from 0.
            world_size: How many of those there are.

        Raises:
            ConfigError: If `rank` is not from 0 and below `world_size`.
        """
        if not (type(rank) is type(world_size) is int and 0 <= rank < world_size):
            raise ConfigError(
                f"A rank is a whole number from 0 and below world_size, but got rank={rank!r} "
                f"and world_size={world_size!r}."
            )
        self._plain_driver.given_ranks = rank, world_size

    @property
    def sample_rate(self) -> int:
        """The rate of every batch's audio, in Hz."""
        return self._pipeline.options.sample_rate

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer, fitted on first use. Loading a checkpoint replaces it."""
        return self._pipeline.vocabulary.tokenizer

    def _of_tokenizer(self, name: str) -> int:
        if self.tokenizer is None:
            raise ConfigError(
                f"There is no {name} without a tokenizer. {self._pipeline.vocabulary.remedy()}"
            )
        return getattr(self.tokenizer, name)

    @property
    def vocab_size(self) -> int:
        """The number of token ids, the special ones included."""
        return self._of_tokenizer("vocab_size")

    @property
    def blank_id(self) -> int:
        """The blank of CTC and transducers."""
        return self._of_tokenizer("blank_id")

    @property
    def pad_id(self) -> int:
        """What pads the token fields."""
        return self._of_tokenizer("pad_id")

    @property
    def bos_id(self) -> int:
        """What opens `tokens_bos`, unless the tokenizer has a prefix."""
        return self._of_tokenizer("bos_id")

    @property
    def eos_id(self) -> int:
        """What closes `tokens_eos`."""
        return self._of_tokenizer("eos_id")

    @property
    def classes(self) -> list[Any] | None:
        """The values of the `label` column, in the order of their ids."""
        return self._pipeline.vocabulary.classes

    @property
    def num_classes(self) -> int:
        """The number of `classes`, or else of the targets in Kaldi alignments."""
        if self.classes is not None:
            return len(self.classes)
        if (count := self._pipeline.vocabulary.feature_sizes["classes"]) is None:
            raise ConfigError("There is no num_classes: set label, or give Kaldi alignments.")
        return count

    @property
    def feature_size(self) -> int:
        """The size of one frame of `batch.feats`."""
        if (size := self._pipeline.vocabulary.feature_sizes["size"]) is None:
            raise ConfigError("There is no feature_size: the training split has no Kaldi features.")
        return size

    @property
    def skipped(self) -> list[Skipped]:
        """The utterances that this rank has skipped so far, and why."""
        records = self._pipeline.records.values()
        return [entry for record in records for entry in record.entries.values()]

    @property
    def unknown_symbols(self) -> dict[str, Counter[str]]:
        """By split, how often each symbol outside the vocabulary occurs. Filled on rank 0."""
        return self._pipeline.unknown_symbols

    def corpora(self, split: str) -> dict[str, Corpus]:
        """The sets of train, val, test or predict by name, in the order of `dataloader_idx`.

        Args:
            split: "train", "val", "test" or "predict".

        Returns:
            Each set's corpus. Empty if the split was not given.
        """
        return self._pipeline.corpora(split)

    @property
    def _running(self) -> Any:
        is_running = self.trainer is not None and self.trainer.state.status == "running"
        return self.trainer if is_running else None

    def _splits(self, stage: str | None) -> tuple[str, ...]:
        if stage is not None and stage not in _SPLITS_OF_STAGE:
            raise ConfigError(f"Unknown stage {stage!r}; choose {', '.join(_SPLITS_OF_STAGE)}.")
        return SPLITS if stage is None else _SPLITS_OF_STAGE[stage]

    def prepare_data(self) -> None:
        """Scan durations, train the tokenizer and fill `cache_audio`: all that goes to disk."""
        splits = self._splits(self._running and self._running.state.fn)
        for split in splits:
            self.corpora(split)
            self._pipeline.cache_audio(split)
        if "train" in splits and self._pipeline.splits.has("train"):
            _ = self.tokenizer

    def setup(self, stage: str | None = None) -> None:
        """Read the splits of this stage: fit, validate, test or predict; by default, all.

        When a `Trainer` calls it, the ranks also make sure that they have the same data.
        """
        trainer = self._running
        # Only the trainer's own call, which passes its own enum, is sure to come on every rank.
        is_from_trainer = trainer is not None and stage is trainer.state.fn
        if trainer is not None and stage == "fit":
            self._driver = TrainerDriver(trainer)
            # A trainer that has taken steps goes on with its run.
            if is_from_trainer and trainer.global_step == 0:
                self._pipeline.start_run()
                if self._is_auto:
                    self._use_found_budget(AUTO)
            if isinstance(hook := self.val_dataloader, _NoValidation):
                hook.driver = self._driver
        is_skipping = trainer is not None and self._pipeline.options.on_error == "skip"
        if is_skipping and (is_from_trainer or not self._log_dir):
            # Reading `log_dir` is a collective, so it is kept for calls on one rank alone.
            self._log_dir = str(trainer.log_dir)
        is_local = is_skipping and not is_url(self._log_dir)
        skip_file = Path(self._log_dir, "skipped.jsonl") if is_local else None
        pipeline, splits = self._pipeline, self._splits(stage)
        is_training = "train" in splits and pipeline.splits.has("train")

        def read() -> None:
            for split in splits:
                pipeline.read(split, self._current_driver(), skip_file)
                pipeline.check_prefixes(split, pipeline.vocabulary.early_tokenizer(is_training))

        has_peers = (
            is_from_trainer and trainer.world_size > 1 and torch.distributed.is_initialized()
        )
        if has_peers and stage not in self._agreed:
            agree(pipeline, splits, read)
            self._agreed.add(stage)
        else:
            read()

    def _current_driver(self) -> Driver:
        if self._running is None:
            return self._plain_driver
        if self._driver is None or self._driver.trainer is not self._running:
            self._driver = TrainerDriver(self._running)
        return self._driver

    def _find_budget(self, split: str) -> None:
        """Search now, as the length of a loader may be read before any hook of training runs."""
        trainer, pipeline = self._running, self._pipeline
        options = pipeline.options
        if split != "train" and (options.eval_batch_seconds or options.eval_batch_size):
            return
        if trainer is None or trainer.state.fn != "fit" or not pipeline.splits.has("train"):
            warnings.warn(
                'batch_seconds="auto" is found when a Trainer fits with this data module in this '
                "process, which ddp_spawn, ddp_fork and ddp_notebook do not. This loader has "
                f"batches of {DEFAULT_BATCH_SECONDS:g} s. Pass a ckpt_path, or set batch_seconds.",
                stacklevel=4,
            )
            return
        require_searchable(trainer)
        seconds: float | str = AUTO
        self._trials = Trials(pipeline, self._current_driver())
        vars(self)["batch_seconds"] = DEFAULT_BATCH_SECONDS  # The model may compute with it.
        try:
            seconds = find_budget(trainer, self._trials)
        finally:
            self._trials, pipeline.options = None, options  # A hook may have set a batch_size.
            self._use_found_budget(seconds)

    def _loaders(self, split: str) -> Loaders:
        if not self._pipeline.splits.has(split):
            raise _no_split(split)
        trainer, pin_memory = self._running, self._pipeline.options.pin_memory
        if self._trials is not None and split == "train":
            return self._trials.loader
        if self._pipeline.options.is_auto and self._trials is None:
            self._find_budget(split)
        if pin_memory is None and trainer is not None:
            pin_memory = trainer.strategy.root_device.type == "cuda"
        if trainer is None:  # A trainer has called `prepare_data`.
            self._pipeline.cache_audio(split)
        loaders = self._pipeline.loaders(
            split,
            self._current_driver(),
            pin_memory=pin_memory,
            frozen=split != "train" or (trainer is not None and trainer.overfit_batches > 0),
        )
        return loaders if len(loaders) > 1 else next(iter(loaders.values()))

    def train_dataloader(self) -> Loaders:
        """The `BatchLoader` of this rank's training batches, from all the training corpora."""
        return self._loaders("train")

    def val_dataloader(self) -> Loaders:
        """The `BatchLoader` of the validation set, or one for each set by name."""
        return self._loaders("val")

    def test_dataloader(self) -> Loaders:
        """The `BatchLoader` of the test set, or one for each set by name."""
        return self._loaders("test")

    def predict_dataloader(self) -> Loaders:
        """The `BatchLoader` of the set to predict on, or one for each set by name."""
        return self._loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        """The vocabulary, and what it takes to go on with the same batches: builtins only."""
        seconds = self._pipeline.options.batch_seconds
        return {
            VERSION_KEY: STATE_VERSION,
            "sample_rate": int(self.sample_rate),
            "vocabulary": self._pipeline.vocabulary.state_dict(),
            "batch_seconds": seconds if is_plain(seconds) else float(seconds),  # type: ignore[arg-type]
            "fingerprint": self._pipeline.fingerprint(),
            "progress": self._driver and self._driver.state_dict(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the stored vocabulary and, when resuming a fit, the place in the epoch."""
        state, pipeline = checked_state(state_dict), self._pipeline
        pipeline.restore(state)
        driver = self._current_driver()
        is_resuming = isinstance(driver, TrainerDriver) and driver.is_fitting
        progress, before = state["progress"], state["fingerprint"]
        resumer = self._driver if is_resuming and progress and before else None
        reports = driver.ranks()[0] == 0
        # Earlier releases kept the budget among the hyperparameters alone.
        earlier = resumer.stored_option("batch_seconds") if resumer else AUTO
        if self._is_auto and (seconds := state.get("batch_seconds", earlier)) != AUTO:
            self._use_found_budget(seconds)
            if resumer and reports:
                logging.getLogger("lengthwise").warning(
                    "A resumed run does not search for a budget. It goes on with batch_seconds=%s.",
                    pipeline.options.limits(True)[0],
                )
        if resumer:
            resumer.resume(progress, *pipeline.resume(before, reports))
