"""An utterance gets the same length and the same values in a batch as it gets alone.

Names load on first use, so that importing the package costs nothing.
"""

from typing import TYPE_CHECKING, Any

from lengthwise.lazy import load_export

if TYPE_CHECKING:
    from lengthwise import (
        callbacks,
        compat,
        ctc,
        data,
        errors,
        kaldi,
        losses,
        masks,
        nn,
        pl,
        recipes,
        testing,
    )
    from lengthwise.auditing import audit
    from lengthwise.chunking import chunked
    from lengthwise.compat import Seq2SeqCollater
    from lengthwise.data import Corpus
    from lengthwise.datamodule import SpeechDataModule
    from lengthwise.errors import (
        ConfigError,
        CorpusError,
        ExportError,
        LengthError,
        LengthwiseError,
        MissingExtraError,
        SealError,
    )
    from lengthwise.exporting import export
    from lengthwise.padded import (
        PaddedBatch,
        PaddedData,
        batch_pad_right,
        length_to_mask,
        pad_right_to,
        to_counts,
        to_relative,
    )
    from lengthwise.sealing import seal, seal_, unseal_
    from lengthwise.targets import frame_targets
    from lengthwise.tracking import Chain, WithCounts, WithRelative, length_map

__version__ = "0.1.0"

__all__ = [
    "Chain",
    "ConfigError",
    "Corpus",
    "CorpusError",
    "ExportError",
    "LengthError",
    "LengthwiseError",
    "MissingExtraError",
    "PaddedBatch",
    "PaddedData",
    "SealError",
    "Seq2SeqCollater",
    "SpeechDataModule",
    "WithCounts",
    "WithRelative",
    "audit",
    "batch_pad_right",
    "callbacks",
    "chunked",
    "compat",
    "ctc",
    "data",
    "errors",
    "export",
    "frame_targets",
    "kaldi",
    "length_map",
    "length_to_mask",
    "losses",
    "masks",
    "nn",
    "pad_right_to",
    "pl",
    "recipes",
    "seal",
    "seal_",
    "testing",
    "to_counts",
    "to_relative",
    "unseal_",
]

# The other names in `__all__` are submodules.
_HOMES = {
    "Chain": "tracking",
    "ConfigError": "errors",
    "Corpus": "data",
    "CorpusError": "errors",
    "ExportError": "errors",
    "LengthError": "errors",
    "LengthwiseError": "errors",
    "MissingExtraError": "errors",
    "PaddedBatch": "padded",
    "PaddedData": "padded",
    "SealError": "errors",
    "Seq2SeqCollater": "compat",
    "SpeechDataModule": "datamodule",
    "WithCounts": "tracking",
    "WithRelative": "tracking",
    "audit": "auditing",
    "batch_pad_right": "padded",
    "chunked": "chunking",
    "export": "exporting",
    "frame_targets": "targets",
    "length_map": "tracking",
    "length_to_mask": "padded",
    "pad_right_to": "padded",
    "seal": "sealing",
    "seal_": "sealing",
    "to_counts": "padded",
    "to_relative": "padded",
    "unseal_": "sealing",
}


def __getattr__(name: str) -> Any:
    return load_export(__name__, name, _HOMES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
