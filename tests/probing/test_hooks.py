import pytest
import torch
from torch import nn

import lengthwise as lw
from tests.auditing import zoo
from tests.sealing.test_sealed import alone


def centre(module, args, y):
    return y - y.mean(1, keepdim=True)


def centre_in_place(module, args, y):
    y -= y.mean(1, keepdim=True)


def assert_exact(sealed, module):
    torch.testing.assert_close(sealed(zoo.batch()).unpad(), alone(module, zoo.batch()))


@pytest.mark.parametrize("hook", [centre, centre_in_place])
def test_a_hook_that_changes_a_result_is_part_of_the_model_and_one_beside_it_is_not(hook):
    module, calls = zoo.between().eval(), []
    module[0].register_forward_hook(hook)
    module[1].register_forward_hook(lambda module, args, y: calls.append(1) or y)
    assert [each.stage for each in lw.audit(module, zoo.batch()).findings] == ["0"]
    assert len(calls) == 1
    lw.length_map(module, zoo.batch().data)
    assert len(calls) == 2
    calls.clear()
    sealed = lw.seal(module, zoo.batch(), fallback=False, check_every=1)
    sealed(zoo.batch())
    assert len(calls) == 2, "the real call, and one more"
    assert_exact(sealed, module)


def test_a_hook_that_changes_a_length_is_followed():
    module = zoo.between()
    module[1].register_forward_pre_hook(lambda module, args: args[0][:, ::2])
    assert lw.Chain(module)(zoo.batch()).counts.tolist() == [24, 15, 21, 7]


def test_a_hook_whose_side_effect_the_model_needs_is_kept():
    kept = []
    module = zoo.Net(lambda m, x: m.proj(x) * kept.pop().softmax(1), proj=zoo.linear())
    module.proj.register_forward_hook(lambda module, args, y: kept.append(y))
    assert not lw.audit(module, zoo.batch()).ok
    assert_exact(lw.seal(module, fallback=False), module)


def test_a_hook_is_needed_even_if_what_it_stored_last_is_still_there():
    kept = {}
    module = zoo.Net(lambda m, x: m.proj(x) * kept["y"].softmax(1), proj=zoo.linear()).eval()
    module.proj.register_forward_hook(lambda module, args, y: kept.update(y=y))
    module(zoo.batch().data)
    assert [each.source for each in lw.audit(module, zoo.batch()).findings] == ["padding"]
    module(zoo.batch().data)
    assert_exact(lw.seal(module, fallback=False), module)


def test_each_audit_and_seal_judges_the_hooks_for_itself():
    module, switch = zoo.between().eval(), []
    module[0].register_forward_hook(lambda *args: centre(*args) if switch else None)
    assert lw.audit(module, zoo.batch()).ok
    switch.append("on")
    assert_exact(lw.seal(module), module)
    switch.clear()
    assert lw.audit(module, zoo.batch()).ok
    switch.append("on")
    assert not lw.audit(module, zoo.batch()).ok


def test_hooks_that_come_and_go_after_sealing_are_noticed():
    module = zoo.between().eval()
    sealed = lw.seal(module, zoo.batch())
    with module[0].register_forward_hook(centre):
        assert_exact(sealed, module)
    assert_exact(sealed, module)


def test_a_new_watcher_for_each_batch_costs_no_probing():
    passes = []
    module = zoo.between(zoo.op(lambda x: passes.append(1) or x)).eval()
    sealed = lw.seal(module, zoo.batch())
    for _ in range(2):
        passes.clear()
        with module[0].register_forward_hook(lambda *_: None):
            sealed(zoo.batch())
    assert len(passes) == 3, "with the hook, without it, and the real one"


def test_a_watcher_that_begins_to_act_is_noticed():
    module, switch = zoo.between().eval(), []
    module[0].register_forward_hook(lambda *args: centre(*args) if switch else None)
    assert_exact(sealed := lw.seal(module), module)
    switch.append("on")
    assert_exact(sealed, module)


def test_weights_that_a_hook_computes_are_computed():
    module = zoo.channels_first(nn.utils.spectral_norm(zoo.conv(3, padding=1))).eval()
    assert_exact(lw.seal(module, fallback=False), module)
