"""Warnings about what is read as written, but is probably not what was meant."""

import re
import unicodedata

import numpy as np
import pyarrow.compute as pc

from lengthwise.data.corpus.arrays import TEXT, as_list, as_numpy, true_at
from lengthwise.data.corpus.draft import Draft
from lengthwise.data.readers import names
from lengthwise.data.readers.report import shown

_MOST_LABELS = 100_000
_SAMPLED_ROWS = 200
_MARKUP = re.compile(
    r"""\d[.:]\d+\W+(\S+\s+){0,3}\d+[.:]\d  # a start and an end, or a track of numbers
    | ^\d+\s+\d{3,}\s+[^\s\d]                # the same in samples
    | ^(\w+:\s | [{\#] | \[[{"] | <\?xml | File\ type)  # a caption or another format
    | \t.*\t                                # a table
    """,
    re.VERBOSE,
)


def warn_of_odd_text(draft: Draft) -> None:
    texts = draft.columns.get("text")
    if texts is not None and texts.null_count:
        draft.report.warn(
            f"{draft.name}: {texts.null_count} of {len(texts)} utterances have no transcript, "
            f"such as {_name(draft, as_numpy(texts.is_null()))}. To leave them out, set the option "
            "where: {text: {not: null}}."
        )
    written = draft.columns.get("original_text")
    if texts is not None and written is not None and written.type == TEXT:
        blank = true_at(pc.and_(pc.equal(texts, ""), pc.not_equal(written, "")))
        if blank.any():
            draft.report.warn(
                f"{draft.name}: {blank.sum()} utterances have an empty text but not an empty "
                f"original_text, such as {_name(draft, blank)}. Fill it in."
            )
    for name, column in draft.columns.items():
        if column.type == TEXT and names.canonical(name) in (*names.SPEAKER, "label"):
            labels = column.unique().drop_null()
            if len(labels) <= _MOST_LABELS and (twins := _twins(as_list(labels))):
                draft.report.warn(
                    f"{draft.name}: {name} has both {shown(twins[0])} and {shown(twins[1])}, which "
                    "count as two. If they are one, spell them alike."
                )


def warn_of_markup(draft: Draft) -> None:
    """Text that was found by a file's name alone may be a whole annotation, not just its words."""
    if "text" not in draft or not draft.audio_fields():
        return
    rows = np.unique(np.linspace(0, len(draft) - 1, _SAMPLED_ROWS, dtype=int))
    columns = (
        draft.columns[name].take(rows) for name in ("text", f"{draft.audio_fields()[0]}/path")
    )
    pairs = [(text, file) for text, file in zip(*map(as_list, columns), strict=True) if text]
    marked = [
        text
        for text, file in pairs
        if _MARKUP.search(text[:500])
        or (re.search(r"\d", file) and re.match(rf"{re.escape(file.partition('.')[0])}\s", text))
    ]
    if 2 * len(marked) > len(pairs):
        draft.report.warn(
            f"{draft.name}: most transcripts seem to hold more than words, such as "
            f"{shown(marked[0])}, and all of it is read as text. Take the rest out with a "
            "transform or your own reader or, to have no text, set columns: {text: null}."
        )


def _name(draft: Draft, mask: np.ndarray) -> str:
    row = int(mask.argmax())
    return f"{shown(draft.value('id', row))} in {draft.where(row)}"


def _twins(labels: list[str]) -> tuple[str, str] | None:
    """Two labels that differ only in case, letter width or a final period."""
    seen: dict[str, str] = {}
    for label in labels:
        first = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if first != label:
            return first, label
    return None
