"""Which of a manifest's columns is the id, the audio, the text, and so on."""

import unicodedata
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from lengthwise.data.corpus.arrays import TEXT, as_list, each, true_at
from lengthwise.data.corpus.draft import Draft
from lengthwise.data.readers import names
from lengthwise.data.readers.finder import Finder
from lengthwise.data.readers.manifest import FEATURES, FILE, JSON, STEM, Manifest
from lengthwise.data.readers.options import ReadOptions
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

# Where the columns that place a segment wait to be turned into numbers.
TIMES = {role: f"/{role}" for role in ("duration", "start", "stop", "channel")}
# The parts of an audio field that place it inside a larger whole.
EMBEDDED = ("byte_size", "cell_row", "item")
_SAMPLED_ROWS = 64


def assign_roles(draft: Draft, manifest: Manifest) -> dict[str, str]:
    """Rename the columns for their roles in place. Returns each role's name in the manifest."""
    options = manifest.options
    for name in (FILE, STEM):
        if name in draft and draft.columns[name].type != TEXT:
            del draft.columns[name]
    for name in [name for name in draft.columns if name.startswith("/") and name.endswith(JSON)]:
        del draft.columns[name]
    present = list(dict.fromkeys(filter(None, (n.partition("/")[0] for n in draft.columns))))
    chosen = _chosen_by_user(draft, options, present)
    free = [name for name in present if name not in chosen.values()]
    fields = _choose_audio(draft, manifest, chosen, free)
    # Embedded audio is already cut, so times beside it describe the recording that it came from.
    is_cut = any(f"{chosen[field]}/{part}" in draft for field in fields for part in EMBEDDED)
    for role, aliases in names.ROLES.items():
        if role not in ("wav", *chosen, *(("start", "stop") if is_cut else ())):
            chosen[role] = _take(free, aliases)
    if names.canonical(chosen.get("start") or "") == "onset" and not chosen.get("stop"):
        chosen["stop"] = _take(free, ["offset"])
    roles = {role: name for role, name in chosen.items() if name is not None}
    _rename(draft, roles, fields)
    if "text" not in options.columns:
        _other_text(draft, is_keyed="id" not in options.columns and "id" not in roles)
    return roles


def _other_text(draft: Draft, is_keyed: bool) -> None:
    """Where no column has one of the text's usual names, copy one that has a rarer name."""
    texts = [name for name, column in draft.columns.items() if column.type == TEXT]
    if "text" not in draft and (name := names.first_of(texts, names.OTHER_TEXT)):
        draft.columns["text"] = draft.columns[name]
        # WeNet's lists have `key`, `wav` and `txt`.
        if name == "txt" and is_keyed and "key" in texts:
            draft.columns["id"] = draft.columns["key"]


def _chosen_by_user(
    draft: Draft, options: ReadOptions, present: list[str]
) -> dict[str, str | None]:
    chosen: dict[str, str | None] = {}
    for role, wanted in options.columns.items():
        hint = "In `columns`, write the role first and the manifest's name second."
        found = None if wanted is None else _require(draft, present, wanted, hint)
        chosen["wav" if role == "audio" else role.replace("/", "_")] = found
    return chosen


def _require(draft: Draft, present: list[str], wanted: str, hint: str) -> str:
    found = wanted if wanted in present else _take(list(present), [names.canonical(wanted)])
    if found is None:
        raise CorpusError(f"{draft.name} has no column {wanted!r}, only {shown(present)}. {hint}")
    return found


def _take(free: list[str], aliases: Iterable[str]) -> str | None:
    name = names.first_of(free, aliases)
    if name is not None:
        free.remove(name)
    return name


def _choose_audio(
    draft: Draft, manifest: Manifest, chosen: dict[str, str | None], free: list[str]
) -> list[str]:
    """Enter the audio fields in `chosen`, and return their names."""
    options = manifest.options
    if options.audio:
        for field in options.audio:
            if not chosen.get(field):
                chosen[field] = _require(draft, free, field, "Correct the `audio` option.")
                free.remove(str(chosen[field]))
        return list(options.audio)
    described = [name for name in free if f"{name}/path" in draft]
    if FEATURES in draft:
        del draft.columns[FEATURES]
        return []
    listed = [name for name in free if name not in described and _lists_audio(draft, name)]
    main = chosen.get("wav") or _take(described or listed, names.AUDIO)
    if main is None and len(described or listed) == 1:
        main = (described or listed).pop()
    if main is None and not described + listed:
        main = _take(list(free), names.AUDIO) or _ids_of_audio(draft, manifest, chosen, free)
    if main is not None:
        listed = [name for name in listed if names.canonical(name).endswith(("_wav", "_audio"))]
    others = [name for name in free if name in described or name in listed]
    if main is None and not others:
        raise CorpusError(
            f"{draft.name} has no audio column among {shown(free)}. Name it with the option "
            "columns: {wav: NAME} or, if its ids are the audio files' names, set `root` to the "
            "folder of those."
        )
    fields = ({"wav": main} if main else {}) | {name: name for name in others if name != "wav"}
    chosen |= fields
    free[:] = [name for name in free if name not in fields.values()]
    return list(fields)


def _ids_of_audio(
    draft: Draft, manifest: Manifest, chosen: dict[str, str | None], free: list[str]
) -> str | None:
    """The column of ids, if audio files of those names can be found."""
    name = chosen.get("id") or names.first_of(free, (*names.ID, "key")) or next(iter(free), None)
    if name is None or name not in draft:
        return None
    sample = as_list(draft.columns[name].slice(0, _SAMPLED_ROWS).cast(TEXT).drop_null())
    if not any(map(Finder(manifest).candidates, map(str.strip, sample))):
        return None
    chosen.setdefault("id", name)
    return name


def _lists_audio(draft: Draft, name: str) -> bool:
    if name not in draft or draft.columns[name].type != TEXT or names.canonical(name) in names.ID:
        return False
    sample = [cell for cell in as_list(draft.columns[name].slice(0, _SAMPLED_ROWS)) if cell]
    return 2 * sum(map(names.names_audio, sample)) > len(sample)


def _rename(draft: Draft, roles: dict[str, str], fields: list[str]) -> None:
    old, draft.columns = draft.columns, {}
    for name, column in old.items():
        if name.startswith("/"):
            draft.columns[name] = column
    for role, source in roles.items():
        parts = {n[len(source) :]: c for n, c in old.items() if n.partition("/")[0] == source}
        if role in fields and "/path" in parts:
            draft.columns |= {role + p: c for p, c in parts.items() if p not in ("", JSON)}
        elif "/path" in parts and role != "id":
            raise CorpusError(f"{draft.name}: {source!r} holds audio, so it cannot be the {role}.")
        elif role in fields or role in ("id", "text") or role in TIMES:
            ending = next(ending for ending in ("", JSON, "/path") if ending in parts)
            column = parts[ending]
            if ending == JSON or role not in TIMES:
                column = _as_text(draft, source + ending, column)
            draft.columns[f"{role}/path" if role in fields else TIMES.get(role, role)] = column
        else:
            draft.columns |= {role + ending: column for ending, column in parts.items()}
    for name, column in old.items():
        base, _, part = name.partition("/")
        if base and base not in roles.values() and part in ("", "json"):
            # A column that lost its role keeps its values under another name.
            taken = base in roles or base in ("id", "text", "wav")
            draft.columns[f"original_{name}" if taken else name] = column


def _as_text(draft: Draft, name: str, column: pa.Array) -> pa.Array:
    if not name.endswith(JSON):
        return column.cast(TEXT)
    values = as_list(column, name)
    nested = pa.array([isinstance(value, list | dict) for value in values])
    draft.reject(
        true_at(nested),
        lambda row: f"{name[: -len(JSON)]} is {shown(values[row])}. Make it one plain value.",
    )
    texts = (v if v is None else str(v).encode(errors="replace").decode() for v in values)
    return pa.array(texts, TEXT)


def tidy_text(draft: Draft) -> None:
    """Trim all text but paths, and give an accent one spelling everywhere but in ids."""
    for name, column in draft.columns.items():
        if column.type != TEXT or ("/" in name and name not in TIMES.values()):
            continue
        column = pc.utf8_trim_whitespace(column)
        is_label = name not in ("id", "alignments") and not name.startswith("feats")
        if is_label and not pc.all(pc.string_is_ascii(column), min_count=0).as_py():
            composed = (cell and unicodedata.normalize("NFC", cell) for cell in each(column))
            column = pa.array(composed, TEXT, size=len(column))
        draft.columns[name] = column
