"""Ids: made up where the format has none, and checked to be distinct."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lengthwise.data.corpus.arrays import TEXT, as_list, as_numpy, joined_text, plain, text, true_at
from lengthwise.data.corpus.draft import Draft
from lengthwise.data.io.files import shared_folder
from lengthwise.data.readers.manifest import STEM


def check_blank_ids(draft: Draft) -> None:
    """A manifest gives all its rows an id, or none."""
    if "id" in draft:
        blank = true_at(pc.equal(draft.columns["id"].fill_null(""), ""))
        if blank.all():
            del draft.columns["id"]
        else:
            draft.reject(blank, "it has no id, while other rows do. Fill it in.")


def settle_ids(draft: Draft) -> None:
    _set_aside_repeats(draft)
    given = draft.columns.get("id")
    if given is None or given.null_count:
        made = _made_ids(draft)
        draft.columns["id"] = made if given is None else pc.coalesce(given, made)
    draft.columns.pop(STEM, None)
    if given is not None and (first := _first_uses(draft.columns["id"])) is not None:
        draft.reject(
            first != np.arange(len(first)),
            lambda row: (
                f"a duplicate id, first used in {draft.where(int(first[row]))}. Rename or delete "
                "one, or make ids from the file names with the option columns: {id: null}."
            ),
        )


def _set_aside_repeats(draft: Draft) -> None:
    """On the Hugging Face Hub `id` often numbers the sentence, which several people read."""
    if "id" not in draft or STEM not in draft:
        return
    ids, stems = draft.columns["id"], draft.columns[STEM]
    if ids.null_count or stems.null_count or _first_uses(ids) is None:
        return
    if _first_uses(stems) is None:
        draft.report.warn(
            f"{draft.name}: its ids repeat, so ids are made from the audio's file names. The "
            "column is kept as original_id."
        )
        draft.columns["original_id"] = draft.columns.pop("id")


def _first_uses(values: pa.Array) -> np.ndarray | None:
    """For each row the first that has its value, or None if all are distinct."""
    encoded = values.dictionary_encode()
    if len(encoded.dictionary) == len(values):
        return None
    codes = as_numpy(encoded.indices)
    return np.unique(codes, return_index=True)[1][codes]


def _candidates(draft: Draft, field: str, names: pa.Array) -> Iterator[pa.Array]:
    """The files' stems, then with their folders, then with their endings too."""
    start, marks = draft.numbers(f"{field}/start", 0), text("")
    is_segment = (start > 0) | ~np.isnan(draft.numbers(f"{field}/stop"))
    if is_segment.any():
        marks = pc.if_else(is_segment, joined_text(text("-"), pa.array(start).cast(TEXT)), marks)
    stems = pc.replace_substring_regex(names, r"(.)\.[A-Za-z][A-Za-z0-9]{1,3}$", r"\1")
    yield joined_text(stems, marks)
    folders = plain(draft.columns[f"{field}/folder"])
    shared = len(shared_folder(as_list(folders.unique())))
    folders = pc.utf8_slice_codeunits(folders, shared)
    yield joined_text(folders, stems, marks)
    yield joined_text(folders, names, marks)


def _made_ids(draft: Draft) -> pa.Array:
    """The shortest names that tell the rows apart; a segment's ends in its start."""
    numbers = pa.array(np.arange(len(draft))).cast(TEXT)
    if not draft.audio_fields():
        return numbers
    field = draft.audio_fields()[0]
    names = draft.columns[f"{field}/path"]
    if STEM in draft:
        names = pc.coalesce(pc.replace_substring_regex(draft.columns[STEM], r"^.*/", ""), names)
    for ids in _candidates(draft, field, pc.if_else(pc.equal(names, ""), numbers, names)):
        first = _first_uses(ids)
        if first is None:
            return ids
    assert first is not None
    repeats = first != np.arange(len(first))
    draft.report.warn(
        f"{draft.name}: {repeats.sum()} rows have the file name and segment of an earlier row, "
        f"such as {draft.where(int(repeats.argmax()))}. They are kept, with their row number added "
        "to the id."
    )
    return pc.if_else(pa.array(repeats), joined_text(ids, text("#"), numbers), ids)
