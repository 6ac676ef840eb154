import io
import json
import struct
import sys

import av
import numpy as np
import pytest
import soundfile

from lengthwise.data.audio import AudioError, AudioReader, Source, probe
from lengthwise.data.audio.formats import suffix_of
from lengthwise.errors import MissingExtraError
from tests.data.audio.synthetic import by_ffmpeg, encoded, piped_flac, through_ffmpeg, voice

read = AudioReader(None).read
SAMPLES = voice(20000)
SNDFILE_KINDS = [
    *(("WAV", s) for s in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")),
    *(("WAV", s) for s in ("ALAW", "IMA_ADPCM", "MS_ADPCM", "GSM610", "G721_32")),
    *((f, "PCM_16") for f in ("WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC")),
    *[("WAVEX", "FLOAT"), ("FLAC", "PCM_24"), ("NIST", "ULAW")],
    *[("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", "MPEG_LAYER_III")],
]


def of(content, **options):
    return Source("sample", data=content, **options)


def headerless_mp3(samples=SAMPLES, rate=44100):
    """A loud start and then silence, so that the first frame's bitrate misleads."""
    samples = np.concatenate([samples, np.zeros(len(samples), np.int16)])
    content = encoded(samples, rate, "MP3", bitrate_mode="VARIABLE", compression_level=0.3)
    with av.open(io.BytesIO(content)) as file:
        return b"".join(bytes(packet) for packet in file.demux(audio=0))


def shortened_sphere(samples, coding="pcm"):
    """Shorten at its simplest: Rice-coded blocks of 250 samples, with no prediction."""

    def rice(value, bits):
        return "0" * (value >> bits) + "1" + format(value % (1 << bits), f"0{bits}b")

    # Little-endian 16-bit, one channel, the block size, no LPC, no running mean, no skipped bytes.
    stream = "".join(rice(8, 2) + rice(value, 8) for value in (5, 1, 250, 0, 0, 0))
    for block in samples.reshape(-1, 250).tolist():
        stream += rice(0, 2) + rice(11, 3)
        stream += "".join(rice(2 * value if value >= 0 else 2 * ~value + 1, 12) for value in block)
    stream += rice(4, 2)
    stream += "0" * (-len(stream) % 32)
    coding += ",embedded-shorten-v2.00"
    header = (
        f"NIST_1A\n   1024\nchannel_count -i 1\nsample_count -i {len(samples)}\n"
        "sample_rate -i 16000\nsample_n_bytes -i 2\nsample_byte_format -s2 01\n"
        f"sample_coding -s{len(coding)} {coding}\nend_head\n"
    )
    return (
        header.encode().ljust(1024) + b"ajkg\2" + int(stream, 2).to_bytes(len(stream) // 8, "big")
    )


def every_kind():
    kinds = {f"{f} {s}": encoded(SAMPLES, 16000, f, s) for f, s in SNDFILE_KINDS}
    fragmented = {"movflags": "frag_keyframe+empty_moov"}
    return kinds | {
        "big-endian": encoded(SAMPLES, 16000, "WAV", endian="BIG"),
        "headerless MP3": headerless_mp3(),
        "shortened SPHERE": shortened_sphere(SAMPLES),
        "piped FLAC": piped_flac(SAMPLES, 8000),
        "M4A": through_ffmpeg(SAMPLES, 16000, "ipod", "aac"),
        "fragmented M4A": through_ffmpeg(SAMPLES, 16000, "mp4", "aac", fragmented),
        "WebM": through_ffmpeg(SAMPLES, 48000, "webm", "libopus"),
    }


KINDS = every_kind()


@pytest.mark.parametrize(("format", "subtype"), SNDFILE_KINDS)
def test_each_encoding_decodes_as_soundfile_does(tmp_path, format, subtype):
    content = KINDS[f"{format} {subtype}"]
    path = tmp_path / "名前.raw"  # The name says nothing, and must not mislead.
    path.write_bytes(content)
    expected, rate = soundfile.read(io.BytesIO(content), dtype="float32")
    assert probe(Source(str(path)))[:3] == (rate, 1, len(expected))
    # soundfile seeks before it reads, after which mpg123 rounds differently.
    np.testing.assert_allclose(read(Source(str(path))), expected, atol=1e-6 * (format == "MP3"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_segment_is_that_part_of_the_whole(kind):
    whole = read(of(KINDS[kind]))
    rng = np.random.default_rng(0)
    for start in [1, len(whole) - 1, *rng.integers(len(whole), size=4)]:
        stop = int(rng.integers(start, len(whole))) + 1
        part = read(of(KINDS[kind], start=start, stop=stop))
        np.testing.assert_allclose(part, whole[start:stop], atol=1e-6)


@pytest.mark.parametrize(
    ("format", "subtype", "rate", "options"),
    [
        ("OGG", "VORBIS", 16000, {}),
        ("OGG", "OPUS", 16000, {}),
        ("MP3", None, 24000, {"bitrate_mode": "CONSTANT", "compression_level": 0.99}),
        ("MP3", None, 16000, {"bitrate_mode": "CONSTANT", "compression_level": 0.8}),
        ("MP3", None, 48000, {"bitrate_mode": "CONSTANT", "compression_level": 0.99}),
        ("MP3", None, 44100, {"bitrate_mode": "VARIABLE", "compression_level": 0.5}),
    ],
)
def test_seeking_far_into_lossy_audio_is_exact_and_quiet(capfd, format, subtype, rate, options):
    content = encoded(voice(250000), rate, format, subtype, **options)
    whole = read(of(content))
    for start in [*range(50001, 249000, 9973), 249500]:
        part = read(of(content, start=start, stop=start + 500))
        # Opus never quite regains its state; a shift by one sample would differ by 0.1.
        tolerance = 2e-3 if subtype == "OPUS" else 1e-6
        np.testing.assert_allclose(part, whole[start : start + 500], atol=tolerance)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
def test_an_mp3_with_no_length_header_is_read_to_its_end(rate):
    content = headerless_mp3(rate=rate)
    expected = by_ffmpeg(io.BytesIO(content))
    assert len(soundfile.read(io.BytesIO(content))[0]) < 0.9 * len(expected)
    id3 = b"ID3\3\0\0\0\0\1\0" + bytes(128)
    for tagged in (content, id3 + content + b"TAG".ljust(128), bytes(99) + content + bytes(7)):
        assert probe(of(tagged)).frames == len(expected)
        np.testing.assert_allclose(read(of(tagged)), expected, atol=1e-4)


def test_joined_mp3s_are_not_cut_to_the_first():
    assert len(read(of(2 * KINDS["MP3 MPEG_LAYER_III"]))) >= 2 * len(SAMPLES)


def test_joined_ogg_streams_are_refused():
    with pytest.raises(AudioError, match="several Ogg streams"):
        read(of(KINDS["OGG VORBIS"] + encoded(SAMPLES, 16000, "OGG")))


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_a_wav_written_to_a_pipe_is_read_to_its_end(size):
    content = bytearray(KINDS["WAV PCM_16"])
    struct.pack_into("<I", content, 4, min(size + 36, 0xFFFFFFFF))
    struct.pack_into("<I", content, 40, size)
    np.testing.assert_array_equal(read(of(bytes(content))) * 32768, SAMPLES)


def test_a_flac_written_to_a_pipe_is_read_to_its_end():
    assert probe(of(piped_flac(SAMPLES, 8000))).frames == len(SAMPLES)
    np.testing.assert_array_equal(read(of(piped_flac(SAMPLES, 8000))) * 32768, SAMPLES)


def test_a_flipped_bit_in_flac_is_refused():
    original, rng = KINDS["FLAC PCM_16"], np.random.default_rng(3)
    sources = [of(original), of(original + b"TAG".ljust(128))]
    for place in rng.integers(200, len(original), size=40):
        sources.append(of(original[:place] + bytes([original[place] ^ 4]) + original[place + 1 :]))
    assert list(AudioReader(None).read_batch(sources).failures) == list(range(2, 42))


def test_chunks_around_the_samples_are_not_audio():
    plain = KINDS["WAV PCM_16"]
    odd = b"LIST" + struct.pack("<I", 1001) + b"x" * 1001 + b"\0"
    content = plain[:36] + odd + plain[36:] + odd
    np.testing.assert_array_equal(read(of(content)) * 32768, SAMPLES)


def test_shortened_sphere_is_decoded_or_sent_to_sph2pipe():
    np.testing.assert_array_equal(read(of(KINDS["shortened SPHERE"])) * 32768, SAMPLES)
    with pytest.raises(AudioError, match="sph2pipe"):
        read(of(shortened_sphere(SAMPLES[:250], "ulaw")))


def test_m4a_keeps_its_length_and_timing():
    samples = read(of(KINDS["M4A"]))
    assert len(samples) == len(SAMPLES)
    assert np.corrcoef(samples, SAMPLES)[0, 1] > 0.98


def test_a_tag_that_is_not_utf_8_does_not_matter():
    assert b"Lavf" in KINDS["M4A"]  # the encoder's name
    assert np.array_equal(
        read(of(KINDS["M4A"].replace(b"Lavf", b"L\xe4vf"))), read(of(KINDS["M4A"]))
    )


def test_m4a_without_pyav_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MissingExtraError, match="'av' extra"):
        read(of(KINDS["M4A"]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_file_is_never_read_short(kind):
    content, whole = KINDS[kind], read(of(KINDS[kind]))
    rng = np.random.default_rng(1)
    passed = 0
    for size in [*range(0, 60, 7), *rng.integers(len(content), size=25), len(content) - 16]:
        try:
            passed += not np.array_equal(read(of(content[:size])), whole)
        except AudioError as error:
            assert str(error).startswith("sample ")
    # Without a stated length, a cut between two frames leaves a valid file.
    assert passed <= (kind in ("headerless MP3", "piped FLAC"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_mutated_file_gives_finite_samples_or_our_error(kind):
    rng, spans = np.random.default_rng(2), [{}, {"start": 9000, "stop": 12000}]
    whole, segment = (read(of(KINDS[kind], **span)) for span in spans)
    assert len(whole) >= len(SAMPLES) and len(segment) == 3000
    outcomes = set()
    for turn in range(40):
        content = bytearray(KINDS[kind])
        for place in rng.integers(rng.choice([16, 64, 200, len(content)]), size=rng.integers(1, 5)):
            content[place] = rng.choice([0, 0x7F, 0xFF, rng.integers(256)])
        try:
            samples = read(of(bytes(content), **spans[turn % 2]))
        except AudioError as error:
            assert str(error).startswith("sample ")
            outcomes.add("refused")
            continue
        assert samples.dtype == np.float32 and len(samples) and np.isfinite(samples).all()
        assert turn % 2 == 0 or len(samples) == 3000
        if content != KINDS[kind]:
            outcomes.add("read")
    # Every byte of an Ogg file is under a checksum. Elsewhere some changes are only other sound.
    assert outcomes >= ({"refused"} if kind.startswith("OGG") else {"refused", "read"})


@pytest.mark.parametrize("kind", ["OGG VORBIS", "OGG OPUS"])
def test_an_ogg_file_with_a_damaged_page_is_not_read_short(kind):
    for place in range(100, len(KINDS[kind]), 200):
        content = bytearray(KINDS[kind])
        content[place] ^= 1
        with pytest.raises(AudioError):
            read(of(bytes(content)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "not audio.*<html>"),
        (b"#EXTM3U\n#EXTINF:1,\nother.wav\n", "not audio"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (encoded(SAMPLES[:0], 8000, "WAV"), "no samples"),
        (encoded(np.array([0, 0, np.inf]), 8000, "WAV", "FLOAT"), "infinite.*at sample 2"),
        (encoded(SAMPLES, 1, "WAV"), "sample rate of 1 Hz"),
    ],
    ids=range(7),
)
def test_what_is_not_usable_audio_is_refused_with_its_cause(content, cause):
    with pytest.raises(AudioError, match=cause):
        read(of(content))


def test_suffixes_follow_the_content():
    expected = {"RF64 PCM_16": "wav", "OGG OPUS": "opus", "OGG VORBIS": "ogg", "M4A": "m4a"}
    expected |= {"headerless MP3": "mp3", "NIST ULAW": "sph", "piped FLAC": "flac"}
    assert {kind: suffix_of(KINDS[kind]) for kind in expected} == expected


def test_every_reference_file_decodes_right_or_is_refused(shared_data):
    about = json.loads((shared_data / "audio" / "expected.json").read_text())
    original = soundfile.read(shared_data / about["source"], dtype="float32")[0]
    for name, expected in about["files"].items():
        source = Source(str(shared_data / "audio" / name), channel=0)
        if name.startswith("broken/"):
            with pytest.raises(AudioError, match=name):
                read(source)
            continue
        samples = read(source)
        tool = "soundfile" if name in ("vorbis.ogg", "opus.opus") else "ffmpeg"
        frames = expected[f"{tool}_decoded_frames"]
        assert probe(source)[:3] == (expected["sample_rate"], expected["channels"], frames)
        assert len(samples) == frames
        if expected.get("equals_source") or name.startswith("pipe"):
            np.testing.assert_array_equal(samples, original)
        elif frames == len(original):
            assert np.corrcoef(samples, original)[0, 1] > 0.95, name
