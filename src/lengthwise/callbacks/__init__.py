"""Callbacks for a Lightning `Trainer`. The checks and the monitor suit any `LightningModule`."""

from lengthwise.callbacks.checks import LeakCheck, LengthCheck
from lengthwise.callbacks.padding_monitor import PaddingMonitor
from lengthwise.callbacks.prediction_writer import PredictionWriter
from lengthwise.callbacks.seal import Seal

__all__ = ["LeakCheck", "LengthCheck", "PaddingMonitor", "PredictionWriter", "Seal"]
