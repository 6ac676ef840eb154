"""Exact counts through any module."""

from lengthwise.probing.conventions import WithCounts, WithRelative
from lengthwise.tracking.chain import Chain
from lengthwise.tracking.maps import LengthMap, length_map

__all__ = ["Chain", "LengthMap", "WithCounts", "WithRelative", "length_map"]
