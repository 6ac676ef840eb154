"""Layers, losses and `Chain` on the device, against the CPU and against each utterance alone."""

import copy
import random

import pytest
import torch
from torch import nn

import lengthwise as lw
from tests.losses import cases as losses
from tests.nn.cases import CASES, assert_close
from tests.nn.test_environments import ONE_OF_EACH, assert_same_counts, data_of
from tests.tracking.stacks import random_stack

every_layer = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def values_and_gradients(layer, batch):
    batch = batch.with_data(batch.data.clone().requires_grad_())
    output = layer(batch)
    values = data_of(output)
    loss = (values.real.flatten() * torch.arange(values.numel()).cos().to(values.device)).sum()
    gradients = torch.autograd.grad(loss, [batch.data, *layer.parameters()])
    return output, torch.cat([each.real.flatten() for each in gradients]).cpu()


@every_layer
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_a_layer_gives_what_it_gives_on_the_cpu(case, training, device, full_precision):
    layer, batch = case.build().train(training), case.batch(fill=float("nan"), extra=2)
    found, gradients = values_and_gradients(copy.deepcopy(layer).to(device), batch.to(device))
    assert data_of(found).isfinite().all() and gradients.isfinite().all()
    if not (training and case.random):
        expected, expected_gradients = values_and_gradients(layer, batch)
        assert_same_counts(found, expected)
        assert_close(data_of(found).cpu(), data_of(expected), 1e-4)
        assert_close(gradients, expected_gradients, 1e-3)


@every_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_layer_works_under_autocast(case, dtype, device):
    layer, batch = case.build().eval(), case.batch(fill=float("nan"))
    with torch.autocast(device.type, dtype):
        found = copy.deepcopy(layer).to(device)(batch.to(device))
    assert_close(data_of(found).cpu(), data_of(layer(batch)), 0.1)


@pytest.mark.parametrize("front", [lw.nn.Fbank, lw.nn.MFCC, lw.nn.KaldiFbank, lw.nn.KaldiMFCC])
def test_tf32_does_not_reach_the_features(front, device, tf32):
    tone = torch.sin(torch.arange(2 * 44100) * 0.07) + 1e-3 * torch.randn(2, 2 * 44100)
    wav = lw.PaddedData.from_counts(tone, [88200, 50000])
    chain = lw.Chain(lw.nn.Resample(44100, 16000), front(16000)).eval()
    expected = chain(wav.to(torch.float64)).data
    assert (chain.to(device)(wav.to(device)).data.cpu() - expected).abs().max() < 0.02


@pytest.mark.parametrize("name", losses.CASES)
def test_a_loss_and_its_gradient_are_those_of_the_cpu(name, device):
    outputs, targets = map(losses.spoiled, losses.draw(name, [4, 1, 7]))

    def run(device):
        data = outputs.data.to(device).requires_grad_()
        loss = losses.CASES[name].module()(outputs.with_data(data), targets.to(device))
        return loss.cpu(), torch.autograd.grad(loss, data)[0].cpu()

    torch.testing.assert_close(run(device), run("cpu"), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_a_chain_has_the_counts_of_running_alone(seed, device):
    rng = random.Random(seed)
    chain = lw.Chain(*random_stack(rng)).to(device)
    counts = [rng.randint(32_000, 480_000) for _ in range(3)]
    wav = lw.PaddedData.from_counts(torch.randn(3, max(counts)), counts).to(device)
    alone = [nn.Sequential(*chain)(each[None]).shape[2] for each in wav.unpad()]
    assert chain(wav).counts.tolist() == alone


@pytest.mark.parametrize("case", ONE_OF_EACH.values(), ids=[each.__name__ for each in ONE_OF_EACH])
def test_a_compiled_layer_gives_the_eager_values_and_gradients(case, device, full_precision):
    torch.compiler.reset()
    layer, batch = case.build().eval().to(device), case.batch(fill=float("nan")).to(device)
    found, gradients = values_and_gradients(torch.compile(layer, fullgraph=True), batch)
    expected, expected_gradients = values_and_gradients(layer, batch)
    assert_same_counts(found, expected)
    assert_close(data_of(found), data_of(expected), 1e-4)
    assert_close(gradients, expected_gradients, 1e-3)


@pytest.mark.parametrize("kind", [lw.nn.LSTM, lw.nn.GRU])
def test_a_compiled_chain_trains(kind, device, full_precision):
    torch.compiler.reset()
    chain = lw.Chain(lambda x: x[:, None], nn.Conv1d(1, 4, 40, 16), kind(4, 3)).to(device)
    wav = lw.PaddedData.from_counts(torch.randn(2, 1000), [1000, 333]).to(device)
    expected, expected_gradients = values_and_gradients(chain, wav)
    found, gradients = values_and_gradients(torch.compile(chain, fullgraph=True), wav)
    assert_same_counts(found, expected)
    assert_close(found.data, expected.data, 1e-4)
    assert_close(gradients, expected_gradients, 1e-3)
