import warnings

import numpy as np
import pytest
import yaml
from jsonargparse import ArgumentParser

from lengthwise import Corpus, SpeechDataModule
from lengthwise.data import CharTokenizer
from lengthwise.errors import ConfigError, CorpusError


def corpus(ids="ab", **columns):
    audio = {"wav": np.zeros(1600, np.float32), "sample_rate": 16000}
    return Corpus.from_rows(
        {"id": name, **audio, **{key: values[n] for key, values in columns.items()}}
        for n, name in enumerate(ids)
    )


def with_languages():
    return CharTokenizer("ab", special_tokens=["<en>", "<de>"], prefix=["<s>", "<{language}>"])


def test_rows_are_chosen_in_yaml(tmp_path):
    rows = "".join(f"u{n},{n}.wav,36.0,{n % 20},x\n" for n in range(400))
    (tmp_path / "a.csv").write_text("id,wav,duration,snr,text\n" + rows)
    options = "{where: {snr: {min: 10}, language: [en]}, set: {language: en}, hours: 1}"
    split = {"path": str(tmp_path / "a.csv"), **yaml.safe_load(options)}
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(SpeechDataModule, "data")

    def chosen(train, seed):
        arguments = parser.parse_object({"data": {"train": train, "seed": seed}}).data
        return SpeechDataModule(**arguments).corpora("train")["train"]

    first = chosen(split, 0)
    assert len(first) == 100 and min(map(int, first.values("snr"))) == 10
    assert chosen(split, 1).fingerprint != first.fingerprint
    assert chosen(split | {"seed": 0}, 1).fingerprint == first.fingerprint
    assert len(chosen(first, 0)) == 100
    assert len(SpeechDataModule({"path": first, "hours": 0.5}).corpora("train")["train"]) == 50


def test_a_training_split_with_no_text_names_its_columns():
    unnamed = corpus(said=["one", "two"])
    with pytest.warns(UserWarning, match=r"no text, and the columns \['said'\].*columns: {text"):
        SpeechDataModule(unnamed).setup("fit")
    with pytest.raises(ConfigError, match=r"no vocab_size.*\['said'\]"):
        _ = SpeechDataModule(unnamed).vocab_size
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        SpeechDataModule(unnamed, tokenizer="none").setup("fit")
        SpeechDataModule(unnamed, label="said").setup("fit")


def test_ids_in_two_training_corpora_are_reported():
    with pytest.warns(UserWarning, match="1 ids are in more than one.*'b'"):
        SpeechDataModule([corpus("ab"), corpus("x"), corpus("bc")]).setup("fit")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        # These two have the same CRC-32.
        SpeechDataModule([corpus(["plumless"]), corpus(["buckeroo"])]).setup("fit")


def spell(example, rng):
    return example | {"text": example["text"].replace("6", "six")}


@pytest.mark.parametrize("workers", [0, 1])
def test_symbols_that_a_transform_makes_unknown_are_reported(workers):
    data = SpeechDataModule(corpus(text=["6 s", "6"]), transforms=[spell], num_workers=workers)
    with pytest.warns(UserWarning, match=r"Transforms.*vocabulary.*\['i', 'x'\]"):
        list(data.train_dataloader())
    assert data.unknown_symbols["train"] == {"i": 2, "x": 2}


@pytest.mark.parametrize("columns", [{}, {"language": ["english", "german"]}])
def test_a_column_that_a_transform_sets_reaches_the_prefix(columns):
    def label(example, rng):
        return example | {"language": {"a": "en", "b": "de"}[example["id"]]}

    tokenizer = with_languages()
    data = SpeechDataModule(corpus(text="ab", **columns), tokenizer=tokenizer, transforms=[label])
    data.setup("fit")
    (batch,) = data.train_dataloader()
    found = dict(zip(batch.id, batch.tokens_bos.data[:, 1].tolist(), strict=True))
    assert found == {"a": tokenizer.token_id("<en>"), "b": tokenizer.token_id("<de>")}


@pytest.mark.parametrize("transforms", [None, [lambda example, rng: example]])
def test_a_prefix_value_with_no_token_is_found_at_set_up(transforms):
    options = {"tokenizer": with_languages(), "transforms": transforms}
    rows = corpus(text="ab", language=["en", "fr"])
    with pytest.raises(CorpusError, match="row 2.*'<fr>'.*not in the vocabulary"):
        SpeechDataModule(rows, **options).setup("fit")
    with pytest.raises(CorpusError, match="needs a value in the column 'language'"):
        SpeechDataModule(test=corpus(text="ab"), **options).setup("test")
    with pytest.warns(UserWarning, match="'<fr>'.*will be skipped"):
        SpeechDataModule(rows, on_error="skip", **options).setup("fit")


def test_text_that_a_corpus_gained_does_not_restart_the_epoch():
    def pipeline(train):
        data = SpeechDataModule(train, tokenizer="none")
        data.train_dataloader()
        return data._pipeline

    without, first = pipeline(corpus()).fingerprint(), pipeline(corpus(text="xy"))
    assert first.changes_since(without) == []
    assert pipeline(corpus("ac", text="xy")).changes_since(without) == ["corpus"]
    assert pipeline(corpus(text="xz")).changes_since(first.fingerprint()) == ["corpus"]
