"""A table that is still being checked, and from which bad rows can be taken out."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from lengthwise.data.corpus.arrays import as_numpy
from lengthwise.data.corpus.gathering import Columns
from lengthwise.data.readers.manifest import FILE, LINE
from lengthwise.data.readers.report import ReadReport, locate


class Draft:
    """The columns read so far, and a mask of the rows that were found to be bad."""

    def __init__(self, name: str, columns: Columns, report: ReadReport) -> None:
        self.name, self.columns, self.report = name, columns, report
        self.bad = np.zeros(len(self), bool)

    def __len__(self) -> int:
        return len(self.columns[LINE])

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def audio_fields(self) -> list[str]:
        """`wav` first, the others in the order of their columns."""
        fields = [name[:-5] for name in self.columns if name.endswith("/path")]
        return sorted(fields, key=lambda field: field != "wav")

    def value(self, name: str, row: int) -> object:
        return self.columns[name][row].as_py() if name in self.columns else None

    def numbers(self, name: str, default: float = np.nan) -> np.ndarray:
        """A column as a new float array, with `default` where it is null or absent."""
        if name not in self.columns:
            return np.full(len(self), default)
        return np.array(as_numpy(self.columns[name].cast(pa.float64()).fill_null(default)))

    def where(self, row: int) -> str:
        return locate(*self._place(row)[:2])

    def reject(self, mask: np.ndarray, why: str | Callable[[int], str]) -> None:
        """Raise for the first of these rows or, if bad rows are skipped, mark them all."""
        for row in np.flatnonzero(mask & ~self.bad).tolist():
            self.report.reject(*self._place(row), why if isinstance(why, str) else why(row))
        self.bad |= mask

    def drop_bad(self) -> None:
        if self.bad.any():
            keep = pa.array(~self.bad)
            for name, column in self.columns.items():
                self.columns[name] = column.filter(keep)
            self.bad = np.zeros(len(self), bool)

    def _place(self, row: int) -> tuple[str, int, str | None]:
        name = self.value("id", row)
        file = self.value(FILE, row) or self.name
        return str(file), self.columns[LINE][row].as_py(), None if name is None else str(name)
