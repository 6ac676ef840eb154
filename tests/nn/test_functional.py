"""The masked functions against torch's own, run on the real frames alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lengthwise.nn import functional
from tests.nn.cases import assert_close, pad

COUNTS = [11, 3, 7]


def batch_of(*rest, offset=0.0):
    utterances = [torch.randn(count, 6, *rest) + offset for count in COUNTS]
    padded = pad(utterances, extra=2, time_dim=2)
    padded.data.requires_grad_()
    return padded, [each[None] for each in padded.unpad()]


def assert_same_with_gradients(padded, found, expected, parameters):
    """`expected` holds the real frames of all utterances, joined in time."""
    found = torch.cat([each[None] for each in padded.with_data(found).unpad()], 2)
    assert_close(found, expected)
    weights, leaves = torch.randn(found.shape), [padded.data, *parameters]
    gradients = [torch.autograd.grad(out, leaves, weights) for out in (found, expected)]
    for ours, theirs in zip(*gradients, strict=True):
        assert_close(ours, theirs)


@pytest.fixture
def affine():
    return [torch.randn(6, requires_grad=True) for _ in range(2)]


@pytest.mark.parametrize("rest", [(), (4,)])
@pytest.mark.parametrize("groups", [1, 3, 6])
def test_group_norm(affine, groups, rest):
    padded, alone = batch_of(*rest)
    found = functional.group_norm(padded.data, groups, *affine, mask=padded.mask(True))
    expected = torch.cat([F.group_norm(each, groups, *affine) for each in alone], 2)
    assert_same_with_gradients(padded, found, expected, affine)


@pytest.mark.parametrize("rest", [(), (4,)])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm(affine, training, rest):
    padded, alone = batch_of(*rest, offset=2)
    ours = [torch.randn(6), torch.rand(6) + 0.5]
    theirs = [each.clone() for each in ours]
    found = functional.batch_norm(padded.data, *ours, *affine, training, mask=padded.mask(True))
    expected = F.batch_norm(torch.cat(alone, 2), *theirs, *affine, training)
    assert_same_with_gradients(padded, found, expected, affine)
    assert_close(torch.stack(ours), torch.stack(theirs))


@pytest.mark.parametrize("use_input_stats", [True, False])
def test_instance_norm(affine, use_input_stats):
    padded, alone = batch_of(offset=2)
    ours = torch.rand(2, 6) + 0.5
    theirs = [ours.clone() for _ in alone]
    found = functional.instance_norm(
        padded.data, *ours, *affine, use_input_stats, mask=padded.mask(True)
    )
    expected = [
        F.instance_norm(x, *own, *affine, use_input_stats)
        for x, own in zip(alone, theirs, strict=True)
    ]
    assert_same_with_gradients(padded, found, torch.cat(expected, 2), affine)
    assert_close(ours, torch.stack(theirs).mean(0))


def test_moments_stay_accurate_on_long_rows_far_from_zero():
    x = torch.randn(2, 1_000_000) + 1000
    mask = torch.arange(1_000_000) < torch.tensor([[1_000_000], [700_001]])
    count, mean, variance = functional.moments(x, mask, [1])
    assert count.flatten().tolist() == [1_000_000, 700_001]
    assert_close(mean[1, 0], x[1, :700_001].double().mean(), 1e-7)
    assert_close(variance[1, 0], x[1, :700_001].double().var(correction=0), 1e-6)


def test_an_utterance_without_frames_spoils_nothing():
    padded = pad([torch.randn(5, 6), torch.zeros(0, 6)], time_dim=2)
    running = [torch.zeros(6), torch.ones(6)]
    assert functional.instance_norm(padded.data, *running, mask=padded.mask(True)).isfinite().all()
    assert_close(running[0], padded.data[0].mean(1) / 10)


@given(
    st.sampled_from(["constant", "reflect", "replicate", "circular", "symmetric"]),
    st.lists(st.integers(0, 9), min_size=1, max_size=3),
    st.tuples(st.integers(0, 12), st.integers(0, 12)),
    st.sampled_from([1, 2]),
    st.integers(0, 1),
)
def test_edges_are_those_of_each_utterance(mode, counts, sides, dim, extra):
    utterances = [torch.randn(count, 2) for count in counts]
    padded = pad(utterances, extra=extra, time_dim=dim)
    found = functional.pad_edges(padded.data, padded.host_counts, *sides, mode, dim).movedim(dim, 1)
    assert found.shape[1] == padded.width + sum(sides)
    numpy_mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    for row, each in zip(found, utterances, strict=True):
        expected = np.pad(each, (sides, (0, 0)), numpy_mode if len(each) else "constant")
        assert np.array_equal(row[: len(expected)], expected)
        assert (row[len(expected) :] == 0).all()
