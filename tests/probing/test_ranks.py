import pytest


@pytest.fixture(scope="module")
def ranks(on_two_ranks):
    return on_two_ranks("tests.probing.two_ranks")


def test_no_collective_escapes_a_probe_and_torch_distributed_is_left_as_it_was(ranks):
    assert ranks[0]["alone"][:3] == [["2"], 0, True]


def test_a_chain_uses_one_collective_a_batch_and_gets_the_sum_of_both_ranks(ranks):
    for rank, widest in zip(ranks, ([20, 21, 45_000], [20, 1521, 25]), strict=True):
        assert rank["chain"]["outputs"] == [[[count, 9], [1.0 + 2.0]] for count in widest]
        assert rank["chain"]["collectives"] == 3
        assert rank["chain"]["heard"] == ["from rank 0"]


def test_a_layer_with_collectives_is_not_run_alone(ranks):
    assert "layer '1' (Net)" in ranks[0]["alone"][3]
    assert "communicates with other ranks" in ranks[0]["alone"][3]


@pytest.mark.parametrize("kind", ["fully_shard", "wrapper"])
def test_sharded_blocks_are_exact_though_the_ranks_probe_at_different_times(ranks, kind):
    assert all(rank[kind] < 1e-5 for rank in ranks)


def test_a_layer_with_sharded_weights_is_not_run_alone(ranks):
    assert all("its weights are sharded" in rank["refusal"] for rank in ranks)


def test_a_model_that_was_sealed_in_place_trains_under_ddp_as_alone(ranks):
    assert max(each["ddp"] for each in ranks) < 1e-4
