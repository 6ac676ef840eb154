"""The `DataLoader` that the data module returns."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from lengthwise.data.loading.assembly import BatchMaker
from lengthwise.data.loading.buffers import BufferPool
from lengthwise.data.loading.origins import Origins
from lengthwise.data.loading.parcel import Parcel
from lengthwise.data.loading.schedule import Schedule
from lengthwise.data.loading.skipping import Key, SkipRecord
from lengthwise.data.readers.report import shown
from lengthwise.errors import LengthwiseError
from lengthwise.padded import PaddedBatch


class Feed:
    """The dataset of a `BatchLoader`: it takes a list of corpus rows."""

    def __init__(
        self, maker: BatchMaker, record: SkipRecord, unknown: Counter[str], pins: bool | None
    ) -> None:
        self.maker, self.record, self.unknown, self.pins = maker, record, unknown, pins
        self.buffers: BufferPool | None = None

    def __len__(self) -> int:
        return len(self.maker.corpus)

    def __getitem__(self, rows: list[int] | int) -> Parcel:
        return self.maker.make(rows if isinstance(rows, list) else [int(rows)])


def as_it_is(parcel: Any) -> Any:
    """The `collate_fn`: a parcel is a whole batch already."""
    return parcel


# No constructor of its own: for `predict`, Lightning builds a copy from DataLoader's arguments.
class BatchLoader(DataLoader):
    """Yields one rank's batches. Get one from a `SpeechDataModule`.

    Under a `Trainer` it follows the epoch and the step. In a plain loop each full pass moves on
    to the next epoch, unless `set_epoch` is used, and `state_dict` holds the place.
    """

    dataset: Feed  # type: ignore[assignment]
    sampler: Schedule
    _passes = 0

    def __len__(self) -> int:
        # The length depends on the plan's version, and is the first thing that a trainer asks.
        if (state := self.sampler.driver.stored_state(self)) is not None:
            self.sampler.keep_version(state.get("version", 1))
        return len(self.sampler)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the following passes."""
        schedule = self.sampler
        schedule.go_to(epoch, schedule.step if epoch == schedule.epoch else 0)
        schedule.is_epoch_set = True

    # A generator, because Lightning asks for an iterator before it has restored its position.
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        schedule, corpus = self.sampler, self.dataset.maker.corpus
        world_size = schedule.driver.ranks()[1]
        (epoch, step), failed = schedule.start_pass(), set[Key]()
        # The pass keeps its workers to itself. Another one, such as a peek, would restart them.
        parcels: Any = super().__iter__()
        self._iterator = None
        self._passes += 1
        try:
            for parcel in parcels:
                self._check(parcel, failed, world_size)
                batch = parcel.batch
                has_audio = isinstance(batch, PaddedBatch) and corpus.audio_fields
                if has_audio and "origins" not in parcel.fields:
                    batch.origins = Origins(corpus, parcel.rows, parcel.resized)
                step += 1
                schedule.deliver(epoch, step, is_alone=self._passes == 1)
                yield batch
        except LengthwiseError:
            # Ends the workers now. Left to the cycle collector, each would take five seconds.
            parcels = None
            raise
        finally:
            self._passes -= 1
            self._iterator = parcels if self.persistent_workers else None

    def _get_iterator(self) -> Any:
        feed = self.dataset
        if feed.pins is None:
            # Pinning would start CUDA, after which a notebook cannot fork its ranks.
            self.pin_memory = torch.cuda.is_initialized()
        # The workers get a copy of the pool, and its memory goes when they do.
        feed.buffers = BufferPool()
        iterator: Any = super()._get_iterator()
        iterator.buffers, feed.buffers = feed.buffers, None
        return iterator

    def _check(self, parcel: Parcel, failed: set[Key], world_size: int) -> None:
        if parcel.is_over_budget:
            warnings.warn(
                f"Some batches of {self.dataset.maker.corpus.name} are a little over "
                "batch_seconds, as their audio is longer than its stated durations. Correct those, "
                "or leave them out to have them scanned.",
                stacklevel=2,
            )
        if new := [symbol for symbol in parcel.unknown if symbol not in self.dataset.unknown]:
            warnings.warn(
                f"Transforms put symbols into the text of {self.dataset.maker.corpus.name} that "
                f"are outside the vocabulary and become the unknown id: {shown(new)}. A vocabulary "
                "is learnt from the text before transforms, so give a tokenizer that has them.",
                stacklevel=2,
            )
        self.dataset.unknown.update(parcel.unknown)
        if parcel.error is not None:
            raise parcel.error
        if parcel.skipped:
            self.dataset.record.add(parcel.skipped, failed, world_size)

    def state_dict(self) -> dict[str, int]:
        """The epoch and the batches delivered in it, for a plain loop on the same ranks."""
        epoch, step = self.sampler.reached
        version = self.sampler.planner.version
        return {"epoch": epoch, "step": step} | ({} if version == 1 else {"version": version})

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from where `state_dict` was called."""
        self.sampler.keep_version(state.get("version", 1))
        epochs, step = divmod(min(state["step"], len(self)), len(self))
        self.sampler.go_to(state["epoch"] + epochs, step)
