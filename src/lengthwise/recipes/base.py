"""What the reference models share: an optimiser, checkpoints and exact metrics."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import lightning as L
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from torch import Tensor

from lengthwise.data.corpus import Corpus
from lengthwise.datamodule import SpeechDataModule
from lengthwise.errors import ConfigError, CorpusError
from lengthwise.lightning_private import datamodule_of, is_built_by_cli
from lengthwise.padded import PaddedBatch, PaddedData
from lengthwise.recipes.tallies import ColumnTallies, ErrorCounts

_WARM_UP_SHARE = 0.1
_NEEDS_COLUMN = "Give metrics_by a column that every set has, or null."


class Recipe(L.LightningModule):
    """Base of the reference models. A subclass gives `loss_of`, `predict_step` and `errors_of`.

    Args:
        learning_rate: AdamW's peak rate. It rises over the first tenth of training, then falls
            in a straight line to zero.
        weight_decay: AdamW's.
        metrics_by: Columns, such as language, for each of whose values the error rates are logged
            too, as `val_wer/language/de`.
    """

    # Error rates, the first of which chooses best.ckpt.
    metrics: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        learning_rate: float = 4e-3,
        weight_decay: float = 0.05,
        *,
        metrics_by: str | list[str] | None = None,
    ) -> None:
        super().__init__()
        # Modules would be pickled into checkpoints, which then fail to load. From the command
        # line the hyperparameters are the YAML's plain values, and all are kept.
        self.save_hyperparameters(ignore="encoder", logger=False)
        if is_built_by_cli(self):
            self.save_hyperparameters(logger=False)
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self._columns = [metrics_by] if isinstance(metrics_by, str) else list(metrics_by or ())
        self._tallies: dict[int, Tensor] = {}
        self._by_value = ColumnTallies()
        self._by_id: dict[tuple[int, str], dict[str, Any]] = {}

    def setup(self, stage: str) -> None:
        """Notice a wrong `metrics_by` before an epoch is spent."""
        data = datamodule_of(self)
        # Transforms and subclasses may add fields, which only a batch shows.
        is_known = type(data) is SpeechDataModule and not data._pipeline.options.transforms
        if data is None or not self._columns or not is_known or stage == "predict":
            return
        for corpus in data.corpora("test" if stage == "test" else "val").values():
            for column in self._columns:
                _column_in(corpus, column)

    def signal(self, batch: PaddedBatch) -> PaddedData:
        """The model's input: `batch.feats` if it was given a `feature_size`, else `batch.wav`."""
        name = "feats" if self.hparams.get("feature_size") else "wav"
        return field(batch, name, "Give the model a feature_size for features, and none for audio.")

    def loss_of(self, batch: PaddedBatch) -> Tensor:
        """The training loss: zero for a filler."""
        raise NotImplementedError

    def errors_of(self, batch: PaddedBatch) -> tuple[dict[str, Any], Sequence[tuple[int, int]]]:
        """Score a validation or test batch.

        Returns:
            The fields to write for each utterance, and for each metric a pair: the errors and the
            cases. If the pairs are `ErrorCounts`, each utterance's `errors` are written too, and
            `metrics_by` works.
        """
        raise NotImplementedError

    def training_step(self, batch: PaddedBatch) -> Tensor:
        loss = self.loss_of(batch)
        self.log("train_loss", loss, prog_bar=True, batch_size=len(batch))
        return loss

    def validation_step(
        self, batch: PaddedBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Any]:
        outputs, counts = self.errors_of(batch)
        if not batch.is_filler:
            self._tallies[dataloader_idx] = self._tally(dataloader_idx) + torch.tensor(counts)
            self._count_by_column(batch, counts, dataloader_idx)
        added: dict[str, Any] = {}
        if isinstance(counts[0], ErrorCounts):
            added["errors"] = [errors for errors, _ in counts[0].each]
        if durations := self._durations_of(batch, dataloader_idx):
            added["duration"] = [round(seconds, 4) for seconds in durations]
        return {**outputs, **{name: value for name, value in added.items() if name not in outputs}}

    test_step = validation_step

    def _corpus(self, index: int) -> Corpus | None:
        """The set that is being scored, if a `SpeechDataModule` has it."""
        if not isinstance(data := datamodule_of(self), SpeechDataModule):
            return None
        sets = list(data.corpora("test" if self.trainer.testing else "val").values())
        return sets[index] if index < len(sets) else None

    def _count_by_column(self, batch: PaddedBatch, counts: Sequence[Any], index: int) -> None:
        if self._columns and not all(isinstance(each, ErrorCounts) for each in counts):
            raise ConfigError(
                f"metrics_by needs each utterance's errors, but {type(self).__name__}.errors_of "
                "gives only sums. Return a lengthwise.recipes.tallies.ErrorCounts for each metric."
            )
        for column in self._columns:
            self._by_value.add(column, self._values_of(batch, column, index), counts)

    def _values_of(self, batch: PaddedBatch, column: str, index: int) -> Sequence[Any]:
        corpus = self._corpus(index)
        name = column if column in batch or corpus is None else _column_in(corpus, column)
        # With classes, `batch.label` holds their ids, and one for all unseen values.
        if name == "label" and corpus is not None and self.trainer.datamodule.classes is not None:  # type: ignore[attr-defined]
            if (index, name) not in self._by_id:
                self._by_id[index, name] = _labels_by_id(corpus)
            return [self._by_id[index, name][each] for each in batch.id]
        values = field(batch, name, _NEEDS_COLUMN)
        return values.tolist() if isinstance(values, Tensor) else values

    def _durations_of(self, batch: PaddedBatch, index: int) -> list[float] | None:
        """In seconds: of the audio, or as the corpus states them for features. None if unknown."""
        data = datamodule_of(self)
        rate = getattr(data, "sample_rate", None) or self.hparams.get("sample_rate")
        if rate and isinstance(wav := getattr(batch, "wav", None), PaddedData):
            return [count / rate for count in wav.host_counts.tolist()]
        if (corpus := self._corpus(index)) is None:
            return None
        if (index, "duration") not in self._by_id:
            rows = zip(corpus.values("id"), corpus.durations.tolist(), strict=True)
            self._by_id[index, "duration"] = dict(rows)
        known, ids = self._by_id[index, "duration"], getattr(batch, "id", ())
        return [known[name] for name in ids] if all(name in known for name in ids) else None

    def on_validation_epoch_start(self) -> None:
        self._tallies.clear()
        self._by_id.clear()
        self._by_value = ColumnTallies()

    on_test_epoch_start = on_validation_epoch_start

    def on_validation_epoch_end(self) -> None:
        self._log_rates("val", self.trainer.val_dataloaders)

    def on_test_epoch_end(self) -> None:
        self._log_rates("test", self.trainer.test_dataloaders)

    def _tally(self, index: int) -> Tensor:
        return self._tallies.get(index, torch.zeros(len(self.metrics), 2, dtype=torch.int64))

    def _log_rates(self, stage: str, loaders: Any) -> None:
        """Sum integers over batches and ranks, and divide last: the split changes nothing."""
        names = _set_names(loaders)
        tallies = torch.stack([self._tally(index) for index in range(len(names))])
        tallies = self.trainer.strategy.reduce(tallies.to(self.device), reduce_op="sum")
        parts = {"": tallies.sum(0).tolist()}
        if len(names) > 1:
            parts |= {f"/{name}": each for name, each in zip(names, tallies.tolist(), strict=True)}
        if self._columns:
            totals = self._by_value.totals(self.trainer.world_size)
            parts |= {f"/{name}": each for name, each in totals.items()}
        for suffix, tally in parts.items():
            for metric, (errors, cases) in zip(self.metrics, tally, strict=True):
                rate = tallies.new_tensor(errors / max(cases, 1), dtype=torch.float32)
                # Every rank holds the same rate; syncing it only keeps Lightning from warning.
                name = f"{stage}_{metric}{suffix}"
                self.log(name, rate, prog_bar=not suffix, sync_dist=True, reduce_fx="max")

    def configure_optimizers(self) -> Any:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(
            trained, self.learning_rate, (0.9, 0.98), weight_decay=self.weight_decay, foreach=True
        )
        steps = self.trainer.estimated_stepping_batches
        # A lambda is left out of checkpoints, so a resumed run may be given more epochs.
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: _one_cycle(step, steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_callbacks(self) -> list[Callback]:
        """Keep best.ckpt and last.ckpt, unless checkpoints are off or the user has set them up."""
        present = self.trainer.checkpoint_callbacks
        if self.trainer.state.fn != "fit" or len(present) != 1 or not _is_default(present[0]):
            return []
        keep = partial(ModelCheckpoint, enable_version_counter=False)
        # Two callbacks, because `save_last` writes only when the best improves.
        last = keep(filename="last", save_on_train_epoch_end=True)
        return [keep(filename="best", monitor=f"val_{self.metrics[0]}"), last]


def _column_in(corpus: Corpus, column: str) -> str:
    try:
        return corpus.column_named(column)  # `speaker` also finds `spk_id`.
    except CorpusError as error:
        raise ConfigError(f"{error} {_NEEDS_COLUMN}") from None


def _labels_by_id(corpus: Corpus) -> dict[str, Any]:
    labels: dict[str, Any] = {}
    values = corpus.values(_column_in(corpus, "label"))
    for name, value in zip(corpus.values("id"), values, strict=True):
        if str(labels.setdefault(name, value)) != str(value):
            raise ConfigError(
                f"metrics_by finds labels by id, but {corpus.name} has {name!r} twice, with "
                "different labels. Give them different ids, or put them in different sets."
            )
    return labels


def _set_names(loaders: Any) -> list[str]:
    """The names of a stage's sets, in the order of `dataloader_idx`."""
    if isinstance(loaders, dict):
        return [str(name) for name in loaders]
    return [str(index) for index in range(len(loaders) if isinstance(loaders, list | tuple) else 1)]


def field(batch: PaddedBatch, name: str, remedy: str) -> Any:
    """A field that the model cannot do without."""
    if not isinstance(batch, PaddedBatch) or name not in batch:
        raise ConfigError(
            f"The model needs a PaddedBatch with {name!r}, but got {batch!r:.200}. {remedy}"
        )
    return batch[name]


def _one_cycle(step: int, steps: float) -> float:
    if not 0 < steps < float("inf"):
        return 1.0
    rising = (step + 1) / (_WARM_UP_SHARE * steps)
    falling = (steps - step) / ((1 - _WARM_UP_SHARE) * steps)
    return max(0.0, min(1.0, rising, falling))


def _is_default(callback: Callback) -> bool:
    default = ModelCheckpoint()
    options = ("state_key", "dirpath", "filename", "save_top_k", "save_last", "save_weights_only")
    return type(callback) is ModelCheckpoint and all(
        getattr(callback, option) == getattr(default, option) for option in options
    )
