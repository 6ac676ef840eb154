"""How copies to an accelerator are asked for. No device is needed to see the request."""

import re
from pathlib import Path

import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from torch.overrides import TorchFunctionMode

import lengthwise as lw


class Copies(TorchFunctionMode):
    """Notes the type and `non_blocking` of each copy to an accelerator, and makes none."""

    def __init__(self, is_pinned):
        super().__init__()
        self.is_pinned, self.asked = is_pinned, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.is_pinned:
            return self.is_pinned
        if function is torch.Tensor.to and len(args) > 3 and args[1] is not None:
            self.asked.append((args[2] or args[0].dtype, args[3]))
            return args[0]
        return function(*args, **(kwargs or {}))


def batch():
    return lw.PaddedBatch([{"wav": torch.ones(count), "seconds": count / 8} for count in (4, 2)])


@pytest.mark.parametrize("is_pinned", [False, True])
def test_lightning_sends_a_pinned_batch_to_cuda_without_waiting(is_pinned):
    moved = batch()
    with Copies(is_pinned) as copies:
        move_data_to_device(moved, torch.device("cuda", 0))
    assert copies.asked == [(torch.float32, is_pinned), (torch.float64, is_pinned)]


def test_copies_to_mps_wait_and_hold_no_float64():
    moved = batch()
    with Copies(True) as copies:
        moved.to("mps", non_blocking=True)
    assert copies.asked == [(torch.float32, False)] * 2


def test_nothing_is_copied_without_waiting_whatever_the_device():
    sources = Path(lw.__file__).parent.rglob("*.py")
    assert not [p.name for p in sources if re.search("non_blocking=True", p.read_text("utf-8"))]
