import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lengthwise.data import Corpus
from lengthwise.data.corpus import index
from lengthwise.errors import ConfigError, CorpusError
from tests.data.readers.samples import assert_is_the_sample, make, write

TABLE = """id,wav,duration,text,language,snr,spk_id
a,a.wav,1.5,hello,en,9,007
b,b.wav,1.5,a very long sentence that nobody says in a second,de,10,7
c,c.wav,2.5,hei,no,100,8
d,d.wav,3.5,,,NA,8
"""


def ids(corpus):
    return "".join(corpus.values("id"))


@pytest.fixture
def table(tmp_path):
    return write(tmp_path / "a.csv", TABLE)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"language": ["en", "de"]}, "ab"),
        ({"language": {"not": ["en", None]}}, "bc"),
        ({"snr": {"min": 10}}, "bc"),
        ({"snr": {"min": "1e1", "max": 99.5}}, "b"),
        ({"snr": 10.0}, "b"),
        ({"speaker": 7}, "ab"),
        ({"speaker": "007"}, "a"),
        ({"chars_per_second": {"max": 25}}, "acd"),
        ({"duration": {"min": 2}, "text": {"not": None}}, "c"),
    ],
)
def test_where_keeps_these_and_counts_the_rest(where, kept, table, caplog):
    corpus = Corpus.read(table, where=where)
    assert (ids(corpus), sum(corpus.dropped.values())) == (kept, 4 - len(kept))
    assert f"with {next(iter(where)).replace('speaker', 'spk_id')}" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": {"lang": "en"}}, "no column 'lang'. Choose from .*language"),
        ({"where": {"language": "EN"}}, "no utterances left.*such as 'en', 'de'"),
        ({"where": {"language": False}}, "holds 'no'. In YAML, put that word in quotes"),
        ({"where": {"language": {"min": 1}}}, "compares language as numbers, but has 'en'"),
        ({"where": {"snr": {"above": 1}}}, "min, max or not"),
        ({"where": {"snr": {"min": "high"}}}, "must be a number"),
        ({"where": {"snr": {"min": 2, "max": 1}}}, "Swap them"),
        ({"where": "snr > 10"}, "must be a mapping"),
        ({"hours": 0}, "above 0"),
        ({"set": {"language": False}}, "Norwegian"),
        ({"set": {"wav": "x"}}, "cannot make a column 'wav'"),
    ],
)
def test_a_wrong_choice_is_named(options, message, table):
    with pytest.raises((ConfigError, CorpusError), match=message):
        Corpus.read(table, **options)


def test_a_value_that_no_row_has_is_reported(table):
    with pytest.warns(UserWarning, match=r"language is one of \['ge'\]"):
        assert ids(Corpus.read(table, where={"language": ["en", "ge"]})) == "a"


def test_numbers_with_a_decimal_comma_compare_and_a_doubtful_one_is_refused(tmp_path):
    path = write(tmp_path / "a.csv", "id;wav;duration;snr\na;a.wav;1,5;9,5\nb;b.wav;1,5;10,5\n")
    assert ids(Corpus.read(path, where={"snr": {"min": 10}})) == "b"
    with pytest.raises(CorpusError, match="'1,250'"):
        Corpus.read(write(path, "wav;duration;snr\na.wav;2;1,250\n"), where={"snr": {"min": 1}})


CELLS = st.lists(
    st.none() | st.integers(-3, 3) | st.sampled_from([0.5, 2.0]), min_size=1, max_size=8
)


@pytest.mark.filterwarnings("ignore:.*has no utterance whose")
@given(CELLS, CELLS, st.integers(-3, 3), st.sampled_from([str, lambda x: x, lambda x: [x, x]]))
def test_where_agrees_with_python_on_joined_corpora(first, second, limit, spelt):
    def corpus(cells):
        rows = (
            {"wav": f"{n}.wav", "duration": 1.5, "x": c if c is None else spelt(c)}
            for n, c in enumerate(cells)
        )
        return Corpus.from_rows(rows)

    cells, joined = (
        [*first, *second, 9],
        Corpus.concat([corpus(first), corpus(second), corpus([9])]),
    )
    for condition, holds in [
        ({"min": limit}, lambda c: c is not None and c >= limit),
        ([limit, 9], lambda c: c in (limit, 9)),
        ({"not": [limit, None]}, lambda c: c not in (limit, None)),
    ]:
        found = list(joined[::-1].filter(where={"x": condition}).values("x"))
        assert found == [spelt(cell) for cell in cells[::-1] if holds(cell)]


def test_set_adds_or_replaces_a_column_and_only_where_shares_the_index(table, monkeypatch):
    monkeypatch.setattr(index, "MIN_ROWS", 1)
    row = Corpus.read(table, set={"language": "fr", "weight": 0.5}, where={"language": "fr"})[0]
    assert (row["language"], row["original_language"], row["weight"]) == ("fr", "en", 0.5)
    tables = [Corpus.read(table, where={"snr": snr})._view.parts[0].path for snr in (9, 10)]
    assert tables[0] == tables[1] and Corpus.read(table)[0]["language"] == "en"


def test_hours_is_a_seeded_subset_that_only_grows():
    rng = random.Random(0)
    rows = [{"id": f"u{n}", "wav": f"{n}.wav", "duration": rng.uniform(1, 30)} for n in range(2000)]

    def subset(rows, **options):
        return set(Corpus.from_rows(rows, **options).values("id"))

    corpus = Corpus.from_rows(rows, hours=1)
    assert 3600 - 30 < corpus.durations.sum() <= 3600
    assert corpus.dropped == {"beyond 1 hours": 2000 - len(corpus)}
    assert (
        subset(rows[::-1], hours=1) == set(corpus.values("id")) < subset(rows, hours=np.float32(2))
    )
    assert len(subset(rows, hours=1, seed=1) & subset(rows, hours=1)) < len(corpus) / 4
    assert len(subset(rows, hours=100)) == 2000


def test_a_corpus_is_indexed_and_iterated_as_a_list_of_rows(tmp_path):
    corpus = Corpus.read(make("csv", tmp_path))
    rows = list(corpus)
    assert [corpus[0], corpus[np.int64(1)], corpus[-1]] == rows
    assert list(rows[1]) == ["id", "wav", "text", "duration", "spk_id"]
    assert list(corpus[::-2]) == list(corpus[[2, 0]]) == rows[::-2]
    assert_is_the_sample(Corpus.from_rows(corpus))
    for wrong, error in {3: IndexError, -4: IndexError, "text": TypeError}.items():
        with pytest.raises(error):
            corpus[wrong]
