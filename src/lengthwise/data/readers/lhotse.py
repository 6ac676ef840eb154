"""Lhotse's cuts, or its supervisions with the recordings beside them: a row per supervision."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lengthwise.data.audio import Source
from lengthwise.data.io.files import absolute
from lengthwise.data.readers import json_rows, json_values
from lengthwise.data.readers.kaldi import command_source
from lengthwise.data.readers.manifest import CHANNEL, LINE, RECORDING, Manifest
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

Record = dict[str, Any]
# Lhotse itself allows a supervision to be this many seconds outside its cut.
_TOLERANCE = 1e-3
_CUT = re.compile(r'"(supervisions|tracks)"\s*:\s*\[|"type"\s*:\s*"\w+Cut"')
_RECORDING = re.compile(r'"sources"\s*:\s*\[\s*\{')
_SUPERVISION = re.compile(r'"recording_id"\s*:')
_OWN_AUDIO = re.compile(r'"(audio_filepath|audio|wav|path|file_name)"\s*:')


class Unsupported(Exception):
    """Something in a record that reading the audio alone would not honour."""


def detect(manifest: Manifest) -> bool:
    head = manifest.head_text
    if not json_rows.detect(manifest) or '"audio_filepath"' in head:
        return False
    if _CUT.search(head) or _RECORDING.search(head):
        return True
    return bool(_SUPERVISION.search(head)) and not _OWN_AUDIO.search(head)


def read(manifest: Manifest) -> Iterator[Record]:
    recordings: dict[str, Record] = {}

    def convert(record: Record) -> list[Record]:
        if "sources" in record:
            return [{"id": record["id"], **_audio(manifest, record, None, 0, record["duration"])}]
        if "recording_id" not in record:
            return cut_rows(manifest, record)
        if not recordings:
            recordings.update(_recordings(manifest))
        if record["recording_id"] not in recordings:
            raise Unsupported(
                f"its recording {shown(record['recording_id'])} is not in the recordings file. "
                "Make the two agree with `lhotse fix`."
            )
        return [_supervised(manifest, recordings[record["recording_id"]], record, 0, None)]

    return converted(manifest, convert)


def converted(manifest: Manifest, convert: Callable[[Record], list[Record]]) -> Iterator[Record]:
    """The rows that `convert` makes of each record, with its failures reported by line."""
    for line, _, record in json_values.records(manifest):
        name = str(record.get("id", ""))
        try:
            rows = convert(record)
        except CorpusError:
            raise
        except Unsupported as error:
            manifest.reject(line, str(error), name)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            fault = f"it has no field {error}" if isinstance(error, KeyError) else str(error)
            why = f"not a record as Lhotse writes them ({fault}). Write the manifest again."
            manifest.reject(line, why, name)
        else:
            yield from (row | {LINE: line} for row in rows)


def cut_rows(manifest: Manifest, cut: Record, stored: Source | None = None) -> list[Record]:
    """A cut's supervisions, or the cut itself if it has none. `stored` is its audio in a tar."""
    kind = cut.get("type", "MonoCut")
    if kind not in ("MonoCut", "MultiCut", "Cut"):
        raise Unsupported(
            f"a {shown(kind)} is mixed or padded as it is loaded, which is not supported. Write "
            "its audio with CutSet.save_audios, or use the cuts that it was made from."
        )
    if not cut.get("recording"):
        raise Unsupported("the cut has features but no recording. Use cuts that keep their audio.")
    recording, start, channel = cut["recording"], cut["start"], cut.get("channel")
    if not cut.get("supervisions"):
        audio = _audio(manifest, recording, channel, start, cut["duration"], stored)
        return [{"id": cut["id"], **audio}]
    for supervision in cut["supervisions"]:
        end = supervision["start"] + supervision["duration"]
        if supervision["start"] < -_TOLERANCE or end > cut["duration"] + _TOLERANCE:
            raise Unsupported(
                f"the supervision {shown(supervision['id'])} reaches outside the cut, so its text "
                "is not all in the audio. Use trim_to_supervisions(keep_overlapping=False)."
            )
    return [
        _supervised(manifest, recording, s, start, channel, stored) for s in cut["supervisions"]
    ]


def _supervised(
    manifest: Manifest,
    recording: Record,
    supervision: Record,
    offset: float,
    channel: int | list[int] | None,
    stored: Source | None = None,
) -> Record:
    if channel is None:
        channel = supervision.get("channel", 0)
    start = max(0, offset + supervision["start"])
    custom = supervision.get("custom") or {}
    labels = {k: v for k, v in custom.items() if isinstance(v, str | int | float)}
    labels |= {
        k: supervision[k] for k in ("text", "speaker", "language", "gender") & supervision.keys()
    }
    audio = _audio(manifest, recording, channel, start, supervision["duration"], stored)
    return {**dict(sorted(labels.items())), "id": supervision["id"], **audio}


def _audio(
    manifest: Manifest,
    recording: Record,
    channel: int | list[int] | None,
    start: float,
    duration: float,
    stored: Source | None = None,
) -> Record:
    transforms = [transform["name"] for transform in recording.get("transforms") or ()]
    if unsupported := [name for name in transforms if name != "Resample"]:
        raise Unsupported(
            f"its recording has the transform {shown(unsupported[0])}, which is not applied. Use "
            "the original cuts and augment in the loader, or write the audio with save_audios."
        )
    wanted = _wanted_channels(manifest, recording, channel)
    source = _channel_source(manifest, recording, wanted, stored)
    if transforms:
        # The stated rate is the resampled one, not the file's.
        source = source._replace(start=start, stop=start + duration, in_seconds=True)
    else:
        rate = recording["sampling_rate"]
        first = int(start * rate + 0.5)
        last = first + int(duration * rate + 0.5)
        source = source._replace(start=first, stop=last, stated_rate=round(rate))
    place = {RECORDING: str(recording["id"]), CHANNEL: int(wanted[0]) if len(wanted) == 1 else None}
    return {"wav": source._replace(duration=float(duration)), **place}


def _wanted_channels(
    manifest: Manifest, recording: Record, channel: int | list[int] | None
) -> list[int]:
    if channel is None:
        channel = [number for source in recording["sources"] for number in source["channels"]]
    wanted = channel if isinstance(channel, list) else [channel]
    chosen = manifest.options.channel
    return [chosen] if chosen is not None and chosen in wanted else wanted


def _channel_source(
    manifest: Manifest, recording: Record, wanted: list[int], stored: Source | None
) -> Source:
    for entry in recording["sources"]:
        if sorted(wanted) == sorted(entry["channels"]):
            source = stored or _source(manifest, entry)
            return source._replace(channel=0) if len(wanted) == 1 else source
        if len(wanted) == 1 and wanted[0] in entry["channels"]:
            source = stored or _source(manifest, entry)
            return source._replace(channel=entry["channels"].index(wanted[0]))
    raise Unsupported(
        f"its channels {shown(wanted)} are neither one channel nor all those of one file. Choose "
        "one with the `channel` option."
    )


def _source(manifest: Manifest, entry: Record) -> Source:
    if entry["type"] in ("file", "url"):
        return Source(os.fspath(entry["source"]))
    if entry["type"] == "command":
        return command_source(manifest, manifest.path, entry["source"].rstrip("| "))
    raise Unsupported(
        f"its audio source is of the type {shown(entry['type'])}, which is not read here. Give a "
        "Shar folder with its recording tars, or write the audio with save_audios."
    )


def _companion(path: str) -> str:
    """The recordings file that belongs to a supervisions file."""
    folder, name = posixpath.split(path)
    return f"{folder}/{name.replace('supervision', 'recording')}"


def _recordings(manifest: Manifest) -> dict[str, Record]:
    named = posixpath.basename(_companion(manifest.path))
    names = [named, named.removesuffix(".gz"), f"{named}.gz"] if named != manifest.name else []
    path = manifest.beside(*names, "recordings.jsonl.gz", "recordings.jsonl", "recordings.json")
    if path is None:
        raise CorpusError(
            f"{manifest.path} holds Lhotse supervisions, but no recordings file is beside it. Put "
            f"it there as {names[0] if names else 'recordings.jsonl.gz'}, or give the cuts."
        )
    records = json_values.records(manifest.at(path))
    found = {str(record.get("id")): record for _, _, record in records}
    if not found:
        raise CorpusError(f"{path} holds no recordings. Write it again.")
    return found


def without_companions(entries: Iterable[Any]) -> list[Any]:
    """Leave out each recordings file whose supervisions file is listed too, and will read it."""
    entries = list(entries)
    paths = [absolute(e) if isinstance(e, str | os.PathLike) else "" for e in entries]
    companions = {_companion(path) for path in paths if "supervision" in posixpath.basename(path)}
    return [entry for entry, path in zip(entries, paths, strict=True) if path not in companions]
