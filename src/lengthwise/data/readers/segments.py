"""Timed annotations as a corpus: an utterance for each segment, of audio that is found by name."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any

from lengthwise.data.audio import Source
from lengthwise.data.readers import annotations, json_segments, names
from lengthwise.data.readers.annotations import Span
from lengthwise.data.readers.finder import Finder, without_ending
from lengthwise.data.readers.manifest import FILE, LINE, STEM, Channels, Manifest, Table
from lengthwise.data.readers.report import shown
from lengthwise.data.readers.transcripts import audio_of, own_files
from lengthwise.errors import CorpusError

LANGUAGE = re.compile(r"(.+)\.([a-z]{2,3}(?:[-_][A-Za-z]{2,4})?)")


def _starts(pattern: str) -> Callable[[Manifest], bool]:
    return lambda manifest: re.match(pattern, manifest.head_text.lstrip()[:200]) is not None


@dataclass(frozen=True)
class AnnotationFormat:
    """One format of annotations.

    Attributes:
        ending: What its files are called.
        parse: Its parser.
        is_content: Whether a file is in this format, whatever it is called.
        is_speech: Whether its segments are utterances with their text. Only then is a folder
            that holds such files cut up without being asked.
        channels: What its channel numbers mean, as for `Table`.
    """

    ending: str
    parse: Callable[[Manifest], Iterable[Span]]
    is_content: Callable[[Manifest], bool] = lambda manifest: False
    is_speech: bool = False
    channels: Channels = None

    def detect(self, manifest: Manifest) -> bool:
        if manifest.is_folder:
            return self._detect_folder(manifest)
        is_named = self.ending != "json" and self.ending == ending_of(manifest.path)
        return is_named or self.is_content(manifest)

    def _detect_folder(self, manifest: Manifest) -> bool:
        """Whether a folder has no audio, or only such files annotate most of it."""
        if self.ending not in manifest.once(_by_ending):
            return False
        count, found = len(manifest.once(audio_of).paths), set()
        if not count:
            return any(self._files(manifest))
        if not self.is_speech or 2 * len(manifest.once(own_files)) >= count:
            return False
        for file in self._files(manifest.quiet()):
            # A file with a fault counts by its name, so that reading it will report the fault.
            recordings = chain([None], (span.recording for span in self.parse(file)))
            with suppress(CorpusError):
                for name, _ in groupby(recordings):
                    found.update(_candidates(file, name)[0][:1])
                    if 2 * len(found) >= count:
                        return True
        return False

    def _files(self, manifest: Manifest) -> Iterator[Manifest]:
        for path in manifest.once(_by_ending).get(self.ending, ()):
            file = manifest.at(path)
            file = file.rooted(manifest.path) if manifest.once(audio_of).paths else file
            # Most JSON files are something else.
            if self.ending != "json" or json_segments.detect(file):
                yield file

    def read(self, manifest: Manifest) -> Table:
        # The rows no longer have the tier or the field of paths that `columns` may name.
        spent = {"textgrid": "text", "json": "wav"}.get(self.ending)
        columns = {role: name for role, name in manifest.options.columns.items() if role != spent}
        told = replace(manifest, options=replace(manifest.options, columns=columns))
        # A corpus's own list of paths may hold more than was downloaded, for `where` to drop.
        is_listing = self.ending == "json" and json_segments.container(manifest)
        rows = self._rows(manifest)
        return Table(told, rows, measures=not is_listing, channels=self.channels)

    def _rows(self, manifest: Manifest) -> Iterator[dict[str, Any]]:
        used, languages, subsets = set[str](), set[str](), set[str]()
        for file in self._files(manifest) if manifest.is_folder else [manifest]:
            spans = self.parse(file)
            if self.ending == "textgrid":
                spans = _chosen_tiers(file, list(spans))
            for row in _located(file, spans, self.ending):
                used.add(row["wav"].path)
                if "language" in row and self.ending != "json":
                    languages.add(row["language"])
                if isinstance(row.get("subsets"), list):
                    subsets.update(map(str, row["subsets"]))
                yield row
        manifest.report.mixes(manifest.path, "language", languages)
        manifest.report.mixes(manifest.path, "subsets", subsets)
        if manifest.is_folder:
            _report_rest(manifest, used)


def ending_of(path: str) -> str:
    return path.rpartition("/")[2].lower().removesuffix(".gz").rpartition(".")[2]


def _by_ending(manifest: Manifest) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path in manifest.listing:
        found.setdefault(ending_of(path), []).append(path)
    return found


def _report_rest(manifest: Manifest, used: set[str]) -> None:
    stems = {without_ending(manifest.resolve(path)) for path in used}
    audio = manifest.once(audio_of).paths
    if rest := [path for path in audio if without_ending(path) not in stems]:
        manifest.report.leave_out(manifest.path, "recordings", "annotations", rest)


def _candidates(file: Manifest, name: str | None) -> tuple[list[str], str | None]:
    """The audio that a recording's name may mean, and the language in a name such as a.en.srt."""
    finder, stem = Finder(file, loosely=name is not None), name or _own_name(file)
    if not (found := finder.candidates(stem)) and not name and (named := LANGUAGE.fullmatch(stem)):
        return finder.candidates(named[1]), named[2]
    return found, None


def _own_name(file: Manifest) -> str:
    return Finder(file).namesake(file.folder, posixpath.splitext(file.name.removesuffix(".gz"))[0])


def _audio(file: Manifest, name: str | None, is_path: bool) -> tuple[str, dict[str, str]]:
    """The path of a recording, and what its name says of it. Raises LookupError."""
    if name is not None and is_path and names.names_audio(name):
        return name, {}
    found, language = _candidates(file, name)
    # Files of one name in several folders are told apart by the folder that the annotation is in.
    folder = posixpath.basename(file.folder)
    if len(found) > 1 and len(alike := [path for path in found if f"/{folder}/" in path]) == 1:
        found = alike
    if len(found) != 1:
        found = [Finder(file, loosely=bool(name)).find(name or _own_name(file))]
    return found[0], {"language": language} if language else {}


def _located(file: Manifest, spans: Iterable[Span], ending: str) -> Iterator[dict[str, Any]]:
    recordings: dict[str | None, tuple[str, str, dict[str, str]]] = {}
    for line, start, stop, labels, recording, channel in spans:
        text, speaker = labels.get("text"), labels.get("speaker")
        is_blank = isinstance(text, str) and not text.strip() and ending != "stm"
        if is_blank or (stop == start and labels.keys() <= {"speaker"}):
            file.report.dropped["empty segments"] += 1
            continue
        if recording not in recordings:
            try:
                path, named = _audio(file, recording, ending == "json")
            except LookupError as error:
                file.reject(line, str(error))
                continue
            recordings[recording] = path, without_ending(posixpath.basename(path)), named
        path, stem, named = recordings[recording]
        source = Source(path, start=start, stop=stop, in_seconds=True)
        row = {**named, **labels, "wav": source, FILE: file.path, LINE: line}
        if channel is not None:
            row["channel"] = channel
        # Two speakers may start at the same time, and each needs an id.
        if speaker not in (None, stem):
            row[STEM] = f"{stem}-{speaker}.wav"
        yield row


def _chosen_tiers(file: Manifest, spans: list[Span]) -> list[Span]:
    """One tier's intervals, or those of all if tiers are speakers."""
    intervals = [span for span in spans if span.stop != span.start]
    file.report.dropped["points in time"] += len(spans) - len(intervals)
    tiers = list(dict.fromkeys(span.labels["tier"] for span in intervals))
    wanted = file.options.columns.get("text")
    if wanted is None and (len(tiers) <= 1 or "tier" in file.options.columns.values()):
        return intervals
    named = [tier for tier in tiers if names.canonical(tier) in names.TEXT]
    if wanted is None and len(named) == 1:
        wanted = named[0]
    if wanted not in tiers:
        raise CorpusError(
            f"{file.path} has the labelled tiers {shown(tiers)}. Choose one with the option "
            "columns: {text: NAME} or, if each is a speaker, all with columns: {speaker: tier}."
        )
    chosen = [span for span in intervals if span.labels["tier"] == wanted]
    others = len(intervals) - len(chosen)
    file.report.dropped[f"intervals of tiers other than {shown(wanted)}"] += others
    return chosen


# For a folder with several kinds, the preferred first.
KINDS = {
    "stm": AnnotationFormat("stm", annotations.stm, is_speech=True, channels="exact"),
    "json_segments": AnnotationFormat(
        "json", json_segments.parse, json_segments.detect, is_speech=True
    ),
    "vtt": AnnotationFormat("vtt", annotations.subtitles, _starts("WEBVTT"), is_speech=True),
    "srt": AnnotationFormat(
        "srt", annotations.subtitles, _starts(r"\d+\s*\n[\d:,.]+ *-->"), is_speech=True
    ),
    "textgrid": AnnotationFormat(
        "textgrid", annotations.textgrid, _starts('File type = "ooTextFile')
    ),
    "rttm": AnnotationFormat(
        "rttm",
        annotations.rttm,
        _starts(r"SPEAKER\s+\S+\s+\S+\s+[\d.]+\s+[\d.]+\s"),
        channels="loose",
    ),
    "ctm": AnnotationFormat("ctm", annotations.ctm, channels="exact"),
}
