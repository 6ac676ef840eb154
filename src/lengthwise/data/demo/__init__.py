"""The embedded corpus: digit strings that espeak-ng speaks in six voices, at four sample rates."""

from pathlib import Path

from lengthwise.errors import ConfigError

__all__ = ["demo_manifest"]

_SPLITS = ("train", "valid", "test")


def demo_manifest(split: str = "train") -> Path:
    """The path of the embedded corpus's manifest for `"train"`, `"valid"` or `"test"`.

    It is a CSV file with the columns ID, duration, wav, spk_id and wrd. Wherever a corpus is
    expected, `"demo:train"`, `"demo:valid"` and `"demo:test"` stand for these paths.

    Args:
        split: Which of the three.

    Returns:
        The path, inside the installed package.

    Raises:
        ConfigError: For any other split.
    """
    if split not in _SPLITS:
        raise ConfigError(
            f"The embedded corpus has no split {split!r}; choose from {', '.join(_SPLITS)}."
        )
    return Path(__file__).with_name(f"{split}.csv")
