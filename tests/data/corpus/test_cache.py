import os
import pickle
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import soundfile

from lengthwise.data import Corpus
from lengthwise.data.audio import AudioError, AudioReader
from lengthwise.data.corpus import building, index, scan, store, view
from lengthwise.data.corpus.part import Part
from lengthwise.errors import CorpusError
from tests.data.readers import samples
from tests.data.readers.samples import assert_is_the_sample, encoded, make, write


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LENGTHWISE_CACHE", str(folder))
    return folder / "corpora"


def counting(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args[0]) or original(*args))
    return calls


@pytest.fixture
def probed(monkeypatch):
    return counting(monkeypatch, scan, "probe")


@pytest.fixture
def parsed(monkeypatch):
    """Makes every corpus large enough to be indexed, and lists those that are parsed."""
    monkeypatch.setattr(index, "MIN_ROWS", 1)
    return counting(monkeypatch, building, "gather")


def lengthen(folder):
    write(folder / "wav/007.wav", encoded(samples.samples(16000)))


def test_only_new_and_changed_files_are_measured_again(tmp_path, probed):
    path = make("csv", tmp_path)
    listing = sorted(tmp_path.rglob("*"))
    Corpus.read(path)
    assert_is_the_sample(Corpus.read(path))
    assert len(probed) == 3 and sorted(tmp_path.rglob("*")) == listing
    lengthen(tmp_path)
    assert Corpus.read(write(path, "wav\nwav/007.wav\nwav/b-3.wav\n")).durations[0] == 2
    assert [Path(source.path).name for source in probed[3:]] == ["007.wav"]


def test_stated_durations_are_not_measured(tmp_path, probed):
    for layout in ("json lines", "kaldi", "lhotse"):
        Corpus.read(make(layout, tmp_path / layout))
    assert not probed


@pytest.mark.parametrize("layout", samples.LAYOUTS)
def test_a_second_start_maps_the_index(layout, tmp_path, parsed):
    path = make(layout, tmp_path)
    first, second = Corpus.read(path), Corpus.read(path)
    assert len(parsed) == 1 and first.fingerprint == second.fingerprint
    assert_is_the_sample(pickle.loads(pickle.dumps(second)))


def test_the_index_notices_each_kind_of_change(tmp_path, parsed):
    path = make("kaldi", tmp_path)
    before = pickle.dumps(Corpus.read(path))
    status = (path / "text").stat()
    write(path / "text", (path / "text").read_bytes().replace(b"null", b"zero"))
    os.utime(path / "text", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert next(Corpus.read(path).values("text")) == "zero"
    write(path / "utt2lang", "007 en\n")
    assert "language" in Corpus.read(path).columns
    assert Corpus.read(path, root="/else").sources([0])[0].path == "/else/long.wav"
    # The workers of a job that started earlier still find the table that it had.
    assert_is_the_sample(pickle.loads(before))

    for count, pattern in enumerate([tmp_path / "wav", tmp_path / "wav/*.wav"], 3):
        assert len(Corpus.read(pattern)) == count
        write(tmp_path / f"wav/new{count}.wav", encoded(samples.samples(80)))
        assert len(Corpus.read(pattern)) == count + 1


def test_changed_audio_is_noticed_when_it_is_read(tmp_path, parsed, probed):
    path = make("folder", tmp_path)
    Corpus.read(path)
    lengthen(tmp_path)
    rows = Corpus.read(path).take([0])
    with pytest.raises(AudioError) as caught:
        AudioReader(8000).read(rows.sources["wav"][0])
    assert "utterance '007'" in str(rows.explain(0, caught.value))
    assert Corpus.read(path).durations[0] == 2 and len(probed) == 4


def test_a_new_rate_under_a_segment_in_samples_is_noticed(tmp_path, parsed):
    write(tmp_path / "a.json", '{"a": {"wav": {"file": "a.wav", "start": 0, "stop": 800}}}')
    soundfile.write(tmp_path / "a.wav", [0.0] * 1600, 16000)
    Corpus.read(tmp_path / "a.json")
    soundfile.write(tmp_path / "a.wav", [0.0] * 800, 8000)
    rows = Corpus.read(tmp_path / "a.json").take([0])
    with pytest.raises(AudioError, match="has changed since") as caught:
        AudioReader(8000).read(rows.sources["wav"][0])
    rows.explain(0, caught.value)
    assert Corpus.read(tmp_path / "a.json").durations[0] == 0.1


def test_a_changed_command_output_is_noticed_when_it_is_read(tmp_path):
    samples.write_audio(tmp_path)
    write(tmp_path / "wav.scp", "a cat wav/007.wav |\n")
    rows = Corpus.read(tmp_path, allow_commands=True).take([0])
    lengthen(tmp_path)
    with pytest.raises(AudioError) as caught:
        AudioReader(8000).read(rows.sources["wav"][0])
    rows.explain(0, caught.value)
    assert Corpus.read(tmp_path, allow_commands=True).durations[0] == 2


def test_the_index_repeats_warnings_and_notices_a_repair(tmp_path, parsed):
    samples.write_audio(tmp_path, "")
    path = write(tmp_path / "a.csv", "wav,text\n007.wav,é\nlost.wav,x\n".encode("cp1252"))
    for skipped in (["lost"], ["lost"], []):
        if not skipped:
            write(tmp_path / "lost.wav", encoded(samples.samples(80)))
        with pytest.warns(UserWarning, match="Windows-1252"):
            corpus = Corpus.read(path, on_error="skip", max_skipped=0.5)
        assert [name for name, _ in corpus.skipped] == skipped
    assert len(parsed) == 2


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path, cache, parsed, monkeypatch):
    path = make("csv", tmp_path)
    Corpus.read(path)
    assert {file.suffix for file in cache.iterdir()} == {".json", ".arrow", ".scan"}
    for suffixes in ([".arrow", ".scan"], [".json"]):
        for file in (file for file in cache.iterdir() if file.suffix in suffixes):
            content = file.read_bytes()
            file.unlink()
            file.write_bytes(content[: len(content) // 2])
        assert_is_the_sample(Corpus.read(path))
    monkeypatch.setenv("LENGTHWISE_CACHE", str(path / "under a file"))
    assert_is_the_sample(pickle.loads(pickle.dumps(Corpus.read(path))))


def test_a_full_disk_leaves_nothing_behind(tmp_path, cache, parsed, monkeypatch, caplog):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert_is_the_sample(Corpus.read(make("csv", tmp_path)))
    assert not list(cache.iterdir()) and "No space left" in caplog.text


def test_processes_that_race_agree(tmp_path, cache):
    samples.write_audio(tmp_path, "")
    rows = "".join(f"u{n},007.wav,{n % 999},4000\n" for n in range(index.MIN_ROWS))
    path = write(tmp_path / "a.csv", "id,wav,start,stop\n" + rows)
    script = (
        "from lengthwise import Corpus; print('ready', flush=True); input()\n"
        f"corpus = Corpus.read({str(path)!r}); print(corpus.fingerprint, *corpus.take([9999]).ids)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    racers = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(3)]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 3
    for racer in racers:
        print(file=racer.stdin, flush=True)
    answers = {racer.communicate(timeout=120)[0] for racer in racers}
    assert answers == {f"{Corpus.read(path).fingerprint} u9999\n"}
    assert sorted(file.suffix for file in cache.iterdir()) == [".arrow", ".json", ".scan"]


def test_a_large_corpus_is_small_mapped_and_cheap_to_hand_over(tmp_path, monkeypatch):
    names = (f"{n // 400}-{n // 40}-{n % 40:04}" for n in range(20_000))
    rows = (f"{n},2.5,/a/long/way/down/to/{n[:-5]}/{n}.flac,{n.split('-')[0]},\n" for n in names)
    path = write(tmp_path / "a.csv", "ID,duration,wav,spk_id,wrd\n" + "".join(rows))
    before = pa.total_allocated_bytes()
    corpus = Corpus.read(path)
    assert corpus.nbytes < 100 * len(corpus)
    assert pa.total_allocated_bytes() - before < corpus.nbytes / 10
    monkeypatch.setattr(view, "_PICKLED_ROWS", 1000)
    train = corpus.split(0.1)[0]
    assert len(pickle.dumps(train)) < 1000
    assert pickle.loads(pickle.dumps(train)).take([17_999]).ids == train.take([17_999]).ids


def test_version_1_opens_and_a_newer_one_is_refused(tmp_path):
    part = Part.open(Path(__file__).with_name("index_v1.arrow"))
    rows = Corpus(view.View([part]), "frozen", {}).take([1])
    assert (rows.ids, rows.texts, rows.columns) == (["b"], ["zéro"], {"speaker": ["x"]})
    assert rows.sources["wav"][0][:6] == ("/corpus/long.wav", 1.5, 0, 2.0, 3.5, True)
    store.save(tmp_path / "new.arrow", part.batch, {"version": store.VERSION + 1})
    with pytest.raises(CorpusError, match="version 2.*Upgrade"):
        Part.open(tmp_path / "new.arrow")


def test_whatever_went_unused_for_a_month_is_removed_and_nothing_else(tmp_path, cache, parsed):
    used, unused = make("csv", tmp_path / "used"), make("csv", tmp_path / "unused")
    Corpus.read(used)
    kept = {*cache.iterdir(), write(cache / "notes.txt", "not ours")}
    Corpus.read(unused)
    stale = set(cache.iterdir()) - kept
    for path in cache.iterdir():
        os.utime(path, (0, 0))
    Corpus.read(used)
    Corpus.read(make("csv", tmp_path / "new"))
    assert len(stale) == 3 and set(cache.iterdir()) & (kept | stale) == kept
