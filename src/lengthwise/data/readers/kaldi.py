"""A Kaldi data directory: wav.scp with segments, text, utt2spk, utt2dur and the like."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from lengthwise.data.audio import Source
from lengthwise.data.features import feature_rows
from lengthwise.data.io.remote import is_url
from lengthwise.data.readers.manifest import (
    CHANNEL,
    FEATURES,
    FILE,
    FIRST_FRAME,
    LINE,
    RECORDING,
    Manifest,
)
from lengthwise.data.readers.names import NAMED_FOR_TEXT
from lengthwise.data.readers.report import locate, shown
from lengthwise.errors import CorpusError

_ARCHIVE_ENTRY = re.compile(r"(.+):(\d{1,18})")
# What Kaldi's extract-segments allows.
_OVERSHOOT_SECONDS = 0.5
_OWN_FILE = re.compile(r"(wav|feats)\.scp|segments|text|(utt|spk|reco)2\w+")
_LABELS = {"text": "text", "utt2spk": "speaker", "utt2lang": "language"}


def detect(manifest: Manifest) -> bool:
    if not manifest.is_folder and not _OWN_FILE.fullmatch(manifest.name):
        return False
    return manifest.beside("wav.scp", "feats.scp") is not None


def read(manifest: Manifest) -> Iterator[dict[str, Any]]:
    paths = {column: manifest.beside(name) for name, column in _LABELS.items()}
    tables = {column: _table(manifest, path) for column, path in paths.items() if path}
    speakers = manifest.beside("spk2gender")
    genders = _table(manifest, speakers) if speakers else {}
    unused = set(tables.get("text", ()))
    for row in _feature_rows(manifest) if _wants_features(manifest) else _audio_rows(manifest):
        key = row["id"]
        unused.discard(key)
        row |= {column: table.get(key) for column, table in tables.items()}
        if genders:
            row["gender"] = genders.get(row.get("speaker", ""))
        yield row
    if unused := unused.difference(key for key, _ in manifest.report.skipped):
        manifest.report.leave_out(str(paths["text"]), "transcripts", "audio", unused)
    if not paths["text"]:
        _warn_of_other_texts(manifest)


def _warn_of_other_texts(manifest: Manifest) -> None:
    """AISHELL-2 has a wav.scp too, and calls its transcripts trans.txt."""
    names = [] if is_url(manifest.folder) else os.listdir(manifest.folder)
    if found := sorted(name for name in names if NAMED_FOR_TEXT.search(name.removesuffix(".txt"))):
        manifest.report.warn(
            f"{manifest.folder} has no file `text`, so it is read without transcripts. If they are "
            f"in {found[0]}, give that file's path or copy it to `text`."
        )


def command_source(manifest: Manifest, where: str, command: str) -> Source:
    """Audio that a shell command writes, if the user has allowed that."""
    if not manifest.options.allow_commands:
        raise CorpusError(
            f"{where}: the audio comes from the shell command {shown(command)}. If you trust this "
            "corpus, set the option allow_commands: true (--allow-commands) to run it."
        )
    return Source(command, is_command=True, cwd=manifest.root)


def _table(manifest: Manifest, path: str) -> dict[str, str]:
    return {key: value for _, key, value in manifest.keyed(path)}


def _wants_features(manifest: Manifest) -> bool:
    options = manifest.options
    if options.features or options.cmvn or options.alignments or options.frame_shift:
        return True
    if manifest.name == "feats.scp":
        return True
    if manifest.beside("feats.scp") is None:
        return False
    if manifest.beside("wav.scp") is None:
        return True
    if options.features is None and manifest.is_folder:
        manifest.report.warn(
            f"{manifest.path} has both wav.scp and feats.scp, and its audio is read. To choose, "
            "give the path of one of the two, or set the option features to true or false."
        )
    return False


def _feature_rows(manifest: Manifest) -> Iterator[dict[str, Any]]:
    options, path = manifest.options, f"{manifest.folder}/feats.scp"
    # The rows point into archives that are opened elsewhere, so no stamp shows their changes.
    manifest.files.traceable = False
    segments, first_frames = (_lines(manifest, name) for name in ("segments", "utt2first_frame"))
    centre = _first_centre(manifest)
    for row in feature_rows(
        manifest.folder,
        root=manifest.root if options.root else None,
        frame_shift=options.frame_shift,
        cmvn=options.cmvn,
        alignments=options.alignments,
        allow_commands=options.allow_commands,
        on_bad=lambda key, line, why: manifest.report.reject(path, line, key, why),
    ):
        line = row.pop("line", 0)
        offset = row["duration"] / row["feats_frames"] / 2 if centre is None else centre
        if (key := row["id"]) in first_frames:
            start, channel, recording = [*first_frames[key].split(maxsplit=2), "", "", ""][:3]
            offset = 0
        else:
            recording, start, _, channel = [*segments.get(key, f"{key} 0").split(), *[""] * 4][:4]
        place = {
            RECORDING: recording or key,
            FIRST_FRAME: _number(start) + offset,
            CHANNEL: int(channel) if channel.isdecimal() and len(channel) < 5 else None,
        }
        yield row | place | {FILE: path, LINE: line, FEATURES: True}


def _lines(manifest: Manifest, name: str) -> dict[str, str]:
    """A table that only times depend on, so its faults stop nothing. A key in doubt has ""."""
    found: dict[str, str] = {}
    for line in _lines_if_readable(manifest, name):
        key, value = [*line.lstrip("\ufeff").split(maxsplit=1), "", ""][:2]
        if found.setdefault(key, value.strip()).split() != value.split():
            found[key] = ""
    return found


def _lines_if_readable(manifest: Manifest, *names: str) -> Iterator[str]:
    if path := manifest.beside(*names):
        try:
            yield from manifest.lines(path)
        except CorpusError as error:
            manifest.report.warn(f"{error} Until then, the features' times may be wrong.")


def _number(written: str) -> float:
    try:
        return number if math.isfinite(number := float(written)) else math.nan
    except ValueError:
        return math.nan


def _first_centre(manifest: Manifest) -> float | None:
    """The second at which the first frame's window has its middle; None for half a shift."""
    lines = _lines_if_readable(manifest, "conf/fbank.conf", "conf/mfcc.conf", "conf/plp.conf")
    options = (line.partition("#")[0].strip().replace("_", "-") for line in lines)
    given = dict(option.partition("=")[::2] for option in options)
    if given.get("--snip-edges", "true").lower() in ("false", "f", "0"):
        return None
    return _number(given.get("--frame-length", "25")) / 2000


def _audio_rows(manifest: Manifest) -> Iterable[dict[str, Any]]:
    if segments := manifest.beside("segments"):
        return _segments(manifest, segments)
    listed = manifest.beside("utt2dur", "reco2dur")
    durations = _table(manifest, listed) if listed else {}
    path = f"{manifest.folder}/wav.scp"
    return (
        {"id": key, "wav": source, "duration": durations.get(key), FILE: path, LINE: line}
        | {RECORDING: key}
        for line, key, source in _recordings(manifest)
    )


def _recordings(manifest: Manifest) -> Iterator[tuple[int, str, Source]]:
    path = f"{manifest.folder}/wav.scp"
    for line, key, value in manifest.keyed(path):
        if value.endswith("|"):
            yield line, key, command_source(manifest, locate(path, line, key), value[:-1].strip())
        elif entry := _ARCHIVE_ENTRY.fullmatch(value):
            if source := _archived(manifest, entry[1], int(entry[2])):
                yield line, key, source
            else:
                why = f"{shown(value)} is no audio inside an archive. List audio files or commands."
                manifest.report.reject(path, line, key, why)
        elif value:
            yield line, key, Source(value)
        else:
            manifest.report.reject(path, line, key, "no path follows the key. Add it.")


def _archived(manifest: Manifest, archive: str, offset: int) -> Source | None:
    """A recording in an archive, as `wav-copy` or ESPnet wrote it. Its header gives its size."""
    if not manifest.files.exists(path := manifest.resolve(archive)):
        raise CorpusError(
            f"{path}, which wav.scp names, does not exist. Set `root` to the recipe's folder."
        )
    with manifest.open(path) as stream:
        stream.seek(offset)
        header = stream.read(14)
    if header.startswith(b"RIFF"):
        size = 8 + int.from_bytes(header[4:8], "little")
        return Source(archive, byte_offset=offset, byte_size=size)
    # ESPnet writes AUDIO, the width of the size in bytes, the size, and a file of any format.
    if header.startswith(b"AUDIO") and len(header) == 14 and 0 < header[5] < 8:
        end = 6 + header[5]
        size = int.from_bytes(header[6:end], "little")
        return Source(archive, byte_offset=offset + end, byte_size=size)
    return None


def _segments(manifest: Manifest, path: str) -> Iterator[dict[str, Any]]:
    recordings = {key: source for _, key, source in _recordings(manifest)}
    for line, key, value in manifest.keyed(path):
        try:
            source = _segment(recordings, *value.split())
        except KeyError as error:
            why = f"its recording {shown(error.args[0])} is not in wav.scp. Add it there."
            manifest.report.reject(path, line, key, why)
        except (TypeError, ValueError):
            why = f"{shown(value)} is not `recording start end`, in seconds. Correct the line."
            manifest.report.reject(path, line, key, why)
        else:
            yield {"id": key, "wav": source, RECORDING: value.split()[0], FILE: path, LINE: line}


def _segment(
    recordings: dict[str, Source], recording: str, start: str, end: str, channel: str | None = None
) -> Source:
    first, last = float(start), float(end)
    if not (abs(first) < 1e12 and abs(last) < 1e12):
        raise ValueError(start, end)
    return recordings[recording]._replace(
        start=first,
        stop=None if last == -1 else last,
        in_seconds=True,
        overshoot=_OVERSHOOT_SECONDS,
        channel=None if channel is None else int(channel),
    )
