"""Two ranks with unequal batches under the checks. Writes what each saw into a folder."""

import json
import os
import sys
from pathlib import Path

import torch
import torch._dynamo  # An optimizer imports it, which would take each rank seconds.
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from lengthwise.callbacks import LeakCheck, LengthCheck
from lengthwise.errors import LengthError
from tests.callbacks import foreign
from tests.launching import free_port, torchrun_environment


class Shared(nn.Module):
    """Communicates in training without asking whether there is a process group."""

    def forward(self, frames):
        total = torch.ones(1)
        if self.training:
            dist.all_reduce(total)
        return frames * total.sign()


class Uneven(foreign.Model):
    """Rank 0 has four utterances of different lengths; rank 1 has one, and no padding."""

    def train_dataloader(self):
        rows = foreign.examples(4 if self.global_rank == 0 else 1)
        return DataLoader([foreign.as_tuple(rows)] * 3, batch_size=None)


def fit(checks):
    torch.manual_seed(0)
    model = Uneven(nn.Sequential(foreign.OverTime(nn.GroupNorm(2, 8)), Shared()))
    options = {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False, "max_steps": 3}
    foreign.said(lambda: foreign.trainer(checks, **options).fit(model))
    return model.head.weight.tolist()


def collectives_in_sync_batch_norm():
    """Only rank 0 audits, so a collective would find no partner."""
    import lengthwise as lw
    from tests.auditing import zoo

    model = zoo.channels_first(nn.SyncBatchNorm(zoo.C))
    before = dist.group.WORLD._get_sequence_number_for_group()
    report = lw.audit(model, zoo.batch())
    return foreign.found(report), dist.group.WORLD._get_sequence_number_for_group() - before


def main(rank, port, folder):
    os.environ.update(torchrun_environment(rank, 2, port))
    checks = [LengthCheck(every_n_steps=2), LeakCheck(every_n_steps=2)]
    seen = {"checked": fit(checks), "plain": fit([]), "found": foreign.found(checks[1])}
    if dist.get_rank() == 0:
        seen["sync"] = collectives_in_sync_batch_norm()
    try:
        fit([LeakCheck(on_fault="raise")])
    except LengthError as error:
        seen["error"] = str(error)
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (free_port(), sys.argv[1]), 2, start_method="fork")
