"""The files that the option `annotations` names, as spans of named recordings."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lengthwise.data.readers import annotations, json_values, lhotse
from lengthwise.data.readers.annotations import Span
from lengthwise.data.readers.manifest import Manifest
from lengthwise.data.readers.report import shown
from lengthwise.data.readers.segments import KINDS, LANGUAGE, ending_of
from lengthwise.errors import ConfigError, CorpusError

UEM = "uem"
_LABELS = ("text", "speaker", "tier")
# The formats that are about who speaks.
_BY_SPEAKER = ("rttm", "stm")


class AnnotationEntry(NamedTuple):
    """One entry of the option: a place, the tiers to keep, and the field that is the label."""

    path: Any
    tier: str | list[str] | None = None
    label: str | None = None


def wanted_by(option: Any) -> list[AnnotationEntry]:
    entries = option if isinstance(option, list | tuple) else [option]
    for entry in entries:
        if isinstance(entry, Mapping) and not (
            "path" in entry
            and entry.keys() <= set(AnnotationEntry._fields)
            and entry.get("label") in (None, *_LABELS)
        ):
            raise ConfigError(
                "An entry of annotations is a path, or a mapping with a path, and perhaps a tier "
                f"and a label ({', '.join(_LABELS)}), but got {shown(dict(entry))}."
            )
    return [
        AnnotationEntry(**each) if isinstance(each, Mapping) else AnnotationEntry(each)
        for each in entries
    ]


def _alignments(manifest: Manifest) -> Iterator[Span]:
    """Lhotse keeps them in the recording's seconds, also inside a cut."""
    for line, _, record in json_values.records(manifest):
        try:
            for supervision in record.get("supervisions", [record]):
                own = supervision.get("channel", 0)
                own = own[0] if isinstance(own, list) and len(own) == 1 else own
                channel = None if isinstance(own, list) else str(own)
                for tier, items in (supervision.get("alignment") or {}).items():
                    for item in items:
                        keys = (
                            ("symbol", "start", "duration") if isinstance(item, dict) else range(3)
                        )
                        symbol, start, duration = (item[key] for key in keys)
                        labels = {
                            "text": symbol,
                            "tier": tier,
                            "speaker": supervision.get("speaker"),
                        }
                        stop, name = round(start + duration, 9), supervision["recording_id"]
                        if symbol.strip():  # silence
                            yield Span(line, start, stop, labels, name, channel)
        except (LookupError, TypeError, AttributeError) as error:
            manifest.reject(
                line, f"no alignment as Lhotse writes them ({error!r}). Write it again."
            )


_PARSERS: dict[str, Callable[[Manifest], Iterable[Span]]] = {
    **{kind.ending: kind.parse for kind in KINDS.values() if kind.ending != "json"},
    UEM: annotations.uem,
}


def files_of(manifest: Manifest) -> list[Manifest]:
    """A file, or those of a folder that hold annotations."""
    if not manifest.is_folder:
        return [manifest]
    if found := [manifest.at(path) for path in manifest.listing if ending_of(path) in _PARSERS]:
        return found
    raise CorpusError(
        f"{manifest.path} holds no annotations: no file ends in {', '.join(_PARSERS)}. Name the "
        "files themselves if they are called otherwise."
    )


def uem_beside(file: Manifest) -> str | None:
    """The scored regions that belong to an RTTM file: dev.uem for dev.rttm."""
    is_rttm = ending_of(file.path) == "rttm"
    return file.beside(f"{_stem(file)}.uem", f"{_stem(file)}.UEM") if is_rttm else None


def _stem(file: Manifest) -> str:
    return posixpath.splitext(file.name.removesuffix(".gz"))[0]


def own_names(file: Manifest) -> list[str]:
    """The recordings that a file may be named after: talk.en.srt may be that of talk."""
    named = LANGUAGE.fullmatch(stem := _stem(file))
    return [stem, named[1]] if named else [stem]


def kind_of(file: Manifest) -> str:
    if (ending := ending_of(file.path)) in _PARSERS:
        return ending
    if lhotse.detect(file):
        return "lhotse"
    for kind in KINDS.values():
        if kind.ending in _PARSERS and kind.is_content(file):
            return kind.ending
    raise CorpusError(
        f"{file.path} is no file of annotations that is known. Give it one of the endings "
        f"{', '.join(_PARSERS)}, or give Lhotse's cuts or supervisions."
    )


def channel_numbers(kind: str, spans: list[Span]) -> list[int]:
    """Of one file's spans: from 0, or -1 for all channels."""
    names = [(span.channel or "").upper() for span in spans]
    first = 0 if "0" in names or kind == "lhotse" else 1
    known = {"A": 0, "B": 1} | {str(n + first): n for n in range(256)}
    return [known.get(name.lstrip("0") or name[:1], -1) for name in names]


def is_for_one_channel(file: Manifest, kind: str, written: str | None, number: int) -> bool:
    """Whether a span shows that channels are meant. A 1 may stand for the whole recording."""
    is_loose = kind in ("rttm", UEM) or file.options.channel is not None
    return number > 0 or (number == 0 and (written in ("A", "a") or not is_loose))


def spans_of(file: Manifest, kind: str, wanted: AnnotationEntry) -> Iterator[Span]:
    """Each with a `label` among its labels."""
    tiers = [wanted.tier] if isinstance(wanted.tier, str) else wanted.tier
    field = wanted.label or ("speaker" if kind in _BY_SPEAKER else "text")
    seen = set()
    for span in _PARSERS.get(kind, _alignments)(file):
        seen.add(tier := span.labels.get("tier"))
        label = span.labels.get(field)
        if not 0 <= span.start <= span.stop:
            why = f"it cannot run from {span.start:g} to {span.stop:g} s. Correct the times."
            file.reject(span.line, why)
        elif label is None and kind not in ("rttm", UEM):
            file.reject(span.line, f"it has no {field} to be its label. Choose another `label`.")
        elif label != "" and (tiers is None or kind == UEM or tier in tiers):
            yield span._replace(labels=span.labels | {"label": label or "speech"})
    if tiers and kind != UEM and seen and not seen & set(tiers):
        raise CorpusError(
            f"{file.path} has no tier {shown(tiers[0])}, only {shown(sorted(map(str, seen)))}. "
            "Correct the option `tier`."
        )
    if kind == "lhotse" and not seen:
        raise CorpusError(f"{file.path} holds no alignments. Give the manifest that has them.")
