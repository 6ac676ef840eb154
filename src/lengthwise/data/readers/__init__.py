"""One small reader for each corpus format, and what they share."""

from lengthwise.data.readers.lhotse import without_companions
from lengthwise.data.readers.registry import register_reader

__all__ = ["register_reader", "without_companions"]
