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
    packed,
    parquet,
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


# In the order in which they are tried: the more particular first.
BUILT_IN = {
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
_OTHER_NAMES = {
    "tsv": "csv",
    "speechbrain_csv": "csv",
    "speechbrain_json": "json",
    "jsonl": "json",
    "nemo": "json",
    "hf_parquet": "parquet",
    "lhotse_cuts": "lhotse",
}
_registered: dict[str, Format] = {}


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
    """
    if name in BUILT_IN or name in _OTHER_NAMES:
        raise ConfigError(f"{name!r} is a built-in format. Give your reader another name.")
    _registered[name] = Format(lambda m: detect is not None and detect(m.path), _adapted(reader))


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


def own_format(manifest: Manifest) -> tuple[str, Format] | None:
    """The user's reader for this manifest, if there is one."""
    wanted = manifest.options.format
    if wanted is None:
        return next((item for item in _registered.items() if item[1].detect(manifest)), None)
    if callable(wanted):
        return getattr(wanted, "__name__", "custom"), Format(bool, _adapted(wanted))
    if wanted in _registered:
        return wanted, _registered[wanted]
    if "." not in wanted and ":" not in wanted:
        return None
    try:
        reader = pkgutil.resolve_name(wanted)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"The reader {wanted!r} does not import ({error}). Name it as package.module.function, "
            "in a package that is installed or on PYTHONPATH."
        ) from error
    return wanted, Format(bool, _adapted(reader))


def find_format(manifest: Manifest) -> tuple[str, Reader]:
    """The format that the options name, or else the first that recognises the content."""
    if own := own_format(manifest):
        return own[0], own[1].read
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
    return next((name, each.read) for name, each in BUILT_IN.items() if each.detect(manifest))
