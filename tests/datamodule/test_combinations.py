"""Options and corpora that meet: pairs with crops, weights with held-out speakers, and so on."""

import numpy as np
import pytest
import soundfile
import torch

from lengthwise import Corpus, SpeechDataModule, kaldi
from lengthwise.data.augment import SpeedPerturb
from lengthwise.errors import ConfigError


def corpus_of(name, count, **columns):
    audio = {"wav": np.zeros(800, np.float32), "sample_rate": 16000}
    return Corpus.from_rows(
        {"id": f"{name}{i}", **audio, **{key: make(i) for key, make in columns.items()}}
        for i in range(count)
    )


@pytest.mark.parametrize("sample_rate", [8000, 11025])
@pytest.mark.parametrize("is_cached", [False, True])
def test_fields_of_slightly_different_lengths_share_their_crop(tmp_path, sample_rate, is_cached):
    rng, rows = np.random.default_rng(0), []
    for index in range(20):
        samples = np.pad(rng.integers(-9000, 9000, 3000, np.int16), (0, 900))
        soundfile.write(tmp_path / f"noisy{index}.wav", samples[:3600], 8000)
        soundfile.write(tmp_path / f"clean{index}.flac", samples[: 3300 + 600 * (index % 2)], 8000)
        rows.append({"noisy": f"noisy{index}.wav", "clean": f"clean{index}.flac"})
    data = SpeechDataModule(
        train=Corpus.from_rows(rows, root=tmp_path),
        sample_rate=sample_rate,
        crop_seconds=0.2,
        cache_audio=tmp_path / "cache" if is_cached else None,
    )
    [batch] = data.train_dataloader()
    assert batch.noisy.counts.tolist() == [round(0.2 * sample_rate)] * 20
    torch.testing.assert_close(batch.noisy.data, batch.clean.data, rtol=0, atol=1e-4)


def test_weighted_corpora_hold_out_the_same_speakers():
    many = corpus_of("a", 60, speaker=lambda i: f"s{i % 12}")
    few = corpus_of("b", 60, spk_id=lambda i: f"s{i % 7}")
    for seed in range(8):
        train = [{"path": many, "weight": 2}, few]
        data = SpeechDataModule(train=train, val_fraction=0.3, val_by="speaker", seed=seed)
        kept, held = (data.corpora(split)[split] for split in ("train", "val"))
        assert set(kept.values("speaker")).isdisjoint(held.values("speaker"))
        assert len(kept) + len(held) == 120


def test_holding_out_all_of_a_weighted_corpus_is_refused():
    train = [
        {"path": corpus_of(name, 5, speaker=lambda _, n=name: n), "weight": 1} for name in "ab"
    ]
    with pytest.raises(ConfigError, match="would hold out all of"):
        SpeechDataModule(train=train, val_fraction=0.5, val_by="speaker").setup()


def test_speakers_are_labelled_whatever_each_corpus_calls_and_types_them():
    train = [corpus_of("a", 3, speaker=lambda i: i), corpus_of("b", 4, spk_id=str)]
    data = SpeechDataModule(train=train, label="speaker")
    [batch] = data.train_dataloader()
    assert data.classes == [0, 1, 2, "3"]
    assert batch.label.tolist() == [int(name[1]) for name in batch.id]


def test_training_utterances_with_no_label_are_reported():
    train = [corpus_of("a", 3, mood=lambda i: ["", "glad", "sad"][i]), corpus_of("b", 2)]
    data = SpeechDataModule(train=train, label="mood")
    with pytest.warns(UserWarning, match="3 of 5 training utterances have no mood"):
        [batch] = data.train_dataloader()
    assert sorted(batch.label.tolist()) == [-1, -1, -1, 0, 1]


def test_a_column_called_origins_keeps_its_values():
    [batch] = SpeechDataModule(test=corpus_of("a", 2, origins=lambda _: "x")).test_dataloader()
    assert batch["origins"] == ["x", "x"]


def test_speed_perturbation_of_features_is_refused(tmp_path):
    values = {"a": np.ones((9, 4), np.float32)}
    kaldi.write_ark(tmp_path / "feats.ark", values, scp=tmp_path / "feats.scp")
    with pytest.raises(ConfigError, match="SpeedPerturb changes audio"):
        list(SpeechDataModule(train=tmp_path, augment=[SpeedPerturb()]).train_dataloader())


def test_subwords_are_trained_where_no_cache_can_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LENGTHWISE_CACHE", str(tmp_path / "file"))
    train = corpus_of("a", 9, text=lambda i: f"one two {i}")
    tokenizer = SpeechDataModule(train=train, tokenizer="sentencepiece").tokenizer
    assert tokenizer.decode(tokenizer.encode("two one")) == "two one"


def test_a_kaldi_folder_with_audio_and_features_says_which_it_reads(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(800), 8000)
    (tmp_path / "wav.scp").write_text("a a.wav\n")
    kaldi.write_ark(tmp_path / "feats.ark", {"a": np.ones((9, 4))}, scp=tmp_path / "feats.scp")
    with pytest.warns(UserWarning, match="both wav.scp and feats.scp"):
        assert not Corpus.read(tmp_path).has_features
    assert Corpus.read(tmp_path, features=True).has_features
