"""Probing on two real ranks. Each writes what it saw into a folder."""

import copy
import json
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import lengthwise as lw
from tests.auditing import zoo
from tests.sealing.test_sealed import alone


def talkative(x):
    """It never asks whether there is a process group."""
    total, gathered, objects = torch.ones(1), torch.empty(2), [None, None]
    dist.all_reduce(total)
    dist.all_gather([*gathered.split(1)], total)
    dist.all_gather_object(objects, "word")
    dist.broadcast(total, 0)
    dist.barrier()
    dist.group.WORLD.allreduce([total]).wait()
    total = functional.all_reduce(total, "sum", dist.group.WORLD)
    gathered = gathered + functional.all_gather_tensor(total, 0, dist.group.WORLD)
    return x * gathered.sum().sign()


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def refusal(module):
    try:
        lw.seal(module.eval())(zoo.batch())
    except lw.errors.SealError as error:
        return str(error)


def on_one_rank():
    """A collective that escaped would find no partner."""
    module, before = zoo.between(zoo.op(talkative), nn.Softmax(1)), collectives()
    asks = dist.is_initialized
    found = [each.stage for each in lw.audit(module, zoo.batch()).findings]
    lw.length_map(module, zoo.batch().data)
    lw.seal(module, zoo.batch())
    cause = refusal(zoo.between(zoo.op(lambda x: talkative(x) / x.shape[1])))
    return found, collectives() - before, dist.is_initialized is asks, cause


def chain_with_a_collective(rank):
    """The ranks meet new widths at different steps, so one probes while the other does not."""

    def plus_the_sum_over_ranks(x):
        total = torch.tensor(rank + 1.0)
        dist.all_reduce(total)
        return x[:, ::2] + total

    chain, before, outputs = lw.Chain(plus_the_sum_over_ranks), collectives(), []
    for width in (40, 41 + 3000 * rank, 90_000 - 89_950 * rank):
        output = chain(lw.PaddedData.from_counts(torch.zeros(2, width), [width, 17]))
        outputs.append([output.counts.tolist(), torch.cat(output.unpad()).unique().tolist()])
    words = [f"from rank {rank}"]
    used = collectives() - before
    dist.broadcast_object_list(words, 0)
    return {"outputs": outputs, "collectives": used, "heard": words}


def sharded(shard, rank):
    """The largest error of a sharded model, whose ranks meet new widths at different steps."""
    torch.manual_seed(0)
    plain = nn.Sequential(zoo.flip(), zoo.conv(3, 2, 1), nn.Sequential(zoo.conv(3, padding=1)))
    errors = []
    for wrap in (lambda m: lw.Chain(*m), lambda m: lw.seal(m, check_every=2)):
        module = copy.deepcopy(plain)
        module[1], module[2] = shard(module[1]), shard(module[2])
        wrapped = wrap(module)
        for width in (40, 41 + 300 * rank, 900 - 850 * rank, 44):
            padded = zoo.batch([width, 17 + rank])
            output = wrapped(padded)
            output.data.sum().backward()
            pairs = zip(output.unpad(), alone(plain, padded), strict=True)
            errors += [float((a - b).abs().max()) for a, b in pairs]
    assert [each.stage for each in lw.audit(module, zoo.batch()).findings if each.kind == "leak"]
    return max(errors)


def in_place_under_ddp(rank):
    """How far the gradients are from the ranks' mean of those that utterances give alone."""
    torch.manual_seed(0)
    plain = nn.Sequential(zoo.flip(), zoo.conv(3, padding=1), zoo.conv(3, 2, 1))
    model = nn.parallel.DistributedDataParallel(lw.seal_(copy.deepcopy(plain)))
    batches = [zoo.batch([40 + 9 * each, 17]) for each in (0, 1)]
    model(batches[rank]).sum().backward()  # the padding of its result is zero
    (sum(each.sum() for padded in batches for each in alone(plain, padded)) / 2).backward()
    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    return max(float((a.grad - b.grad).abs().max()) for a, b in pairs)


def main(rank, folder):
    warnings.simplefilter("ignore")
    store, patience = (folder / "store").as_uri(), timedelta(seconds=120)
    dist.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    seen = {"alone": on_one_rank()} if rank == 0 else {}
    seen["chain"] = chain_with_a_collective(rank)
    seen["ddp"] = in_place_under_ddp(rank)
    mesh = init_device_mesh("cpu", (2,))
    seen["fully_shard"] = sharded(lambda module: fully_shard(module, mesh=mesh), rank)
    cpu = torch.device("cpu")
    seen["wrapper"] = sharded(lambda module: FullyShardedDataParallel(module, device_id=cpu), rank)
    scaled = zoo.Net(lambda m, x: m.proj(x) / x.shape[1], proj=fully_shard(zoo.linear(), mesh=mesh))
    seen["refusal"] = refusal(zoo.between(scaled))
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), 2, start_method="fork")
