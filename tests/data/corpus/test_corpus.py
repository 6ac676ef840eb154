import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lengthwise.data import Corpus
from lengthwise.data.corpus import gathering
from lengthwise.errors import ConfigError, CorpusError
from tests.data.readers import samples
from tests.data.readers.samples import decoded, encoded, make, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def numbered(count, start=0, speakers=10, order=None):
    return Corpus.from_rows(
        {"id": f"u{n}", "wav": f"{n}.wav", "duration": 1.5 + n % 9, "spk_id": f"s{n % speakers}"}
        for n in (range(start, start + count) if order is None else order)
    )


def ids(corpus):
    return list(corpus.values("id"))


def test_rows_take_paths_segments_bytes_arrays_and_tensors(tmp_path, monkeypatch):
    pcm = samples.samples(4000)
    monkeypatch.chdir(write(tmp_path / "a.wav", encoded(pcm)).parent)
    audio = [
        "a.wav",
        Path("a.wav"),
        {"file": "a.wav", "start": 0, "stop": 0},
        encoded(pcm, "FLAC"),
        pcm,
        torch.from_numpy(pcm / 32768).float(),
        {"array": pcm / 32768, "sampling_rate": 8000},
    ]
    corpus = Corpus.from_rows({"id": n, "wav": a, "sample_rate": 8000} for n, a in enumerate(audio))
    monkeypatch.chdir("/")
    corpus = pickle.loads(pickle.dumps(corpus))
    assert (ids(corpus), corpus.columns, corpus.has_text) == (list("0123456"), (), False)
    assert corpus.durations.tolist() == [0.5] * 7
    np.testing.assert_array_equal(decoded(corpus), [pcm] * 7)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no utterances"),
        (["a.wav"], "must be a dict"),
        ([{"wav": np.zeros(10)}], "row 1.*sample rate"),
        ([{"wav": np.zeros((2, 3, 4))}], "row 1.*shaped"),
        ([{"wav": {"files": ["a.wav", "b.wav"]}}], "several `files`"),
        ([{"id": "a", "wav": "a.wav"}, {"wav": "b.wav"}], "row 2: it has no id"),
    ],
)
def test_wrong_rows_are_named(rows, message):
    with pytest.raises(CorpusError, match=message):
        Corpus.from_rows(rows)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from([0.5, "007", "null", "", "é"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner),
    max_leaves=3,
).filter(lambda value: not isinstance(value, int) or not 2**53 < abs(value) <= 2**63)


@given(st.lists(VALUES, min_size=1, max_size=7))
def test_other_columns_come_back_as_they_were_given(values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gathering, "_BLOCK_ROWS", 2)
        rows = ({"wav": f"{n}.wav", "duration": 1.5, "x": v} for n, v in enumerate(values))
        taken = Corpus.from_rows(rows).take(range(len(values)))
    assert taken.columns.get("x", [None] * len(values)) == values


def test_paths_and_segments_may_change_kind_between_blocks(monkeypatch):
    monkeypatch.setattr(gathering, "_BLOCK_ROWS", 1)
    audio = ["/a.wav", {"file": "/b.wav"}, "/c.wav"]
    corpus = Corpus.from_rows({"wav": wav, "duration": 1.5} for wav in audio)
    assert [source.path for source in corpus.sources([0, 1, 2])] == ["/a.wav", "/b.wav", "/c.wav"]


def test_columns_can_be_mapped_renamed_and_unassigned(tmp_path):
    content = "ID,Clip,Said,text,Who,duration\n1,a.raw,one,ONE,x,1.5\n1,b.raw,two,TWO,y,2.5\n"
    path = write(tmp_path / "a.csv", content)
    columns = {"id": None, "wav": "Clip", "text": "said", "speaker": "Who"}
    rows = Corpus.read(path, columns=columns).take([1])
    assert (rows.ids, rows.texts) == (["b"], ["two"])
    assert rows.columns == {"speaker": ["y"], "original_id": ["1"], "original_text": ["TWO"]}
    with pytest.raises(CorpusError, match="no column 'speaker'.*role first"):
        Corpus.read(path, columns={"wav": "Clip", "Who": "speaker"})


def test_root_and_replacements_move_the_audio(tmp_path):
    cells = [
        "a/1.wav",
        "${data_root}/2.wav",
        "$noise/3.wav",
        "/old/4.wav",
        "D:\\x\\5.wav",
        "/old2/6.wav",
    ]
    path = write(tmp_path / "a.csv", "wav,duration\n" + "".join(f"{c},1.5\n" for c in cells))
    corpus = Corpus.read(path, root="/r", replacements={"noise": "/n", "/old": "/new", "D:": "/d"})
    found = [source.path for source in corpus.sources(range(6))]
    assert found == [
        "/r/a/1.wav",
        "/r/2.wav",
        "/n/3.wav",
        "/new/4.wav",
        "/d/x/5.wav",
        "/old2/6.wav",
    ]


@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("start,stop", "8000,20000", {}),
        ("start,stop,duration", "8000,20000,3", {}),
        ("start,stop", "1,2.5", {}),
        ("start,end", "8000,20000", {}),
        ("start,end,duration", "1000,2500,1.5", {}),
        ("start,end", "1000,2500", {"segment_unit": "milliseconds"}),
        ("Start (ms),End (ms)", "1000,2500", {}),
        ("start,end", "0:01,0:00:02.5", {}),
        ("offset,duration", "1,1.5", {}),
        ("start,duration", "1,1.5", {}),
        ("onset,offset", "1,2.5", {}),
    ],
)
def test_every_way_to_state_a_segment(header, cells, options, tmp_path):
    pcm = samples.samples(24000)
    write(tmp_path / "a.wav", encoded(pcm))
    corpus = Corpus.read(write(tmp_path / "a.csv", f"wav,{header}\na.wav,{cells}\n"), **options)
    assert corpus.durations.tolist() == [1.5]
    np.testing.assert_array_equal(decoded(corpus)[0], pcm[8000:20000])


def test_segments_that_are_ambiguous_open_or_slightly_long(tmp_path):
    write(tmp_path / "a.wav", encoded(samples.samples(24000)))
    with pytest.raises(CorpusError, match="segment_unit"):
        Corpus.read(write(tmp_path / "a.csv", "wav,start,end\na.wav,1000,2500\n"))
    content = "wav,start,stop\na.wav,8000,8000\na.wav,16000,24030\n"
    corpus = Corpus.read(write(tmp_path / "a.csv", content))
    assert (ids(corpus), corpus.durations.tolist()) == (["a-8000", "a-16000"], [2, 1])


@pytest.mark.parametrize(
    ("stated", "seconds"),
    [
        ('"length": 4000', 0.5),
        ('"duration": 4000', 0.5),
        ('"duration": 500', 0.5),
        ('"duration": 900', 900),
    ],
)
def test_samples_and_milliseconds_are_not_taken_for_seconds(stated, seconds, tmp_path):
    samples.write_audio(tmp_path, "")
    path = write(tmp_path / "a.json", f'{{"a": {{"wav": "007.wav", {stated}}}}}')
    assert Corpus.read(path).durations.tolist() == [seconds]


def test_long_segments_in_whole_seconds_are_not_taken_for_samples(tmp_path):
    write(tmp_path / "a.wav", encoded(np.zeros(400_000, np.int16), rate=1000))
    path = write(tmp_path / "a.csv", "wav,start,stop,duration\na.wav,100,400,300\n")
    assert Corpus.read(path).durations.tolist() == [300]
    with pytest.warns(UserWarning, match="segment_unit.*read as samples"):
        Corpus.read(write(path, "wav,start,stop\na.wav,1000,4000\n"))


def test_a_bare_list_of_files_needs_no_header(tmp_path):
    samples.write_audio(tmp_path)
    corpus = Corpus.read(write(tmp_path / "list.txt", "wav/007.wav\nwav/b-3.wav\n"))
    assert ids(corpus) == ["007", "b-3"]


def test_audio_fields_share_their_segment_and_channel(tmp_path):
    noisy, clean = samples.samples(8000).reshape(-1, 2), samples.samples(8002)[2:].reshape(-1, 2)
    write(tmp_path / "n.wav", encoded(noisy))
    write(tmp_path / "c.wav", encoded(clean))
    path = write(tmp_path / "a.csv", "ID,noisy,clean,start,stop\na,n.wav,c.wav,500,2500\n")
    corpus = Corpus.read(path, channel=1)
    assert corpus.audio_fields == ("noisy", "clean")
    np.testing.assert_array_equal(decoded(corpus, "noisy")[0], noisy[500:2500, 1])
    np.testing.assert_array_equal(decoded(corpus, "clean")[0], clean[500:2500, 1])
    assert Corpus.read(path, audio="clean").columns == ("noisy",)
    assert Corpus.read(path, columns={"wav": "noisy"}, audio=["wav", "clean"]).audio_fields == (
        "wav",
        "clean",
    )
    with pytest.raises(CorpusError, match="audio fields"):
        Corpus.concat([corpus, numbered(1)])


@given(st.data())
def test_joining_and_selecting_agree_with_lists(data):
    corpus = Corpus.concat([numbered(3), numbered(5, 3).select([4, 0, 2])])
    truth = [0, 1, 2, 7, 3, 5]
    for _ in range(2):
        chosen = data.draw(st.lists(st.integers(0, len(truth) - 1), min_size=1))
        corpus = Corpus.concat([corpus.select(chosen), corpus])
        truth = [truth[n] for n in chosen] + truth
    corpus = pickle.loads(pickle.dumps(corpus))
    rows = corpus.take(range(len(truth)))
    assert rows.ids == ids(corpus) == [f"u{n}" for n in truth]
    assert rows.durations == corpus.durations.tolist() == [1.5 + n for n in truth]
    assert [Path(source.path).stem for source in rows.sources["wav"]] == list(map(str, truth))


def test_joined_corpora_share_speakers_and_have_none_for_other_columns(tmp_path):
    corpus = Corpus.concat([numbered(1), Corpus.read(make("webdataset", tmp_path))])
    rows = corpus.take([1, 0])
    assert rows.texts == ["null", None]
    assert rows.columns["spk_id"] == rows.columns["speaker"] == ["x", "s0"]
    assert corpus.shards().tolist() == [-1, 0, 0, 0] and numbered(1).shards() is None
    assert corpus.characters() == Counter("".join(samples.TEXTS.values()))
    with pytest.raises(IndexError):
        corpus.take([4])


def test_an_utterance_that_is_listed_twice_stays_on_one_side():
    kept, held = Corpus.concat([numbered(10)] * 2).split(5)
    assert set(kept.values("id")).isdisjoint(held.values("id"))


def test_duration_limits_count_and_report_what_they_drop(caplog):
    corpus = numbered(18).filter(min_duration=2.5, max_duration=7.5)
    assert (corpus.durations.min(), corpus.durations.max(), len(corpus)) == (2.5, 7.5, 12)
    assert corpus.dropped == {"shorter than 2.5 s": 2, "longer than 7.5 s": 4}
    assert "dropped 2 shorter than 2.5 s and 4 longer than 7.5 s" in caplog.text
    with pytest.raises(CorpusError, match="no utterances left.*from 2.5 to 7.5 s"):
        corpus.filter(min_duration=8)


def test_a_split_depends_on_the_ids_and_the_seed_alone():
    train, val = numbered(1000).split(0.1, seed=3)
    assert len(val) == 100 and sorted(ids(train) + ids(val)) == sorted(ids(numbered(1000)))
    backwards = numbered(0, order=range(999, -1, -1))
    assert set(ids(backwards.split(100, seed=3)[1])) == set(ids(val))
    assert len(set(ids(numbered(1000).split(0.1, seed=4)[1])) & set(ids(val))) < 25
    assert len(set(ids(numbered(1050).split(0.1, seed=3)[1])) & set(ids(val))) > 90


def test_a_split_by_speaker_keeps_each_on_one_side():
    chosen = set()
    for seed in range(5):
        train, val = numbered(1000, speakers=20).split(0.12, seed=seed, by="speaker")
        assert len(val) == 100 and set(train.distinct("speaker")).isdisjoint(val.values("spk_id"))
        chosen.add(tuple(val.distinct("speaker")))
    assert len(chosen) > 2
    with pytest.raises(CorpusError, match="one speaker only"):
        numbered(10, speakers=1).split(0.5, by="speaker")
    with pytest.raises(CorpusError, match="no column 'room'"):
        numbered(10).split(0.5, by="room")
    with pytest.raises(ConfigError, match="share"):
        numbered(10).split(1.0)


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    path = make("csv", tmp_path / "here")
    corpus = Corpus.read(path)
    assert Corpus.read(make("csv", tmp_path / "there")).fingerprint == corpus.fingerprint
    changed = Corpus.read(write(path, path.read_bytes().replace(b"null", b"nil")))
    others = [changed, corpus.select([1, 0, 2]), corpus.select([0, 1]), corpus]
    assert len({other.fingerprint for other in others}) == 4


def test_the_text_answers_to_its_name_in_the_manifest(tmp_path):
    assert Corpus.read(make("csv", tmp_path)).distinct("wrd") == sorted(samples.TEXTS.values())
