import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import webdataset
from filelock import FileLock

from lengthwise.data.audio import AudioReader, Source, probe
from lengthwise.data.corpus import Corpus
from lengthwise.data.readers import packed as index
from lengthwise.data.shards import pack, packing
from lengthwise.errors import ConfigError, CorpusError
from tests.data.audio.synthetic import encoded, voice, write_corpus


@pytest.fixture
def corpus(tmp_path):
    return Corpus.read(write_corpus(tmp_path / "in", 20)[0])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def contents(corpus, rate=None):
    rows, read = corpus.take(np.argsort(list(corpus.values("id")))), AudioReader(rate).read
    audio = {field: [read(each) for each in sources] for field, sources in rows.sources.items()}
    return (rows.ids, rows.texts, rows.columns), audio


def assert_same(packed, original, rate=None, tolerance=0.0):
    (labels, audio), (true_labels, true_audio) = contents(packed), contents(original, rate)
    assert labels == true_labels and list(audio) == list(true_audio)
    for field in audio:
        for samples, expected in zip(audio[field], true_audio[field], strict=True):
            np.testing.assert_allclose(samples, expected, rtol=0, atol=tolerance)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_pack_is_the_same_corpus_wherever_it_is_moved(corpus, out):
    result = pack(corpus, out, shard_seconds=4)
    assert (result.utterances, result.shards, result.written) == (20, 4, 4)
    assert sorted(files_in(out)) == ["index.parquet", *map(index.shard_name, range(4))]
    moved = out.rename(out.with_name("moved"))
    for path in (moved, moved / "index.parquet"):
        assert_same(Corpus.read(path), corpus)


def test_webdataset_reads_the_shards_whatever_the_ids(out):
    ids = ["plain", "a.b", "a%2Eb", "../up/x", "__meta__", "é" * 120, "007"]
    rows = [
        {"id": name, "wav": voice(900 - n), "sample_rate": 8000, "text": f"null {n}", "age": n}
        for n, name in enumerate(ids)
    ]
    pack(Corpus.from_rows(rows), out)
    path = str(out / "shard-000000.tar")
    samples = list(webdataset.WebDataset(path, shardshuffle=False))
    assert samples[0]["__key__"] == "007"
    for sample, row in zip(samples, reversed(rows), strict=True):
        about = json.loads(sample["json"])
        assert (about["id"], about["age"]) == (row["id"], row["age"])
        assert sample["txt"].decode() == row["text"]
        decoded = soundfile.read(io.BytesIO(sample["flac"]), dtype="int16")[0]
        np.testing.assert_array_equal(decoded, row["wav"])
    with tarfile.open(path) as tar:
        assert not any("/" in name for name in tar.getnames())
    assert list(Corpus.read(out).values("id")) == ids[::-1]


def test_every_kind_of_source_survives(tmp_path, out):
    stereo = voice(9000, channels=2)
    soundfile.write(tmp_path / "a.wav", stereo, 16000)
    soundfile.write(tmp_path / "b.mp3", voice(9000), 16000)
    a, b = str(tmp_path / "a.wav"), str(tmp_path / "b.mp3")
    sources = [Source(a), Source(a, channel=1), Source(a, start=7, stop=999), Source(b)]
    sources += [Source(b, start=100), Source(f"cat {a}", is_command=True, stop=500)]
    sources += [Source("x", data=encoded(np.linspace(-3, 3, 800), 8000, "WAV", "FLOAT"), stop=700)]
    rows = [{"id": f"u{n}", "noisy": each, "clean": each} for n, each in enumerate(sources)]
    original = Corpus.from_rows(rows, audio=["noisy", "clean"], allow_commands=True)
    pack(original, out)
    assert_same(Corpus.read(out), original, tolerance=2.0**-24)
    with tarfile.open(out / "shard-000000.tar") as tar:
        assert tar.extractfile("u3.clean.mp3").read() == Path(b).read_bytes()


@pytest.mark.parametrize("audio_format", ["flac", "wav"])
def test_audio_can_be_resampled_and_encoded_anew(corpus, out, audio_format):
    pack(corpus, out, audio_format=audio_format, sample_rate=11025)
    packed = Corpus.read(out)
    assert_same(packed, corpus, 11025, tolerance=2.0**-16)
    assert probe(packed.sources([0])[0]).rate == 11025
    with tarfile.open(out / "shard-000000.tar") as tar:
        assert f"utt000.{audio_format}" in tar.getnames()


def test_parquet_is_packed_in_its_own_order(tmp_path, out):
    files = [{"bytes": encoded(voice(800), 8000, "WAV"), "path": f"{n}.wav"} for n in range(40)]
    pq.write_table(pa.table({"audio": files}), tmp_path / "in.parquet", row_group_size=10)
    corpus = Corpus.read(tmp_path / "in.parquet")
    pack(corpus, out, shard_seconds=1.01)
    assert list(Corpus.read(out).values("id")) == list(corpus.values("id"))


def interrupt_third_shard(monkeypatch, corpus, out, **options):
    write_tar = packing.write_tar

    def write_or_stop(file, name, utterances):
        rows = write_tar(file, name, utterances)
        if name == index.shard_name(2):
            raise KeyboardInterrupt
        return rows

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(packing, "write_tar", write_or_stop)
        pack(corpus, out, **options)


def test_an_interrupted_pack_is_refused_and_then_resumed(corpus, out, tmp_path, monkeypatch):
    interrupt_third_shard(monkeypatch, corpus, out, shard_seconds=3)
    with pytest.raises(CorpusError, match="has not finished"):
        Corpus.read(out)
    assert pack(corpus, out, shard_seconds=3).written == 3
    assert pack(corpus, out, shard_seconds=3).written == 0
    pack(corpus, tmp_path / "unbroken", shard_seconds=3)
    assert files_in(out) == files_in(tmp_path / "unbroken")


def test_resuming_keeps_nothing_stale(corpus, out, tmp_path, monkeypatch):
    interrupt_third_shard(monkeypatch, corpus, out, shard_seconds=3)
    for path in (tmp_path / "in").glob("*.wav"):
        soundfile.write(path, -soundfile.read(path, dtype="int16")[0], 8000)
    interrupt_third_shard(monkeypatch, corpus, out, shard_seconds=3)
    assert pack(corpus, out).written == 1
    assert sorted(files_in(out)) == ["index.parquet", "shard-000000.tar"]
    assert_same(Corpus.read(out), corpus)


def test_nothing_is_overwritten(corpus, out):
    pack(corpus, out)
    before = files_in(out)
    with pytest.raises(ConfigError, match="finished pack of other data"):
        pack(corpus.select([1, 2]), out)
    assert files_in(out) == before
    (out / "index.parquet").unlink()
    with pytest.raises(ConfigError, match="in the way"):
        pack(corpus, out)


def test_two_packs_do_not_share_a_folder(corpus, out):
    (out / index.UNFINISHED).mkdir(parents=True)
    with FileLock(out / index.UNFINISHED / "lock"), pytest.raises(ConfigError, match="Another"):
        pack(corpus, out)


def test_bad_audio_is_named_or_skipped_within_the_limit(corpus, out, tmp_path):
    for name in ("utt003", "utt011"):
        (tmp_path / "in" / f"{name}.wav").write_text("gone")
    with pytest.raises(CorpusError, match="all.csv, line 5.*utt003"):
        pack(corpus, out)
    with pytest.raises(CorpusError, match="max_skipped"):
        pack(corpus, out, on_error="skip", max_skipped=0.05)
    result = pack(corpus, out, shard_seconds=0.1, on_error="skip", max_skipped=0.1)
    assert sorted(name for name, _ in result.skipped) == ["utt003", "utt011"]
    assert len(Corpus.read(out)) == len(list(out.glob("*.tar"))) == result.shards == 18


def test_repeated_ids_are_refused(corpus, out):
    with pytest.raises(CorpusError, match="occurs twice"):
        pack(Corpus.concat([corpus, corpus]), out)


def test_a_damaged_index_gives_our_error_or_the_same_rows(corpus, out):
    pack(corpus, out)
    original, rng = (out / "index.parquet").read_bytes(), np.random.default_rng(0)
    refused = 0
    for turn in range(60):
        content = bytearray(original[: rng.integers(len(original))] if turn % 4 == 0 else original)
        content[rng.integers(len(content))] ^= 1 << rng.integers(8)
        (out / "index.parquet").write_bytes(content)
        try:
            assert sorted(Corpus.read(out).values("text")) == sorted(corpus.values("text"))
        except CorpusError:
            refused += 1
    assert refused > 15


def test_a_newer_version_is_refused(corpus, out):
    pack(corpus, out)
    about = json.dumps({"version": 2})
    table = pq.read_table(out / "index.parquet")
    pq.write_table(
        table.replace_schema_metadata({index.METADATA_KEY: about}), out / "index.parquet"
    )
    with pytest.raises(CorpusError, match="version 2.*Upgrade"):
        Corpus.read(out)


def test_version_one_still_opens(out):
    shutil.copytree(Path(__file__).parent / "pack_v1", out)
    (ids, texts, columns), audio = contents(Corpus.read(out))
    assert (ids, texts, columns) == (["a", "b"], ["é", "null"], {"speaker": ["x", "y"]})
    assert [(each * 32768).tolist() for each in audio["wav"]] == [[1, 2, 3], [3, 2]]


def test_every_reference_corpus_packs_to_the_same_samples(shared_data, tmp_path):
    piped = ["kaldi_pipe"] if shutil.which("sox") else []
    for name in ("kaldi", *piped, "hf_parquet", "lhotse_shar", "librispeech", "webdataset"):
        original = Corpus.read(shared_data / "corpora" / name, allow_commands=True)
        pack(original, tmp_path / name)
        assert_same(Corpus.read(tmp_path / name), original)


def test_mixed_and_nested_values_come_back_unchanged(out):
    values = [7, "7", None, {"a": 1}, {"b": [2.5]}, {}, 2**70, True]
    audio = {"wav": np.ones(800, np.int16), "sample_rate": 8000}
    rows = [{"id": f"u.{i} é", "any": v, "big": 2**70, **audio} for i, v in enumerate(values)]
    original = Corpus.from_rows(rows)
    pack(original, out, shard_seconds=0.2)
    assert_same(Corpus.read(out), original)
    assert sorted(Corpus.read(out / "*.tar").values("id")) == [row["id"] for row in rows]


def test_no_role_is_guessed_anew_after_packing(tmp_path, out):
    soundfile.write(tmp_path / "a.wav", np.ones(800, np.int16), 8000)
    row = {"wav": "a.wav", "other_wav": "a.wav", "sentence": "no transcript"}
    original = Corpus.from_rows([row], root=tmp_path, audio="wav", columns={"text": None})
    pack(original, out)
    assert_same(Corpus.read(out), original)


@pytest.mark.parametrize("option", ["seed", "max_skipped"])
def test_negative_options_are_refused(corpus, out, option):
    with pytest.raises(ConfigError, match=option):
        pack(corpus, out, **{option: -1})


def test_shards_of_another_pack_under_an_index_are_refused(tmp_path):
    rows = [{"id": f"u{n}", "wav": np.full(800, n / 64), "sample_rate": 8000} for n in range(12)]
    pack(Corpus.from_rows(rows), tmp_path / "old", audio_format="wav")
    # Only two in the middle change places, and every size stays.
    rows[5], rows[6] = rows[6], rows[5]
    pack(Corpus.from_rows(rows), tmp_path / "new", audio_format="wav")
    (tmp_path / "new/shard-000000.tar").replace(tmp_path / "old/shard-000000.tar")
    with pytest.raises(CorpusError, match="shard-000000.tar does not belong.*'u5'"):
        Corpus.read(tmp_path / "old")
