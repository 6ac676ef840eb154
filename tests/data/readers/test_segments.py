"""Timed annotations, and where a segment lies in its recording."""

import json
import random

import numpy as np
import pytest

from lengthwise.data import Corpus
from lengthwise.data.audio import AudioError, AudioReader, DecodedCache
from lengthwise.data.io import limits, text
from lengthwise.errors import CorpusError
from tests.data.readers import layouts, samples
from tests.data.readers.samples import decoded, encoded, json_lines, tar, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STEREO = samples.samples(48000).reshape(-1, 2)
SPANS = [(0.5, 1.0, "one two"), (1.5, 2.0, "three four")]


@pytest.fixture
def read(tmp_path):
    """Reads an annotation of a.wav, which has two channels and lasts 3 s."""
    write(tmp_path / "a.wav", encoded(STEREO))
    return lambda name, content, **options: Corpus.read(write(tmp_path / name, content), **options)


def spans(corpus):
    return [(row["wav"].start, row["wav"].stop, row.get("text")) for row in corpus]


@pytest.mark.parametrize(("first", "second"), ["AB", "12", "01"])
def test_the_sides_of_a_call_in_an_stm(first, second, read):
    corpus = read("a.stm", f";; made up\na {first} x 1 2 <unk> hi\na {second} y 1 2 <NA> yes\n")
    assert [row["text"] for row in corpus] == ["<unk> hi", "yes"]
    np.testing.assert_array_equal(decoded(corpus), STEREO[8000:16000].T)


def test_the_sides_of_a_call_in_a_table(read, tmp_path):
    rows = "id,wav,channel\nu,a.wav,{}\nv,a.wav,{}\n".format
    corpus = read("a.csv", rows("A", "b"))
    np.testing.assert_array_equal(decoded(corpus), STEREO.T)
    assert corpus[0]["channel"] == "A"
    assert [row["wav"].channel for row in read("a.csv", rows("", "B"))] == [None, 1]
    write(tmp_path / "mono.wav", encoded(STEREO[:, 0]))
    assert read("a.csv", rows("A", "B").replace("a.wav", "mono.wav", 1))[1]["wav"].channel == 1
    with pytest.warns(UserWarning, match="all channels of its audio are mixed"):
        assert read("a.csv", rows(1, 2))[0]["wav"].channel is None
    assert read("a.csv", rows("A", "B"), columns={"channel": None})[1]["wav"].channel is None
    write(tmp_path / "a.wav", encoded(STEREO[:, 0]))
    assert len(decoded(read("a.csv", rows("A", "B")))[1]) == 24000


def test_what_is_no_utterance_is_counted(read):
    turn = "{} a 1 {} {} <NA> <NA> s <NA> <NA>\n".format
    content = turn("SPKR-INFO", "<NA>", "<NA>") + turn("SPEAKER", 1, 0) + turn("SPEAKER", 1, 1)
    corpus = read("a.rttm", content)
    assert corpus[0]["wav"].channel is None and sorted(corpus.dropped.values()) == [1, 1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.stm", "a 1 s 0 1 x\na 1 s 1,5 2 y\n", "line 2: '1,5' is no time"),
        ("a.stm", "a 1 s 0 1 x\nb 1 s 1 2 y\n", "line 2: no audio file is called 'b'"),
        ("a.stm", "a 1 s 0 1 x\na 1 s 2 9 y\n", "line 2.*lasts 3.000 s.*no segment from 2"),
        ("a.stm", "a 1 s 2 1 x\n", "line 1.*cannot run from 2 to 1"),
        ("a.stm", "a left s 0 1 x\n", "line 1: 'left' is no channel"),
        ("a.ctm", "a 1 0 1 new york\n", "line 1: 'york' after the word"),
        ("a.rttm", "SPEAKER a 1 0 1\n", "line 1.*has 5 fields"),
        ("a.srt", "1\n00:00:01,000 --> 00:00:02,000\nx\n\ny\n", "line 5: 'y' is not one cue"),
        ("a.srt", "1\n00:00:01,000 -> 00:00:02,000\nx\n", "line 1.*not one cue"),
        ("a.vtt", "WEBVTT\n\n00:00.0 --> 00:01.0\nx\n00:01.0 --> 00:02.0\ny\n", "line 3.*one cue"),
        ("a.TextGrid", layouts.textgrid(SPANS, "")[:-25], "cut short"),
        ("a.TextGrid", layouts.textgrid(SPANS, "").replace("size = 3", "size = 2"), "more follows"),
        ("a.TextGrid", layouts.textgrid(SPANS, "").replace("one two", 'a "b" c'), "line 22.*quote"),
        ("a.json", '{"segments": [{"start": 1, "text": "x"}]}', "segment 1 has no start and end"),
        ("a.json", '{"audios": [{"path": "a.wav", "segments": []},\n{"pa', "line 2.*cut short"),
        ("a.json", '{"audios": [{"path": "a.wav", "segments": []}]', "cut short"),
        ("a.json", '{"audios": [{"segments": []}, ' + "[" * 100_000, "deeper than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_in_an_annotation_is_named(name, content, message, read):
    with pytest.raises(CorpusError, match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.stm", "a 1 s 0 1 WORD"),
        ("a.ctm", "a 1 0 1 WORD"),
        ("a.rttm", "SPEAKER a 1 0 1 <NA> <NA> WORD <NA> <NA>"),
        ("a.srt", layouts.srt([(0, 1, "a WORD")], "")),
        ("a.vtt", layouts.vtt([(0, 1, "WORD")], "s")),
        ("a.TextGrid", layouts.textgrid([(0.5, 1, "WORD")], "")),
        ("a.json", json.dumps({"segments": [{"start": 0, "end": 1, "text": "WORD"}]}, indent=1)),
        ("list", "a|WORD"),
        ("list", "a WORD"),
    ],
    ids=lambda value: value[:10],
)
def test_every_parser_has_the_limits(name, content, read, tmp_path, monkeypatch):
    assert len(read(name, content)) == len(read(f"{name}.gz", content)) == 1
    packed = tmp_path / f"{name}.gz"
    packed.write_bytes(packed.read_bytes()[:-9])
    with pytest.raises(CorpusError, match="cut short"):
        Corpus.read(packed)
    with monkeypatch.context() as patch, pytest.raises(CorpusError, match="decompresses past"):
        patch.setattr(limits, "EXPANSION_ALLOWANCE_BYTES", 1000)
        read(f"{name}.gz", content.replace("WORD", "x" * 2**20))
    for limit in ("_PIECE_CHARACTERS", "MAX_LINE_BYTES", "MAX_DOCUMENT_BYTES"):
        monkeypatch.setattr(text, limit, 1000)
    with pytest.raises(CorpusError, match=f"{name}.* the limit of"):
        read(name, content.replace("WORD", "x" * 3000))


def test_markup_in_subtitles_goes_and_other_text_stays(read):
    cue = "00:00:01.000 --> 00:00:02.000\n<c.red>a</c> <00:00:01.500>&lt;3 <unk>\n{\\an8}1984\n"
    assert read("a.vtt", f"WEBVTT\n\nname\n{cue}")[0]["text"] == "a <3 <unk> 1984"
    assert read("a.txt", f"1\n{cue}")[0]["text"] == "a &lt;3 <unk> 1984"


def test_subtitles_in_two_languages_say_so(read, tmp_path):
    write(tmp_path / "a.de.srt", layouts.srt([(0.1, 0.4, "eins zwei")], ""))
    write(tmp_path / "a.en.srt", layouts.srt(SPANS, ""))
    with pytest.warns(UserWarning, match=r"language may be any of \['de', 'en'\]"):
        Corpus.read(tmp_path)
    assert spans(Corpus.read(tmp_path, where={"language": "en"})) == SPANS


def test_annotations_in_a_tree_go_with_the_audio_of_their_own_folder(tmp_path):
    sound = encoded(STEREO[:800])
    for who in range(70):
        write(tmp_path / f"wav/{who}/1.wav", sound)
        write(tmp_path / f"cues/{who}/1.srt", layouts.srt([(0, 0.1, f"by {who}")], ""))
    for path in (tmp_path, tmp_path / "cues", tmp_path / "cues/*/*.srt"):
        found = {row["wav"].path: row["text"] for row in Corpus.read(path)}
        assert found == {f"{tmp_path}/wav/{who}/1.wav": f"by {who}" for who in range(70)}
    write(tmp_path / "wav/1/2.wav", sound)
    with pytest.raises(CorpusError, match="no audio file is called '0/2'"):
        Corpus.read(write(tmp_path / "cues/0/2.srt", layouts.srt([(0, 0.1, "by 0")], "")))


def test_a_folder_with_whole_transcripts_is_not_cut_up(read, tmp_path):
    read("a.srt", layouts.srt(SPANS, ""))
    assert spans(Corpus.read(tmp_path)) == SPANS
    assert spans(Corpus.read(tmp_path, format="folder")) == [(0, None, None)]
    write(tmp_path / "a.txt", "all")
    assert spans(Corpus.read(tmp_path)) == [(0, None, "all")]


@pytest.mark.parametrize("form", ["short_textgrid", "long_textgrid"])
def test_textgrids_that_praatio_writes(form, read, tmp_path):
    textgrid = pytest.importorskip("praatio.textgrid")
    rng, grid, path = random.Random(form), textgrid.Textgrid(), tmp_path / "a.TextGrid"
    pieces = ['"', "é", "item [1]:", "!", "= 5", "<exists>", "x"]
    tiers = {
        name: [(n / 8 + at, n / 8 + 0.1, " ".join(rng.choices(pieces, k=3))) for n in range(20)]
        for name, at in {"Ann": 0, "Bo": 0.01}.items()
    }
    for name, entries in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, entries, 0, 3))
    grid.addTier(textgrid.PointTier("tones", [(1.5, "H*")], 0, 3))
    grid.save(str(path), form, includeBlankSpaces=True)
    with pytest.raises(CorpusError, match=r"tiers \['Ann', 'Bo'\].*columns"):
        Corpus.read(path)
    chosen = Corpus.read(path, columns={"text": "Bo"})
    assert spans(chosen) == tiers["Bo"] and sorted(chosen.dropped.values()) == [1, 20]
    both = Corpus.read(path, columns={"speaker": "tier"})
    assert spans(both) == tiers["Ann"] + tiers["Bo"] and both.distinct("speaker") == ["Ann", "Bo"]


def test_a_row_with_text_of_its_own_keeps_its_segments_as_a_column(read):
    segments = [{"start_ms": a * 1000, "end_ms": b * 1000, "text": t} for a, b, t in SPANS]
    row = {"audio": "a.wav", "room": "hall", "segments": segments}
    corpus = read("rows.jsonl", json_lines([row]))
    assert spans(corpus) == SPANS and corpus.distinct("room") == ["hall"]
    assert read("rows.jsonl", json_lines([row | {"text": "all"}]))[0]["segments"] == segments
    said = read("rows.jsonl", json_lines([row | {"said": "all"}]), columns={"text": "said"})
    assert spans(said) == [(0, None, "all")]
    nested = {"noisy": {"file": "a.wav", "start": 0, "stop": 400}, "segments": segments}
    assert read("rows.jsonl", json_lines([nested])).durations.tolist() == [0.05]


@pytest.mark.parametrize("indent", [None, 1])
def test_a_long_list_of_recordings_is_read_in_pieces(indent, read, monkeypatch):
    def segment(n):
        subsets = ["{XL}", "{XS}"] if n % 3 else ["{DEV}"]
        return {
            "sid": f"s{n}",
            "begin_time": 0,
            "end_time": 1,
            "text": "}]" * n,
            "subsets": subsets,
        }

    audios = [{"path": f"{n}.opus", "segments": [segment(n)]} for n in range(1, 100)]
    content = json.dumps({"dataset": "x", "audios": audios, "end": [1]}, indent=indent)
    monkeypatch.setattr(text, "_PIECE_CHARACTERS", 100)
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 37)
    corpus = read("all.json", content, where={"subsets": "{DEV}"})
    assert [row["text"] for row in corpus] == ["}]" * n for n in range(3, 100, 3)]
    line = content.count("\n", 0, content.rindex("{", 0, content.index('"6.opus"'))) + 1
    assert corpus.take([1]).where(0).startswith(f"{corpus.name}, line {line},")
    with pytest.warns(UserWarning, match="subsets may be any of"):
        read("all.json", content)


def test_a_lhotse_segment_is_placed_in_seconds_whatever_rate_is_declared(tmp_path):
    pcm = samples.samples(16000)
    write(tmp_path / "a.wav", encoded(pcm))
    source = {"type": "file", "channels": [0], "source": "a.wav"}
    write(
        tmp_path / "recordings.jsonl",
        json_lines([{"id": "r", "sources": [source], "sampling_rate": 4000}]),
    )
    segment = {"id": "s", "recording_id": "r", "start": 0.5, "duration": 1.0}
    corpus = Corpus.read(write(tmp_path / "supervisions.jsonl", json_lines([segment])))
    np.testing.assert_array_equal(decoded(corpus)[0], pcm[4000:12000])
    # A cache from before the rate was heeded holds other samples under the same key.
    right, cache = corpus[0]["wav"], DecodedCache(tmp_path / "cache", 8000)
    cache.build([right._replace(stated_rate=None)])
    for added in (None, 1, 0):
        assert added is None or cache.build([right]) == added
        np.testing.assert_array_equal(
            AudioReader(8000, cache=cache).read(right) * 32768, pcm[4000:12000]
        )


def test_a_shar_in_opus_is_as_long_as_lhotse_loads_it(tmp_path):
    lhotse = pytest.importorskip("lhotse")
    path = write(tmp_path / "a.wav", encoded(samples.samples(12000), rate=16000))
    (tmp_path / "shar").mkdir()
    cuts = lhotse.CutSet([lhotse.Recording.from_file(path).to_cut()])
    cuts.to_shar(tmp_path / "shar", {"recording": "opus"})
    assert len(AudioReader(16000).read(Corpus.read(tmp_path / "shar")[0]["wav"])) == 12000


def test_a_kaldi_segment_may_overshoot_as_far_as_kaldi_allows(tmp_path, kaldi_program):
    write(tmp_path / "a.wav", encoded(samples.samples(16000)))
    write(tmp_path / "wav.scp", f"a {tmp_path}/a.wav\n")
    write(tmp_path / "segments", "near a 1 2.45\nfar a 1 2.55\n")
    cut = f"ark:{tmp_path}/cut.ark"
    kaldi_program("extract-segments", f"scp:{tmp_path}/wav.scp", tmp_path / "segments", cut)
    assert kaldi_program("wav-to-duration", "--read-entire-file", cut, "ark,t:-").split() == [
        b"near",
        b"1",
    ]
    near, far = Corpus.read(tmp_path).sources([0, 1])
    assert len(AudioReader(8000).read(near)) == 8000
    with pytest.raises(AudioError, match="no segment from"):
        AudioReader(8000).read(far)


def test_an_archive_that_kaldiio_writes_for_espnet(tmp_path):
    kaldiio = pytest.importorskip("kaldiio")
    audio = {f"u{count}": (8000, samples.samples(count)) for count in (50, 900, 70000)}
    scp = str(tmp_path / "wav.scp")
    kaldiio.save_ark(
        str(tmp_path / "a.ark"),
        audio,
        scp,
        write_function="soundfile",
        write_kwargs={"format": "flac"},
    )
    for found, (_, pcm) in zip(decoded(Corpus.read(tmp_path)), audio.values(), strict=True):
        np.testing.assert_array_equal(found, pcm)


def test_a_tarred_nemo_set_that_lacks_a_member_or_its_manifest(tmp_path):
    layouts.nemo_tarred(tmp_path)
    with pytest.warns(UserWarning, match="give the path of tarred_audio_manifest.json"):
        Corpus.read(tmp_path / "audio_{0..1}.tar")
    write(tmp_path / "audio_1.tar", tar([("other.wav", layouts.recording(1))]))
    with pytest.raises(CorpusError, match="line 3: audio_1.tar has no member '_r1.wav'"):
        Corpus.read(tmp_path)


@pytest.mark.parametrize(
    ("names", "ids", "fields"),
    [
        ("t_0.50.wav t_0.50.json t_0.75.wav t_0.75.json", ["t_0.50", "t_0.75"], ("wav",)),
        ("j.smith.wav j.smith.txt", ["j.smith"], ("wav",)),
        ("t.wav t.txt t.1.wav t.1.txt", ["t", "t.1"], ("wav",)),
        ("a.1.5.wav b.2.5.wav", ["a.1.5", "b.2.5"], ("wav",)),
        ("a.0.wav a.1.wav a.json", ["a"], ("0", "1")),
        ("a.near.wav a.far.wav a.near.json a.far.json", ["a"], ("near", "far")),
    ],
)
def test_dots_in_a_tar_members_name_belong_to_its_key_or_its_field(names, ids, fields, tmp_path):
    sound = encoded(samples.samples(800))
    members = [(name, sound if name.endswith("wav") else b"{}") for name in names.split()]
    corpus = Corpus.read(write(tmp_path / "a.tar", tar(members)))
    assert (list(corpus.values("id")), corpus.audio_fields) == (ids, fields)
