import codecs
import csv
import json
import unicodedata

import pytest

from lengthwise.data import Corpus
from lengthwise.data.io.text import read_text
from lengthwise.data.readers import delimited
from lengthwise.errors import CorpusError
from tests.data.readers import samples
from tests.data.readers.samples import assert_is_the_sample, csv_rows, make, table, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXT_LAYOUTS = [
    *("csv", "csv tabs", "json", "json lines", "lhotse supervisions", "kaldi"),
    *("common_voice", "fairseq_s2t", "fairseq_wav2vec", "librispeech"),
]
SAVINGS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "windows line ends": lambda text: text.replace("\n", "\r\n").encode(),
    "old mac line ends": lambda text: text.replace("\n", "\r").encode(),
    "no last line end": lambda text: text.rstrip("\n").encode(),
    "blank lines after": lambda text: (text + "\n  \n\n").encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
}


def save_again(folder, saving):
    for path in folder.rglob("*"):
        if path.is_file() and path.suffix not in (".wav", ".zip"):
            path.write_bytes(saving(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize("layout", TEXT_LAYOUTS)
def test_encodings_and_line_ends_change_nothing(layout, tmp_path):
    for name, saving in SAVINGS.items():
        path = make(layout, tmp_path / name)
        save_again(tmp_path / name, saving)
        assert_is_the_sample(Corpus.read(path))


@pytest.mark.parametrize("layout", ["csv", "json lines", "kaldi"])
def test_other_text_is_windows_1252_with_a_warning(layout, tmp_path):
    path = make(layout, tmp_path)
    save_again(tmp_path, lambda text: text.encode("cp1252"))
    with pytest.warns(UserWarning, match=r"0xe9 in line \d.*Windows-1252.*`encoding`"):
        assert_is_the_sample(Corpus.read(path))
    assert_is_the_sample(Corpus.read(path, encoding="cp1252"))
    with pytest.raises(CorpusError, match="not utf-8 text"):
        Corpus.read(path, encoding="utf-8")


def test_read_text_follows_the_same_rules(tmp_path):
    assert read_text(write(tmp_path / "a", "é: 1\r\n".encode("utf-16"))) == "é: 1\n"
    assert read_text(write(tmp_path / "a", "да".encode("cp1251")), "cp1251") == "да"
    with pytest.raises(CorpusError, match="0x81 in line 2.*`encoding`"):
        read_text(write(tmp_path / "a", b"x\n\x81"))


def with_cells(change, columns):
    header, *rows = csv_rows()
    changed = ([change(c) if n in columns else c for n, c in enumerate(row)] for row in rows)
    return [header, *changed]


def european(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


HEADER, *BODY = csv_rows()
TABLES = {
    "semicolons and decimal commas": table(with_cells(european, [1]), delimiter=";"),
    "thousands points": table(with_cells(european, [1, 4]), delimiter=";"),
    "thousands commas": table(with_cells(lambda n: f"{n:,}", [4])),
    "whole numbers with a point": table(with_cells(float, [3, 4])),
    "exponents": table(with_cells(lambda n: f"{n:E}", [1])),
    "all quoted": table(csv_rows(), quoting=csv.QUOTE_ALL),
    "all quoted with tabs": table(csv_rows(), quoting=csv.QUOTE_ALL, delimiter="\t"),
    "pipes": table(csv_rows(), delimiter="|"),
    "header case and spaces": table([[f" {name.title()} " for name in HEADER], *BODY]),
    "a title": table([["Audio"], ["File", "export 1"], [], *csv_rows()]),
    "a title in brackets": table([["[Recordings]"], *csv_rows()]),
    "a separator line": "sep=;\n" + table(csv_rows(), delimiter=";"),
    "blank rows": table([HEADER, [], BODY[0], [""] * 7, ["  "], *BODY[1:], [""] * 7]),
    "a trailing separator": table([[*row, ""] for row in csv_rows()]),
    "a pandas index": table([[n - 1 if n else "", *row] for n, row in enumerate(csv_rows())]),
    "two files joined": table([HEADER, BODY[0], HEADER, *BODY[1:]]),
    "reversed columns": table([row[::-1] for row in csv_rows()]),
    "backslashes": table(with_cells(lambda path: path.replace("/", "\\"), [2])),
    "spaces around cells": table(with_cells(lambda cell: f" {cell} ", range(7))),
    "spaces after quotes": table(csv_rows(), quoting=csv.QUOTE_NONNUMERIC).replace('"\n', '"  \n'),
    "an end-of-file mark": table(csv_rows()) + "\x1a",
    "missing durations": table(with_cells(lambda _: "n/a", [1])),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_from_a_spreadsheet(name, tmp_path):
    samples.write_audio(tmp_path)
    corpus = Corpus.read(write(tmp_path / "table.CSV", TABLES[name]))
    assert_is_the_sample(corpus)
    assert corpus.columns == ("spk_id",)


NEMO, KEYED = samples.nemo_rows(), samples.keyed_rows()
DOCUMENTS = {
    "minified": json.dumps(KEYED, separators=(",", ":")),
    "an entry a line": json.dumps(KEYED).replace('"}, "', '"},\n"'),
    "a comment and a fence": f"```json\n// dev\n{json.dumps(KEYED, indent=1)}\n```",
    "as jq prints": "\n".join(json.dumps(row, indent=2) for row in NEMO),
    "numbers as text": samples.json_lines({k: str(v) for k, v in row.items()} for row in NEMO),
    "nested first": samples.json_lines({**row, "id": name} for name, row in KEYED.items()),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_json_in_other_shapes(name, tmp_path):
    samples.write_audio(tmp_path)
    assert_is_the_sample(Corpus.read(write(tmp_path / "data.json", DOCUMENTS[name])))


@pytest.mark.parametrize(
    ("cells", "texts"),
    [
        (['"seven', 'eight"'], ['"seven', 'eight"']),
        (['"Hello"', 'a "b"'], ['"Hello"', 'a "b"']),
        (['"Hello"', '"a ""b"""'], ["Hello", 'a "b"']),
        (['"one\ntwo"', "three"], ["one\ntwo", "three"]),
        (['"one\ttwo"', "three"], ["one\ttwo", "three"]),
    ],
)
def test_quotes_in_a_tsv_are_text_unless_they_are_clearly_quoting(cells, texts, tmp_path):
    rows = "".join(f"{n}.wav\t1.5\t{cell}\n" for n, cell in enumerate(cells))
    corpus = Corpus.read(write(tmp_path / "a.tsv", "path\tduration\ttext\n" + rows))
    assert list(corpus.values("text")) == texts


def test_quotes_that_could_be_either_are_reported(tmp_path):
    path = write(tmp_path / "a.tsv", 'path\tduration\ttext\na.wav\t1.5\t"Hello"\n')
    with pytest.warns(UserWarning, match="kept as text.*`quoting`"):
        assert list(Corpus.read(path).values("text")) == ['"Hello"']
    assert list(Corpus.read(path, quoting=True).values("text")) == ["Hello"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('path,duration\na.wav,"1,250"\n', "line 2.*'1,250' may mark decimals or thousands"),
        ("path,duration\na.wav,#DIV/0!\n", "line 2.*'#DIV/0!' is not a finite number"),
        ("path,text\na.wav,one, two\n", "line 2: 3 cells where the header has 2"),
        ("path,text,\na.wav,one, two\n", "line 2: 3 cells where the header has 2"),
        ("path,duration,text\na.wav,1\n", "line 2: 2 cells where.*cut short"),
        ('path,text\na.wav,"seven\nb.wav,eight"\n', "line 2: a quote is not closed"),
        ('path,text\na.wav,x\nb.wav,"seven\n', "line 3: a quote is not closed"),
        ("id,path,duration\nTotal,,4\n", "line 2, utterance 'Total': there is no audio path"),
        ("path,Text,text\na.wav,a,b\n", "2 columns are called 'text'"),
        ("a.wav,1\nb.wav,2\n", "no header.*several ways.*by position"),
        ("path,duration\nC:\\data\\a.wav,1\n", "Windows paths.*replacements"),
        ("wav,duration\n$corpus/a.wav,1\n", "placeholder '\\$corpus'"),
        ("id,text\na,one\n", "no audio column"),
        ("path,text\n", "has no utterances"),
        ("{}", "has no utterances"),
        ('path,text\na.wav,"four" again\n', "line 2: a quote is not closed"),
        (" \n", "is empty"),
        ("PK\x03\x04...", "Excel workbook"),
        ('{"wav": "a.wav",}\n', "line 1.*trailing comma"),
        ('{"wav": "wav\\a.wav"}\n', "line 1.*backslash"),
        ('{\n"a": {"wav": "a.wav"},\n"b": {"wav": "b', "line 3.*cut short"),
        ('{"wav": "a.wav", "duration": 1, "text": ["a", "b"]}', "line 1.*one plain value"),
        ('{"wav": "a.wav", "duration": 1, "text": "\\ud800"}', "line 1.*'text' cannot be"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(content, message, tmp_path):
    with pytest.raises(CorpusError, match=f"manifest.*{message}"):
        Corpus.read(write(tmp_path / "manifest", content))


def test_labels_that_differ_only_in_case_are_reported(tmp_path):
    path = write(tmp_path / "a.csv", "path,duration,speaker\na.wav,1,Ann\nb.wav,1,ANN\n")
    with pytest.warns(UserWarning, match="both 'Ann' and 'ANN'"):
        assert Corpus.read(path).distinct("speaker") == ["ANN", "Ann"]


def test_the_quick_parse_of_plain_lines_agrees_with_the_careful_one(tmp_path, monkeypatch):
    lines = [f"{n:03},{n}.wav,1.5, NA {n}\n" for n in range(60)]
    header = "id,wav,duration,text\n"
    lines[7], lines[13], lines[22], lines[30] = "\n", ",,,\n", header, "x,x.wav\n"
    lines[39] = '039,39.wav,1.5,"over\nthe\nedge"\n'
    path = write(tmp_path / "a.csv", header + "".join(lines))

    def read():
        corpus = Corpus.read(path, on_error="skip", max_skipped=1)
        rows = corpus.take(range(len(corpus)))
        return rows.texts, [rows.where(n) for n in range(len(rows))], corpus.skipped

    careful = read()
    assert len(careful[0]) == 56 and careful[1][-1].endswith("line 63, utterance '059'")
    for size in (1, 4, 5):
        monkeypatch.setattr(delimited, "_BLOCK_LINES", size)
        assert read() == careful


@pytest.mark.parametrize("rows_between", [0, 20_000])
def test_windows_1252_is_decided_for_the_whole_file(rows_between, tmp_path):
    # The bytes of the first transcript are valid UTF-8 too, for another letter.
    rows = [
        "a.wav,1.5,groß“",
        "bad",
        *(f"{n}.wav,1.5,x" for n in range(rows_between)),
        "z.wav,1.5,é",
    ]
    path = write(tmp_path / "a.csv", "\n".join(["path,duration,text", *rows]).encode("cp1252"))
    with pytest.warns(UserWarning, match=f"0xe9 in line {rows_between + 4}"):
        corpus = Corpus.read(path, on_error="skip", max_skipped=1)
    assert corpus.take([0, len(corpus) - 1]).texts == ["groß“", "é"] and len(corpus.skipped) == 1


def test_a_header_in_windows_1252(tmp_path):
    path = write(tmp_path / "a.csv", "path,duration,Wörter\na.wav,1.5,süß\n".encode("cp1252"))
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert list(Corpus.read(path, columns={"text": "Wörter"}).values("text")) == ["süß"]
