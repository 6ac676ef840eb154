"""Tests for an accelerator. LENGTHWISE_TEST_DEVICE=cpu runs those that need no CUDA anywhere."""

import os

import pytest
import torch


@pytest.fixture(autouse=True)
def device():
    name = os.environ.get("LENGTHWISE_TEST_DEVICE", "cuda")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return torch.device(name)


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("needs a CUDA device")
    return device


@pytest.fixture
def full_precision():
    """By default cuDNN rounds to TF32, and then a batch and an utterance differ by 1e-3."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def tf32():
    """What Lightning advises on every recent GPU."""
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")
