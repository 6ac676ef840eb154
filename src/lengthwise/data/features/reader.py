"""Reading the features of one utterance."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lengthwise.data.features.cmvn import scale_and_offset
from lengthwise.data.features.directory import check_shape
from lengthwise.errors import CorpusError
from lengthwise.kaldi.arrays import Array
from lengthwise.kaldi.locations import Archives, Location

_MOST_SPEAKERS = 10_000
_BOOKKEEPING = ("feats_frames", "feats_size", "feats_classes", "feats_cmvn", "feats_cmvn_mode")


class FeatureReader:
    """Turns the locations in a row into arrays. It never runs a command."""

    def __init__(self) -> None:
        self._archives = Archives()
        self._normalisers: dict[tuple[str, str, int], Array] = {}

    def read(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The row with `feats` as float32 frames and `alignments`, if any, as int64 labels."""
        example = {name: value for name, value in row.items() if name not in _BOOKKEEPING}
        feats = self._value(row, "feats").astype(np.float32, copy=False)
        check_shape(feats.shape, row.get("feats_frames"), row.get("feats_size"))
        if not np.isfinite(feats).all():
            raise CorpusError(f"{row['feats']} holds NaN or infinity. Extract its features again.")
        if row.get("feats_cmvn"):
            scale, offset = self._normaliser(row, feats.shape[1])
            feats = feats * scale + offset
        example["feats"] = feats
        if "alignments" in row:
            example["alignments"] = self._labels(row, len(feats))
        return example

    def _value(self, row: Mapping[str, Any], column: str) -> Array:
        if not isinstance(row[column], str):
            raise CorpusError(f"it has no {column}, though others have. Give every corpus them.")
        return self._archives.array(Location.parse(row[column]), row["id"])

    def _normaliser(self, row: Mapping[str, Any], size: int) -> Array:
        where, mode = row["feats_cmvn"], row["feats_cmvn_mode"]
        if (found := self._normalisers.get((where, mode, size))) is None:
            if len(self._normalisers) >= _MOST_SPEAKERS:
                self._normalisers.clear()
            stats = self._archives.array(Location.parse(where), row["id"], np.float64)
            found = self._normalisers[where, mode, size] = scale_and_offset(
                stats, mode, size, where
            )
        return found

    def _labels(self, row: Mapping[str, Any], frames: int) -> Array:
        labels = self._value(row, "alignments")
        if labels.shape != (frames,) or labels.dtype.kind != "i":
            raise CorpusError(
                f"it has {frames} frames, but {row['alignments']} holds {labels.dtype} of shape "
                f"{labels.shape}. If the alignments have changed, start again."
            )
        return labels.astype(np.int64)
