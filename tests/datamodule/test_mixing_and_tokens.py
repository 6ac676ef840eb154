import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import lengthwise as lw
from lengthwise.data.loading.memo import ColumnMemo
from lengthwise.data.tokenizers import CharTokenizer
from lengthwise.errors import ConfigError
from tests.datamodule.planted import RATE, spoken

TWO_AXES = ["duration", "tokens"]


@pytest.fixture(scope="module")
def large():
    return spoken(600, language=lambda number: "de" if number % 10 == 0 else "en")


@pytest.fixture(scope="module")
def small():
    return spoken(30, seed=1, longest=2, language=lambda number: "fi")


def loader(train, **options):
    data = lw.SpeechDataModule(train, **{"sample_rate": RATE, "batch_seconds": 40} | options)
    return data.train_dataloader()


def padding(batches, name):
    fields = [batch[name] for batch in batches]
    return 1 - sum(each.counts.sum() for each in fields) / sum(each.data.numel() for each in fields)


def test_bucket_by_lowers_the_padding_of_real_batches_in_a_pack_too(large, tmp_path):
    lw.data.pack(large, tmp_path / "packed", audio_format="wav")
    for train, gain in [(large, 0.65), (tmp_path / "packed", 0.95)]:
        plain, both = list(loader(train)), list(loader(train, bucket_by=TWO_AXES))
        assert padding(both, "tokens") < gain * padding(plain, "tokens")
        assert padding(both, "wav") < 0.08
        assert sorted(name for batch in both for name in batch.id) == sorted(large.values("id"))
        assert max(batch.wav.data.numel() for batch in both) <= 40 * RATE


def test_longest_first_puts_the_fullest_batch_beside_the_longest():
    sizes = [250] * 40 + [3000]
    rows = ({"id": f"u{n}", "wav": np.ones(s), "sample_rate": RATE} for n, s in enumerate(sizes))
    batches = list(loader(lw.Corpus.from_rows(rows), batch_seconds=5, longest_first=True))
    assert batches[0].wav.width == 3000
    assert batches[1].wav.data.numel() == max(batch.wav.data.numel() for batch in batches)


class Repeating(CharTokenizer):
    repeats = 1

    def split(self, text):
        return super().split(text) * self.repeats


@pytest.mark.parametrize("kind", [CharTokenizer, Repeating])
def test_a_second_start_tokenizes_again_only_with_a_users_tokenizer(
    large, kind, monkeypatch, tmp_path
):
    monkeypatch.setenv("LENGTHWISE_CACHE", str(tmp_path))
    texts, split = [], CharTokenizer.split
    monkeypatch.setattr(
        CharTokenizer, "split", lambda s, text: texts.append(text) or split(s, text)
    )

    def start(corpus, **options):
        texts.clear()
        data = lw.SpeechDataModule(corpus, tokenizer=kind(**options))
        return data._pipeline.token_widths("train", "train").tolist(), len(texts)

    widths, calls = start(large)
    assert widths == [len(text) + 1 for text in large.values("text")] and calls == 600
    assert start(large) == (widths, 0 if kind is CharTokenizer else 600)
    assert start(large, normalize="upper")[1] == 600
    assert start(large[::-1]) == (widths[::-1], 600)
    monkeypatch.setattr(Repeating, "repeats", 2)
    assert (start(large)[0] == widths) == (kind is CharTokenizer)
    for path in tmp_path.rglob("text-*.arrow"):
        path.write_bytes(path.read_bytes()[:100])
    assert start(large)[1] == 600


def test_token_counts_of_format_1_open(small):
    memo = ColumnMemo(small[:3], "frozen")
    shutil.copy(Path(__file__).parent / "stored" / "token_counts_v1.arrow", memo._path)
    assert memo.get().tolist() == [7, 0, 70_000]


def seconds_by(column, batches):
    seconds = Counter()
    for batch in batches:
        assert len(set(batch.id)) == len(batch), "copies share a batch"
        for value, count in zip(batch[column], batch.wav.counts.tolist(), strict=True):
            seconds[value] += count / RATE
    return seconds


def test_weights_share_out_seconds_and_the_hours_are_logged(large, small, caplog):
    train = [{"path": large, "name": "big", "weight": 3}, {"path": small, "name": "little"}]
    seconds = seconds_by("language", loader(train, weight_by="seconds"))
    assert seconds["fi"] / seconds.total() == pytest.approx(0.25, abs=0.005)
    assert seconds.total() == pytest.approx(large.durations.sum() + small.durations.sum(), rel=0.01)
    hours, passes = map(float, re.search(r"little (\S+) h .*; (\S+) times", caplog.text).groups())
    assert hours == pytest.approx(seconds["fi"] / 3600, rel=0.01)
    assert passes == pytest.approx(seconds["fi"] / small.durations.sum(), rel=0.01)


def test_a_temperature_over_corpora_holds_beside_val_fraction(large, small):
    batches = loader([large, small], temperature=2, val_fraction=0.1)
    counts = Counter(name == "fi" for batch in batches for name in batch.language)
    assert counts[False] / counts[True] == pytest.approx(20**0.5, rel=0.02)


def test_a_temperature_over_a_column(large, small, caplog):
    options = {"temperature": {"language": 3}, "weight_by": "seconds", "bucket_by": TWO_AXES}
    seconds = seconds_by("language", loader([large, small], **options))
    has = Counter()
    for row in (*large, *small):
        has[row["language"]] += row["duration"]
    for language in ("de", "fi"):
        expected = (has[language] / has["en"]) ** (1 / 3)
        assert seconds[language] / seconds["en"] == pytest.approx(expected, rel=0.03)
    assert re.search(r"By language: en .*, de .*, fi ", caplog.text)


def test_a_changed_column_is_a_changed_plan():
    def fingerprint(shift):
        corpus = spoken(40, language=lambda number: (number + shift) % 4 == 0)
        data = lw.SpeechDataModule(corpus, sample_rate=RATE, temperature={"language": 5})
        data.train_dataloader()
        return data.state_dict()["fingerprint"]

    assert fingerprint(0) == fingerprint(4) != fingerprint(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bucket_by": ["tokens"]}, r"\[duration\] or \[duration, tokens\], but is \['tokens'\]"),
        ({"bucket_by": "duration, tokens"}, "bucket_by must be"),
        ({"bucket_by": TWO_AXES, "shapes": 4}, "Leave one of the two out"),
        ({"bucket_by": TWO_AXES, "tokenizer": "none"}, "bucket_by needs transcripts"),
        ({"temperature": 0}, "temperature must be a number above 0"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temperature": "language"}, "as in {language: 3}"),
        ({"temperature": {"language": 2, "speaker": 2}}, "one column"),
        ({"temperature": {"dialect": 2}}, "over 'dialect' does not fit.*language"),
        ({"weight_by": "language"}, "utterances or seconds.*temperature: {COLUMN"),
    ],
)
def test_a_wrong_option_is_explained(small, options, message):
    with pytest.raises(ConfigError, match=message):
        loader(small, **options)


@pytest.mark.parametrize("options", [{"temperature": 2}, {"weight_by": "seconds"}])
def test_an_option_without_effect_is_said(small, options):
    with pytest.warns(UserWarning, match=f"{next(iter(options))} has no effect"):
        assert sum(map(len, loader(small, **options))) == 30


def test_the_advised_temperature_is_yaml(small):
    with pytest.warns(UserWarning, match=r"temperature: {language: \.inf}"):
        loader(small, temperature=float("inf"))


def test_a_temperature_of_1_changes_nothing(large, small):
    train = [{"path": large, "weight": 3}, {"path": small}]
    plain, tempered = (
        [batch.id for batch in loader(train, weight_by="seconds", temperature=temperature)]
        for temperature in (None, {"id": 1})
    )
    assert plain == tempered
