"""Writing features as a Kaldi data directory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lengthwise.data.features.cmvn import statistics
from lengthwise.errors import ConfigError, CorpusError
from lengthwise.kaldi import write_ark
from lengthwise.kaldi.arrays import Array
from lengthwise.kaldi.files import writing
from lengthwise.writing import clear_partial

_TABLES = ("feats.ark", "feats.scp", "utt2num_frames", "frame_shift", "cmvn.ark", "cmvn.scp")
# Our own: Kaldi refuses `segments` without a wav.scp, and it could not say where a frame lies.
_FIRST_FRAMES = "utt2first_frame"
_LABELS = ("text", "utt2spk", "spk2utt")


class FeatureUtterance(NamedTuple):
    """One matrix of frames, or one vector, with what the corpus says of it.

    `first_frame` is the centre of that frame, in seconds of the recording; NaN if not known.
    """

    id: str
    values: Array
    text: str | None
    speaker: object
    first_frame: float
    channel: int | None
    recording: str


class FeatureDirectory:
    """Writes feats.ark, feats.scp and the lists that go with them, sorted as Kaldi wants.

    A folder with a wav.scp keeps its own text and speakers.
    """

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self._folder = folder
        labels = () if (folder / "wav.scp").exists() else _LABELS
        self._names = (*_TABLES, _FIRST_FRAMES, *labels)
        present = [name for name in self._names if (folder / name).exists()]
        if present and not overwrite:
            raise ConfigError(
                f"{folder} holds {', '.join(present)} already. Choose another folder, or pass "
                "--overwrite."
            )
        self.frames: dict[str, int] = {}
        self.speakers: dict[str, str] = {}
        self._texts: dict[str, str] = {}
        self._places: dict[str, str] = {}
        self._stats: dict[str, Array] = {}

    def write(
        self, utterances: Iterable[FeatureUtterance], shift: float | None, compress: bool
    ) -> None:
        """Write everything. If an utterance fails, the folder stays as it was."""
        folder = self._folder
        for name in self._names:
            clear_partial((folder / name).resolve())
        noted = self._noted(utterances)
        write_ark(folder / "feats.ark", noted, scp=folder / "feats.scp", compress=compress)
        for name in self._names[2:]:
            (folder / name).unlink(missing_ok=True)
        listed = (folder / "feats.scp").read_text(encoding="utf-8").split("\n")[:-1]
        self._list("feats.scp", dict(line.split(" ", 1) for line in listed))
        by_speaker = defaultdict(list)
        for key, speaker in sorted(self.speakers.items()):
            by_speaker[speaker].append(key)
        self._list("spk2utt", {speaker: " ".join(keys) for speaker, keys in by_speaker.items()})
        self._list("utt2spk", self.speakers)
        self._list("text", self._texts)
        self._list("utt2num_frames", self.frames)
        self._list(_FIRST_FRAMES, self._places)
        if self._stats:
            write_ark(folder / "cmvn.ark", sorted(self._stats.items()), scp=folder / "cmvn.scp")
        if shift is not None:
            (folder / "frame_shift").write_text(f"{shift:.12g}\n")

    def _noted(self, utterances: Iterable[FeatureUtterance]) -> Iterator[tuple[str, Array]]:
        for key, values, text, speaker, second, channel, recording in utterances:
            if not values.size or not np.isfinite(values).all():
                raise CorpusError(
                    f"Utterance {key!r} gives {'NaN or infinity' if values.size else 'no frames'}. "
                    "Check its audio, or remove it from the corpus."
                )
            words = [] if speaker is None else str(speaker).split()
            self.speakers[key] = name = "_".join(words) or key
            if text is not None:
                self._texts[key] = " ".join(text.splitlines())
            if values.ndim == 2:
                self.frames[key] = len(values)
                side, called = "-" if channel is None else channel, " ".join(recording.splitlines())
                self._places[key] = f"{round(second, 9)} {side} {called}"
                self._stats[name] = self._stats.get(name, 0) + statistics(values)
            yield key, values

    def _list(self, name: str, values: Mapping[str, object]) -> None:
        if values and name in self._names:
            with writing(self._folder / name) as stream:
                stream.writelines(f"{key} {values[key]}\n".encode() for key in sorted(values))
