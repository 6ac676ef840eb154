"""From corpora and a batch plan to batches. Needs torch, but not Lightning."""

from lengthwise.data.loading.loader import BatchLoader
from lengthwise.data.loading.skipping import Skipped

__all__ = ["BatchLoader", "Skipped"]
