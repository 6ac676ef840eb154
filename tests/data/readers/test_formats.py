import json
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lengthwise.data import Corpus, register_reader
from lengthwise.data.readers import registry
from lengthwise.errors import ConfigError, CorpusError
from tests.data.audio.server import serving
from tests.data.readers import samples
from tests.data.readers.samples import assert_is_the_sample, encoded, json_lines, make, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("layout", samples.LAYOUTS)
def test_each_layout_is_detected_and_can_be_named(layout, tmp_path):
    path = make(layout, tmp_path / "corpus [copy 2] é")
    corpus = Corpus.read(path)
    assert corpus.format == layout.split()[0]
    assert_is_the_sample(corpus)
    assert Corpus.read(path, format=corpus.format).fingerprint == corpus.fingerprint


@pytest.mark.parametrize("layout", ["csv", "json", "json lines", "lhotse", "parquet", "webdataset"])
def test_the_content_decides_and_not_the_name(layout, tmp_path):
    assert_is_the_sample(Corpus.read(make(layout, tmp_path).rename(tmp_path / "data.txt")))


@pytest.mark.parametrize("layout", ["csv gzip", "lhotse supervisions", "parquet", "webdataset"])
def test_a_url_is_read_through_dropped_connections(layout, tmp_path):
    name = make(layout, tmp_path).name
    faults = {1: 503, 3: "hang up", 5: "cut"}
    with serving(tmp_path, lambda path, count: faults.get(count % 7)) as server:
        assert_is_the_sample(Corpus.read(f"{server.url}/{name}"))
        with pytest.raises(CorpusError, match="absent.csv does not exist"):
            Corpus.read(f"{server.url}/absent.csv")


def test_a_remote_folder_and_a_remote_pattern(tmp_path):
    import fsspec

    make("kaldi", tmp_path)
    url = f"memory:///{tmp_path.name}"
    fsspec.filesystem("memory").put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    assert_is_the_sample(Corpus.read(url))
    assert len(Corpus.read(f"{url}/wav/*.wav")) == 3


def test_globs_ranges_and_lists_join_manifests(tmp_path):
    folder = tmp_path / "takes [2]"
    samples.write_audio(folder)
    rows = enumerate(samples.nemo_rows())
    paths = [write(folder / f"part-{n:02}.jsonl", json_lines([row])) for n, row in rows]
    for path in (folder / "part-*.jsonl", folder / "part-{00..02}.jsonl", paths):
        assert_is_the_sample(Corpus.read(path))
    assert Corpus.read(paths).take([2]).where(0) == f"{paths[2]}, line 1, utterance 'b-3'"
    assert list(Corpus.read(folder / "**/*.wav").values("id")) == list(samples.TEXTS)
    with pytest.raises(CorpusError, match="part-03.jsonl does not exist"):
        Corpus.read(folder / "part-{00..03}.jsonl")
    with pytest.raises(CorpusError, match="matches no file"):
        Corpus.read(folder / "*.csv")


def test_a_folder_names_its_files_apart_and_labels_them(tmp_path):
    for name in ("no/x.wav", "yes/x.wav", "yes/._x.wav", "yes/y.WAV"):
        write(tmp_path / name, encoded(samples.samples(800)))
    (tmp_path / "yes/loop").symlink_to(tmp_path)
    rows = Corpus.read(tmp_path).take([0, 1, 2])
    assert rows.ids == ["no/x", "yes/x", "yes/y"]
    assert (rows.texts, rows.columns) == (None, {"label": ["no", "yes", "yes"]})
    write(tmp_path / "train.csv", "path,text\n")
    with pytest.warns(UserWarning, match=r"plain folder of audio.*train\.csv"):
        Corpus.read(tmp_path)


def test_commands_run_only_when_allowed(tmp_path):
    samples.write_audio(tmp_path)
    write(tmp_path / "wav.scp", "a touch ran && cat wav/007.wav |\n")
    with pytest.raises(CorpusError, match=r"wav.scp, line 1.*allow_commands"):
        Corpus.read(tmp_path, on_error="skip", max_skipped=1)
    assert not (tmp_path / "ran").exists()
    assert Corpus.read(tmp_path, allow_commands=True).durations.tolist() == [0.5]


def test_a_column_cannot_turn_a_path_into_a_command(tmp_path):
    row = {"wav": "touch ran", "wav/is_command": True, "wav/path": "touch ran", "duration": 1.5}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    for path in (tmp_path / "rows.parquet", write(tmp_path / "rows.jsonl", json_lines([row]))):
        assert not Corpus.read(path).sources([0])[0].is_command


def test_kaldi_archives_open_ends_and_mismatched_files(tmp_path):
    pcm = samples.samples(8000)
    write(tmp_path / "wav.ark", b"rec " + encoded(pcm) + b"other " + encoded(pcm[:99]))
    write(tmp_path / "wav.scp", "rec wav.ark:4\n")
    write(tmp_path / "segments", "a rec 0.25 -1\nb rec 0 0.5\n")
    write(tmp_path / "text", "a\nb two\nc three\n")
    with pytest.warns(UserWarning, match="1 transcripts have no audio.*'c'"):
        corpus = Corpus.read(tmp_path / "wav.scp")
    assert list(corpus.values("text")) == ["", "two"]
    assert corpus.durations.tolist() == [0.75, 0.5]
    np.testing.assert_array_equal(samples.decoded(corpus)[0], pcm[2000:])
    write(tmp_path / "segments", "a lost 0 1\n")
    with pytest.raises(CorpusError, match="segments, line 1, utterance 'a'.*'lost' is not in"):
        Corpus.read(tmp_path)


def test_fairseq_slices_of_a_recording_and_its_refusals(tmp_path):
    path = make("fairseq_wav2vec", tmp_path)
    write(tmp_path / "dev.wrd", "one\ntwo\n")
    with pytest.raises(CorpusError, match="2 lines for the 3 files"):
        Corpus.read(path)
    header = "id\taudio\tn_frames\ttgt_text\n"
    corpus = Corpus.read(write(path, header + "a\twav\\007.wav:100:900\t9\tone\\\ttwo\n"))
    assert list(corpus.values("text")) == ["one\ttwo"]
    np.testing.assert_array_equal(samples.decoded(corpus)[0], samples.samples(4000)[100:1000])
    write(tmp_path / "fbank.zip", b"....\x93NUMPY....")
    with pytest.raises(CorpusError, match=r"\.npy"):
        Corpus.read(write(path, header + "a\tfbank.zip:4:10\t9\tone\n"))


def test_lhotse_cuts_give_the_samples_that_lhotse_loads(tmp_path):
    lhotse = pytest.importorskip("lhotse")
    stereo = np.stack([samples.samples(9000), samples.samples(9001)[1:]], axis=1)
    recording = lhotse.Recording.from_file(write(tmp_path / "two.wav", encoded(stereo)))
    spans = np.random.default_rng(0).uniform(0.01, 0.5, (20, 2)).round(5).tolist()
    cuts = [
        lhotse.MonoCut(f"c{n}", start, duration, n % 2, recording=recording)
        for n, (start, duration) in enumerate(spans)
    ]

    def read(cuts, **options):
        lhotse.CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl.gz")
        return Corpus.read(tmp_path / "cuts.jsonl.gz", **options)

    for found, cut in zip(samples.decoded(read(cuts)), cuts, strict=True):
        np.testing.assert_array_equal(found, cut.load_audio()[0] * 32768)
    whole = recording.to_cut()
    np.testing.assert_array_equal(samples.decoded(read([whole], channel=1))[0], stereo[:, 1])
    assert len(samples.decoded(read([whole.resample(16000)]))[0]) == 9000
    outside = lhotse.SupervisionSegment("s", recording.id, 0.5, 3, text="too long")
    refused = {
        "MixedCut": cuts[0].mix(cuts[1]),
        "Speed": cuts[0].perturb_speed(1.1),
        "outside the cut": lhotse.MonoCut("c", 0, 1, 0, [outside], recording=recording),
    }
    for name, cut in refused.items():
        with pytest.raises(CorpusError, match=f"line 2.*{name}"):
            read([cuts[2], cut])


def test_parquet_that_names_files_or_holds_several_splits(tmp_path):
    samples.write_audio(tmp_path)
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    audio = pa.array([{"path": f"wav/{name}.wav"} for name in samples.TEXTS], kind)
    table = pa.table({"audio": audio, "text": list(samples.TEXTS.values())})
    pq.write_table(table, tmp_path / "list.parquet")
    assert_is_the_sample(Corpus.read(tmp_path / "list.parquet"))
    (tmp_path / "data").mkdir()
    for split in ("train", "test"):
        pq.write_table(table, tmp_path / f"data/{split}-00000.parquet")
    with pytest.raises(CorpusError, match=re.escape("['test', 'train']")):
        Corpus.read(tmp_path / "data")


def test_webdataset_with_two_audio_members_and_a_pickle(tmp_path):
    noisy, clean = samples.samples(900), samples.samples(901)[1:]
    members = [("a.noisy.wav", encoded(noisy)), ("a.clean.wav", encoded(clean)), ("a.pyd", b"\x80")]
    with pytest.warns(UserWarning, match="'pyd' are ignored"):
        corpus = Corpus.read(write(tmp_path / "x.tar", samples.tar(members)))
    assert corpus.audio_fields == ("noisy", "clean")
    np.testing.assert_array_equal(samples.decoded(corpus, "clean")[0], clean)
    assert [path.name for path in tmp_path.iterdir()] == ["x.tar"]


def test_a_tar_cut_between_two_utterances_is_noticed(tmp_path):
    path = make("webdataset", tmp_path)
    content = path.read_bytes()
    with pytest.raises(CorpusError, match="cut short"):
        Corpus.read(write(path, content[: content.index(b"b-3.json")]))


def read_pipes(path, prefix="wav"):
    with open(path, encoding="utf-8") as lines:
        for name, text in (line.rstrip().split("|") for line in lines):
            yield {"id": name, "wav": f"{prefix}/{name}.wav", "text": text}


def test_a_users_reader_by_function_import_path_name_or_detection(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    samples.write_audio(tmp_path)
    samples.write_audio(tmp_path, "other/")
    path = write(tmp_path / "x.psv", "".join(f"{n}|{t}\n" for n, t in samples.TEXTS.items()))
    register_reader("pipes", read_pipes, detect=lambda path: path.endswith(".psv"))
    for given in (read_pipes, f"{__name__}.read_pipes", "pipes", None):
        assert_is_the_sample(Corpus.read(path, format=given))
    assert "/other/" in Corpus.read(path, prefix="other").sources([0])[0].path
    with pytest.raises(ConfigError, match="prefx"):
        Corpus.read(path, prefx="other")
    with pytest.raises(ConfigError, match="does not import"):
        Corpus.read(path, format="no_such_package.read")
    with pytest.raises(ConfigError, match="built-in"):
        register_reader("csv", read_pipes)


def test_reading_imports_neither_torch_nor_lightning(tmp_path):
    paths = [str(make(name, tmp_path / str(n))) for n, name in enumerate(samples.LAYOUTS)]
    script = (
        "import sys, lengthwise as lw, lengthwise.cli\n"
        f"assert all(len(lw.Corpus.read(path)) == 3 for path in {json.dumps(paths)})\n"
        "assert lengthwise.cli.main(['inspect', 'demo:test']) == 0\n"
        "assert not {'torch', 'lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, timeout=120)
