"""`seal_`: the caller's code stays as it was, and gets what each utterance gets alone."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
import torchaudio
import transformers
from torch import nn
from torch.nn import functional

import lengthwise as lw
from benchmarks.architectures import batch
from lengthwise.errors import LengthError, SealError

LABELS = torch.tensor([[3, 4, 5, 6], [7, 8, -100, -100], [9, -100, -100, -100]])


def ctc_model(**options):
    config = transformers.Wav2Vec2Config(
        **dict.fromkeys(("hidden_size", "intermediate_size"), 16),
        **dict.fromkeys(("num_hidden_layers", "num_attention_heads"), 2),
        **dict.fromkeys(("hidden_dropout", "activation_dropout", "attention_dropout"), 0.0),
        **dict.fromkeys(("final_dropout", "layerdrop", "mask_time_prob"), 0.0),
        conv_dim=[8, 8],
        conv_kernel=[10, 3],
        conv_stride=[5, 2],
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        vocab_size=12,
        **options,
    )
    return transformers.Wav2Vec2ForCTC(config).eval()


def results_alone(model, wav, **options):
    return [
        model(each[None], labels=labels[None], **options)
        for each, labels in zip(wav.unpad(), LABELS, strict=True)
    ]


def assert_starts_with(rows, expected, axis=0):
    cut = [row.narrow(axis, 0, e.shape[axis]) for row, e in zip(rows, expected, strict=True)]
    torch.testing.assert_close(cut, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def pair():
    model = ctc_model()
    return copy.deepcopy(model), lw.seal_(model, fallback=False)


@pytest.fixture
def wav():
    return batch([900, 777, 480])


def test_every_output_is_that_of_running_alone(pair, wav):
    plain, model = pair
    alone = results_alone(plain, wav, output_hidden_states=True)
    options = {"attention_mask": wav.mask().long(), "labels": LABELS, "output_hidden_states": True}
    output, leaky = model(wav.data, **options), plain(wav.data, **options)
    total = sum(each.loss for each in alone)
    assert type(output) is type(leaky) and not leaky.loss.allclose(total)
    torch.testing.assert_close(output.loss, total)
    assert_starts_with(output.logits, [each.logits[0] for each in alone])
    assert not output.logits[2, alone[2].logits.shape[1] :].any()
    for at, states in enumerate(output.hidden_states):
        assert_starts_with(states, [each.hidden_states[at][0] for each in alone])
    assert model.forward.repairs["wav2vec2.feature_extractor.conv_layers.0.layer_norm"] == "masked"


def test_lengths_may_come_by_position_by_name_or_with_the_data(pair, wav):
    plain, model = pair
    expected = [each.logits[0] for each in results_alone(plain, wav)]
    assert_starts_with(model(wav.data, wav.mask().long()).logits, expected)
    assert_starts_with(model(attention_mask=wav.mask().long(), input_values=wav.data)[0], expected)
    assert_starts_with(model(wav, return_dict=False)[0], expected)
    assert_starts_with(lw.Chain(model)(wav).unpad(), expected)
    assert lw.audit(model, wav).ok and not lw.audit(plain, wav).ok


def test_it_stays_the_same_model_to_the_code_around_it(pair, wav, tmp_path):
    plain, model = pair
    assert type(model) is type(plain) and repr(model) == repr(plain)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    model.save_pretrained(tmp_path)
    loaded = type(plain).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict())


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_gets_the_gradients_of_running_alone(wav, checkpointing):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = ctc_model()
    model.freeze_feature_encoder()
    if checkpointing:  # and sealed before the adapters come
        lw.seal_(model, wav, fallback=False)
    model = peft.get_peft_model(model, config).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    else:
        lw.seal_(model, fallback=False)
    weights = [each for each in model.parameters() if each.requires_grad]
    loss = model(wav.data, attention_mask=wav.mask().long(), labels=LABELS).loss
    found = torch.autograd.grad(loss, weights)
    total = sum(each.loss for each in results_alone(lw.unseal_(model), wav))
    torch.testing.assert_close(found, torch.autograd.grad(total, weights), atol=1e-4, rtol=1e-3)


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.norm = nn.Conv1d(3, 4, 3, 2, 1), nn.GroupNorm(1, 4)
        self.rnn = nn.GRU(4, 2, batch_first=True)

    def encode(self, x, lengths=None):
        return self._norm(self.down(x))

    def _norm(self, x):
        return self.norm(x)

    def forward(self, x, lengths=None):
        codes = self.encode(x)
        return {"codes": codes, "last": self.rnn(codes.mT)[1], "loss": codes.square().mean()}

    def names(self, x, lengths=None):
        return [f"{float(each.sum()):.3f}" for each in self.down(x)]


def features():
    return batch([40, 31, 18], 3, time_dim=2)


@pytest.mark.parametrize("form", ["counts", "lengths", "list"])
def test_other_methods_are_exact_with_any_kind_of_lengths(form):
    plain, padded = Codec().eval(), features()
    model = lw.seal_(copy.deepcopy(plain))
    lengths = padded.counts.tolist() if form == "list" else getattr(padded, form)
    alone = [plain(each[None]) for each in padded.unpad()]
    assert_starts_with(model.encode(padded.data, lengths), [each["codes"][0] for each in alone], 1)
    last = torch.cat([each["last"] for each in alone], 1)
    torch.testing.assert_close(model(padded.data, lengths=lengths)["last"], last)
    assert "alone" not in model.forward.repairs.values()
    with pytest.warns(UserWarning, match="each utterance alone"):
        names = model.names(padded.data, lengths)
    assert names == [plain.names(each[None])[0] for each in padded.unpad()]


def test_copies_are_sealed_and_independent_and_it_can_be_undone():
    plain, padded = Codec().eval(), features()
    model = lw.seal_(copy.deepcopy(plain))
    expected = model.encode(padded)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(twin.encode(padded), expected)
        nn.init.zeros_(twin.down.weight)
        assert not twin.encode(padded).allclose(model.encode(padded))
    assert vars(lw.unseal_(model)).keys() == vars(plain).keys()
    assert torch.equal(model.encode(padded.data, padded.counts), plain.encode(padded.data))


def test_a_padded_batch_with_no_lengths_is_warned_of_once():
    model, padded = lw.seal_(Codec().eval()), features()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model(torch.randn(3, 3, 20))
        assert not caught
        model(padded.data), model(padded.data)
    assert len(caught) == 1 and "looks padded, with no lengths" in str(caught[0].message)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_loss_that_would_count_padding_is_taken_from_each_utterance(reduction):
    class Smoother(Codec):
        def forward(self, x):
            codes = self.encode(x)
            return functional.huber_loss(codes, codes.cos(), reduction=reduction), codes

    model, padded = Smoother().eval(), features()
    losses = torch.stack([model(each[None])[0] for each in padded.unpad()])
    with pytest.warns(UserWarning, match="a loss that it returns counts the padding"):
        loss, _ = lw.seal_(model)(padded)
    torch.testing.assert_close(loss, getattr(losses, reduction)())


def test_lengths_that_a_model_returns_are_exact():
    model, padded = torchaudio.models.Conformer(4, 2, 4, 1, 3).eval(), batch([30, 21, 9], 4)
    expected = [model(each[None], torch.tensor([len(each)]))[0][0] for each in padded.unpad()]
    output, counts = lw.seal_(model, fallback=False)(padded.data, padded.counts)
    assert_starts_with(output, expected)
    assert counts.tolist() == [30, 21, 9]

    class Relative(Codec):
        def forward(self, x, lens):
            return self.encode(x), lens

    padded = features()
    output, lengths = lw.seal_(Relative().eval())(padded.data, padded.lengths)
    assert lw.to_counts(lengths, output.shape[2]).tolist() == [20, 16, 9]


def test_generate_gives_the_tokens_of_running_alone():
    sizes = dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim", "conv_channels"), 8)
    config = transformers.Speech2TextConfig(
        **sizes,
        encoder_layers=1,
        decoder_layers=1,
        vocab_size=9,
        input_feat_per_channel=4,
        init_std=1.0,
    )
    model = transformers.Speech2TextForConditionalGeneration(config).eval()
    padded = batch([41, 22, 9, 30], 4)
    alone = [model.generate(each[None], max_new_tokens=5)[0] for each in padded.unpad()]
    inputs = {"input_features": padded.data, "attention_mask": padded.mask().long()}
    with pytest.warns(UserWarning, match="decodes step by step"):
        found = lw.seal_(model).generate(**inputs, max_new_tokens=5)
    assert torch.equal(found, lw.batch_pad_right(alone, value=config.pad_token_id)[0])
    with pytest.raises(SealError, match="decodes step by step"):
        lw.seal_(model, fallback=False).generate(**inputs, max_new_tokens=5)


def test_a_seal_inside_another_lets_the_outer_one_do_the_work():
    plain, padded = nn.Sequential(Codec().down, nn.GroupNorm(1, 4)).eval(), features()
    model = copy.deepcopy(plain)
    lw.seal_(model[1])
    expected = [plain(each[None])[0] for each in padded.unpad()]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_starts_with(lw.seal_(model)(padded), expected, 1)
        torch.testing.assert_close(lw.seal(model)(padded).unpad(), expected)


def test_what_cannot_be_read_for_sure_is_refused(pair, wav):
    with pytest.raises(LengthError, match="needs padding on the right"):
        pair[1](wav.data, wav.mask().long().flip(1))

    class Image(nn.Conv2d):
        def forward(self, x, lens):
            return super().forward(x)

    model, data, lengths = (
        Image(1, 1, 3, padding=1),
        torch.randn(2, 1, 12, 20),
        torch.tensor([1, 0.5]),
    )
    with pytest.raises(LengthError, match="time could be on axis 2 or 3"):
        lw.seal_(model)(data, lengths)
    found = lw.seal_(model, time_dim=-1)(data, lengths)
    torch.testing.assert_close(found[1:, ..., :10], model(data[1:, ..., :10], lengths[:1]))


class Net(nn.Module):
    """A leaky body, and whatever `finish` makes of its input and its result."""

    def __init__(self, finish=lambda m, x, y: y):
        super().__init__()
        self.body, self.finish = nn.Sequential(nn.Conv1d(3, 3, 1), nn.GroupNorm(1, 3)), finish
        self.register_buffer("step", torch.tensor(0))

    def forward(self, x, mask=None, lengths=None, gains=None):
        return self.finish(self, x, self.body(x))

    def embed(self, x, lengths):
        return self(x).mean(2)


def each_alone(model, padded):
    return [model(each[None]) for each in padded.unpad()]


@pytest.mark.filterwarnings("ignore:Sealed")
@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x, y: functional.mse_loss(y, x) if m.training else torch.zeros(()),
        lambda m, x, y: torch.stack([functional.mse_loss(y, x), functional.l1_loss(y, x)]),
        lambda m, x, y: float(functional.mse_loss(y, x).detach()) + y.sum().item() * 0,
    ],
)
def test_no_form_of_loss_counts_the_padding(loss):
    model, padded = Net(lambda m, x, y: (y, loss(m, x, y))).train(), features()
    expected = sum(each[1] for each in each_alone(model, padded)) / 3
    torch.testing.assert_close(lw.seal_(model)(padded)[1], expected)


@pytest.mark.filterwarnings("ignore:Sealed")
def test_outputs_that_lose_their_batch_axis_alone_are_compared_or_refused():
    model, padded = (
        Net(lambda m, x, y: (y, (y.abs().sum((1, 2)) / y.shape[2]).squeeze())),
        features(),
    )
    expected = torch.stack([each[1] for each in each_alone(model, padded)])
    torch.testing.assert_close(lw.seal_(model)(padded)[1], expected)
    with pytest.raises(SealError, match="differ in `1`, which is neither by utterance"):
        lw.seal_(Net(lambda m, x, y: (y / y.shape[2], y.shape[2])))(padded)
    with pytest.raises(SealError, match="`gains` is a list with an entry for each utterance"):
        lw.seal_(Net(lambda m, x, y: y / y.shape[2]))(padded, gains=[1, 2, 3])


def test_a_method_that_calls_the_module_and_a_mask_with_a_feature_axis():
    model, padded = Net(), batch([40, 31, 18], 3)
    expected = torch.cat([model.embed(each[None].mT, None) for each in padded.unpad()])
    torch.testing.assert_close(lw.seal_(model).embed(padded.data.mT, padded.counts), expected)
    model.body.insert(0, nn.Linear(3, 3))
    model.body[0].forward = lambda x: x.mT
    expected = [each[0] for each in each_alone(model, padded)]
    assert_starts_with(model(padded.data, padded.mask()[..., None]), expected, 1)


def test_a_branch_on_a_buffer_is_watched_on_every_pass():
    model = Net()
    model.body.append(inner := Net(lambda m, x, y: x - x.mean(2, True) if m.step > 2 else x))
    plain, padded = copy.deepcopy(model), features()
    lw.seal_(model, check_every=0)
    for step in range(5):
        inner.step.fill_(step), plain.body[2].step.fill_(step)
        assert_starts_with(model(padded), [each[0] for each in each_alone(plain, padded)], 1)


def test_lengths_and_masks_of_something_else_are_not_taken_for_padding():
    x, hidden = torch.randn(3, 3, 40), ~features().mask()
    with pytest.raises(LengthError, match="`lengths` of at most 10 .* do not look padded"):
        lw.seal_(Net())(x, lengths=torch.tensor([10, 8, 5]))
    model = Net()
    expected = model(x)
    with pytest.warns(UserWarning, match="no lengths that it can read"):
        assert lw.seal_(model)(x, mask=hidden).equal(expected)
