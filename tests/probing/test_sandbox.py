import logging
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import lengthwise as lw
from lengthwise.probing.call import Call
from lengthwise.probing.observers import Observer, Site
from lengthwise.probing.reachable import submodules
from lengthwise.probing.sandbox import Sandbox
from tests.auditing import zoo
from tests.sealing.test_sealed import alone

CPU = torch.device("cpu")


def test_a_call_is_cut_to_an_utterance_with_its_lengths_masks_and_ids_made_anew():
    def stage(x, lengths, *, mask, names, table):
        return x.shape, lengths.tolist(), mask.tolist(), names, table.shape

    padded = zoo.batch([5, 3])
    kwargs = {"mask": ~padded.mask(), "names": ["a", "b"], "table": torch.ones(5, 7)}
    call = Call(stage, tuple(padded), kwargs, 2, [0, 1])
    call.set_time(1, {0: 5, 1: 3}, call.lengths)
    assert call.select([1])() == ((1, 3, zoo.C), [1.0], [[False] * 3], ["b"], (3, 7))
    assert call.select([1], 4)()[1:3] == ([0.75], [[False] * 3 + [True]])


def test_an_observer_sees_sites_as_plain_data_and_leaves_the_module_as_it_was():
    class Sites(Observer):
        def on_function(self, name, function, args, kwargs):
            sites.append(self.site(name))
            return function(*args, **kwargs)

    module, sites = nn.Sequential(nn.Sequential(nn.Tanh()), tanh := nn.Tanh(), tanh), []
    before, x = [set(vars(each)) for each in module.modules()], torch.ones(2)
    with Sandbox(module, CPU) as box:
        box.run(lambda: module(x), Sites(submodules(module)))
    assert sites == [Site("0.0", "tanh", None, 1), *(Site("1", "tanh", None, n) for n in (1, 2))]
    assert [set(vars(each)) for each in module.modules()] == before


def test_nothing_calls_a_users_train_or_eval():
    class Jealous(nn.Linear):
        def train(self, mode=True):
            raise AssertionError("train() was called")

    module = nn.Sequential(Jealous(zoo.C, zoo.C), nn.Softmax(1))
    for use in (lw.seal, lw.audit, lambda module, padded: lw.Chain(module)(padded)):
        use(module, zoo.batch())
    assert all(each.training for each in module.modules())


def test_only_the_probing_thread_is_silenced_and_only_while_it_probes(caplog):
    def speak(who):
        warnings.warn(who, stacklevel=1)
        logging.getLogger("user").warning(who)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before = list(warnings.filters), logging.getLogRecordFactory()
        with Sandbox(nn.Identity(), CPU), ThreadPoolExecutor(1) as pool:
            speak("probe")
            pool.submit(speak, "other thread").result()
        assert (warnings.filters, logging.getLogRecordFactory()) == before
        speak("afterwards")
    assert (
        [str(each.message) for each in caught] == caplog.messages == ["other thread", "afterwards"]
    )


def test_a_chain_over_other_modules_does_not_wait_for_a_sandbox():
    chain, padded = lw.Chain(zoo.linear()), zoo.batch()
    expected = chain(padded).data
    with Sandbox(nn.Identity(), CPU), ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(chain, padded).result(60).data, expected)


@pytest.mark.filterwarnings("ignore:Sealed")
@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.parametrize("kind", ["chain", "sealed"])
def test_one_module_serves_several_threads_while_it_probes_and_checks(kind, warm):
    layers = [zoo.flip(), zoo.conv(3, 2, 1), nn.BatchNorm1d(zoo.C), zoo.conv(3, padding=1)]
    if kind == "sealed":
        layers += [nn.GroupNorm(2, zoo.C), zoo.op(lambda x: x / x.shape[2])]
    module = nn.Sequential(*layers).eval()
    served = lw.seal(module, check_every=3) if kind == "sealed" else lw.Chain(*module)
    batches = [zoo.batch([width, width - 1, 13]) for width in (30, 48, 150, 31, 700) * 8]
    expected, filters = [alone(module, each) for each in batches], list(warnings.filters)
    before, barrier = [dict(vars(each)) for each in module.modules()], threading.Barrier(4)
    if warm:
        served(batches[0])
    with ThreadPoolExecutor(4, initializer=barrier.wait) as pool:
        found = list(pool.map(lambda padded: served(padded).unpad(), batches))
    torch.testing.assert_close(found, expected)
    assert [vars(each) for each in module.modules()] == before
    assert (warnings.filters, logging.root.manager.disable) == (filters, 0)


def test_a_pooling_model_is_probed_at_modest_lengths():
    def pooled(x):
        note(x.shape[1])
        return x.unfold(1, 8, 8).amax(1)

    note = (widths := []).append
    lw.Chain(pooled)(lw.PaddedData.from_counts(torch.ones(2, 800), [800, 333]))
    assert max(widths) < 50_000


@pytest.mark.parametrize("name", ["mask", "padding_mask"])
@pytest.mark.parametrize("true_is_real", [True, False])
@pytest.mark.parametrize("optional", [True, False])
def test_audit_chain_and_seal_all_find_what_a_mask_means(name, true_is_real, optional):
    def centred(x, mask):
        real = torch.ones_like(x) if mask is None else (mask == true_is_real)[..., None]
        return x - (x * real).sum(1, keepdim=True) / real.sum(1, keepdim=True)

    stage = eval(f"lambda x, {name}{'=None' * optional}: centred(x, {name})", {"centred": centred})
    padded = zoo.batch()
    expected = [each - each.mean(0) for each in padded.unpad()]
    assert lw.audit(stage, padded).ok
    for wrapped in (lw.Chain(stage), lw.seal(stage, fallback=False)):
        torch.testing.assert_close(wrapped(padded).unpad(), expected)
    assert lw.length_map(stage, padded.data)(7) == 7


def test_a_mask_of_another_kind_is_left_out_or_refused():
    def square(x, mask=None):
        return x if mask is None else x * mask.view(x.shape[1], x.shape[1]).sum()

    assert torch.equal(lw.Chain(square)(zoo.batch()).data, zoo.batch().data)
    assert "was left out" in lw.audit(square, zoo.batch()).notes[0]
    with pytest.raises(lw.errors.LengthError, match="fails on a batch × time `mask`"):
        lw.Chain(lambda x, mask: square(x, mask))(zoo.batch())


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "torch.set_float32_matmul_precision('high')",
        "torch.backends.fp32_precision = 'tf32'",
    ],
)
def test_tf32_is_switched_off_and_back_whichever_of_torchs_switches_set_it(setting):
    script = f"""
import contextlib, torch
from torch.backends import cuda, cudnn
from lengthwise.probing.sandbox import _switch_off_tf32

def state():
    found = [each.fp32_precision for each in (cuda.matmul, cudnn.conv, cudnn.rnn)]
    for read in (torch.get_float32_matmul_precision, lambda: cudnn.allow_tf32):
        with contextlib.suppress(RuntimeError):
            found.append(read())
    return found

{setting}
before = state()
with contextlib.ExitStack() as stack:
    _switch_off_tf32(stack)
    assert state()[:3] == ["ieee"] * 3 and len(state()) >= len(before), state()
assert state() == before, (state(), before)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_module_may_hand_its_chain_to_a_thread_of_its_own():
    def run(module, padded):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(module.chain, padded).result(20)

    module = zoo.Padded(run, chain=lw.Chain(zoo.linear())).eval()
    module(zoo.batch())
    assert lw.audit(module, zoo.batch()).ok
