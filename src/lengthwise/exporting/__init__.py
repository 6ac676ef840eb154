"""Writing a model as a file that runs, exactly, where this package is not installed."""

from lengthwise.exporting.entry import export

__all__ = ["export"]
