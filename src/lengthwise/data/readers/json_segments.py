"""JSON in which a recording lists its `segments`: Whisper's output, GigaSpeech, WenetSpeech."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from lengthwise.data.readers import json_rows, json_values, names
from lengthwise.data.readers.annotations import Span
from lengthwise.data.readers.manifest import Manifest
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

Record = dict[str, Any]

_SEGMENTS = re.compile(r'"segments"\s*:\s*\[')
_TEXTS = (*names.TEXT, *names.OTHER_TEXT)
# Whisper's own bookkeeping; `tokens` would also be taken for the batch's.
_LEFT_OUT = ("tokens", "seek", "words")


def detect(manifest: Manifest) -> bool:
    """A row with audio and text of its own stays one utterance, and `segments` its column."""
    try:
        if not json_rows.detect(manifest) or not _SEGMENTS.search(manifest.head_text):
            return False
    except CorpusError:
        return False
    try:
        _, _, record = next(_records(manifest.quiet()))
    except (CorpusError, StopIteration):
        return "segments" in json_values.outer_keys(manifest) and not _has_audio(manifest)
    segments = record.get("segments")
    if not isinstance(segments, list) or not all(isinstance(each, dict) for each in segments):
        return False
    if container(manifest) or not _has_audio(manifest, record):
        return True
    has_text = any(names.first_of(segment, _TEXTS) for segment in segments[:1])
    is_path = isinstance(record.get(_audio_key(manifest, record) or ""), str)
    asked = names.canonical(manifest.options.columns.get("text") or "")
    return has_text and is_path and not names.first_of(record, (*_TEXTS, asked))


def _audio_key(manifest: Manifest, keys: Iterable[str]) -> str | None:
    options = manifest.options
    asked = filter(
        None, [options.columns.get("wav"), options.columns.get("audio"), *(options.audio or ())]
    )
    return names.first_of(keys, (*map(names.canonical, asked), *names.AUDIO))


def _has_audio(manifest: Manifest, record: Record | None = None) -> bool:
    keys = record or json_values.outer_keys(manifest)
    # SpeechBrain nests a path as {"file": ...}.
    values = (
        v.get("file", v.get("path")) if isinstance(v, dict) else v for v in (record or {}).values()
    )
    listed = any(isinstance(value, str) and names.names_audio(value) for value in values)
    return listed or bool(_audio_key(manifest, keys))


def container(manifest: Manifest) -> str | None:
    """The key under which one object lists all the recordings."""
    keys = json_values.outer_keys(manifest)
    return next((key for key in ("audios", "recordings", "files") if key in keys), None)


def _records(manifest: Manifest) -> Iterator[tuple[int, str | None, Record]]:
    key = container(manifest)
    return json_values.records(manifest) if key is None else json_values.listed(manifest, key)


def parse(manifest: Manifest) -> Iterator[Span]:
    for line, key, record in _records(manifest):
        segments = record.pop("segments", None)
        if not isinstance(segments, list):
            manifest.reject(line, "it has no list of `segments`. Add one, or delete it.", key)
            continue
        if not segments:
            manifest.report.dropped["recordings without segments"] += 1
        audio = _audio_key(manifest, record)
        named = audio or names.first_of(record, (*names.ID, "aid", "key", "recording_id"))
        recording = record.pop(named, None) if named else key
        shared = {
            name: value
            for name, value in record.items()
            if isinstance(value, str | int | float)
            and names.canonical(name) not in (*_TEXTS, *names.ID, *names.DURATION)
            and not any(names.canonical(name) in roles for roles in (names.START, names.STOP))
        }
        for number, segment in enumerate(segments, 1):
            try:
                if not isinstance(segment, dict) or isinstance(recording, dict | list):
                    raise ValueError("is no object of fields under the path of its audio")
                start, stop = _times(manifest, segment)
            except ValueError as error:
                manifest.reject(line, f"its segment {number} {error}. Correct it.", key)
            else:
                labels = shared | _labels(segment)
                yield Span(line, start, stop, labels, None if recording is None else str(recording))


def _times(manifest: Manifest, segment: Record) -> tuple[float, float]:
    """Take the start and the stop out of a segment, in seconds."""
    times = []
    for units in (names.START, names.STOP, names.DURATION):
        name = names.first_of(segment, units)
        value = segment.pop(name) if name else None
        unit = manifest.options.segment_unit or units.get(names.canonical(name or ""))
        if unit == "samples":
            raise ValueError("counts samples, which are not read here; give seconds")
        try:
            seconds = math.nan if value is None else float(value)
        except (TypeError, ValueError, OverflowError):
            raise ValueError(f"has the {name} {shown(value)}, which is no number") from None
        times.append(seconds / 1000 if unit == "milliseconds" else seconds)
    start, stop, duration = times
    stop = start + duration if math.isnan(stop) else stop
    if not math.isfinite(start + stop):
        raise ValueError("has no start and end")
    return start, stop


def _labels(segment: Record) -> Record:
    labels = {key: value for key, value in segment.items() if not isinstance(value, dict)}
    for key in _LEFT_OUT:
        if not isinstance(labels.get(key), str):
            labels.pop(key, None)
    # Whisper numbers the segments of each recording from 0.
    name = labels.pop("sid", labels.pop("id", None))
    return labels | ({"id": name} if isinstance(name, str) and not name.isdecimal() else {})
