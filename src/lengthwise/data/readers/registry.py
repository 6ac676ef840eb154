"""Which reader a file or folder gets."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from lengthwise.data.io.remote import is_url
from lengthwise.data.readers import (
    common_voice,
    delimited,
    fairseq,
    folder,
    huggingface,
    json_rows,
    kaldi,
    lhotse,
    librispeech,
    nemo_tarred,
    packed,
    parquet,
    saved_dataset,
    segments,
    shar,
    webdataset,
)
from lengthwise.data.readers.manifest import Items, Manifest, Table
from lengthwise.errors import ConfigError, CorpusError

Reader = Callable[[Manifest], Items | Table]
UserReader = Callable[..., Iterable[Mapping[str, Any]]]


class Format(NamedTuple):
    detect: Callable[[Manifest], bool]
    read: Reader


_FORMATS = {
    "packed": Format(packed.detect, packed.read),
    "kaldi": Format(kaldi.detect, kaldi.read),
    "lhotse_shar": Format(shar.detect, shar.read),
    "hf_audiofolder": Format(huggingface.detect, huggingface.read),
    "librispeech": Format(librispeech.detect, librispeech.read),
    "parquet": Format(parquet.detect, parquet.read),
    "webdataset": Format(webdataset.detect, webdataset.read),
    "folder": Format(folder.detect, folder.read),
    "lhotse": Format(lhotse.detect, lhotse.read),
    "json": Format(json_rows.detect, json_rows.read),
    "fairseq_wav2vec": Format(fairseq.detect_wav2vec, fairseq.read_wav2vec),
    "fairseq_s2t": Format(fairseq.detect_s2t, fairseq.read_s2t),
    "common_voice": Format(common_voice.detect, common_voice.read),
    "csv": Format(lambda manifest: True, delimited.read),
}
# Users may have registered readers of their own under these names, and those come first.
_USERS_FIRST = {
    "hf_saved": Format(saved_dataset.detect, saved_dataset.read),
    "nemo_tarred": Format(nemo_tarred.detect, nemo_tarred.read),
    "transcripts": Format(folder.detect_tables, folder.read_with_tables),
    **{name: Format(kind.detect, kind.read) for name, kind in segments.KINDS.items()},
}
BUILT_IN = _FORMATS | _USERS_FIRST
# The order in which formats are tried: the more particular first, and text after all else.
_IN_FOLDERS = (
    *("packed", "kaldi", "lhotse_shar", "hf_saved", "hf_audiofolder", "librispeech", "parquet"),
    *("nemo_tarred", "webdataset", *segments.KINDS, "transcripts", "folder"),
)
_IN_FILES = (
    *("packed", "kaldi", "lhotse_shar", "hf_saved", "librispeech", "parquet", "webdataset"),
    *("folder", "lhotse", "nemo_tarred", *segments.KINDS, "json"),
    *("fairseq_wav2vec", "fairseq_s2t", "common_voice", "csv"),
)
_OTHER_NAMES = {
    "tsv": "csv",
    "speechbrain_csv": "csv",
    "speechbrain_json": "json",
    "jsonl": "json",
    "nemo": "json",
    "hf_parquet": "parquet",
    "lhotse_cuts": "lhotse",
}
_registered: dict[str, tuple[UserReader, Callable[[str], bool] | None]] = {}


def register_reader(
    name: str, reader: UserReader, *, detect: Callable[[str], bool] | None = None
) -> None:
    """Make `format=name` stand for a reader of your own.

    Args:
        name: The format's name. Registering it again replaces the reader.
        reader: Takes the corpus's absolute path or URL and yields a dict for each utterance, as
            for `Corpus.from_rows`. Options that lengthwise does not know reach it as keywords.
        detect: Takes the path and says whether it is in this format. It is asked before the
            built-in formats. Without it the format must be named.

    Raises:
        ConfigError: If `name` is that of a built-in format.
    """
    if name in _FORMATS or name in _OTHER_NAMES:
        raise ConfigError(f"{name!r} is a built-in format. Give your reader another name.")
    _registered[name] = reader, detect


def _adapted(reader: UserReader) -> Callable[[Manifest], Iterable[Mapping[str, Any]]]:
    def read(manifest: Manifest) -> Iterable[Mapping[str, Any]]:
        # Nothing tells which files it opens, or when its code changes.
        manifest.files.traceable = False
        try:
            inspect.signature(reader).bind(manifest.path, **manifest.options.extra)
        except TypeError as error:
            raise ConfigError(
                f"The reader {reader!r} cannot be called with a path and the options "
                f"{list(manifest.options.extra)}: {error}."
            ) from error
        return reader(manifest.path, **manifest.options.extra)

    return read


def own_reader(wanted: Any, path: str) -> tuple[str, UserReader] | None:
    """The user's reader for this path and value of `format`, if there is one, and its name."""
    if wanted is None:
        known = _registered.items()
        return next(((name, read) for name, (read, sees) in known if sees and sees(path)), None)
    if callable(wanted):
        return getattr(wanted, "__name__", "custom"), wanted
    if not isinstance(wanted, str):
        return None
    if wanted in _registered:
        return wanted, _registered[wanted][0]
    if "." not in wanted and ":" not in wanted:
        return None
    try:
        reader = pkgutil.resolve_name(wanted)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"The reader {wanted!r} does not import ({error}). Name it as package.module.function, "
            "in a package that is installed or on PYTHONPATH."
        ) from error
    return wanted, reader


def find_format(manifest: Manifest) -> tuple[str, Reader]:
    """The format that the options name, or else the first that recognises the content."""
    if own := own_reader(manifest.options.format, manifest.path):
        return own[0], _adapted(own[1])
    manifest.options.refuse_extra()
    if manifest.options.format is not None:
        name = str(manifest.options.format).lower()
        if name == "speechbrain":
            name = "json" if json_rows.detect(manifest) else "csv"
        name = _OTHER_NAMES.get(name, name)
        if name not in BUILT_IN:
            raise ConfigError(
                f"There is no corpus format {name!r}. Choose from "
                f"{', '.join([*BUILT_IN, *_registered])}, or give your reader's import path."
            )
        return name, BUILT_IN[name].read
    if not is_url(manifest.path) and not manifest.files.exists(manifest.path):
        raise CorpusError(f"The corpus {manifest.path} does not exist. Check the path.")
    tried = _IN_FOLDERS if manifest.is_folder else _IN_FILES
    name = next(name for name in tried if BUILT_IN[name].detect(manifest))
    return name, BUILT_IN[name].read
