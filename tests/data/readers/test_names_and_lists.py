"""Transcripts keyed by file name, lists without a header, and columns from paths."""

import pytest

from lengthwise.data import Corpus, register_reader
from lengthwise.data.augment.pool import RecordingPool
from lengthwise.data.readers import registry
from lengthwise.errors import ConfigError, CorpusError
from tests.data.readers import layouts
from tests.data.readers.samples import encoded, json_lines, samples, table, tar, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SOUND = encoded(samples(800))


def tree(folder, files):
    """Write these files; a name alone is audio."""
    for entry in files:
        name, content = (entry, SOUND) if isinstance(entry, str) else entry
        write(folder / name, content)
    return folder


def texts(corpus):
    return {row["id"]: row.get("text") for row in corpus}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["A/wav/1.wav", "B/wav/1.wav", ("A/text/1.txt", "x"), ("B/text/1.txt", "y")], "xy"),
        (["wav/A/1.wav", "wav/B/2.wav", ("prompts/1.txt", "x"), ("prompts/2.txt", "y")], "xy"),
        (["clean/1.wav", "noisy/1.wav", ("txt/1.txt", "x")], "xx"),
        (["wav/1.wav", ("txt/1.txt", "x"), ("phones/1.txt", "p")], "x"),
        (["1.wav", "2.wav", ("meta/sentences.tsv", "1\tx\n2\ty\n")], "xy"),
        (["1.wav", "2.wav", ("text", "2 y\n1.wav x\n"), ("utt2spk", "1 s\n2 s\n")], "xy"),
        (["a/1.wav", "b/1.wav", ("all.csv", "file,sentence\nb/1.wav,y\na/1.wav,x\n")], "xy"),
        (["1.wav", ("1.json", '{"text": "x", "snr": 3}')], "x"),
        (["wav/1.wav", ("lists/text.psv", "../wav/1.wav|x\n")], "x"),
        (["1.wav", ("1.txt", "0 1 2")], ["0 1 2"]),
        (["exchange_1.wav", ("exchange_transcripts.txt", "exchange_1 x\n")], "x"),
        (["1.wav", "2.wav", ("all.csv", "id,clip,text\n1,2.wav,y\n2,1.wav,x\n")], "xy"),
    ],
)
def test_transcripts_are_found_by_name(files, expected, tmp_path):
    assert list(Corpus.read(tree(tmp_path, files)).values("text")) == list(expected)


@pytest.mark.parametrize(
    "files",
    [
        ["a/1.wav", "b/1.wav", ("a/1.txt", "x")],
        ["wav/a/1.wav", "wav/b/1.wav", ("txt/a/1.txt", "x")],
        ["a/wav/1.wav", "b/wav/2.wav", ("a/etc/prompts.txt", "1 x\n2 y\n")],
    ],
)
def test_a_transcript_never_goes_to_another_speakers_file(files, tmp_path):
    with pytest.warns(UserWarning) as caught:
        assert list(Corpus.read(tree(tmp_path, files)).values("text")) == ["x", None]
    assert any("1 of 2 utterances have no transcript" in str(each.message) for each in caught)
    with pytest.warns(UserWarning):
        assert len(Corpus.read(tmp_path, where={"text": {"not": None}})) == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([("1.TextGrid", "")], "1.TextGrid, give such a file's path or set format: textgrid"),
        ([("turns/all.rttm", "")], "turns/all.rttm.*format: rttm"),
        ([("notes/1.eaf", "")], "To use notes/1.eaf, give your own reader"),
        ([("txt/dev.yaml", "- {wav: 1.wav}"), ("all.csv", "")], "To use txt/dev.yaml"),
        ([("align/1.align", "0 9 sil".encode("utf-16"))], "To use align/1.align"),
        ([("ANNOTATIONS", "1 pop N someone\n")], "If one of ANNOTATIONS"),
        ([("f0/1.txt", "120.5")], "If one of f0/1.txt"),
        ([("meta/dev.jsonl", "{}")], "If one of meta/dev.jsonl lists utterances"),
        ([("text_a", "1 x y\n2 z z\n"), ("text_b", "1 w w\n")], "text_a and again in .*text_b"),
        ([("transcripts.txt", "1|x y|z\n2|w|v u\n")], "read in several ways"),
        ([("some.csv", "path,text\n1.wav,x\n")], "If one of some.csv"),
        ([("cuts.csv", "path,start,end,text\n1.wav,0,1,x\n2.wav,0,1,y\n")], "If one of cuts.csv"),
    ],
)
def test_a_folder_read_as_bare_audio_says_what_else_it_holds(files, message, tmp_path):
    tree(tmp_path, ["1.wav", "2.wav", ("README.txt", "Hello there"), *files])
    with pytest.warns(UserWarning, match=f"without transcripts.*{message}"):
        assert not Corpus.read(tmp_path).has_text
    assert not Corpus.read(tmp_path, format="folder").has_text


def test_a_table_that_is_only_likely_and_transcripts_without_audio_are_reported(tmp_path):
    tree(tmp_path, ["a/1.wav", ("a/list.txt", "1 one word\n2 two words\n")])
    with pytest.warns(UserWarning) as caught:
        corpus = Corpus.read(tmp_path / "a")
    assert "1 transcripts have no audio" in str(caught[0].message)
    assert "list.txt is taken to hold the transcripts" in str(caught[1].message)
    assert (texts(corpus), corpus.dropped) == ({"1": "one word"}, {"transcripts without audio": 1})
    tree(tmp_path, ["b/wav/1.wav", ("b/txt/1.txt", "x"), ("b/txt/2.txt", "y")])
    with pytest.warns(UserWarning, match="1 transcripts have no audio.*2.txt"):
        Corpus.read(tmp_path / "b")


@pytest.mark.parametrize(
    ("header", "cell", "text"),
    [
        ("id\taudio\tn_frames\ttgt_text", r"say \"x\"", 'say "x"'),
        ("client_id\tpath\tup_votes\tsentence", '"so, x"', '"so, x"'),
        ("id\tpath\tvotes\tsentence", '"say ""x"""', 'say "x"'),
    ],
)
def test_a_table_in_a_folder_keeps_its_own_way_of_quoting(header, cell, text, tmp_path):
    tree(tmp_path, ["1.wav", ("all.tsv", f"{header}\n1\t1.wav\t9\t{cell}\n")])
    assert texts(Corpus.read(tmp_path)) == texts(Corpus.read(tmp_path / "all.tsv")) == {"1": text}


@pytest.mark.parametrize("header", ["path,said", "clip,said"])
def test_a_title_with_a_rarer_name_for_text_is_no_header(header, tmp_path):
    tree(tmp_path, ["1.wav", ("a.csv", f"Transcripts,May\n{header}\n1.wav,x\n")])
    assert Corpus.read(tmp_path / "a.csv")[0]["said"] == "x"


def test_a_title_that_names_a_tar_makes_no_list_of_shards(tmp_path):
    tree(tmp_path, ["1.wav", ("a.csv", "From all.tar\npath,text\n1.wav,x\n")])
    assert texts(Corpus.read(tmp_path / "a.csv")) == {"1": "x"}


@pytest.mark.parametrize(
    ("name", "audio", "beside"),
    [("vctk", "wav48", "txt"), ("ljspeech", "wavs", "metadata.csv"), ("tedlium", "sph", "stm")],
)
def test_a_corpuss_folder_of_audio_points_to_the_texts_beside_it(name, audio, beside, tmp_path):
    path, _ = layouts.LAYOUTS[name](tmp_path)
    with pytest.warns(UserWarning, match=f"in {beside} beside it, give the folder that holds both"):
        assert not Corpus.read(path / audio).has_text
    assert not Corpus.read(path / audio, format="folder").has_text


def test_files_that_hold_no_text_are_not_mentioned(tmp_path):
    others = [("1.npy", b"\x93NUMPY\1\0"), ("notes.md", "Hello"), ("LICENSE", "MIT")]
    assert not Corpus.read(tree(tmp_path, ["1.wav", *others])).has_text


def test_a_tree_that_is_not_named_for_text_is_a_guess_that_can_be_refused(tmp_path):
    tree(tmp_path, ["wav/1.wav", ("german/1.txt", "x")])
    with pytest.warns(UserWarning, match="german is taken to hold the transcripts.*text: null"):
        assert texts(Corpus.read(tmp_path)) == {"1": "x"}
    assert not Corpus.read(tmp_path, columns={"text": None}).has_text


def test_a_folder_of_noise_is_not_asked_for_transcripts(tmp_path):
    tree(tmp_path, ["a/1.wav", ("a/ANNOTATIONS", "1 pop N someone\n")])
    assert len(RecordingPool(tmp_path, "AddNoise").load()) == 1
    assert len(RecordingPool(tree(tmp_path, ["b/2.wav"]), "AddNoise").load()) == 2


@pytest.mark.parametrize(
    "content",
    [
        "0 500 sil\n500 900 a\n",
        "# call.sph\n\n0.5 1.2 A: so it is\n",
        "[0.000,0.990]\tG01 so it is\n",
        "00:01.5 - 00:02.5 so it is",
        "Line\tWho\tSaid\n1\tAnn\tso\n",
        "Text:  SO IT IS\nConf:  4\n",
        "u1\tso it is\n",
        '{"words": "so it is"}',
    ],
)
def test_a_transcript_that_holds_more_than_words_is_reported(content, tmp_path):
    tree(tmp_path, ["u1.wav", ("u1.txt", content), ("a.csv", "wav,text_path\nu1.wav,u1.txt\n")])
    for path in (tmp_path / "u1.wav", tmp_path / "a.csv"):
        with pytest.warns(UserWarning, match="hold more than words"):
            Corpus.read(path)
    # One in many is a sentence like any other.
    tree(tmp_path, ["2.wav", "3.wav", ("2.txt", "so it is"), ("3.txt", "it is 3.5 not")])
    assert len(Corpus.read(tmp_path / "*.wav")) == 3


def test_a_column_of_files_in_another_format_is_no_text(tmp_path):
    tree(tmp_path, ["1.wav", ("a.csv", "wav,transcript_path\n1.wav,1.json\n")])
    assert not Corpus.read(tmp_path / "a.csv").has_text


def test_a_kaldi_folder_whose_transcripts_have_another_name_says_so(tmp_path):
    tree(tmp_path, ["1.wav", ("wav.scp", "1 1.wav\n"), ("spk_info.txt", "a f\n")])
    assert not Corpus.read(tmp_path).has_text
    with pytest.warns(UserWarning, match="no file `text`.*in trans.txt, give that file's path"):
        Corpus.read(tree(tmp_path, [("trans.txt", "1\tx\n")]))
    assert texts(Corpus.read(tmp_path / "trans.txt")) == {"1": "x"}
    with pytest.warns(UserWarning, match="1 transcripts have no audio"):
        corpus = Corpus.read(tree(tmp_path, [("text", "1 x\n2 y\n")]))
    assert corpus.dropped == {"transcripts without audio": 1}


@pytest.mark.parametrize(
    "files",
    [
        lambda part: [f"{part}/sph/{part}1.wav", (f"{part}/stm/a.stm", f"{part}1 1 s 0 .1 x\n")],
        lambda part: [f"{part}/{part}-2-3.wav", (f"{part}/1-2.trans.txt", f"{part}-2-3 x\n")],
        lambda part: [(f"{part}-{n}-of-2.tar", tar([(f"{part}{n}.wav", SOUND)])) for n in (0, 1)],
        lambda part: [f"clips/{part}.wav", (f"{part}.tsv", f"path\ttext\n{part}.wav\tx\n")],
        lambda part: [f"a{part}.wav", (f"a{part}.csv", f"id,text,split\na{part},x,{part}\n")],
    ],
    ids=["stm", "librispeech", "webdataset", "tables", "column"],
)
def test_training_and_test_in_one_folder_are_told_apart_in_any_format(files, tmp_path):
    training = Corpus.read(tree(tmp_path, files("train")))
    with pytest.warns(UserWarning, match=r"split may be any of \['test', 'train'\]"):
        Corpus.read(tree(tmp_path, files("test")))
    assert texts(Corpus.read(tmp_path, where={"split": "train"})) == texts(training)


def test_parts_of_training_are_no_mixture_but_a_table_beside_a_split_is(tmp_path):
    tree(tmp_path, ["a/train-100/1.wav", "a/train-360/2.wav", "b/1.wav", "b/2.wav"])
    assert Corpus.read(tmp_path / "a").distinct("split") == ["train-100", "train-360"]
    for number, name in enumerate(("train", "invalidated"), 1):
        write(tmp_path / f"b/{name}.tsv", f"path\tsentence\n{number}.wav\tx\n")
    with pytest.warns(UserWarning, match=r"any of \['invalidated', 'train'\]"):
        Corpus.read(tmp_path / "b")


def test_a_folder_of_several_splits_says_so_until_one_is_chosen(tmp_path):
    layouts.timit(tmp_path / "timit")
    with pytest.warns(UserWarning, match=r"split may be any of \['TEST', 'TRAIN'\].*where"):
        assert len(Corpus.read(tmp_path / "timit")) == 8
    assert len(Corpus.read(tmp_path / "timit", where={"split": "TEST"})) == 4

    folder, _ = layouts.speech_commands(tmp_path / "commands")
    write(folder / "testing_list.txt", "go/00f0204f_nohash_0.wav\n")
    train = Corpus.read(folder, where={"split": "train"})
    assert [row["label"] for row in train] == ["go", "up", "up"]
    assert train.dropped["files of background noise"] == 1
    row = Corpus.read(folder / "testing_list.txt")[0]
    assert (row["label"], row["speaker"]) == ("go", "00f0204f")


@pytest.mark.parametrize(
    ("content", "columns", "expected"),
    [
        ("1.wav|7\n2.wav|8\n", {"text": 1}, {"text": "7"}),
        (
            "1.wav|yes|no\n2.wav|up|go\n",
            {"text": 2, "speaker": "1"},
            {"text": "no", "speaker": "yes"},
        ),
        ("1.wav|a b|x y z\n2.wav|c d|u v w\n", {"text": 1}, {"text": "a b", "column_2": "x y z"}),
        ("1.wav|800|a b\n2.wav|900|c d\n", {"text": 2}, {"text": "a b"}),
        ("1.wav,well, so it is\n2.wav,well, it is not\n", {"text": 2}, {"text": "so it is"}),
        ("1.wav\t2.wav\n2.wav\t1.wav\n", {"wav": 1}, {"id": "2"}),
        ("a b c|a b c.|1.wav\n", {"text": 0}, {"text": "a b c"}),
        ("1.wav 3\n2.wav 4\n", {"label": 1}, {"label": "3"}),
        ("1.wav|4000|a b\n2.wav|4000|c d\n", {"text": 2}, {"text": "a b"}),
        ("1.wav|the cat|thə cat\n2.wav|a dog|ə dog\n", {"text": 1}, {"text": "the cat"}),
        ("1.wav\ts1\n2.wav\ts2\n", {"speaker": 1}, {"speaker": "s1"}),
        ("s1 1.wav\ns1 2.wav\n", {"speaker": 0}, {"id": "1", "speaker": "s1"}),
        ("1.wav 0.10 a b\n2.wav 0.10 c\n", {"text": 2}, {"text": "a b"}),
        ("u 1.wav 100 a  b\nv 2.wav 100 c d\n", {"id": 0, "text": 3}, {"id": "u", "text": "a  b"}),
        ("s7 1 - spoof\ns7 2 - real\n", {"wav": 1, "label": 3}, {"id": "1", "label": "spoof"}),
        ("1 s1 a b\n2 s1 c d\n", {"speaker": 1}, {"speaker": "s1", "column_2": "a b"}),
    ],
)
def test_a_list_with_two_readings_asks_and_takes_positions(content, columns, expected, tmp_path):
    path = tree(tmp_path, ["1.wav", "2.wav", ("list", content)]) / "list"
    with pytest.raises(CorpusError, match="several ways.*by position"):
        Corpus.read(path)
    assert Corpus.read(path, columns=columns)[0].items() >= expected.items()


def test_a_word_from_the_path_may_be_a_speaker_and_so_is_asked_about(tmp_path):
    tree(tmp_path, ["ann/1.wav", "bo/2.wav"])
    for content in ("ann/1.wav|ann\nbo/2.wav|bo\n", "ann/1 ann so it\nbo/2 bo is not\n"):
        with pytest.raises(CorpusError, match="several ways"):
            Corpus.read(write(tmp_path / "list", content))


def test_a_speakers_number_is_not_taken_for_a_files_name(tmp_path):
    content = "".join(f"{n % 2}|{n}|word number {n}\n" for n in range(4))
    corpus = Corpus.read(tree(tmp_path, [*map("{}.wav".format, range(4)), ("l", content)]) / "l")
    assert texts(corpus) == {str(n): f"word number {n}" for n in range(4)}


def test_a_bare_list_may_have_spaces_in_its_paths(tmp_path):
    tree(tmp_path, ["take 1.wav", "1.wav", ("list", "take 1.wav\n")])
    assert texts(Corpus.read(tmp_path / "list")) == {"take 1": None}


def test_fleurs_with_a_quote_in_a_sentence(tmp_path):
    rows = [
        [n, f"{n}.wav", t, t, " ".join(t) + " |", 800, "MALE"] for n, t in enumerate(["a", 'b"'])
    ]
    tree(tmp_path, ["0.wav", "1.wav", ("dev.tsv", table(rows, delimiter="\t"))])
    for path in (tmp_path, tmp_path / "dev.tsv"):
        assert texts(Corpus.read(path)) == {"0": "a", "1": 'b"'}


def test_positions_also_name_the_columns_under_a_header(tmp_path):
    tree(tmp_path, ["1.wav", ("a.csv", "path,x,y\n1.wav,a,b\n"), ("b.csv", ",0,1\n0,1.wav,c\n")])
    assert texts(Corpus.read(tmp_path / "a.csv", columns={"text": 2})) == {"1": "b"}
    assert texts(Corpus.read(tmp_path / "b.csv", columns={"wav": "0", "text": "1"})) == {"1": "c"}
    with pytest.raises(CorpusError, match="no column '5'"):
        Corpus.read(tmp_path / "a.csv", columns={"text": 5})


@pytest.mark.parametrize(
    "words", ["stop|stop", "text|text", '"Go|"Go', "a, path, end, b|a, path, end, b"]
)
def test_no_row_of_a_list_is_taken_for_its_header(words, tmp_path):
    tree(tmp_path, ["u1.wav", "u2.wav", ("list", f"u1|{words}\nu2|{words}\n")])
    word = words.partition("|")[0]
    assert texts(Corpus.read(tmp_path / "list")) == {"u1": word, "u2": word}


def test_a_name_that_is_missing_or_could_be_two_files_is_named(tmp_path):
    tree(tmp_path, ["x/1.wav", "x/2.wav", "y/2.wav", ("a.csv", "id,text\n1,a\n2,b\n3,c\n")])
    with pytest.raises(CorpusError, match="line 3.*may be .*x/2.wav or .*y/2.wav.*`root`"):
        Corpus.read(tmp_path / "a.csv")
    with pytest.raises(CorpusError, match="line 4.*no audio file is called '3'"):
        Corpus.read(tmp_path / "a.csv", root=tmp_path / "x")


def test_audio_that_is_not_where_a_manifest_says_is_found_with_a_warning(tmp_path):
    tree(tmp_path, ["clips/1.wav", ("a.jsonl", json_lines([{"path": "1.wav"}]))])
    with pytest.warns(UserWarning, match="found by name, as .*clips/1.wav"):
        assert Corpus.read(tmp_path / "a.jsonl").durations.tolist() == [0.1]


def test_another_corpus_beside_a_list_is_not_searched(tmp_path):
    tree(tmp_path, ["other/u1.wav", "audioset/u1.wav", ("mine/list.txt", "u1|one word\n")])
    with pytest.raises(CorpusError, match="no column of it names audio.*`root`"):
        Corpus.read(tmp_path / "mine/list.txt")


def test_a_text_column_of_file_names_is_read_and_a_missing_file_is_named(tmp_path):
    content = "path,text\n1.wav,t/1.txt\n1.wav,t/2.txt\n"
    tree(tmp_path, ["1.wav", ("t/1.txt", "one\ntwo\n"), ("a.csv", content)])
    with pytest.raises(CorpusError, match="line 3: its transcript .*2.txt does not exist"):
        Corpus.read(tmp_path / "a.csv")
    assert Corpus.read(tmp_path / "a.csv", on_error="skip", max_skipped=1)[0]["text"] == "one two"


def test_a_rarer_name_for_the_text_keeps_its_own_column(tmp_path):
    row = Corpus.read(layouts.wenet(tmp_path)[0])[0]
    assert (row["id"], row["key"], row["txt"]) == ("k0", "k0", row["text"])
    assert not Corpus.read(tmp_path / "data.list", columns={"text": None}).has_text


def test_a_pattern_makes_columns(tmp_path):
    tree(tmp_path, ["ann/v1/1.wav", "ann/v2/1.wav", "bo/v3/bo_7.wav"])
    corpus = Corpus.read(tmp_path, pattern="{speaker}/{video}/{id}.wav")
    assert [(row["id"], row["speaker"], row["video"], row["label"]) for row in corpus] == [
        ("ann/v1/1", "ann", "v1", "v1"),
        ("ann/v2/1", "ann", "v2", "v2"),
        ("bo/v3/bo_7", "bo", "v3", "v3"),
    ]
    with pytest.warns(UserWarning, match="2 utterances do not match.*ann/v1/1.wav"):
        corpus = Corpus.read(tmp_path / "**/*.wav", pattern="{who}/*/{who}_{text}.wav")
    assert (texts(corpus), corpus.dropped) == ({"bo_7": "7"}, {"not matching the pattern": 2})
    with pytest.raises(CorpusError, match="matches the end of no audio"):
        Corpus.read(tmp_path, pattern="{speaker}.flac")
    for pattern in ("*.wav", "{a b}.wav", "{a}}.wav", "{duration}.wav"):
        with pytest.raises(ConfigError, match="pattern"):
            Corpus.read(tmp_path, pattern=pattern)


def test_new_names_yield_to_a_users_own(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    tree(tmp_path, ["1.wav"])

    def named(path, pattern, hours):
        yield {"wav": "1.wav", "text": f"{pattern} {hours}", "room": 1}

    def unnamed(path, **options):
        for room in (1, 2):
            yield {"id": room, "wav": "1.wav", "text": options["set"], "room": room}

    register_reader("stm", named)
    corpus = Corpus.read(tmp_path, format="stm", pattern="*.x", hours=1e-9, where={"room": 1})
    assert texts(corpus) == {"1": "*.x 1e-09"}
    assert texts(Corpus.read(tmp_path, format=unnamed, set="dev", where={"room": 2})) == {
        "2": "dev"
    }


@pytest.mark.parametrize("name", ["ljspeech", "path|speaker|text", "fleurs"])
@pytest.mark.parametrize("title", ["My recordings\n\n", "sep=|\n", "```txt\n"])
def test_a_title_above_a_list_is_skipped_and_a_broken_first_row_is_not(name, title, tmp_path):
    path, _ = layouts.LAYOUTS[name](tmp_path)
    file = path / "metadata.csv" if path.is_dir() else path
    content = file.read_text(encoding="utf-8")
    write(file, title + content)
    assert list(Corpus.read(path).values("text")) == layouts.TEXTS
    first, rest = content.split("\n", 1)
    write(file, first.replace("|", " ").replace("\t", " ") + "\n" + rest)
    with pytest.raises(CorpusError):
        Corpus.read(path)


def test_words_after_the_text_are_speakers_with_a_warning(tmp_path):
    tree(tmp_path, ["1.wav", "2.wav", ("list", "1.wav|so it is|ann\n2.wav|it is not|ann\n")])
    with pytest.warns(UserWarning, match="column 2, as in 'ann', is read as the speaker"):
        assert Corpus.read(tmp_path / "list").distinct("speaker") == ["ann"]


def test_a_pattern_chooses_between_microphones_and_loses_no_table(tmp_path):
    path, _ = layouts.ami(tmp_path / "ami")
    write(path.parent / "amicorpus/M0/audio/M0.Headset-0.wav", layouts.recording(0))
    with pytest.raises(CorpusError, match="'M0' may be .*`pattern`"):
        Corpus.read(path)
    assert Corpus.read(path, pattern="{meeting}.Mix-*").distinct("meeting") == ["M0", "M1"]
    with pytest.warns(UserWarning, match="3 utterances do not match"):
        corpus = Corpus.read(layouts.mls(tmp_path)[0], pattern="{name}_000003.flac")
    assert list(corpus.values("text")) == layouts.TEXTS[3:]
