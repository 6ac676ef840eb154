"""The sizes that a model needs for a corpus of Kaldi features."""

from lengthwise.data.corpus import Corpus
from lengthwise.errors import ConfigError
from lengthwise.kaldi.locations import Archives, Location


def count_classes(corpus: Corpus) -> int | None:
    """The highest label in the corpus's alignments and one, or None if it has none."""
    if "feats_classes" not in corpus.columns:
        return None
    return max(count or 0 for count in corpus.values("feats_classes"))


def feature_size(corpus: Corpus) -> int:
    """The number of values in one frame."""
    if "feats_size" not in corpus.columns:
        first = corpus.take([0])
        return Archives().shape(Location.parse(first.columns["feats"][0]), first.ids[0])[-1]
    sizes = corpus.distinct("feats_size")
    if len(sizes) > 1:
        raise ConfigError(
            f"The corpora have frames of different sizes, {sizes}. Extract their features with one "
            "configuration."
        )
    return int(sizes[0])
