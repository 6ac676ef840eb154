"""Writing predictions by id."""

import hashlib
import io
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

import lightning as L
import numpy as np
import soundfile
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lengthwise.auditing.steps.batches import is_filler
from lengthwise.callbacks import timed_text
from lengthwise.ctc import Word
from lengthwise.data.io.remote import DEFAULT_STORAGE, is_url
from lengthwise.data.io.retries import outages_reported
from lengthwise.errors import ConfigError, CorpusError
from lengthwise.padded import PaddedData
from lengthwise.writing import replacing

_LONGEST_NAME = 200


class PredictionWriter(L.Callback):
    """Saves what `predict_step` and `test_step` return, by id, each utterance once under DDP.

    A step returns one value, or a dictionary of values, with an entry for each utterance. The
    result is `predict.jsonl` or `test.jsonl` (`predict-NAME.jsonl` with several sets), with a
    line for each utterance, sorted by id:

    - A list of strings (by itself called "hypothesis") or of other plain values is written into
      the line; so is a tensor with one number for each utterance, and token ids, unpadded.
    - Any other tensor ("embedding") or `PaddedData` ("frames") becomes a `.npy` file for each
      utterance, unpadded, and the line holds its path.
    - A `PaddedData` called "wav" becomes a 32-bit float WAV file. By itself, one of shape (batch,
      samples) is called so.
    - "words", as `lengthwise.ctc` gives them, are written with their times, and the line then
      names the recording too.
    - JSON has no NaN or infinity, so in a line they become null, with a warning.

    Args:
        output_dir: A folder or an fsspec URL; by default the trainer's log folder. Files of the
            same names are replaced.
        sample_rate: Of audio; by default the data module's.
        formats: Any of ctm, srt and vtt, to write as well: `predict.ctm`, and
            `predict/RECORDING.srt`. Without "words", subtitles have a cue for each hypothesis.

    Attributes:
        paths: The `.jsonl` files of the last run: a `Path` each, or a URL.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str] | None = None,
        *,
        sample_rate: int | None = None,
        formats: str | Sequence[str] = (),
    ) -> None:
        self.formats = checked_formats(formats)
        self.output_dir = output_dir
        self.sample_rate = sample_rate
        self.paths: list[Any] = []
        self._lines: dict[str, dict[str, str]] = defaultdict(dict)

    def on_predict_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        # log_dir is broadcast, so every rank has to ask for it.
        self._folder = os.fspath(self.output_dir or trainer.log_dir or ".")
        if not is_url(self._folder):
            self._place("").mkdir(parents=True, exist_ok=True)
        self._lines.clear()
        # By set, recording and channel: the audio that their words are of.
        self._audio: dict[tuple[str, str, int], set[str]] = defaultdict(set)
        self._has_warned = False

    def on_predict_batch_end(
        self,
        trainer: L.Trainer,
        pl_module: L.LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        columns = _named(outputs)
        if not columns or is_filler(batch):
            return
        stem, ids = _stem(trainer, dataloader_idx), _ids(batch)
        rows = {key: _rows(key, column, len(ids)) for key, column in columns.items()}
        if self.formats or any(map(_are_words, rows.get("words", ()))):
            rows |= _timed(rows, batch, self.formats)
        if self.formats:
            channels = rows.get("recording_channel", [1] * len(ids))
            audio = getattr(getattr(batch, "origins", None), "audio", ())
            for recording, channel, each in zip(rows["recording"], channels, audio, strict=False):
                self._audio[stem, recording, channel].add(each)
        rate = self.sample_rate or getattr(trainer.datamodule, "sample_rate", None)  # type: ignore[attr-defined]
        for item, name in enumerate(ids):
            if name in self._lines[stem]:
                raise CorpusError(
                    f"Two utterances have the id {name!r}, so their predictions cannot be told "
                    "apart. Make the ids unique, or give each corpus a name of its own."
                )
            line = {key: self._stored(stem, key, name, rows[key][item], rate) for key in rows}
            self._lines[stem][name] = self._as_json({"id": name, **line})

    def on_predict_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        gathered: list[Any] = [(dict(self._lines), dict(self._audio))] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(gathered, gathered[0])
        ranks, audio = zip(*gathered, strict=True)
        self._lines.clear()
        stems = sorted({stem for lines in ranks for stem in lines})
        self.paths = [self._place(f"{stem}.jsonl") for stem in stems]
        if not trainer.is_global_zero:
            return
        for stem, path in zip(stems, self.paths, strict=True):
            # torch's own DistributedSampler gives some utterances to two ranks.
            merged = {name: line for lines in ranks for name, line in lines.get(stem, {}).items()}
            with _writing(path) as stream:
                stream.writelines(f"{merged[name]}\n".encode() for name in sorted(merged))
            rank_zero_info(f"Wrote the predictions to {path} ({len(merged)} in all)")
            if self.formats:
                _require_one_audio_each(stem, audio)
                self._write_timed(stem, map(json.loads, merged.values()))

    def _write_timed(self, stem: str, lines: Iterable[dict[str, Any]]) -> None:
        recordings: dict[str, dict[int, list[Word]]] = defaultdict(lambda: defaultdict(list))
        for line in lines:
            words = [Word(**each) for each in line["words"]]
            recordings[str(line["recording"])][line.get("recording_channel", 1)] += words
        for kind in self.formats:
            if kind == "ctm":
                files = {f"{stem}.ctm": timed_text.ctm(recordings)}
            else:
                files = {
                    f"{stem}/{_file_name(name)}.{kind}": timed_text.subtitles(tracks, kind)
                    for name, tracks in recordings.items()
                }
            for name, pieces in files.items():
                with _writing(self._place(name)) as stream:
                    stream.writelines(piece.encode() for piece in pieces)
            rank_zero_info(
                f"Wrote {self._place(f'{stem}.ctm' if kind == 'ctm' else f'{stem}/*.{kind}')}"
            )

    on_test_start = on_predict_start
    on_test_batch_end = on_predict_batch_end
    on_test_end = on_predict_end

    def _place(self, relative: str) -> Any:
        if is_url(self._folder):
            return f"{self._folder.rstrip('/')}/{relative}"
        return Path(self._folder).expanduser() / relative

    def _as_json(self, line: dict[str, Any]) -> str:
        with suppress(ValueError):
            return json.dumps(line, ensure_ascii=False, allow_nan=False)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"PredictionWriter: The prediction for {line['id']!r} holds NaN or infinity, which "
                "JSON lacks. It and any others are written as null.",
                stacklevel=2,
            )
        finite = json.loads(json.dumps(line), parse_constant=lambda _: None)
        return json.dumps(finite, ensure_ascii=False)

    def _stored(self, stem: str, key: str, name: str, value: Any, rate: int | None) -> Any:
        """The value itself if it belongs in the line; otherwise the path of its new file."""
        if not isinstance(value, Tensor):
            return value
        value = value.detach().cpu()
        if key != "wav" and value.ndim <= (
            0 if value.is_floating_point() or value.is_complex() else 1
        ):
            return value.tolist()
        array = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
        if key == "wav" and not rate:
            raise ConfigError("To write audio, give PredictionWriter its sample_rate.")
        suffix = "wav" if key == "wav" else "npy"
        relative = f"{stem}/{_file_name(key)}/{_file_name(name)}.{suffix}"
        with _writing(self._place(relative)) as stream:
            if key == "wav":
                soundfile.write(stream, array.astype(np.float32), rate, "FLOAT", format="WAV")
            else:
                np.save(stream, array)
        return relative


def checked_formats(formats: str | Sequence[str]) -> list[str]:
    names = formats.replace(",", " ").split() if isinstance(formats, str) else formats
    names = [str(name).lower().replace("webvtt", "vtt") for name in names]
    if wrong := [name for name in names if name not in timed_text.FORMATS]:
        raise ConfigError(
            f"There is no format {wrong[0]!r} for timed words; choose from "
            f"{', '.join(timed_text.FORMATS)}. JSON Lines is always written."
        )
    return names


def _are_words(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Word)


def _timed(rows: dict[str, list[Any]], batch: Any, formats: list[str]) -> dict[str, list[Any]]:
    """The words as plain values, and the recording and channel that their times are of."""
    words = rows.get("words")
    if words is None:
        signal = getattr(batch, "wav", None) or getattr(batch, "feats", None)
        if "ctm" in formats or "hypothesis" not in rows or not isinstance(signal, PaddedData):
            raise ConfigError(
                f"To write {formats[0] if 'ctm' not in formats else 'ctm'}, the step has to return "
                "{'words': ...}, as lengthwise.ctc.words gives them. Of the recipes, those that "
                "decode with CTC do; subtitles can also be made of hypotheses."
            )
        signal._grid()
        stretches = zip(
            rows["hypothesis"], *(t.tolist() for t in signal._clock.extent()), strict=True
        )
        words = [[Word(text, a, b, 1.0)] if text.strip() else [] for text, a, b in stretches]
    plain = [
        [Word(text, *(round(n, 6) for n in numbers))._asdict() for text, *numbers in each]
        for each in words
    ]
    names = getattr(batch, "recording", _ids(batch))
    names = names.tolist() if isinstance(names, Tensor) else names
    timed: dict[str, list[Any]] = {"words": plain, "recording": [str(each) for each in names]}
    channels = getattr(batch, "_channels", ())
    if any(channels):
        timed["recording_channel"] = [(channel or 0) + 1 for channel in channels]
    return timed


def _require_one_audio_each(stem: str, ranks: Iterable[Mapping[Any, set[str]]]) -> None:
    """The times of two files would be mixed in one recording's subtitles."""
    seen: dict[Any, set[str]] = defaultdict(set)
    for track, audio in (each for rank in ranks for each in rank.items() if each[0][0] == stem):
        seen[track] |= audio
        if len(seen[track]) > 1:
            raise CorpusError(
                f"{stem}.jsonl is written, but no CTM or subtitles: {track[1]!r} is the recording "
                f"id of both {' and '.join(sorted(seen[track])[:2])}. Give each corpus a name of "
                "its own, or the recordings different ids; a column `recording` counts as those."
            )


@contextmanager
def _writing(place: Path | str) -> Iterator[BinaryIO]:
    """A file or a URL that appears whole or not at all."""
    if isinstance(place, str):
        yield (content := io.BytesIO())
        with outages_reported():
            DEFAULT_STORAGE.put(place, content.getvalue())
    else:
        place.parent.mkdir(parents=True, exist_ok=True)
        with replacing(place) as stream:
            yield stream


def _named(outputs: Any) -> dict[str, Any]:
    """A step's values by name, without those for the batch as a whole, such as its loss."""
    if isinstance(outputs, PaddedData):
        is_audio = outputs.data.ndim == 2 and outputs.data.is_floating_point()
        return {"wav" if is_audio else "frames": outputs}
    if not isinstance(outputs, Mapping):
        outputs = {"embedding" if isinstance(outputs, Tensor) else "hypothesis": outputs}
    return {
        str(key): value
        for key, value in outputs.items()
        if key != "id"
        and not isinstance(value, int | float | None)
        and getattr(value, "ndim", 1) > 0
    }


def _rows(key: str, column: Any, size: int) -> list[Any]:
    if isinstance(column, PaddedData):
        column = (
            column.with_data(column.data.movedim(column.time_dim, 1), time_dim=1).unpad()
            if key == "wav"
            else column.unpad()
        )
    elif isinstance(column, np.ndarray):
        column = torch.as_tensor(column)
    if not isinstance(column, list | Tensor) or len(column) != size:
        found = (
            f"{len(column)} entries" if isinstance(column, list | Tensor) else type(column).__name__
        )
        raise ConfigError(
            f"PredictionWriter needs {key!r} as a list, tensor or PaddedData with an entry for "
            f"each of {size} utterances, but got {found}. Return several values in a dictionary."
        )
    return list(column)


def _ids(batch: Any) -> list[str]:
    try:
        # Beside an `utt_id`, fairseq's `id` holds row numbers.
        ids = batch["utt_id" if isinstance(batch, Mapping) and "utt_id" in batch else "id"]
    except (KeyError, TypeError, IndexError):
        raise ConfigError("PredictionWriter needs batches with an 'id' field.") from None
    return [str(each) for each in (ids.tolist() if isinstance(ids, Tensor) else ids)]


def _stem(trainer: L.Trainer, index: int) -> str:
    stage = "test" if trainer.testing else "predict"
    loaders = trainer.test_dataloaders if trainer.testing else trainer.predict_dataloaders
    if not isinstance(loaders, Mapping | list | tuple) or len(loaders) == 1:
        return stage
    name = list(loaders)[index] if isinstance(loaders, Mapping) else index
    return f"{stage}-{_file_name(str(name))}"


def _file_name(name: str) -> str:
    """A name that stays in its folder and differs for different names, whatever they hold."""
    quoted = quote(name, safe="")
    if len(quoted) > _LONGEST_NAME:
        return f"{quoted[:100]}-{hashlib.sha256(name.encode()).hexdigest()}"
    return quoted if quoted.strip(".") else quoted.replace(".", "%2E")
