"""The `DataLoader` that the data module returns."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from lengthwise.data.loading.assembly import BatchMaker
from lengthwise.data.loading.buffers import BufferPool
from lengthwise.data.loading.origins import Origins
from lengthwise.data.loading.parcel import Parcel
from lengthwise.data.loading.schedule import Schedule
from lengthwise.data.loading.skipping import SkipRecord
from lengthwise.data.readers.report import shown
from lengthwise.errors import LengthwiseError
from lengthwise.padded import PaddedBatch


class Feed:
    """The dataset of a `BatchLoader`: it takes a list of corpus rows."""

    def __init__(self, maker: BatchMaker, record: SkipRecord, unknown: Counter[str]) -> None:
        self.maker, self.record, self.unknown = maker, record, unknown
        self.buffers = BufferPool()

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
    _delivered = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the following passes."""
        self.sampler.set_epoch(epoch)

    # A generator, because Lightning asks for an iterator before it has restored its position.
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        schedule, feed = self.sampler, self.dataset
        world_size = schedule.driver.ranks()[1]
        self._delivered = schedule.step
        feed.record.start_pass()
        for parcel in super().__iter__():
            schedule.step = 0
            self._check(parcel, world_size)
            batch = parcel.batch
            has_audio = isinstance(batch, PaddedBatch) and feed.maker.corpus.audio_fields
            if has_audio and "origins" not in parcel.fields:
                batch.origins = Origins(feed.maker.corpus, parcel.rows, parcel.resized)
            self._delivered += 1
            yield batch
        self._delivered = 0
        if not schedule.is_epoch_set:
            schedule.epoch += 1

    def _check(self, parcel: Parcel, world_size: int) -> None:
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
        try:
            if parcel.error is not None:
                raise parcel.error
            if parcel.skipped:
                self.dataset.record.add(parcel.skipped, world_size)
        except LengthwiseError:
            # Ends the workers now. Left to the cycle collector, each would take five seconds.
            self._iterator = None
            raise

    def state_dict(self) -> dict[str, int]:
        """The epoch and the batches delivered in it, for a plain loop on the same ranks."""
        step = self._delivered or self.sampler.step
        is_over = step >= len(self)
        return {"epoch": self.sampler.epoch + is_over, "step": 0 if is_over else step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from where `state_dict` was called."""
        self.sampler.epoch, self.sampler.step = state["epoch"], state["step"]
        self._delivered = 0
