import copy
import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lengthwise as lw
from lengthwise import PaddedData, audit
from lengthwise.auditing import examination
from lengthwise.errors import LengthError
from tests.auditing import zoo


def stages(report):
    return [(each.kind, each.stage) for each in report.findings]


def edge_leak():
    return zoo.channels_first(zoo.conv(7, padding=3), zoo.conv(4, stride=3))


def test_a_finding_has_its_utterances_and_frames():
    report = audit(edge_leak().eval(), zoo.batch())
    leak = report.findings[0]
    assert (leak.items, leak.ids) == ([1, 2, 3], ["utt1", "utt2", "utt3"])
    assert leak.frames == "[(1,26:28), (2,39:41), (3,10:12)]"


def test_rounding_is_only_an_advisory():
    report = audit(zoo.channels_first(zoo.conv(9)), zoo.batch())
    assert report.ok
    assert report.findings[0].counts == {1: (24, 21), 2: (35, 34), 3: (11, 5)}


def test_the_report_reads_in_a_terminal_a_notebook_and_a_program():
    padded = PaddedData.from_counts(zoo.batch().data, zoo.COUNTS, ids=["a", "<b>", "c", "d"])
    report = audit(edge_leak(), padded)
    text, html, plain = str(report), report._repr_html_(), json.loads(report.to_json())
    assert text.startswith("1 leak")
    assert max(map(len, text.splitlines())) <= 100
    assert all(part in text for part in ["leak in 2 (Conv1d)", "'<b>'", "(1,26:28)", "Chain"])
    assert "&lt;b&gt;" in html
    assert "<b>'" not in html
    assert (plain["ok"], plain["findings"][0]["ranges"][0]) == (False, [1, 26, 28])


def test_the_plot_shows_both_ends_and_the_leak(tmp_path):
    figure = audit(zoo.channels_first(zoo.conv(3, padding=1), zoo.conv(9)), zoo.batch()).plot(
        tmp_path / "audit.png"
    )
    titles = [axes.get_title("left") or axes.get_title() for axes in figure.axes]
    assert titles[2:6] == [
        "leak in 2 (Conv1d)  ·  'utt3'",
        "true 13, assumed 13",
        "rounding after 3 (Conv1d)  ·  'utt3'",
        "true 5, assumed 11",
    ]
    assert [line.get_xdata()[0] for line in figure.axes[4].lines] == [5, 11]
    assert 12 in [patch.get_x() for patch in figure.axes[2].patches]
    assert (tmp_path / "audit.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "name", ["mean over time", "logarithm of zero", "random speed in training"]
)
def test_other_findings_can_be_drawn_and_serialised(name):
    report = audit(zoo.build(name, zoo.FAULTY[name][0]), zoo.batch())
    assert len(report.plot().axes) >= 4
    assert json.loads(report.to_json())["findings"]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(zoo.C), nn.Dropout().eval()
        self.total = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.seen, self.own = [], torch.Generator()

    def forward(self, x):
        self.seen.append(random.random() + np.random.rand() + torch.rand(1, generator=self.own))
        self.total += 1
        return zoo.over_time(self.norm, self.drop(x.mul_(2)))


def test_an_audit_leaves_no_trace():
    module, padded, hooked = Stateful(), zoo.batch(), []
    module.norm.register_forward_hook(lambda *_: hooked.append(1))
    loss = module(padded.data.clone()).square().sum()

    def state():
        tensors = [
            *module.state_dict().values(),
            padded.data,
            torch.get_rng_state(),
            module.own.get_state(),
        ]
        hooks = [
            (len(m._forward_hooks), len(m._forward_pre_hooks), m.training) for m in module.modules()
        ]
        rest = (random.getstate(), np.random.get_state()[2], len(module.seen), hooks)
        return [tensor.tolist() for tensor in tensors], rest, module.norm.weight.grad

    before = copy.deepcopy(state())
    assert stages(audit(module, padded)) == [("leak", "norm")]
    assert state() == before
    assert len(hooked) == 2, "the real call, and one that tells that the hook only watches"
    loss.backward()


def test_gradients_flow_after_an_audit_under_the_same_autocast():
    module, padded = zoo.linear(), zoo.batch()
    with torch.autocast("cpu", torch.bfloat16):
        audit(module, padded)
        assert module(padded.data).requires_grad


def test_it_works_in_inference_mode():
    with torch.inference_mode():
        assert stages(audit(zoo.between(nn.Softmax(1)), zoo.batch())) == [("leak", "1")]


def test_the_modules_of_a_function_are_blamed_by_name():
    first, second = zoo.linear(), zoo.between(nn.Softmax(1))
    assert stages(audit(lambda x: second(x), zoo.batch())) == [("leak", "1")]
    assert stages(audit(lambda x: second(first(x)), zoo.batch())) == [("leak", "second.1")]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_stage_is_blamed_whole():
    module = zoo.between(torch.jit.script(nn.Sequential(nn.Softmax(1))))
    assert stages(audit(module, zoo.batch())) == [("leak", "1")]


@pytest.mark.parametrize("counts", [[48, 20], [20], [8, 5, 7, 4, 3, 8, 2, 6], [2, 1]])
def test_any_batch_size_will_do_even_one_that_equals_another_axis(counts):
    data = torch.randn(len(counts), max(counts) + (len(counts) == 1), zoo.C)
    padded = PaddedData.from_counts(data, counts).cleared()
    (finding,) = audit(zoo.between(nn.Softmax(1)), padded).findings
    assert finding.items == [item for item, count in enumerate(counts) if count < padded.width]
    assert audit(zoo.transformer(), padded).ok


def test_what_cannot_be_checked_is_noted():
    short = audit(zoo.channels_first(zoo.conv(20)), zoo.batch())
    assert short.utterances == 3
    assert "utterance 3 ('utt3')" in short.notes[0]
    assert "no padding" in audit(nn.Softmax(1), zoo.batch([9, 9])).notes[0]
    assert "NaN or inf even alone" in audit(torch.log, zoo.batch()).notes[0]


def test_a_module_that_returns_a_loss_is_judged_by_its_submodules():
    report = audit(zoo.Net(lambda m, x: m.norm(x).sum(), norm=nn.Softmax(1)), zoo.batch())
    assert stages(report) == [("leak", "norm")]


def test_wrong_calls_say_what_is_expected():
    with pytest.raises(LengthError, match="takes a PaddedData"):
        audit(nn.Identity(), torch.ones(2, 3))
    with pytest.raises(LengthError, match="WithRelative"):
        audit(zoo.Counted(zoo.masked_mean), zoo.batch())


@pytest.mark.parametrize("name", ["three independent leaks", "peak of the batch"])
def test_a_batch_too_large_to_keep_is_searched_in_parts(name, monkeypatch):
    module = zoo.build(name, zoo.FAULTY[name][0])
    whole = audit(module, zoo.batch())
    monkeypatch.setattr(examination, "_MOST_BYTES", 1)
    parts = audit(module, zoo.batch())
    assert stages(parts) == stages(whole)
    if name == "three independent leaks":
        assert [each.frames for each in parts.findings] == [each.frames for each in whole.findings]


def test_a_sealed_module_is_sound_though_its_children_alone_are_not():
    assert audit(lw.seal(edge_leak().eval()), zoo.batch()).findings == []


SOUND_LAYERS = [lambda: zoo.conv(1), lambda: zoo.conv(2), lambda: nn.MaxPool1d(2), nn.Tanh]
LEAKY_LAYERS = [lambda: nn.GroupNorm(2, zoo.C), lambda: zoo.op(lambda x: x + x.mean(2, True))]


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from(SOUND_LAYERS + LEAKY_LAYERS), max_size=4),
    st.lists(st.integers(40, 70), min_size=1, max_size=3),
)
def test_in_any_stack_exactly_the_leaky_layers_are_blamed(layers, counts):
    torch.manual_seed(0)
    module = zoo.channels_first(*(make() for make in layers), zoo.conv(1)).eval()
    leaks = [f.stage for f in audit(module, zoo.batch([100, *counts])).findings if f.kind == "leak"]
    assert leaks == [str(at) for at, make in enumerate(layers, 2) if make in LEAKY_LAYERS]


@pytest.mark.parametrize("true_is_real", [True, False])
def test_the_meaning_of_a_mask_is_found_by_trying(true_is_real):
    def pooled(x, mask):
        real = (mask == true_is_real)[..., None]
        return (x * real).sum(1) / real.sum(1).clamp(min=1)

    def leaky(x, padding_mask):
        return pooled(x.softmax(1), padding_mask)

    report = audit(pooled, zoo.batch())
    assert report.ok
    assert report.notes[0].endswith("real steps." if true_is_real else "padding.")
    assert stages(audit(leaky, zoo.batch())) == [("leak", "")]
