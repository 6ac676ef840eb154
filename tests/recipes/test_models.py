import json
import random

import jiwer
import lightning as L
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lengthwise as lw
from lengthwise.errors import ConfigError
from lengthwise.recipes import (
    AttentionModel,
    CTCModel,
    JointModel,
    SpeakerModel,
    TransducerModel,
)
from lengthwise.recipes.ctc import best_path
from lengthwise.recipes.encoder import RandomTempo

RECOGNISERS = [CTCModel, AttentionModel, JointModel, TransducerModel]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def example(samples, tokens):
    ids = torch.randint(4, 9, (tokens,))
    return {
        "wav": torch.randn(samples)
        * torch.rand(samples // 400 + 1).repeat_interleave(400)[:samples],
        "tokens": ids,
        "tokens_bos": torch.cat([torch.tensor([1]), ids]),
        "tokens_eos": torch.cat([ids, torch.tensor([2])]),
        "label": tokens,
    }


def untrained(model_class):
    model = model_class(9, sample_rate=8000)
    model.log_dict = lambda *args, **kwargs: None
    # Large weights make the output depend on every frame, as a trained model's does.
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data *= 3
    model.encoder(lw.PaddedBatch([example(8000, 1)]).wav)
    return model.eval().double()


@pytest.mark.parametrize("model_class", RECOGNISERS)
@torch.no_grad()
def test_hypotheses_are_identical_at_batch_sizes_1_7_and_32(model_class):
    model, rng = untrained(model_class), random.Random(0)
    examples = [example(rng.randint(300, 4000), 1) for _ in range(32)]
    decoded = {
        size: [
            ids
            for start in range(0, 32, size)
            for ids in model.decode(
                lw.PaddedBatch(examples[start : start + size]).wav.to(torch.double)
            )
        ]
        for size in (1, 7, 32)
    }
    assert decoded[1] == decoded[7] == decoded[32]
    assert len({tuple(ids) for ids in decoded[1]}) > 8


@pytest.mark.parametrize("model_class", [*RECOGNISERS, SpeakerModel])
def test_the_loss_ignores_the_padding_and_a_filler_reaches_every_parameter(model_class):
    model = untrained(model_class)
    batch = lw.PaddedBatch([example(5000, 4), example(2111, 0), example(3000, 2)]).to(torch.double)
    expected = model.loss_of(batch)
    wider = nn.functional.pad(batch.wav.data, (0, 999))
    batch.wav = batch.wav.with_data(wider, counts=batch.wav.counts).cleared(torch.nan)
    assert_close(model.loss_of(batch), expected)

    batch.is_filler = True
    loss = model.train().loss_of(batch)
    loss.backward()
    assert loss == 0
    assert not any(parameter.grad.any() for parameter in model.parameters())


@torch.no_grad()
def test_decoders_that_never_end_stop_by_each_utterances_own_frames():
    wav = lw.PaddedBatch([example(4000, 1), example(700, 1)]).wav.to(torch.double)
    attention, transducer = untrained(AttentionModel), untrained(TransducerModel)
    attention.decoder.output.bias[5] = transducer.joiner[1].bias[5] = 1e3
    frames = attention(wav).counts.tolist()
    assert attention.decode(wav) == [[5] * count for count in frames]
    assert transducer.decode(wav) == [[5] * 5 * count for count in frames]


def test_the_best_path_merges_repeats_before_it_drops_blanks():
    paths = torch.tensor([[1, 1, 0, 1, 2, 2], [0, 2, 1, 1, 1, 1]])
    logits = lw.PaddedData.from_counts(nn.functional.one_hot(paths).float(), [6, 2])
    assert best_path(logits, 0) == [[1, 1, 2], [2]]


def test_a_random_tempo_draws_on_real_frames_in_order():
    frames = lw.PaddedData.from_counts(torch.arange(200.0).repeat(3, 1)[..., None], [200, 50, 3])
    for row, count in zip(RandomTempo()(frames).unpad(), [200, 50, 3], strict=True):
        assert 0.69 * count <= len(row) <= 1.2 * count
        assert (row.diff(dim=0) >= 0).all()
        assert count - 2 <= row.max() < count


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([lw.nn.Fbank(16000), nn.Linear(41, 8)], "input size is the output size"),
        ([lw.nn.Fbank(16000), lambda frames: frames.mT], "If time is last"),
        ([lw.nn.Fbank(16000), lw.nn.MeanPooling()], "no time axis"),
    ],
)
def test_an_encoder_that_does_not_fit_is_explained(stages, message):
    with pytest.raises(ConfigError, match=message):
        CTCModel(9, encoder=stages)


def guess(wav):
    return ["one two nine"[: count % 13].strip() for count in wav.counts]


def test_error_rates_are_jiwers_on_each_set_and_on_all():
    sets = [{"path": f"demo:{split}", "name": split} for split in ("valid", "test")]
    data = lw.SpeechDataModule(train="demo:valid", test=sets, sample_rate=8000, batch_size=7)
    model = CTCModel(data.vocab_size, sample_rate=8000)
    model.transcribe = guess
    scores = {}
    for part in L.Trainer(**QUIET).test(model, data, verbose=False):
        scores |= part

    pairs = {
        f"/{name}": [
            pair
            for batch in loader
            for pair in zip(batch.text, model.transcribe(batch.wav), strict=True)
        ]
        for name, loader in data.test_dataloader().items()
    }
    pairs[""] = pairs["/valid"] + pairs["/test"]
    expected = {
        f"test_{metric.__name__}{suffix}": metric(*map(list, zip(*rows, strict=True)))
        for suffix, rows in pairs.items()
        for metric in (jiwer.wer, jiwer.cer)
    }
    assert scores == pytest.approx(expected)


def test_rates_by_a_column_and_each_utterances_errors_are_jiwers(tmp_path):
    data = lw.SpeechDataModule(train="demo:valid", test="demo:test", sample_rate=8000, batch_size=7)
    (corpus,) = data.corpora("test").values()
    column = corpus.column_named("speaker")
    model = CTCModel(data.vocab_size, sample_rate=8000, metrics_by="speaker")
    model.transcribe = guess
    trainer = L.Trainer(callbacks=[lw.callbacks.PredictionWriter(tmp_path)], **QUIET)
    (scores,) = trainer.test(model, data, verbose=False)

    lines = {line["id"]: line for line in map(json.loads, (tmp_path / "test.jsonl").open())}
    for row in corpus:
        line = lines[row["id"]]
        edits = jiwer.process_words(row["text"], line["hypothesis"])
        assert line["errors"] == edits.substitutions + edits.deletions + edits.insertions
        assert line["duration"] == pytest.approx(row["duration"], abs=0.01)
    for speaker in corpus.distinct(column):
        own = [lines[row["id"]] for row in corpus if row[column] == speaker]
        texts = [[line[key] for line in own] for key in ("reference", "hypothesis")]
        for metric in (jiwer.wer, jiwer.cer):
            found = scores[f"test_{metric.__name__}/speaker/{speaker}"]
            assert found == pytest.approx(metric(*texts))


def test_a_subclass_that_counts_whole_batches_still_works(tmp_path):
    class Sentences(CTCModel):
        metrics = ("ser", "wer")

        def errors_of(self, batch):
            outputs, ((errors, words), _) = super().errors_of(batch)
            return outputs, [(1, len(batch)), (errors, words)]

    data = lw.SpeechDataModule(train="demo:valid", test="demo:test", batch_size=12)
    trainer = L.Trainer(callbacks=[lw.callbacks.PredictionWriter(tmp_path)], **QUIET)
    (scores,) = trainer.test(Sentences(data.vocab_size), data, verbose=False)
    assert scores["test_ser"] == pytest.approx(1 / 12)
    line = json.loads((tmp_path / "test.jsonl").read_text().splitlines()[0])
    assert list(line) == ["id", "hypothesis", "reference", "duration"]
    with pytest.raises(ConfigError, match="gives only sums"):
        trainer.test(Sentences(data.vocab_size, metrics_by="speaker"), data, verbose=False)


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "64-true"])
@pytest.mark.parametrize("model_class", [JointModel, TransducerModel])
def test_training_runs_in_other_precisions(model_class, precision):
    data = lw.SpeechDataModule(
        "demo:valid", "demo:test", sample_rate=8000, batch_size=2, tokenizer="word"
    )
    trainer = L.Trainer(fast_dev_run=True, precision=precision, **QUIET)
    trainer.fit(model_class(data.vocab_size, sample_rate=8000), data)
    assert trainer.callback_metrics["train_loss"].isfinite()
    assert trainer.callback_metrics["val_wer"] > 0


def test_a_model_built_in_python_keeps_checkpoints_that_load_and_resume(tmp_path):
    def encoder():
        return [lw.nn.Fbank(8000, n_mels=8), nn.Linear(8, 8)]

    def fit(epochs, **options):
        data = lw.SpeechDataModule("demo:valid", "demo:test", sample_rate=8000)
        trainer = L.Trainer(max_epochs=epochs, default_root_dir=tmp_path, **QUIET)
        model = CTCModel(data.vocab_size, sample_rate=8000, encoder=encoder(), learning_rate=0)
        trainer.fit(model, data, **options)
        return model.eval(), next(iter(data.val_dataloader())).wav

    fit(2)
    best, last = (tmp_path / "checkpoints" / name for name in ("best.ckpt", "last.ckpt"))
    # Nothing is learnt, so the first epoch stays the best while the last moves on.
    assert [torch.load(path)["epoch"] for path in (best, last)] == [0, 1]
    model, wav = fit(3, ckpt_path=last)
    assert torch.load(last)["epoch"] == 2
    assert sorted(last.parent.iterdir()) == [best, last]
    loaded = CTCModel.load_from_checkpoint(last, encoder=encoder()).eval()
    assert loaded.transcribe(wav) == model.transcribe(wav)


@pytest.mark.parametrize("model_class", [JointModel, SpeakerModel])
def test_a_model_with_a_feature_size_reads_features(model_class):
    model = model_class(9, feature_size=5)
    model.log_dict = lambda *args, **kwargs: None
    examples = [example(400, 2), example(400, 1)]
    with pytest.raises(ConfigError, match="'feats'"):
        model.loss_of(lw.PaddedBatch(examples))
    batch = lw.PaddedBatch([each | {"feats": torch.randn(40, 5)} for each in examples])
    assert model.loss_of(batch) > 0


def labelled(labels, ids=None):
    wav = torch.rand(4000).numpy()
    rows = zip(ids or map(str, range(len(labels))), labels, strict=True)
    return lw.Corpus.from_rows(
        {"id": name, "wav": wav, "sample_rate": 16000, "label": label} for name, label in rows
    )


def test_rates_by_the_label_are_named_by_its_values_unseen_ones_too():
    data = lw.SpeechDataModule(labelled([1, 2]), test=labelled([1, 2, 7, 9]), label="label")
    model = lw.recipes.SpeakerModel(2, metrics_by="label")
    model.classifier[-1].bias.data = torch.tensor([1e6, 0])
    (scores,) = L.Trainer(**QUIET).test(model, data, verbose=False)
    rates = {f"test_error/label/{value}": float(value != 1) for value in (1, 2, 7, 9)}
    assert scores == {"test_error": 0.75, **rates}

    halves = [{"path": labelled([value], ["same"]), "name": "both"} for value in (1, 2)]
    data = lw.SpeechDataModule(labelled([1, 2]), test=halves, label="label")
    with pytest.raises(ConfigError, match="'same' twice"):
        L.Trainer(**QUIET).test(model, data, verbose=False)


def test_a_misspelt_metrics_by_stops_a_fit_before_its_first_step():
    data = lw.SpeechDataModule(labelled([1, 2]), labelled([1]), label="label")
    trainer = L.Trainer(max_epochs=1, num_sanity_val_steps=0, **QUIET)
    with pytest.raises(ConfigError, match=r"no column 'lable'. Choose from .*label.*metrics_by"):
        trainer.fit(lw.recipes.SpeakerModel(2, metrics_by="lable"), data)
    assert trainer.global_step == 0
