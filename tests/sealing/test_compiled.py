"""A sealed module under `torch.compile`, against its own eager pass and running alone."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import lengthwise as lw
from benchmarks.architectures import batch
from lengthwise.errors import SealError
from lengthwise.nn.recurrence_op import traced_recurrence
from tests.sealing.test_in_place import Codec, Net, ctc_model
from tests.sealing.test_sealed import alone, features, network


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(module, fullgraph=True):
    backend = CompileCounterWithBackend("aot_eager")
    return torch.compile(module, backend=backend, fullgraph=fullgraph), backend


def named(padded, *ids):
    return lw.PaddedData.from_counts(padded.data, padded.counts, padded.time_dim, ids)


def test_one_graph_serves_all_counts_and_ids_forward_and_backward():
    module = network().train()
    sealed, weights = lw.seal(module), list(module.parameters())
    sealed(features())
    fast, backend = compiled(sealed)
    for counts in [(40, 31, 18), (7, 40, 22), (40, 40, 40)]:
        padded = named(features(counts), *counts)
        found, expected = fast(padded), sealed(padded)
        assert found.ids == padded.ids and found.counts.equal(expected.counts)
        torch.testing.assert_close(found.data, expected.data)
        gradients = [
            torch.autograd.grad(each.data.cos().sum(), weights) for each in (found, expected)
        ]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert backend.frame_count == 1 and module[1].num_batches_tracked == 7


def test_a_model_that_was_sealed_in_place_compiles_with_its_own_arguments():
    model = lw.seal_(ctc_model())
    first, wav = batch([900, 777, 480]), batch([333, 900, 610])
    model(first.data, attention_mask=first.mask().long(), labels=None)
    fast, _ = compiled(model)
    with torch.no_grad():
        logits = fast(wav.data, attention_mask=wav.mask().long(), labels=None).logits
        for row, each in zip(logits, alone(model, wav), strict=True):
            torch.testing.assert_close(row[: len(each)], each)
        with pytest.raises(lw.errors.LengthError, match="padding on the right"):
            fast(wav.data, attention_mask=wav.mask().long().flip(1), labels=None)


def test_a_padding_that_only_shifts_an_axis_is_left_alone_as_in_eager_mode():
    def skewed(x):  # the shift of relative positions in a Conformer
        rows, size = x.shape[0], x.shape[2]
        scores = x.sum(1)[:, :, None] * torch.arange(1.0 - size, size)
        scores = nn.functional.pad(scores, (1, 0)).view(rows, 2 * size, size)
        return scores[:, 1:].reshape(rows, size, -1)[..., :size].softmax(2) @ x.mT

    sealed, padded = lw.seal(skewed, fallback=False), features()
    expected = sealed(padded)
    torch.testing.assert_close(compiled(sealed)[0](padded).data, expected.data)


def test_a_changed_setting_or_mode_is_not_served_by_the_old_graph():
    module, padded = network().eval(), features()
    sealed = lw.seal(module)
    fast, backend = compiled(sealed, fullgraph=False)
    for change in (lambda: None, lambda: setattr(module[0], "stride", (3,)), module[0].train):
        change()
        graphs = len(backend.graphs)
        for _ in range(2):
            torch.testing.assert_close(fast(padded).unpad(), alone(module, padded))
        assert len(backend.graphs) > graphs


class Counting(nn.Conv1d):
    def __init__(self):
        super().__init__(3, 3, 3, padding=1)
        self.seen = []

    def forward(self, x):
        self.seen.append(1)
        return super().forward(x)


@pytest.mark.filterwarnings("ignore:Sealed")
def test_what_a_graph_would_lose_runs_eagerly():
    counting, hooked, calls, padded = Counting(), network().eval(), [], features()
    hooked[0].register_forward_hook(lambda *_: calls.append(1))
    gain = torch.ones(1, requires_grad=True)
    for module, log in [(counting, counting.seen), (hooked, calls)]:
        torch.compiler.reset()
        (sealed := lw.seal(module))(padded)
        fast, _ = compiled(sealed, fullgraph=False)
        log.clear()
        with pytest.warns(UserWarning, match="cannot be compiled, and runs eagerly"):
            fast(padded), fast(padded)
        assert log == [1, 1]
    for function in (lambda x: (x * gain).flip(2), lambda x: torch.fft.fft(x * gain).real):
        torch.compiler.reset()
        expected = (sealed := lw.seal(function))(padded).data.sum()
        found = compiled(sealed, fullgraph=False)[0](padded).data.sum()
        torch.testing.assert_close(*[torch.autograd.grad(each, gain) for each in (found, expected)])


def test_a_batch_that_shows_the_compiled_repairs_wrong_is_refused():
    def late(x):
        return torch.fft.fft(x).real if x.shape[2] < 12 else x.flip(2)

    sealed = lw.seal(late)
    sealed(features((90, 70, 60)))
    fast, _ = compiled(sealed)
    fast(features((90, 70, 60)))
    with pytest.raises(SealError, match="needs other repairs"):
        fast(features((90, 70, 8)))


def test_a_recurrent_layer_compiles_with_its_last_state():
    model, padded = lw.seal_(Codec()), features()
    expected = model(padded.data, padded.counts)["last"]
    found = compiled(model)[0](padded.data, padded.counts)["last"]
    torch.testing.assert_close(found, expected)
    weights = list(model.parameters())
    torch.testing.assert_close(
        *[torch.autograd.grad(each.sum(), weights) for each in (found, expected)]
    )


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bias", [True, False])
def test_the_traced_recurrence_equals_torchs_on_each_utterance(kind, bias):
    rnn, padded = kind(3, 4, 2, bias, bidirectional=True), batch([9, 4, 1], 3).cleared(torch.nan)
    state = torch.randn(2, 4, 3, 4)
    start = tuple(state) if kind is nn.LSTM else state[0]
    args = padded.data.transpose(0, 1), start, rnn._flat_weights, bias, 2, 0.0, False, True, False
    output, *last = traced_recurrence(args, padded.counts)
    for row, each in enumerate(padded.unpad()):
        expected, true = rnn(each, tuple(state[:, :, row]) if kind is nn.LSTM else state[0, :, row])
        torch.testing.assert_close(output[: len(each), row], expected)
        torch.testing.assert_close([s[:, row] for s in last], true if kind is nn.LSTM else [true])


@pytest.mark.filterwarnings("ignore:Sealed")
def test_a_scheduled_value_is_never_frozen_in_a_graph():
    model, padded = Net(lambda m, x, y: (y * m.table["gain"] * m.window / m.heat, None)), features()
    model.table, model.heat, model.window = {"gain": 1.0}, 1.0, torch.ones(3, 1)
    lw.seal_(model)(padded)
    strict, fast = compiled(model)[0], compiled(model, fullgraph=False)[0]
    assert strict(padded)[1] is None
    for step in range(5):
        if step:
            model.heat *= 0.8
        model.table["gain"] += not step
        torch.testing.assert_close(fast(padded)[0], model(padded)[0])
