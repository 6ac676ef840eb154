"""Which rung each submodule gets, and that the result is that of running alone on every rung."""

import copy
import random
import types
import warnings

import numpy as np
import pytest
import torch
import torchaudio
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lengthwise as lw
from lengthwise import PaddedData, seal
from lengthwise.errors import ConfigError, SealError
from tests.auditing import zoo
from tests.sealing.test_later_batches import features
from tests.sealing.test_repairs import assert_equals_alone
from tests.sealing.test_sealed import alone
from tests.tracking.stacks import Apply

pytestmark = pytest.mark.filterwarnings("ignore:Sealed")


def by_width(x):
    return x / x.shape[2]


def around(middle):
    return nn.Sequential(nn.Conv1d(3, 3, 1), nn.Sequential(middle), nn.GroupNorm(1, 3))


def running_alone(sealed):
    return [name for name, rung in sealed.repairs.items() if rung == "alone"]


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(1, 3)

    def forward(self, x):
        return checkpoint(self.norm, x, use_reentrant=False)


AWKWARD = {
    "the width": (by_width, "no mask repairs"),
    "the last index": (lambda x: x * x[..., x.shape[2] - 1, None], "no mask repairs"),
    "the batch's mean": (lambda x: x + x.mean(0), "mixes the utterances"),
    "chunks": (lambda x: torch.cat([c.softmax(2) for c in x.split(8, 2)], 2), "no formula"),
    "overlap-add": (
        lambda x: F.fold(x.repeat(1, 4, 1), (1, 2 * x.shape[2] + 2), (1, 4), stride=(1, 2))[
            :, :, 0
        ],
        "no mask repairs",
    ),
    "the top frames": (lambda x: x + x.topk(2).values[..., 1:], "ranks its frames with topk"),
    "a decision on values": (lambda x: x / 9 if x.max() > 50 else x, "decides on a value"),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_only_the_layer_that_needs_it_runs_alone_with_one_warning_and_true_gradients(name):
    function, cause = AWKWARD[name]
    module = around(Apply(function))
    sealed = seal(module)
    assert sealed.repairs == {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for counts in ([41, 30, 17], [12, 90, 89, 55]):
            assert_equals_alone(sealed, module, features(*counts), 1e-4)
    (warning,) = [str(each.message) for each in caught]
    assert all(part in warning for part in ("layer '1.0' (Apply)", cause, "a call for each"))
    untouched = dict.fromkeys(["", "0", "1"], "untouched")
    assert sealed.repairs == {**untouched, "1.0": "alone", "2": "masked"}
    with pytest.raises(SealError, match=rf"layer '1.0' \(Apply\) cannot be masked: .*{cause}"):
        seal(module, features(41, 30), fallback=False)


def test_a_checkpoint_runs_alone_as_a_whole_so_that_its_recomputation_is_right():
    module = around(Checkpointed())
    assert_equals_alone(sealed := seal(module), module, features(41, 30), 1e-4)
    assert running_alone(sealed) == ["1.0", "1.0.norm"]


def test_a_checkpoint_around_a_sealed_module_gives_the_same_gradients():
    module, padded = around(Apply(by_width)), features(41, 30)
    sealed = seal(module, padded, check_every=1)
    wrapped = lambda x: checkpoint(sealed, x, use_reentrant=False)  # noqa: E731
    assert_equals_alone(wrapped, module, padded, 1e-4)


class Scaled(nn.Module):
    def forward(self, x, size):
        return x / size


def test_a_width_passed_down_as_a_number_sends_the_caller_alone():
    caller = zoo.Net(lambda m, x: m.scaled(x, x.shape[2]), scaled=Scaled())
    module = around(caller)
    assert_equals_alone(sealed := seal(module), module, features(41, 30), 1e-4)
    assert running_alone(sealed) == ["1.0", "1.0.scaled"]


def test_a_stage_of_a_chain_and_the_module_of_a_function_run_alone_by_themselves():
    module, padded = around(Apply(by_width)), features(41, 30)
    chain, function = seal(lw.Chain(nn.Tanh(), module)), seal(lambda x: module(x.tanh()))
    for sealed, name in ((chain, "1.1.0"), (function, "1.0")):
        torch.testing.assert_close(
            sealed(padded).unpad(), alone(nn.Sequential(nn.Tanh(), module), padded)
        )
        assert running_alone(sealed) == [name]


@pytest.mark.parametrize("seed", range(3))
def test_lengths_that_depend_on_tokens_are_exact_sealed_and_refused_by_a_chain(seed):
    def durations(tokens):
        spread = [torch.repeat_interleave(row, 1 + row % 4) for row in tokens]
        return nn.utils.rnn.pad_sequence(spread, batch_first=True) / 2

    torch.manual_seed(seed)
    tokens = PaddedData.from_counts(torch.randint(1, 30, (3, 25)), [25, 24, 9]).cleared()
    assert_equals_alone(sealed := seal(durations), Apply(durations), tokens.cleared(), fill=0)
    assert sealed.repairs == {"": "alone"}
    with pytest.raises(lw.errors.LengthError, match="depends on chance or on the values"):
        lw.Chain(durations)(tokens)


def test_a_module_that_takes_one_utterance_at_a_time_is_sealed():
    def single(x):
        (utterance,) = x
        return utterance[:, ::2].T

    output, padded = seal(single)(padded := features(41, 30)), padded
    torch.testing.assert_close(output.unpad(), [single(each[None]) for each in padded.unpad()])


def test_the_callers_own_error_comes_through():
    sealed = seal(Apply(lambda x: x + torch.zeros(50)[: x.shape[2]]), features(41, 30))
    with pytest.raises(RuntimeError, match="must match the size"):
        sealed(features(70, 60))
    assert running_alone(sealed) == []


@pytest.mark.parametrize("counts", [[2, 2], [2, 1], [1]])
def test_a_first_batch_that_is_tiny_is_no_excuse(counts):
    module = Apply(by_width)
    assert_equals_alone(sealed := seal(module), module, features(*counts))
    assert running_alone(sealed) == [""]


def test_loudness_is_exact_from_the_first_batch():
    meter = torchaudio.transforms.Loudness(16000)
    wav = PaddedData.from_counts(torch.randn(2, 1, 11000) / 4, [11000, 7000], time_dim=2)
    assert_equals_alone(seal(meter), meter, wav)


def test_a_pad_that_only_short_inputs_take_runs_alone_once_such_a_one_comes():
    module = Apply(
        lambda x: (F.pad(x, (0, 25 - n), value=1) if (n := x.shape[2]) < 25 else x).sum(2)
    )
    sealed = seal(module)
    assert_equals_alone(sealed, module, features(90, 25))
    assert running_alone(sealed) == []
    assert_equals_alone(sealed, module, features(90, 24))


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm1d(3), Apply(lambda x: F.batch_norm(x, None, None, training=True))],
    ids=["layer", "function"],
)
def test_batch_statistics_in_a_layer_that_would_run_alone_are_refused_by_that_name(norm):
    module = around(zoo.Net(lambda m, x: by_width(m.norm(x)) + x.sin() / 40, norm=norm))
    assert_equals_alone(sealed := seal(module.eval()), module, features(41, 30), 1e-4)
    with pytest.raises(SealError, match=r"layer '1.0' \(Net\).*statistics over the batch"):
        sealed.train()(features(41, 30))


def test_the_remedy_for_such_a_layer_works_in_training():
    mixed = zoo.Net(lambda m, x: by_width(m.norm(x)), norm=nn.BatchNorm1d(3))
    assert "submodule of its own" in lw.audit(mixed.eval(), features(41, 30)).findings[0].remedy
    apart = nn.Sequential(nn.BatchNorm1d(3), Apply(by_width))
    assert lw.audit(seal(apart), features(41, 30)).ok


def test_arithmetic_on_the_width_in_training_only_is_found():
    module = around(zoo.Net(lambda m, x: x + 9 / x.shape[2] * x.tanh() if m.training else x))
    assert_equals_alone(seal(module), module, features(41, 30), 1e-4)


def test_a_layer_that_is_put_in_training_later_is_verified_then():
    late = zoo.Net(lambda m, x: x + 9 / x.shape[2] * x.tanh() if m.training else x)
    (sealed := seal(module := around(late.eval())))(features(41, 30))
    late.train()
    assert_equals_alone(sealed, module, features(41, 30), 1e-4)


def test_counts_that_only_training_changes_are_right():
    module = zoo.Net(lambda m, x: F.pad(x, (int(m.training), 0))[..., ::4])
    assert_equals_alone(seal(module), module, features(41, 32, 17), 1e-4)


def test_what_only_a_wider_batch_in_training_reaches_is_found():
    module = zoo.Net(lambda m, x: x * (1 + m.training * (len(x[0, 0]) // 64)))
    (sealed := seal(module))(features(60, 30))
    assert_equals_alone(sealed, module, features(66, 30), 1e-4)


def test_a_branch_on_the_width_in_training_only_is_found():
    module = zoo.Net(lambda m, x: x * 2 if m.training and len(x[0, 0]) > 35 else x)
    assert_equals_alone(seal(module), module, features(41, 30), 1e-4)


def test_dropout_masks_that_were_drawn_beforehand_are_no_leak():
    masks = torch.rand(8, 3, 1)
    module = zoo.Net(
        lambda m, x: m.norm(x) * (masks[: len(x)] if m.training else 1), norm=nn.BatchNorm1d(3)
    )
    assert lw.audit(seal(module, fallback=False), features(41, 30, 17)).ok


def test_a_value_that_is_only_logged_does_not_keep_batch_norm_from_training():
    def run(module, x):
        levels.append(x.abs().mean().item())
        return module.norm(x)

    levels, module, padded = [], zoo.Net(run, norm=nn.BatchNorm1d(3, momentum=1)), features(41, 30)
    seal(module)(padded)
    torch.testing.assert_close(module.norm.running_mean, torch.cat(padded.unpad(), 1).mean(1))


def test_a_pass_that_is_made_again_starts_from_the_same_input():
    def run(x):
        x += 1
        return x + x.mean(0) if x[0, 0, 0].abs().lt(50).logical_not().tolist() else x

    sealed, padded = seal(module := Apply(run), features(41, 30)), features(41, 41)
    padded.data[:, 0, 0] = 100
    expected = [module(each[None].clone())[0] for each in padded.unpad()]
    torch.testing.assert_close(sealed(padded).unpad(), expected)


def test_a_lazy_module_and_an_empty_batch_are_refused_by_name():
    with pytest.raises(SealError, match="lazy parameters"):
        seal(nn.LazyConv1d(3, 3), features(41, 30))
    with pytest.raises(lw.errors.LengthError, match="no utterance"):
        seal(nn.Conv1d(3, 3, 3))(PaddedData.from_counts(torch.zeros(0, 3, 9), [], time_dim=2))


def test_a_layer_that_masks_itself_is_untouched_and_one_that_only_seems_to_is_not():
    layer, padded = zoo.transformer().eval(), zoo.batch()
    assert set(seal(layer, padded).repairs.values()) == {"untouched"}
    # While its bias is zero, the norm hands zeros to the convolution.
    seeming = zoo.counted(
        lambda m, x, n: zoo.over_time(m.conv, m.norm(x * zoo.keep(x, n))),
        norm=nn.LayerNorm(zoo.C),
        conv=zoo.conv(3, padding=1),
    )
    assert lw.audit(seeming, padded).ok
    assert seal(seeming, padded).repairs["conv"] == "masked"


def test_a_models_own_stale_mask_and_lengths_are_no_fault_while_the_values_are_exact():
    def run(module, x, counts):
        mask = zoo.keep(x, counts)[:, 2::2]
        return zoo.over_time(module.conv, x) * mask, counts

    module = zoo.counted(run, conv=zoo.conv(3, stride=2))
    padded, sealed = zoo.batch(), seal(module, fallback=False)
    torch.testing.assert_close(sealed(padded).unpad(), alone(module, padded))


def test_wrong_use_of_a_mask_is_replaced_by_the_repairs_aloud():
    def run(module, x, mask):
        return (x * zoo.keep(x, 2 * mask.sum(1) - mask.shape[1])).sum(1)

    module, padded = zoo.Masked(run), zoo.batch()
    with pytest.warns(UserWarning, match="told that every step is real"):
        torch.testing.assert_close(
            list(seal(module, fallback=False)(padded)), alone(module, padded)
        )


def test_a_loop_over_utterances_needs_no_fallback():
    module = zoo.Masked(
        lambda m, x, mask: torch.stack([r[k > 0].mean(0) for r, k in zip(x, mask, strict=True)])
    )
    padded = zoo.batch()
    torch.testing.assert_close(list(seal(module, fallback=False)(padded)), alone(module, padded))


def test_relative_lengths_that_a_model_rounds_down_are_right_for_every_count():
    def run(module, x, lengths):
        return zoo.masked_mean(module, x, (lengths * x.shape[1]).long())

    sealed = seal(module := zoo.relative(run), check_every=0)
    for width in range(40, 56):
        padded = zoo.batch([width, *range(13, 30)])
        torch.testing.assert_close(list(sealed(padded)), alone(module, padded))


class Strided(nn.Module):
    stride = 2

    def __init__(self):
        super().__init__()
        self.skip = 0

    def forward(self, x):
        return x[..., self.skip :: 4]


@pytest.mark.parametrize("wrap", [seal, lw.Chain])
def test_a_changed_setting_is_noticed_on_the_next_batch_even_if_the_width_hides_it(wrap):
    module = nn.Sequential(nn.Conv1d(3, 3, 3, 3, 1), Strided())
    wrapped = wrap(module)
    changes = [(module[0], "padding", (0,)), (module[0], "stride", (2,))]
    changes += [(module[1], "skip", skip) for skip in (1, 2, 3, 0, 1)]
    for owner, name, value in [(module[1], "skip", 0), *changes]:
        setattr(owner, name, value)
        padded = features(*range(71, 40, -1))
        torch.testing.assert_close(wrapped(padded).unpad(), alone(module, padded))


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.skips, self.share, self.config = [0], 0.0, types.SimpleNamespace(skip=0)
        self.register_module("extra", None)

    def forward(self, x):
        x = x[..., self.skips[0] + int(4 * self.share) + self.config.skip :: 4]
        return x if self.extra is None else self.extra(x)


@pytest.mark.parametrize("wrap", [seal, lw.Chain])
@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.skips.insert(0, 1),
        lambda m: setattr(m, "share", 0.25),
        lambda m: setattr(m.config, "skip", 1),
        lambda m: m.register_forward_pre_hook(lambda _, args: args[0][..., 1:]),
        lambda m: setattr(m, "extra", nn.GroupNorm(1, 3) if m.is_sealed else nn.ZeroPad1d(1)),
    ],
    ids=["list", "float", "config", "hook", "submodule"],
)
def test_settings_of_any_form_are_noticed(wrap, change):
    module, padded = Configured(), features(*range(72, 60, -1))
    module.is_sealed = wrap is seal
    (wrapped := wrap(module))(padded)
    change(module)
    torch.testing.assert_close(wrapped(padded).unpad(), alone(module, padded))


def test_a_changed_setting_does_not_undo_what_a_later_check_found():
    module, padded = around(gate := Gate()), features(41, 30)
    sealed = seal(module, padded, check_every=1)
    gate.opening += 1
    sealed(padded)
    gate.opening *= 0
    module[0].padding = (1,)
    sealed(padded)
    assert running_alone(sealed) == ["1.0"]
    module[1][0] = nn.Tanh()
    sealed(padded)
    assert running_alone(sealed) == []


class Counting(nn.Conv1d):
    def __init__(self, passes):
        super().__init__(3, 3, 3, padding=1)
        self.step, self.note = 0, passes.append

    def forward(self, x):
        self.step += 1
        self.note(1)
        return super().forward(x)


@pytest.mark.parametrize("wrap", [seal, lw.Chain])
def test_a_step_counter_is_not_probed_for_ever(wrap):
    wrapped = wrap(Counting(passes := []).eval())
    for _ in range(5):
        passes.clear()
        wrapped(features(41, 30))
    assert len(passes) == 1


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("opening", torch.zeros(()))

    def forward(self, x):
        return x + self.opening * x * 40 / x.shape[2] * x.tanh()


def test_the_periodic_check_moves_a_layer_that_has_begun_to_leak():
    module, padded = around(gate := Gate()), features(41, 30)
    sealed, never = seal(module, padded, check_every=5), seal(module, padded, check_every=0)
    nn.init.ones_(gate.opening)
    for _ in range(4):
        sealed(padded), never(padded)
    with pytest.warns(UserWarning, match=r"layer '1.0' \(Gate\)"):
        assert_equals_alone(sealed, module, padded, 1e-4)
    never(padded)
    assert running_alone(never) == []
    with pytest.raises(ConfigError, match="check_every"):
        seal(module, check_every=-1)


def test_a_gate_that_training_will_open_is_tried_open():
    (gate := Gate()).opening = nn.Parameter(torch.zeros(()))
    assert running_alone(seal(around(gate), features(41, 30))) == ["1.0"]
    assert gate.opening == 0


def test_loaded_weights_are_checked_on_the_next_batch():
    module, padded = around(Gate()), features(41, 30)
    parent = nn.Sequential(seal(module, padded))
    parent.load_state_dict({**parent.state_dict(), "0.1.0.opening": torch.ones(())})
    assert_equals_alone(parent[0], module, padded, 1e-4)


def test_the_periodic_check_is_made_in_the_mode_of_the_pass():
    gated = zoo.Net(lambda m, x: m.gate(x) if m.training else x, gate=Gate())
    module, padded = around(gated), features(41, 30)
    (sealed := seal(module, check_every=2))(padded)
    gated.gate.opening += 1
    assert_equals_alone(sealed, module, padded, 1e-4)


@pytest.mark.parametrize("level", [0, 1e-7])
def test_a_silent_utterance_moves_no_norm(level):
    module = nn.Sequential(nn.Conv1d(3, 3, 3), nn.GroupNorm(3, 3, affine=False)).eval()
    sealed, padded = seal(module, check_every=1, fallback=False), features(41, 30, 20)
    padded.data[1] *= level
    for _ in range(3):
        sealed(padded)
    assert sealed.repairs["1"] == "masked"


def test_training_is_bit_identical_with_and_without_the_periodic_check():
    noisy = Apply(lambda x: x * (1 + random.random() * np.random.rand()))
    first = nn.Sequential(around(nn.Dropout(0.2)), nn.BatchNorm1d(3), noisy)

    def train(check_every):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        sealed = seal(copy.deepcopy(first), check_every=check_every)
        optimizer = torch.optim.Adam(sealed.parameters())
        for step in range(6):
            optimizer.zero_grad()
            sealed(features(41 + step, 30)).data.sin().sum().backward()
            optimizer.step()
        return sealed.state_dict(), torch.rand(1), random.random(), np.random.rand()

    torch.testing.assert_close(train(1), train(0), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_ladder_holds_in_other_types(dtype):
    module, padded = (
        around(Apply(lambda x: x + 0.1 / x.shape[2] * x.tanh())).to(dtype),
        features(41, 20),
    )
    assert running_alone(seal(module.eval(), padded.to(dtype))) == ["1.0"]


def test_under_autocast_a_leak_below_its_rounding_is_found():
    module = around(Apply(lambda x: x + 0.1 / x.shape[2] * x.tanh())).eval()
    with torch.autocast("cpu", torch.bfloat16):
        assert running_alone(seal(module, features(41, 20).to(torch.bfloat16))) == ["1.0"]
