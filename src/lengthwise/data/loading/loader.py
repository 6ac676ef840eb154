"""The `DataLoader` that the data module returns."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from lengthwise.data.loading.assembly import BatchMaker
from lengthwise.data.loading.buffers import BufferPool
from lengthwise.data.loading.origins import Origins
from lengthwise.data.loading.sampler import PlanSampler
from lengthwise.data.loading.skipping import SkipKey, SkipRecord
from lengthwise.data.loading.worker_batch import WorkerBatch
from lengthwise.data.readers.report import shown
from lengthwise.errors import LengthwiseError
from lengthwise.padded import PaddedBatch
from lengthwise.torch_private import WorkerControl


class BatchDataset:
    """The dataset of a `BatchLoader`: it takes a list of corpus rows."""

    def __init__(
        self, maker: BatchMaker, record: SkipRecord, unknown: Counter[str], pins: bool | None
    ) -> None:
        self.maker, self.record, self.unknown, self.pins = maker, record, unknown, pins
        self.buffers: BufferPool | None = None

    def __len__(self) -> int:
        return len(self.maker.corpus)

    def __getitem__(self, rows: list[int] | int) -> WorkerBatch:
        return self.maker.make(rows if isinstance(rows, list) else [int(rows)])


def no_collation(made: Any) -> Any:
    """The `collate_fn`: the dataset returns whole batches."""
    return made


# No constructor of its own: for `predict`, Lightning builds a copy from DataLoader's arguments.
class BatchLoader(WorkerControl):
    """Yields one rank's batches. Get one from a `SpeechDataModule`.

    Under a `Trainer` it follows the epoch and the step. In a plain loop each full pass moves on
    to the next epoch, unless `set_epoch` is used, and `state_dict` holds the place.
    """

    dataset: BatchDataset  # type: ignore[assignment]
    sampler: PlanSampler
    _passes = 0

    def __len__(self) -> int:
        # The length depends on the plan's version, and is the first thing that a trainer asks.
        if (state := self.sampler.driver.stored_state(self)) is not None:
            self.sampler.keep_version(state.get("version", 1))
        return len(self.sampler)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the following passes."""
        sampler = self.sampler
        sampler.go_to(epoch, sampler.step if epoch == sampler.epoch else 0)
        sampler.is_epoch_set = True

    # A generator, because Lightning asks for an iterator before it has restored its position.
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        sampler, corpus = self.sampler, self.dataset.maker.corpus
        world_size = sampler.driver.ranks()[1]
        (epoch, step), failed = sampler.start_pass(), set[SkipKey]()
        # Take the workers out of the loader, or a second pass, such as a peek, would restart them.
        iterator: Any = super().__iter__()
        self._keep_workers(None)
        self._passes += 1
        try:
            for made in iterator:
                self._check(made, failed, world_size)
                batch = made.batch
                has_audio = isinstance(batch, PaddedBatch) and corpus.audio_fields
                if has_audio and "origins" not in made.fields:
                    batch.origins = Origins(corpus, made.rows, made.resized)
                step += 1
                sampler.deliver(epoch, step, is_alone=self._passes == 1)
                yield batch
        except LengthwiseError:
            # Ends the workers now. Left to the cycle collector, each would take five seconds.
            iterator = None
            raise
        finally:
            self._passes -= 1
            self._keep_workers(iterator if self.persistent_workers else None)

    def _start_workers(self, start: Callable[[], Any]) -> Any:
        dataset = self.dataset
        if dataset.pins is None:
            # Pinning would start CUDA, after which a notebook cannot fork its ranks.
            self.pin_memory = torch.cuda.is_initialized()
        # The workers get a copy of the pool, and its memory goes when they do.
        dataset.buffers = BufferPool()
        iterator = start()
        iterator.buffers, dataset.buffers = dataset.buffers, None
        return iterator

    def _check(self, made: WorkerBatch, failed: set[SkipKey], world_size: int) -> None:
        if made.is_over_budget:
            warnings.warn(
                f"Some batches of {self.dataset.maker.corpus.name} are a little over "
                "batch_seconds, as their audio is longer than its stated durations. Correct those, "
                "or leave them out to have them scanned.",
                stacklevel=2,
            )
        if new := [symbol for symbol in made.unknown if symbol not in self.dataset.unknown]:
            warnings.warn(
                f"Transforms put symbols into the text of {self.dataset.maker.corpus.name} that "
                f"are outside the vocabulary and become the unknown id: {shown(new)}. A vocabulary "
                "is learnt from the text before transforms, so give a tokenizer that has them.",
                stacklevel=2,
            )
        self.dataset.unknown.update(made.unknown)
        if made.error is not None:
            raise made.error
        if made.skipped:
            self.dataset.record.add(made.skipped, failed, world_size)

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
