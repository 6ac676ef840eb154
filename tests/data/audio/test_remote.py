import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lengthwise.data.audio import AudioError, AudioReader, Crop, Source, probe
from lengthwise.data.io import remote, retries
from tests.data.audio.server import serving, unreliable
from tests.data.audio.synthetic import encoded, voice

SAMPLES = voice(900000)
reader = AudioReader(8000)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0)


@pytest.fixture
def archive(tmp_path):
    """Makes the sources of 30 files that lie one after another, given the folder's URL."""
    files = [encoded(SAMPLES[: 500 + number], 8000, "WAV") for number in range(30)]
    (tmp_path / "all.tar").write_bytes(b"".join(files))
    offsets = np.cumsum([0, *map(len, files)]).tolist()
    return lambda url: [
        Source(f"{url}/all.tar", byte_offset=offset, byte_size=len(file))
        for offset, file in zip(offsets, files, strict=False)
    ]


@pytest.mark.parametrize("fault", [None, "no ranges"])
def test_neighbours_in_an_archive_take_one_request(tmp_path, archive, fault):
    with serving(tmp_path, lambda path, count: fault) as server:
        batch = reader.read_batch(archive(server.url)[25:3:-2])
    assert batch.counts.tolist() == list(range(525, 503, -2))
    np.testing.assert_array_equal(batch.samples[0] * 32768, SAMPLES[:525])
    assert len(server.served) == 1


@pytest.mark.parametrize("fault", ["hang up", "cut", 503, 429])
def test_transient_faults_are_retried(tmp_path, archive, fault):
    with serving(tmp_path, lambda path, count: fault if count <= 4 else None) as server:
        assert len(reader.read(archive(server.url)[7])) == 507


def test_a_stalled_server_is_asked_again(tmp_path, archive, monkeypatch):
    monkeypatch.setattr(remote, "STALL_SECONDS", 0.3)
    with serving(tmp_path, lambda path, count: "stall" if count == 1 else None) as server:
        assert len(reader.read(archive(server.url)[7])) == 507


@pytest.mark.parametrize(
    ("status", "requests", "cause"),
    [(404, 1, "does not exist"), (403, 1, "403")],
)
def test_lasting_faults_fail_each_source_by_name(tmp_path, archive, status, requests, cause):
    with serving(tmp_path, lambda path, count: status) as server:
        failures = reader.read_batch(archive(server.url)[:3]).failures
    assert server.count == requests
    assert [cause in str(e) and "all.tar" in str(e) for e in failures.values()] == [True] * 3


def test_a_missing_file_is_not_waited_for():
    with pytest.raises(AudioError, match="does not exist"):
        reader.read(Source("memory://nowhere/a.wav"))


def test_a_truncated_archive_fails_only_what_is_lost(tmp_path, archive):
    (tmp_path / "all.tar").write_bytes((tmp_path / "all.tar").read_bytes()[:-100])
    with serving(tmp_path) as server:
        failures = reader.read_batch(archive(server.url)).failures
    assert list(failures) == [29] and "truncated" in str(failures[29])


@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_a_part_of_a_long_recording_is_fetched_alone(tmp_path, format):
    content = encoded(np.tile(SAMPLES, 4), 8000, format)
    (tmp_path / "long").write_bytes(content)
    with serving(tmp_path, unreliable()) as server:
        source = Source(f"{server.url}/long")
        assert probe(source).frames == 4 * len(SAMPLES)
        part = reader.read(source._replace(start=2400000, stop=2408000))
        crop = reader.read(source, Crop(100, 0.0))
        assert sum(size for _, size in server.served) < len(content) / 2
    np.testing.assert_array_equal(part * 32768, SAMPLES[600000:608000])
    np.testing.assert_array_equal(crop * 32768, SAMPLES[:100])


def test_an_outage_inside_a_decoder_is_not_blamed_on_the_file(tmp_path):
    (tmp_path / "long").write_bytes(encoded(SAMPLES, 8000, "FLAC"))
    with (
        serving(tmp_path, lambda path, count: 503 if count > 2 else None) as server,
        pytest.raises(retries.Outage, match="attempts failed"),
    ):
        reader.read(Source(f"{server.url}/long", stop=800000))


def test_parquet_and_gzip_are_read_through_an_unreliable_server(tmp_path):
    content = encoded(SAMPLES[:700], 8000, "WAV")
    pq.write_table(pa.table({"audio": [content]}), tmp_path / "a.parquet")
    (tmp_path / "a.wav.gz").write_bytes(gzip.compress(content))
    with serving(tmp_path, unreliable(1)) as server:
        sources = [Source(f"{server.url}/a.parquet", cell=("audio", 0))]
        batch = reader.read_batch([*sources, Source(f"{server.url}/a.wav.gz")])
    assert batch.counts.tolist() == [700, 700]
