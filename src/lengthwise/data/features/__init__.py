"""A Kaldi data directory with feats.scp as a corpus. Imports no torch."""

from lengthwise.data.features.directory import feature_rows
from lengthwise.data.features.reader import FeatureReader

__all__ = ["FeatureReader", "feature_rows"]
