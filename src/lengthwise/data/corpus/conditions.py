"""`where`: conditions on columns, worked out on the Arrow table."""

import math
import unicodedata
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lengthwise.data.corpus.arrays import TEXT, as_list, as_numpy, plain, true_at
from lengthwise.data.corpus.numbers import as_numbers
from lengthwise.data.corpus.part import Part
from lengthwise.data.corpus.view import View
from lengthwise.data.readers.manifest import JSON
from lengthwise.data.readers.report import printable, shown
from lengthwise.errors import ConfigError, CorpusError

# What can be asked of any corpus that has no column of the name.
DERIVED = ("duration", "chars_per_second")
_KEYS = ("min", "max", "not")
_YAML_FLAGS = {True: ("yes", "on"), False: ("no", "off")}


class Condition(NamedTuple):
    """What one column must be: one of `wanted`, none of `unwanted`, and within the limits."""

    column: str
    wanted: list[Any] | None = None
    unwanted: list[Any] | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def parse(cls, column: str, given: Any) -> "Condition":
        if not isinstance(given, Mapping):
            return cls(column, wanted=_values(column, given))
        if not given or not set(given) <= set(_KEYS):
            raise ConfigError(
                f"In `where`, {column} takes a value, a list of values, or a mapping with min, max "
                f"or not, but has {shown(dict(given))}."
            )
        low, high = (_limit(column, key, given.get(key)) for key in ("min", "max"))
        if low is not None and high is not None and low > high:
            raise ConfigError(f"In `where`, the min of {column} is above its max. Swap them.")
        unwanted = _values(column, given["not"]) if "not" in given else None
        return cls(column, None, unwanted, low, high)

    def describe(self) -> str:
        """The rows that it drops, to follow their count."""
        limits = {"below": self.low, "above": self.high}
        parts = [f"{word} {limit:g}" for word, limit in limits.items() if limit is not None]
        parts += ["missing"] * bool(parts)
        if self.unwanted is not None:
            parts += ["missing" if value is None else shown(value) for value in self.unwanted[:5]]
        if self.wanted is not None:
            parts.append(f"not one of {shown(self.wanted)}")
        return f"with {self.column} {' or '.join(parts)}"

    def holds(self, part: Part, seen: set[int]) -> np.ndarray:
        """A mask of the part's rows. `seen` gains the places in `wanted` of the values found."""
        column, is_json = _column(part, self.column)
        # Each different value is judged once.
        if is_json:
            column = plain(column).dictionary_encode()
        if not pa.types.is_dictionary(column.type):
            return self._judge(part, column, is_json, seen)
        values = pa.concat_arrays([column.dictionary, pa.nulls(1, column.dictionary.type)])
        places = as_numpy(column.indices.fill_null(len(values) - 1))
        return self._judge(part, values, is_json, seen)[places]

    def _judge(self, part: Part, values: pa.Array, is_json: bool, seen: set[int]) -> np.ndarray:
        count, owners = len(values), None
        if is_json:
            values, owners = _members(values)

        def any_member(mask: np.ndarray) -> np.ndarray:
            return mask if owners is None else np.bincount(owners, mask, count) > 0

        keep = np.ones(count, bool)
        if self.wanted is not None:
            keep &= any_member(self._among(values, self.wanted, seen))
        if self.unwanted is not None:
            keep &= ~any_member(self._among(values, self.unwanted, set()))
        if self.low is not None or self.high is not None:
            numbers = as_numbers(values)
            if np.isinf(numbers).any():
                raise CorpusError(
                    f"{part.facts['name']}: `where` compares {self.column} as numbers, but has "
                    f"{shown(values[int(np.isinf(numbers).argmax())].as_py())}. Write that as a "
                    "plain number such as 1250.5, or leave it blank."
                )
            low = -math.inf if self.low is None else self.low
            high = math.inf if self.high is None else self.high
            keep &= any_member((numbers >= low) & (numbers <= high))
        return keep

    def _among(self, values: pa.Array, wanted: list[Any], seen: set[int]) -> np.ndarray:
        """Text equals text as it is written, and a number equals any spelling of it."""
        found = np.zeros(len(values), bool)
        if values.type == TEXT:
            self._refuse_unquoted(values, wanted)
        elif values.type == pa.bool_():
            values = values.cast(TEXT)
        is_text = values.type == TEXT
        texts = {n: _as_text(v) for n, v in enumerate(wanted) if v is not None and is_text}
        parsed = {n: _as_number(v, is_text) for n, v in enumerate(wanted) if v is not None}
        numbers = {place: number for place, number in parsed.items() if number is not None}
        if texts:
            has_flags = any(isinstance(value, bool) for value in wanted)
            options = pa.array(texts.values(), TEXT)
            matches = pc.index_in(values, value_set=options)
            if has_flags:
                matches = pc.coalesce(matches, pc.index_in(pc.ascii_lower(values), options))
            found |= as_numpy(matches.is_valid())
            present = set(as_list(options.take(matches.unique().drop_null())))
            seen.update(place for place, text in texts.items() if text in present)
        if numbers:
            is_exact = pa.types.is_integer(values.type) and not values.null_count
            cells = as_numpy(values) if is_exact else as_numbers(values)
            equal = np.isin(cells, list(numbers.values()))
            found |= equal
            held = set(np.unique(cells[equal]).tolist())
            seen.update(place for place, number in numbers.items() if number in held)
        if None in wanted:
            found |= as_numpy(values.is_null(nan_is_null=True))
            found |= true_at(pc.equal(values, "")) if is_text else False
            seen.add(wanted.index(None))
        return found

    def _refuse_unquoted(self, values: pa.Array, wanted: list[Any]) -> None:
        """YAML reads `language: no` as false."""
        for flag in (value for value in wanted if isinstance(value, bool)):
            for word in _YAML_FLAGS[flag]:
                if pc.any(pc.equal(values, word)).as_py():
                    raise ConfigError(
                        f"`where` asks for {self.column} to be {flag}, and the column holds "
                        f"{word!r}. In YAML, put that word in quotes."
                    )


def rows_where(view: View, condition: Condition, name: str) -> np.ndarray:
    """A mask of the rows that meet a condition. A value that no row has may be mistyped."""
    seen: set[int] = set()
    keep = view.per_row(lambda part: condition.holds(part, seen))
    absent = [value for place, value in enumerate(condition.wanted or ()) if place not in seen]
    if absent and keep.any():
        message = f"{name} has no utterance whose {condition.column} is one of {shown(absent)}."
        warnings.warn(printable(f"{message} Check the spelling in `where`."), stacklevel=4)
    return keep


def _values(column: str, given: Any) -> list[Any]:
    values = list(given) if isinstance(given, list | tuple | set | frozenset | range) else [given]
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    if not all(value is None or isinstance(value, str | int | float) for value in values):
        raise ConfigError(
            f"In `where`, the values of {column} are texts or numbers: {shown(given)}."
        )
    return values


def _limit(column: str, key: str, given: Any) -> float | None:
    if given is None:
        return None
    # YAML reads 1e3 as text.
    number = _as_number(given, False) if isinstance(given, str | Real) else None
    if number is None or isinstance(given, bool):
        raise ConfigError(f"In `where`, the {key} of {column} must be a number, not {given!r}.")
    return number


def _as_text(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return unicodedata.normalize("NFC", text.encode(errors="replace").decode())


def _as_number(value: Any, among_texts: bool) -> float | None:
    """Among texts, "007" is no number, and neither is an id too long for a float."""
    if among_texts and (isinstance(value, str | bool) or abs(value) >= 2**53):
        return None
    try:
        number = int(value) if isinstance(value, str) and value.isdecimal() else value
        number = number if isinstance(number, int) and abs(number) < 2**63 else float(number)
    except (ValueError, OverflowError):
        return None
    return None if math.isnan(number) else number


def _column(part: Part, name: str) -> tuple[pa.Array, bool]:
    """A column, and whether its values are JSON. One that the part lacks is all null."""
    if stored := part.stored_as(name):
        return part.batch.column(stored), stored.endswith(JSON)
    if name == "duration":
        return pa.array(part.durations), False
    if name == "chars_per_second" and "text" in part.stored:
        texts = part.batch.column("text")
        is_coded = pa.types.is_dictionary(texts.type)
        counts = pc.utf8_length(texts.dictionary if is_coded else texts)
        counts = counts.take(texts.indices) if is_coded else counts
        return pc.divide(counts.cast(pa.float64()), pa.array(part.durations)), False
    return pa.nulls(len(part), TEXT), False


def _members(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Mixed values as text, a list as its members, and the value that each is from."""
    lists = [v if isinstance(v, list) else [v] for v in as_list(values, JSON)]
    members = [None if member is None else _as_text(member) for each in lists for member in each]
    return pa.array(members, TEXT), np.repeat(np.arange(len(lists)), list(map(len, lists)))
