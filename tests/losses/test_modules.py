import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lengthwise import PaddedBatch, PaddedData, losses
from lengthwise.errors import ConfigError, LengthError
from tests.losses.cases import CASES, CLASSES, draw, labels, spoiled

each_loss = pytest.mark.parametrize("name", CASES)


@each_loss
@settings(max_examples=15)
@given(sizes=st.lists(st.integers(0, 9), min_size=1, max_size=5), extra=st.integers(0, 3))
def test_values_and_gradients_are_torchs_on_each_utterance_alone(name, sizes, extra):
    outputs, targets = draw(name, sizes)
    batch = spoiled(outputs, extra)
    batch.data.requires_grad_()
    values = CASES[name].module(reduction="none")(batch, spoiled(targets))
    values.sum().backward()

    expected_gradient = torch.zeros_like(batch.data)
    for row, (output, target) in enumerate(zip(outputs, targets, strict=True)):
        output = output.detach().requires_grad_()
        expected = CASES[name].alone(output, target)
        assert_close(values[row], expected, atol=1e-4, rtol=1e-5)
        expected_gradient[(row, *map(slice, output.shape))] = torch.autograd.grad(expected, output)[
            0
        ]
    assert_close(batch.data.grad, expected_gradient, atol=1e-4, rtol=1e-4)
    assert not batch.data.grad[batch.data.isnan()].any()


@each_loss
def test_each_reduction_has_the_documented_divisor(name):
    outputs, targets = draw(name, [4, 0, 7])
    value = {
        reduction: CASES[name].module(reduction=reduction)(spoiled(outputs), spoiled(targets))
        for reduction in ("none", "sum", "batch", "batchmean", "token_mean", "mean")
    }
    sizes = torch.tensor([1 if name == "si_snr" else target.numel() for target in targets])
    total = value["none"].sum()
    assert_close(value["sum"], total)
    assert_close(value["batchmean"], total / 3)
    assert_close(value["token_mean"], total / sizes.sum())
    assert_close(value["batch"], value["none"] / sizes.clamp(min=1))
    means = {"ctc": value["batch"].mean(), "transducer": total / 3}
    assert_close(value["mean"], means.get(name, value["token_mean"]))


@each_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_low_precision_is_computed_in_float32(name, dtype):
    outputs, targets = (spoiled(items).to(dtype) for items in draw(name, [300, 2]))
    wide = torch.promote_types(dtype, torch.float32)
    expected = CASES[name].module()(outputs.to(wide), targets.to(wide))
    outputs.data.requires_grad_()
    # Lightning's "-true" precisions change the default dtype too.
    torch.set_default_dtype(dtype)
    try:
        with torch.autocast("cpu", torch.bfloat16):
            value = CASES[name].module()(outputs, targets)
    finally:
        torch.set_default_dtype(torch.float32)
    value.backward()
    assert value.dtype == wide
    assert_close(value, expected)
    assert outputs.data.grad.isfinite().all()


@each_loss
@pytest.mark.parametrize("reduction", ["mean", "sum", "token_mean"])
def test_a_filler_weighs_zero_and_keeps_its_graph(name, reduction):
    outputs, targets = map(spoiled, draw(name, [3]))
    outputs.data.requires_grad_()
    batch = PaddedBatch.from_fields({"targets": targets}, is_filler=True)
    value = CASES[name].module(reduction=reduction)(outputs, batch.targets)
    value.backward()
    assert value == 0
    assert not outputs.data.grad.any()


@each_loss
@pytest.mark.parametrize("size", [0, 2])
def test_a_batch_with_nothing_in_it_costs_nothing(name, size):
    outputs, targets = (
        PaddedData.from_counts(spoiled(items).data[:size, :0], [0] * size)
        for items in draw(name, [1, 1])
    )
    outputs.data.requires_grad_()
    value = CASES[name].module()(outputs, targets)
    value.backward()
    assert value == 0


@each_loss
def test_time_may_lie_on_another_axis(name):
    outputs, targets = map(spoiled, draw(name, [3, 5]))
    moved = outputs.with_data(outputs.data.movedim(1, -1), time_dim=-1)
    assert_close(CASES[name].module()(moved, targets), CASES[name].module()(outputs, targets))


@each_loss
def test_wrong_calls_are_refused(name):
    outputs, targets = draw(name, [3, 5])
    with pytest.raises(ConfigError, match="Unknown reduction 'avg'"):
        CASES[name].module(reduction="avg")
    with pytest.raises(ConfigError, match="none to share"):
        CASES[name].module(reduction="sum", across_ranks=True)
    with pytest.raises(LengthError, match="takes a PaddedData"):
        CASES[name].module()(spoiled(outputs), spoiled(targets).data)
    with pytest.raises(LengthError, match="2 utterances and the targets 1"):
        CASES[name].module()(spoiled(outputs), spoiled(targets[:1]))


@pytest.mark.parametrize("name", ["ctc", "attention", "transducer"])
@pytest.mark.parametrize("token", [CLASSES, -1])
def test_an_id_beyond_the_vocabulary_names_its_utterance(name, token):
    outputs, targets = draw(name, [3, 5])
    targets[1][4] = token
    with pytest.raises(LengthError, match=r"utterance 1 \('b'\).*beyond the vocabulary of 6"):
        CASES[name].module()(spoiled(outputs), spoiled(targets, ids=["a", "b"]))


@pytest.mark.parametrize("name", ["ctc", "transducer"])
def test_a_blank_inside_a_target_names_its_utterance(name):
    outputs, targets = draw(name, [3, 5])
    targets[0][1] = 0
    with pytest.raises(LengthError, match=r"utterance 0 \('a'\).*holds the blank"):
        CASES[name].module()(spoiled(outputs, ids=["a", "b"]), spoiled(targets))


@given(target=st.lists(st.integers(1, 2), max_size=6), frames=st.integers(1, 10))
def test_ctc_refuses_exactly_what_torch_scores_as_infinite(target, frames):
    logits, target = torch.randn(frames, 3), torch.tensor(target, dtype=torch.long)
    expected = CASES["ctc"].alone(logits, target)
    loss = losses.CTCLoss(reduction="sum")
    if expected.isinf():
        with pytest.raises(LengthError, match=f"no CTC alignment exists: {frames} frames"):
            loss(spoiled([logits]), spoiled([target]))
    else:
        assert_close(loss(spoiled([logits]), spoiled([target])), expected)


@pytest.mark.parametrize("reduction", ["mean", "token_mean", "batchmean", "sum"])
def test_skipped_utterances_are_named_counted_and_left_out_of_the_divisor(reduction):
    outputs = [torch.randn(frames, CLASSES) for frames in (3, 9, 9, 9)]
    targets = [torch.tensor(each) for each in ([2, 2, 3], [1, 2], [1, 0], [99])]
    logits = spoiled(outputs, ids=["short", "good", "blank", "beyond"])
    logits.data.requires_grad_()
    loss = losses.CTCLoss(reduction=reduction, on_infeasible="skip")
    with pytest.warns(UserWarning, match="skipped 3 .*'beyond'.*'blank'.*'short'"):
        value = loss(logits, spoiled(targets))
    value.backward()
    assert loss.skipped == 3
    assert_close(value, loss(spoiled(outputs[1:2]), spoiled(targets[1:2])))
    assert logits.data.grad.flatten(1).any(1).tolist() == [False, True, False, False]


def test_ctc_with_every_utterance_skipped_gives_zero():
    logits = spoiled([torch.randn(1, CLASSES)])
    logits.data.requires_grad_()
    with pytest.warns(UserWarning, match="skipped 1"):
        value = losses.CTCLoss(on_infeasible="skip")(logits, spoiled([labels(3)]))
    value.backward()
    assert value == 0
    assert not logits.data.grad.any()


@pytest.mark.parametrize("skip", [2, torch.tensor([3, 1])])
def test_a_prefix_is_left_out(skip):
    outputs, targets = draw("attention", [6, 4])
    starts = torch.as_tensor(skip).expand(2)
    tails = [
        [item[start:] for item, start in zip(items, starts, strict=True)]
        for items in (outputs, targets)
    ]
    loss = losses.AttentionLoss(0.1)
    assert_close(
        loss(spoiled(outputs).data, spoiled(targets), skip=skip), loss(*map(spoiled, tails))
    )


def test_padding_that_equals_eos_does_not_hide_the_real_eos():
    logits, eos = torch.randn(1, 4, CLASSES), 2
    targets = PaddedData.from_counts(torch.tensor([[3, eos, eos, eos]]), [2])
    expected = torch.nn.functional.cross_entropy(logits[0, :2], torch.tensor([3, eos]))
    assert_close(losses.AttentionLoss()(logits, targets), expected)


def test_targets_without_their_eos_are_noticed():
    outputs, targets = draw("attention", [6, 4])
    with pytest.raises(LengthError, match="6 steps against 5.*tokens_eos"):
        losses.AttentionLoss()(spoiled(outputs), spoiled([target[:-1] for target in targets]))


def test_signals_may_differ_in_length_only_when_allowed():
    clean = [torch.randn(50), torch.randn(30)]
    short = spoiled([signal[:-2] for signal in clean])
    with pytest.raises(LengthError, match="allowed_len_diff"):
        losses.MSELoss()(short, spoiled(clean))
    assert losses.MSELoss(allowed_len_diff=2)(short, spoiled(clean)) == 0


def test_the_joint_loss_returns_its_parts():
    frames, tokens = map(spoiled, draw("ctc", [3, 5]))
    steps, tokens_eos = map(spoiled, draw("attention", [4, 6]))
    parts = losses.JointLoss(0.25, label_smoothing=0.1)(frames, steps, tokens, tokens_eos)
    assert_close(parts.ctc, losses.CTCLoss()(frames, tokens))
    assert_close(parts.attention, losses.AttentionLoss(0.1)(steps, tokens_eos))
    assert_close(parts.total, 0.25 * parts.ctc + 0.75 * parts.attention)


def test_the_transducer_holds_on_a_long_lattice_with_forbidden_classes():
    logits, target = 5 * torch.randn(1500, 41, CLASSES), labels(40)
    logits[100, 3, 0] = -1e4
    expected = CASES["transducer"].alone(logits, target)
    logits[100, 3, 0] = -torch.inf
    value = losses.TransducerLoss()(spoiled([logits]), spoiled([target]))
    assert_close(value, expected, rtol=1e-5, atol=0)


def test_the_transducers_gradient_is_its_values_derivative():
    logits, targets = map(spoiled, draw("transducer", [2, 3]))
    data = logits.data.double().nan_to_num().requires_grad_()
    loss = losses.TransducerLoss()
    assert torch.autograd.gradcheck(lambda data: loss(logits.with_data(data), targets), data)


def test_the_transducer_needs_frames_and_a_position_for_bos():
    with pytest.raises(LengthError, match="tokens but no frames"):
        losses.TransducerLoss()(spoiled([torch.randn(0, 3, CLASSES)]), spoiled([labels(2)]))
    with pytest.raises(LengthError, match="tokens_bos"):
        losses.TransducerLoss()(spoiled([torch.randn(4, 2, CLASSES)]), spoiled([labels(2)]))
