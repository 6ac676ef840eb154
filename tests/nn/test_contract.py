"""The promise, for every layer: values, counts, gradients and state."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import lengthwise as lw
from tests.nn.cases import CASES, Case, assert_close

NAN, INF = float("nan"), float("inf")
AUGMENTERS = (lw.nn.SpecAugment, lw.nn.SpeedPerturb)
STATEFUL = {name: case for name, case in CASES.items() if case.random or case.mixes}
every_layer = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
both_modes = pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])


@dataclass
class Run:
    values: list
    input_gradients: list
    parameter_gradients: list
    buffers: list


def run(layer, batch, call=None):
    """Run a copy of the layer forward and backward, with NaN flowing back into the padding."""
    layer = copy.deepcopy(layer)
    batch = batch.with_data(batch.data.clone().requires_grad_())
    torch.manual_seed(3)
    out = call(layer, batch) if call else layer(batch)
    pooled = isinstance(out, torch.Tensor)
    values = list(out) if pooled else out.unpad()
    # The weights depend on the utterance's shape alone, so that it gets the same ones in any batch.
    parts = [torch.view_as_real(each) if each.is_complex() else each for each in values]
    loss = sum((each.flatten() * torch.arange(each.numel()).cos()).sum() for each in parts)
    if not pooled and (layer.training or not isinstance(layer, AUGMENTERS)):
        assert out.ids == batch.ids
        padding = out.data.masked_select(~out.mask(broadcast=True))
        assert (padding == 0).all()
        loss = loss + (padding.real * NAN).sum()
    loss.backward()
    gradient = batch.with_data(batch.data.grad)
    assert torch.equal(gradient.cleared().data, gradient.data), "gradient in the padding, or NaN"
    return Run(
        [each.detach() for each in values],
        gradient.unpad(),
        [parameter.grad for parameter in layer.parameters()],
        list(layer.buffers()),
    )


def assert_all_close(found, expected):
    scale = max((each.abs().max() for each in expected), default=0)
    for one, other in zip(found, expected, strict=True):
        assert_close(one, other, scale=scale)


def assert_same_run(found, expected):
    for part in vars(expected):
        assert_all_close(getattr(found, part), getattr(expected, part))


def assert_equals_alone(case, layer, utterances, extra):
    together = run(layer, case.batch(utterances, NAN, extra))
    alone = [run(layer, case.batch([each])) for each in utterances]
    summed = [sum(each) for each in zip(*(one.parameter_gradients for one in alone), strict=True)]
    assert_all_close(together.values, [one.values[0] for one in alone])
    assert_all_close(together.input_gradients, [one.input_gradients[0] for one in alone])
    assert_all_close(together.parameter_gradients, summed)


def warmed_up(case):
    """The layer after one training batch, so that running statistics are not trivial."""
    layer = case.build()
    with torch.no_grad():
        layer(case.batch(case.utterances(seed=9)))
    return layer


def test_every_exported_layer_has_a_case():
    assert {case.layer.__name__ for case in CASES.values()} == set(lw.nn.__all__)
    assert all(case.layer.ignores_padding for case in CASES.values())


@every_layer
def test_a_batch_equals_each_utterance_alone(case):
    layer = warmed_up(case)
    assert_equals_alone(case, layer.eval(), case.utterances(), extra=0)
    if not case.random and not case.mixes:
        assert_equals_alone(case, layer.train(), case.utterances(), extra=3)


@settings(max_examples=60)
@given(st.sampled_from(list(CASES)), st.data())
def test_a_batch_equals_each_utterance_alone_at_any_counts(name, data):
    case = CASES[name]
    # Two frames normalise to ±1, where the true gradient is nearly 0 and the rest is rounding.
    sizes = st.integers(200, 1500) if case.takes in ("wav", "stereo") else st.integers(3, 25)
    counts = data.draw(st.lists(sizes, min_size=2, max_size=3))
    extra = data.draw(st.integers(0, 90))
    assert_equals_alone(case, case.build().eval(), case.utterances(counts), extra)


@every_layer
@both_modes
def test_nothing_depends_on_the_content_or_width_of_the_padding(case, training):
    layer = warmed_up(case).train(training)
    expected = run(layer, case.batch())
    for fill, extra in [(1e4, 0), (NAN, 0), (-INF, 1), (NAN, 171)]:
        assert_same_run(run(layer, case.batch(fill=fill, extra=extra)), expected)


@every_layer
@both_modes
def test_other_utterances_reach_only_batch_statistics_in_training(case, training):
    layer, utterances = warmed_up(case).train(training), case.utterances()
    expected = run(layer, case.batch(utterances))
    others = [each * 1e3 for each in case.utterances(seed=5)]
    found = run(layer, case.batch([*others[:2], utterances[2], others[3]]))
    if training and case.mixes:
        assert not torch.allclose(found.values[2], expected.values[2], atol=1e-2)
    else:
        assert_close(found.values[2], expected.values[2])
        assert_close(found.input_gradients[2], expected.input_gradients[2])


@every_layer
@both_modes
def test_paths_without_gradients_agree_and_leave_the_input_alone(case, training):
    layer, batch = case.build().train(training), case.batch(fill=INF, extra=2)
    expected, before = run(layer, batch), batch.data.clone()
    torch.manual_seed(3)
    with torch.inference_mode():
        out = layer(batch)
    assert_all_close(list(out) if isinstance(out, torch.Tensor) else out.unpad(), expected.values)
    assert torch.equal(batch.data, before)


@pytest.mark.parametrize("case", STATEFUL.values(), ids=STATEFUL)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_neither_gradients_nor_statistics(case, reentrant):
    layer, batch = warmed_up(case), case.batch(fill=NAN)
    torch.manual_seed(3)
    like = copy.deepcopy(layer)(batch)

    def checkpointed(layer, batch):
        def on_tensors(data):
            out = layer(batch.with_data(data))
            return out if isinstance(out, torch.Tensor) else out.data

        data = checkpoint(on_tensors, batch.data, use_reentrant=reentrant)
        return data if isinstance(like, torch.Tensor) else like.with_data(data)

    assert_same_run(run(layer, batch, checkpointed), run(layer, batch))


@pytest.mark.parametrize("case", STATEFUL.values(), ids=STATEFUL)
def test_the_audit_finds_nothing_in_training_mode(case):
    assert not lw.audit(case.build(), case.batch()).findings


@every_layer
def test_pickles_and_restores_from_its_state(case):
    layer, fresh = warmed_up(case).eval(), case.layer(**case.options).eval()
    fresh.load_state_dict(layer.state_dict())
    for restored in (fresh, pickle.loads(pickle.dumps(layer))):
        assert_same_run(run(restored, case.batch()), run(layer, case.batch()))


class _Leaky(torch.nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, padded):
        return padded.with_data(self.fault(padded)).cleared()


@pytest.mark.parametrize(
    "fault",
    [
        lambda padded: padded.data - padded.cleared().data.mean(1, keepdim=True),
        lambda padded: padded.data.flip(1),
        lambda padded: padded.data.square(),
        lambda padded: padded.cleared().data + padded.cleared().data.sum(0) / 1000,
    ],
    ids=["width", "content", "gradient", "neighbours"],
)
def test_the_harness_finds_planted_faults(fault):
    case = Case(_Leaky, {"fault": fault})
    with pytest.raises(AssertionError):
        assert_equals_alone(case, case.build(), case.utterances(), extra=0)
