"""A loader of the worst batches that a budget can give, for `batch_seconds="auto"` to try."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lengthwise.data.augment.transform import SPEED
from lengthwise.data.loading import sizing
from lengthwise.data.loading.examples import name_of, stretch_of
from lengthwise.data.loading.loader import BatchDataset, BatchLoader, no_collation
from lengthwise.data.loading.pipeline import Pipeline
from lengthwise.data.loading.sampler import BatchRequest, Driver, PlanSampler
from lengthwise.data.loading.skipping import SkipRecord
from lengthwise.data.planning import Planner
from lengthwise.errors import ConfigError

# A budget so large that it limits nothing.
_VAST_SECONDS = 1e12
_MOST_RETRIES = 20


class TrialSampler(PlanSampler):
    """Yields the batches that it is handed, and has the length of a real epoch."""

    requests: list[BatchRequest] | None = None

    def __iter__(self) -> Iterator[BatchRequest]:
        if self.requests is None:
            raise ConfigError(
                "This loader was made to find batch_seconds, and train_dataloader has kept it. "
                "Have that hook ask for a new loader each time, or write a number for auto."
            )
        return iter(self.requests)


class _Stretched:
    """A transform whose audio always comes out as long as its `max_stretch` allows."""

    def __init__(self, transform: Callable[..., Any]) -> None:
        self._transform, self.max_stretch = transform, stretch_of(transform)
        self.__qualname__ = name_of(transform)

    def __call__(self, example: dict[str, Any], rng: np.random.Generator) -> Any:
        counts = {name: len(example[name]) for name in example["audio_fields"] if name in example}
        result = self._transform(example, rng)
        if not isinstance(result, Mapping):
            return result
        # Other arrays of the audio's length, such as a clean target, have to stay as long as it.
        sizes = {n: math.ceil(counts[n] * self.max_stretch) for n in counts if n in result}
        like = {np.shape(result[name])[:1]: size for name, size in sizes.items()}
        for name, value in result.items():
            if name not in sizes and (steps := tuple(getattr(value, "shape", ())[:1])) in like:
                sizes[name] = like[steps]
        longest = {
            name: np.resize(result[name], (size, *np.shape(result[name])[1:]))
            for name, size in sizes.items()
        }
        # Without a speed the audio would lose its clock, which the step may need.
        return {**result, **longest, SPEED: 1 / self.max_stretch}


def _stretched(transforms: Any) -> list[Callable[..., Any]]:
    return [_Stretched(each) if hasattr(each, "max_stretch") else each for each in transforms or ()]


class Trials:
    """The training split's worst batches at any budget.

    Attributes:
        costs: For each row, the `batch_seconds` that it needs alone; 0 if `batch_tokens` bars it.
        loader: Yields the batches of `sampler.requests`.
    """

    def __init__(self, pipeline: Pipeline, driver: Driver) -> None:
        self._pipeline, self.options = pipeline, pipeline.options
        self._selection = pipeline.splits.get("train")["train"]
        self.corpus = self._selection.corpus
        vast = replace(self.options, batch_seconds=_VAST_SECONDS)
        self._sizes = sizing.planned_sizes(self._selection, True, vast)
        tokens = pipeline.token_widths("train", "train")
        self._tokens = np.zeros(len(self.corpus), int) if tokens is None else tokens.copy()
        costs = sizing.budget_of(vast, True).costs(self._sizes) / vast.sample_rate
        self.costs = np.ceil(costs * 1000) / 1000 * (self._tokens <= (vast.batch_tokens or np.inf))

        stretched = replace(
            vast, augment=_stretched(vast.augment), transforms=_stretched(vast.transforms)
        )
        vocabulary = pipeline.vocabulary
        self._maker = pipeline.maker(
            self.corpus, "train", vocabulary.tokenizer, vocabulary.classes, stretched
        )
        least = self.costs.max() or _VAST_SECONDS
        self.sampler = TrialSampler(self._planner(least), driver)
        self.sampler.requests = self.worst(least)  # for a hook that looks at the data
        # A record of its own: training reports a bad file when it meets it.
        dataset = BatchDataset(
            self._maker, SkipRecord("train", len(self.corpus), 1.0), Counter(), False
        )
        self.loader = BatchLoader(
            dataset,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self.sampler,
            collate_fn=no_collation,
        )

    def _planner(self, seconds: float) -> Planner:
        options = replace(self.options, batch_seconds=float(seconds))
        return sizing.make_planner(
            self._selection, True, options, lambda: self._pipeline.token_widths("train", "train")
        )

    def worst(self, seconds: float) -> list[BatchRequest]:
        """The batches that need the most memory at this `batch_seconds`, in any epoch."""
        planner, requests = self._planner(seconds), list[BatchRequest]()
        for _ in range(_MOST_RETRIES):
            requests = []
            for rows, shape in planner.worst_batches(self._sizes, self._tokens):
                requests.append(BatchRequest(rows.tolist()))
                requests[-1].shape = shape
            # A batch that loses an utterance is no longer the worst.
            if self.options.on_error == "raise" or not (bad := self._unreadable(requests)):
                break
            self._sizes[bad] = self._tokens[bad] = 0
        return requests

    def _unreadable(self, requests: list[BatchRequest]) -> list[int]:
        batches = [(set(request), self._maker.make(request)) for request in requests]
        return [row for rows, made in batches if made.skipped for row in rows - set(made.rows)]
