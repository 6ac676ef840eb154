"""The oracle is the plain network on each utterance alone."""

import os
import random

import pytest
import torch

from lengthwise import PaddedData, audit, seal
from tests.sealing.networks import C, random_network

SEEDS = range(int(os.environ.get("LENGTHWISE_TEST_NETWORKS", 40)))


def batches(rng):
    for _ in range(2):
        width = rng.randint(90, 260)
        near = [width, width - 1, width - rng.randint(2, 6)]
        unequal = [rng.randint(60, 70), width, rng.randint(60, width)]
        for counts in rng.sample([near, unequal], 2):
            data = torch.randn(3, C, width) * torch.tensor([1, 0.5, 2])[:, None, None]
            yield PaddedData.from_counts(data, counts, time_dim=2).cleared()


def error(found, expected):
    """The largest difference over the largest magnitude, on the frames that exist alone."""
    if found.shape[-1] < expected.shape[-1]:
        return float("inf")
    gap = (found[..., : expected.shape[-1]] - expected).abs().max()
    return float(gap / expected.abs().max().clamp(min=1e-30))


@pytest.mark.filterwarnings("ignore:Sealed")
@pytest.mark.parametrize("seed", SEEDS)
@torch.no_grad()
def test_sealed_equals_alone_and_the_audit_agrees_with_the_oracle(seed):
    rng = random.Random(seed)
    network = random_network(rng)
    sealed = seal(network, check_every=0)
    for padded in batches(rng):
        alone = [network(each[None].clone())[0] for each in padded.unpad()]
        output = sealed(padded)
        found = output.unpad() if isinstance(output, PaddedData) else list(output)
        assert [each.shape for each in found] == [each.shape for each in alone]
        assert max(map(error, found, alone)) <= 1e-4, sealed.repairs
        worst, report = max(map(error, network(padded.data.clone()), alone)), audit(network, padded)
        # From half the tolerance on, the audit may speak up.
        assert report.ok == (worst <= 1e-4) or 5e-5 < worst <= 1e-4, (worst, report)
