import pytest
import torch
from torch import nn

from lengthwise import audit
from tests.auditing import zoo

PRECISIONS = ["float32", "bf16 autocast"]


def run(name, make, precision):
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16 autocast"):
        return audit(zoo.build(name, make), zoo.batch())


def faults(report):
    return [
        (each.kind, each.stage, each.source) for each in report.findings if each.kind != "rounding"
    ]


def test_the_zoo_is_large_enough():
    assert min(len(zoo.FAULTY), len(zoo.SOUND)) >= 25


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", zoo.FAULTY)
def test_a_planted_fault_is_blamed_on_its_stage_and_no_other(name, precision):
    make, planted = zoo.FAULTY[name]
    report = run(name, make, precision)
    assert faults(report) == planted, report
    assert not report.ok


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", zoo.SOUND)
def test_a_sound_module_raises_nothing(name, precision):
    report = run(name, zoo.SOUND[name], precision)
    assert report.ok, report
    assert report.utterances == len(zoo.COUNTS)
    assert len(report.notes) == (name == "time mask in training")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_zoo_holds_with_weights_of_other_types(dtype):
    def converted(name, make):
        module = zoo.build(name, make)
        return audit(
            module.to(dtype) if isinstance(module, nn.Module) else module, zoo.batch(dtype=dtype)
        )

    sound = {
        name: faults(converted(name, make))
        for name, make in zoo.SOUND.items()
        if name not in ("huge values", "cancellation")
    }
    assert {name: found for name, found in sound.items() if found} == {}
    missed = {
        name: found
        for name, (make, planted) in zoo.FAULTY.items()
        if (found := faults(converted(name, make))) != planted
    }
    assert missed == {}
