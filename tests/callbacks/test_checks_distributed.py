import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.callbacks.two_ranks", str(folder)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


def test_unequal_batches_neither_hang_nor_change_the_weights(ranks):
    assert [rank["found"] for rank in ranks] == [[["leak", "middle.0.layer"]], []]
    assert ranks[0]["checked"] == ranks[0]["plain"] == ranks[1]["checked"]


def test_sync_batch_norm_is_checked_without_a_collective(ranks):
    assert ranks[0]["sync"] == [[["leak", "2"]], 0]


def test_a_fault_on_one_rank_is_raised_on_all(ranks):
    assert all("leak in middle.0.layer" in rank["error"] for rank in ranks)
