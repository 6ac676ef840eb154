"""fairseq's two tables: wav2vec's list of files, and speech-to-text's TSV."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lengthwise.data.audio import Source
from lengthwise.data.readers import delimited, names
from lengthwise.data.readers.header import find_header
from lengthwise.data.readers.manifest import LINE, Block, Manifest, Table
from lengthwise.data.readers.report import shown
from lengthwise.errors import CorpusError

_SLICE = re.compile(r"(.+):(\d{1,18}):(\d{1,18})")
_LISTED_FILE = re.compile(r'"?([^\t"]+)"?\t *"?\d[\d.,]*"?')


def detect_wav2vec(manifest: Manifest) -> bool:
    lines = list(islice(filter(None, map(str.strip, manifest.head_text.split("\n"))), 2))
    if len(lines) < 2 or "\t" in lines[0]:
        return False
    listed = _LISTED_FILE.fullmatch(lines[1])
    return listed is not None and (names.names_audio(listed[1]) or ".zip:" in listed[1])


def read_wav2vec(manifest: Manifest) -> Table:
    """The first line is the audio's folder, and each other a path and its number of samples."""
    lines = [(n, line.strip()) for n, line in enumerate(manifest.lines(), 1) if line.strip()]
    if lines and not manifest.options.root:
        manifest = manifest.rooted(manifest.resolve(lines[0][1].strip('"') + "/"))
    return Table(manifest, _listed_files(manifest, lines[1:]))


def _listed_files(manifest: Manifest, lines: list[tuple[int, str]]) -> Iterator[dict[str, Any]]:
    texts = _transcripts(manifest, len(lines))
    for index, (number, line) in enumerate(lines):
        if listed := _LISTED_FILE.fullmatch(line):
            row = {"wav": _source(listed[1].strip()), LINE: number}
            yield row if texts is None else row | {"text": texts[index]}
        else:
            why = f"{shown(line)} is not a path, a tab and a number of samples. Correct the line."
            manifest.reject(number, why)


def _transcripts(manifest: Manifest, count: int) -> list[str] | None:
    stem = manifest.name.removesuffix(".gz").rpartition(".")[0] or manifest.name
    path = manifest.beside(f"{stem}.wrd", f"{stem}.ltr")
    if path is None:
        return None
    texts = [line.strip() for line in manifest.lines(path)]
    if len(texts) < count or any(texts[count:]):
        raise CorpusError(
            f"{path} has {len(texts)} lines for the {count} files in {manifest.name}. They are "
            "matched by position, so write both again."
        )
    if path.endswith(".ltr"):
        return [text.replace(" ", "").replace("|", " ") for text in texts]
    return texts


def detect_s2t(manifest: Manifest) -> bool:
    header = manifest.once(find_header)
    return header is not None and {"audio", "n_frames"} <= set(header.names)


def read_s2t(manifest: Manifest) -> Table:
    return delimited.read(manifest, _s2t_blocks(manifest))


def _s2t_blocks(manifest: Manifest) -> Iterator[Block]:
    for index, block in enumerate(delimited.blocks(manifest, escaped=True, quotes_are_text=True)):
        # n_frames counts samples or feature frames, of an unstated rate: the audio is measured.
        columns = {name: cells for name, cells in block.columns.items() if name != "n_frames"}
        if "audio" in columns:
            columns["audio"] = [_source(cell.strip()) for cell in columns["audio"]]
            if index == 0:
                _refuse_features(manifest, columns["audio"][0])
        yield Block(block.lines, columns)


def _source(cell: str) -> Source | str:
    """`path:offset:size` is bytes of a zip archive, or samples of an audio file."""
    piece = _SLICE.fullmatch(cell)
    if piece is None:
        return cell
    path, offset, size = piece[1], int(piece[2]), int(piece[3])
    if names.names_audio(path):
        return Source(path, start=offset, stop=offset + size)
    return Source(path, byte_offset=offset, byte_size=size)


def _refuse_features(manifest: Manifest, source: Source | str) -> None:
    if isinstance(source, str):
        is_features = source.endswith(".npy")
    else:
        with manifest.open(manifest.resolve(source.path)) as stream:
            stream.seek(source.byte_offset)
            is_features = stream.read(6) == b"\x93NUMPY"
    if is_features:
        raise CorpusError(
            f"{manifest.path} lists features in .npy files, which are not read. Prepare it with "
            "fairseq's --use-audio-input, and compute features in the model."
        )
