import pytest


@pytest.fixture(scope="module")
def ranks(on_two_ranks):
    return on_two_ranks("tests.callbacks.two_ranks")


def test_unequal_batches_neither_hang_nor_change_the_weights(ranks):
    assert [rank["found"] for rank in ranks] == [[["leak", "middle.0.layer"]], []]
    assert ranks[0]["checked"] == ranks[0]["plain"] == ranks[1]["checked"]


def test_sync_batch_norm_is_checked_without_a_collective(ranks):
    assert ranks[0]["sync"] == [[["leak", "2"]], 0]


def test_a_fault_on_one_rank_is_raised_on_all(ranks):
    assert all("leak in middle.0.layer" in rank["error"] for rank in ranks)
