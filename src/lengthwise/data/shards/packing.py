"""Write a corpus as shards, so that an interruption loses at most the shard in hand."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from lengthwise.data.audio import AudioError
from lengthwise.data.audio.blobs import is_gzipped, needs_whole_recording
from lengthwise.data.audio.decoding import THREADS
from lengthwise.data.audio.file_states import forget_remote_states
from lengthwise.data.audio.source import check_rate
from lengthwise.data.corpus import Corpus, Rows
from lengthwise.data.io import remote
from lengthwise.data.io.progress import progress
from lengthwise.data.io.retries import outages_reported
from lengthwise.data.readers import packed
from lengthwise.data.readers.report import printable
from lengthwise.data.shards.encoding import AUDIO_FORMATS, encode
from lengthwise.data.shards.writer import EncodedUtterance, digest_of, write_tar
from lengthwise.errors import ConfigError, CorpusError
from lengthwise.writing import replacing


class PackResult(NamedTuple):
    """What a packed folder holds.

    Attributes:
        utterances: How many were packed.
        seconds: Their duration in all.
        shards: How many tars the folder has.
        written: How many of those this call wrote. The others were left from an earlier one.
        skipped: The id and the reason of each row that was left out.
    """

    utterances: int
    seconds: float
    shards: int
    written: int
    skipped: list[tuple[str, str]]


@outages_reported()
def pack(
    corpus: Corpus,
    folder: str | os.PathLike[str],
    *,
    shard_seconds: float = 3600.0,
    audio_format: str = "keep",
    sample_rate: int | None = None,
    seed: int = 0,
    on_error: str = "raise",
    max_skipped: float = 0.01,
) -> PackResult:
    """Write WebDataset tars and their index. Calling it again goes on where it stopped.

    Args:
        corpus: What to pack. Its ids must be distinct.
        folder: A local folder with no other shards in it.
        shard_seconds: About how much audio goes into a shard. One shard is held in memory.
        audio_format: "keep" copies whole files as they are and writes segments as FLAC.
            "flac" and "wav" write everything as 16-bit mono.
        sample_rate: Resample to this. None keeps each recording's rate.
        seed: Decides which utterances share a shard.
        on_error: "raise", or "skip" to leave bad audio out and list it in the result.
        max_skipped: The share of utterances that may be skipped.

    Returns:
        A named tuple of `utterances`, `seconds`, `shards`, `written` (the shards that this call
        wrote) and `skipped` (pairs of an id and the reason).

    Raises:
        CorpusError: If an id comes twice, or audio is bad and may not be skipped.
        ConfigError: If the folder is a URL or holds other shards, or an option is wrong.
    """
    _check(corpus, os.fspath(folder), shard_seconds, audio_format, sample_rate, on_error)
    if seed < 0:
        raise ConfigError(f"seed must be a whole number from 0, not {seed}.")
    if not 0 <= max_skipped <= 1:
        raise ConfigError(f"max_skipped must be a share from 0 to 1, not {max_skipped}.")
    allowed = math.ceil(max_skipped * len(corpus)) if on_error == "skip" else 0
    packer = _Packer(corpus, Path(folder), audio_format, sample_rate, allowed)
    # An earlier release dealt all segments at random, and its finished packs are still right.
    return packer.run(*(_deal(corpus, shard_seconds, seed, each) for each in (True, False)))


def _check(
    corpus: Corpus, folder: str, seconds: float, audio_format: str, rate: int | None, on_error: str
) -> None:
    if remote.is_url(folder):
        raise ConfigError(
            f"Shards are written to a local folder, not to {folder}. Upload that folder "
            f"afterwards, {packed.INDEX} last."
        )
    if not 0 < seconds < math.inf:
        raise ConfigError(f"shard_seconds must be above 0, not {seconds}.")
    if audio_format not in AUDIO_FORMATS:
        raise ConfigError(f"audio_format must be one of {AUDIO_FORMATS}, not {audio_format!r}.")
    if on_error not in ("raise", "skip"):
        raise ConfigError(f"on_error must be 'raise' or 'skip', not {on_error!r}.")
    if rate is not None:
        check_rate(rate)
    if not corpus.audio_fields:
        raise ConfigError(f"{corpus.name} has no audio to pack. Give a corpus of recordings.")
    seen: set[str] = set()
    for name in corpus.values("id"):
        if name in seen:
            raise CorpusError(
                f"The id {name!r} occurs twice in {corpus.name}, and a shard's keys must be "
                "distinct. Rename one, or pack the corpora apart."
            )
        seen.add(name)


def _deal(corpus: Corpus, shard_seconds: float, seed: int, by_recording: bool) -> list[np.ndarray]:
    """Each shard's rows: a random sample, so that no shard holds one speaker or one book."""
    count = min(math.ceil(corpus.durations.sum() / shard_seconds), len(corpus))
    order, first = np.arange(len(corpus)), corpus.sources([0])[0]
    # A sample of any of these would decompress the whole corpus again for each shard.
    if by_recording and needs_whole_recording(first):
        return np.array_split(corpus._view.by_recording(), count)
    if first.cell is None and not (is_gzipped(first.path) and first.byte_size):
        np.random.default_rng(seed).shuffle(order)
    return [np.sort(rows) for rows in np.array_split(order, count)]


class _Packer:
    def __init__(
        self, corpus: Corpus, folder: Path, audio_format: str, rate: int | None, allowed: int
    ) -> None:
        self._corpus, self._folder, self._allowed = corpus, folder, allowed
        self._settings = audio_format, rate
        self._parts = folder / packed.UNFINISHED
        self._skipped: list[tuple[str, str]] = []
        self._written = 0
        self._as_json = [
            name for name in corpus.columns if not packed.is_plain(corpus.values(name))
        ]

    def run(self, shards: list[np.ndarray], as_before: list[np.ndarray]) -> PackResult:
        forget_remote_states()
        if not (self._folder / packed.INDEX).exists():
            self._refuse_other_shards()
            self._parts.mkdir(parents=True, exist_ok=True)
            try:
                with FileLock(self._parts / "lock", timeout=0):
                    self._write(shards)
            except Timeout:
                raise ConfigError(
                    f"Another process is packing into {self._folder}. Wait for it to finish."
                ) from None
            expected = None
        else:
            expected = (
                _combine([self._digest(self._corpus.take(rows)) for rows in dealt])
                for dealt in (shards, as_before)
            )
        result = self._result(expected)
        shutil.rmtree(self._parts, ignore_errors=True)
        return result

    def _refuse_other_shards(self) -> None:
        if not self._parts.exists() and (other := next(self._folder.glob("shard-*.tar"), None)):
            raise ConfigError(f"{other} is in the way. Remove it, or pack into another folder.")

    def _write(self, shards: list[np.ndarray]) -> None:
        parts = []
        with (
            ThreadPoolExecutor(THREADS) as pool,
            progress("Packing shards", len(shards)) as advance,
        ):
            for number, rows in enumerate(shards):
                parts.append(self._shard(packed.shard_name(number), rows, pool))
                advance(1)
        kept = {packed.shard_name(number) for number, part in enumerate(parts) if len(part)}
        if not kept:
            raise CorpusError(f"Nothing in {self._corpus.name} decodes. {self._skipped[0][1]}")
        for left_over in self._parts.glob("shard-*.tar.parquet"):
            if left_over.stem not in kept:
                (self._folder / left_over.stem).unlink(missing_ok=True)
        self._write_index(parts)

    def _shard(self, name: str, numbers: np.ndarray, pool: ThreadPoolExecutor) -> pa.Table:
        rows = self._corpus.take(numbers)
        digest = self._digest(rows)
        tar, part_path = self._folder / name, self._parts / f"{name}.parquet"
        if tar.exists() and part_path.exists():
            part = pq.read_table(part_path)
            # One that skipped rows is written again: they may have been repaired, or be refused.
            if len(part) == len(numbers) and part.schema.metadata[b"digest"].decode() == digest:
                return part
        utterances = self._encode(rows, pool)
        tar.unlink(missing_ok=True)
        with replacing(tar, is_locked=True) as file:
            entries = write_tar(file, name, utterances)
            part = packed.table_of(entries, self._as_json).replace_schema_metadata(
                {"digest": digest}
            )
            with replacing(part_path, is_locked=True) as part_file:
                pq.write_table(part, part_file)
        self._written += bool(entries)
        return part

    def _digest(self, rows: Rows) -> str:
        sources = [source for field in rows.sources.values() for source in field]
        values = [_columns(rows), list(rows.sources), *self._as_json]
        return digest_of(self._settings, values, sources)

    def _encode(self, rows: Rows, pool: ThreadPoolExecutor) -> list[EncodedUtterance]:
        def attempt(position: int) -> Any:
            try:
                return {f: encode(s[position], *self._settings) for f, s in rows.sources.items()}
            except AudioError as error:
                return printable(f"{rows.where(position)}: {error}")

        columns, utterances = _columns(rows), []
        for position, audio in enumerate(pool.map(attempt, range(len(rows)))):
            if isinstance(audio, str):
                self._skip(rows.ids[position], audio)
            else:
                values = {name: column[position] for name, column in columns.items()}
                utterances.append(EncodedUtterance(values, audio))
        return utterances

    def _skip(self, name: str, why: str) -> None:
        self._skipped.append((name, why))
        if len(self._skipped) > self._allowed:
            limit = f"More than {self._allowed} utterances are bad (max_skipped). The last: "
            raise CorpusError(f"{limit if self._allowed else ''}{why} Finished shards are kept.")

    def _write_index(self, parts: list[pa.Table]) -> None:
        about = {
            "version": packed.VERSION,
            "audio_fields": self._corpus.audio_fields,
            "digest": _combine([part.schema.metadata[b"digest"].decode() for part in parts]),
            "skipped": self._skipped,
        }
        table = pa.concat_tables([p for p in parts if len(p)], promote_options="permissive")
        table = table.replace_schema_metadata({packed.METADATA_KEY: json.dumps(about)})
        with replacing(self._folder / packed.INDEX, is_locked=True) as file:
            pq.write_table(table, file, compression="zstd", write_page_checksum=True)

    def _result(self, expected_digests: Iterable[str] | None) -> PackResult:
        path = self._folder / packed.INDEX
        try:
            about = packed.describe(pq.read_schema(path), str(path))
            shard = f"{about['audio_fields'][0]}/shard"
            table = pq.read_table(path, columns=["duration", shard])
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise CorpusError(f"{path} is damaged ({error}). Remove the folder first.") from None
        names = table[shard].unique().to_pylist()
        is_whole = all((self._folder / name).exists() for name in names)
        is_same = expected_digests is None or str(about.get("digest")) in expected_digests
        if not is_same or not is_whole:
            raise ConfigError(
                f"{self._folder} holds a finished pack of other data, with other options, or with "
                "shards missing. Remove it, or pack into another folder."
            )
        seconds = float(table["duration"].to_numpy().sum())
        skipped = [(name, why) for name, why in about["skipped"]]
        return PackResult(len(table), seconds, len(names), self._written, skipped)


def _columns(rows: Rows) -> dict[str, list[Any]]:
    text = {} if rows.texts is None else {"text": rows.texts}
    return {"id": rows.ids, **text, **rows.columns}


def _combine(digests: list[str]) -> str:
    return hashlib.blake2b("".join(digests).encode(), digest_size=16).hexdigest()
