"""A Kaldi data directory with feats.scp as a corpus. Imports no torch."""

from lengthwise.data.features.directory import feature_rows
from lengthwise.data.features.reader import FeatureReader, count_classes, feature_size

__all__ = ["FeatureReader", "count_classes", "feature_rows", "feature_size"]
