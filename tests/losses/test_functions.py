"""The functions beside SpeechBrain's own, and the right values where SpeechBrain's are wrong."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchaudio.functional import rnnt_loss

from lengthwise import losses, to_relative
from lengthwise.errors import ConfigError, LengthError

COUNTS = torch.tensor([8, 5, 2])
LENGTHS = to_relative(COUNTS, 8)


@pytest.fixture(scope="module")
def theirs():
    return pytest.importorskip("speechbrain.nnet.losses")


def log_probs(*shape):
    return torch.randn(*shape).log_softmax(-1)


def assert_same(ours, theirs, scores, *arguments, **options):
    results = []
    for function in (ours, theirs):
        leaf = scores.clone().requires_grad_()
        value = function(leaf, *arguments, **options)
        results.append((value, torch.autograd.grad(value.sum(), leaf)))
    assert_close(*results)


@pytest.mark.parametrize("reduction", ["mean", "sum", "batchmean", "none", "batch"])
def test_ctc_equals_speechbrains(theirs, reduction):
    frames = torch.tensor([1.0, 0.63, 0.4])
    arguments = (torch.randint(5, (3, 8)), frames, LENGTHS, 5, reduction)
    assert_same(losses.ctc_loss, theirs.ctc_loss, log_probs(3, 30, 6), *arguments)


@pytest.mark.parametrize("reduction", ["mean", "batchmean", "none", "batch"])
@pytest.mark.parametrize("length", [LENGTHS, None, torch.tensor([1.0, 0.53, 0.01])])
@pytest.mark.parametrize("width", [8, 10, 6])
def test_masked_losses_equal_speechbrains(theirs, reduction, length, width):
    options = {"length": length, "reduction": reduction}
    for shape in [(), (4,), (2, 3)]:
        pair = torch.randn(3, width, *shape), torch.randn(3, 8, *shape)
        assert_same(losses.l1_loss, theirs.l1_loss, *pair, **options)
        assert_same(losses.mse_loss, theirs.mse_loss, *pair, **options)
    pair = log_probs(3, width, 6), torch.randint(6, (3, 8))
    assert_same(losses.kldiv_loss, theirs.kldiv_loss, *pair, **options)
    for more in [{}, {"label_smoothing": 0.1}, {"label_smoothing": 0.2, "weight": torch.rand(6)}]:
        assert_same(losses.nll_loss, theirs.nll_loss, *pair, **options, **more)


@pytest.mark.parametrize("reduction", ["mean", "batchmean", "none", "batch"])
def test_one_label_for_each_utterance_equals_speechbrains(theirs, reduction):
    scores, labels = log_probs(3, 6), torch.randint(6, (3,))
    assert_same(losses.nll_loss, theirs.nll_loss, scores, labels, reduction=reduction)
    # Speaker recipes pass the waveform's lengths with a time axis of one step.
    pooled = scores[:, None], labels[:, None], LENGTHS
    assert_same(losses.nll_loss, theirs.nll_loss, *pooled, reduction=reduction)


@pytest.mark.parametrize("reduction", ["sum", "batchmean"])
@pytest.mark.parametrize("length", [LENGTHS, None])
def test_smoothed_kldiv_equals_speechbrains(theirs, reduction, length):
    targets = torch.randint(1, 6, (3, 8)) * (torch.arange(8) < COUNTS[:, None])
    arguments = (log_probs(3, 8, 6), targets, length, 0.1)
    assert_same(losses.kldiv_loss, theirs.kldiv_loss, *arguments, reduction=reduction)


def test_smoothed_kldiv_masks_by_length_and_its_mean_is_a_mean():
    scores, targets = log_probs(3, 8, 6), torch.randint(2, (3, 8))
    wanted = F.one_hot(targets, 6) * (0.9 - 0.02) + 0.02
    terms = F.kl_div(scores, wanted, reduction="none").sum(-1) * (torch.arange(8) < COUNTS[:, None])
    expected = {"mean": terms.sum() / 15, "batch": terms.sum(1) / COUNTS, "none": terms}
    for reduction, value in expected.items():
        assert_close(losses.kldiv_loss(scores, targets, LENGTHS, 0.1, reduction=reduction), value)


def test_every_count_is_kept_exactly_and_sum_sums():
    assert losses.l1_loss(torch.ones(1, 70), torch.zeros(1, 70), [36 / 70], reduction="sum") == 36
    for width in [*range(1, 130), 1000, 160_001]:
        counts = torch.arange(width + 1)[:: max(1, width // 130 * 10)]
        ones = torch.ones(len(counts), width)
        kept = losses.mse_loss(ones, 0 * ones, to_relative(counts, width), reduction="none")
        assert kept.sum(1).tolist() == counts.tolist()


def test_poison_in_the_padding_reaches_no_value_or_gradient():
    real = torch.arange(8) < COUNTS[:, None]
    scores, labels = log_probs(3, 8, 9), torch.arange(1, 9).repeat(3, 1)
    calls = [
        lambda x, y: losses.nll_loss(x, y, LENGTHS, 0.1),
        lambda x, y: losses.kldiv_loss(x, y, LENGTHS, 0.1),
        lambda x, y: losses.ctc_loss(x, y, LENGTHS, LENGTHS, 0),
        lambda x, y: losses.l1_loss(x, y[..., None].expand_as(x), LENGTHS),
        lambda x, y: losses.mse_loss(x, y[..., None].expand_as(x), LENGTHS),
    ]
    for call in calls:
        poisoned = scores.masked_fill(~real[..., None], torch.nan).requires_grad_()
        value = call(poisoned, labels.masked_fill(~real, -1))
        value.backward()
        assert_close(value, call(scores, labels))
        assert poisoned.grad.isfinite().all()
        assert not poisoned.grad[~real].any()


def test_an_ignored_label_is_not_in_the_divisor():
    scores, targets = log_probs(1, 3, 6), torch.tensor([[1, -100, 2]])
    expected = F.cross_entropy(scores[0], targets[0], label_smoothing=0.1)
    assert_close(losses.nll_loss(scores, targets, label_smoothing=0.1), expected)


def test_ctc_never_zeroes_in_silence_and_an_empty_target_is_finite():
    scores, targets, full = log_probs(2, 3, 6), torch.tensor([[1, 1, 2], [1, 2, 3]]), torch.ones(2)
    with pytest.raises(LengthError, match="utterance 0, no CTC alignment"):
        losses.ctc_loss(scores, targets, full, full, 0)
    with pytest.warns(UserWarning, match="utterance 0"):
        value = losses.ctc_loss(scores, targets, full, full, 0, on_infeasible="skip")
    assert_close(value, losses.ctc_loss(scores[1:], targets[1:], full[1:], full[1:], 0))
    empty = losses.ctc_loss(scores, targets, full, 0 * full, 0, "batch")
    assert_close(empty, -scores[..., 0].sum(1))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_transducer_equals_torchaudios(reduction):
    frames, targets = torch.tensor([3, 11, 7]), torch.randint(5, (3, 8))
    assert_same(
        lambda x: losses.transducer_loss(x, targets, frames / 11, LENGTHS, 5, reduction),
        lambda x: rnnt_loss(x, targets.int(), frames.int(), COUNTS.int(), 5, reduction=reduction),
        torch.randn(3, 11, 9, 6) / 4,
    )


def test_wrong_calls_are_refused():
    scores, targets = log_probs(3, 8, 6), torch.ones(3, 8).long()
    for counts in (COUNTS, COUNTS.float()):
        with pytest.raises(LengthError, match="Expected relative lengths"):
            losses.nll_loss(scores, targets, counts)
        with pytest.raises(LengthError, match="Expected relative lengths"):
            losses.ctc_loss(scores, targets, counts, LENGTHS, 0)
    with pytest.raises(LengthError, match="allowed_len_diff=3"):
        losses.nll_loss(scores, targets[:, :4])
    with pytest.raises(LengthError, match="need one shape"):
        losses.mse_loss(scores, scores[..., :1])
    with pytest.raises(ConfigError, match="Unknown reduction"):
        losses.l1_loss(scores, scores, reduction="average")
    with pytest.raises(ConfigError, match="The blank is 6"):
        losses.ctc_loss(scores, targets, LENGTHS, LENGTHS, 6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["ctc_loss", "nll_loss", "kldiv_loss"])
def test_raw_logits_draw_a_warning_and_log_probabilities_none(name, dtype):
    logits, targets, lengths = (
        3 * torch.randn(2, 9, 500),
        torch.randint(1, 6, (2, 9)),
        torch.ones(2),
    )
    rest = (lengths, lengths / 3, 0) if name == "ctc_loss" else (lengths, 0.1)
    with pytest.warns(UserWarning, match=f"{name} takes log-probabilities.*log_softmax"):
        getattr(losses, name)(logits.to(dtype), targets, *rest)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        getattr(losses, name)(logits.to(dtype).log_softmax(-1), targets, *rest)


def test_looking_for_logits_does_not_break_vmap():
    stacked, targets = torch.randn(3, 2, 9, 5).log_softmax(-1), torch.randint(5, (2, 9))
    loss = lambda scores: losses.nll_loss(scores, targets, torch.tensor([1, 5 / 9]))  # noqa: E731
    torch.testing.assert_close(torch.vmap(loss)(stacked), torch.stack([*map(loss, stacked)]))
