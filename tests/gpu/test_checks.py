"""The audit and sealing on the device."""

import copy

import pytest
import torch
from torch import nn

import lengthwise as lw
from tests.auditing import zoo
from tests.auditing.test_zoo import faults
from tests.sealing.test_repairs import ON_FEATURES, ON_SAMPLES, C, assert_equals_alone


def audited(name, make, device, autocast):
    module = zoo.build(name, make)
    module = module.to(device) if isinstance(module, nn.Module) else module
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        return lw.audit(module, zoo.batch().to(device))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", zoo.FAULTY)
def test_a_planted_fault_is_blamed_on_its_stage(name, autocast, device, tf32):
    make, planted = zoo.FAULTY[name]
    assert faults(audited(name, make, device, autocast)) == planted


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", zoo.SOUND)
def test_a_sound_module_raises_nothing(name, autocast, device, tf32):
    report = audited(name, zoo.SOUND[name], device, autocast)
    assert report.ok, report
    assert len(report.notes) == (name == "time mask in training"), report


def test_a_leak_as_small_as_tf32s_rounding_is_found(device, tf32):
    module = zoo.between(zoo.op(lambda x: x + 2e-3 * x.mean(1, keepdim=True))).to(device)
    assert faults(lw.audit(module, zoo.batch().to(device))) == zoo.leak("1")
    assert torch.get_float32_matmul_precision() == "high"
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("name", ON_FEATURES)
def test_repairs_on_features(name, device, full_precision):
    # In eval mode cuDNN's recurrent layers have no backward pass.
    module = nn.Sequential(nn.Conv1d(C, C, 1), ON_FEATURES[name]()).to(device)
    module.train(name in ("last state", "bidirectional"))
    padded = lw.PaddedData.from_counts(torch.randn(4, C, 90), [12, 90, 89, 55], time_dim=2)
    assert_equals_alone(lw.seal(module), module, padded.to(device), 1e-4)


@pytest.mark.parametrize("name", ON_SAMPLES)
def test_repairs_on_samples(name, device, full_precision):
    module = ON_SAMPLES[name]().to(device)
    padded = lw.PaddedData.from_counts(torch.randn(3, 3000), [3000, 2001, 1234])
    assert_equals_alone(lw.seal(module), module, padded.to(device), 1e-4)


def test_checks_leave_the_devices_dropout_as_it_would_be(device):
    """cuDNN keeps the dropout of recurrent layers in a state that any seeding resets."""
    rnn = zoo.rnn(nn.LSTM, num_layers=2, dropout=0.5, batch_first=True)
    module = zoo.Net(lambda m, x: m.drop(m.rnn(x)[0]), rnn=rnn, drop=nn.Dropout()).to(device)
    padded = zoo.batch().to(device)

    def run(check):
        torch.manual_seed(0)
        results = []
        for _ in range(3):
            results.append(module(padded.data))
            check(copy.deepcopy(module))
        return results

    for check in (lambda twin: lw.audit(twin, padded), lambda twin: lw.seal(twin, padded)):
        torch.testing.assert_close(run(check), run(lambda twin: None), rtol=0, atol=0)
