import gzip
import os
import random
import warnings
import zlib

import pytest

from lengthwise.data import Corpus
from lengthwise.data.io import limits
from lengthwise.errors import ConfigError, CorpusError
from tests.data.readers import samples
from tests.data.readers.samples import make, write

# More rounds find more; the default keeps the suite quick.
ROUNDS = int(os.environ.get("LENGTHWISE_FUZZ_ROUNDS", 60))
INSERTS = [
    *(bytes([code]) for code in b'\0\t\n\r ",-.:;[]{}|\\/$\xff'),
    *(b"null", b"NaN", b"1e999", b"-1", b"9" * 30, b"[]", b"{}", b"true", b'"\\ud800"', b'""'),
]


def mutated(content, rng):
    if rng.random() < 0.25:
        return content[: rng.randrange(len(content))]
    for _ in range(rng.choice([1, 1, 2, 5])):
        # The headers and footers of binary files matter most.
        span = rng.choice([len(content), min(len(content), 1500)])
        at = rng.choice([1, -1]) * rng.randrange(span or 1)
        insert = rng.choice([*INSERTS, b"", rng.randbytes(1), content[at : at + 40]])
        content = content[:at] + insert + content[at:][rng.choice([0, len(insert), 1, 6]) :]
    return content


@pytest.mark.parametrize("layout", samples.LAYOUTS)
def test_truncated_and_mutated_files_raise_only_our_error(layout, tmp_path):
    path, rng = make(layout, tmp_path), random.Random(layout)
    files = sorted(p for p in tmp_path.rglob("*") if p.is_file() and p.suffix != ".wav")
    refused = 0
    for _ in range(ROUNDS):
        file = rng.choice(files)
        original = file.read_bytes()
        file.write_bytes(mutated(original, rng))
        options = rng.choice([{}, {"format": layout.split()[0]}, {"on_error": "skip"}])
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                corpus = Corpus.read(path, max_skipped=1, **options)
            rows = corpus.take(range(len(corpus)))
            assert len(set(rows.ids)) == len(corpus) and min(rows.durations) > 0
        except CorpusError:
            refused += 1
        file.write_bytes(original)
    assert refused or layout == "folder"
    assert len(Corpus.read(path)) == 3, "refusals say nothing if the intact files are refused too"


def paths_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths_in(value[key], (*path, key))


@pytest.mark.parametrize("make_rows", [samples.nemo_rows, lambda: samples.lhotse_records()[2]])
def test_a_json_value_of_the_wrong_type_raises_only_our_error(make_rows, tmp_path):
    samples.write_audio(tmp_path)
    wrong = [None, "x", -1, 1e300, 10**30, True, [], [[0]], {"a": 1}, float("nan")]
    refused = 0
    for *parents, last in list(paths_in(make_rows()[1]))[1:]:
        for value in wrong:
            rows = make_rows()
            holder = rows[1]
            for key in parents:
                holder = holder[key]
            holder[last] = value
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", UserWarning)
                    Corpus.read(write(tmp_path / "a.jsonl", samples.json_lines(rows))).take([1])
            except CorpusError as error:
                assert "line 2" in str(error)
                refused += 1
    assert refused


def test_a_line_past_the_limit_is_refused_and_a_long_one_is_not(tmp_path):
    path = write(tmp_path / "a.csv", f"path,duration,text\na.wav,3600.5,{'word ' * 100_000}\n")
    assert len(next(Corpus.read(path).values("text"))) == 499_999
    endless = "x" * (limits.MAX_LINE_BYTES + 2**21)
    for start in ("path,text\na.wav,", '{"wav": "a.wav"}\n{"text": "', "\n"):
        with pytest.raises(CorpusError, match="line 2: longer than the limit of 16 MiB"):
            Corpus.read(write(path, start + endless))


@pytest.mark.parametrize("start", ["", '{"wav": ', '{\n"a": {"wav": '])
def test_deep_nesting_is_refused(start, tmp_path):
    with pytest.raises(CorpusError, match="deeper than the limit of 64"):
        Corpus.read(write(tmp_path / "a.json", start + "[" * 100_000))


def test_brackets_in_text_are_not_nesting(tmp_path):
    row = {"wav": "a.wav", "duration": 1.5, "text": '"[{' * 500}
    corpus = Corpus.read(write(tmp_path / "a.json", samples.json_lines([row])))
    assert list(corpus.values("text")) == [row["text"]]


def test_a_decompression_bomb_is_refused_before_it_is_all_unpacked(tmp_path):
    packer = zlib.compressobj(9, wbits=31)
    start = packer.compress(b"path,text\n" + (b" " * 4095 + b"\n") * 2**13) + packer.flush(
        zlib.Z_FULL_FLUSH
    )
    (tmp_path / "a.csv.gz").write_bytes(start + b"never reached")
    with pytest.raises(CorpusError, match="decompresses past the limit"):
        Corpus.read(tmp_path / "a.csv.gz")


def test_a_cut_gzip_file_is_not_read_short(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"path,duration\na.wav,1\n")[:-4])
    with pytest.raises(CorpusError, match="cut short"):
        Corpus.read(tmp_path / "a.gz")


BAD_ROWS = {
    "a,007.wav,,,0.5": "a duplicate id, first used in .*line 2",
    "b,absent.wav,,,": "absent.wav does not exist",
    "b,bad.csv,,,": "not audio",
    "b,007.wav,3000,9000,": "no segment from",
    "b,007.wav,3000,1000,": "cannot run from 3000 to 1000",
    "b,007.wav,,,-1": "duration is -1 s",
    "b,007.wav,,,99999.5": "over the limit of 6 hours",
}


@pytest.mark.parametrize("row", BAD_ROWS)
def test_a_bad_row_is_named_or_skipped(row, tmp_path, caplog):
    samples.write_audio(tmp_path, "")
    path = write(tmp_path / "bad.csv", f"id,wav,start,stop,duration\na,007.wav,0,4000,\n\n{row}\n")
    message = f"bad.csv, line 4, utterance '{row[0]}': .*{BAD_ROWS[row]}"
    with pytest.raises(CorpusError, match=message):
        Corpus.read(path)
    with pytest.raises(CorpusError, match=f"1 of 2 utterances are bad.*max_skipped.*{message}"):
        Corpus.read(path, on_error="skip")
    corpus = Corpus.read(path, on_error="skip", max_skipped=0.5)
    assert (len(corpus), corpus.dropped, corpus.skipped[0][0]) == (1, {"bad": 1}, row[0])
    assert "skipped 1 bad rows" in caplog.text


def test_a_repeated_key_of_a_json_object_is_a_duplicate_id(tmp_path):
    entry = '"a": {"wav": "a.wav", "length": 1.5}'
    with pytest.raises(CorpusError, match="line 3, utterance 'a': a duplicate id"):
        Corpus.read(write(tmp_path / "a.json", f"{{\n{entry},\n{entry}\n}}"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"roott": "x"}, "Did you mean 'root'"),
        ({"format": "excel"}, "no corpus format 'excel'"),
        ({"encoding": "klingon"}, "encoding must be"),
        ({"allow_commands": "false"}, "true or false"),
        ({"on_error": "ignore"}, "'raise' or 'skip'"),
        ({"columns": ["text"]}, "a mapping"),
        ({"min_duration": 3, "max_duration": 1}, "above max_duration"),
    ],
)
def test_wrong_options_are_refused(options, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        Corpus.read(make("csv", tmp_path), **options)
