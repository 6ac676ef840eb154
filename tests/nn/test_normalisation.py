import math

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import lengthwise as lw
from lengthwise import nn
from tests.nn.cases import assert_close, pad

RANK_COUNTS = [[9, 4, 1], [30]]


def utterances(counts, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(count, 4, generator=generator) * 3 + 10 * seed for count in counts]


def as_filler(padded):
    batch = lw.PaddedBatch([{"x": each} for each in padded.unpad()])
    batch.is_filler = True
    return batch.x


def test_utterance_norm_standardises_each_feature():
    alone = utterances([40, 7], seed=5)
    for variance in (True, False):
        for found, x in zip(
            nn.UtteranceNorm(variance=variance)(pad(alone)).unpad(), alone, strict=True
        ):
            scale = x.double().std(0, correction=0) if variance else 1
            assert_close(found, (x - x.double().mean(0)) / scale)


@pytest.mark.parametrize("layer", [nn.UtteranceNorm(), nn.InstanceNorm(4), nn.GroupNorm(2, 4)])
def test_silence_a_constant_and_one_frame_give_zeros(layer):
    batch = pad([torch.zeros(50, 4), torch.full((997, 4), -53.2345), torch.full((1, 4), 7.0)])
    batch.data.requires_grad_()
    out = layer(batch).data
    out.backward(torch.randn_like(out))
    assert out.abs().max() < 1e-6
    assert batch.data.grad.isfinite().all()


@pytest.mark.parametrize("momentum", [0.3, None])
def test_batch_norm_equals_torchs_on_the_real_frames(momentum):
    ours, theirs = nn.BatchNorm(4, momentum=momentum), torch.nn.BatchNorm1d(4, momentum=momentum)
    for seed, training in enumerate([True, True, False]):
        alone = utterances([9, 4], seed)
        found = ours.train(training)(pad(alone))
        assert_close(torch.cat(found.unpad()), theirs.train(training)(torch.cat(alone)))
    torch.testing.assert_close(ours.norm.state_dict(), theirs.state_dict())


def test_global_norm_learns_the_corpus_however_it_is_batched():
    corpus, norm = [*utterances([9, 4, 1]), *utterances([30, 2], seed=1)], nn.GlobalNorm(4)
    for part in (corpus[:3], corpus[3:4], corpus[4:]):
        norm(pad(part))
    joined = torch.cat(corpus)
    expected = (joined - joined.mean(0)) / joined.std(0, correction=0)
    assert_close(torch.cat(norm.eval()(pad(corpus)).unpad()), expected)
    assert norm.frames == 46


def test_global_norm_stops_learning_after_max_frames():
    norm, first = nn.GlobalNorm(4, max_frames=10, variance=False), utterances([9, 4])
    norm(pad(first))
    later = utterances([5], seed=3)
    assert_close(norm(pad(later)).data[0], later[0] - torch.cat(first).mean(0))


def test_global_norm_keeps_given_statistics():
    norm = nn.GlobalNorm(2, mean=[1.0, 2.0], std=[2.0, 4.0])
    assert_close(norm(pad([torch.tensor([[3.0, -2.0]])])).data, torch.tensor([[[1.0, -1.0]]]))


def test_global_norm_survives_a_batch_with_nan_in_real_frames():
    norm, good = nn.GlobalNorm(4), utterances([9])
    norm(pad(good))
    assert norm(pad([torch.full((3, 4), math.nan)])).data.isnan().all()
    assert_close(norm.running_mean, good[0].mean(0))
    assert norm.frames == 9


@pytest.mark.parametrize("kind", [nn.GlobalNorm, nn.BatchNorm])
def test_a_filler_batch_moves_no_statistic(kind):
    layer = kind(4)
    assert layer(as_filler(pad(utterances([9, 4], seed=2)))).data.isfinite().all()
    torch.testing.assert_close(layer.state_dict(), kind(4).state_dict())


def network():
    torch.manual_seed(0)
    conformer = nn.Conformer(4, num_layers=1, num_heads=1, conv_norm="batch", dropout=0.0)
    return torch.nn.Sequential(nn.GlobalNorm(4), conformer, nn.BatchNorm(4))


def two_steps(model, first, second):
    """Gradients after the first batch, and the state after the second."""
    model(first).data.sin().sum().backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model(second).data.sum().backward()
    return gradients, list(model.buffers())


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    first, second = pad(utterances(RANK_COUNTS[rank], rank)), pad(utterances([6, 2], 2 + rank))
    second = as_filler(second) if rank else second
    # DistributedDataParallel refuses SyncBatchNorm on a CPU, so that model runs bare.
    synced = torch.nn.SyncBatchNorm.convert_sync_batchnorm(network())
    wrapped = DistributedDataParallel(network())
    torch.save([two_steps(model, first, second) for model in (synced, wrapped)], folder / f"{rank}")
    dist.destroy_process_group()


def test_two_ranks_with_unequal_batches_equal_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    joined = pad([*utterances(RANK_COUNTS[0], 0), *utterances(RANK_COUNTS[1], 1)])
    gradients, buffers = two_steps(network(), joined, pad(utterances([6, 2], 2)))
    ranks = [torch.load(tmp_path / f"{rank}") for rank in range(2)]
    assert_close(sum(synced[0] for synced, _ in ranks), gradients)
    for synced, wrapped in ranks:
        torch.testing.assert_close(synced[1], buffers)
        # Without the conversion GlobalNorm still sees every rank, and BatchNorm only its own.
        torch.testing.assert_close(wrapped[1][:3], buffers[:3])
        assert not torch.allclose(wrapped[1][-2], buffers[-2], atol=1e-4)
