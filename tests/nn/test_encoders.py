"""Recurrence, subsampling, the Conformer and pooling against torch and torchaudio."""

import pytest
import torch
import torch.nn.functional as F
import torchaudio

import lengthwise as lw
from lengthwise import nn
from tests.nn.cases import assert_close, pad


@pytest.fixture
def alone():
    return [torch.randn(count, 8) for count in (5, 17, 1, 12)]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bidirectional", [True, False])
def test_both_ways_to_run_a_recurrent_layer_equal_torchs(alone, kind, bidirectional):
    layer, batch = kind(8, 5, num_layers=3, bidirectional=bidirectional), pad(alone)
    expected = pad([layer.rnn(x)[0].detach() for x in alone], fill=0.0).data
    assert expected.shape[-1] == layer.output_size
    assert_close(layer(batch).data, expected)
    assert_close(layer._packed(batch), expected)


def test_recurrent_dropout_acts_between_layers_in_training(alone):
    layer = nn.LSTM(8, 5, num_layers=2, dropout=0.5)
    trained = torch.cat(layer(pad(alone)).unpad())
    assert (trained != 0).all()
    assert not torch.allclose(trained, torch.cat(layer.eval()(pad(alone)).unpad()))


@pytest.mark.parametrize("kind", ["1d", "2d"])
@pytest.mark.parametrize("factor", [1, 2, 4, 8])
def test_subsampling_is_its_plain_convolutions(alone, kind, factor):
    layer = nn.ConvSubsampling(8, 6, factor=factor, kind=kind, channels=3, kernel_size=5)
    for found, x in zip(layer(pad(alone)).unpad(), alone, strict=True):
        hidden = x.T if kind == "1d" else x[None]
        for convolution in layer.convolutions:
            hidden = F.gelu(convolution(hidden))
        hidden = hidden.transpose(0, 1).flatten(1)
        assert len(found) == -(-len(x) // factor)
        assert_close(found, hidden if kind == "1d" else layer.projection(hidden))


def test_without_positions_a_conformer_block_is_torchaudios(alone):
    ours = nn.Conformer(
        8, num_layers=1, num_heads=2, kernel_size=5, conv_norm="batch", rotary=False
    )
    theirs = torchaudio.models.Conformer(8, 2, 32, 1, 5)
    # Both list their parameters in the order of use, and only theirs has this redundant bias.
    bias = theirs.conformer_layers[0].conv_module.sequential[2].bias
    with torch.no_grad():
        bias.zero_()
        others = [parameter for parameter in theirs.parameters() if parameter is not bias]
        for mine, other in zip(ours.parameters(), others, strict=True):
            other.copy_(mine.normal_(std=0.5).view_as(other))
    for found, x in zip(ours.eval()(pad(alone)).unpad(), alone, strict=True):
        assert_close(found, theirs.eval()(x[None], torch.tensor([len(x)]))[0][0])


def test_rotary_attention_knows_distances_and_not_places():
    def last_frames(rotary, order, shift):
        torch.manual_seed(0)
        attention = nn.Conformer(8, num_heads=2, rotary=rotary).blocks[0].attention
        x = torch.randn(1, 5, 8)[:, order]
        padded = pad([F.pad(x[0], (0, 0, shift, 0))])
        padded.mask = lambda: (torch.arange(5 + shift) >= shift)[None]
        return attention(padded).data[0, -1]

    plain, swapped = [0, 1, 2, 3, 4], [3, 1, 2, 0, 4]
    assert_close(last_frames(True, plain, 30), last_frames(True, plain, 0))
    assert_close(last_frames(False, swapped, 0), last_frames(False, plain, 0))
    assert not torch.allclose(last_frames(True, swapped, 0), last_frames(True, plain, 0), atol=1e-3)


def test_pooling_gives_each_utterances_statistics(alone):
    means = torch.stack([x.mean(0) for x in alone])
    deviations = torch.stack([(x.var(0, correction=0) + 1e-5).sqrt() for x in alone])
    both, attentive = torch.cat([means, deviations], 1), nn.AttentivePooling(8)
    assert_close(nn.MeanPooling()(pad(alone)), means)
    assert_close(nn.StatisticsPooling()(pad(alone)), both)
    assert not torch.allclose(attentive(pad(alone)), both, atol=1e-3)
    torch.nn.init.zeros_(attentive.score.weight)
    assert_close(attentive(pad(alone)), both)


def test_reverse_and_pad_to_take_token_ids():
    tokens = lw.PaddedData.from_counts(torch.tensor([[1, 2, 3], [4, 5, 9]]), [3, 2])
    assert nn.Reverse()(tokens).data.tolist() == [[3, 2, 1], [5, 4, 0]]
    fixed = nn.PadTo(4, value=-100)(tokens)
    assert fixed.data.tolist() == [[1, 2, 3, -100], [4, 5, -100, -100]]
    assert fixed.counts.tolist() == [3, 2]
    assert nn.PadTo(2, truncate=True)(tokens).counts.tolist() == [2, 2]


def test_layers_mix_with_plain_modules_in_a_chain():
    chain = lw.Chain(
        nn.Resample(16000, 8000),
        nn.Fbank(8000),
        nn.UtteranceNorm(),
        nn.SpecAugment(),
        lambda x: x.transpose(1, 2),
        torch.nn.Conv1d(40, 8, 3, stride=2, padding=1),
        nn.BatchNorm(8),
        nn.LSTM(8, 4),
        nn.Conformer(8, num_layers=1, num_heads=2),
        nn.StatisticsPooling(),
        torch.nn.Linear(16, 3),
    ).eval()
    waves = [torch.randn(count) for count in (4000, 1601, 2999)]
    assert_close(chain(pad(waves)), torch.cat([chain(pad([wave])) for wave in waves]))
