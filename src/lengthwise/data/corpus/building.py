"""From a path or from rows to a finished table."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from lengthwise.data.audio import MAX_SECONDS
from lengthwise.data.corpus import datasets, labels
from lengthwise.data.corpus.arrays import KEY, TEXT, checksums, compact, each
from lengthwise.data.corpus.draft import Draft
from lengthwise.data.corpus.gathering import Columns, gather, stack
from lengthwise.data.corpus.ids import check_blank_ids, settle_ids
from lengthwise.data.corpus.index import CachedIndex
from lengthwise.data.corpus.part import Part, fingerprint
from lengthwise.data.corpus.paths import resolve_paths
from lengthwise.data.corpus.recordings import tell_files_apart
from lengthwise.data.corpus.roles import assign_roles, tidy_text
from lengthwise.data.corpus.scan import scan_durations
from lengthwise.data.corpus.segments import DURATION, place_segments
from lengthwise.data.corpus.text_warnings import warn_of_markup, warn_of_odd_text
from lengthwise.data.demo import demo_manifest
from lengthwise.data.io.files import Files, absolute
from lengthwise.data.io.globs import expand
from lengthwise.data.io.remote import forget_listings, storage_for
from lengthwise.data.io.retries import outages_reported
from lengthwise.data.io.text import ReadAgain, TextReader
from lengthwise.data.readers import folder, without_companions
from lengthwise.data.readers.manifest import FILE, Manifest, Table
from lengthwise.data.readers.names import names_audio
from lengthwise.data.readers.options import ReadOptions
from lengthwise.data.readers.registry import Reader, find_format, own_reader
from lengthwise.data.readers.report import ReadReport, shown
from lengthwise.errors import ConfigError, CorpusError

Place = str | os.PathLike[str]

_STORAGE = "storage_options"


@outages_reported()
def read_part(places: Any, given: Mapping[str, Any]) -> tuple[Part, ReadOptions]:
    """The table of some paths or of a data set, and the options that are lengthwise's own."""
    if datasets.is_dataset(places):
        options = ReadOptions.parse(given)
        return _part_from_dataset(places, options), options
    patterns = _patterns(places)
    forget_listings()
    storage = storage_for(ReadOptions.parse({_STORAGE: given.get(_STORAGE)}).storage_options)
    paths = without_companions(path for pattern in patterns for path in expand(pattern, storage))
    own = own_reader(given.get("format"), paths[0])
    options = ReadOptions.parse(given, own and own[1])
    return _part_from_paths(patterns, paths, options, own is not None), options


def _part_from_paths(
    patterns: list[str], paths: list[str], options: ReadOptions, is_own: bool
) -> Part:
    builder = _Builder(", ".join(patterns), CachedIndex(patterns, paths, options), options)
    if not is_own:
        options.refuse_extra()
        if (part := builder.index.load(builder.files.storage)) is not None:
            for message in part.facts["warnings"]:
                builder.report.warn(message)
            return part
    if len(paths) > 1 and options.format is None and not is_own and all(map(names_audio, paths)):
        builder.read(builder.name, "folder", lambda manifest: folder.read_files(manifest, paths))
    else:
        for path in paths:
            builder.read(path)
    return builder.finish()


@outages_reported()
def part_from_rows(rows: Iterable[Mapping[str, Any]], options: ReadOptions) -> Part:
    options.refuse_extra()
    options.root = options.root or os.getcwd()
    if isinstance(rows, Mapping | str) or not isinstance(rows, Iterable):
        raise ConfigError(
            f"from_rows takes a dict for each utterance, not a {type(rows).__name__}."
        )
    rows = iter(rows)
    first = list(islice(rows, 1))
    # The first row tells one list from another, so that each keeps its own scan in the cache.
    index = CachedIndex([repr(first)[:1000], options.root], [], options)
    builder = _Builder("Corpus.from_rows", index, options)
    builder.files.traceable = False
    builder.read(builder.name, "rows", lambda _: chain(first, rows))
    return builder.finish()


def _part_from_dataset(dataset: Any, options: ReadOptions) -> Part:
    options.refuse_extra()
    options.root = options.root or os.getcwd()
    name, identity = type(dataset).__name__, datasets.identity(dataset)
    builder = _Builder(name, CachedIndex([identity or name, options.root], [], options), options)
    builder.files.traceable, builder.is_held_named = False, identity is not None
    builder.read(name, "dataset", lambda manifest: datasets.read(manifest, dataset))
    return builder.finish()


def _patterns(places: Place | Sequence[Place]) -> list[str]:
    listed = list(places) if isinstance(places, list | tuple) else [places]
    if not listed or not all(isinstance(p, str | os.PathLike) and os.fspath(p) for p in listed):
        raise ConfigError(
            f"A corpus is a path, a URL, a list of those or a data set, not {shown(places)}."
        )
    paths = (os.fspath(place) for place in listed)  # type: ignore[arg-type]
    return [absolute(demo_manifest(p[5:]) if p.startswith("demo:") else p) for p in paths]


class _Builder:
    def __init__(self, name: str, index: CachedIndex, options: ReadOptions) -> None:
        self.name, self.index = name, index
        self.files, self.report = Files(storage_for(options.storage_options)), ReadReport(options)
        self.decoder = TextReader(options.encoding, self.report.warn)
        self.held: list[Any] = []
        # Whether the index's name stands for the audio in `held`, so that its scan may be kept.
        self.is_held_named = False
        self.tables: list[Columns] = []
        self.formats: list[str] = []
        self.fields: list[str] | None = None

    def manifest(self, path: str) -> Manifest:
        return Manifest(path, self.report.options, self.files, self.report, self.decoder)

    def read(self, path: str, kind: str = "", reader: Reader | None = None) -> None:
        """Add a manifest's rows, in the format that it is found to have unless that is given."""
        manifest, skipped = self.manifest(path), len(self.report.skipped)
        dropped = self.report.dropped.copy()
        try:
            name, read = (kind, reader) if reader else find_format(manifest)
            rows = read(manifest)
            self._add(rows if isinstance(rows, Table) else Table(manifest, rows))
            self.formats.append(name)
        except ReadAgain:
            del self.report.skipped[skipped:]
            self.report.dropped = dropped
            self.read(path, kind, reader)

    def _add(self, table: Table) -> None:
        """Each manifest's columns have names and conventions of their own."""
        manifest = table.manifest
        columns = gather(manifest.path, table.rows, self.held)
        if not columns:
            return
        draft = Draft(manifest.path, columns, self.report)
        del columns
        roles = assign_roles(draft, manifest)
        resolve_paths(draft, roles, table)
        has_text_files = labels.read_text_files(draft, manifest)
        labels.apply_pattern(draft, table)
        labels.mark_splits(draft, table)
        labels.set_constants(draft, manifest)
        tidy_text(draft)
        if table.is_bare or has_text_files:
            warn_of_markup(draft)
        check_blank_ids(draft)
        _attach_rates(draft)
        place_segments(draft, roles, table)
        draft.drop_bad()
        if self.fields not in (None, draft.audio_fields()):
            raise CorpusError(
                f"{manifest.path} has the audio fields {draft.audio_fields()}, and those before it "
                f"{self.fields}. Name the ones to read with the `audio` option."
            )
        self.fields = draft.audio_fields()
        if manifest.path != self.name and FILE not in draft:
            draft.columns[FILE] = pa.repeat(pa.scalar(manifest.path, TEXT), len(draft))
        self.tables.append(draft.columns)

    def finish(self) -> Part:
        self._require_rows(sum(len(table[DURATION]) for table in self.tables))
        draft = Draft(self.name, stack(self.tables), self.report)
        settle_ids(draft)
        draft.drop_bad()
        cache = self.index.scan if self.is_held_named or not self.held else None
        unstamped = scan_durations(draft, self.held, self.files, cache)
        _check_durations(draft)
        draft.drop_bad()
        self._require_rows(len(draft))
        warn_of_odd_text(draft)
        shared_folder = tell_files_apart(draft.columns, draft.audio_fields())
        stale = [self.index.pointer, self.index.scan if unstamped else None]
        facts = {
            "name": self.name,
            "format": "+".join(dict.fromkeys(self.formats)),
            "fingerprint": fingerprint(draft.columns, draft.audio_fields()),
            "audio_fields": self.fields,
            "shared_folder": shared_folder,
            "skipped": self.report.skipped,
            "dropped": +self.report.dropped,
            "mixed": self.report.mixed,
            "warnings": self.report.warnings,
            "scanned_without_stamps": unstamped,
            "stale_with_audio": [str(path) for path in stale if path],
        }
        columns = draft.columns
        columns[KEY] = pa.array(checksums(each(columns["id"]), len(draft)))
        for name in columns.keys() - {"id"}:
            columns[name] = compact(columns[name])
        part = self.index.save(Part(pa.record_batch(columns), facts, self.held), self.files)
        part.storage = self.files.storage
        # Arrow would keep the memory of the draft, and forked workers would inherit it.
        columns.clear()
        pa.default_memory_pool().release_unused()
        return part

    def _require_rows(self, count: int) -> None:
        skipped = self.report.skipped
        self.report.check_share(self.name, count)
        if not count:
            left_out = [f"{n} {reason}" for reason, n in (+self.report.dropped).items()]
            remedy = f"It holds only {' and '.join(left_out)}." if left_out else "Check the file."
            remedy = f"All are bad, such as {skipped[0][1]}" if skipped else remedy
            error = CorpusError(f"{self.name} has no utterances. {remedy}")
            # For `lengthwise inspect --check`, which lists them all.
            error.skipped = skipped  # type: ignore[attr-defined]
            raise error


def _attach_rates(draft: Draft) -> None:
    """Samples in memory take their rate from the row's `sample_rate`."""
    column = next((name for name in ("sample_rate", "sampling_rate") if name in draft), None)
    fields = [field for field in draft.audio_fields() if f"{field}/data" in draft]
    if column and fields:
        try:
            rates = draft.columns.pop(column).cast(pa.int32())
        except pa.ArrowException as error:
            raise CorpusError(f"{draft.name}: {column} must be a whole number of Hz.") from error
        for name in (f"{field}/rate" for field in fields):
            draft.columns[name] = draft.columns.get(name, rates).fill_null(rates)


def _check_durations(draft: Draft) -> None:
    seconds = draft.numbers(DURATION)
    draft.reject(
        ~(seconds > 0),
        lambda row: (
            f"its duration is {seconds[row]:g} s. Correct it, or leave it blank to have the audio "
            "measured."
        ),
    )
    draft.reject(
        seconds > MAX_SECONDS,
        lambda row: (
            f"its duration of {seconds[row]:g} s is over the limit of {MAX_SECONDS / 3600:g} hours "
            "for one utterance. Check that times are in seconds, or list segments of it."
        ),
    )
