import copy
import pickle

import pytest
import torch

from lengthwise import PaddedData
from lengthwise.errors import LengthError


def test_both_constructors_describe_the_same_batch():
    data = torch.randn(2, 16000)
    for padded in (PaddedData(data, [1.0, 0.6]), PaddedData.from_counts(data, [16000, 9600])):
        values, lengths = padded
        assert values is data is padded[0]
        assert torch.equal(lengths, torch.tensor([1.0, 0.6]))
        assert padded.counts.tolist() == padded.mask().sum(1).tolist() == [16000, 9600]
        assert torch.equal(padded.unpad()[1], data[1, :9600])


def test_time_may_be_any_later_axis():
    padded = PaddedData.from_counts(torch.randn(2, 3, 10), [10, 4], time_dim=-1)
    assert padded.time_dim == 2
    assert padded.mask().shape == (2, 10)
    assert padded.mask(broadcast=True).shape == (2, 1, 10)
    assert [each.shape for each in padded.unpad()] == [(3, 10), (3, 4)]


def test_clearing_removes_nan_and_leaves_the_original():
    data = torch.tensor([[1.0, 2.0], [3.0, float("nan")]])
    assert PaddedData.from_counts(data, [2, 1]).cleared(-1).data.tolist() == [[1, 2], [3, -1]]
    assert data[1, 1].isnan()


def test_an_hour_of_audio_keeps_its_count_to_the_sample():
    hour = 3600 * 16000
    padded = PaddedData.from_counts(torch.zeros(1).expand(2, hour), [hour, hour - 1])
    assert PaddedData(*padded).counts.tolist() == [hour, hour - 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.long])
def test_no_cast_reaches_lengths_or_token_ids(dtype):
    wav = PaddedData.from_counts(torch.zeros(2, 160000), [160000, 100001]).to(dtype)
    assert wav.data.dtype == (dtype if dtype.is_floating_point else torch.float32)
    assert torch.round(wav.lengths * 160000).tolist() == [160000, 100001]
    assert PaddedData(torch.tensor([[2049]]), [1.0]).to(dtype).data.item() == 2049


def test_host_counts_stay_behind_when_the_data_moves():
    padded = PaddedData(torch.zeros(2, 10), [1.0, 0.5]).to("meta")
    assert padded.counts.is_meta and padded.lengths.is_meta and padded.mask().is_meta
    assert padded.host_counts.tolist() == [10, 5]


def test_ids_travel_and_counts_are_not_shared_with_the_caller():
    counts = torch.tensor([10, 5])
    padded = PaddedData.from_counts(torch.zeros(2, 10), counts, ids=["a", "b"])
    counts //= 2
    for twin in (
        padded.with_data(torch.ones(2, 10, 3)),
        padded.to(torch.float64),
        copy.deepcopy(padded),
        pickle.loads(pickle.dumps(padded)),
    ):
        assert (twin.ids, twin.counts.tolist()) == (["a", "b"], [10, 5])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: PaddedData(x, [10, 5]), "Expected relative lengths.*from_counts"),
        (lambda x: PaddedData.from_counts(x, [1.0, 0.5]), r"Expected counts.*PaddedData\(data"),
        (lambda x: PaddedData(x, [1.0]), "relative lengths for 2 utterances"),
        (lambda x: PaddedData.from_counts(x, [1, 2, 3]), "counts for 2 utterances"),
        (lambda x: PaddedData(x, [1.0, 1.0], time_dim=0), "axis 0 is the batch"),
        (lambda x: PaddedData(x, [1.0, 1.0], ids=["a"]), "Expected 2 ids"),
        (lambda x: PaddedData(x.numpy(), [1.0, 1.0]), "holds a tensor"),
        (lambda x: PaddedData(x, [1.0, 1.0]).with_data(x[:, ::2]), "from 10 to 5 steps"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(LengthError, match=message):
        build(torch.zeros(2, 10))
