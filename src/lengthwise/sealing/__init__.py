"""Making an existing network exact, without retraining it."""

from lengthwise.sealing.in_place import seal_, unseal_
from lengthwise.sealing.sealed import seal

__all__ = ["seal", "seal_", "unseal_"]
