"""From corpus rows to the fields of a batch. This is what a worker runs."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from lengthwise.data.audio import AudioReader, SharedCrop
from lengthwise.data.corpus import Corpus, Rows
from lengthwise.data.corpus.rows import ROOM_BEFORE
from lengthwise.data.features import FeatureReader
from lengthwise.data.io.retries import outages_reported
from lengthwise.data.loading import examples as one_by_one
from lengthwise.data.loading import targets
from lengthwise.data.loading.buffers import allocate
from lengthwise.data.loading.options import LoaderOptions
from lengthwise.data.loading.sampler import BatchRequest
from lengthwise.data.loading.timing import Timing
from lengthwise.data.loading.worker_batch import PaddedArray, WorkerBatch, stack_numbers
from lengthwise.data.tokenizers import Targets, Tokenizer
from lengthwise.errors import ConfigError, CorpusError, LengthwiseError

_FILLER_TRIES = 200
_UNSEEN_CLASS = -1


class _FailedRows(Exception):
    def __init__(self, errors: dict[int, Any]) -> None:
        self.errors = errors


class BatchMaker:
    """Decodes, transforms, tokenizes and pads the rows of one batch."""

    def __init__(
        self,
        corpus: Corpus,
        split: str,
        options: LoaderOptions,
        reader: AudioReader,
        tokenizer: Tokenizer | None,
        classes: Sequence[Any] | None,
    ) -> None:
        self.corpus = corpus
        self._split, self._options, self._reader = split, options, reader
        self._crop = options.crop(split == "train")
        self._transforms = options.pipeline(split == "train")
        self._tokenizer = tokenizer
        seconds = options.limits(split == "train")[0] or math.inf
        self._most_samples = seconds * options.sample_rate + 0.5
        # By text, as one manifest's speaker 19 is another's "19".
        self._class_ids = {str(value): index for index, value in enumerate(classes or ())}
        self._label_column = _label_column(corpus, options.label, split)
        self._features = FeatureReader() if corpus.has_features else None

    def make(self, rows: list[int]) -> WorkerBatch:
        request = rows if isinstance(rows, BatchRequest) else BatchRequest(rows)
        skipped: list[tuple[str, str]] = []
        try:
            with outages_reported():
                made = self._make_good(request, skipped) or self._make_filler(request, skipped)
        except LengthwiseError as error:
            return WorkerBatch(error=error)
        made.skipped = skipped
        made.is_over_budget = len(made.rows) > 1 and any(
            math.prod(np.asarray(made.fields[name].data).shape[:2]) > self._most_samples
            for name in made.fields.keys() & self.corpus.audio_fields
        )
        if self._options.layout == "fairseq":
            ids: Any = self._tokenizer or Tokenizer
            made.fairseq_ids = {"pad_index": ids.pad_id, "eos_index": ids.eos_id}
        return made

    def _make_good(
        self, request: BatchRequest, skipped: list[tuple[str, str]]
    ) -> WorkerBatch | None:
        """The batch of those rows that can be read, if there are any."""
        draws = list(zip(request, request.copies or [0] * len(request), strict=True))
        while draws:
            indices = [row for row, _ in draws]
            rows = self.corpus.take(indices)
            try:
                made = self._assemble(rows, [copy for _, copy in draws], request)
            except _FailedRows as failure:
                for position, cause in sorted(failure.errors.items()):
                    error = rows.explain(position, cause)
                    if self._options.on_error == "raise":
                        raise CorpusError(
                            f"{error} To go on without it, set on_error=skip."
                        ) from None
                    skipped.append((rows.ids[position], str(error)))
                draws = [draw for at, draw in enumerate(draws) if at not in failure.errors]
            else:
                made.rows = indices
                return made
        return None

    def _make_filler(self, request: BatchRequest, skipped: list[tuple[str, str]]) -> WorkerBatch:
        """A short, real utterance: silence could give NaN, which no weight of zero removes."""
        rows = np.unique(np.linspace(0, len(self.corpus) - 1, _FILLER_TRIES).astype(int))
        failures: list[tuple[str, str]] = []
        for row in rows[np.argsort(self.corpus.durations[rows], kind="stable")].tolist():
            single = BatchRequest([row])
            single.shape = request.shape
            if made := self._make_good(single, failures):
                made.is_filler = True
                return made
        raise CorpusError(
            f"None of {len(rows)} utterances from all over the {self._split} split can be read, "
            f"so skipping them is of no use. The first: {(skipped or failures)[0][1]}"
        )

    def _assemble(self, rows: Rows, copies: list[int], request: BatchRequest) -> WorkerBatch:
        width, token_width = request.shape or (0, 0)
        if self._crop is not None and self._options.crop_short == "pad":
            width = max(width, self._crop)
        keys, rooms = [], rows.hidden(ROOM_BEFORE) if self._split == "train" else None
        if self._crop is not None or self._transforms or rooms:
            draws = zip(rows.ids, copies, strict=True)
            keys = [one_by_one.draw_key(self._options.seed, request.epoch, *each) for each in draws]

        lists = {"id": rows.ids, **({} if rows.texts is None else {"text": rows.texts})}
        crops = self._crops(rows, keys, rooms)
        audio, timings = self._decode(rows, crops, width)
        timings = timings or _of_features(rows)
        timed = _annotations(rows, audio, timings) if rows.is_annotated else {}
        resized: Collection[int] = ()
        examples: list[dict[str, Any]] = []
        if self._transforms or self._features is not None:
            examples, widths, speeds = self._transform(
                rows, lists | rows.columns, audio, keys, width
            )
            for timing in timings.values():
                timing.steps = timing.steps * np.array(speeds)
            fields = one_by_one.collate(examples, widths, request.shape is not None)
            resized = _resized(audio, fields)
        else:
            columns = {name: stack_numbers(values) for name, values in rows.columns.items()}
            fields = lists | audio | {k: v for k, v in columns.items() if k not in audio}
        unknown = Counter[str]()
        if self._tokenizer is not None and "text" in fields:
            fields |= self._tokenize(self._tokenizer, rows, fields["text"], examples, token_width)
            if self._transforms:
                unknown = targets.made_unknown(self._tokenizer, rows.texts, fields)
        if self._label_column is not None:
            values = (lists | rows.columns)[self._label_column]
            known = self._class_ids.get
            ids = [_UNSEEN_CLASS if x is None else known(str(x), _UNSEEN_CLASS) for x in values]
            fields["label"] = np.array(ids, np.int64)
        resized = resized if crops is None else range(len(copies))
        fields |= {name: value for name, value in timed.items() if name not in fields}
        return WorkerBatch(
            fields, [], resized, rows.recordings, rows.channels, timings, unknown=unknown
        )

    def _crops(
        self, rows: Rows, keys: list[int], rooms: list[float | None] | None
    ) -> list[SharedCrop | None] | None:
        """A crop for each row, or else for each of the windows that are placed at random."""
        lengths: list[int | None] = [self._crop] * len(rows)
        if self._crop is None and rooms:
            counts = (max(round(each * self._options.sample_rate), 1) for each in rows.durations)
            lengths = [None if room is None else n for n, room in zip(counts, rooms, strict=True)]
        elif self._crop is None:
            return None
        draws = zip(lengths, keys, strict=True)
        return [
            SharedCrop(length, (key >> 75) / 2**53) if length else None for length, key in draws
        ]

    def _decode(
        self, rows: Rows, crops: list[SharedCrop | None] | None, width: int
    ) -> tuple[dict[str, PaddedArray], dict[str, Timing]]:
        rate = self._options.sample_rate
        repeats = self._crop if self._options.crop_short == "repeat" else None
        buffers = []

        def make_buffer(count: int, longest: int) -> np.ndarray:
            shape = (count, max(longest, width, repeats or 0))
            is_final = not self._transforms
            buffers.append(allocate(shape, np.float32) if is_final else np.empty(shape, np.float32))
            return np.asarray(buffers[-1])

        audio, timings = {}, {}
        for name, sources in rows.to_decode(training=self._split == "train").items():
            decoded = self._reader.read_batch(sources, crops, make_buffer)
            if decoded.failures:
                raise _FailedRows(decoded.failures)
            timing = timings[name] = Timing.of(rows.ids, sources, rate)
            if crops is not None:
                timing.starts += np.array([crop.start if crop else 0 for crop in crops]) / rate
            if repeats is not None:
                timing.steps = np.where(decoded.counts < repeats, np.nan, timing.steps)
                for row in np.flatnonzero(decoded.counts < repeats):
                    samples = decoded.samples[row]
                    samples[:repeats] = np.resize(samples[: decoded.counts[row]], repeats)
                    decoded.counts[row] = repeats
            audio[name] = PaddedArray(buffers[-1], decoded.counts)
        return audio, timings

    def _transform(
        self,
        rows: Rows,
        lists: dict[str, list[Any]],
        audio: dict[str, PaddedArray],
        keys: list[int],
        width: int,
    ) -> tuple[list[dict[str, Any]], dict[str, int], list[float]]:
        """Each row as an example, the least width of each padded field, and each row's speed."""
        rate, speeds = self._options.sample_rate, [1.0] * len(rows)
        widths = dict.fromkeys(audio, width)
        on_error = self._options.on_error
        context = {"sample_rate": rate, "audio_fields": tuple(audio), "on_error": on_error}

        def make_example(at: int) -> dict[str, Any]:
            example = {name: data[at, : counts[at]] for name, (data, counts) in audio.items()}
            example |= {name: values[at] for name, values in lists.items() if name not in audio}
            if self._features is not None:
                example = self._features.read(example)
                frames = round(width / rate / rows.durations[at] * len(example["feats"]))
                widths.update(feats=frames, alignments=frames)
            if self._transforms:
                given = example, self._transforms, keys[at], context
                example, speeds[at] = one_by_one.apply_transforms(*given)
            return example

        return _for_each(make_example, range(len(rows))), widths, speeds

    def _tokenize(
        self,
        tokenizer: Tokenizer,
        rows: Rows,
        texts: list[str | None],
        examples: list[dict[str, Any]],
        width: int,
    ) -> dict[str, Any]:
        if None in texts and self._split != "predict":
            error = CorpusError(
                "It has no transcript, though others have one. Add it, leave such rows out with "
                "where: {text: {not: null}}, or set tokenizer=none if the model needs no tokens."
            )
            raise _FailedRows({at: error for at, text in enumerate(texts) if text is None})
        present = [text or "" for text in texts]
        if targets.has_plain_targets(tokenizer):
            return targets.plain_fields(_for_each(tokenizer.encode, present), tokenizer, width)
        columns = {"id": rows.ids, **rows.columns}

        def targets_of(at: int) -> Targets:
            row = {name: values[at] for name, values in columns.items()}
            return tokenizer.targets(present[at], row | examples[at] if examples else row)

        found = _for_each(targets_of, range(len(present)))
        return targets.prefixed_fields(found, tokenizer, width)


def _for_each(function: Callable[[Any], Any], values: Sequence[Any]) -> list[Any]:
    results, errors = [], {}
    for position, value in enumerate(values):
        try:
            results.append(function(value))
        except CorpusError as error:
            errors[position] = error
    if errors:
        raise _FailedRows(errors)
    return results


def _of_features(rows: Rows) -> dict[str, Timing]:
    if None in (frames := rows.columns.get("feats_frames", [None])):
        return {}
    starts, shifts = np.array(rows.starts()), np.array(rows.durations) / frames
    return {name: Timing(rows.ids, starts, shifts, {}) for name in ("feats", "alignments")}


def _annotations(
    rows: Rows, audio: dict[str, PaddedArray], timings: dict[str, Timing]
) -> dict[str, Any]:
    """Those that overlap what was decoded of each row."""
    name, timing = next(iter(timings.items()))
    seconds = audio[name].counts * timing.steps if audio else np.array(rows.durations)
    starts = timing.first_seconds()
    stops = starts + np.where(np.isnan(seconds), rows.durations, seconds)
    return {"annotations": rows.annotations(starts.round(9), stops.round(9))}


def _resized(audio: dict[str, PaddedArray], fields: dict[str, Any]) -> list[int]:
    """The positions at which transforms changed the length of the first audio field."""
    for name, decoded in audio.items():
        after = fields[name].counts if name in fields else -1
        return np.flatnonzero(decoded.counts != after).tolist()
    return []


def _label_column(corpus: Corpus, label: str | None, split: str) -> str | None:
    if label is None:
        return None
    try:
        return corpus.column_named(label)
    except LengthwiseError as error:
        if split == "predict":
            return None
        raise ConfigError(f"label={label!r} does not fit the {split} split: {error}") from None
