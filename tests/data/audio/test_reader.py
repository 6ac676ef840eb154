import gzip
import io
import os
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr

from lengthwise.data.audio import (
    AudioError,
    AudioReader,
    ChangedAudioError,
    Crop,
    Source,
    blobs,
    checks,
    probe,
    reader,
    segment_frames,
)
from lengthwise.data.io.stamps import file_stamp
from lengthwise.errors import ConfigError
from tests.data.audio.synthetic import encoded, voice

SAMPLES = voice(24000)
FLOATS = (SAMPLES / 32768).astype(np.float32)
read = AudioReader(8000).read


@pytest.fixture
def wav(tmp_path):
    soundfile.write(tmp_path / "a.wav", SAMPLES, 8000)
    return str(tmp_path / "a.wav")


def test_importing_audio_leaves_torch_alone():
    code = "import sys, lengthwise.data.audio; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_seconds_round_to_the_nearest_sample(wav):
    source = Source(wav, start=16002 / 8000, stop=2.5, in_seconds=True)
    assert int(source.start * 8000) == 16001
    assert segment_frames(source, probe(source)) == (16002, 20000)
    np.testing.assert_array_equal(read(source), FLOATS[16002:20000])


def test_an_end_just_past_the_file_is_clipped(wav):
    assert len(read(Source(wav, start=2, stop=3.02, in_seconds=True))) == 8000


@pytest.mark.parametrize(
    ("start", "stop"), [(0, 3.2), (3, 3.01), (2, 1), (-1, 1), (4, None), (0, np.nan), (np.inf, 1)]
)
def test_a_segment_outside_the_file_is_refused(wav, start, stop):
    with pytest.raises(AudioError, match=r"a.wav lasts 3.000 s.*no segment"):
        read(Source(wav, start=start, stop=stop, in_seconds=True))


def test_channels_are_chosen_or_mixed():
    samples = voice(500, channels=3)
    source = Source("x", data=encoded(samples, 8000, "WAV"))
    np.testing.assert_allclose(read(source), samples.mean(1) / 32768, atol=1e-7)
    np.testing.assert_array_equal(read(source._replace(channel=2)), samples[:, 2] / 32768)
    for channel in (3, -1):
        with pytest.raises(AudioError, match=f"no channel {channel}"):
            read(source._replace(channel=channel))


@pytest.mark.parametrize("rate", [8000, 16000, 16001, 22050, 44100])
def test_a_crop_is_that_part_of_the_resampled_whole(rate):
    source = Source("x", data=encoded(voice(50000), rate, "FLAC"), start=101, stop=49000)
    at_16k = AudioReader(16000)
    whole = at_16k.read(source)
    segment = (voice(50000)[101:49000] / 32768).astype(np.float32)
    np.testing.assert_array_equal(
        whole, soxr.resample(segment, rate, 16000) if rate != 16000 else segment
    )
    for position in (0, 0.003, 0.37, 0.99, 1 - 1e-12):
        crop = Crop(4000, position)
        start = crop.offset(len(whole))
        np.testing.assert_allclose(at_16k.read(source, crop), whole[start:][:4000], atol=2e-5)
    assert start == len(whole) - 4000
    np.testing.assert_array_equal(at_16k.read(source, Crop(10**6, 0.5)), whole)


def test_a_crop_reads_only_its_part(wav, monkeypatch):
    sizes, fetch = [], blobs.FileBlob._fetch
    monkeypatch.setattr(
        blobs.FileBlob, "_fetch", lambda *call: sizes.append(call[2]) or fetch(*call)
    )
    read(Source(wav), Crop(1000, 0.9))
    assert 2000 <= sum(sizes) < 3000


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("longest", [900, 70000])
def test_a_batch_equals_each_source_alone(tmp_path, threads, longest):
    sources = []
    for number, (suffix, rate) in enumerate([("flac", 8000), ("wav", 8000), ("wav", 11025)] * 3):
        path, count = str(tmp_path / f"{number}.{suffix}"), longest - 77 * number
        soundfile.write(path, voice(count, number), rate)
        sources.append(Source(path, count / rate))
    sources[4] = Source(str(tmp_path / "absent.wav"), 1.0)
    clone = pickle.loads(pickle.dumps(AudioReader(8000, threads=threads)))
    batch = clone.read_batch(
        sources, allocate=lambda rows, count: np.full((rows, count + 5), np.nan, np.float32)
    )
    assert list(batch.failures) == [4]
    assert "absent.wav does not exist" in str(pickle.loads(pickle.dumps(batch.failures[4])))
    assert batch.samples.shape == (8, longest + 5)
    for row, count, source in zip(*batch[:2], sources[:4] + sources[5:], strict=True):
        alone, rate = soundfile.read(source.path, dtype="float32")
        alone = alone if rate == 8000 else soxr.resample(alone, rate, 8000)
        np.testing.assert_array_equal(row[:count], alone)
        assert not row[count:].any()


def test_a_late_failure_leaves_the_batch_and_no_file_stays_open(tmp_path):
    content = encoded(SAMPLES, 8000, "FLAC")
    (tmp_path / "cut.flac").write_bytes(content[:-900])
    (tmp_path / "good.flac").write_bytes(content)
    sources = [Source(str(tmp_path / "good.flac"), stop=100 + n) for n in range(200)]
    sources[1] = sources[150] = Source(str(tmp_path / "cut.flac"))
    before, most = len(os.listdir("/dev/fd")), []

    def allocate(rows, width):
        most.append(len(os.listdir("/dev/fd")))
        return np.full((rows, width), np.nan, np.float32)

    batch = AudioReader(8000).read_batch(sources, allocate=allocate)
    assert list(batch.failures) == [1, 150] and batch.samples.shape == (198, 299)
    for row, count in zip(*batch[:2], strict=True):
        np.testing.assert_array_equal(row, np.pad(FLOATS[:count], (0, 299 - count)))
    assert max(most) <= before + 128 and len(os.listdir("/dev/fd")) <= before


def test_a_batch_of_failures_is_empty(tmp_path):
    batch = AudioReader(8000).read_batch([Source(str(tmp_path)), Source("a\0.wav", 1.0)])
    assert batch.samples.shape == (0, 0)
    assert "is a folder" in str(batch.failures[0]) and "NUL" in str(batch.failures[1])


def test_a_named_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.wav")
    with pytest.raises(AudioError, match="not a file"):
        read(Source(str(tmp_path / "pipe.wav"), 1.0))


@pytest.mark.parametrize("extra", [b"", b"LIST\4\0\0\0INFO"])
def test_plain_wav_needs_no_decoder(tmp_path, monkeypatch, extra):
    monkeypatch.setattr(reader, "Clip", None)
    sources, archive = [], b""
    for count in (777, 803, 500):
        content = encoded(SAMPLES[:count], 8000, "WAV")
        content = content[:36] + extra + content[36:] + extra
        (tmp_path / f"{count}.wav").write_bytes(content)
        member = {"byte_offset": len(archive), "byte_size": len(content)}
        sources.append(Source(str(tmp_path / f"{count}.wav"), round(count / 8000, 2)))
        sources.append(Source(str(tmp_path / "all.tar"), count / 8000, **member))
        archive += content
    (tmp_path / "all.tar").write_bytes(archive)
    batch = AudioReader(8000).read_batch(sources, None, lambda n, t: np.ones((n, t + 1), "f4"))
    assert batch.counts.tolist() == [777, 777, 803, 803, 500, 500]
    for row, count in zip(*batch[:2], strict=True):
        np.testing.assert_array_equal(row, np.pad(FLOATS[:count], (0, 804 - count)))


def test_the_direct_path_agrees_with_the_decoder_on_damaged_files(tmp_path, wav):
    original, path = encoded(SAMPLES[:4000], 8000, "WAV"), tmp_path / "b.wav"
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(400):
        content = bytearray(original[: rng.choice([len(original), rng.integers(len(original))])])
        if content:
            content[rng.integers(min(44, len(content)))] = rng.integers(256)
        path.write_bytes(content)
        direct = AudioReader(8000).read_batch([Source(wav, 3.0), Source(str(path), 0.5)])
        general = AudioReader(8000).read_batch([Source(wav), Source("x", 0.5, data=bytes(content))])
        np.testing.assert_array_equal(direct.samples, general.samples)
        outcomes.add(len(direct.failures))
    assert outcomes == {0, 1}


def test_a_duration_far_from_the_audio_is_refused_unless_a_stop_outranks_it(wav):
    assert len(read(Source(wav, 2.9))) == 24000
    assert len(read(Source(wav, 30.0, stop=8000))) == 8000
    for stated in (1.0, 30.0):
        with pytest.raises(AudioError, match=f"lasts 3.000 s.*given as {stated}"):
            read(Source(wav, stated), Crop(100, 0.5) if stated > 1 else None)


def test_a_changed_file_is_noticed_but_a_touched_one_is_fine(wav):
    source = Source(wav, 3.0, probe(Source(wav)).stamp)
    assert source.stamp == file_stamp(wav) != 0
    os.utime(wav, (1, 1))
    assert len(read(source)) == 24000
    soundfile.write(wav, SAMPLES[:-50], 8000)
    with pytest.raises(ChangedAudioError, match="has changed"):
        read(source)


def test_samples_in_memory_are_scaled_and_left_untouched():
    for samples in (SAMPLES, SAMPLES.astype(np.int32) << 16, FLOATS.astype(np.float64), FLOATS):
        decoded = read(Source("", data=samples))
        np.testing.assert_array_equal(decoded, FLOATS)
        assert not np.shares_memory(decoded, samples)
    assert len(read(Source("", data=FLOATS, rate=16000))) == 12000
    for samples, cause in [(FLOATS[None], "Transpose"), (np.arange(9), "int64")]:
        with pytest.raises(AudioError, match=cause):
            read(Source("", data=samples))


@pytest.mark.parametrize("name", ["all.tar", "all.tar.gz"])
def test_members_of_an_archive_are_read_in_any_order(tmp_path, name):
    members = [encoded(SAMPLES, 8000, "FLAC"), encoded(SAMPLES[:99], 8000, "WAV")]
    content = b"header" + b"".join(members)
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    first = Source(str(tmp_path / name), byte_offset=6, byte_size=len(members[0]))
    second = first._replace(byte_offset=6 + len(members[0]), byte_size=len(members[1]))
    np.testing.assert_array_equal(read(second), FLOATS[:99])
    np.testing.assert_array_equal(read(first._replace(start=9000)), FLOATS[9000:])
    with pytest.raises(AudioError, match="truncated"):
        read(second._replace(byte_size=len(members[1]) + 1))


def test_parquet_cells_are_found_across_row_groups(tmp_path):
    files = [encoded(SAMPLES[: 100 + row], 8000, "WAV") for row in range(7)] + [None]
    table = pa.table({"plain": files, "audio": [{"path": "x", "bytes": f} for f in files]})
    path = str(tmp_path / "a.parquet")
    pq.write_table(table, path, row_group_size=3)
    for column in ("plain", "audio"):
        assert [len(read(Source(path, cell=(column, row)))) for row in (6, 0, 3)] == [106, 100, 103]
        for row, cause in [(7, "no embedded audio"), (8, "has 8 rows")]:
            with pytest.raises(AudioError, match=f"row {row}.*{cause}"):
                read(Source(path, cell=(column, row)))
    with pytest.raises(AudioError):
        read(Source(path, cell=("absent", 0)))


def test_a_command_is_trusted_by_its_exit_status(wav, tmp_path):
    def run(command):
        return read(Source(command, is_command=True, cwd=str(tmp_path)))

    np.testing.assert_array_equal(run("cat a.wav"), FLOATS)
    with pytest.raises(AudioError, match=r"status 3 \(no licence\)"):
        run("cat a.wav; echo no licence >&2; exit 3")
    with pytest.raises(AudioError, match="truncated"):
        run("head -c 2044 a.wav")


def test_sizes_past_the_limits_are_refused(wav, monkeypatch):
    monkeypatch.setattr(blobs, "MAX_BYTES", 1 << 21)
    with pytest.raises(AudioError, match="allowed for one utterance"):
        read(Source("yes", is_command=True))
    monkeypatch.setattr(checks, "MAX_SECONDS", 2)
    with pytest.raises(AudioError, match="List segments"):
        read(Source(wav))
    assert len(read(Source(wav, stop=8000))) == 8000


def test_a_header_that_claims_days_is_refused_before_decoding():
    content = bytearray(encoded(SAMPLES, 8000, "FLAC"))
    content[22:26] = b"\xff" * 4
    assert soundfile.info(io.BytesIO(content)).duration > 86400
    with pytest.raises(AudioError, match="one utterance may last 6"):
        read(Source("x", data=bytes(content)))


def test_kilohertz_are_not_taken_for_hertz():
    with pytest.raises(ConfigError, match="hertz"):
        AudioReader(16)
