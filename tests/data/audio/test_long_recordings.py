"""A segment costs what it holds, and a pass over a corpus reads each recording once."""

import os

import numpy as np
import pytest
import soundfile

from lengthwise import Corpus, SpeechDataModule
from lengthwise.cli import main
from lengthwise.data import pack
from lengthwise.data.audio import AudioError, AudioReader, Source, blobs, probe, spooling
from lengthwise.data.shards import packing
from tests.data.audio.server import serving
from tests.data.audio.synthetic import by_ffmpeg, copied, encoded, piped_flac, through_ffmpeg, voice

read = AudioReader(None).read
RATE = 16000
SAMPLES = voice(20 * RATE + 77)
# Where AAC stands noise in for a band, a decoder draws it afresh after each seek.
NO_NOISE = {"aac_pns": "0", "aac_coder": "fast"}


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path):
    monkeypatch.setattr(blobs, "LONG_BYTES", 1 << 14)
    monkeypatch.setattr(spooling, "_process", spooling._Process())
    monkeypatch.setenv("LENGTHWISE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def bytes_read(monkeypatch):
    """The sizes of the reads from local files that do not go through libsndfile."""
    sizes, original = [], blobs.FileBlob._fetch

    def fetch(self, offset, size):
        sizes.append(size)
        return original(self, offset, size)

    monkeypatch.setattr(blobs.FileBlob, "_fetch", fetch)
    return sizes


@pytest.fixture(scope="module")
def m4a():
    return through_ffmpeg(SAMPLES, RATE, "ipod", "aac", codec_options=NO_NOISE)


SEEKABLE = {
    "M4A": lambda m4a: m4a,
    "fragmented": lambda m4a: copied(m4a, "mp4", {"movflags": "empty_moov", "frag_size": "9000"}),
    "edited": lambda m4a: copied(m4a, "ipod", shift=-5000),
    "ADTS": lambda m4a: copied(m4a, "adts"),
    "stereo MP3": lambda m4a: encoded(voice(len(SAMPLES), channels=2), RATE, "MP3"),
}


@pytest.mark.parametrize("kind", SEEKABLE)
def test_a_segment_is_exact_and_reads_only_its_part(tmp_path, m4a, kind, bytes_read, monkeypatch):
    path = tmp_path / "long"
    path.write_bytes(SEEKABLE[kind](m4a))
    whole, truth = read(Source(str(path), channel=0)), by_ffmpeg(path)
    assert probe(Source(str(path))).frames == len(whole) > len(truth) - 1024
    read(Source(str(path), start=250_000, stop=250_001))
    for start in (0, 1, 1023, 100_000, 200_001, len(whole) - 3000):
        monkeypatch.setattr(spooling, "_process", spooling._Process())  # As in any other process.
        bytes_read.clear()
        part = read(Source(str(path), start=start, stop=start + 3000, channel=0))
        np.testing.assert_allclose(part, truth[start : start + 3000], atol=1e-5)
        assert start < 100_000 or sum(bytes_read) < path.stat().st_size / 6


def test_noise_bands_differ_after_a_seek_but_not_from_read_to_read(tmp_path):
    path = tmp_path / "long.m4a"
    path.write_bytes(through_ffmpeg(SAMPLES[:120_000], RATE, "ipod", "aac", bit_rate=32000))
    source = Source(str(path), start=90_000, stop=110_000)
    assert np.corrcoef(read(source), by_ffmpeg(path)[90_000:110_000])[0, 1] > 0.95
    np.testing.assert_array_equal(read(source), read(source))


def test_a_table_is_never_used_for_another_file_or_when_damaged(tmp_path, m4a):
    path = tmp_path / "long.m4a"
    source = Source(str(path), start=200_000, stop=201_000)
    for content in (m4a, copied(m4a, "ipod", shift=-5000)):
        path.write_bytes(content)
        os.utime(path, (0, 0))
        np.testing.assert_allclose(read(source), by_ffmpeg(path)[200_000:201_000], atol=1e-5)
    tables = list((tmp_path / "cache").rglob("*.npy"))
    for table in tables:
        table.write_bytes(table.read_bytes()[:500])
    assert len(tables) == 2
    np.testing.assert_allclose(read(source), by_ffmpeg(path)[200_000:201_000], atol=1e-5)
    path.write_bytes(m4a[:-5000])
    with pytest.raises(AudioError, match="truncated"):
        read(source)


def test_without_a_cache_folder_a_process_scans_once(tmp_path, m4a, bytes_read, monkeypatch):
    (path := tmp_path / "long.m4a").write_bytes(m4a)
    monkeypatch.setenv("LENGTHWISE_CACHE", str(path))
    for start in range(0, 300_000, 60_000):
        read(Source(str(path), start=start, stop=start + 100))
    assert sum(bytes_read) < 2 * len(m4a)


def test_a_remote_recording_is_fetched_whole_only_once(tmp_path, m4a, monkeypatch):
    monkeypatch.setattr(blobs, "_REMOTE_BLOCK", 4096)
    (tmp_path / "long.m4a").write_bytes(m4a)
    with serving(tmp_path) as server:
        read(Source(f"{server.url}/long.m4a", stop=100))
        server.served.clear()
        part = read(Source(f"{server.url}/long.m4a", start=200_000, stop=201_000))
    assert sum(size for _, size in server.served) < len(m4a) / 4
    np.testing.assert_allclose(part, by_ffmpeg(tmp_path / "long.m4a")[200_000:201_000], atol=1e-5)


@pytest.mark.parametrize("shift", [24, 312, 100_001])
def test_copied_opus_starts_where_ffmpeg_and_its_own_segments_have_it(tmp_path, shift):
    pytest.importorskip("av", minversion="18")  # PyAV 14 writes a new header where it should copy.
    path = tmp_path / "copied.opus"
    path.write_bytes(copied(encoded(SAMPLES[:150_000], 48000, "OGG", "OPUS"), "ogg", shift=shift))
    whole = read(Source(str(path)))
    np.testing.assert_allclose(whole[:149_000], by_ffmpeg(path)[:149_000], atol=5e-3)
    for start in (10, 140_000):
        part = read(Source(str(path), start=start, stop=start + 500))
        np.testing.assert_allclose(part, whole[start : start + 500], atol=2e-3)


UNSEEKABLE = {
    "Matroska": lambda m4a: copied(m4a, "matroska"),
    "piped FLAC": lambda m4a: piped_flac(SAMPLES, RATE),
    "GSM": lambda m4a: encoded(SAMPLES, RATE, "WAV", "GSM610"),
}


@pytest.mark.parametrize("kind", UNSEEKABLE)
def test_what_cannot_seek_is_decoded_once(tmp_path, m4a, kind, bytes_read):
    path = tmp_path / "長い"  # libsndfile does not open this name itself, so its reads are seen.
    path.write_bytes(UNSEEKABLE[kind](m4a))
    whole = read(Source(str(path)))
    read(Source(str(path), stop=5))
    bytes_read.clear()
    for start in (300_000, 7, 150_001):
        part = read(Source(str(path), start=start, stop=start + 900))
        np.testing.assert_array_equal(part, whole[start : start + 900])
    assert sum(bytes_read) < path.stat().st_size / 6


@pytest.fixture
def pipes(tmp_path):
    """Five recordings whose segments alternate, and a function that counts the commands run."""
    folder, lines = tmp_path / "data", []
    folder.mkdir()
    for number in range(5):
        soundfile.write(folder / f"{number}.wav", SAMPLES[number:][: 2 * RATE], RATE)
        lines.append(f"r{number} echo >> ../runs.txt; cat {number}.wav |\n")
    (folder / "wav.scp").write_text("".join(lines))
    spans = [(n % 5, n // 5 / 10) for n in range(100)]
    (folder / "segments").write_text(
        "".join(f"u{n:02d} r{r} {at:.1f} {at + 0.1:.1f}\n" for n, (r, at) in enumerate(spans))
    )
    (tmp_path / "runs.txt").touch()
    corpus = Corpus.read(folder, allow_commands=True)
    return corpus, lambda: len((tmp_path / "runs.txt").read_text())


def assert_right(corpus, **options):
    for batch in SpeechDataModule(corpus, batch_size=9, **options).train_dataloader():
        for name, samples in zip(batch.id, batch.wav.unpad(), strict=True):
            start = int(name[1:]) % 5 + int(name[1:]) // 5 * 1600
            np.testing.assert_array_equal(samples * 32768, SAMPLES[start : start + 1600])


def test_an_epoch_runs_each_pipe_once_until_its_file_changes(pipes, tmp_path):
    corpus, runs = pipes
    assert_right(corpus)
    assert runs() == 5
    soundfile.write(tmp_path / "data" / "0.wav", np.zeros(3 * RATE, np.int16), RATE)
    assert not read(corpus.sources([0])[0]).any()


def test_more_pipes_than_can_be_kept_are_pointed_to_the_cache(pipes, monkeypatch):
    monkeypatch.setattr(spooling, "_SPOOLED_BYTES", 0)
    with pytest.warns(UserWarning, match="Set cache_audio"):
        assert_right(pipes[0])


@pytest.mark.parametrize("job", ["cache_audio", "pack", "inspect"])
def test_a_whole_pass_runs_each_pipe_once_though_few_can_be_kept(pipes, tmp_path, job, monkeypatch):
    corpus, runs = pipes
    monkeypatch.setattr(spooling, "_SPOOLED_FILES", 4)
    for module in ("audio.cache", "shards.packing", "inspection.checking"):
        monkeypatch.setattr(f"lengthwise.data.{module}.THREADS", 2)
    if job == "cache_audio":
        assert_right(corpus, cache_audio=tmp_path / "decoded")
    elif job == "pack":
        pack(corpus, tmp_path / "shards", shard_seconds=1.5)
        assert_right(tmp_path / "shards")
    else:
        assert main(["inspect", str(tmp_path / "data"), "--allow-commands", "--check"]) == 0
    assert runs() == 5


def test_a_pack_of_pipes_that_was_dealt_at_random_still_counts_as_finished(
    pipes, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(packing, "needs_whole_recording", lambda source: False)
        pack(pipes[0], tmp_path / "shards", shard_seconds=4)
    assert pack(pipes[0], tmp_path / "shards", shard_seconds=4).written == 0
