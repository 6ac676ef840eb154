"""Each mask goes into its real consumer, whose output must equal that of the utterance alone."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from lengthwise import PaddedData, masks
from lengthwise.errors import LengthError


def noisy(*counts, size=8):
    return PaddedData.from_counts(torch.randn(len(counts), max(counts) + 2, size), counts)


def assert_as_alone(output, counts, alone):
    for row, count, expected in zip(output, counts, alone, strict=True):
        torch.testing.assert_close(row[:count], expected[0], atol=1e-5, rtol=1e-5)


def singles(padded):
    return [row[None] for row in padded.unpad()]


@pytest.mark.parametrize("causal", [False, True])
def test_multihead_attention(causal):
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True), noisy(3, 7, 1)
    output, _ = layer(
        *[x.data] * 3,
        key_padding_mask=masks.key_padding_mask(x),
        attn_mask=masks.causal_mask(x) if causal else None,
    )
    future = nn.Transformer.generate_square_subsequent_mask
    alone = [
        layer(a, a, a, attn_mask=future(a.shape[1]) if causal else None)[0] for a in singles(x)
    ]
    assert_as_alone(output, x.counts, alone)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("training", [False, True])
def test_transformer(training):
    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0, batch_first=True).train(training)
    source, target = noisy(3, 7, 1), noisy(5, 2, 4)
    with torch.set_grad_enabled(training):
        output = model(source.data, target.data, **masks.transformer_masks(source, target))
        alone = [
            model(s, t, tgt_mask=model.generate_square_subsequent_mask(t.shape[1]))
            for s, t in zip(singles(source), singles(target), strict=True)
        ]
    assert_as_alone(output, target.counts, alone)


@pytest.mark.parametrize("causal", [False, True])
def test_scaled_dot_product_attention(causal):
    def attend(data, **options):
        heads = data.unflatten(2, (2, 4)).transpose(1, 2)
        return scaled_dot_product_attention(heads, heads, heads, **options).transpose(1, 2)

    x = noisy(3, 7, 1)
    output = attend(x.data, attn_mask=masks.sdpa_mask(x, causal=causal))
    assert_as_alone(output, x.counts, [attend(a, is_causal=causal) for a in singles(x)])


def test_hugging_face():
    from transformers import BertConfig, BertModel

    config = BertConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, initializer_range=1.0
    )
    model, x = BertModel(config).eval(), noisy(3, 7, 1)
    output = model(inputs_embeds=x.data, attention_mask=masks.attention_mask(x))[0]
    assert_as_alone(output, x.counts, [model(inputs_embeds=a)[0] for a in singles(x)])


def test_packed_sequences_both_ways():
    layer, x = nn.LSTM(8, 3, batch_first=True, bidirectional=True), noisy(3, 7, 1)
    packed, _ = layer(masks.to_packed(x))
    output = masks.from_packed(packed)
    assert output.counts.tolist() == [3, 7, 1]
    assert_as_alone(output.data, x.counts, [layer(a)[0] for a in singles(x)])
    with pytest.raises(LengthError, match=r"like= has \[3, 6, 1\]"):
        masks.from_packed(packed, like=noisy(3, 6, 1))


def test_like_restores_the_width_the_axis_and_the_ids():
    x = PaddedData.from_counts(torch.randn(2, 4, 9), [3, 5], time_dim=2, ids=["a", "b"])
    back = masks.from_packed(masks.to_packed(x), like=x)
    assert torch.equal(back.data, x.cleared().data)
    assert (back.time_dim, back.ids) == (2, ["a", "b"])


def test_what_cannot_be_masked_or_packed_is_named():
    with pytest.raises(LengthError, match=r"utterance 1 \('b'\)"):
        masks.to_packed(PaddedData.from_counts(torch.ones(2, 3), [3, 0], ids=["a", "b"]))
    with pytest.raises(LengthError, match="takes a PaddedData"):
        masks.key_padding_mask(torch.ones(2, 3))
