"""Losses that padding never reaches.

The functions take tensors and relative lengths, with SpeechBrain's signatures. The modules take
logits and targets as `PaddedData`.
"""

from lengthwise.losses.attention import AttentionLoss, kldiv_loss, nll_loss
from lengthwise.losses.ctc import CTCLoss, ctc_loss
from lengthwise.losses.joint import JointLoss
from lengthwise.losses.regression import L1Loss, MSELoss, SISNRLoss, l1_loss, mse_loss
from lengthwise.losses.transducer import TransducerLoss, transducer_loss

__all__ = [
    "AttentionLoss",
    "CTCLoss",
    "JointLoss",
    "L1Loss",
    "MSELoss",
    "SISNRLoss",
    "TransducerLoss",
    "ctc_loss",
    "kldiv_loss",
    "l1_loss",
    "mse_loss",
    "nll_loss",
    "transducer_loss",
]
