import errno
import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from lengthwise.data.audio import (
    AudioError,
    AudioReader,
    ChangedAudioError,
    Crop,
    DecodedCache,
    Source,
    cache,
    cache_index,
    reader,
)
from lengthwise.data.io.stamps import file_stamp
from lengthwise.errors import CorpusError
from tests.data.audio.server import serving
from tests.data.audio.synthetic import voice

plain = AudioReader(8000)


@pytest.fixture
def sources(tmp_path):
    for number in range(10):
        soundfile.write(tmp_path / f"{number}.flac", voice(4000 + number, number), 8000)
    return [Source(str(tmp_path / f"{number}.flac")) for number in range(10)]


@pytest.fixture
def store(tmp_path):
    return DecodedCache(tmp_path / "cache", 8000)


def assert_reads_right(store, sources):
    cached = AudioReader(8000, cache=DecodedCache(store.folder.parent, 8000))
    np.testing.assert_array_equal(
        cached.read_batch(sources).samples, plain.read_batch(sources).samples
    )


def test_cached_audio_is_exact_and_needs_no_decoder(store, sources, monkeypatch):
    sources += [sources[0]._replace(start=5, stop=900), sources[0]._replace(start=5, stop=901)]
    crops = [Crop(1000, 0.3), None] * 6
    expected = plain.read_batch(sources, crops)
    assert store.build(iter(sources)) == 12
    assert store.build(sources) == 0
    monkeypatch.setattr(reader, "Clip", None)
    cached = AudioReader(8000, cache=store)
    np.testing.assert_array_equal(cached.read_batch(sources, crops).samples, expected.samples)
    assert len(pickle.dumps(cached)) < 1000


@pytest.mark.parametrize("peak", [0, 1e-4, 3.0])
def test_resampled_audio_keeps_sixteen_bits_of_its_peak(tmp_path, store, peak):
    samples = voice(9000) / np.abs(voice(9000)).max() * peak
    soundfile.write(tmp_path / "a.wav", samples, 11025, "FLOAT")
    source = Source(str(tmp_path / "a.wav"))
    assert store.build([source]) == 1
    cached = AudioReader(8000, cache=store).read(source)
    np.testing.assert_allclose(cached, plain.read(source), rtol=0, atol=peak * 2e-5)


def test_opus_that_the_first_release_cached_is_decoded_again(tmp_path, store, sources, monkeypatch):
    soundfile.write(tmp_path / "a.opus", voice(9000), 8000, "OPUS", format="OGG")
    sources.append(Source(str(tmp_path / "a.opus")))
    with monkeypatch.context() as before:
        before.setattr("lengthwise.data.audio.file_states._OGG", ())
        assert store.build(sources) == 11
    assert [store.build(sources) for _ in range(2)] == [1, 0]


def test_a_changed_file_is_never_served_stale(store, sources):
    store.build(sources)
    soundfile.write(sources[3].path, voice(4003, 99), 8000)
    os.utime(sources[3].path, (5, 5))
    assert_reads_right(store, sources)
    assert store.build(sources) == 1
    assert_reads_right(store, sources)
    os.remove(sources[3].path)
    with pytest.raises(AudioError, match="does not exist"):
        AudioReader(8000, cache=store).read(sources[3])


def test_changed_inputs_of_commands_and_changed_urls_are_noticed(tmp_path, store, sources):
    with serving(tmp_path) as server:
        indirect = [Source("cat 0.flac", is_command=True, cwd=str(tmp_path))]
        indirect.append(Source(f"{server.url}/0.flac"))
        assert (store.build(indirect), store.build(indirect)) == (2, 0)
        shutil.copy(sources[1].path, sources[0].path)
        assert store.build(indirect) == 2
        assert_reads_right(store, indirect)


def test_the_cache_hides_no_bad_input(store, sources):
    Path(sources[0].path).write_bytes(b"text")
    assert store.build(sources) == 9
    sources[1] = sources[1]._replace(duration=9.0)
    sources[2] = sources[2]._replace(duration=0.49, stamp=file_stamp(sources[2].path) + 1)
    failures = AudioReader(8000, cache=store).read_batch(sources).failures
    assert list(failures) == [0, 1, 2] and isinstance(failures[2], ChangedAudioError)


def test_a_killed_build_goes_on_from_its_last_save(tmp_path, store, sources):
    script = f"""
import os, signal
from lengthwise.data.audio import DecodedCache, Source, cache
cache._SOURCES_AT_ONCE, cache._SAVE_EVERY_SECONDS = 3, -1
def sources():
    for number in range(10):
        if number == 3:
            cache._Writer._save = lambda self: None
        if number == 7:
            os.kill(os.getpid(), signal.SIGKILL)
        yield Source({str(tmp_path)!r} + f"/{{number}}.flac")
DecodedCache({str(store.folder.parent)!r}, 8000).build(sources())
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    assert_reads_right(store, sources)
    assert store.build(sources) == 7
    assert_reads_right(store, sources)
    assert (store.folder / "samples.int16").stat().st_size == 2 * sum(range(4000, 4010))


def test_racing_processes_decode_everything_once(tmp_path, store, sources):
    script = f"""
import sys
from lengthwise.data.audio import DecodedCache, Source
print(flush=True), sys.stdin.read()
sources = [Source({str(tmp_path)!r} + f"/{{number}}.flac") for number in range(10)]
print(DecodedCache({str(store.folder.parent)!r}, 8000).build(sources))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(2)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    assert sorted(int(racer.stdout.read()) for racer in racers) == [0, 10]
    assert [racer.wait() for racer in racers] == [0, 0]
    assert_reads_right(store, sources)


def test_a_full_disk_keeps_what_fitted_and_warns(store, sources, monkeypatch, caplog):
    usage = shutil.disk_usage("/")
    free = iter([usage._replace(free=1 << 40)] * 4 + [usage._replace(free=1000)])
    with monkeypatch.context() as patch:
        patch.setattr(cache.shutil, "disk_usage", lambda path: next(free))
        assert store.build(sources) == 4
    assert "incomplete" in caplog.text
    assert_reads_right(store, sources)
    assert store.build(sources) == 6


def test_a_write_that_fails_half_way_loses_only_its_own_entry(store, sources):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    script = f"""
import resource
from lengthwise.data.audio import DecodedCache, Source
sources = [Source(*each) for each in {[each[:3] for each in sources]}]
resource.setrlimit(resource.RLIMIT_FSIZE, (20000, {limits[1]}))
print(DecodedCache({str(store.folder.parent)!r}, 8000).build(sources))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert int(done.stdout) == 2 and b"incomplete" in done.stderr
    assert store.build(sources) == 8
    assert_reads_right(store, sources)


def test_an_index_that_cannot_be_written_leaves_the_old_one(store, sources, monkeypatch, caplog):
    def fail(file, array):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    store.build(sources[:5])
    with monkeypatch.context() as patch:
        patch.setattr(cache_index.np, "save", fail)
        assert store.build(sources) == 0
    assert "No space left" in caplog.text
    assert store.build(sources) == 5
    assert_reads_right(store, sources)


@pytest.mark.parametrize("name", ["index.npy", "samples.int16"])
@pytest.mark.parametrize("size", [0, 20, 300])
def test_a_truncated_cache_is_built_again(store, sources, name, size):
    store.build(sources)
    os.truncate(store.folder / name, size)
    assert_reads_right(store, sources)
    assert store.build(sources) == 10


def test_a_mutated_index_never_gives_other_samples(store, sources):
    store.build(sources)
    original, rng = (store.folder / "index.npy").read_bytes(), np.random.default_rng(0)
    for _ in range(100):
        content = bytearray(original)
        content[rng.integers(len(content))] = rng.integers(256)
        (store.folder / "index.npy").write_bytes(content)
        assert_reads_right(store, sources[:4])


def test_a_newer_version_is_refused(store, sources):
    store.build(sources)
    (store.folder / "cache.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(CorpusError, match="version 2.*Upgrade"):
        store.build(sources)


def test_version_one_still_opens(monkeypatch):
    monkeypatch.setattr(cache_index, "states_of", lambda sources: [7] * len(sources))
    frozen = DecodedCache(Path(__file__).parent / "cache_v1", 8000)
    samples = AudioReader(8000, cache=frozen).read(Source("/corpus/ramp.wav", start=2, stop=10))
    assert (samples * 32768).tolist() == list(range(2, 10))
