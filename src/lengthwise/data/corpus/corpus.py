"""`Corpus`: the utterances of any format, as columns."""

import logging
import operator
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, overload

import numpy as np

from lengthwise.data.audio import Source
from lengthwise.data.corpus import selection, summaries, windows
from lengthwise.data.corpus.arrays import as_list, checksums
from lengthwise.data.corpus.building import part_from_rows, read_part
from lengthwise.data.corpus.conditions import DERIVED, Condition, rows_where
from lengthwise.data.corpus.datasets import MapDataset
from lengthwise.data.corpus.display import corpus_html
from lengthwise.data.corpus.part import Part
from lengthwise.data.corpus.rows import Rows
from lengthwise.data.corpus.view import View
from lengthwise.data.io.retries import outages_reported
from lengthwise.data.readers import names
from lengthwise.data.readers.options import ReadOptions
from lengthwise.data.readers.report import printable, shown
from lengthwise.errors import ConfigError, CorpusError

Indices = Sequence[int] | np.ndarray

_ROWS_AT_ONCE = 1024

log = logging.getLogger("lengthwise")


class Corpus:
    """A table of utterances, with no Python object for each. Make one with `read` or `from_rows`.

    A corpus never changes: selecting and joining give new ones that share its memory.

    Attributes:
        name: Where it was read from.
        audio_fields: The names of its audio columns: `("wav",)` unless a row has several.
        columns: The names of its columns other than the id, the text and the audio.
        has_text: Whether it has transcripts.
        dropped: How many utterances were left out, by reason.
    """

    def __init__(self, view: View, name: str, dropped: Mapping[str, int]) -> None:
        self._view, self.name, self.dropped = view, name, dict(dropped)
        self.audio_fields = view.parts[0].audio_fields
        stored = dict.fromkeys(name for part in view.parts for name in part.stored)
        self.columns = tuple(name for name in stored if name not in ("id", "text"))
        self.has_text = "text" in stored

    @classmethod
    def read(
        cls,
        path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | MapDataset,
        *,
        min_duration: float | None = None,
        max_duration: float | None = None,
        **options: Any,
    ) -> "Corpus":
        """Read a corpus as it is on disk, measuring the durations that it does not state.

        Args:
            path: A file, folder, fsspec URL, glob or `{000..009}` range, or a list of those.
                Or a Hugging Face `Dataset` or map-style torch `Dataset`, whose audio stays in it.
            min_duration: Leave out utterances of fewer seconds.
            max_duration: Leave out utterances of more seconds.
            **options: Any of the following.

                - `format`: a format's name, or your reader or its import path. Default: detected.
                - `root`: where relative audio paths and `$data_root` start. Default: the
                  manifest's folder.
                - `replacements`: values of other placeholders, or new places for path prefixes.
                - `columns`: the manifest's name for a role or a new name, as in
                  `{"text": "sentence"}`. A number is a position, from 0. None says that no
                  column has the role.
                - `pattern`: columns from the audio's path, as in `"{speaker}/{id}.wav"`.
                - `set`: columns with one value for all rows, as in `{"language": "en"}`.
                - `where`, `hours`, `seed`: which rows to keep, as for `filter`.
                - `annotations`: files of timed labels, which batches then hold: RTTM with UEM,
                  CTM, STM, TextGrid, subtitles, or Lhotse manifests with alignments.
                - `window_seconds`: cut recordings into windows or, with transcripts, join whole
                  segments into them. A data module places those without text at random in training.
                - `audio`: the audio columns, where a row has several.
                - `segment_unit`: `"seconds"`, `"milliseconds"` or `"samples"`, for start and stop.
                - `channel`: the channel to take, from 0. Default: the mean of all.
                - `encoding`: of the text files. Default: UTF-8, UTF-16 or else Windows-1252.
                - `quoting`: whether quotes in a table enclose cells or are text.
                - `storage_options`: arguments of the fsspec file system behind the corpus's
                  URLs, such as credentials. Or such a mapping under each protocol's name.
                - `allow_commands`: run the shell commands of a Kaldi or Lhotse corpus.
                - `on_error`: `"raise"`, or `"skip"` to list bad rows in `skipped` and go on.
                - `max_skipped`: the share of bad rows above which skipping stops. Default: 0.01.
                - `features`, `frame_shift`, `cmvn`, `alignments`: read a Kaldi directory's
                  features instead of its audio.

        Returns:
            The corpus. Its audio is not decoded.

        Raises:
            CorpusError: If a file cannot be read or a row is bad. The message names the file and
                line.
            ConfigError: For an unknown option, or a wrong value.
        """
        return read_corpus(
            path, options | {"min_duration": min_duration, "max_duration": max_duration}
        )

    @classmethod
    def from_rows(
        cls,
        rows: Iterable[Mapping[str, Any]],
        *,
        min_duration: float | None = None,
        max_duration: float | None = None,
        **options: Any,
    ) -> "Corpus":
        """Make a corpus from a dict for each utterance, with the columns a manifest would have.

        Args:
            rows: The dicts. Only the audio is required. It is a path (relative to `root`, by
                default the working directory), `{"file", "start", "stop"}` in samples, the bytes of
                a file, or an array or tensor of samples with the row's `sample_rate`.
            min_duration: Leave out utterances of fewer seconds.
            max_duration: Leave out utterances of more seconds.
            **options: Those of `read`.

        Returns:
            The corpus.

        Raises:
            CorpusError: If a row is bad. The message gives its number.
        """
        parsed = ReadOptions.parse(options)
        limits = {"min_duration": min_duration, "max_duration": max_duration}
        return _chosen(part_from_rows(rows, parsed), parsed, limits, seed=0)

    @classmethod
    def concat(cls, corpora: Iterable["Corpus"]) -> "Corpus":
        """One corpus after another. A column that one lacks is None there; ids may repeat.

        Speakers are found under each corpus's own name for them, such as `spk_id`.

        Args:
            corpora: At least one corpus.

        Returns:
            A corpus that shares their memory.

        Raises:
            CorpusError: If their audio fields differ.
        """
        corpora = list(corpora)
        if not corpora:
            raise ConfigError("There are no corpora to join. Give at least one.")
        first = corpora[0]
        for other in corpora:
            if other.audio_fields != first.audio_fields:
                raise CorpusError(
                    f"{first.name} has the audio fields {first.audio_fields} and {other.name} has "
                    f"{other.audio_fields}. Make them agree with the options `audio` and `columns`."
                )
        dropped = sum((Counter(corpus.dropped) for corpus in corpora), Counter[str]())
        name = ", ".join(dict.fromkeys(corpus.name for corpus in corpora))
        return cls(View.joined([corpus._view for corpus in corpora]), name, dropped)

    def __len__(self) -> int:
        return len(self._view)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...

    @overload
    def __getitem__(self, index: slice | Indices) -> "Corpus": ...

    def __getitem__(self, index: Any) -> Any:
        """One row as a dict that `from_rows` takes, or a corpus for a slice, a list or a mask."""
        if isinstance(index, str):
            raise TypeError(f"A corpus is indexed by row. For a column, use .values({index!r}).")
        if isinstance(index, slice):
            return self.select(np.arange(*index.indices(len(self))))
        if np.ndim(index):
            return self.select(index)
        row = operator.index(index)
        return next(self.take([row + len(self) if row < 0 else row]).dicts())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield from self.take(range(start, min(start + _ROWS_AT_ONCE, len(self)))).dicts()

    def __repr__(self) -> str:
        return f"<Corpus {self.name}: {len(self)} utterances, {self.durations.sum() / 3600:.2f} h>"

    def _repr_html_(self) -> str:
        return corpus_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._view, self.name, self.dropped)

    @cached_property
    def durations(self) -> np.ndarray:
        """Each utterance's length in seconds, read-only."""
        durations = self._view.per_row(lambda part: part.durations)
        durations.flags.writeable = False
        return durations

    @property
    def fingerprint(self) -> str:
        """Changes with the ids, texts, durations, file names or their order, not with a move."""
        return self._view.fingerprint()

    @property
    def format(self) -> str:
        """The name of the format that it was read as."""
        return "+".join(dict.fromkeys(part.facts["format"] for part in self._view.parts))

    @property
    def nbytes(self) -> int:
        """The size of the tables behind it."""
        return sum(part.batch.nbytes for part in dict.fromkeys(self._view.parts))

    @property
    def has_features(self) -> bool:
        """Whether its rows point at Kaldi features, in the column `feats`, and not at audio."""
        return not self.audio_fields

    @property
    def skipped(self) -> list[tuple[str, str]]:
        """The id and the reason for each row that `on_error="skip"` left out while reading."""
        parts = dict.fromkeys(self._view.parts)
        return [(name, why) for part in parts for name, why in part.facts["skipped"]]

    def take(self, indices: Indices) -> Rows:
        """Fetch some rows, by column.

        Args:
            indices: Row numbers, from 0.

        Returns:
            The rows as lists, in this order.

        Raises:
            IndexError: If a number is outside the corpus.
        """
        return Rows(self._view.parts, *self._view.locate(indices), self.columns, self.has_text)

    def sources(self, indices: Indices, field: str | None = None) -> list[Source]:
        """Say where the audio of some rows is, without decoding it.

        Args:
            indices: Row numbers, from 0.
            field: The audio field; by default the first.

        Returns:
            A named tuple for each row, with its `path`, `start`, `stop`, `channel` and so on.

        Raises:
            ConfigError: If the corpus has no such audio field.
        """
        field = field or next(iter(self.audio_fields), "wav")
        if field not in self.audio_fields:
            raise ConfigError(f"{self.name} has no audio field {field!r}: {self.audio_fields}.")
        return self.take(indices).sources[field]

    def column_named(self, name: str) -> str:
        """The column that `name` means: `speaker` also finds `spk_id`, and `wrd` the text."""
        present = ["id", *(["text"] if self.has_text else []), *self.columns]
        if name in present:
            return name
        known = {names.canonical(column): column for column in present}
        for wanted in (names.canonical(name), *(names.SPEAKER if name == "speaker" else ())):
            if wanted in known:
                return known[wanted]
        if self.has_text and names.canonical(name) in names.TEXT:
            return "text"
        raise CorpusError(f"{self.name} has no column {name!r}. Choose from {', '.join(present)}.")

    def values(self, column: str) -> Iterator[Any]:
        """Go through one column, in bounded memory.

        Args:
            column: Its name. `speaker` also finds `spk_id` and the like.

        Returns:
            An iterator over its values, in the order of the rows.

        Raises:
            CorpusError: If there is no such column.
        """
        pieces = self._view.pieces(self.column_named(column))
        return (value for piece in pieces for value in as_list(*piece))

    def distinct(self, column: str) -> list[Any]:
        """List a column's different values.

        Args:
            column: Its name, as for `values`.

        Returns:
            The values, sorted, without None.

        Raises:
            CorpusError: If there is no such column, or it holds lists or objects.
        """
        return summaries.distinct(self._view.pieces(self.column_named(column)), column)

    def characters(self) -> dict[str, int]:
        """How often each character occurs in the transcripts."""
        return summaries.characters(self._view.pieces("text")) if self.has_text else {}

    def shards(self) -> np.ndarray | None:
        """The number of the archive that holds each row, -1 for a plain file; None if all are."""
        numbers: dict[str, int] = {}

        def of_part(part: Part) -> np.ndarray:
            paths, places = part.archives()
            known = [numbers.setdefault(path, len(numbers)) for path in paths]
            return np.array([*known, -1], np.int32)[places]

        shards = self._view.per_row(of_part)
        return shards if numbers else None

    def select(self, indices: Indices) -> "Corpus":
        """Choose rows.

        Args:
            indices: Row numbers, or a boolean mask of all rows.

        Returns:
            A corpus of those rows, in that order.

        Raises:
            CorpusError: If no row is chosen.
        """
        view = self._view.select(np.array(indices))
        if not len(view):
            raise CorpusError(f"The selection from {self.name} is empty. Choose at least one row.")
        return type(self)(view, self.name, self.dropped)

    def filter(
        self,
        *,
        min_duration: float | None = None,
        max_duration: float | None = None,
        where: Mapping[str, Any] | None = None,
        hours: float | None = None,
        seed: int = 0,
    ) -> "Corpus":
        """The utterances that pass. The rest are logged, and counted in `dropped`.

        Args:
            min_duration: The fewest seconds, included.
            max_duration: The most seconds, included.
            where: For each column a value, a list of values, or a mapping with `min`, `max` or
                `not`. `duration` and `chars_per_second` count as columns.
            hours: Of what passes, keep a random subset of at most this many hours.
            seed: With the ids, decides that subset.

        Returns:
            A corpus of the rows that pass.

        Raises:
            CorpusError: If none passes, or `where` names a column that is not there.
        """
        ReadOptions.parse({"where": where, "hours": hours, "seed": seed})
        corpus = self
        for name, given in (where or {}).items():
            corpus = corpus._where(name, given)
        durations = corpus.durations
        if outside := selection.outside_limits(durations, min_duration, max_duration):
            remedy = (
                f"they last from {durations.min():g} to {durations.max():g} s. Widen the limits."
            )
            corpus = corpus._without(outside, remedy)
        if hours is None:
            return corpus
        total = corpus.durations.sum() / 3600
        if total < hours:
            log.warning("%s has %.3g hours, fewer than the %g asked for.", self.name, total, hours)
        kept = selection.within_seconds(
            corpus._view.checksums(), corpus.durations, hours * 3600, seed
        )
        return corpus._without({f"beyond {hours:g} hours": ~kept}, "raise `hours`.")

    def _for_training(self) -> "Corpus":
        """The same, with room for training to place the tiles of `window_seconds` at random."""
        view = windows.at_random(self._view)
        return self if view is self._view else type(self)(view, self.name, self.dropped)

    def _where(self, name: str, given: Any) -> "Corpus":
        is_derived = name in DERIVED and name not in self.columns
        if is_derived and name != "duration":
            self.column_named("text")
        condition = Condition.parse(name if is_derived else self.column_named(name), given)
        keep = rows_where(self._view, condition, self.name)
        remedy = "widen `where`."
        if not keep.any() and not is_derived:
            values = dict.fromkeys(map(shown, islice(self.values(name), 100_000)))
            remedy = f"it has values such as {', '.join(list(values)[:8])}. Correct `where`."
        return self._without({condition.describe(): ~keep}, remedy)

    def _without(self, masks: Mapping[str, np.ndarray], remedy: str) -> "Corpus":
        """Drop the rows of these masks, and count them under their reasons."""
        counts = +Counter({reason: int(mask.sum()) for reason, mask in masks.items()})
        if not counts:
            return self
        told = printable(" and ".join(f"{count} {reason}" for reason, count in counts.items()))
        keep = ~np.logical_or.reduce(list(masks.values()))
        if not keep.any():
            raise CorpusError(f"{self.name} has no utterances left after dropping {told}: {remedy}")
        log.warning("%s: of %d utterances, dropped %s.", self.name, len(self), told)
        return type(self)(self._view.select(keep), self.name, Counter(self.dropped) + counts)

    def split(
        self, size: float, *, seed: int = 0, by: str | None = None
    ) -> tuple["Corpus", "Corpus"]:
        """Hold out part of the corpus, chosen by the ids and the seed alone.

        Args:
            size: A share between 0 and 1, or a number of utterances.
            seed: Decides which.
            by: A column, such as `"speaker"`. Rows that agree in it stay on one side, and the
                held-out part comes as near to `size` as whole groups allow.

        Returns:
            The rest, and the held-out part.

        Raises:
            CorpusError: If a side would be empty, or a row has no value for `by`.
        """
        count = selection.wanted_count(size, len(self))
        if by is None:
            mask = selection.held_out(self._view.checksums(), count, seed)
        else:
            labels, groups = summaries.groups(self._view.pieces(self.column_named(by)))
            if "" in labels:
                where = self.take([int(np.argmax(groups == labels.index("")))]).where(0)
                raise CorpusError(f"{where} has no {by} to split by. Fill it in.")
            if len(labels) < 2:
                raise CorpusError(f"{self.name} has one {by} only. Split it by utterance.")
            mask = selection.held_out_groups(groups, checksums(labels, len(labels)), count, seed)
        return self.select(~mask), type(self)(self._view.select(mask), self.name, {})


def read_corpus(path: Any, options: Mapping[str, Any], seed: int = 0) -> Corpus:
    """`Corpus.read`, with the seed of `hours` for where the options give none."""
    options = dict(options)
    limits = {name: options.pop(name, None) for name in ("min_duration", "max_duration")}
    return _chosen(*read_part(path, options), limits, seed)


def _chosen(part: Part, options: ReadOptions, limits: Mapping[str, Any], seed: int) -> Corpus:
    name, skipped = part.facts["name"], part.facts["skipped"]
    if skipped:
        log.warning("%s: skipped %d bad rows, such as %s", name, len(skipped), skipped[0][1])
    for reason, count in part.facts["dropped"].items():
        log.warning("%s: left out %d %s.", name, count, reason)
    corpus = Corpus(View([part]), name, +Counter(part.facts["dropped"], bad=len(skipped)))
    for column, message in part.facts["mixed"].items():
        if column not in (options.where or {}):
            warnings.warn(message, stacklevel=4)
    seed = seed if options.seed is None else options.seed
    corpus = corpus.filter(where=options.where)
    if options.annotations is not None or options.window_seconds is not None:
        corpus = _timed(corpus, options)
    return corpus.filter(**limits, hours=options.hours, seed=int(seed))


@outages_reported()
def _timed(corpus: Corpus, options: ReadOptions) -> Corpus:
    cutter = windows.WindowCutter(corpus._view.parts[0])
    if options.annotations is not None:
        cutter.annotate(options)
    part = cutter.cut(corpus._view.locate(np.arange(len(corpus)))[1], options.window_seconds)
    for reason, count in (+cutter.dropped).items():
        log.warning("%s: left out %d utterances %s.", corpus.name, count, reason)
    view = corpus._view if part is None else View([part])
    return Corpus(view, corpus.name, Counter(corpus.dropped) + cutter.dropped)
