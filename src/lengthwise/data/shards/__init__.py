"""A corpus as WebDataset tars with an index, for disks and URLs that favour long reads."""

from typing import TYPE_CHECKING, Any

from lengthwise.data.shards.index import is_packed, read_packed

if TYPE_CHECKING:
    from lengthwise.data.shards.packing import PackResult, pack

__all__ = ["PackResult", "is_packed", "pack", "read_packed"]


def __getattr__(name: str) -> Any:
    # Packing needs the corpus table, whose readers import this package.
    if name not in ("PackResult", "pack"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lengthwise.data.shards import packing

    return getattr(packing, name)
