"""Everything behind `SpeechDataModule` that does not need Lightning."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lengthwise.data.audio import AudioReader, DecodedCache, Source
from lengthwise.data.corpus import Corpus
from lengthwise.data.loading import sizing
from lengthwise.data.loading.assembly import BatchMaker
from lengthwise.data.loading.loader import BatchDataset, BatchLoader, no_collation
from lengthwise.data.loading.options import LoaderOptions
from lengthwise.data.loading.sampler import (
    Driver,
    FrozenPlanSampler,
    PlanSampler,
    report_first_version,
)
from lengthwise.data.loading.shares import report_shares
from lengthwise.data.loading.skipping import SkipRecord
from lengthwise.data.loading.splits import Splits
from lengthwise.data.loading.state import read_state
from lengthwise.data.loading.targets import doubtful_prefixes
from lengthwise.data.loading.token_counts import token_widths
from lengthwise.data.loading.vocabulary import Vocabulary, report_unknown
from lengthwise.data.planning import Planner
from lengthwise.data.tokenizers import Tokenizer
from lengthwise.errors import CorpusError

_ROWS_AT_ONCE = 4096
_MOST_TRIALS = 200
# With more sets than this in a split, each one's workers end with its pass.
_MOST_PERSISTENT = 4


class Pipeline:
    """Corpora, vocabulary, planners and loaders, each made when it is first needed."""

    def __init__(
        self, splits: Mapping[str, Any], options: LoaderOptions, tokenizer: Any, checkpoint: Any
    ) -> None:
        self.options = options
        self.splits = Splits(splits, options)
        stored = None if checkpoint is None else partial(_stored_vocabulary, checkpoint, options)
        self.vocabulary = Vocabulary(self.splits, tokenizer, options.label, stored)
        self.records: dict[tuple[str, str], SkipRecord] = {}
        self.unknown_symbols: dict[str, Counter[str]] = {}
        # Replaces the corpus's fingerprint where ranks read different rows and kept the shared.
        self.agreed_fingerprint: str | None = None
        self._planners: dict[tuple[str, str], Planner] = {}
        self._token_widths: dict[tuple[str, str], np.ndarray] = {}
        self._keeps_first_version = False
        folder = options.cache_audio
        self._cache = None if folder is None else DecodedCache(folder, options.sample_rate)
        self._cached: set[str] = set()
        self._set_up: set[int] = set()
        self._checked: list[tuple[str, Tokenizer]] = []

    def set_budget(self, name: str, value: Any) -> None:
        """Change `batch_size` or `batch_seconds` for the loaders that are made from now on."""
        self.options = replace(self.options, **{name: value})
        self._planners.clear()
        if name == "batch_size" and value and self.options.batch_seconds:
            warnings.warn(
                "batch_seconds is set too, so batches may stay under the new batch_size. Tune "
                "with batch_arg_name='batch_seconds', or set batch_seconds to None.",
                stacklevel=3,
            )

    def start_run(self) -> None:
        """Forget what an earlier run took from its checkpoint."""
        if self._keeps_first_version:
            self._keeps_first_version = False
            self._planners.clear()

    def corpora(self, split: str) -> dict[str, Corpus]:
        return {name: each.corpus for name, each in self.splits.get(split).items()}

    def read(self, split: str, driver: Driver, skip_file: Path | None = None) -> None:
        """Read a split, and count its bad rows towards `max_skipped`."""
        for name, selection in self.splits.get(split).items():
            corpus, left_out = selection.corpus, selection.left_out
            unread = [] if self.splits.is_held_out(split) else corpus.skipped
            known = dict(unread)
            unread += [(key, why) for key, why in left_out.items() if key not in known]
            if (split, name) not in self.records:
                total = len(corpus) + len(unread)
                self.records[split, name] = SkipRecord(split, total, self.options.max_skipped)
                if split == "train" and driver.ranks()[0] == 0:
                    self.vocabulary.report_no_text()
            record = self.records[split, name]
            record.file = skip_file or record.file
            # A corpus that was read with an on_error of its own has had its own limit.
            if self.options.on_error == "skip":
                record.add_unread(unread, reports=driver.ranks()[0] == 0)

    def leave_out(self, origin: str, number: int, kept: np.ndarray, why: Mapping[str, str]) -> None:
        """Go on with some rows of one of a split's corpora; `why` has the others' ids."""
        self.splits.leave_out(origin, number, kept, why)
        self._planners.clear()
        self._token_widths.clear()

    def cache_audio(self, split: str) -> None:
        """Decode a split into the cache, if there is one. Safe beside other processes."""
        if self._cache is None or split in self._cached:
            return
        for corpus in self.corpora(split).values():
            if corpus.audio_fields:
                sources = _sources(corpus, training=split == "train")
                self._cache.build(sources, total=len(corpus) * len(corpus.audio_fields))
        self._cached.add(split)

    def token_widths(self, split: str, name: str) -> np.ndarray | None:
        """The width of each row's widest token field; None if the set has no tokens."""
        corpus, tokenizer = self.corpora(split)[name], self.vocabulary.tokenizer
        if (split, name) not in self._token_widths and tokenizer is not None and corpus.has_text:
            self._token_widths[split, name] = token_widths(corpus, tokenizer)
        return self._token_widths.get((split, name))

    def planner(self, split: str, name: str, reports: bool) -> Planner:
        if (split, name) not in self._planners:
            selection, tokenizer = self.splits.get(split)[name], self.vocabulary.tokenizer
            corpus, training = selection.corpus, split == "train"
            widths = partial(self.token_widths, split, name)
            planner = sizing.make_planner(selection, training, self.options, widths)
            planner = planner.first_version() if self._keeps_first_version else planner
            self._planners[split, name] = planner
            label = self._label(split, name)
            if reports:
                sizing.report_over_budget(planner, corpus, f"the {label} split", training)
            if reports and training:
                report_shares(planner, selection, self.options)
            if reports and tokenizer is not None and corpus.has_text:
                self.unknown_symbols[label] = report_unknown(
                    tokenizer, corpus, f"the {label} split"
                )
        return self._planners[split, name]

    def _label(self, split: str, name: str) -> str:
        return split if len(self.splits.get(split)) == 1 else f"{split}/{name}"

    def check_prefixes(self, split: str, tokenizer: Tokenizer | None) -> None:
        """Find a value for which the tokenizer's prefix has no token, before any batch needs it."""
        if tokenizer is None or not tokenizer._prefix or (split, tokenizer) in self._checked:
            return
        for corpus in (corpus for corpus in self.corpora(split).values() if corpus.has_text):
            for row, error in islice(doubtful_prefixes(tokenizer, corpus).items(), _MOST_TRIALS):
                fault: Exception | None = corpus.take([row]).explain(0, error)
                if self.options.pipeline(split == "train"):
                    # A transform may set the column right, which only a real batch shows.
                    trial = self.maker(corpus, split, tokenizer, None).make([row])
                    fault = CorpusError(trial.skipped[0][1]) if trial.skipped else trial.error
                if fault is not None and self.options.on_error == "raise":
                    raise fault
                if fault is not None:
                    warnings.warn(f"{fault} All rows like it will be skipped.", stacklevel=2)
                    break
        self._checked.append((split, tokenizer))

    def maker(
        self,
        corpus: Corpus,
        split: str,
        tokenizer: Tokenizer | None,
        classes: list[Any] | None,
        changed: LoaderOptions | None = None,
    ) -> BatchMaker:
        """What makes a set's batches, by the data module's options or by `changed` ones."""
        options = self.options
        for transform in options.pipeline(split == "train"):
            if id(transform) not in self._set_up and hasattr(transform, "setup"):
                transform.setup()
                self._set_up.add(id(transform))
        reader = AudioReader(options.sample_rate, threads=options.decode_threads, cache=self._cache)
        return BatchMaker(corpus, split, changed or options, reader, tokenizer, classes)

    def loaders(
        self, split: str, driver: Driver, *, pin_memory: bool | None, frozen: bool
    ) -> dict[str, BatchLoader]:
        options, vocabulary = self.options, self.vocabulary
        self.read(split, driver)
        self.check_prefixes(split, vocabulary.tokenizer)
        loaders, persists = {}, len(self.corpora(split)) <= _MOST_PERSISTENT
        for name, corpus in self.corpora(split).items():
            maker = self.maker(corpus, split, vocabulary.tokenizer, vocabulary.classes)
            planner = self.planner(split, name, reports=driver.ranks()[0] == 0)
            unknown = Counter[str]()
            if vocabulary.tokenizer is not None and options.pipeline(split == "train"):
                unknown = self.unknown_symbols.setdefault(self._label(split, name), unknown)
            loaders[name] = BatchLoader(
                BatchDataset(maker, self.records[split, name], unknown, pin_memory),  # type: ignore[arg-type]
                batch_size=None,
                sampler=(FrozenPlanSampler if frozen else PlanSampler)(planner, driver),
                num_workers=options.num_workers,
                collate_fn=no_collation,
                pin_memory=bool(pin_memory),
                prefetch_factor=options.prefetch_factor if options.num_workers else None,
                persistent_workers=options.num_workers > 0 and persists,
            )
        return loaders

    def fingerprint(self) -> dict[str, Any] | None:
        """What decides the training batches, by the name of its option; None before they exist."""
        if ("train", "train") not in self._planners:
            return None
        selection = self.splits.get("train")["train"]
        return {
            "corpus": self.agreed_fingerprint or selection.corpus.fingerprint,
            "weights": selection.weights,
            "seed": int(self.options.seed),
            "batching": self._planners["train", "train"].fingerprint,
        }

    def resume(self, before: Mapping[str, Any], reports: bool) -> tuple[list[str], Planner]:
        """What has changed since a stored fingerprint, and the planner to go on with."""
        planner = self.planner("train", "train", reports)
        if (changed := self.changes_since(before)) != ["batching"]:
            return changed, planner
        if (first := planner.first_version()).fingerprint != before["batching"]:
            return changed, planner
        self._keeps_first_version, self._planners["train", "train"] = True, first
        if reports:
            report_first_version()
        return [], first

    def changes_since(self, before: Mapping[str, Any]) -> list[str]:
        """The parts of the fingerprint that differ. Text that a corpus gained changes no batch."""
        changed = [key for key, now in (self.fingerprint() or {}).items() if now != before.get(key)]
        view = self.corpora("train")["train"]._view
        if "corpus" in changed and view.fingerprint(with_text=False) == before.get("corpus"):
            changed.remove("corpus")
        return changed

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take the vocabulary from a checkpoint's state."""
        _check_rate(state, self.options)
        self.vocabulary.load_state_dict(state["vocabulary"])
        # Token counts may have changed with the tokenizer.
        self._planners.clear()
        self._token_widths.clear()


def _stored_vocabulary(checkpoint: Any, options: LoaderOptions) -> Mapping[str, Any]:
    state = read_state(checkpoint)
    _check_rate(state, options)
    return state["vocabulary"]


def _check_rate(state: Mapping[str, Any], options: LoaderOptions) -> None:
    if state["sample_rate"] != options.sample_rate:
        warnings.warn(
            f"The checkpoint was trained on audio at {state['sample_rate']} Hz, but sample_rate "
            f"is {options.sample_rate}. Set it to {state['sample_rate']} unless that is meant.",
            stacklevel=2,
        )


def _sources(corpus: Corpus, training: bool) -> Iterator[Source]:
    order = corpus._view.by_recording()
    for start in range(0, len(order), _ROWS_AT_ONCE):
        rows = corpus.take(order[start : start + _ROWS_AT_ONCE])
        for sources in zip(*rows.to_decode(training).values(), strict=True):
            yield from sources
