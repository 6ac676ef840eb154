"""Every layer under Lightning's precision settings, compiled, off the CPU and built from YAML."""

import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision
from torch._dynamo.testing import CompileCounter

import lengthwise as lw
from tests.nn.cases import CASES, assert_close

every_layer = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
ONE_OF_EACH = {case.layer: case for case in CASES.values()}
PLUGINS = {
    "bf16-true": (HalfPrecision("bf16-true"), torch.bfloat16),
    "16-true": (HalfPrecision("16-true"), torch.float16),
    "64-true": (DoublePrecision(), torch.float64),
    "bf16-mixed": (MixedPrecision("bf16-mixed", "cpu"), torch.float32),
    "16-mixed": (MixedPrecision("16-mixed", "cpu"), torch.float32),
}


def data_of(out):
    return out if isinstance(out, torch.Tensor) else out.cleared().data


def assert_same_counts(found, expected):
    if not isinstance(expected, torch.Tensor):
        assert found.host_counts.tolist() == expected.host_counts.tolist()


@every_layer
@pytest.mark.parametrize("precision", PLUGINS)
def test_works_under_every_precision(case, precision):
    plugin, dtype = PLUGINS[precision]
    reference = case.build()
    with plugin.module_init_context():
        layer = case.layer(**case.options)
    layer.load_state_dict(reference.state_dict())
    layer = plugin.convert_module(layer)
    batch = plugin.convert_input(case.batch(fill=float("nan"), extra=2))
    batch.data.requires_grad_()
    learns = any(True for _ in layer.parameters())
    # Without parameters the only error allowed is one rounding of the result.
    tolerance = 0.1 if learns else max(torch.finfo(dtype).eps, 1e-5)
    for training in (True, False):
        torch.manual_seed(3)
        with plugin.forward_context():
            found = layer.train(training)(batch)
        torch.manual_seed(3)
        expected = reference.train(training)(batch.to(torch.float32))
        assert_same_counts(found, expected)
        found, expected = data_of(found), data_of(expected)
        if "true" in precision and not found.is_complex() and not batch.data.is_complex():
            assert found.dtype == dtype
        if not (training and case.layer is lw.nn.KaldiFbank and dtype == torch.float64):
            assert_close(found, expected, tolerance)
        gradients = torch.autograd.grad(found.abs().mean(), [batch.data, *layer.parameters()])
        assert all(each.isfinite().all() for each in gradients)


@pytest.mark.parametrize("case", ONE_OF_EACH.values(), ids=[each.__name__ for each in ONE_OF_EACH])
def test_compiles_whole_and_only_once_for_a_shape(case):
    torch.compiler.reset()
    layer, counter = case.build(), CompileCounter()
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    longest, *others = case.counts()
    for counts in ([longest, *others], [*others, longest], [longest] * 4):
        batch = case.batch(case.utterances(counts), fill=float("nan"))
        batch = lw.PaddedData.from_counts(batch.data, counts, batch.time_dim, ids=counts)
        twin = case.build()
        twin.load_state_dict(layer.state_dict())
        torch.manual_seed(3)
        expected = twin(batch)
        torch.manual_seed(3)
        found = compiled(batch)
        assert_same_counts(found, expected)
        assert_close(data_of(found), data_of(expected))
    assert counter.frame_count == 1


@pytest.mark.parametrize("kind", [lw.nn.LSTM, lw.nn.GRU])
def test_a_chain_with_a_recurrent_layer_compiles_whole_and_trains(kind):
    torch.compiler.reset()
    chain = lw.Chain(torch.nn.Linear(3, 3), kind(3, 2))
    batch = lw.PaddedData.from_counts(torch.randn(2, 400, 3), [400, 123])
    expected = chain(batch).data
    found = torch.compile(chain, backend="aot_eager", fullgraph=True)(batch).data
    assert_close(found, expected)
    sides = [
        torch.autograd.grad(y.sin().sum(), list(chain.parameters())) for y in (found, expected)
    ]
    for mine, eager in zip(*sides, strict=True):
        assert_close(mine, eager)


def test_a_compiled_pad_to_still_refuses_to_cut_speech():
    compiled = torch.compile(lw.nn.PadTo(5), backend="eager", fullgraph=True)
    assert compiled(lw.PaddedData.from_counts(torch.ones(2, 9), [5, 3])).width == 5
    with pytest.raises(RuntimeError, match="too long for PadTo"):
        compiled(lw.PaddedData.from_counts(torch.ones(2, 9), [6, 3]))


@every_layer
def test_never_reads_from_the_device(case):
    # Reading any value from the meta device is an error, and so is mixing it with the CPU.
    layer, batch = case.build(), case.batch()
    torch.manual_seed(3)
    expected = layer(batch)
    torch.manual_seed(3)
    found = layer.to("meta")(batch.to("meta"))
    assert data_of(found).is_meta
    assert data_of(found).shape == data_of(expected).shape
    assert_same_counts(found, expected)


def test_every_layer_loads_from_yaml():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--stages", type=list[torch.nn.Module])
    stages = [
        {"class_path": f"lengthwise.nn.{case.layer.__name__}", "init_args": case.options}
        for case in CASES.values()
    ]
    built = parser.instantiate(parser.parse_string(yaml.safe_dump({"stages": stages})))
    assert [repr(layer) for layer in built.stages] == [repr(c.build()) for c in CASES.values()]


def test_a_cast_to_half_and_back_spoils_no_table_or_statistic():
    for case in (
        CASES[name] for name in ("mfcc", "kaldi_mfcc", "speed", "global_norm", "batch_norm")
    ):
        layer = case.build()
        layer(case.batch())
        before = [buffer.clone() for buffer in layer.buffers()]
        torch.nn.Sequential(layer).bfloat16().half().float()
        assert before
        assert all(map(torch.equal, layer.buffers(), before))
