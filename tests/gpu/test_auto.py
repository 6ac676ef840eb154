"""`batch_seconds="auto"` under a real cap on the device's memory."""

import pytest

from tests.datamodule.planted import COSTS
from tests.gpu.capped import train


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("kind", COSTS)
def test_it_comes_close_to_the_cap_and_leaves_no_trace(kind, precision, device, tmp_path):
    result = train(tmp_path, device.type, kind, flags=lambda: {"precision": precision})
    assert 0.85 <= result["share"] <= 1 and result["is_as_written"]


def test_two_ranks_with_different_caps_take_the_lower(on_two_ranks):
    first, second = on_two_ranks("tests.gpu.capped")
    assert first["seconds"] == second["seconds"]
    assert 0.85 <= max(first["share"], second["share"]) <= 1
    assert first["is_as_written"] and second["is_as_written"]
