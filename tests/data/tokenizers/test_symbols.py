import subprocess
import sys

import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lengthwise.data.tokenizers import CharTokenizer, Tokenizer, WordTokenizer, make_tokenizer
from lengthwise.errors import ConfigError, CorpusError


@given(st.lists(st.text(min_size=1), min_size=1))
def test_characters_round_trip_and_ignore_the_order_of_the_texts(texts):
    tokenizer = CharTokenizer().fit(texts)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in texts] == texts
    assert CharTokenizer().fit(reversed(texts)).tokens == tokenizer.tokens
    assert min(tokenizer.encode(texts[0])) > tokenizer.unk_id


def test_fits_on_an_arrow_column_with_gaps_and_only_once():
    tokenizer = CharTokenizer().fit(pa.chunked_array([["ba", None], ["", "c"]]))
    assert tokenizer.fit(["xyz"]).tokens == ["<blank>", "<s>", "</s>", "<unk>", "a", "b", "c"]
    assert tokenizer.decode(torch.tensor([1, 4, 4, 0, 5, 2, 0])) == "aab"


def test_words_and_phones(tmp_path):
    tokenizer = make_tokenizer({"kind": "phone", "min_count": 2}).fit(["ah  b ah", "b\tzh <unk>"])
    assert tokenizer.tokens[4:] == ["ah", "b"]
    assert tokenizer.decode(tokenizer.encode("b zh ah")) == "b <unk> ah"
    (tmp_path / "lexicon.txt").write_text("two t uw\nthe dh ah\nthe dh iy\n\n")
    assert WordTokenizer(str(tmp_path / "lexicon.txt")).encode("the two") == [5, 4]


def test_unknown_symbols_are_counted_and_reported():
    tokenizer = CharTokenizer("ab ", normalize="lower")
    with pytest.warns(UserWarning, match=r"In dev.csv, 3 symbols \(2 different\).*'é' \(2\)"):
        assert tokenizer.report_unknown(["Aé b", None, "É!"], "dev.csv") == {"é": 2, "!": 1}
    assert WordTokenizer(["a"]).count_unknown(["a bb bb"]) == {"bb": 2}


def test_the_blank_cannot_be_a_symbol():
    with pytest.raises(ConfigError, match="cannot also be a real symbol"):
        WordTokenizer().fit(["a <blank> b"])
    with pytest.raises(CorpusError, match="is the blank"):
        WordTokenizer(["a"]).encode("a <blank>")


def test_a_prefix_depends_on_the_row():
    tokenizer = CharTokenizer("ab", special_tokens=["<en>", "<de>"], prefix=["<s>", "<{lang}>"])
    assert tokenizer.targets("ab", {"lang": "de"}) == ([6, 7], [1, 5, 6, 7], [5, 6, 7, 2], 1)
    assert tokenizer.decode([1, 4, 6]) == "a"
    assert CharTokenizer("ab").targets("") == ([], [1], [2], 0)
    with pytest.raises(CorpusError, match="'<fr>' of utterance 'u1'"):
        tokenizer.prefix({"id": "u1", "lang": "fr"})
    for row in ({"id": "u1"}, {"id": "u1", "lang": None}):
        with pytest.raises(CorpusError, match="needs a value in the column 'lang'"):
            tokenizer.prefix(row)


@pytest.mark.parametrize(
    ("steps", "text", "expected"),
    [
        ([], " A  b ", " A  b "),
        (["collapse_spaces", "upper"], " a \t b ", "A B"),
        (["lower", "strip_punctuation"], "“Don’t,” he said—'twice'.", "don't he said twice"),
        (["strip_accents"], "Ångström café हिन्दी が", "Angstrom cafe हिन्दी が"),
        (["nfc"], "e\u0301", "é"),
        (["nfkc"], "ﬁ２", "fi2"),
    ],
)
def test_normalisation(steps, text, expected):
    tokenizer = CharTokenizer(normalize=steps).fit([text])
    assert tokenizer.normalize(text) == tokenizer.decode(tokenizer.encode(text)) == expected


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("chars", "Unknown tokenizer 'chars'. Give one of char, "),
        ({"kind": "char", "normalise": []}, "Its options are symbols, "),
        ({"kind": "char", "normalize": ["low"]}, "choose from nfc"),
        ({"kind": "char", "symbols": ["ab"]}, "not one symbol"),
        ({"kind": "char", "symbols": "aba"}, "'a' more than once"),
        ({"kind": "word", "symbols": ["yes", False]}, "quote"),
        ({"kind": "word", "symbols": "missing.txt"}, "Cannot read"),
        ({"kind": "char", "prefix": "<s>"}, "is a list"),
        ("subwords.model", "kind: sentencepiece"),
        ({"class_path": "pathlib.Path"}, "not a subclass"),
    ],
)
def test_wrong_options_say_what_is_right(spec, message):
    with pytest.raises(ConfigError, match=message):
        make_tokenizer(spec)


def test_misuse_is_refused():
    with pytest.raises(ConfigError, match="no vocabulary yet"):
        CharTokenizer().encode("a")
    with pytest.raises(CorpusError, match="no vocabulary"):
        CharTokenizer().fit(["", None])
    with pytest.raises(ConfigError, match="one string"):
        CharTokenizer().fit("text")
    with pytest.raises(ConfigError, match="vocabulary of 5"):
        CharTokenizer("a").decode([5])


@pytest.mark.filterwarnings("ignore:(?s).*(instantiate_classes|JsonargparseDeprecation)")
def test_class_path_works_by_hand_and_through_jsonargparse():
    from jsonargparse import ArgumentParser

    spec = {"class_path": "lengthwise.data.tokenizers.CharTokenizer", "init_args": {"symbols": "a"}}
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--tokenizer", type=Tokenizer)
    built = parser.instantiate_classes(parser.parse_object({"tokenizer": spec})).tokenizer
    assert built.state_dict() == make_tokenizer(spec).state_dict()
    assert built.encode("a") == [4]


def test_imports_no_torch():
    code = "import sys, lengthwise.data.tokenizers, lengthwise.kaldi; exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
