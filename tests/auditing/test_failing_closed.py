"""Faults that are too large, too small or too odd for a careless check, and the remedies."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lengthwise as lw
from lengthwise import audit
from lengthwise.callbacks import LengthCheck
from tests.auditing import zoo
from tests.auditing.test_zoo import faults
from tests.callbacks import foreign
from tests.callbacks.test_checks import Pool, Scripted
from tests.sealing.test_sealed import alone

FAR_OFF = {
    "eight times too few": lambda n, width: n // 8 + 1,
    "half": lambda n, width: n // 2,
    "none": lambda n, width: n * 0,
    "the width": lambda n, width: torch.full_like(n, width),
    "reversed": lambda n, width: n.flip(0),
    "a hundred times too many": lambda n, width: n * 100,
}


@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize("name", FAR_OFF)
def test_returned_counts_are_judged_however_wrong(name, clears):
    def run(module, x, counts):
        counts = FAR_OFF[name](counts - 2, x.shape[1] - 2)
        return x[:, 2:] * (zoo.keep(x[:, 2:], counts) if clears else 1), counts

    assert faults(audit(zoo.counted(run), zoo.batch()))[:1] == zoo.drift("")


FORMS = {
    "floats": lambda n: n.float(),
    "a column": lambda n: n[:, None],
    "a tuple": lambda n: tuple(n.tolist()),
    "NumPy": lambda n: n.numpy(),
}


@pytest.mark.parametrize("form", FORMS)
def test_returned_counts_are_judged_in_any_form(form):
    for step, expected in ((1, []), (8, zoo.drift(""))):
        module = zoo.counted(lambda m, x, n, step=step: (x, FORMS[form](n // step)))
        assert faults(audit(module, zoo.batch())) == expected


@pytest.mark.parametrize("wrong", [torch.ones_like, lambda lengths: lengths / 8])
def test_returned_relative_lengths_are_judged_however_wrong(wrong):
    module = zoo.relative(lambda m, x, lengths: (x, wrong(lengths)))
    assert faults(audit(module, zoo.batch())) == zoo.drift("")


def test_scores_in_second_place_are_no_lengths():
    module = zoo.counted(lambda m, x, n: (x, x[:, 0, 0].sigmoid()))
    assert audit(module, zoo.batch()).ok


@pytest.mark.parametrize("counts", [[48, 47, 45], [48, 48]])
def test_counts_are_judged_where_all_utterances_get_as_many_frames(counts):
    for step, expected in ((8, []), (64, zoo.drift(""))):
        module = zoo.counted(lambda m, x, n, step=step: (x[:, ::8], (n + 7) // step))
        assert faults(audit(module, zoo.batch(counts))) == expected


def test_counts_for_ctc_are_judged_after_the_steps_own_stride():
    def run(step, model, wav, counts):
        frames = model.front(wav)
        scores = frames[:, ::2].log_softmax(2).transpose(0, 1)
        counts, tokens = ((counts - 120) // 80 + 1) // step, torch.ones_like(counts)
        return frames * nn.functional.ctc_loss(scores, tokens, counts, tokens, zero_infinity=True)

    for step, expected in ((2, []), (16, ["drift"])):
        foreign.fit(Scripted(partial(run, step)), [check := LengthCheck()], max_steps=1)
        assert [finding.kind for finding in check.findings] == expected


def test_the_source_is_found_in_a_function_with_no_submodule():
    (finding,) = audit(lambda x: x + x[:, :1].mean(0), zoo.batch()).findings
    assert finding.source == "other utterances"


def test_a_random_gain_is_no_excuse_for_a_leak_and_an_augmenter_is_named():
    leaky = zoo.op(lambda x: (x - x.mean(1, keepdim=True)) * (0.5 + torch.rand(())))
    assert faults(audit(leaky, zoo.batch())) == zoo.leak("")
    masking = zoo.op(
        lambda x: x * (torch.arange(x.shape[1]) > torch.rand(()) * x.shape[1])[:, None]
    )
    report = audit(zoo.between(masking), zoo.batch())
    assert report.ok and report.notes == [
        "Values that depend on random draws were not compared: 1."
    ]


@pytest.mark.parametrize("name", FAR_OFF)
def test_counts_that_a_step_passes_are_judged_however_wrong(name):
    def run(model, wav, counts):
        frames = model.front(wav)
        return model.pool(frames, FAR_OFF[name]((counts - 120) // 80, frames.shape[1])).nan_to_num()

    foreign.fit(Scripted(run, pool=Pool()), [check := LengthCheck()], max_steps=1)
    assert [finding.kind for finding in check.findings] == ["drift"]


def test_counts_of_samples_that_a_stage_of_the_step_converts_are_no_drift():
    class Converting(Pool):
        def forward(self, frames, lengths):
            return super().forward(frames, (lengths - 120) // 80)

    model = Scripted(lambda m, wav, n: m.pool(m.front(wav), n), pool=Converting())
    foreign.fit(model, [check := LengthCheck()], max_steps=1)
    assert "drift" not in [finding.kind for finding in check.findings]


def test_a_mask_that_hides_nothing_is_drift_where_that_does_harm():
    def run(module, x, mask):
        return module.layer(x, src_key_padding_mask=torch.zeros_like(mask, dtype=torch.bool))

    assert faults(audit(zoo.Masked(run, layer=zoo.transformer()), zoo.batch())) == zoo.drift("")


@pytest.mark.parametrize(
    "function",
    [lambda x: x * torch.ones(4, 1, 1), lambda x: x.sum(), lambda x: x * torch.nan, lambda x: None],
    ids=["a fixed batch size", "a scalar", "all NaN", "no result"],
)
def test_a_report_that_checked_nothing_is_not_ok(function):
    report = audit(function, zoo.batch())
    assert (report.ok, report.summary) == (False, "Nothing was checked.")


def test_a_result_that_is_longer_alone_is_a_fault():
    module = zoo.between(zoo.op(lambda x: x[:, ::4] if x.shape[1] > 45 else x))
    assert not audit(module, zoo.batch()).ok


def test_a_stage_that_amplifies_rounding_is_not_forgiven_a_real_leak():
    noisy = zoo.op(lambda x: (x * 1e5).sin() + 0.05 * x.mean(1, keepdim=True))
    assert faults(audit(noisy, zoo.batch())) == zoo.leak("")


def test_a_faint_leak_that_a_later_stage_amplifies_is_found():
    faint = zoo.op(lambda x: 100 + x + 5e-3 * x.mean(1, keepdim=True))
    assert faults(audit(nn.Sequential(faint, zoo.op(lambda x: x - 100)), zoo.batch())) == zoo.leak(
        "0"
    )


def test_counts_that_are_handed_out_or_in_are_copies():
    padded, mine = zoo.batch(), torch.tensor(zoo.COUNTS)
    output = lw.Chain(zoo.linear())(padded.with_data(padded.data, counts=mine))
    for counts in (output.counts, output.host_counts, padded.counts, mine):
        counts //= 2
    assert padded.counts.tolist() == output.counts.tolist() == zoo.COUNTS


def masked_afterwards(function):
    def run(module, x, counts):
        return module.last(torch.where(zoo.keep(x, counts), function(module.first(x)), 0))

    return zoo.counted(run, first=nn.Linear(zoo.C, zoo.C, bias=False), last=zoo.linear())


@pytest.mark.parametrize(
    ("function", "source"),
    [
        (lambda x: x.square().sqrt(), "non-finite padding"),
        (lambda x: x + (m := x.mean(1, keepdim=True)) - m.detach(), "padding"),
    ],
    ids=["a root of zero", "straight through"],
)
def test_gradients_that_are_wrong_behind_right_values_are_found_and_seal_repairs_them(
    function, source
):
    module = masked_afterwards(function).eval()
    assert audit(module, zoo.batch()).ok
    assert faults(audit(module, zoo.batch(), gradients=True)) == [("leak", "first", source)]
    assert all(weight.grad is None for weight in module.parameters())
    assert audit(lw.seal(module), zoo.batch(), gradients=True).ok


@pytest.mark.parametrize("name", [name for name in zoo.SOUND if name != "cancellation"])
def test_a_sound_module_has_sound_gradients(name):
    report = audit(zoo.build(name, zoo.SOUND[name]), zoo.batch(), gradients=True)
    assert report.ok, report


def test_gradients_that_cannot_be_compared_are_noted():
    assert "Gradients were not" in audit(torch.tanh, zoo.batch(), gradients=True).notes[0]
    module = zoo.Net(
        lambda m, x: checkpoint(torch.tanh, m.proj(x), use_reentrant=True), proj=zoo.linear()
    )
    assert "Gradients were not" in audit(module, zoo.batch(), gradients=True).notes[0]


def test_a_relu_that_rounding_tips_over_is_no_wrong_gradient_and_no_hook_is_called():
    def run(module, x):
        y = module.proj(x)
        rounding = 1e-9 * (len(x) > 1 and y.dtype == torch.float32)
        return (y - y.detach() + rounding).relu() + y

    module, calls = zoo.Net(run, proj=zoo.linear()).eval(), []
    module.proj.weight.register_hook(calls.append)
    assert audit(module, zoo.batch(), gradients=True).ok and not calls


def test_sparse_gradients_are_compared():
    tokens = lw.PaddedData.from_counts(torch.randint(9, (2, 12)), [12, 7])
    report = audit(nn.Embedding(9, 4, sparse=True), tokens, gradients=True)
    assert report.ok and not report.notes


@pytest.mark.filterwarnings("ignore:Sealed")
@pytest.mark.parametrize("name", [name for name in zoo.FAULTY if "dither" not in name])
@torch.no_grad()
def test_where_a_remedy_says_seal_sealing_works(name):
    module, padded = zoo.build(name, zoo.FAULTY[name][0]), zoo.batch()
    remedies = [finding.remedy for finding in audit(module, padded).findings]
    assert all(remedies)
    if any("seal(" in remedy for remedy in remedies):
        sealed = lw.seal(module)
        assert audit(sealed, padded).ok
        output = sealed.eval()(padded)
        found = output.unpad() if isinstance(output, lw.PaddedData) else list(output)
        expected = alone(module, padded)
        torch.testing.assert_close(
            [each.squeeze() for each in found], [each.squeeze() for each in expected]
        )


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_a_convolution_is_sent_to_a_chain_only_if_clearing_helps(mode):
    module = zoo.channels_first(zoo.conv(3, padding=1, padding_mode=mode))
    (finding,) = audit(module, zoo.batch()).findings
    assert (
        ("Chain" in finding.remedy) == audit(lw.Chain(*module), zoo.batch()).ok == (mode == "zeros")
    )


def test_a_random_speed_is_not_sent_to_a_chain_which_would_refuse_it():
    name = "random speed in training"
    (finding,) = audit(zoo.build(name, zoo.FAULTY[name][0]), zoo.batch()).findings
    assert "Chain" not in finding.remedy and "PaddedData" in finding.remedy
    assert audit(lw.Chain(lw.nn.SpeedPerturb(), lw.nn.MeanPooling()), zoo.batch()).ok
