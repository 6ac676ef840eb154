"""Two real processes with different token counts, against one process on the joined batch."""

import datetime

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lengthwise import PaddedBatch
from tests.losses.cases import CASES, draw, spoiled

SIZES = [9, 7, 8, 1]
# Rank 0's utterances, and rank 1's. With none, a rank gets a filler.
SPLITS = {"uneven": ([0, 1, 2], [3]), "filler": ([0, 1, 2, 3], [])}
REDUCTIONS = ["mean", "token_mean"]


class Model(torch.nn.Module):
    def __init__(self, name, **options):
        super().__init__()
        torch.manual_seed(0)
        self.outputs, self.targets = draw(name, SIZES)
        self.weights = torch.nn.Parameter(torch.rand(2))
        self.loss = CASES[name].module(**options)

    def forward(self, items):
        outputs, targets = (
            spoiled([each[item] for item in items or [0]]) for each in (self.outputs, self.targets)
        )
        batch = PaddedBatch.from_fields({"targets": targets}, is_filler=not items)
        values = outputs.data.nan_to_num()
        values = self.weights[0] * values + self.weights[1] * values.sin()
        return self.loss(outputs.with_data(values), batch.targets)


def gradient(model, items):
    model(items).backward()
    return next(model.parameters()).grad


def run_rank(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, 2, rank)
    results = {}
    for name in CASES:
        for reduction in REDUCTIONS:
            for split, items in SPLITS.items():
                model = Model(name, reduction=reduction, across_ranks=True)
                results[name, reduction, split] = gradient(
                    DistributedDataParallel(model), items[rank]
                )
    plain = DistributedDataParallel(Model("attention"))
    results["plain"] = gradient(plain, SPLITS["uneven"][rank])
    if rank == 0:
        # Only one rank gets here, so a collective in evaluation would hang.
        results["evaluated"] = Model("attention", across_ranks=True).eval()([0]).detach()
        torch.save(results, folder / "results.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_rank, (folder,), nprocs=2)
    return torch.load(folder / "results.pt")


def test_two_ranks_give_the_gradient_of_one_process(results):
    for name in CASES:
        for reduction in REDUCTIONS:
            expected = gradient(Model(name, reduction=reduction), [0, 1, 2, 3])
            for split in SPLITS:
                error = (results[name, reduction, split] - expected).abs().max()
                assert error <= 1e-6 * max(1, expected.abs().max()), (name, reduction, split)

    joined = gradient(Model("attention"), [0, 1, 2, 3])
    assert (results["plain"] - joined).abs().max() > 1e-3
    assert results["evaluated"] == Model("attention")([0])
