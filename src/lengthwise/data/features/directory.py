"""The rows of a Kaldi data directory with feats.scp.

Beside `feats` and `alignments`, which are locations, columns named `feats_*` hold what
`FeatureReader` checks and applies.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lengthwise.data.features.alignments import Alignment, find_alignments
from lengthwise.data.features.cmvn import MODES
from lengthwise.data.features.spill import spill
from lengthwise.data.io.remote import is_url
from lengthwise.errors import ConfigError, CorpusError
from lengthwise.kaldi.files import is_command
from lengthwise.kaldi.locations import Archives, Entry, Location, scp_entries, table_lines
from lengthwise.kaldi.tables import archives_for

_USUAL_SHIFT = 0.01


def feature_rows(
    folder: str,
    *,
    root: str | None = None,
    frame_shift: float | None = None,
    cmvn: bool | str = False,
    alignments: str | Sequence[str] | None = None,
    allow_commands: bool = False,
    on_bad: Callable[[str, int, str], None] | None = None,
) -> Iterator[dict[str, Any]]:
    """A row for each line of feats.scp.

    Args:
        folder: The data directory.
        root: Where relative paths start and commands run.
        frame_shift: Seconds per frame. By default from the file `frame_shift`, or else 0.01.
        cmvn: "mean" (or True) or "mean_var": normalise by the speaker's entry in cmvn.scp.
        alignments: Archives, scp files, patterns or a command. By default ali.scp or ali.ark.
        allow_commands: Whether commands run. They run here, never in a loader.
        on_bad: Given the id, the line and the reason for an utterance that is left out. By
            default that is an error.
    """
    if is_url(folder):
        raise ConfigError(f"Kaldi features are read from local files. Copy or mount {folder}.")
    directory = _Directory(Path(folder), root, allow_commands, cmvn)
    shift = _frame_shift(Path(folder), frame_shift)
    entries = _entries(Path(folder, "feats.scp"), root, allow_commands)
    targets = find_alignments(Path(folder), alignments, root, allow_commands)
    for key, location, line in entries:
        try:
            row = directory.row(key, location)
            if targets is not None:
                row |= _aligned(targets.get(key), row["feats_frames"])
        except CorpusError as error:
            if on_bad is None:
                where = f"{folder}/feats.scp, line {line}, utterance {key!r}"
                raise CorpusError(f"{where}: {error}") from None
            on_bad(key, line, str(error))
        else:
            yield row | {"duration": row["feats_frames"] * shift, "line": line}


class _Directory:
    def __init__(
        self, folder: Path, root: str | None, allow_commands: bool, cmvn: bool | str
    ) -> None:
        self._mode = MODES[0] if cmvn is True else cmvn
        if self._mode and self._mode not in MODES:
            raise ConfigError(f"cmvn must be true, false, {' or '.join(MODES)}, not {cmvn!r}.")
        self._archives = Archives()
        self._frames = _frame_counts(folder / "utt2num_frames")
        self._size: int | None = None
        if not self._mode:
            return
        if not (folder / "cmvn.scp").exists():
            raise CorpusError(
                f"cmvn is set, but {folder} has no cmvn.scp. Make it with Kaldi's "
                "steps/compute_cmvn_stats.sh, or normalise in the model."
            )
        listed = _entries(folder / "cmvn.scp", root, allow_commands)
        self._stats = {key: location for key, location, _ in listed}
        lines = table_lines(folder / "utt2spk") if (folder / "utt2spk").exists() else ()
        self._speakers = {key: speaker for _, key, speaker in lines}

    def row(self, key: str, location: Location) -> dict[str, Any]:
        frames = self._frames.get(key)
        if frames is None or self._size is None:
            shape = self._archives.shape(location, key)
            check_shape(shape, frames, self._size)
            frames, self._size = shape
        check_shape((frames, self._size), None, None)
        row = {"id": key, "feats": str(location), "feats_frames": frames, "feats_size": self._size}
        if self._mode:
            speaker = self._speakers.get(key, key)
            if (stats := self._stats.get(speaker, self._stats.get(key))) is None:
                raise CorpusError(
                    f"cmvn.scp has no statistics for {speaker!r}. Check utt2spk, or compute them "
                    "again."
                )
            row |= {"feats_cmvn": str(stats), "feats_cmvn_mode": self._mode}
        return row


def check_shape(shape: tuple[int, ...], frames: int | None, size: int | None) -> None:
    """Check that a value is a matrix with frames, and of the sizes that are known."""
    if not shape[0]:
        raise CorpusError("its features have no frames. Remove it from feats.scp.")
    if len(shape) != 2:
        raise CorpusError("its features are a vector, not a matrix of frames. Check feats.scp.")
    if size not in (None, shape[1]):
        raise CorpusError(
            f"its frames have {shape[1]} values, but the first utterance's have {size}. "
            "Extract all features with one configuration."
        )
    if frames not in (None, shape[0]):
        raise CorpusError(
            f"it has {shape[0]} frames, not the {frames} that were listed. If utt2num_frames is "
            "out of date, delete it or write it again with feat-to-len."
        )


def _aligned(alignment: Alignment | None, frames: int) -> dict[str, Any]:
    if alignment is None:
        raise CorpusError(
            "it has no alignment. Remove it from feats.scp, or set on_error: skip; to use no "
            "alignments, set alignments: []."
        )
    if alignment.frames != frames:
        raise CorpusError(
            f"it has {frames} frames, but its alignment in {alignment.origin} has "
            f"{alignment.frames}. Align these very features, without frame subsampling."
        )
    if alignment.lowest < 0:
        raise CorpusError(
            f"its alignment in {alignment.origin} holds {alignment.lowest}. Labels start at 0."
        )
    return {"alignments": str(alignment.location), "feats_classes": alignment.highest + 1}


def _entries(path: Path, root: str | None, allow_commands: bool) -> list[Entry]:
    """The lines of an scp file, with the output of commands copied to a plain archive."""
    entries = list(scp_entries(path, root, allow_commands))
    archives = archives_for(path, root, allow_commands)
    piped = ((key, place) for key, place, _ in entries if is_command(place.source))
    copies = spill((key, archives.array(place, key)) for key, place in piped)
    return [(key, copies.get(key, place), line) for key, place, line in entries]


def _frame_counts(path: Path) -> dict[str, int]:
    counts = {}
    for line, key, count in table_lines(path) if path.exists() else ():
        if not (count.isdecimal() and len(count) < 11):
            raise CorpusError(
                f"{path}, line {line}: {count[:40]!r} is not a count of frames. Correct the line, "
                "or delete the file."
            )
        counts[key] = int(count)
    return counts


def _frame_shift(folder: Path, given: float | None) -> float:
    path = folder / "frame_shift"
    value: Any = given
    if given is None:
        value = path.read_text(errors="replace").strip() if path.exists() else _USUAL_SHIFT
    try:
        if not isinstance(value, bool) and 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    origin = path if given is None else "frame_shift"
    raise ConfigError(f"{origin} must give the seconds per frame, such as 0.01, not {value!r:.40}.")
