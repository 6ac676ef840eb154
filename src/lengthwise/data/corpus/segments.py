"""Durations, starts and stops: their units, and the segment of each audio field."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lengthwise.data.audio import AudioError, AudioInfo, probe
from lengthwise.data.corpus.arrays import TEXT, as_list, as_numpy, true_at
from lengthwise.data.corpus.draft import Draft
from lengthwise.data.corpus.numbers import parse_numbers
from lengthwise.data.corpus.part import sources_of
from lengthwise.data.corpus.roles import TIMES
from lengthwise.data.io.remote import storage_for
from lengthwise.data.readers import names
from lengthwise.data.readers.manifest import Table
from lengthwise.data.readers.options import ReadOptions
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

DURATION = TIMES["duration"]
# Whole numbers up to this are seconds: as samples they would be under 15 ms.
_SURELY_SECONDS = 120
_PROBED_ROWS = 8


def place_segments(draft: Draft, roles: dict[str, str], table: Table) -> None:
    """Leave `/duration` in seconds, NaN where it must be measured, and the fields' segments."""
    if table.channels:
        _nist_channels(draft, roles, table)
    else:
        _sides_of_a_call(draft, roles, table.manifest.options)
    labels = {column: roles[role] for role, column in TIMES.items() if column in draft}
    parse_numbers(draft, labels, table.decimal_comma)
    durations = _stated_durations(draft, roles)
    fields = draft.audio_fields()
    if fields:
        _apply_columns(draft, roles, fields, durations, table.manifest.options.segment_unit)
        _share_segment(draft, fields)
        _apply_channel(draft, fields, table.manifest.options.channel)
        durations = _segment_durations(draft, fields[0], durations)
    if table.measures:
        durations[:] = np.nan
    for name in [*labels, *(f"{field}/duration" for field in fields)]:
        draft.columns.pop(name, None)
    draft.columns[DURATION] = pa.array(durations)


def _nist_channels(draft: Draft, roles: dict[str, str], table: Table) -> None:
    if "channel" not in draft:
        return
    written = draft.columns.pop("channel").dictionary_encode()
    spelt, places = as_list(pc.utf8_upper(written.dictionary)), as_numpy(written.indices)
    first = 0 if "0" in spelt else 1
    known = {"A": 0, "B": 1, "NA": np.nan, "<NA>": np.nan} | {str(n + first): n for n in range(256)}
    numbers = np.array([known.get(name, np.inf) for name in spelt], float)[places]
    draft.reject(
        np.isinf(numbers),
        lambda row: f"{shown(written[row].as_py())} is no channel. Write A, B, or 1, 2.",
    )
    # Where no other channel is named, the `channel` option may choose.
    is_open = table.channels == "loose" or table.manifest.options.channel is not None
    if (numbers[np.isfinite(numbers)] > 0).any() or not is_open:
        draft.columns[TIMES["channel"]], roles["channel"] = pa.array(numbers), "channel"


def _sides_of_a_call(draft: Draft, roles: dict[str, str], options: ReadOptions) -> None:
    """Channels may be called A and B, and a column `channel` of those needs no naming."""
    name = TIMES["channel"] if TIMES["channel"] in draft else "channel"
    if name not in draft or not draft.audio_fields() or not len(draft):
        return
    column, is_lettered = draft.columns[name], False
    if column.type == TEXT:
        sides = pc.index_in(pc.utf8_upper(column), value_set=pa.array(["A", "B"], TEXT))
        blanks = true_at(pc.equal(column.fill_null(""), "")).sum()
        is_lettered = sides.null_count == blanks < len(column)
        column = pc.coalesce(sides.cast(TEXT), column)
    if name == "channel":
        is_chosen = options.channel is not None or "channel" in options.columns
        # The column may also name a broadcaster.
        is_side = is_lettered or str(draft.value(name, 0)).isdecimal()
        if is_chosen or not is_side or f"{draft.audio_fields()[0]}/channel" in draft:
            return
        # The files may have been split by channel already.
        rows = np.unique(np.linspace(0, len(draft) - 1, _PROBED_ROWS, dtype=int)).tolist()
        if not any((info := _recording(draft, row)) and info.channels > 1 for row in rows):
            return
        if not is_lettered:
            draft.report.warn(
                f"{draft.name} has a column `channel`, but all channels of its audio are mixed. If "
                "it counts from 0, set the option columns: {channel: channel}. To keep the mix, "
                "set columns: {channel: null}."
            )
            return
        roles["channel"] = name
    draft.columns[TIMES["channel"]] = column


def _is_whole(*columns: np.ndarray) -> bool:
    return all(bool((c[np.isfinite(c)] % 1 == 0).all()) for c in columns)


def _stated_durations(draft: Draft, roles: dict[str, str]) -> np.ndarray:
    durations = draft.numbers(DURATION)
    unit = names.DURATION.get(names.canonical(roles.get("duration", "")))
    if unit == "milliseconds":
        return durations / 1000
    can_measure = draft.audio_fields() and ("start" not in roles or "stop" in roles)
    if can_measure and (
        unit == "samples" or (unit is None and _not_seconds(draft, roles, durations))
    ):
        durations[:] = np.nan
    elif unit == "samples":
        raise CorpusError(
            f"{draft.name} gives segments by a start and {roles['duration']!r} in samples. Give "
            "them by start and stop, or in seconds."
        )
    return durations


def _not_seconds(draft: Draft, roles: dict[str, str], stated: np.ndarray) -> bool:
    """Some recipes state samples or milliseconds under the same names. Those are measured."""
    known = np.flatnonzero(np.isfinite(stated))
    if not len(known) or not _is_whole(stated):
        return False
    if names.canonical(roles["duration"]) == "length":
        return True
    if np.median(stated[known]) <= _SURELY_SECONDS:
        return False
    if "stop" in roles or f"{draft.audio_fields()[0]}/stop" in draft:
        return True
    info = _recording(draft, int(known[0]))
    readings = [info.frames, info.frames / info.rate * 1000] if info else []
    return bool(np.isclose(stated[known[0]], readings, rtol=0.05).any())


def _apply_columns(
    draft: Draft, roles: dict[str, str], fields: list[str], durations: np.ndarray, unit: str | None
) -> None:
    """Give every field the segment that the row's own start and stop columns describe."""
    start, stop = draft.numbers(TIMES["start"]), draft.numbers(TIMES["stop"])
    given = np.isfinite(start) | np.isfinite(stop)
    if not given.any():
        return
    start = np.nan_to_num(start, posinf=0, neginf=0)
    # SpeechBrain writes a stop that equals the start, and Kaldi -1, for the end of the file.
    to_end = (stop == -1) | ((stop == start) & _is_whole(start, stop))
    stop[to_end | np.isinf(stop)] = np.nan
    unit = unit or _named_unit(roles) or _evident_unit(draft, roles, start, stop, durations)
    if unit == "milliseconds":
        start, stop = start / 1000, stop / 1000
    if unit != "samples":
        stop = np.where(np.isnan(stop) & ~to_end, start + durations, stop)
    for field in fields:
        own_start, own_stop = draft.numbers(f"{field}/start", 0), draft.numbers(f"{field}/stop")
        applies = given & (own_start == 0) & np.isnan(own_stop)
        in_seconds = np.where(applies, unit != "samples", draft.numbers(f"{field}/in_seconds", 0))
        draft.columns[f"{field}/start"] = pa.array(np.where(applies, start, own_start))
        ends = np.where(applies, stop, own_stop)
        draft.columns[f"{field}/stop"] = pa.array(ends, mask=np.isnan(ends))
        draft.columns[f"{field}/in_seconds"] = pa.array(in_seconds.astype(bool))


def _named_unit(roles: dict[str, str]) -> str | None:
    start, stop = (names.canonical(roles.get(role, "")) for role in ("start", "stop"))
    return names.START.get(start) or names.STOP.get(stop)


def _evident_unit(
    draft: Draft, roles: dict[str, str], start: np.ndarray, stop: np.ndarray, durations: np.ndarray
) -> str:
    """Recipes use `start` and `stop` for seconds, milliseconds and samples alike."""
    spans = stop - start
    both = np.isfinite(spans) & np.isfinite(durations)
    for unit, scale in (("seconds", 1), ("milliseconds", 1000)):
        agree = np.isclose(spans[both] / scale, durations[both], rtol=0.02, atol=0.011)
        if both.any() and agree.mean() > 0.9:
            return unit
    if not _is_whole(start, stop):
        return "seconds"
    has_stops = bool(np.isfinite(spans).any())
    if (np.nanmax(spans) if has_stops else start.max()) <= _SURELY_SECONDS:
        return "seconds"
    # The segment that ends last must lie inside its recording, which rules some units out.
    ends = np.fmax(start, stop)
    info = _recording(draft, int(ends.argmax()))
    room = info.frames / info.rate + 1 if info else 0
    if ends.max() <= room:
        return "seconds"
    if both.any() or (info and ends.max() / 1000 > room):
        return "samples"
    doubt = (
        f"{draft.name}: the whole numbers in {roles.get('stop') or roles['start']!r} could count "
        "samples or milliseconds. Say which with the `segment_unit` option."
    )
    if names.canonical(roles.get("stop", "")) != "stop":
        raise CorpusError(doubt)
    if info:
        draft.report.warn(f"{doubt} They are read as samples, as in SpeechBrain.")
    return "samples"


def _recording(draft: Draft, row: int) -> AudioInfo | None:
    """The header of a row's audio file, if it can be read."""
    columns = {name: column.slice(row, 1) for name, column in draft.columns.items()}
    field = draft.audio_fields()[0]
    if f"{field}/data" in draft:
        return None
    try:
        storage = storage_for(draft.report.options.storage_options)
        return probe(sources_of(columns, field, [None], [], storage)[0])
    except AudioError:
        return None


def _share_segment(draft: Draft, fields: list[str]) -> None:
    """A field with no segment of its own takes the first field's."""
    for field in fields[1:]:
        if f"{field}/start" not in draft and f"{field}/stop" not in draft:
            for part in ("start", "stop", "in_seconds"):
                if f"{fields[0]}/{part}" in draft:
                    draft.columns[f"{field}/{part}"] = draft.columns[f"{fields[0]}/{part}"]


def _apply_channel(draft: Draft, fields: list[str], default: int | None) -> None:
    chosen = draft.numbers(TIMES["channel"], np.nan if default is None else default)
    valid = np.isin(chosen, np.arange(2**15)) if TIMES["channel"] in draft else ~np.isnan(chosen)
    draft.reject(
        ~valid & ~np.isnan(chosen), "its channel is not A, B or a number from 0. Correct it."
    )
    if valid.any():
        channels = pa.array(np.where(valid, chosen, 0).astype(np.int16), mask=~valid)
        for name in (f"{field}/channel" for field in fields):
            draft.columns[name] = draft.columns.get(name, channels).fill_null(channels)


def _segment_durations(draft: Draft, field: str, stated: np.ndarray) -> np.ndarray:
    """A segment outranks the stated duration. In samples, it needs the file's rate."""
    if f"{field}/start" in draft or f"{field}/stop" in draft:
        start, stop = draft.numbers(f"{field}/start", 0), draft.numbers(f"{field}/stop")
        draft.reject(
            ~(start >= 0) | (stop <= start),
            lambda row: (
                f"a segment cannot run from {start[row]:.10g} to {stop[row]:.10g}. Correct its "
                "start and end, or its duration."
            ),
        )
        in_seconds = draft.numbers(f"{field}/in_seconds", 0) > 0
        is_segment = (start != 0) | ~np.isnan(stop)
        # Rounding takes the noise of subtraction out: 0.3 - 0.1 is not quite 0.2.
        spans = np.where(in_seconds, np.round(stop - start, 9), np.nan)
        stated = np.where(is_segment, spans, stated)
    exact = draft.numbers(f"{field}/duration")
    return np.where(np.isnan(exact), stated, exact)
