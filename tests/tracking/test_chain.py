import copy
import pickle
import random
from collections import OrderedDict

import pytest
import torch
import torchaudio
import torchaudio.transforms as T
from torch import nn

import lengthwise as lw
from lengthwise import Chain, PaddedData, WithCounts, WithRelative
from lengthwise.errors import LengthError
from tests.tracking.stacks import Apply, main_tensor, random_stack


def padded(counts, *features, **options):
    return PaddedData.from_counts(
        torch.randn(len(counts), max(counts), *features), counts, **options
    )


def counts_alone(module, batch, time_dim):
    return [main_tensor(module(each[None])).shape[time_dim] for each in batch.unpad()]


def test_the_running_example():
    batch = lw.PaddedBatch([{"wav": torch.randn(16000)}, {"wav": torch.randn(9600)}])
    assert torch.equal(batch.wav.lengths, torch.tensor([1.0, 0.6]))
    for fbank in (lw.nn.Fbank(16000, n_mels=40), T.MelSpectrogram(hop_length=160, n_mels=40)):
        features = Chain(fbank)(batch.wav)
        assert features.counts.tolist() == features.mask().sum(1).tolist() == [101, 61]
    assert Chain(T.Resample(16000, 8000))(batch.wav).counts.tolist() == [8000, 4800]


@pytest.mark.parametrize("seed", range(40))
@torch.no_grad()
def test_every_stage_of_a_random_stack_has_the_counts_of_running_alone(seed):
    rng = random.Random(1000 + seed)
    chain = Chain(*random_stack(rng))
    for longest in (48_000, 480_000):
        value = padded([rng.randint(32_000, longest) for _ in range(3)])
        alone = [each[None] for each in value.unpad()]
        for position, stage in enumerate(chain):
            value = chain[position : position + 1](value)
            alone = [stage(each) for each in alone]
            assert value.counts.tolist() == [each.shape[value.time_dim] for each in alone]
            assert torch.equal(torch.round(value.lengths * value.width).long(), value.counts)


def test_clearing_between_stages_makes_padded_convolutions_equal_alone():
    stages = [nn.Conv1d(3, 3, 3, stride=2, padding=1) for _ in range(3)]
    batch = PaddedData.from_counts(torch.randn(2, 3, 50), [50, 33], time_dim=2)
    batch.data[1, :, 33:] = torch.nan
    output = Chain(*stages)(batch)
    torch.testing.assert_close(output.unpad()[1], nn.Sequential(*stages)(batch.unpad()[1]))
    assert not output.data[1, :, 5:].any()
    output.data.sum().backward()
    assert stages[0].weight.grad.isfinite().all()


def test_it_is_a_sequential_with_the_same_keys():
    layers = OrderedDict(a=nn.Linear(4, 4), b=nn.ReLU(), c=nn.LSTM(4, 4, batch_first=True))
    plain = nn.Sequential(*layers.values())
    assert list(Chain(layers).state_dict()) == list(nn.Sequential(layers).state_dict())
    chain = Chain(WithCounts(Halving()), torch.relu, layers["c"])
    assert list(chain.state_dict()) == ["0.weight", *list(plain.state_dict())[2:]]

    chain.insert(0, nn.Linear(4, 4))
    chain.append(lambda x: x[:, 1:])
    del chain[2]
    chain[0] = nn.Identity()
    assert chain(padded([10, 7], 4)).counts.tolist() == [4, 3]
    assert chain[1:2](padded([10, 7], 4)).counts.tolist() == [5, 4]


def test_what_with_counts_said_outlasts_torchs_rewriting():
    chain = nn.SyncBatchNorm.convert_sync_batchnorm(Chain(WithCounts(Halving()), torch.relu))
    chain[0] = torch.compile(chain[0], backend="eager")
    assert (chain + nn.Sequential(nn.Tanh()))(padded([10, 7], 4)).counts.tolist() == [5, 4]


def test_probing_under_autocast_costs_no_gradient():
    linear, batch = nn.Linear(3, 3), padded([9, 4], 3)
    with torch.autocast("cpu", torch.bfloat16):
        lw.length_map(linear, batch.data)
        Chain(linear)(batch).data.sum().backward()
    assert linear.weight.grad.any()


def test_a_stage_that_asks_is_told_of_no_process_group_in_probes(tmp_path):
    calls = []

    def averaged(x):
        if torch.distributed.is_initialized():
            calls.append(x.shape)
        return x

    torch.distributed.init_process_group(
        "gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1
    )
    try:
        Chain(averaged)(padded([9, 4]))
    finally:
        torch.distributed.destroy_process_group()
    assert calls == [(2, 9)]


def test_copies_work_after_use_and_have_weights_of_their_own():
    chain, batch = (
        Chain(T.Resample(2, 1), T.Spectrogram(32), nn.LazyConv1d(2, 3)),
        padded([900, 500]),
    )
    expected = chain(batch)
    for twin in (copy.deepcopy(chain), pickle.loads(pickle.dumps(chain))):
        torch.testing.assert_close(tuple(twin(batch)), tuple(expected))
        nn.init.zeros_(twin[2].weight)
        assert not torch.equal(twin(batch).data, chain(batch).data)


def test_after_pooling_it_carries_a_plain_tensor():
    for pool in (lambda x: x.sum(1), lambda x: x.sum(1, keepdim=True)):
        batch = padded([9, 4], 3)
        output = Chain(pool, nn.Identity())(batch)
        torch.testing.assert_close(output[1].flatten(), batch.unpad()[1].sum(0))


def test_the_batch_may_leave_the_first_axis_for_a_while():
    swap, batch = Apply(lambda x: x.transpose(0, 1)), padded([9, 4], 3)
    output = Chain(swap, nn.GRU(3, 5), lambda x: x[::2], swap)(batch)
    assert (output.data.shape, output.counts.tolist()) == ((2, 5, 5), [5, 2])
    with pytest.raises(LengthError, match="ends with the batch on axis 1"):
        Chain(swap)(batch)
    with pytest.raises(LengthError, match=r"Stage 0 \(GRU\) has batch_first=False"):
        Chain(nn.GRU(3, 5))(batch)


@pytest.mark.parametrize("counts", [[1000, 399, 2000], [300, 399, 300]])
def test_a_short_utterance_is_named_with_the_stage_and_the_minimum(counts):
    chain = Chain(lambda x: x[:, None], nn.Conv1d(1, 1, 400))
    with pytest.raises(LengthError, match=r"Stage 1 \(Conv1d\) needs at least 400.*1 \('b'\)"):
        chain(padded(counts, ids=["a", "b", "c"]))


def test_a_stages_own_error_comes_through():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        Chain(nn.Linear(5, 2))(padded([9, 4], 3))
    with pytest.raises(LengthError, match="Chain takes a PaddedData, but got Tensor"):
        Chain(nn.ReLU())(torch.ones(2, 3))


def test_empty_transcripts_pass_a_stage_that_keeps_lengths():
    chain = Chain(nn.Embedding(5, 3))
    for counts in ([0, 0], [2, 0]):
        tokens = PaddedData.from_counts(torch.ones(2, max(counts)).long(), counts)
        assert chain(tokens).counts.tolist() == counts


class Halving(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x, lengths):
        self.given = lengths
        return x[:, ::2] * self.weight, (
            lengths if lengths.is_floating_point() else (lengths + 1) // 2
        )


def test_it_asks_which_kind_of_lengths_a_stage_takes():
    stage, batch = Halving(), padded([10, 5], 2)
    with pytest.raises(LengthError, match="Halving takes `lengths`.*WithRelative.*WithCounts"):
        Chain(stage)
    assert Chain(WithCounts(stage))(batch).counts.tolist() == [5, 3]
    assert stage.given.tolist() == [10, 5]
    # The relative lengths that it hands back are stale, and would round to 2.
    assert Chain(WithRelative(stage))(batch).counts.tolist() == [5, 3]
    assert stage.given.tolist() == [1.0, 0.5]


def test_a_setting_named_like_lengths_is_not_taken_for_them():
    chain = Chain(
        T.Spectrogram(32, power=None), T.InverseSpectrogram(32), lambda x, hop_length=2: x
    )
    assert chain(padded([160, 100])).counts.tolist() == [160, 96]


def test_torchaudios_modules_get_counts_and_torchs_get_a_mask():
    batch = padded([30, 17], 8)
    conformer = torchaudio.models.Conformer(8, 2, 8, 1, 1).eval()
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    short = batch.unpad()[1][None]
    torch.testing.assert_close(
        Chain(conformer)(batch).unpad()[1], conformer(short, torch.tensor([17]))[0][0]
    )
    torch.testing.assert_close(Chain(layer)(batch).unpad()[1], layer(short)[0])


def test_speechbrains_front_ends_and_relative_lengths():
    pytest.importorskip("speechbrain")
    from speechbrain.lobes.features import Fbank
    from speechbrain.lobes.models.convolution import ConvolutionFrontEnd
    from speechbrain.nnet.pooling import StatisticsPooling

    cnn = ConvolutionFrontEnd((2, 50, 40), 2, 1, out_channels=(4, 4), strides=(2, 2)).eval()
    batch = padded([16000, 9600, 7777, 4001])
    output = Chain(Fbank(n_mels=40), cnn)(batch)
    assert output.counts.tolist() == counts_alone(nn.Sequential(Fbank(n_mels=40), cnn), batch, 1)
    features = padded([30, 11], 3)
    means = Chain(StatisticsPooling(return_std=False))(features)
    torch.testing.assert_close(means[1, 0], features.unpad()[1].mean(0), atol=1e-3, rtol=0)


def test_a_random_rate_is_refused_unless_the_stage_returns_counts():
    batch = padded([1600, 800])
    output = Chain(T.SpeedPerturbation(16000, [0.5, 2.0]))(batch)
    assert output.counts.tolist() in ([3200, 1600], [800, 400])
    with pytest.raises(LengthError, match="Stage 0 .* depends on chance"):
        Chain(lambda x: x[:, :: random.choice([1, 2])])(batch)


class Moody(nn.Module):
    stride = 2

    def forward(self, x):
        return x[:, :: self.stride] if self.training else x


def test_it_follows_a_stage_that_changes_its_ways():
    chain, batch = Chain(Moody()), padded([12, 7])
    assert chain(batch).counts.tolist() == [6, 4]
    assert chain.eval()(batch).counts.tolist() == [12, 7]
    chain.train()[0].stride = 3
    assert chain(batch).counts.tolist() == [4, 3]


def test_the_first_batch_draws_what_a_plain_sequential_draws():
    stages = [nn.Conv1d(3, 3, 3), nn.BatchNorm1d(3), nn.Dropout()]
    plain, data = copy.deepcopy(nn.Sequential(*stages)), torch.randn(2, 3, 20)
    torch.manual_seed(1)
    expected = plain(data), torch.rand(1)
    torch.manual_seed(1)
    found = Chain(*stages)(PaddedData(data, [1.0, 1.0], time_dim=2)).data, torch.rand(1)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    torch.testing.assert_close(stages[1].state_dict(), plain[1].state_dict(), rtol=0, atol=0)


def test_after_one_eager_batch_it_compiles_whole_once_and_still_checks():
    from torch._dynamo.testing import CompileCounterWithBackend

    chain = Chain(lambda x: x[:, None], nn.Conv1d(1, 4, 40, 16), nn.ReLU(), Chain(nn.MaxPool1d(2)))
    chain(padded([1000, 700]))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(chain, fullgraph=True, backend=counter)
    for short, ids in ((700, "ab"), (333, "cd"), (1000, "ef")):
        batch = padded([1000, short], ids=list(ids))
        found, expected = compiled(batch), chain(batch)
        torch.testing.assert_close(tuple(found), tuple(expected))
        assert found.ids == list(ids)
    assert counter.frame_count == 1
    with pytest.raises(LengthError, match="needs at least 40 steps, but got 39 for utterance 1"):
        compiled(padded([1000, 39], ids=["g", "h"]))
    wider = padded([3000, 1234], ids=["i", "j"])
    assert compiled(wider).counts.tolist() == chain(wider).counts.tolist()


def test_it_never_reads_from_the_device():
    # Tensors on the meta device have no values, so any wait for one would raise.
    chain = Chain(lambda x: x[:, None], nn.Conv1d(1, 4, 40, 16), nn.MaxPool1d(2)).to("meta")
    assert chain(padded([1000, 700]).to("meta")).host_counts.tolist() == [30, 21]


def test_compiled_before_its_first_batch_it_is_one_graph_from_the_second_on():
    torch.compiler.reset()
    graphs = []
    chain = Chain(lambda x: x[:, None], nn.Conv1d(1, 4, 40, 16), Chain(nn.MaxPool1d(2)))
    compiled = torch.compile(chain, backend=lambda graph, _: graphs.append(graph.code) or graph)
    for _ in range(3):
        assert compiled(padded([1000, 700])).counts.tolist() == [30, 21]
    assert len(graphs) == 1 and "conv1d" in graphs[0] and "max_pool1d" in graphs[0]
