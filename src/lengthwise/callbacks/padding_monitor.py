"""Logging how much of each batch is padding, and how fast the data comes."""

import time
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import lightning as L
from torch import Tensor

from lengthwise.auditing.steps.batches import Fields, is_filler
from lengthwise.auditing.steps.check import NO_INPUTS
from lengthwise.errors import ConfigError, LengthError
from lengthwise.lightning_private import is_logging_step
from lengthwise.padded import PaddedData


class PaddingMonitor(L.Callback):
    """Logs these figures in training, each over the batches since the logger last wrote.

    - `padding_share`: the fraction of the input's steps that are padding.
    - `token_padding_share`: the same for the batch's `tokens` or fairseq's `target`, if any.
    - `audio_seconds_per_second`: real audio for each second of training. Where the rate is not
      known, as for features, it is `frames_per_second`.
    - `data_wait_seconds`: the mean time from the end of one step to the start of the next.

    The figures are those of one rank. Time spent in validation and between epochs is left out.

    Args:
        sample_rate: The input's steps per second of audio: 16000, or 100 for frames of 10 ms. For
            waveforms it defaults to the data module's `sample_rate`.
        inputs: The dotted path to the padded input in the batch. Usually found without it.
        lengths: The path to its relative lengths (floats), counts (integers) or mask.
        time_dim: The time axis of the input, where the lengths leave it open.
    """

    def __init__(
        self,
        *,
        sample_rate: float | None = None,
        inputs: str | int | None = None,
        lengths: str | int | None = None,
        time_dim: int | None = None,
    ) -> None:
        if sample_rate is not None and not sample_rate > 0:
            raise ConfigError(f"sample_rate must be positive, but is {sample_rate}.")
        self.sample_rate = sample_rate
        self._fields = Fields.of(inputs, lengths, None, time_dim)
        self._sums: Counter[str] = Counter()
        self._rate: float | None = None
        self._idle_since = 0.0
        self._has_warned = False

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._idle_since = time.perf_counter()

    on_validation_end = on_train_epoch_start

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._add(wait=time.perf_counter() - self._idle_since, batches=1)
        if not is_filler(batch):
            self._add(**_token_counts(batch))
        padded = self._read(batch)
        if padded is not None and not is_filler(batch):
            self._add(real=int(padded.host_counts.sum()), steps=len(padded.data) * padded.width)
            is_waveform = padded.data.numel() <= 8 * len(padded.data) * padded.width
            stated = getattr(getattr(trainer, "datamodule", None), "sample_rate", None)
            self._rate = self.sample_rate or (stated if is_waveform else None)

    def on_train_batch_end(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any) -> None:
        self._add(seconds=time.perf_counter() - self._idle_since)
        sums = self._sums
        figures = {"data_wait_seconds": sums["wait"] / sums["batches"]}
        if sums["steps"]:
            speed = "audio_seconds_per_second" if self._rate else "frames_per_second"
            figures[speed] = sums["real"] / (self._rate or 1) / sums["seconds"]
            figures["padding_share"] = 1 - sums["real"] / sums["steps"]
        if sums["token_steps"]:
            figures["token_padding_share"] = 1 - sums["tokens"] / sums["token_steps"]
        pl_module.log_dict(figures, on_step=True, on_epoch=False, batch_size=1)
        if is_logging_step(trainer):
            sums.clear()
        self._idle_since = time.perf_counter()

    def _add(self, **amounts: float) -> None:
        self._sums.update(amounts)

    def _read(self, batch: Any) -> PaddedData | None:
        try:
            padded, reason = self._fields.read(batch), NO_INPUTS
        except LengthError as error:
            padded, reason = None, str(error)
        if padded is None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"PaddingMonitor: Only the wait for data is logged. {reason}", stacklevel=2
            )
        return padded


def _token_counts(batch: Any) -> dict[str, int]:
    """The real tokens and the places for them."""
    fields: Mapping[str, Any] = (
        batch if isinstance(batch, Mapping) else {"tokens": getattr(batch, "tokens", None)}
    )
    if isinstance(tokens := fields.get("tokens"), PaddedData):
        places = len(tokens.data) * tokens.width
        return {"tokens": int(tokens.host_counts.sum()), "token_steps": places}
    if isinstance(target := fields.get("target"), Tensor) and "ntokens" in fields:
        return {"tokens": int(fields["ntokens"]), "token_steps": target.numel()}
    return {}
