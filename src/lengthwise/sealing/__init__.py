"""Making an existing network exact, without retraining it."""

from lengthwise.sealing.sealed import seal

__all__ = ["seal"]
