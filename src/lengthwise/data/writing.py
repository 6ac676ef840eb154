"""Forwards to `lengthwise.writing`."""

from lengthwise.writing import replacing

__all__ = ["replacing"]
