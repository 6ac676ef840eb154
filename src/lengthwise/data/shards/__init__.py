"""A corpus as WebDataset tars with an index, for disks and URLs that favour long reads."""

from lengthwise.data.shards.packing import PackResult, pack

__all__ = ["PackResult", "pack"]
