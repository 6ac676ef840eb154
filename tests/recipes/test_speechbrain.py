"""Our batch in SpeechBrain's modules, and theirs in our losses, with nothing converted."""

import pytest
import torch
from torch.testing import assert_close

import lengthwise as lw

pytest.importorskip("speechbrain")

from speechbrain.dataio.batch import PaddedBatch as TheirBatch
from speechbrain.lobes.features import Fbank
from speechbrain.nnet import losses as their_losses
from speechbrain.nnet.RNN import AttentionalRNNDecoder
from speechbrain.processing.features import InputNormalization


@pytest.fixture
def examples():
    return [
        {"id": str(tokens), "wav": torch.randn(samples), "tokens": torch.randint(1, 8, (tokens,))}
        for samples, tokens in [(16000, 7), (9600, 3), (4001, 5)]
    ]


def speechbrain_recipe(batch, losses):
    torch.manual_seed(1)
    wavs, wav_lens = batch.wav
    tokens, token_lens = batch.tokens
    features = InputNormalization(norm_type="sentence")(Fbank(n_mels=8)(wavs), wav_lens)
    decoder = AttentionalRNNDecoder(
        "gru", "content", hidden_size=8, attn_dim=8, num_layers=1, enc_dim=8, input_size=8
    )
    decoded, attention = decoder(torch.nn.Embedding(8, 8)(tokens), features, wav_lens)
    ctc = losses.ctc_loss(features.log_softmax(-1), tokens, wav_lens, token_lens, 0)
    nll = losses.nll_loss(decoded.log_softmax(-1), tokens, token_lens, label_smoothing=0.1)
    return features, decoded, attention, ctc, nll


@pytest.mark.parametrize(
    ("batch", "losses"),
    [(lw.PaddedBatch, their_losses), (TheirBatch, lw.losses), (lw.PaddedBatch, lw.losses)],
)
def test_a_recipe_gives_the_same_with_either_batch_and_either_losses(examples, batch, losses):
    expected = speechbrain_recipe(TheirBatch(examples), their_losses)
    assert_close(speechbrain_recipe(batch(examples), losses), expected)


def test_the_data_modules_batch_goes_through_a_speechbrain_recipe():
    data = lw.SpeechDataModule(train="demo:valid", tokenizer="word", batch_size=3)
    data.setup("fit")
    batch = next(iter(data.train_dataloader()))
    batch.tokens = batch.tokens.with_data(batch.tokens.data % 7 + 1)
    rows = zip(batch.wav.unpad(), batch.tokens.unpad(), strict=True)
    theirs = TheirBatch([{"wav": wav, "tokens": tokens} for wav, tokens in rows])
    assert_close(speechbrain_recipe(batch, their_losses), speechbrain_recipe(theirs, their_losses))


def test_their_padded_fields_go_into_our_loss_modules(examples):
    theirs, ours = TheirBatch(examples), lw.PaddedBatch(examples)
    logits = lw.Chain(Fbank(n_mels=8))(theirs.wav)
    assert logits.counts.tolist() == [101, 61, 26]
    frames, lengths = logits
    expected = their_losses.ctc_loss(
        frames.log_softmax(-1), theirs.tokens.data, lengths, theirs.tokens.lengths, 0
    )
    assert_close(lw.losses.CTCLoss()(logits, theirs.tokens), expected)
    scores = torch.randn(3, 7, 8)
    expected = their_losses.nll_loss(scores.log_softmax(-1), *theirs.tokens)
    assert_close(lw.losses.AttentionLoss()(scores, theirs.tokens), expected)
    assert lw.losses.L1Loss()(theirs.wav, ours.wav) == 0
