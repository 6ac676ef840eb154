"""From what a user wrote for `train`, `val`, `test` and `predict` to corpora."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from lengthwise.data.corpus import Corpus
from lengthwise.data.corpus.corpus import read_corpus
from lengthwise.data.corpus.datasets import is_dataset
from lengthwise.data.corpus.summaries import shared_ids
from lengthwise.data.loading.options import LoaderOptions
from lengthwise.data.loading.state import without_secrets
from lengthwise.data.readers import without_companions
from lengthwise.data.readers.options import FILTER_OPTIONS
from lengthwise.data.readers.report import shown
from lengthwise.errors import ConfigError

SPLITS = ("train", "val", "test", "predict")
_PLACES = (str, os.PathLike, Corpus)
_FILTERS = ("min_duration", "max_duration", *FILTER_OPTIONS)
# Keys that mark a mapping as one corpus with its path forgotten, rather than as sets by name.
_OPTION_KEYS = {"name", "weight", "root", "format", "encoding", "audio", "columns", "channel"}
_OPTION_KEYS |= {"storage_options", "annotations", "window_seconds"}


class CorpusEntry(NamedTuple):
    """One corpus of a split, not read yet."""

    place: Any
    name: str | None
    weight: float | None
    options: dict[str, Any]


class Selection(NamedTuple):
    """What one loader goes through."""

    corpus: Corpus
    part_sizes: list[int]
    part_names: list[str]
    weights: list[float] | None
    # The id and the reason for each row that only some ranks could read.
    left_out: Mapping[str, str]


class Splits:
    """Reads each split when it is first needed, so that testing needs no training data."""

    def __init__(self, given: Mapping[str, Any], options: LoaderOptions) -> None:
        self._entries = {split: _entries(split, given[split]) for split in SPLITS}
        self._options = options
        self._parts: dict[str, list[Corpus]] = {}
        self._left_out: dict[tuple[str, int], Mapping[str, str]] = {}
        self._read: dict[str, dict[str, Selection]] = {}
        if options.val_fraction is not None and self._entries["val"]:
            raise ConfigError("Give val or val_fraction, not both.")

    def has(self, split: str) -> bool:
        if split not in SPLITS:
            raise ConfigError(f"There is no split {split!r}; choose from {', '.join(SPLITS)}.")
        return bool(self._entries[self.origin(split)])

    def origin(self, split: str) -> str:
        """The split under which the user named this one's corpora."""
        return "train" if self.is_held_out(split) else split

    def weights(self, origin: str) -> list[float | None]:
        return [entry.weight for entry in self._entries[origin]]

    def parts(self, origin: str) -> list[Corpus]:
        """Each corpus that the user named, before any is joined, held out or filtered."""
        if origin not in self._parts:
            self._parts[origin] = [self._corpus(entry) for entry in self._entries[origin]]
        return self._parts[origin]

    def leave_out(self, origin: str, number: int, kept: np.ndarray, why: Mapping[str, str]) -> None:
        """Keep only some rows of one of the `parts`, and derive its splits again."""
        parts = self.parts(origin)
        parts[number] = parts[number].select(kept)
        self._left_out[origin, number] = why
        self._read = {s: sets for s, sets in self._read.items() if self.origin(s) != origin}

    def is_held_out(self, split: str) -> bool:
        """Whether the split is drawn from the training corpora."""
        return split == "val" and self._options.val_fraction is not None

    def get(self, split: str) -> dict[str, Selection]:
        """The sets of a split by name: none if it was not given, and one for training."""
        if not self.has(split):
            return {}
        if split not in self._read:
            if self.origin(split) == "train":
                self._read_training()
            else:
                self._read[split] = self._read_sets(split)
        return self._read[split]

    def _read_training(self) -> None:
        entries, options = self._entries["train"], self._options
        parts = self.parts("train")
        _warn_of_shared_ids(parts)
        weights = None
        if len(parts) > 1 and any(entry.weight is not None for entry in entries):
            weights = [entry.weight or 1.0 for entry in entries]
        if options.val_fraction is not None:
            is_mixed = weights or isinstance(options.temperature, Real)
            halves = self._halves(parts if is_mixed else [_joined(parts)], options.val_fraction)
            parts = [kept for kept, _ in halves]
            self._read["val"] = {
                "val": _selection([held for _, held in halves if held is not None], None, {})
            }
        shortest = options.min_duration
        if options.crop_seconds is not None and options.crop_short == "drop":
            shortest = max(shortest or 0, options.crop_seconds)
        if shortest is not None or options.max_duration is not None:
            parts = [
                part.filter(min_duration=shortest, max_duration=options.max_duration)
                for part in parts
            ]
        parts = [part._for_training() for part in parts]
        selection = _selection(parts, weights, self._reasons("train", range(len(entries))))
        if len(parts) > 1:
            selection = selection._replace(part_names=_names(entries))
        self._read["train"] = {"train": selection}

    def _reasons(self, origin: str, numbers: Iterable[int]) -> dict[str, str]:
        found = (self._left_out.get((origin, number), {}) for number in numbers)
        return {name: why for reasons in found for name, why in reasons.items()}

    def _halves(self, parts: list[Corpus], share: float) -> Sequence[tuple[Corpus, Corpus | None]]:
        """What each corpus keeps for training, and what it gives to validation."""
        seed, by = self._options.seed, self._options.val_by
        if by is None or len(parts) == 1:
            return [part.split(float(share), seed=seed, by=by) for part in parts]
        # Chosen once for all, so that a speaker in two corpora stays on one side.
        held = _joined(parts).split(float(share), seed=seed, by=by)[1]
        groups = set(map(str, held.distinct(by)))
        halves = []
        for part in parts:
            mask = np.fromiter((str(value) in groups for value in part.values(by)), bool, len(part))
            if mask.all():
                raise ConfigError(
                    f"val_by={by!r} would hold out all of {part.name}, which has a weight or a "
                    "temperature. Try another seed or a lower val_fraction, or give a val split."
                )
            halves.append((part.select(~mask), part.select(mask) if mask.any() else None))
        return halves

    def _read_sets(self, split: str) -> dict[str, Selection]:
        parts, sets = self.parts(split), dict[str, list[int]]()
        for number, name in enumerate(_names(self._entries[split])):
            sets.setdefault(name, []).append(number)
        return {
            name: _selection([parts[n] for n in numbers], None, self._reasons(split, numbers))
            for name, numbers in sets.items()
        }

    def _corpus(self, entry: CorpusEntry) -> Corpus:
        if isinstance(entry.place, Corpus):
            filters: dict[str, Any] = {"seed": int(self._options.seed), **entry.options}
            return entry.place.filter(**filters)
        shared: dict[str, Any] = {}
        if self._options.channel is not None:
            shared["channel"] = self._options.channel
        if self._options.on_error == "skip":
            # The limit is applied later, to these and the failures in decoding together.
            shared |= {"on_error": "skip", "max_skipped": 1.0}
        return read_corpus(entry.place, shared | entry.options, self._options.seed)


def _warn_of_shared_ids(parts: list[Corpus]) -> None:
    """Such utterances get the same crops and augmentation, and fall on one side of a split."""
    if len(parts) > 1 and (shared := shared_ids([part._view for part in parts])):
        warnings.warn(
            f"{len(shared)} ids are in more than one training corpus, such as {shown(shared[0])}. "
            "All are trained on. If they are the same utterances, list those once; if not, give "
            "them different ids, since crops, augmentation and val_fraction go by the id.",
            stacklevel=2,
        )


def _joined(parts: list[Corpus]) -> Corpus:
    return parts[0] if len(parts) == 1 else Corpus.concat(parts)


def _selection(
    parts: list[Corpus], weights: list[float] | None, left_out: Mapping[str, str]
) -> Selection:
    sizes, names = [len(part) for part in parts], [part.name for part in parts]
    return Selection(_joined(parts), sizes, names, weights, left_out)


def _entries(split: str, given: Any) -> list[CorpusEntry]:
    if given is None:
        return []
    if isinstance(given, list | tuple):
        if not given:
            raise ConfigError(f"{split} is an empty list. Name a corpus, or leave {split} out.")
        return [
            entry for each in without_companions(list(given)) for entry in _entries(split, each)
        ]
    if isinstance(given, _PLACES) or is_dataset(given):
        return [CorpusEntry(given, None, None, {})]
    if not isinstance(given, Mapping):
        raise ConfigError(
            f"{split} must be a path or URL, a mapping with a path, a Corpus, a map-style data "
            f"set or a list of those, but is {given!r}."
        )
    if split == "train" and type(given).__name__ == "DatasetDict" and len(given) > 1:
        raise ConfigError(
            f"train is a DatasetDict with the splits {list(given)}. Give one of them."
        )
    if given.get("path") is not None:
        return [_mapped_entry(split, dict(given))]
    if not given or "path" in given or _OPTION_KEYS & set(given):
        raise ConfigError(f"{split} needs a path, but has only {without_secrets(dict(given))}.")
    return [
        entry._replace(name=str(name))
        for name, each in given.items()
        for entry in _entries(split, each)
    ]


def _mapped_entry(split: str, options: dict[str, Any]) -> CorpusEntry:
    place, name, weight = (
        options.pop("path"),
        options.pop("name", None),
        options.pop("weight", None),
    )
    if weight is not None and split != "train":
        raise ConfigError(f"Only training corpora take a weight: {split} is seen whole, once.")
    if weight is not None and not (isinstance(weight, Real) and 0 < float(weight) < math.inf):
        raise ConfigError(f"The weight of {place} must be a number above 0, but is {weight!r}.")
    if isinstance(place, Corpus) and (late := [key for key in options if key not in _FILTERS]):
        raise ConfigError(
            f"{split} holds a Corpus, which is read already. Pass {', '.join(late)} to "
            "Corpus.read instead."
        )
    weight = None if weight is None else float(weight)
    return CorpusEntry(place, None if name is None else str(name), weight, options)


def _names(entries: list[CorpusEntry]) -> list[str]:
    """A set is named after its file, then also its folder, then its place in the list."""

    def tail(entry: CorpusEntry) -> tuple[str, ...]:
        place = entry.place.name if isinstance(entry.place, Corpus) else entry.place
        place = type(place).__name__ if is_dataset(place) else place
        path = PurePath(place[0] if isinstance(place, list | tuple) else place)
        return (*path.parts[-2:-1], path.name.partition(".")[0] or "corpus")

    for depth in (1, 2):
        names = [entry.name or "_".join(tail(entry)[-depth:]) for entry in entries]
        uses = Counter(names)
        if all(entry.name or uses[name] == 1 for name, entry in zip(names, entries, strict=True)):
            return names
    return [entry.name or f"{tail(entry)[-1]}_{index}" for index, entry in enumerate(entries)]
